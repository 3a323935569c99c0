// Reads a super stream of three partitions with RabbitMQ's own client. It then publishes each
// message again to a second super stream, with the header streamId as the key.
const { connect, Offset } = require('rabbitmq-stream-js-client')

async function main(uri, name, count, copyName) {
  const url = new URL(uri)
  const client = await connect({
    hostname: url.hostname,
    port: Number(url.port || 5552),
    username: decodeURIComponent(url.username),
    password: decodeURIComponent(url.password),
    vhost: decodeURIComponent(url.pathname.slice(1)) || '/'
  })
  const messages = []
  await new Promise((resolve, reject) => {
    const collect = (message) => messages.push(message) === Number(count) && resolve()
    const subscription = { superStream: name, offset: Offset.first() }
    client.declareSuperStreamConsumer(subscription, collect).catch(reject)
  })

  await client.createSuperStream({ streamName: copyName }, undefined, 3)
  const key = (_, message) => String(message.applicationProperties.streamId)
  const publisher = await client.declareSuperStreamPublisher({ superStream: copyName }, key)
  for (const { content, messageProperties, applicationProperties } of messages) {
    const { messageId, contentType } = messageProperties
    const seen = { id: messageId, contentType, headers: applicationProperties, body: `${content}` }
    console.log(JSON.stringify(seen))
    await publisher.send(content, { messageProperties: { messageId }, applicationProperties })
  }
  console.error('sent')
}

main(...process.argv.slice(1))
