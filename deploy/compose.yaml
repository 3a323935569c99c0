# A trial stack on loopback, with a fixed password: docker compose -f deploy/compose.yaml up --build
name: dispatcher

x-daemon: &daemon
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 15s
  depends_on:
    mongodb: { condition: service_healthy }
    rabbitmq: { condition: service_healthy }

x-servers: &servers
  MONGODB_URI: mongodb://mongodb:27017/?replicaSet=rs0
  RABBITMQ_URI: amqp://trial:trial@rabbitmq

services:
  # From the host, connect to mongodb://localhost/?directConnection=true.
  mongodb:
    # 7.0 starts on every kernel. The 8.x releases refuse to start, or crash, on Linux 6.19 to 7.0.13.
    image: mongo:${MONGODB_VERSION:-7.0}
    command: [--replSet, rs0, --bind_ip_all]
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongodb:/data/db"]
    healthcheck:
      # The first health check also initiates the replica set.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - |
          const hello = db.hello();
          if (!hello.setName) rs.initiate({ _id: "rs0", members: [{ _id: 0, host: "mongodb:27017" }] });
          quit(hello.isWritablePrimary ? 0 : 1);
      interval: 5s
      start_period: 60s

  rabbitmq:
    image: rabbitmq:4.4-management
    # The broker keeps its data under its host name.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: trial
      RABBITMQ_DEFAULT_PASS: trial
    configs: [{ source: rabbitmq-plugins, target: /etc/rabbitmq/enabled_plugins }]
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:5552:5552", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      # rabbitmq-diagnostics, run as root too early, would leave a cookie that the broker cannot read.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 60s

  # dispatcherd holds the commits until you bind a queue to the exchange, at http://localhost:15672.
  dispatcherd:
    <<: *daemon
    build: { context: .., dockerfile: deploy/Dockerfile, target: dispatcherd }
    ports: ["127.0.0.1:9464:9464"]
    environment:
      <<: *servers
      DATABASE: shop
      COLLECTION: tw_master_commits
      EXCHANGE: tw.commits.exchange

  queryd:
    <<: *daemon
    build: { context: .., dockerfile: deploy/Dockerfile, target: queryd }
    command: [--allow, "shop.*"]
    ports: ["127.0.0.1:9465:9465"]
    environment: *servers

configs:
  # rabbitmq_stream is for publisher = "stream".
  rabbitmq-plugins:
    content: "[rabbitmq_management,rabbitmq_prometheus,rabbitmq_stream]."

volumes:
  mongodb:
  rabbitmq:
