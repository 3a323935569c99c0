// Commits one event through tapeworm, as an application does.
const { MongoClient } = require("mongodb");
const EventStore = require("tapeworm");
const Persistence = require("tapeworm_persistence_store_mongodb");
const { randomUUID } = require("node:crypto");

async function main(uri, database, streamId, commitId, type, payload) {
  const client = await MongoClient.connect(uri);
  const partition = await new EventStore(new Persistence(client.db(database))).openPartition("master");
  const stream = await partition.openStream(streamId);
  stream.append({ id: randomUUID(), type, payload: JSON.parse(payload) });
  await stream.commit(commitId);
  await client.close();
}

main(...process.argv.slice(1));
