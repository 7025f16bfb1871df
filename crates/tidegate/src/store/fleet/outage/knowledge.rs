//! What the store last said of each counter that would matter in an outage, and whether it has lost that since.

use std::{cmp::Ordering, sync::Arc};

use tidegate_core::{Micros, Rule, SECOND, State};

use super::table::{ENTRIES_PER_SHARD, Shard, Table};
use crate::store::fleet::{
    Action, Counter, CounterId, Loss, Operation, Reading, ServerId, SharedStore, Tag,
};

/// A counter is news each time its usage passes into another of this many parts of its limit, and when it is used up.
const STEPS: u64 = 40;
/// A counter that was reset or refunded is remembered this long, to outweigh other nodes' older knowledge.
const KEEP_IDLE: Micros = 60 * SECOND;
/// Word of a loss can come this much later than the first low reading.
const LATE_WORD: Micros = 2 * SECOND;
/// A history that takes more memory is kept as one entry, which only makes its hits count for longer.
const LARGEST_STATE: usize = 400;

/// The most that other nodes can have spent of a counter without announcing it.
pub(super) fn unannounced(rule: &Rule) -> u64 {
    step(rule) - 1
}

fn step(rule: &Rule) -> u64 {
    (rule.capacity() / STEPS).max(1)
}

/// How a counter stood at one moment, as this node or another saw it.
pub(super) struct Sighting {
    /// By the store's clock.
    pub(super) time: Micros,
    pub(super) server: ServerId,
    pub(super) used: u64,
    /// Without the charge or refund of the call that saw it.
    pub(super) used_before: u64,
    pub(super) was_absent: bool,
    pub(super) is_clear: bool,
    /// The call that saw it put back what was lost.
    pub(super) is_restore: bool,
    /// For a counter that was absent, the [mark](mark_of) of the rule that it was asked about under.
    pub(super) rule: u32,
}

/// Tells one rate from another, on every node.
fn mark_of(rule: &Rule) -> u32 {
    let (_, [tokens, micros, ..]) = rule.terms().to_numbers();
    tokens.wrapping_mul(0x9e37_79b9).wrapping_add(micros) as u32
}

impl Sighting {
    pub(super) fn of(operation: &Operation, reading: &Reading, taken: u64) -> Self {
        let used = operation.counter.rule.used(&reading.state, reading.now);
        let refunded = if operation.action.is_refund() { operation.amount } else { 0 };
        Self {
            rule: if reading.was_absent { mark_of(&operation.counter.rule) } else { 0 },
            time: reading.now,
            server: reading.server,
            used,
            used_before: if reading.was_absent {
                0
            } else {
                used.saturating_sub(taken).saturating_add(refunded)
            },
            was_absent: reading.was_absent,
            is_clear: matches!(operation.action, Action::Clear),
            is_restore: matches!(operation.action, Action::Restore(_)),
        }
    }
}

#[derive(Clone)]
pub(super) struct Known {
    pub(super) rule: Arc<Rule>,
    pub(super) is_long: bool,
    pub(super) state: State,
    /// The store's time for the state, and ours when we asked.
    pub(super) store_time: Micros,
    pub(super) asked: Micros,
    pub(super) server: ServerId,
    /// Set when usage has just fallen. That is usually a refund, but it may turn out to have been a loss.
    pub(super) before_fall: Option<Box<BeforeFall>>,
    pub(super) gap: Option<Gap>,
}

/// The time between a loss and its repair. Another thread may take in a reading from that time before the repair is in
/// the backlog, or after it has left.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    /// What the counter should have held.
    used: u64,
    /// By the store's clock.
    until: Micros,
}

/// What a reading of our own has shown.
#[derive(Default)]
pub(super) struct Findings {
    /// It puts back a loss.
    pub(super) restore: Option<Operation>,
    /// If the reading is from before a loss was repaired, what the counter should have held.
    pub(super) should_hold: u64,
    /// Other nodes should hear of it.
    pub(super) is_news: bool,
}

#[derive(Clone)]
pub(super) struct BeforeFall {
    state: State,
    store_time: Micros,
    server: ServerId,
    fell_at: Micros,
}

impl Known {
    pub(super) fn counter(&self, id: CounterId) -> Counter {
        Counter { id, rule: self.rule.clone(), is_long: self.is_long }
    }

    pub(super) fn time_in_store(&self, now: Micros) -> Micros {
        (self.store_time + now.saturating_sub(self.asked)).min(tidegate_core::MAX_TIME)
    }

    fn used_at(&self, time: Micros) -> u64 {
        self.rule.used(&self.state, time.max(self.store_time))
    }

    pub(super) fn is_exhausted(&self, now: Micros) -> bool {
        !self.rule.fits(&self.state, self.time_in_store(now), 1)
    }

    /// Whether a sighting is a late word from a server that has been replaced, which must not pass for another failover.
    fn is_outdated(&self, id: &CounterId, sighting: &Sighting, store: &dyn SharedStore) -> bool {
        sighting.server != self.server && store.server(id.tag) == Some(self.server)
    }

