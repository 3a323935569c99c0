//! What to ask of the source: a boundary, a replay or the live history.

use std::time::Duration;

use super::idle::IdleTime;
use super::retry::Retry;
use super::scheduler::Scheduler;
use super::sequence::{Comparison, Repeats};
use super::{Call, Item, SourceRequest};
use crate::{
    Beginning, Event, Fault, FaultClass, Progress, Record, RecordRef, ResumeState, Settings, Start,
    Survey, Uptime,
};

/// Reads start small and double while they come back full, so that idle feeds reserve little.
const SMALLEST_READ: usize = 32 << 10;
pub(super) const LARGEST_READ: usize = 256 << 10;
/// A read that waits for new documents takes about a second.
const OVERDUE_READ: Duration = Duration::from_secs(5);
/// An idle MongoDB writes to its oplog every 10 to 20 s.
const LONGEST_UNCHANGED_POSITION: Duration = Duration::from_secs(30);

/// Takes what the reader has read.
pub(super) trait Intake {
    fn push_record(&mut self, record: Record, now: Uptime);

    /// Whether the records are for an append-only log.
    fn is_for_log(&self) -> bool;

    fn push_position(&mut self, _: &ResumeState) {}

    /// The source has passed the place where the checkpoint's partial record would have been.
    fn forget_partial_record(&mut self) {}
}

impl Intake for Scheduler {
    fn push_record(&mut self, record: Record, now: Uptime) {
        self.push_record(record, now);
    }

    fn is_for_log(&self) -> bool {
        self.is_for_log()
    }

    fn push_position(&mut self, state: &ResumeState) {
        self.push_position(state.clone());
    }

    fn forget_partial_record(&mut self) {
        self.forget_partial_record();
    }
}

impl Intake for Comparison {
    fn push_record(&mut self, record: Record, _: Uptime) {
        self.push_record(record);
    }

    fn is_for_log(&self) -> bool {
        true
    }
}

#[derive(Debug)]
pub(super) struct Reader {
    settings: Settings,
    stage: Stage,
    open: bool,
    /// Whether it asks for the source's present time before it opens the source.
    asks_for_time: bool,
    /// Whether no record has been read since the last position.
    is_at_position: bool,
    idle: IdleTime,
    /// The call in progress, and the bytes that it may bring.
    busy: Option<(Call, usize)>,
    read_size: usize,
    retry: Retry,
    pub(super) paused_until: Uptime,
    /// The last record of a replay that was read. A scan can give it again when it is reopened.
    last_scanned: Option<RecordRef>,
    /// Whether the scan was reopened by choice, and no record has been read since.
    is_repeating: bool,
    repeats: Repeats,
    last_read_at: Uptime,
    /// When the call in progress was made.
    asked_at: Uptime,
    /// Since when the source's idle position has not moved.
    unchanged_since: Option<Uptime>,
}

#[derive(Debug)]
enum Stage {
    /// It needs a survey of the source to choose where to begin. A fault says how it lost its
    /// position.
    Beginning(Beginning, Option<Fault>),
    /// It has read up to here. That is ahead of the checkpoint by the scheduler's content, which is
    /// kept when the source is opened again.
    At(Box<ResumeState>),
    /// Nothing more will be read. With a fault, the feed halts once what it has read is delivered.
    Ended(Option<Fault>),
}

impl Reader {
    pub(super) fn new(
        mut checkpoint: Option<ResumeState>,
        settings: &Settings,
        seed: u64,
        now: Uptime,
    ) -> Self {
        // Format 1 kept a scan's cursor there, which may be no commit's token.
        if let Some(ResumeState { progress: Progress::Replay(_), last_token, .. }) = &mut checkpoint
        {
            *last_token = None;
        }
        let mut reader = Self {
            settings: settings.clone(),
            stage: checkpoint
                .map(Box::new)
                .map_or(Stage::Beginning(Beginning::new_feed(settings.start), None), Stage::At),
            open: false,
            asks_for_time: false,
            is_at_position: true,
            idle: IdleTime::default(),
            busy: None,
            read_size: SMALLEST_READ,
            retry: Retry::new(100, 5000, seed),
            paused_until: Uptime::ZERO,
            last_scanned: None,
            is_repeating: false,
            repeats: Repeats::default(),
            last_read_at: now,
            asked_at: now,
            unchanged_since: None,
        };
        if matches!(reader.progress(), Some(Progress::Lost { .. })) {
            reader.fall_back(Fault::position_lost("the checkpoint holds no position"));
        }
        reader
    }

