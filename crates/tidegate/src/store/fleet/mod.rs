//! Counters that a fleet shares. This wraps any [`SharedStore`] with leases, a cache of exhausted
//! counters, and what to do during an outage.

#![cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only Redis makes a fleet"))]

mod attempt;
mod cache;
mod naming;
mod operation;
mod outage;
mod rule;
mod traits;
mod upkeep;

use std::{sync::Arc, time::Duration};

use smallvec::smallvec;
use tidegate_core::{Adjustment, Micros, Rule};

use super::{Access, Answer, Location};
use crate::{Clock, meter::Counts};
pub(super) use attempt::Attempt;
use cache::LocalCache;
pub(crate) use naming::{CounterId, KeyDigest, LimitDigest, Tag};
pub(crate) use operation::*;
use outage::Outage;
pub(crate) use outage::{BLIND_PARTS, SavedOutage};
pub(crate) use rule::SharedRule;
pub(crate) use traits::*;

/// Who made a decision.
pub(crate) enum Decider {
    SharedStore,
    /// No call was needed.
    ThisNode,
    OnStoreError,
}

pub(crate) struct Fleet {
    pub(crate) shared: Arc<dyn SharedStore>,
    /// By [`Decider`].
    pub(crate) decisions: Counts<3>,
    cache: LocalCache,
    outage: Outage,
    caches_exhausted: bool,
    clock: Clock,
}

impl Fleet {
    pub(crate) fn join(
        shared: Arc<dyn SharedStore>,
        clock: Clock,
        caches_exhausted: bool,
    ) -> Arc<Self> {
        let (decisions, cache, outage) = Default::default();
        let fleet = Arc::new(Self { shared, decisions, cache, outage, caches_exhausted, clock });
        upkeep::start(&fleet);
        fleet
    }

    /// Gives back every lease, pays what it can of its debts, and stops counting as a node.
    pub(crate) fn leave(self: &Arc<Self>) {
        let fleet = self.clone();
        self.cache.sweep(u64::MAX);
        self.shared.leave(Box::pin(async move {
            fleet.return_leases(fleet.cache.take_returns()).await;
            fleet.pay_debts().await;
            fleet.exchange_news().await;
        }));
    }

    /// Sends one decision, and takes in the answer. Returns the reading of its last counter.
    async fn send(
        &self,
        operations: Operations,
        waited: Option<Duration>,
    ) -> Result<Reading, Undecided> {
        let asked = self.clock.now();
        let (operations, mut readings) = self.shared.decide(operations, waited).await?;
        let taken = amounts_taken(&operations, &readings);
        for ((operation, reading), taken) in operations.iter().zip(&readings).zip(taken) {
            let lacking = self.outage.take_in(
                operation,
                reading,
                taken,
                (asked, Access::Write),
                &*self.shared,
            );
            // The charge that this refund is about has been lost, and is yet to be put back.
            if lacking > 0 && reading.was_absent && operation.action.is_refund() {
                self.outage.defer_operation(operation.clone(), asked);
            }
            self.cache.learn(operation, reading, asked, false);
        }
        readings.pop().ok_or(Undecided::NotRun)
    }

    /// Makes an adjustment now if it can, and otherwise when the store is back.
    async fn apply_eventually(
        &self,
        operation: Operation,
        waited: Option<Duration>,
    ) -> Option<Reading> {
        match self.send(smallvec![operation.clone()], waited).await {
            Ok(reading) => return Some(reading),
            Err(Undecided::Unanswered(call)) => drop(self.outage.doubts.add(*call)),
            Err(Undecided::NotRun) => self.outage.defer_operation(operation, self.clock.now()),
            Err(Undecided::Split | Undecided::Unreadable) => {}
        }
        None
    }

    /// Changes a counter that was charged at `location`. Except for the renewal of a permit, an error only means
    /// that the counter's figures are not known: the change is made when the store is back, so do not try again.
    pub(super) async fn adjust(
        &self,
        counter: Counter,
        location: Location,
        adjustment: Adjustment,
        access: Access,
    ) -> Result<Answer, Unavailable> {
        let (rule, was_drawn) = (counter.rule.clone(), matches!(location, Location::Overdraft(_)));
        let is_renewal = rule.holds_permits() && matches!(adjustment, Adjustment::Force { .. });
        if was_drawn
            || access == Access::Write
                && !is_renewal
                && self.shared.server(counter.id.tag).is_none()
        {
            let standing =
                self.outage.defer(counter, adjustment, was_drawn, (self.clock.now(), access));
            return standing
                .map(|(outcome, time)| Answer::new(outcome, location, time))
                .ok_or(Unavailable);
        }
        let reading = if access == Access::Peek {
            self.peek(counter, adjustment).await
        } else if is_renewal {
            self.apply_or_fail(Operation::adjusting(counter, adjustment)).await
        } else {
            self.apply_eventually(Operation::adjusting(counter, adjustment), None).await
        };
        let Reading { state, now, .. } = reading.ok_or(Unavailable)?;
        Ok(Answer::new(rule.outcome(&state, now, None), location, now))
    }

    /// Releases a permit of a limit that this node's policy does not have.
    pub(crate) async fn release(&self, id: CounterId, rule: Rule, amount: u64, receipt: Micros) {
        let counter = Counter { id, rule: rule.into(), is_long: false };
        self.apply_eventually(
            Operation::adjusting(counter, Adjustment::Refund { amount, receipt }),
            None,
        )
        .await;
    }

    async fn apply_or_fail(&self, operation: Operation) -> Option<Reading> {
        let result = self.send(smallvec![operation], None).await;
        if let Err(Undecided::Unanswered(call)) = result {
            self.outage.doubts.add(*call);
            return None;
        }
        result.ok()
    }

    /// How the counter would stand after the adjustment.
    async fn peek(&self, counter: Counter, adjustment: Adjustment) -> Option<Reading> {
        let peek = Operation { counter, amount: 0, keep: 0, action: Action::Peek };
        let (operations, mut readings) = self.shared.decide(smallvec![peek], None).await.ok()?;
        let (peek, mut reading) = (operations.first()?, readings.pop()?);
        let lacking =
            self.outage.take_in(peek, &reading, 0, (self.clock.now(), Access::Peek), &*self.shared);
        for adjustment in [Adjustment::force(lacking), adjustment] {
            reading.adjust(&peek.counter.rule, adjustment);
        }
        Some(reading)
    }

    /// Another node that has the counter cached as exhausted finds out within a second.
    pub(super) async fn clear(&self, counter: Counter) -> Result<(), Unavailable> {
        let id = counter.id;
        let cleared = self
            .apply_or_fail(Operation { counter, amount: 0, keep: 0, action: Action::Clear })
            .await;
        self.cache.forget(&id);
        cleared.map(drop).ok_or(Unavailable)
    }

    /// Deletes everything that the fleet has stored, and keeps this node from putting it back.
    pub(crate) fn purge(&self) -> Result<(), String> {
        self.outage.forget_all();
        self.shared.purge()
    }

    /// How many counters have usage that the store has yet to hear of.
    pub(crate) fn unsettled(&self) -> usize {
        self.outage.unsettled(self.clock.now())
    }

    /// What this node owes. `is_complete` adds all that it knows.
    pub(crate) fn save(&self, is_complete: bool) -> SavedOutage {
        if is_complete {
            self.outage.doubts.guess_now(&self.outage, self.clock.now());
        }
        self.outage.save(is_complete, self.shared.health().error.is_some(), self.clock.now())
    }

    pub(crate) fn restore(&self, saved: SavedOutage) {
        self.outage.restore(saved, self.clock.now());
    }
}
