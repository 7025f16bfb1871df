//! What goes to the shared store, and what comes back.

use std::sync::Arc;

use smallvec::SmallVec;
use tidegate_core::{Adjustment, MAX_COUNT, Micros, Outcome, Rule, State};

use super::{CounterId, ServerId};

/// A counter, and the rule to apply to it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Counter {
    pub(crate) id: CounterId,
    pub(crate) rule: Arc<Rule>,
    /// Its limit is of an hour or longer, so an outage must not hand it out again.
    pub(crate) is_long: bool,
}

/// One counter's part in a decision.
#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub(crate) counter: Counter,
    pub(crate) amount: u64,
    /// What a charge must leave for others. For `Force`, the most that may be in use afterwards.
    pub(crate) keep: u64,
    pub(crate) action: Action,
}

impl Operation {
    pub(crate) fn adjusting(counter: Counter, adjustment: Adjustment) -> Self {
        let charged_at = |amount, receipt| counter.rule.charged_at(amount, receipt);
        let (amount, keep, action) = match adjustment {
            Adjustment::Refund { amount, receipt } => {
                (amount, 0, Action::Refund { receipt: charged_at(amount, receipt) })
            }
            Adjustment::Withdraw { amount, receipt, turn } => {
                (amount, 0, Action::Withdraw { receipt: charged_at(amount, receipt), turn })
            }
            Adjustment::Force { amount, ceiling } => {
                (amount, ceiling.clamp(1, MAX_COUNT), Action::Force)
            }
        };
        Self { counter, amount, keep, action }
    }

    /// How much has to be there for it to fit.
    pub(crate) fn needed(&self) -> u64 {
        let keep =
            if matches!(self.action, Action::Force | Action::Debt { .. }) { 0 } else { self.keep };
        self.amount.max(1).saturating_add(keep)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Charge,
    /// Taken with the others if it fits, and stops nothing if it does not.
    Shadow,
    /// A charge that also prepays for later requests.
    Lease(Block),
    Refund {
        receipt: Micros,
    },
    Withdraw {
        receipt: Micros,
        turn: Micros,
    },
    /// As `Ask`, but it does not even convert a counter that another rule wrote.
    Peek,
    /// Charges nothing, and nor does the rest of the decision.
    Ask,
    /// Charges whether it fits or not.
    Force,
    /// As `Force`, for usage that is past. A sliding limit dates it `stamp`, or at its newest hit if that is later.
    Debt {
        stamp: Micros,
    },
    /// Forgets all that was used.
    Clear,
    /// Puts back the usage that was known before a loss, which is the operation's amount.
    Restore(Loss),
}

impl Action {
    pub(crate) fn is_refund(self) -> bool {
        matches!(self, Self::Refund { .. } | Self::Withdraw { .. })
    }

    /// Whether it is a request's own charge, which is made only if it fits.
    pub(crate) fn is_charge(self) -> bool {
        matches!(self, Self::Charge | Self::Shadow | Self::Lease(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Loss {
    /// When the usage was last seen, by the store's clock. Of several nodes' knowledge, the latest counts.
    pub(crate) known_at: Micros,
    /// The server that it was seen on.
    pub(crate) known_on: ServerId,
    /// How much of it the store still had.
    pub(crate) survived: u64,
    /// Names the newest charge among it.
    pub(crate) receipt: Micros,
}

/// How much each counter of one decision took.
pub(crate) fn amounts_taken(operations: &Operations, readings: &Readings) -> SmallVec<[u64; 2]> {
    let both = || operations.iter().zip(readings);
    let all_fit = both().all(|(operation, reading)| match operation.action {
        Action::Ask | Action::Peek => false,
        Action::Shadow => true,
        _ => reading.fits,
    });
    let taken = |(operation, reading): (&Operation, &Reading)| {
        let takes = operation.action.is_charge()
            || matches!(operation.action, Action::Force | Action::Debt { .. });
        if takes && all_fit && reading.fits { operation.amount + reading.leased } else { 0 }
    };
    both().map(taken).collect()
}

/// How much more than its request a node would like. It gets the available divided by `divisor`, but
/// no less than `least` and no more than `wanted`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) wanted: u64,
    pub(crate) least: u64,
    pub(crate) divisor: u64,
}

pub(crate) type Operations = SmallVec<[Operation; 2]>;
pub(crate) type Readings = SmallVec<[Reading; 2]>;

/// A counter as an operation left it.
#[derive(Clone, Debug)]
pub(crate) struct Reading {
    pub(crate) fits: bool,
    pub(crate) leased: u64,
    pub(crate) state: State,
    /// The store's time, or the counter's own if that clock has stepped back.
    pub(crate) now: Micros,
    /// The store had no such counter, because it is new or has been lost.
    pub(crate) was_absent: bool,
    pub(crate) server: ServerId,
    /// Set for a bucket whose adoption is [deferred](tidegate_core::Adoption::Deferred): the rule and state as stored.
    pub(crate) stored: Option<Box<(Rule, State)>>,
}

impl Reading {
    /// Changes it as the store would change the counter.
    pub(crate) fn adjust(&mut self, rule: &Rule, adjustment: Adjustment) {
        let Some((stored_rule, stored)) = self.stored.as_deref_mut() else {
            return rule.adjust(&mut self.state, self.now, adjustment, |_| true);
        };
        stored_rule.adjust(stored, self.now, adjustment, |_| true);
        self.state = stored.clone();
        rule.adopt(stored_rule, &mut self.state, self.now);
    }

    pub(crate) fn outcome(&self, operation: &Operation) -> Outcome {
        operation.counter.rule.outcome(
            &self.state,
            self.now,
            (!self.fits).then_some(operation.needed()),
        )
    }
}
