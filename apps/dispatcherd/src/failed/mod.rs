//! `failed list`, `redrive` and `purge`. Every build has the arguments, so that it can say what it lacks.
#![cfg_attr(not(feature = "amqp"), allow(dead_code))]

mod arguments;
#[cfg(feature = "amqp")]
mod commands;

pub(crate) use arguments::Failed;
#[cfg(feature = "amqp")]
pub(crate) use commands::execute;

#[cfg(not(feature = "amqp"))]
pub(crate) async fn execute(
    _: &dispatcher::config::Config,
    _: Failed,
) -> Result<(), dispatcher::Fault> {
    Err(dispatcher::Fault::config("this build lacks the Cargo feature `amqp`")
        .with_fix("build dispatcherd with --features amqp"))
}
