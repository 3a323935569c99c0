# From the repository's top folder:
#   docker build -f deploy/Dockerfile -t dispatcherd .
#   docker build -f deploy/Dockerfile -t queryd --target queryd .
# `cargo xtask image` builds both with buildah, and runs them against real servers.

# Both must be the same Debian release, since the programs need the C library they were built with.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-trixie
ARG RUNTIME_IMAGE=docker.io/library/debian:trixie-slim

FROM ${BUILD_IMAGE} AS build
ARG PROFILE=release
WORKDIR /src
COPY . .
# Cargo writes the profile `dev` to the folder `debug`.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --profile "$PROFILE" --locked --package dispatcherd --package queryd \
    && if [ "$PROFILE" = dev ]; then built=target/debug; else built="target/$PROFILE"; fi \
    && install -D -t /out "$built/dispatcherd" "$built/queryd"

FROM ${RUNTIME_IMAGE} AS base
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
