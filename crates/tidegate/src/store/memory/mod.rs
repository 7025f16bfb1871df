//! Counters in this process: locked shards of a table of fingerprints.

#![cfg_attr(not(feature = "policy"), allow(dead_code, reason = "`Limiter` needs only a part"))]

mod budget;
mod changes;
mod fingerprint;
mod locks;
mod merge;
mod prefetch;
mod records;
mod rules;
mod shard;
mod slot;
mod table;
#[cfg(test)]
mod tests;

use std::{
    convert::identity,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard, RwLock};
use smallvec::SmallVec;
use tidegate_core::{Adjustment, Ask, Micros, Outcome, Rule};

use budget::Budget;
pub(crate) use fingerprint::{Fingerprint, Fingerprinter};
use locks::Locks;
use prefetch::PrefetchHint;
#[cfg(feature = "policy")]
pub(crate) use records::Records;
pub(crate) use rules::KnownRule;
use rules::Rules;
pub(crate) use rules::TooManyRates;
use shard::Shard;

pub(crate) const DEFAULT_MAX_MEMORY: usize = 1 << 30;
const MIN_MAX_MEMORY: usize = 1 << 20;

/// The fewest shards. The fingerprint counts on 8 bits from the shard's number.
const MIN_SHARDS: usize = 256;
/// A resize copies one shard under its lock; this size keeps that to a few milliseconds.
const MAX_SHARD_BYTES: usize = 4 << 20;
const MAX_SHARDS: usize = 1 << 16;
/// One shard is swept for idle counters this often, by whichever call comes along.
const SWEEP_EVERY: Micros = 100_000;

/// What the counters in memory amount to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Counters held, including idle ones not yet reclaimed.
    pub keys: usize,
    /// Bytes they take.
    pub bytes: usize,
    /// Counters that were dropped while in use, because memory was at its cap.
    pub evictions: u64,
}

/// One counter's part in a request.
pub(crate) struct Charge<'a> {
    pub(crate) key: Fingerprint,
    pub(crate) rule: &'a KnownRule,
    pub(crate) ask: Ask,
    /// A shadow charge is taken with the others if it fits, and stops nothing if it does not.
    pub(crate) is_shadow: bool,
}

pub(crate) struct MemoryStore {
    shards: Box<[Padded]>,
    shared: Shared,
    next_sweep: AtomicU64,
    sweep_every: Micros,
    sweep_cursor: AtomicUsize,
    /// It is read-locked while a rule's number must keep its meaning with no shard locked.
    renumbering: RwLock<()>,
    /// The latest time that was written to, or read from, a saved state.
    saved_at: AtomicU64,
}

/// Keeps two shards' locks off one cache line.
#[derive(Default)]
#[repr(align(64))]
struct Padded(Mutex<Shard>);

struct Shared {
    rules: Rules,
    budget: Budget,
    /// One for each shard, and apart from them, as the locks' cache lines are always being written.
    prefetch_hints: Box<[PrefetchHint]>,
}

impl Shared {
    #[inline]
    fn shard_of(&self, key: Fingerprint) -> usize {
        key.shard as usize & (self.prefetch_hints.len() - 1)
    }
}

impl MemoryStore {
    pub(crate) fn new(max_memory: usize) -> Self {
        Self::with_rules(max_memory, Rules::default())
    }

    pub(crate) fn for_one_rule(max_memory: usize, rule: Rule) -> (Self, KnownRule) {
        let (rules, known) = Rules::starting_with(rule);
        (Self::with_rules(max_memory, rules), known)
    }

    fn with_rules(max_memory: usize, rules: Rules) -> Self {
        let shards =
            (max_memory / MAX_SHARD_BYTES).clamp(MIN_SHARDS, MAX_SHARDS).next_power_of_two();
        Self {
            shards: (0..shards).map(|_| Padded::default()).collect(),
            shared: Shared {
                rules,
                budget: Budget::new(max_memory.max(MIN_MAX_MEMORY)),
                prefetch_hints: (0..shards).map(|_| PrefetchHint::default()).collect(),
            },
            next_sweep: 0.into(),
            sweep_every: SWEEP_EVERY,
            sweep_cursor: 0.into(),
            renumbering: RwLock::default(),
            saved_at: 0.into(),
        }
    }

    pub(crate) fn sweeping_every(self, sweep_every: Micros) -> Self {
        Self { sweep_every, ..self }
    }

    pub(crate) fn register(&self, rule: &Rule) -> Result<KnownRule, TooManyRates> {
        self.shared.rules.register(rule).or_else(|TooManyRates| {
            self.free_unused_rules();
            self.shared.rules.register(rule)
        })
    }

    /// Frees the numbers of the rules that no policy uses and no counter names.
    #[cold]
    fn free_unused_rules(&self) {
        let _alone = self.renumbering.write();
        let mut unused = self.shared.rules.retire_unused();
        for shard in &self.shards {
            for slot in shard.0.lock().table.iter() {
                unused.remove(&slot.rule());
            }
        }
        self.shared.rules.free(unused);
    }

    /// Call it as soon as a key is known, and charge as late as possible.
    #[inline(always)]
    pub(crate) fn prefetch(&self, key: Fingerprint) {
        self.shared.prefetch_hints[self.shared.shard_of(key)].prefetch(key.order);
    }

