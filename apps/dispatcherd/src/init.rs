//! `init`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use dispatcher::config::{Config, Template, Verdict};
use dispatcher::{Fault, Proposal};
use dispatcher_daemon::{one_line, report, start_logs};
use tracing::Level;

use crate::cli::Flags;
use crate::config;
use crate::output::count;

const HEADER: &str = "\
# Config for dispatcherd. A key that starts with # shows its default, where \"\" means unset.
# Test a change with `dispatcherd check --config FILE`.
# For every key, and completion in an editor, run `dispatcherd schema > dispatcher.schema.json`
# and make `#:schema ./dispatcher.schema.json` the first line of this file.

";

/// The keys that most new users set next.
const OFFERED: [&str; 5] =
    ["feed.tenant", "feed.publish", "feed.ordering", "feed.on_unroutable", "http.listen"];

/// What takes their place for a RabbitMQ stream.
const OFFERED_FOR_STREAM: [&str; 5] =
    ["feed.tenant", "feed.publish", "feed.stream_max_age", "feed.stream_max_bytes", "http.listen"];

/// Further keys for an outbox.
const OFFERED_FOR_OUTBOX: [&str; 2] = ["feed.after_delivery", "feed.outbox.order"];

pub(crate) async fn init(flags: &Flags, output: &Path) -> Result<(), Fault> {
    if !flags.config.is_empty() || !flags.feed.is_empty() {
        return Err(Fault::config(
            "init writes a new config, and takes neither --config nor --feed",
        )
        .with_fix("name the file to write with --output"));
    }
    if std::env::var_os("DISPATCHERD_CONFIG").is_some_and(|path| !path.is_empty()) {
        return Err(Fault::config("init reads no config file, but DISPATCHERD_CONFIG names one")
            .with_fix("unset that variable"));
    }
    // Creating the file tests this again, but only after the servers have answered.
    if output.symlink_metadata().is_ok() {
        return Err(exists(output));
    }
    let given = config::layers(flags)?.finish();
    if ["feeds", "discover"].iter().any(|parent| !given.named_sections(parent).is_empty()) {
        return Err(Fault::config("init writes one feed, and the environment names several")
            .with_fix("unset each variable that begins with DISPATCHERD_FEEDS__ or DISPATCHERD_DISCOVER__"));
    }
    if given.section("feed").origin("database").is_none() {
        return Err(Fault::config("init needs the name of the database to look at")
            .with_fix("pass --database, or set the variable DATABASE"));
    }
    start_logs(&given, Level::WARN)?;

    let Proposal { summary, mut values, is_outbox, .. } = Proposal::discover(&given).await?;
    report::print(&format!("{}\n\n", one_line(&summary)))?;
    values.extend(overridden_uris(&given).map(|key| (key, String::new())));
    let config = config::layers(flags)?.values("chosen by init", &values)?.finish();
    let findings = config::feeds(&config, flags)?.check().await?;
    report::print(&(report::findings(&findings) + "\n"))?;
    let failed = findings.iter().filter(|finding| finding.result == Verdict::Fail).count() as u64;
    if failed > 0 {
        return Err(Fault::fatal(format!(
            "{} failed, so nothing was written",
            count(failed, "check")
        ))
        .with_fix(
            "apply each fix above, and run init again; if a fix names a key that has no flag, set \
                 the variable DISPATCHERD_FEED__<KEY>",
        ));
    }

    let more: &[&str] = if is_outbox { &OFFERED_FOR_OUTBOX } else { &[] };
    let has_stream = config.section("feed").origin("stream").is_some();
    let offered = if has_stream { &OFFERED_FOR_STREAM } else { &OFFERED };
    let Template { text, secrets, .. } = config.template(&[offered, more].concat());
    write(output, &format!("{HEADER}{text}"))?;
    let name = one_line(&output.display().to_string());
    let mut next = format!("Wrote {name}.\n");
    for (key, variable) in secrets {
        next += &format!("{key} holds a password and was left out. Give it in {variable}.\n");
    }
    report::print(&format!("{next}Start the feed with: dispatcherd --config {name}\n"))
}

/// One layer's `uri` can override another's `uri_file`, or the reverse. One file cannot hold both.
fn overridden_uris(config: &Config) -> impl Iterator<Item = &'static str> {
    let keys = [
        ("mongodb", "mongodb.uri", "mongodb.uri_file"),
        ("rabbitmq", "rabbitmq.uri", "rabbitmq.uri_file"),
    ];
    keys.into_iter().filter_map(|(table, uri, file)| {
        let used = config.section(table).either("uri", "uri_file").ok()?;
        Some(if used == "uri" { file } else { uri })
    })
}

fn write(path: &Path, text: &str) -> Result<(), Fault> {
    let failed = |error: std::io::Error| match error.kind() {
        ErrorKind::AlreadyExists => exists(path),
        _ => Fault::fatal(format!("cannot write {}: {error}", path.display())).with_fix(
            "pass --output with a file in a folder that exists and that you may write to",
        ),
    };
    let mut file = File::create_new(path).map_err(failed)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).map_err(|error| {
        // A part of a config could still be a valid one.
        let _ = std::fs::remove_file(path);
        failed(error)
    })
}

fn exists(path: &Path) -> Fault {
    Fault::config(format!("{} exists, and init never overwrites a file", path.display()))
        .with_fix("pass --output with another name, or remove the file")
}
