// Writes through the real tapeworm, and prints each commit as Node's driver reads it back.
const { MongoClient } = require("mongodb");
const EventStore = require("tapeworm");
const Persistence = require("tapeworm_persistence_store_mongodb");
const { randomUUID } = require("node:crypto");

async function main(uri, databaseName) {
  const client = await MongoClient.connect(uri);
  const database = client.db(databaseName);
  const partition = await new EventStore(new Persistence(database)).openPartition("master");
  const printNewest = async () => {
    const commits = database.collection("tw_master_commits");
    console.log(JSON.stringify(await commits.findOne({}, { sort: { token: -1 } })));
  };
  const commit = async (streamId, ...events) => {
    const stream = await partition.openStream(streamId);
    events.forEach((event) => stream.append(event));
    await stream.commit(randomUUID());
    await printNewest();
  };

  const payload = { total: 19.95, note: "Åsa 注文 😀", due: new Date(0), big: 2 ** 60, none: null };
  await commit("order-1", { id: randomUUID(), type: "order.created", payload });
  await commit(
    "order-1",
    new EventStore.Event(randomUUID(), "order.line.added", { sku: "A-1" }),
    new EventStore.Event(randomUUID(), "invoice.due", { bytes: Buffer.from([0, 255]) }),
  );
  await commit(42, { id: randomUUID(), type: "ping", payload: {} });
  await partition.delete("order-1", { aggregateType: "order" });
  await printNewest();
  await client.close();
}

main(...process.argv.slice(1));
