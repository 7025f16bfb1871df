//! What is asked of a store, and what it answers.

use smallvec::SmallVec;
use tidegate_core::{Ask, Micros, Outcome, Rule, control::reserved_part};

use super::{
    fleet::{CounterId, KeyDigest, SharedRule},
    memory::{self, Fingerprint, KnownRule},
};

/// Names one counter of a limit, in either store.
#[derive(Clone, Copy, Default)]
pub(crate) struct StoreKey {
    pub(crate) fingerprint: Fingerprint,
    /// It is set only if the fleet shares the counter, or requests may queue for it.
    pub(crate) digest: KeyDigest,
}

/// One rule, in the form that each store needs.
pub(crate) struct CounterRule {
    /// As the policy gives it.
    pub(crate) whole: Rule,
    /// What this node enforces by itself. In a fleet that is its share.
    pub(crate) local: KnownRule,
    /// `None` if each node counts for itself.
    pub(crate) shared: Option<SharedRule>,
}

/// The part of a counter that a request may not use.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Holdback {
    /// The share that is reserved for other requests, in millionths.
    pub(crate) reserved: u32,
    /// How far the limit stands below its rule, for `concurrency: auto` or a descriptor's own limit.
    pub(crate) reduction: u64,
}

impl Holdback {
    #[inline]
    pub(crate) fn is_nothing(self) -> bool {
        (u64::from(self.reserved) | self.reduction) == 0
    }

    /// How much has to stay unused in a counter that admits `most` at once. That counter may be only
    /// a node's or a shard's part of `whole`.
    pub(crate) fn amount(self, whole: &Rule, most: u64) -> u64 {
        let reduction = self.reduction_of(whole, most);
        reduction + reserved_part(most - reduction, self.reserved.into())
    }

    pub(crate) fn reduction_of(self, whole: &Rule, most: u64) -> u64 {
        if self.reduction == 0 {
            return 0;
        }
        let whole = whole.most_at_once();
        let left = u128::from(whole.saturating_sub(self.reduction));
        most.saturating_sub((left * u128::from(most)).div_ceil(whole.max(1).into()) as u64)
    }
}

/// What a request wants of one counter.
#[derive(Clone, Copy)]
pub(crate) struct Charge<'a> {
    pub(crate) key: StoreKey,
    pub(crate) rule: &'a CounterRule,
    pub(crate) cost: u64,
    pub(crate) holdback: Holdback,
    /// It is taken with the others if it fits, and stops nothing if it does not.
    pub(crate) is_shadow: bool,
    /// The fleet is not asked about this counter, so `on_store_error` decides.
    pub(crate) is_offline: bool,
}

impl<'a> Charge<'a> {
    /// What it asks of a counter under `rule`, which is one of the forms of its own.
    #[inline(always)]
    pub(super) fn ask(&self, rule: &Rule) -> Ask {
        let mut ask = Ask::charge(self.cost);
        if !self.holdback.is_nothing() {
            ask.keep = self.holdback.amount(&self.rule.whole, rule.most_at_once());
        }
        ask
    }

    #[inline(always)]
    pub(crate) fn in_memory(&self) -> memory::Charge<'a> {
        let rule = &self.rule.local;
        memory::Charge {
            key: self.key.fingerprint,
            rule,
            ask: self.ask(&rule.rule),
            is_shadow: self.is_shadow,
        }
    }
}

/// What a decision may do to the counters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Write,
    /// Answers as a write would, and changes nothing.
    Peek,
}

/// Where a counter was charged.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Location {
    Memory,
    Shared(CounterId),
    /// On this node during an outage, as a debt to that shared counter.
    Overdraft(CounterId),
}

/// One counter's answer to a charge.
#[derive(Clone, Copy)]
pub(crate) struct Answer {
    pub(crate) outcome: Outcome,
    pub(crate) location: Location,
    /// By the clock of the store that answered.
    pub(crate) time: Micros,
    pub(crate) basis: Basis,
}

/// What an answer rests on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Basis {
    Counter,
    /// The counter was not asked, or has no say. The client is not told of it unless it refuses.
    Placeholder,
    /// The store is down. The key may have room, and this node's allowance has none.
    Ration,
}

impl Answer {
    #[inline]
    pub(crate) fn new(outcome: Outcome, location: Location, time: Micros) -> Self {
        Self { outcome, location, time, basis: Basis::Counter }
    }

    pub(crate) fn is_for_client(&self) -> bool {
        self.basis != Basis::Placeholder || !self.outcome.fits()
    }
}

/// What the stores said to a list of charges.
#[derive(Default)]
pub(crate) struct Charged {
    /// One for each charge. It is `None` where the fleet could not be reached and the limit then has no say.
    pub(crate) answers: SmallVec<[Option<Answer>; 2]>,
    pub(crate) is_admitted: bool,
    /// The position of a charge that `on_store_error: deny` refused.
    pub(crate) unavailable: Option<usize>,
    pub(crate) store_failed: bool,
    /// The positions of the charges that the fleet may hold though it has not said so. Another try there could
    /// charge them twice.
    pub(crate) in_doubt: Vec<usize>,
    /// Keep these until the request has been decided.
    pub(crate) doubts: Vec<std::sync::Arc<()>>,
    pub(crate) time: Micros,
}
