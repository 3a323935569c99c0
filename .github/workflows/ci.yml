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
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - run: cargo xtask lint
      - run: cargo package --workspace --locked --no-verify
      - run: docker compose --file deploy/compose.yaml config --quiet
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus
      - run: promtool test rules deploy/prometheus/alerts.test.yml

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # The runner has a Docker engine, which would otherwise come first.
      DISPATCHER_TEST_SOURCE: conda
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: Swatinem/rust-cache@v2
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo xtask test
      - run: cargo xtask demo

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: |
          for program in dispatcherd queryd; do
            docker build --file deploy/Dockerfile --target "$program" --tag "$program" .
            docker run --rm "$program" --version
          done

  publish:
    if: github.ref_type == 'tag'
    needs: [lint, test, image]
    # The oldest runner, since the archive's programs need its glibc or a later one.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Check that the tag is the workspace's version
        run: test "v$(cargo pkgid dispatcherd | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - run: cargo xtask dist
      - name: Push the images
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for program in dispatcherd queryd; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}/$program:${GITHUB_REF_NAME#v}"
            docker build --file deploy/Dockerfile --target "$program" --tag "$image" .
            docker push "$image"
          done
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*.tar.gz*
