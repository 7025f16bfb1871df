//! The counters as bytes. This is stored data, and numbers are little-endian.
//!
//! | First byte | Then | Means |
//! |---|---|---|
//! | 1 | A kind in 1 byte, and five numbers in 8 each | The next rule, counted from 0 |
//! | 2 | A rule's number in 4, a fingerprint in 10, and 13 | A bucket: when it is full again, in tokens' worth of time |
//! | 3 | The same two, a count in 4, and 16 for each | A window: stamps, each with its hits |

use std::{collections::HashMap, io};

use tidegate_core::{Micros, Rule, State, Terms};

use super::{Fingerprint, MemoryStore};

const RULE: u8 = 1;
const BUCKET: u8 = 2;
const WINDOW: u8 = 3;

fn write_rule(rule: &Rule, out: &mut Vec<u8>) {
    let (kind, numbers) = match rule.terms() {
        Terms::Bucket { tokens, micros, burst, ceiling } => {
            (1, [tokens, micros, burst, ceiling.0, ceiling.1])
        }
        Terms::Fixed { limit, period } => (2, [limit, period.unwrap_or(0), 0, 0, 0]),
        Terms::Sliding { limit, period, slices } => (3, [limit, period, slices, 0, 0]),
        Terms::Log { limit, period } => (4, [limit, period, 0, 0, 0]),
        Terms::ShortLog { limit, period } => (5, [limit, period, 0, 0, 0]),
    };
    out.extend([RULE, kind]);
    out.extend(numbers.into_iter().flat_map(u64::to_le_bytes));
}

pub(crate) struct Records<'a> {
    rest: &'a [u8],
    rules: Vec<Rule>,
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
        let [a, b, c, d, e] =
            [self.number()?, self.number()?, self.number()?, self.number()?, self.number()?];
        Rule::from_terms(match kind {
            1 => Terms::Bucket { tokens: a, micros: b, burst: c, ceiling: (d, e) },
            2 => Terms::Fixed { limit: a, period: (b > 0).then_some(b) },
            3 => Terms::Sliding { limit: a, period: b, slices: c },
            4 => Terms::Log { limit: a, period: b },
            5 => Terms::ShortLog { limit: a, period: b },
            _ => return None,
        })
    }

    /// The next counter, with the number of its rule.
    fn counter(&mut self) -> Option<(Fingerprint, usize, State)> {
        let [mut kind] = self.take()?;
        while kind == RULE {
            let rule = self.rule()?;
            self.rules.push(rule);
            [kind] = self.take()?;
        }
        let (rule, key) =
            (u32::from_le_bytes(self.take()?) as usize, Fingerprint::from_bytes(self.take()?));
        let state = match (kind, self.rules.get(rule)?.is_bucket()) {
            (BUCKET, true) => {
                let mut word = [0; 16];
                word[..13].copy_from_slice(&self.take::<13>()?);
                Some(u128::from_le_bytes(word))
                    .filter(|word| word >> State::WORD_BITS == 0)
                    .map(State::Word)?
            }
            (WINDOW, false) => {
                let count = u32::from_le_bytes(self.take()?);
                let hits: Vec<_> =
                    (0..count).map(|_| self.number().zip(self.number())).collect::<Option<_>>()?;
                let is_sound = hits.is_sorted_by_key(|(at, _)| *at)
                    && hits.iter().all(|(at, _)| at >> 53 == 0);
                is_sound.then(|| State::from_hits(hits.into_iter()))?
            }
            _ => return None,
        };
        Some((key, rule, state))
    }
}

impl MemoryStore {
    /// Writes every counter that is in use, but for permits. One shard at a time is locked, and only to copy it.
    pub(crate) fn save(
        &self,
        now: Micros,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let _same_numbers = self.renumbering.lock();
        let (mut numbers, mut out) = (HashMap::new(), Vec::new());
        for shard in 0..self.shards.len() {
            let mut counters = self.lock(shard, now).copy(shard);
            // In the table's own order, they would pile up at one end of a table that is being filled.
            counters.sort_unstable_by_key(|(key, ..)| key.order as u32);
            let rules = self.shared.rules.read();
            for (key, id, state) in counters {
                let rule = rules.get(id);
                if rule.holds_permits() || rule.is_idle(&state, now) {
                    continue;
                }
                let next = numbers.len() as u32;
                let number = *numbers.entry(id.0).or_insert_with(|| {
                    write_rule(rule, &mut out);
                    next
                });
                out.push(if rule.is_bucket() { BUCKET } else { WINDOW });
                out.extend(number.to_le_bytes());
                out.extend(key.to_bytes());
                match state {
                    State::Word(word) if rule.is_bucket() => out.extend(&word.to_le_bytes()[..13]),
                    _ => {
                        let hits = state.hits();
                        out.extend((hits.len() as u32).to_le_bytes());
                        out.extend(
                            hits.into_iter().flat_map(<[u64; 2]>::from).flat_map(u64::to_le_bytes),
                        );
                    }
                }
            }
            drop(rules);
            write(&out)?;
            out.clear();
        }
        Ok(())
    }

    /// Past the memory cap, counters make way for each other as they would for requests.
    pub(crate) fn restore(&self, mut records: Records<'_>, now: Micros) {
        let mut known = Vec::new();
        while let Some((key, rule, mut state)) = records.counter() {
            // A hit made during the save is later than the file, and perhaps than the clock. New ones must come after it.
            if !matches!(records.rules[rule].terms(), Terms::Bucket { .. } | Terms::Fixed { .. }) {
                state = State::from_hits(
                    state.hits().into_iter().map(|(at, hits)| (at.min(now), hits)),
                );
            }
            known.extend(records.rules[known.len()..].iter().map(|rule| self.register(rule).ok()));
            if let Some(known) =
                known[rule].as_ref().filter(|known| !known.rule.is_idle(&state, now))
            {
                self.lock(self.shared.shard_of(key), now).put(&self.shared, key, known, state);
            }
        }
    }
}
