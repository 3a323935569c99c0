const amqp = require("amqplib");

async function watch(uri, request) {
  const connection = await amqp.connect(uri);
  const channel = await connection.createChannel();
  const send = (exchange, body) => channel.publish(exchange, "", Buffer.from(JSON.stringify(body)));
  const { queue } = await channel.assertQueue("", { exclusive: true });
  await channel.bindQueue(queue, "cq.client.callback.ex", request.name);

  const key = (id) => JSON.stringify(id);
  let view = new Map();
  let sequence = 0;
  await channel.consume(queue, (message) => {
    const reply = JSON.parse(message.content);
    if (reply.kind === "removed") return connection.close();
    if (reply.kind === "error") return console.error(reply.code, reply.message);
    if (!(reply.sequence > sequence)) return;
    if (reply.kind === "results") {
      view = new Map(reply.documents.map((document) => [key(document._id), document]));
    } else if (reply.sequence === sequence + 1) {
      for (const id of reply.removed) view.delete(key(id));
      for (const document of [...reply.added, ...reply.changed]) view.set(key(document._id), document);
      if (reply.order) view = new Map(reply.order.map((id) => [key(id), view.get(key(id))]));
    } else {
      return send("cq.client.register.ex", request);
    }
    sequence = reply.sequence;
    console.log(JSON.stringify([...view.values()]));
  }, { noAck: true });

  send("cq.client.register.ex", request);
  process.once("SIGINT", () => send("cq.client.remove.ex", { name: request.name }));
}

watch(process.env.RABBITMQ_URI, {
  name: "open-orders", database: "shop", collection: "orders",
  query: { status: "open" }, sort: { total: -1 }, limit: 10, mode: "diff",
});
