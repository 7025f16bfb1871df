//! The counters as bytes. This is stored data, and numbers are little-endian.
//!
//! | First byte | Then | Means |
//! |---|---|---|
//! | 1 | A kind in 1 byte, and five numbers in 8 each | The next rule, counted from 0 |
//! | 2 | A rule's number in 4, a fingerprint in 10, and 13 | A bucket: when it is full again, in tokens' worth of time |
//! | 3 | The same two, a count in 4, and 16 for each | A window: stamps, each with its hits |
//! | 4 | The same two, two times in 8 each, and the rest as for 3 | Only in a journal: the new end of a sliding log, which keeps its stamps from the first time until the second |

use std::{collections::HashMap, io, ops::Range, sync::atomic::Ordering::Relaxed};

use tidegate_core::{Micros, Rule, State, Terms};

use super::{Fingerprint, KnownRule, MemoryStore, rules::RuleId, shard::Counter};

const RULE: u8 = 1;
const BUCKET: u8 = 2;
const WINDOW: u8 = 3;
const LOG_END: u8 = 4;

fn write_rule(rule: &Rule, out: &mut Vec<u8>) {
    let (kind, numbers) = rule.terms().to_numbers();
    out.extend([RULE, kind]);
    out.extend(numbers.into_iter().flat_map(u64::to_le_bytes));
}

/// Writes counters, each after its rule.
#[derive(Default)]
struct Writer {
    numbers: HashMap<RuleId, u32>,
    out: Vec<u8>,
}

impl Writer {
    /// With `since`, the reader already has a sliding log's hits from before that time.
    fn counter(&mut self, (key, id, state): Counter, rule: &Rule, since: Option<Micros>) {
        let (next, out) = (self.numbers.len() as u32, &mut self.out);
        let number = *self.numbers.entry(id).or_insert_with(|| {
            write_rule(rule, out);
            next
        });
        let mut head = |kind| {
            out.push(kind);
            out.extend(number.to_le_bytes());
            out.extend(key.to_bytes());
        };
        if let State::Word(word) = state
            && rule.is_bucket()
        {
            head(BUCKET);
            return out.extend(&word.to_le_bytes()[..13]);
        }
        let mut hits = state.hits();
        match since.filter(|_| hits.len() > 1 && matches!(rule.terms(), Terms::Log { .. })) {
            Some(since) => {
                head(LOG_END);
                out.extend([hits[0].0, since].into_iter().flat_map(u64::to_le_bytes));
                hits.retain(|(at, _)| *at >= since);
            }
            None => head(WINDOW),
        }
        out.extend((hits.len() as u32).to_le_bytes());
        out.extend(hits.into_iter().flat_map(<[u64; 2]>::from).flat_map(u64::to_le_bytes));
    }
}

pub(super) struct Record {
    pub(super) key: Fingerprint,
    /// Its position in [`Records::rules`].
    pub(super) rule: usize,
    pub(super) state: State,
    /// The stamps of the counter's earlier state that go before these.
    kept: Option<Range<Micros>>,
}

pub(crate) struct Records<'a> {
    rest: &'a [u8],
    pub(super) rules: Vec<Rule>,
}

impl<'a> Records<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, rules: Vec::new() }
    }

    pub(crate) fn reads_to_the_end(mut self) -> bool {
        while !self.rest.is_empty() {
            if self.counter().is_none() {
                return false;
            }
        }
        true
    }

    pub(crate) fn keys(mut self) -> impl Iterator<Item = Fingerprint> {
        std::iter::from_fn(move || Some(self.counter()?.key))
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*bytes)
    }

    fn number(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn rule(&mut self) -> Option<Rule> {
        let [kind] = self.take()?;
        let numbers =
            [self.number()?, self.number()?, self.number()?, self.number()?, self.number()?];
        Rule::from_terms(Terms::from_numbers(kind, numbers)?)
    }

    pub(super) fn counter(&mut self) -> Option<Record> {
        let [mut kind] = self.take()?;
        while kind == RULE {
            let rule = self.rule()?;
            self.rules.push(rule);
            [kind] = self.take()?;
        }
        let (rule, key) =
            (u32::from_le_bytes(self.take()?) as usize, Fingerprint::from_bytes(self.take()?));
        let kept = if kind == LOG_END { Some(self.number()?..self.number()?) } else { None };
        let earliest = kept.as_ref().map_or(0, |kept| kept.end);
        let state = match (kind, self.rules.get(rule)?.is_bucket()) {
            (BUCKET, true) => {
                let mut word = [0; 16];
                word[..13].copy_from_slice(&self.take::<13>()?);
                Some(u128::from_le_bytes(word))
                    .filter(|word| word >> State::WORD_BITS == 0)
                    .map(State::Word)?
            }
            (WINDOW | LOG_END, false) => {
                let count = u32::from_le_bytes(self.take()?);
                let hits: Vec<_> =
                    (0..count).map(|_| self.number().zip(self.number())).collect::<Option<_>>()?;
                let is_sound = hits.is_sorted_by_key(|(at, _)| *at)
                    && hits.iter().all(|(at, _)| at >> 53 == 0 && *at >= earliest);
                is_sound.then(|| State::from_hits(hits.into_iter()))?
            }
            _ => return None,
        };
        Some(Record { key, rule, state, kept })
    }
}

