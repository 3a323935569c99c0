//! Reads a list of URIs.

use std::{collections::BTreeSet, path::Path};

use crate::{Error, endpoint::Endpoint, file, protocol::Protocol};

pub(crate) fn no_uri() -> Error {
    Error::config("no RabbitMQ URI is given")
        .with_fix("give a URI such as amqp://user:password@host:5672/vhost")
}

pub(crate) fn parse_all(
    uris: impl IntoIterator<Item = impl AsRef<str>>,
    protocol: Protocol,
) -> Result<Vec<Endpoint>, Error> {
    let endpoints = uris.into_iter().map(|uri| Endpoint::parse(uri.as_ref(), protocol));
    let endpoints = endpoints.collect::<Result<Vec<_>, _>>()?;
    if endpoints.is_empty() { Err(no_uri()) } else { Ok(endpoints) }
}

pub(crate) fn warn_of_ignored_options(endpoints: &[Endpoint]) {
    let warnings = endpoints.iter().flat_map(|endpoint| &endpoint.options.warnings);
    for warning in warnings.collect::<BTreeSet<_>>() {
        tracing::warn!("{warning}");
    }
}

pub(crate) fn read_uri_file(path: &Path, protocol: Protocol) -> Result<Vec<Endpoint>, Error> {
    parse_all(file::read(path)?.lines().filter(|line| !line.trim().is_empty()), protocol)
        .map_err(|error| error.during(format_args!("use {}", path.display())))
}