    /// The next call, if one is due. `room` is how many more bytes the scheduler takes, if any.
    pub(super) fn poll(
        &mut self,
        room: Option<usize>,
        calls: &mut Call,
        now: Uptime,
    ) -> Option<(Call, SourceRequest)> {
        if self.busy.is_some() || now < self.due_at() {
            return None;
        }
        let mut bytes = 0;
        let request = match &self.stage {
            Stage::Ended(_) => return None,
            Stage::At(_) if self.asks_for_time => {
                SourceRequest::Survey(Beginning::Chosen(Start::Now))
            }
            Stage::At(_) if self.open => {
                bytes = room?.min(self.read_size).max(SMALLEST_READ);
                SourceRequest::Read(bytes)
            }
            Stage::At(head) => match &head.progress {
                Progress::Live(position) => SourceRequest::Open(position.clone()),
                Progress::Replay(replay) => SourceRequest::OpenReplay(replay.clone()),
                Progress::Lost { .. } => return None,
            },
            Stage::Beginning(beginning, _) => SourceRequest::Survey(beginning.clone()),
        };
        let call = calls.advance();
        (self.busy, self.asked_at) = (Some((call, bytes)), now);
        Some((call, request))
    }

    /// Whether `call` is the one in progress, which has then ended.
    pub(super) fn finish(&mut self, call: Call) -> bool {
        self.busy.take_if(|(busy, _)| *busy == call).is_some()
    }

    pub(super) fn ask_for_time(&mut self) {
        self.asks_for_time = true;
    }

    pub(super) fn opened(&mut self) {
        (self.open, self.is_at_position) = (true, true);
        self.repeats.reopened();
    }

    /// Hands what was read to `intake`, and gives what there is to report.
    pub(super) fn read(
        &mut self,
        items: Vec<Item>,
        intake: &mut impl Intake,
        now: Uptime,
    ) -> Vec<Event> {
        self.retry.succeeded();
        self.last_read_at = now;
        self.read_size = (2 * items.iter().map(Scheduler::cost).sum::<usize>()).min(LARGEST_READ);
        self.take(items, intake, now)
    }

    /// Opens the source again to repeat the last read, unless earlier records would be repeated
    /// with it. It says whether it does.
    pub(super) fn repeat_read(&mut self) -> bool {
        if self.is_at_position {
            self.retry.succeeded();
            (self.open, self.read_size, self.is_repeating) = (false, SMALLEST_READ, true);
        }
        self.is_at_position
    }

    pub(super) fn failed(&mut self, fault: Fault, now: Uptime) {
        self.open = false;
        match fault.class() {
            FaultClass::PositionLost if self.skip_idle_time() => return,
            FaultClass::PositionLost => self.fall_back(fault.clone()),
            FaultClass::Transient => {}
            _ => self.stage = Stage::Ended(Some(fault.clone())),
        }
        self.retry.failed(fault, now);
    }

    /// Notes that the store holds `saved`.
    pub(super) fn saved(&mut self, saved: &Progress) {
        if let (Progress::Live(saved), Stage::At(head)) = (saved, &self.stage)
            && let Progress::Live(head) = &head.progress
        {
            self.idle.saved(saved, head);
        }
    }

    /// Moves the read position and the checkpoint back to the start of the [idle time](IdleTime).
    pub(super) fn repeat_idle_time(&mut self, scheduler: &mut Scheduler) {
        if let Stage::At(head) = &mut self.stage
            && let Progress::Live(position) = &mut head.progress
            && self.idle.go_back(position)
        {
            scheduler.push_position((**head).clone());
        }
    }

    /// Gives up reading the idle time again, and says whether it was doing that.
    fn skip_idle_time(&mut self) -> bool {
        let Stage::At(head) = &mut self.stage else { return false };
        let Progress::Live(position) = &mut head.progress else { return false };
        self.idle.go_forward(position)
    }

