//! Exports a `mongodump` file of commits as JSON lines, in batches of one aggregate type each.
//!
//! It uses the core and the standard library alone, with no runtime. Batches fill at different
//! rates, so commits are written out of order, and a [`Tracker`] finds the offset that is safe to
//! save. Kill it and run it again: some commits are repeated, and none is lost.
//!
//! `cargo run --example exporter -- dump/shop/tw_master_commits.bson out`

use std::collections::HashMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::Path;

use dispatcher_core::bson::RawDocumentBuf;
use dispatcher_core::json::{JsonStyle, to_json};
use dispatcher_core::{Commit, RecordId, Tracker};

const BATCH_COMMITS: usize = 100;
/// Beyond this many records and positions in the tracker, every batch is written as it is.
const MAX_TRACKED: usize = 10_000;

#[derive(Default)]
struct Batch {
    first_offset: u64,
    records: Vec<RecordId>,
    lines: Vec<u8>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [dump, folder] = arguments.as_slice() else {
        return Err("usage: exporter DUMP.bson FOLDER".into());
    };
    export(dump.as_ref(), folder.as_ref())
}

fn export(dump: &Path, folder: &Path) -> Result<(), Box<dyn Error>> {
    fs::create_dir_all(folder)?;
    let mut offset: u64 = match fs::read_to_string(folder.join("checkpoint")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
        saved => saved?.parse()?,
    };
    let mut input = BufReader::new(File::open(dump)?);
    input.seek(SeekFrom::Start(offset))?;

    let mut tracker = Tracker::new();
    let mut batches = HashMap::<String, Batch>::new();
    while !input.fill_buf()?.is_empty() {
        let document = RawDocumentBuf::from_reader(&mut input)?;
        let batch = batches.entry(Commit::read(&document).aggregate_type().to_owned());
        let batch = batch.or_insert(Batch { first_offset: offset, ..Batch::default() });
        batch.lines.extend(to_json(&document, JsonStyle::Extended)?.into_iter().chain([b'\n']));
        batch.records.push(tracker.push_record(()));
        offset += document.as_bytes().len() as u64;
        tracker.push_position(offset);

        let write_all = input.fill_buf()?.is_empty() || tracker.len() > MAX_TRACKED;
        for (_, batch) in
            batches.extract_if(|_, batch| write_all || batch.records.len() == BATCH_COMMITS)
        {
            write_durably(folder, &format!("{:020}.jsonl", batch.first_offset), &batch.lines)?;
            for record in batch.records {
                tracker.settle(record);
            }
        }
        if let Some(safe) = tracker.take_safe_position() {
            write_durably(folder, "checkpoint", safe.to_string().as_bytes())?;
        }
    }
    Ok(())
}

fn write_durably(folder: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let mut file = File::create(folder.join("incomplete"))?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(folder.join("incomplete"), folder.join(name))?;
    File::open(folder)?.sync_all()
}

#[test]
fn an_export_that_fails_half_way_goes_on_without_losing_a_commit() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let (dump, out) = (folder.path().join("dump.bson"), folder.path().join("out"));
    let commits = (0..1000).flat_map(|n| {
        let kind = if n % 3 == 0 { "rare.event" } else { "common.event" };
        dispatcher_core::bson::rawdoc! { "id": n, "events": [{ "type": kind }] }.into_bytes()
    });
    let commits = Vec::from_iter(commits);
    fs::write(&dump, &commits[..commits.len() / 2 + 1])?;
    assert!(export(&dump, &out).is_err() && out.join("checkpoint").exists());

    fs::write(&dump, &commits)?;
    export(&dump, &out)?;
    let mut exported = String::new();
    for file in fs::read_dir(&out)? {
        exported += &fs::read_to_string(file?.path())?;
    }
    assert!((0..1000).all(|n| exported.contains(&format!("{{\"id\":{n},"))));
    Ok(())
}
