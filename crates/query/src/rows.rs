//! A result, in the form in which it is kept and sent.

use std::ops::Range;

use bson::RawDocument;
use dispatcher_core::json::{NumberLong, write_extended};
use dispatcher_core::raw::{Error, Fields, Value};

use crate::matching::{Contents, IdHash};
use crate::{Code, Failure, Find};

/// The memory that a row takes beside its JSON: its place in the text, and its id in the index.
const ROW_OVERHEAD: usize = 64;

/// The documents of a result, or the groups of a count.
#[derive(Debug, Default)]
pub struct Rows {
    /// The rows as JSON, separated by commas.
    json: Vec<u8>,
    spans: Vec<Span>,
    /// Only until the engine has taken them.
    ids: Vec<IdHash>,
    total: u64,
}

#[derive(Debug)]
struct Span {
    end: usize,
    /// Empty if the row shows no id.
    id: Range<usize>,
}

impl Rows {
    /// Adds a document that [`Find::command`] has given. After an error the rows are of no use.
    pub fn push(&mut self, document: &RawDocument, find: &Find) -> Result<(), Failure> {
        if !self.spans.is_empty() {
            self.json.push(b',');
        }
        let style = if find.number_long { NumberLong::Always } else { NumberLong::BeyondDouble };
        let id = match find.is_count {
            true => self.write_group(document, style).map(|()| 0..0),
            false => self.write_document(document, find.hides_id(), style),
        };
        let id = id.map_err(|why| {
            let message = format!("a document of the result has no JSON form: {why}");
            Failure::new(Code::QueryFailed, message)
        })?;
        self.spans.push(Span { end: self.json.len(), id });
        if !find.is_count {
            self.ids.extend(IdHash::of_document(document));
        }
        Ok(())
    }

    /// The bytes of their JSON.
    pub fn size(&self) -> usize {
        self.json.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.spans.len()
    }

    pub(crate) fn memory(&self) -> usize {
        self.size() + self.len() * ROW_OVERHEAD
    }

    pub(crate) fn json(&self) -> &[u8] {
        &self.json
    }

    /// The sum of a count's groups.
    pub(crate) fn total(&self) -> u64 {
        self.total
    }

    /// The JSON of each row's id, and of the row.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let starts = [0].into_iter().chain(self.spans.iter().map(|span| span.end + 1));
        let spans = self.spans.iter().zip(starts);
        spans.map(|(span, start)| (&self.json[span.id.clone()], &self.json[start..span.end]))
    }

    /// Gives the ids, and frees all that a reply does not need.
    pub(crate) fn take_contents(&mut self, find: &Find) -> Contents {
        self.json.shrink_to_fit();
        self.spans.shrink_to_fit();
        let mut ids = std::mem::take(&mut self.ids);
        if !find.is_count && (find.computes_id() || ids.len() < self.len()) {
            return Contents::Unknown;
        }
        ids.sort_unstable();
        ids.shrink_to_fit();
        Contents::Ids(ids)
    }

    /// Says where the id is.
    fn write_document(
        &mut self,
        document: &RawDocument,
        hides_id: bool,
        style: NumberLong,
    ) -> Result<Range<usize>, Error> {
        let (json, mut id) = (&mut self.json, 0..0);
        json.push(b'{');
        let first = json.len();
        for field in Fields::of(document) {
            let (key, value) = field?;
            if key == b"$recordId" || key == b"_id" && hides_id {
                continue;
            }
            if json.len() > first {
                json.push(b',');
            }
            write_extended(json, Value::Text(key), style)?;
            json.push(b':');
            let start = json.len();
            write_extended(json, value, style)?;
            if key == b"_id" && id.is_empty() {
                id = start..json.len();
            }
        }
        json.push(b'}');
        Ok(id)
    }

    fn write_group(&mut self, group: &RawDocument, style: NumberLong) -> Result<(), Error> {
        let [value, count] = Fields::of(group).pick(["_id", "count"]);
        let count = match count {
            Some(Value::Int64(count)) => count.unsigned_abs(),
            Some(Value::Int32(count)) => count.unsigned_abs().into(),
            _ => return Err(Error::Malformed("a group has no count")),
        };
        self.total = self.total.saturating_add(count);
        self.json.extend(br#"{"value":"#);
        write_extended(&mut self.json, value.unwrap_or(Value::Null), style)?;
        self.json.extend(format!(r#","count":{count}}}"#).bytes());
        Ok(())
    }
}

/// Whether clients would be sent the same.
impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        self.json == other.json
    }
}
