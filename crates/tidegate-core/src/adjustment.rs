//! Changes to a counter after its request was decided.

use crate::{MAX_COUNT, Micros, Rule, State};

/// A change to a counter that is made whether it fits or not.
#[derive(Clone, Copy, Debug)]
pub enum Adjustment {
    /// Gives back a part of a charge, as far as the counter still holds it.
    Refund {
        /// How much.
        amount: u64,
        /// The [receipt](crate::Outcome::receipt) of the charge.
        receipt: Micros,
    },
    /// A refund for a request that will not take its turn. A bucket keeps the charge if a later turn
    /// has been booked, because the next caller would then be given that same turn.
    Withdraw {
        /// How much.
        amount: u64,
        /// The [receipt](crate::Outcome::receipt) of the charge.
        receipt: Micros,
        /// When the request could have gone ahead.
        turn: Micros,
    },
    /// Charges more.
    Force {
        /// How much.
        amount: u64,
        /// Nothing is charged beyond this much in use.
        ceiling: u64,
    },
}

impl Adjustment {
    /// Charges more, up to the largest count.
    pub fn force(amount: u64) -> Self {
        Self::Force { amount, ceiling: MAX_COUNT }
    }
}

impl Rule {
    /// Makes the change. `may_grow` is as for [`charge`](Self::charge).
    pub fn adjust(
        &self,
        state: &mut State,
        now: Micros,
        adjustment: Adjustment,
        may_grow: impl FnOnce(usize) -> bool,
    ) {
        match adjustment {
            Adjustment::Withdraw { turn, .. }
                if self.outcome(state, now.max(turn), None).delay() > 0 => {}
            Adjustment::Refund { amount, receipt }
            | Adjustment::Withdraw { amount, receipt, .. } => {
                self.refund(state, now, amount, self.charged_at(amount, receipt))
            }
            Adjustment::Force { amount, ceiling } => {
                let room = ceiling.min(MAX_COUNT).saturating_sub(self.used(state, now));
                self.charge(state, now, amount.min(room), may_grow);
            }
        }
    }
}
