# From the repository's top folder:
#   docker build -f deploy/Dockerfile -t dispatcherd .
#   docker build -f deploy/Dockerfile -t queryd --target queryd .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --package dispatcherd --package queryd \
    && install -D -t /out target/release/dispatcherd target/release/queryd

FROM debian:bookworm-slim AS base
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532

FROM base AS queryd
COPY --from=build /out/queryd /usr/local/bin/
ENV QUERYD_HTTP__LISTEN=0.0.0.0:9465
EXPOSE 9465
ENTRYPOINT ["queryd"]

# Needs MONGODB_URI, RABBITMQ_URI, DATABASE, COLLECTION and EXCHANGE, or DISPATCHERD_CONFIG.
FROM base AS dispatcherd
COPY --from=build /out/dispatcherd /usr/local/bin/
ENV DISPATCHERD_HTTP__LISTEN=0.0.0.0:9464
EXPOSE 9464
ENTRYPOINT ["dispatcherd"]