    /// Whether a bucket that is absent may just have filled up and expired, sooner than this node thought. Others may
    /// have refunded it a little without a word, or moved it to a faster rate.
    fn may_have_expired(&self, used: u64, sighting: &Sighting) -> bool {
        self.rule.is_bucket()
            && (!self.is_long
                || used <= unannounced(&self.rule)
                || sighting.rule != mark_of(&self.rule))
    }

    /// The operation that puts back what the sighting shows to be lost, if anything is. Two servers' clocks may
    /// differ, so the caller says whether the sighting `is_later` than this knowledge.
    fn restore(&self, id: CounterId, sighting: &Sighting, is_later: bool) -> Option<Operation> {
        let is_other_server = sighting.server != self.server && is_later;
        if sighting.is_clear || !is_other_server && !sighting.was_absent {
            return None;
        }
        let (mut state, mut known_at, mut known_on) = (&self.state, self.store_time, self.server);
        if !is_other_server && known_at >= sighting.time {
            let before = self.before_fall.as_ref()?;
            let is_from_before =
                before.server != sighting.server || before.store_time < sighting.time;
            if !is_from_before || before.fell_at > sighting.time + LATE_WORD {
                return None;
            }
            (state, known_at, known_on) = (&before.state, before.store_time, before.server);
        }
        let amount = self.rule.used(state, sighting.time.max(known_at));
        if known_on == sighting.server && self.may_have_expired(amount, sighting) {
            return None;
        }
        if amount == 0 && !(is_other_server && sighting.time < known_at + 10 * KEEP_IDLE) {
            return None;
        }
        let receipt = self.rule.receipt(state, sighting.time);
        let loss = Loss { known_at, known_on, survived: sighting.used_before, receipt };
        Some(Operation {
            counter: self.counter(id),
            amount,
            keep: 0,
            action: Action::Restore(loss),
        })
    }

    fn track_gap(&mut self, sighting: &Sighting, restore: Option<&Operation>) {
        if sighting.is_clear {
            self.gap = None;
        } else if let Some(restore) = restore {
            let window_end = self.rule.window_end(sighting.time).unwrap_or(Micros::MAX);
            let until = (sighting.time + LATE_WORD).min(window_end.saturating_sub(1));
            // A reading that is taken in late shows a loss again that has been repaired since.
            let until =
                self.gap.filter(|gap| gap.until >= sighting.time).map_or(until, |gap| gap.until);
            self.gap = Some(Gap { used: restore.amount, until });
        } else if let Some(gap) = self.gap.as_mut().filter(|_| sighting.is_restore) {
            gap.until = sighting.time;
        }
    }

    fn update(&mut self, state: State, sighting: &Sighting, asked: Micros) {
        let has_fallen = sighting.used < self.used_at(sighting.time);
        let state = std::mem::replace(&mut self.state, state);
        if sighting.is_clear {
            self.before_fall = None;
        } else if has_fallen {
            let (store_time, server) = (self.store_time, self.server);
            let before = BeforeFall { state, store_time, server, fell_at: sighting.time };
            self.before_fall = Some(Box::new(before));
        }
        (self.store_time, self.asked, self.server) = (sighting.time, asked, sighting.server);
    }
}

#[derive(Default)]
pub(in crate::store::fleet) struct Knowledge {
    pub(super) table: Table<Known>,
}

impl Knowledge {
    pub(in crate::store::fleet) fn is_empty(&self) -> bool {
        self.table.len() == 0
    }

    pub(super) fn get(&self, id: &CounterId) -> Option<Known> {
        self.table.read(id, Known::clone)
    }

    /// What [`learn`](Self::learn) would find lost.
    pub(super) fn loss(
        &self,
        id: &CounterId,
        sighting: &Sighting,
        asked: Micros,
        store: &dyn SharedStore,
    ) -> Option<Operation> {
        self.table.read(id, |known| {
            if known.is_outdated(id, sighting, store) {
                return None;
            }
            known.restore(*id, sighting, asked >= known.asked)
        })?
    }

