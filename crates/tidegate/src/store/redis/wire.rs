//! What goes to the script, and what comes back.
//!
//! The script only admits and updates. It returns each counter's state, and the core works out what
//! remains and how long to wait, so that those are written once.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use redis::{Cmd, Script};
use smallvec::SmallVec;
use tidegate_core::{Adoption, MAX_COUNT, MAX_TIME, Micros, Rule, SECOND, State, Terms};

use crate::store::fleet::{
    Action, CounterId, Loss, Operation, Operations, Reading, Readings, ServerId,
};

pub(super) const SOURCE: &str = concat!(
    include_str!("script/numbers.lua"),
    include_str!("script/bucket.lua"),
    include_str!("script/windows.lua"),
    include_str!("script/log.lua"),
    include_str!("script/short.lua"),
    include_str!("script/restore.lua"),
    include_str!("script/decide.lua"),
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The times that a call is made with.
pub(super) struct Timing {
    /// What Redis's clock should say.
    pub(super) expected: Micros,
    /// The script takes `expected` for the time. For tests.
    pub(super) is_virtual: bool,
    /// After this the script does nothing.
    pub(super) deadline: Option<Micros>,
}

/// Every number is seven bytes, high first.
fn put(bytes: &mut Vec<u8>, numbers: &[u64]) {
    numbers.iter().for_each(|number| bytes.extend_from_slice(&number.to_be_bytes()[1..]));
}

pub(super) fn encode<'a>(
    decisions: impl Iterator<Item = &'a Operations>,
    prefix: &str,
    timing: &Timing,
) -> Cmd {
    let (mut keys, mut key_positions) = (Vec::new(), HashMap::default());
    let (mut rules, mut rule_positions) = (Vec::new(), HashMap::default());
    let mut body = Vec::with_capacity(512);
    for operations in decisions {
        for (nth, Operation { counter, amount, keep, action }) in operations.iter().enumerate() {
            // Lua counts from 1.
            let mut position_of = |id: CounterId| {
                *key_positions.entry(id).or_insert_with(|| {
                    keys.push(id);
                    keys.len() as u16
                })
            };
            let key = position_of(counter.id);
            let rule = *rule_positions.entry(Arc::as_ptr(&counter.rule)).or_insert_with(|| {
                rules.push(&*counter.rule);
                rules.len() as u16
            });
            let (code, extra): (u8, &[u64]) = match action {
                Action::Charge => (0, &[]),
                Action::Shadow => (1, &[]),
                Action::Lease(block) => {
                    (2, &[block.wanted.min(MAX_COUNT), block.least, block.divisor])
                }
                Action::Refund { receipt } => (3, &[*receipt]),
                Action::Ask => (4, &[]),
                Action::Force => (5, &[]),
                Action::Peek => (6, &[]),
                Action::Withdraw { receipt, turn } => (7, &[*receipt, (*turn).min(MAX_TIME)]),
                Action::Clear => (8, &[position_of(counter.id.restore_marker()).into()]),
                Action::Debt { stamp } => (10, &[*stamp]),
                Action::Restore(Loss { known_at, known_on, survived, receipt }) => (
                    9,
                    &[
                        position_of(counter.id.restore_marker()).into(),
                        *known_at,
                        // Lua's numbers hold only 53 bits.
                        known_on.0 % (1 << 48),
                        *survived,
                        *receipt,
                    ],
                ),
            };
            body.extend([u8::from(nth + 1 < operations.len()), code]);
            body.extend(key.to_be_bytes().into_iter().chain(rule.to_be_bytes()));
            // Any cost above a burst and a queue is refused alike.
            put(&mut body, &[(*amount).min(4 * MAX_COUNT), *keep]);
            put(&mut body, extra);
        }
    }

    // A key outlives its meaning by a second, or on a virtual clock, by longer than any test takes.
    let spare_life = if timing.is_virtual { 3_600 * SECOND } else { SECOND };
    let mut head = Vec::with_capacity(24 + 36 * rules.len());
    put(&mut head, &[timing.expected]);
    head.push(timing.is_virtual.into());
    put(&mut head, &[timing.deadline.unwrap_or(0), spare_life]);
    head.extend((rules.len() as u16).to_be_bytes());
    rules.into_iter().for_each(|rule| put_rule(&mut head, rule, timing.expected));

    let mut command =
        Cmd::with_capacity(keys.len() + 5, 64 * keys.len() + head.len() + body.len() + 64);
    command.arg("EVALSHA").arg(SCRIPT.get_hash()).arg(keys.len());
    let mut name = String::new();
    for key in keys {
        name.clear();
        key.write_name(prefix, &mut name);
        command.arg(&name);
    }
    command.arg(head).arg(body);
    command
}

