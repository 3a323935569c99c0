# Short names for `cargo xtask`, which works without just.

# List the recipes
default:
    @just --list

# Start MongoDB and RabbitMQ and show the programs at work; --keep leaves them running
demo *args:
    cargo xtask demo {{ args }}

# Run every test against real servers, or those that match a filter
test *args:
    cargo xtask test {{ args }}

# Check format, clippy, each feature set, rustdoc, dependencies, imports and snippets
lint *args:
    cargo xtask lint {{ args }}

# Measure a release build: dispatcher, bus, inbox or queries
bench *args:
    cargo xtask bench {{ args }}

# Run random real faults under load, and count what was lost
chaos *args:
    cargo xtask chaos {{ args }}

# Build the release archive and the Debian package
dist *args:
    cargo xtask dist {{ args }}

# Build the container images with buildah, and run them against real servers
image *args:
    cargo xtask image {{ args }}

# Run what CI runs
ci:
    .ci/run