    /// Takes in a reading of our own.
    pub(super) fn learn(
        &self,
        counter: &Counter,
        state: &State,
        sighting: &Sighting,
        asked: Micros,
        store: &dyn SharedStore,
    ) -> Findings {
        let Counter { id, rule, is_long } = counter;
        let is_worth_keeping = sighting.is_clear
            || sighting.used > 0 && (*is_long || sighting.used >= rule.most_at_once());
        if !is_worth_keeping && self.is_empty() {
            return Findings::default();
        }
        let state = || {
            if state.heap_bytes() <= LARGEST_STATE {
                return state.clone();
            }
            State::from_hits([(rule.receipt(state, sighting.time), sighting.used)].into_iter())
        };
        self.table.with(id, |shard| {
            let Some(known) = shard.get_mut(id) else {
                if is_worth_keeping {
                    let (store_time, server) = (sighting.time, sighting.server);
                    let (rule, is_long, state) = (rule.clone(), *is_long, state());
                    let known = Known {
                        rule,
                        is_long,
                        state,
                        store_time,
                        asked,
                        server,
                        before_fall: None,
                        gap: None,
                    };
                    insert(shard, *id, known, asked);
                }
                let is_news =
                    sighting.is_clear || *is_long && sighting.used != sighting.used_before;
                return Findings { is_news, ..Findings::default() };
            };
            if known.is_outdated(id, sighting, store) {
                return Findings::default();
            }
            let is_later = asked > known.asked || sighting.time >= known.store_time;
            let (restore, used) =
                (known.restore(*id, sighting, is_later), known.used_at(sighting.time));
            let stage = |used: u64| (used.div_ceil(step(rule)), used >= rule.most_at_once());
            let has_crossed = stage(sighting.used) != stage(used);
            let is_born = sighting.was_absent && sighting.used > 0;
            // Two answers can be taken in out of order. Of two charges at one moment, the greater count is the later.
            let is_overtaken = match sighting.time.cmp(&known.store_time) {
                Ordering::Less => !is_later,
                Ordering::Equal => {
                    restore.is_none()
                        && sighting.used_before < sighting.used
                        && sighting.used < used
                }
                Ordering::Greater => false,
            };
            if !is_overtaken {
                known.update(state(), sighting, asked);
                if !Arc::ptr_eq(&known.rule, rule) {
                    (known.rule, known.is_long, known.before_fall) = (rule.clone(), *is_long, None);
                }
            }
            known.track_gap(sighting, restore.as_ref());
            let gap = known.gap.filter(|gap| sighting.time <= gap.until && !sighting.is_restore);
            let is_news = sighting.is_clear || *is_long && (has_crossed || is_born);
            Findings { restore, should_hold: gap.map_or(0, |gap| gap.used), is_news }
        })
    }

    /// Takes in another node's reading, if this node knows the counter. Returns what puts back a loss.
    pub(super) fn hear(
        &self,
        id: &CounterId,
        sighting: &Sighting,
        now: Micros,
        store: &dyn SharedStore,
    ) -> Option<Operation> {
        self.table.with(id, |shard| {
            let known = shard.get_mut(id)?;
            if known.is_outdated(id, sighting, store) {
                return None;
            }
            let restore = known.restore(*id, sighting, sighting.time >= known.store_time);
            known.track_gap(sighting, restore.as_ref());
            let used = known.used_at(sighting.time);
            let is_newer = sighting.time > known.store_time
                || sighting.time == known.store_time && (sighting.is_clear || sighting.used > used);
            if is_newer {
                let (mut state, missing) = match sighting.used.checked_sub(used) {
                    Some(more) if known.state.heap_bytes() < LARGEST_STATE / 2 => {
                        (known.state.clone(), more)
                    }
                    _ => (State::default(), sighting.used),
                };
                known.rule.charge(&mut state, sighting.time, missing, |_| true);
                let asked = (known.asked + (sighting.time - known.store_time)).min(now);
                known.update(state, sighting, asked);
            }
            restore
        })
    }

    /// The counters that were last read from another server than the one that now holds their tag.
    pub(in crate::store::fleet) fn left_behind(
        &self,
        server: impl Fn(Tag) -> Option<ServerId>,
    ) -> Vec<Counter> {
        let mut counters = Vec::new();
        self.table.for_each(|id, known| {
            if server(id.tag).is_some_and(|server| server != known.server) {
                counters.push(known.counter(*id));
            }
        });
        counters
    }

    /// Forgets the counters of one shard that have long been idle.
    pub(in crate::store::fleet) fn sweep(&self, shard: usize, now: Micros) {
        self.table.with_nth(shard, |shard| {
            shard.retain(|_, known| {
                if now > known.asked + LATE_WORD {
                    known.before_fall = None;
                }
                now < known.asked + KEEP_IDLE || known.used_at(known.time_in_store(now)) > 0
            });
        });
    }
}

/// A full shard drops the quarter that matters least, which is the counters with the least of their limit used.
pub(super) fn insert(shard: &mut Shard<Known>, id: CounterId, known: Known, now: Micros) {
    if shard.len() >= ENTRIES_PER_SHARD {
        let worth = |known: &Known| {
            let share = known.used_at(known.time_in_store(now)).saturating_mul(STEPS)
                / known.rule.capacity().max(1);
            (share.min(STEPS), known.is_long, known.asked)
        };
        let mut all: Vec<_> = shard.iter().map(|(id, known)| (worth(known), *id)).collect();
        all.select_nth_unstable_by_key(ENTRIES_PER_SHARD / 4, |(worth, _)| *worth);
        for (_, id) in &all[..ENTRIES_PER_SHARD / 4] {
            shard.remove(id);
        }
    }
    shard.insert(id, known);
}
