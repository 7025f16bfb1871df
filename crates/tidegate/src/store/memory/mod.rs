//! Counters in this process: locked shards of a table of fingerprints.

#![cfg_attr(not(feature = "policy"), allow(dead_code, reason = "`Limiter` needs only a part"))]

mod budget;
mod fingerprint;
mod prefetch;
mod records;
mod rules;
mod shard;
mod slot;
mod table;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tidegate_core::{Ask, Micros, Outcome, Rule};

use budget::Budget;
pub(crate) use fingerprint::{Fingerprint, Fingerprinter};
use prefetch::Whereabouts;
#[cfg(feature = "policy")]
pub(crate) use records::Records;
pub(crate) use rules::KnownRule;
use rules::Rules;
pub(crate) use rules::TooManyRates;
use shard::Shard;

pub(crate) const DEFAULT_MAX_MEMORY: usize = 1 << 30;
const LEAST_MAX_MEMORY: usize = 1 << 20;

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
    pub(crate) shadow: bool,
}

/// A change to a counter after its request was admitted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Amendment {
    Refund {
        amount: u64,
        receipt: Micros,
    },
    /// Charges this much more, whether it fits or not.
    Force(u64),
    Clear,
}

pub(crate) struct MemoryStore {
    shards: Box<[Padded]>,
    shared: Shared,
    next_sweep: AtomicU64,
    sweep_every: Micros,
    sweep_cursor: AtomicUsize,
}

/// Keeps two shards' locks off one cache line.
#[derive(Default)]
#[repr(align(64))]
struct Padded(Mutex<Shard>);

struct Shared {
    rules: Rules,
    budget: Budget,
    /// One for each shard, and apart from them, as the locks' cache lines are always being written.
    whereabouts: Box<[Whereabouts]>,
}

impl Shared {
    #[inline]
    fn shard_of(&self, key: Fingerprint) -> usize {
        key.shard as usize & (self.whereabouts.len() - 1)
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
                budget: Budget::new(max_memory.max(LEAST_MAX_MEMORY)),
                whereabouts: (0..shards).map(|_| Whereabouts::default()).collect(),
            },
            next_sweep: 0.into(),
            sweep_every: SWEEP_EVERY,
            sweep_cursor: 0.into(),
        }
    }

    pub(crate) fn sweeping_every(self, sweep_every: Micros) -> Self {
        Self { sweep_every, ..self }
    }

    pub(crate) fn register(&self, rule: &Rule) -> Result<KnownRule, TooManyRates> {
        self.shared.rules.register(rule)
    }

    /// Call it as soon as a key is known, and charge as late as possible.
    #[inline(always)]
    pub(crate) fn prefetch(&self, key: Fingerprint) {
        self.shared.whereabouts[self.shared.shard_of(key)].prefetch(key.order);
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
        self.lock(self.shared.shard_of(key), now).decide(&self.shared, key, rule, ask)
    }

    /// Asks every counter and, if `charge` is set, charges all or none. It reports each one's position and outcome, in order. No counter may
    /// appear twice.
    #[inline]
    pub(crate) fn decide_all<'a>(
        &self,
        charges: impl ExactSizeIterator<Item = Charge<'a>> + Clone,
        now: Micros,
        charge: bool,
        mut report: impl FnMut(usize, Outcome),
    ) {
        const UNLOCKED: usize = usize::MAX;
        if charges.len() == 1 && charge {
            return charges.for_each(|one| report(0, self.charge(one.key, one.rule, one.ask, now)));
        }
        self.sweep_if_due(now);

        // Locks are always taken in one order, so two requests cannot each wait for the other. Each is for the
        // least shard that is still needed, which for the usual few is quicker than sorting them.
        let mut places: SmallVec<[_; 4]> =
            charges.clone().map(|one| (self.shared.shard_of(one.key), UNLOCKED)).collect();
        let (places, mut locked) = (&mut places[..], SmallVec::<[_; 4]>::new());
        while let Some(&(least, _)) = places.iter().filter(|(_, lock)| *lock == UNLOCKED).min() {
            places
                .iter_mut()
                .filter(|(shard, _)| *shard == least)
                .for_each(|(_, lock)| *lock = locked.len());
            locked.push(self.lock(least, now));
        }

        let (locked, parts) = (&mut locked[..], charges.zip(&*places));
        let all_fit = charge
            && parts.clone().all(|(Charge { key, rule, ask, shadow }, &(_, lock))| {
                shadow || locked[lock].fits(&self.shared, key, rule, ask)
            });
        for (nth, (Charge { key, rule, ask, .. }, &(_, lock))) in parts.enumerate() {
            report(
                nth,
                locked[lock].decide(&self.shared, key, rule, Ask { charge: all_fit, ..ask }),
            );
        }
    }

    pub(crate) fn amend(
        &self,
        key: Fingerprint,
        rule: &KnownRule,
        amendment: Amendment,
        now: Micros,
    ) -> Outcome {
        self.lock(self.shared.shard_of(key), now).amend(&self.shared, key, rule, amendment)
    }

    /// Gives back a bucket's charge whose turn comes at `turn`, unless a later turn has been booked. The
    /// next caller would then be given that same turn.
    pub(crate) fn withdraw(
        &self,
        key: Fingerprint,
        rule: &KnownRule,
        amount: u64,
        turn: Micros,
        now: Micros,
    ) {
        let mut shard = self.lock(self.shared.shard_of(key), now);
        let standing = shard.amend(&self.shared, key, rule, Amendment::Force(0));
        if shard.now.saturating_add(standing.delay()) <= turn {
            shard.amend(
                &self.shared,
                key,
                rule,
                Amendment::Refund { amount, receipt: standing.receipt() },
            );
        }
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
        let delay = shard.amend(&self.shared, key, rule, Amendment::Force(cost)).delay();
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
            self.shared.whereabouts[at].update(shard.table.whereabouts());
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
