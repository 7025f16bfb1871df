//! Gives back what an attempt has taken, when one of its later steps refuses.

use futures_util::future::join_all;
use tidegate_core::Adjustment;

use super::{Attempt, Step};
use crate::store::{
    Access,
    fleet::{Action, Operation, cache::Refresh},
};

impl Attempt<'_> {
    /// Undoes what needs no call: what was taken from a lease or drawn without the store, and claims to refresh.
    pub(super) fn undo_on_this_node(&mut self) {
        for ((step, charge), answer) in
            self.steps.iter_mut().zip(self.charges).zip(&self.result.answers)
        {
            match step {
                Step::Local | Step::Charged(..) => continue,
                _ if self.access == Access::Peek => {}
                Step::Drawn(counter, after) => {
                    let receipt = after.receipt(answer.map_or(self.began, |answer| answer.time));
                    let refund = Adjustment::Refund { amount: charge.cost, receipt };
                    self.fleet.outage.defer(
                        counter.clone(),
                        refund,
                        true,
                        (self.store.clock.now(), self.access),
                    );
                }
                Step::Prepaid(counter, prepayment) => {
                    self.fleet.cache.put_back(counter, charge.cost, *prepayment)
                }
                Step::ToAsk(counter, Refresh { is_claimed: true, .. }) => {
                    self.fleet.cache.cancel_refresh(&counter.id)
                }
                _ => {}
            }
            *step = Step::Done;
        }
    }

    /// Undoes all that has been taken so far.
    pub(super) async fn give_back(&mut self) {
        self.undo_on_this_node();
        let (fleet, waited, mut refunds) = (self.fleet, self.waited(), Vec::new());
        for (at, step) in self.steps.iter_mut().enumerate() {
            let Step::Charged(counter, receipt) = step else { continue };
            let (rule, action) = (counter.rule.clone(), Action::Refund { receipt: *receipt });
            let refund = Operation {
                counter: counter.clone(),
                amount: self.charges[at].cost,
                keep: 0,
                action,
            };
            refunds.push(async move { (at, rule, fleet.apply_eventually(refund, waited).await) });
            *step = Step::Done;
        }
        if refunds.is_empty() {
            return;
        }
        for (at, rule, reading) in join_all(refunds).await {
            match (reading, &mut self.result.answers[at]) {
                (Some(reading), Some(answer)) => {
                    answer.outcome = rule.outcome(&reading.state, reading.now, None)
                }
                _ => self.result.in_doubt.push(at),
            }
        }
    }
}