fn put_rule(head: &mut Vec<u8>, rule: &Rule, expected: Micros) {
    let (kind, numbers) = match rule.terms() {
        Terms::Bucket { tokens, micros, burst, ceiling } => {
            (1, [tokens, micros, burst, ceiling.0, ceiling.1])
        }
        Terms::Fixed { limit, period: Some(period) } => (2, [limit, period, 0, 0, 0]),
        Terms::Fixed { limit, period: None } => {
            let from = expected.min(MAX_TIME).saturating_sub(3_600 * SECOND);
            let mut end = from;
            let [first, second, third] = [(); 3].map(|()| {
                end = rule.window_end(end).unwrap_or(end);
                end
            });
            (3, [limit, from, first, second, third])
        }
        Terms::Sliding { limit, period, slices } => (4, [limit, period, slices, 0, 0]),
        Terms::Log { limit, period } => (5, [limit, period, 0, 0, 0]),
        Terms::ShortLog { limit, period } => (6, [limit, period, 0, 0, 0]),
    };
    head.push(kind);
    put(head, &numbers);
}

/// The script's answer, read one decision at a time.
pub(super) struct Answer<'a> {
    pub(super) now: Micros,
    server: ServerId,
    rest: &'a [u8],
}

impl<'a> Answer<'a> {
    pub(super) fn new(bytes: &'a [u8], server: ServerId) -> Option<Self> {
        let mut answer = Self { now: 0, server, rest: bytes };
        answer.now = answer.number()?.min(MAX_TIME);
        Some(answer)
    }

    /// Whether the script stopped before its first decision, as the time was not what we expected.
    pub(super) fn did_nothing(&self) -> bool {
        self.rest.is_empty()
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*bytes)
    }

    fn number(&mut self) -> Option<u64> {
        let [a, b, c, d, e, f, g] = self.bytes()?;
        Some(u64::from_be_bytes([0, a, b, c, d, e, f, g]))
    }

    /// `None` if one of its counters holds something that the script cannot read.
    pub(super) fn decision(&mut self, operations: &Operations) -> Option<Readings> {
        if let Some(rest) = self.rest.strip_prefix(&[3]) {
            self.rest = rest;
            return None;
        }
        operations.iter().map(|operation| self.reading(&operation.counter.rule)).collect()
    }

    fn reading(&mut self, rule: &Rule) -> Option<Reading> {
        let was_absent = self.rest.first() == Some(&4);
        self.rest = &self.rest[usize::from(was_absent)..];
        let [verdict] = self.bytes()?;
        let leased = if verdict == 2 { self.number()? } else { 0 };
        let mut stored = None;
        let (state, written_at) = match self.bytes()? {
            [0] => (State::default(), 0),
            _ if self.bytes()? == *b"b" => self.bucket(rule, &mut stored)?,
            _ => {
                let (entries, _total) = (u16::from_be_bytes(self.bytes()?), self.number()?);
                let hits = (0..entries).map(|_| Some((self.number()?, self.number()?)));
                let hits: SmallVec<[_; 12]> = hits.collect::<Option<_>>()?;
                let newest = hits.last().filter(|_| !matches!(rule.terms(), Terms::Fixed { .. }));
                (
                    State::from_hits(hits.iter().copied()),
                    newest.map_or(0, |(at, _)| MAX_TIME.min(*at)),
                )
            }
        };
        let now = self.now.max(written_at);
        Some(Reading {
            fits: verdict > 0,
            leased,
            state,
            now,
            was_absent,
            server: self.server,
            stored,
        })
    }

    /// A bucket in the terms of `rule`, whichever rule it is stored under, and when it was written.
    fn bucket(
        &mut self,
        rule: &Rule,
        deferred: &mut Option<Box<(Rule, State)>>,
    ) -> Option<(State, Micros)> {
        let (at, missing) = (self.number()?.min(MAX_TIME), (self.number()?, self.number()?));
        let (tokens, micros, burst) = (self.number()?, self.number()?, self.number()?);
        let Terms::Bucket { tokens: our_tokens, micros: our_micros, .. } = rule.terms() else {
            return None;
        };
        if (tokens, micros, burst) == (our_tokens, our_micros, rule.capacity()) {
            return Some((rule.bucket_state(at, missing)?, at));
        }
        let stored =
            Rule::from_terms(Terms::Bucket { tokens, micros, burst, ceiling: (burst, 0) })?;
        let mut state = stored.bucket_state(at, missing)?;
        let as_stored = state.clone();
        if rule.adopt(&stored, &mut state, self.now.max(at)) == Adoption::Deferred {
            *deferred = Some(Box::new((stored, as_stored)));
        }
        Some((state, at))
    }
}