/// In the table's own order, they would pile up at one end of a table that is being filled.
pub(super) fn shuffled(mut counters: Vec<Counter>) -> Vec<Counter> {
    counters.sort_unstable_by_key(|(key, ..)| key.order as u32);
    counters
}

impl MemoryStore {
    /// The time to put on what is saved. It never goes back, so it tells which of two saves is the later.
    pub(crate) fn time_of_save(&self, now: Micros) -> Micros {
        self.saved_at.fetch_max(now, Relaxed).max(now)
    }

    /// Writes every counter that is in use, but for permits. One shard at a time is locked, and only to copy it.
    pub(crate) fn save(
        &self,
        now: Micros,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let _same_numbers = self.renumbering.read();
        let mut writer = Writer::default();
        for shard in 0..self.shards.len() {
            let counters = self.lock(shard, now).copy(shard);
            let (counters, rules) = (shuffled(counters), self.shared.rules.read());
            for counter in counters {
                let rule = rules.get(counter.1);
                if !rule.holds_permits() && !rule.is_idle(&counter.2, now) {
                    writer.counter(counter, rule, None);
                }
            }
            drop(rules);
            write(&writer.out)?;
            writer.out.clear();
        }
        Ok(())
    }

    /// From now on, it notes which counters change under a [journaled](KnownRule::journaled) rule.
    pub(crate) fn track_changes(&self) {
        self.shards.iter().for_each(|shard| shard.0.lock().track_changes());
    }

    /// The counters that have changed since the last call, idle ones included.
    pub(crate) fn save_changes(&self, now: Micros) -> Vec<u8> {
        // A plain read would queue behind a writer that is waiting for a long save to end.
        let _same_numbers = self.renumbering.read_recursive();
        let mut writer = Writer::default();
        for shard in 0..self.shards.len() {
            let (counters, since) = self.lock(shard, now).take_changes(shard);
            let (counters, rules) = (shuffled(counters), self.shared.rules.read());
            for counter in counters {
                let rule = rules.get(counter.1);
                if !rule.holds_permits() {
                    writer.counter(counter, rule, Some(since));
                }
            }
        }
        writer.out
    }

    /// Puts each `wanted` record in place of what the store has for its key. Past the memory cap, counters make
    /// way for each other as they would for requests.
    pub(crate) fn restore(
        &self,
        mut records: Records<'_>,
        now: Micros,
        wanted: impl Fn(Fingerprint) -> bool,
    ) {
        let mut known: Vec<Option<KnownRule>> = Vec::new();
        while let Some(Record { key, rule, mut state, kept }) = records.counter() {
            known.extend(records.rules[known.len()..].iter().map(|rule| self.register(rule).ok()));
            let Some(known) = known[rule].as_ref().filter(|_| wanted(key)) else { continue };
            let mut shard = self.lock(self.shared.shard_of(key), now);
            if !matches!(known.rule.terms(), Terms::Bucket { .. } | Terms::Fixed { .. }) {
                let mut hits = Vec::new();
                if let Some(kept) = kept {
                    hits = shard.peek(&self.shared, key, known).hits();
                    hits.retain(|(at, _)| kept.contains(at));
                }
                hits.extend(state.hits());
                // A hit made during the save is later than the file, and perhaps than the clock. New ones must come after it.
                state = State::from_hits(hits.into_iter().map(|(at, hits)| (at.min(now), hits)));
            }
            if known.rule.is_idle(&state, now) {
                state = State::default();
            }
            shard.put(&self.shared, key, known, state);
        }
    }
}