    #[inline]
    fn lock(&self, shard: usize, now: Micros) -> MutexGuard<'_, Shard> {
        let mut shard = self.shards[shard].0.lock();
        shard.now = shard.now.max(now);
        shard
    }

    /// Charges one counter, if the cost fits.
    #[inline(always)]
    pub(crate) fn charge(
        &self,
        key: Fingerprint,
        rule: &KnownRule,
        ask: Ask,
        now: Micros,
    ) -> Outcome {
        self.sweep_if_due(now);
        self.lock(self.shared.shard_of(key), now).decide(&self.shared, key, rule, ask, identity)
    }

    /// Asks every counter and, if `charge` is set, charges all or none. It reports each one's position and
    /// outcome, in order. No counter may appear twice.
    #[inline(always)]
    pub(crate) fn decide_all<'a>(
        &self,
        charges: impl ExactSizeIterator<Item = Charge<'a>> + Clone,
        now: Micros,
        charge: bool,
        mut report: impl FnMut(usize, Outcome),
    ) {
        self.sweep_if_due(now);
        let mut locks = Locks::default();
        locks.take(&self.shards, charges.clone().map(|one| self.shared.shard_of(one.key)));
        let mut all_fit = charge;
        // The first counter is charged only if it fits, so it need not be asked beforehand.
        for (nth, Charge { key, rule, ask, is_shadow }) in charges.clone().enumerate().skip(1) {
            all_fit =
                all_fit && (is_shadow || locks.shard(nth, now).fits(&self.shared, key, rule, ask));
        }
        for (nth, Charge { key, rule, ask, is_shadow }) in charges.enumerate() {
            let ask = Ask { charge: all_fit, ..ask };
            locks.shard(nth, now).decide(
                &self.shared,
                key,
                rule,
                ask,
                #[inline(always)]
                |outcome| {
                    all_fit &= is_shadow || outcome.fits();
                    report(nth, outcome)
                },
            );
        }
    }

    /// Answers as [`decide_all`](Self::decide_all) would, and changes nothing.
    pub(crate) fn peek_all<'a>(
        &self,
        charges: impl Iterator<Item = Charge<'a>>,
        now: Micros,
        may_charge: bool,
        mut report: impl FnMut(usize, Outcome),
    ) {
        let copy = |one: Charge<'a>| {
            let shard = self.lock(self.shared.shard_of(one.key), now);
            (shard.peek(&self.shared, one.key, one.rule), shard.now, one)
        };
        let copies: SmallVec<[_; 4]> = charges.map(copy).collect();
        let charge = may_charge
            && copies.iter().all(|(state, now, one)| {
                one.is_shadow || one.rule.rule.fits(state, *now, one.ask.needed())
            });
        for (nth, (mut state, now, one)) in copies.into_iter().enumerate() {
            report(nth, one.rule.rule.decide(&mut state, now, Ask { charge, ..one.ask }, |_| true));
        }
    }

    pub(crate) fn adjust(
        &self,
        key: Fingerprint,
        rule: &KnownRule,
        adjustment: Adjustment,
        now: Micros,
    ) -> Outcome {
        self.lock(self.shared.shard_of(key), now).adjust(&self.shared, key, rule, adjustment)
    }

    /// Answers as [`adjust`](Self::adjust) would, and changes nothing.
    pub(crate) fn peek_adjusted(
        &self,
        key: Fingerprint,
        rule: &KnownRule,
        adjustment: Adjustment,
        now: Micros,
    ) -> Outcome {
        self.lock(self.shared.shard_of(key), now).peek_adjusted(&self.shared, key, rule, adjustment)
    }

    pub(crate) fn clear(&self, key: Fingerprint, rule: &KnownRule, now: Micros) {
        self.lock(self.shared.shard_of(key), now).clear(&self.shared, key, rule);
    }

    /// Charges a counter whether the cost fits or not, and says when its debt is paid.
    pub(crate) fn book(
        &self,
        key: Fingerprint,
        rule: &KnownRule,
        cost: u64,
        now: Micros,
    ) -> Micros {
        self.sweep_if_due(now);
        let mut shard = self.lock(self.shared.shard_of(key), now);
        let delay = shard.adjust(&self.shared, key, rule, Adjustment::force(cost)).delay();
        shard.now.saturating_add(delay)
    }

    #[inline]
    pub(crate) fn sweep_if_due(&self, now: Micros) {
        let due = self.next_sweep.load(Relaxed);
        if now >= due {
            self.sweep(due, now);
        }
    }

    #[cold]
    fn sweep(&self, due: Micros, now: Micros) {
        if self
            .next_sweep
            .compare_exchange(due, now.saturating_add(self.sweep_every), Relaxed, Relaxed)
            .is_ok()
        {
            let at = self.sweep_cursor.fetch_add(1, Relaxed) & (self.shards.len() - 1);
            let mut shard = self.lock(at, now);
            shard.sweep(&self.shared);
            self.shared.prefetch_hints[at].update(shard.table.location());
        }
    }

    pub(crate) fn usage(&self) -> MemoryUsage {
        let mut usage = MemoryUsage { keys: 0, bytes: self.shared.budget.held(), evictions: 0 };
        for shard in &self.shards {
            let shard = shard.0.lock();
            usage.keys += shard.len();
            usage.evictions += shard.evictions;
        }
        usage
    }
}
