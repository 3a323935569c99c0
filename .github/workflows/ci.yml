name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - uses: mamba-org/setup-micromamba@v3
      - run: cargo xtask lint
      - run: cargo package --workspace --locked --no-verify
      - run: docker compose --file deploy/compose.yaml config --quiet
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus
      - run: promtool test rules deploy/prometheus/alerts.test.yml

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: Swatinem/rust-cache@v2
      - uses: mamba-org/setup-micromamba@v3
      - run: cargo xtask test
      - run: cargo xtask demo

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: Swatinem/rust-cache@v2
      - uses: mamba-org/setup-micromamba@v3
      - run: sudo apt-get update && sudo apt-get install --yes buildah
      - run: cargo xtask image

  # Builds the Dockerfile with Docker itself, and starts the trial stack.
  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - run: docker compose --file deploy/compose.yaml up --build --wait
      - run: |
          for port in 9464 9465; do
            curl --fail --retry 30 --retry-delay 1 --retry-all-errors "http://127.0.0.1:$port/readyz"
          done

  publish:
    if: github.ref_type == 'tag'
    needs: [lint, test, image, compose]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Check that the tag is the workspace's version
        run: test "v$(cargo pkgid dispatcherd | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      # The programs need the glibc that they were built with, and Debian 12's is older than the runner's.
      - name: Build the archive and the .deb on Debian 12
        run: |
          docker run --rm --volume "$PWD:/src:ro" --volume "$RUNNER_TEMP/target:/target" --workdir /src \
            --env CARGO_TARGET_DIR=/target "rust:$RUSTUP_TOOLCHAIN-bookworm" cargo xtask dist
      - name: Push the images
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for program in dispatcherd queryd; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}/$program:${GITHUB_REF_NAME#v}"
            docker build --file deploy/Dockerfile --target "$program" --tag "$image" .
            docker push "$image"
          done
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$RUNNER_TEMP"/target/dist/*
