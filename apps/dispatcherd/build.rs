//! Refuses a build that could deliver nothing.

#[cfg(not(all(
    any(feature = "changestream", feature = "oplog"),
    any(feature = "amqp", feature = "stream", feature = "stdout"),
    any(feature = "store-mongo", feature = "store-file"),
)))]
compile_error!(
    "dispatcherd needs a source (the feature `changestream` or `oplog`), a publisher (`amqp`, \
     `stream` or `stdout`) and a store (`store-mongo` or `store-file`)"
);

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