    pub(super) fn is_open(&self) -> bool {
        self.open
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    /// Why nothing more can be read, if the source has not simply ended.
    pub(super) fn halt(&self) -> Option<&Fault> {
        match &self.stage {
            Stage::Ended(halt) => halt.as_ref(),
            _ => None,
        }
    }

    /// How far it has read.
    pub(super) fn progress(&self) -> Option<&Progress> {
        match &self.stage {
            Stage::At(head) => Some(&head.progress),
            _ => None,
        }
    }

    pub(super) fn has_position(&self) -> bool {
        !matches!(self.stage, Stage::Beginning(..))
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.busy.map_or(0, |(_, bytes)| bytes)
    }

    /// No call is made before this time.
    pub(super) fn due_at(&self) -> Uptime {
        self.retry.at().max(self.paused_until)
    }

    pub(super) fn retry(&self) -> &Retry {
        &self.retry
    }

    /// Since when the source may have been holding something back, if it does not look healthy.
    pub(super) fn unhealthy_since(&self, now: Uptime) -> Option<Uptime> {
        let is_overdue = self.busy.is_some() && now >= self.asked_at + OVERDUE_READ;
        let silent =
            (!self.open || self.retry.fault().is_some() || is_overdue).then_some(self.last_read_at);
        self.unchanged_since.filter(|since| now >= *since + LONGEST_UNCHANGED_POSITION).or(silent)
    }

    fn take(&mut self, items: Vec<Item>, intake: &mut impl Intake, now: Uptime) -> Vec<Event> {
        let mut events = Vec::new();
        let Stage::At(head) = &mut self.stage else { return events };
        self.unchanged_since = match (items.as_slice(), &head.progress) {
            ([], _) => self.unchanged_since,
            ([Item::Position(idle)], Progress::Live(last)) if idle == last => {
                self.unchanged_since.or(Some(now))
            }
            _ => None,
        };
        let last_record = items.iter().rposition(|item| matches!(item, Item::Record(_)));
        let last_position = items.iter().rposition(|item| !matches!(item, Item::Record(_)));
        for (index, item) in items.into_iter().enumerate() {
            match (item, &mut head.progress) {
                (Item::Record(record), progress) => {
                    let is_repeat = std::mem::take(&mut self.is_repeating)
                        && self.last_scanned.as_ref() == Some(&record.reference);
                    if is_repeat {
                        continue;
                    }
                    if Some(index) == last_record {
                        let is_scanned = matches!(progress, Progress::Replay(_));
                        self.last_scanned = is_scanned.then(|| record.reference.clone());
                    }
                    head.last_token = record.token.or(head.last_token);
                    self.is_at_position = false;
                    self.idle.end();
                    let has_position = Some(index) < last_position;
                    if intake.is_for_log() && self.repeats.is_repeat(&record, has_position) {
                        continue;
                    }
                    if record.messages.as_ref().is_ok_and(Vec::is_empty) {
                        events.push(Event::Skipped(record.reference));
                    } else {
                        intake.push_record(record, now);
                    }
                    continue;
                }
                (Item::Position(position), Progress::Live(last)) => {
                    let previous = std::mem::replace(last, position);
                    if self.is_at_position {
                        self.idle.advance(previous, last);
                    } else {
                        intake.forget_partial_record();
                    }
                }
                (Item::Position(position), Progress::Replay(replay)) => replay.boundary = position,
                (Item::Scanned(scan), Progress::Replay(replay)) => replay.scan = Some(scan),
                (Item::End, Progress::Replay(replay)) => {
                    head.progress = Progress::Live(replay.boundary.clone());
                    (self.last_scanned, self.repeats) = (None, Repeats::default());
                    intake.push_position(head);
                    self.open = false;
                    events.push(Event::Replayed);
                    break;
                }
                (Item::End, _) => {
                    self.stage = Stage::Ended(None);
                    self.open = false;
                    break;
                }
                (Item::Position(_) | Item::Scanned(_), _) => continue,
            }
            (self.is_at_position, self.repeats) = (true, Repeats::default());
            intake.push_position(head);
        }
        events
    }

    pub(super) fn fall_back(&mut self, why: Fault) {
        let Stage::At(head) = &self.stage else { return };
        (self.unchanged_since, self.repeats) = (None, Repeats::default());
        self.idle = IdleTime::default();
        let beginning = Beginning::after_loss(head, self.settings.replay_lookback);
        self.stage = Stage::Beginning(beginning, Some(why));
    }

    pub(super) fn begin(
        &mut self,
        survey: Survey,
        scheduler: &mut Scheduler,
        now: Uptime,
    ) -> Option<Event> {
        self.asks_for_time = false;
        let Stage::Beginning(beginning, loss) = &mut self.stage else { return None };
        let loss = loss.take();
        match beginning.decide(survey, &self.settings) {
            Ok(progress) => {
                let head = ResumeState::new(progress);
                scheduler.push_position(head.clone());
                self.stage = Stage::At(Box::new(head));
                loss.map(Event::Fallback)
            }
            Err(halt) => {
                self.failed(halt, now);
                loss.map(Event::Error)
            }
        }
    }
}
