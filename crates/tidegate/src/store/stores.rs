//! The operations that the engine has on counters, wherever they are kept.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Waker},
};

use tidegate_core::{Adjustment, MAX_TIME, Outcome};

use super::{
    Access, Answer, Charge, Charged, Location,
    fleet::{Attempt, Fleet, Unavailable},
    memory::MemoryStore,
};
use crate::Clock;

/// How many of a window's newest times or slices a refund with no receipt can reach back through.
const MAX_REFUND_STEPS: usize = 64;

pub(crate) struct Store {
    pub(crate) memory: Arc<MemoryStore>,
    pub(crate) fleet: Option<Arc<Fleet>>,
    pub(crate) clock: Clock,
}

impl Store {
    /// Asks every counter and, if `may_charge` is set, charges all or none. If the request has meanwhile been
    /// decided without the fleet (`is_superseded`), this node's own counters are not charged.
    pub(crate) async fn charge(
        &self,
        charges: &[Charge<'_>],
        may_charge: bool,
        access: Access,
        is_superseded: impl Fn() -> bool,
    ) -> Charged {
        if let Some(fleet) = &self.fleet {
            return Attempt::new(self, fleet, charges, may_charge, access).run(is_superseded).await;
        }
        let mut charged =
            Charged { is_admitted: may_charge, time: self.clock.now(), ..Charged::default() };
        self.charge_in_memory(charges.iter(), may_charge, access, |nth, answer| {
            charged.is_admitted &= answer.outcome.fits() || charges[nth].is_shadow;
            charged.answers.push(Some(answer));
        });
        charged
    }

    /// As [`charge`](Self::charge) in a fleet, if that needs no call. Otherwise it charges nothing.
    pub(crate) fn charge_without_call(&self, charges: &[Charge<'_>]) -> Option<Charged> {
        Attempt::new(self, self.fleet.as_ref()?, charges, true, Access::Write).run_without_call()
    }

    pub(super) fn charge_in_memory<'a>(
        &self,
        charges: impl ExactSizeIterator<Item = &'a Charge<'a>> + Clone,
        may_charge: bool,
        access: Access,
        mut report: impl FnMut(usize, Answer),
    ) {
        let (charges, time) = (charges.map(Charge::in_memory), self.clock.now());
        let report = |nth, outcome| report(nth, Answer::new(outcome, Location::Memory, time));
        if access == Access::Peek {
            self.memory.peek_all(charges, time, may_charge, report);
        } else {
            self.memory.decide_all(charges, time, may_charge, report);
        }
    }

    /// Changes a counter that was charged earlier, and says how it then stands. If the fleet cannot be reached, it
    /// is done when it can, unless it renews a permit.
    pub(crate) async fn adjust(
        &self,
        charge: Charge<'_>,
        location: Location,
        adjustment: Adjustment,
        access: Access,
    ) -> Result<Answer, Unavailable> {
        if let Location::Shared(id) | Location::Overdraft(id) = location {
            let counter = charge.rule.shared.as_ref().and_then(|shared| shared.counter(id));
            let (Some(fleet), Some(counter)) = (&self.fleet, counter) else {
                return Err(Unavailable);
            };
            return fleet.adjust(counter, location, adjustment, access).await;
        }
        let (key, rule, time) = (charge.key.fingerprint, &charge.rule.local, self.clock.now());
        let outcome = if access == Access::Peek {
            self.memory.peek_adjusted(key, rule, adjustment, time)
        } else {
            self.memory.adjust(key, rule, adjustment, time)
        };
        Ok(Answer::new(outcome, location, time))
    }

    /// Gives back a cost when nothing says which charge it was, so a window loses its newest hits.
    pub(crate) async fn refund_newest(&self, charge: Charge<'_>) -> Option<Outcome> {
        let (mut left_to_refund, mut last) = (charge.cost, None);
        for location in locations(&charge) {
            let refund = |amount, receipt| {
                self.adjust(charge, location, Adjustment::Refund { amount, receipt }, Access::Write)
            };
            let read = self.adjust(charge, location, Adjustment::force(0), Access::Peek);
            let Ok(mut before) = read.await else { continue };
            for _ in 0..MAX_REFUND_STEPS {
                let amount = left_to_refund.min(before.outcome.used());
                if amount == 0 {
                    break;
                }
                let is_bucket = charge.rule.whole.is_bucket();
                let newest = if is_bucket { MAX_TIME } else { before.outcome.receipt(before.time) };
                let Ok(after) = refund(amount, newest).await else { break };
                // If the newest hit remains, it covered the whole refund.
                let newest_was_removed = !is_bucket && after.outcome.receipt(after.time) < newest;
                let given = before.outcome.used().saturating_sub(after.outcome.used());
                left_to_refund -= if newest_was_removed { given.min(amount) } else { amount };
                before = after;
            }
            last = Some(before.outcome);
        }
        last
    }

    /// How a counter stands, with one outcome for each of its shards. Nothing is changed.
    pub(crate) async fn peek(&self, charge: Charge<'_>) -> Result<Vec<Outcome>, Unavailable> {
        let mut outcomes = Vec::new();
        for location in locations(&charge) {
            outcomes.push(
                self.adjust(charge, location, Adjustment::force(0), Access::Peek).await?.outcome,
            );
        }
        Ok(outcomes)
    }

    /// Forgets all that a counter has used, here and in the fleet.
    pub(crate) async fn clear(&self, charge: Charge<'_>) -> Result<(), Unavailable> {
        for location in locations(&charge) {
            if let (Location::Shared(id), Some(fleet)) = (location, &self.fleet)
                && let Some(counter) =
                    charge.rule.shared.as_ref().and_then(|shared| shared.counter(id))
            {
                fleet.clear(counter).await?;
            }
        }
        self.clear_in_memory(charge);
        Ok(())
    }

    pub(crate) fn clear_in_memory(&self, charge: Charge<'_>) {
        self.memory.clear(charge.key.fingerprint, &charge.rule.local, self.clock.now());
    }

    /// Finishes `work` without its caller. It must not wait on anything but the fleet.
    pub(crate) fn detach(&self, mut work: Pin<Box<dyn Future<Output = ()> + Send>>) {
        let is_done = work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        if let Some(fleet) = &self.fleet
            && !is_done
        {
            fleet.shared.spawn(work);
        }
    }
}

/// Every place in which a part of a counter is kept.
fn locations(charge: &Charge<'_>) -> Vec<Location> {
    match &charge.rule.shared {
        Some(shared) => shared.ids(charge.key.digest).map(Location::Shared).collect(),
        None => vec![Location::Memory],
    }
}
