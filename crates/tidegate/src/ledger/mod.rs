//! The record of what a request took from each counter, and every way in which that is corrected:
//! when the request is refused after all, when its caller leaves, and when it completes.

mod ending;

use tidegate_core::{Adjustment, Micros};

use crate::{
    node::Node,
    plan::Charge,
    policy::limit::{Cost, Limit},
    request::parse_cost,
    snapshot::Snapshot,
    store::{Access, Answer, Location},
};
pub use ending::Ending;

/// A counter can owe what it admits in this many periods. Without a bound, one absurd cost would lock it for years.
const MAX_DEBT_PERIODS: u64 = 3;

/// A charge that a counter has taken.
#[derive(Clone)]
pub(crate) struct Hold {
    pub(crate) charge: Charge<'static>,
    pub(crate) location: Location,
    /// Names the charge to its counter.
    pub(crate) receipt: Micros,
    /// When the request could go ahead.
    pub(crate) turn: Micros,
    /// From the limit's `settle_from`.
    pub(crate) real_cost: Option<u64>,
}

/// A permit has lapsed, or the fleet cannot be reached.
pub(crate) struct NotRenewed;

impl Hold {
    pub(crate) fn new(charge: Charge<'static>, answer: &Answer) -> Self {
        Self {
            charge,
            location: answer.location,
            receipt: answer.outcome.receipt(answer.time),
            turn: answer.time.saturating_add(answer.outcome.delay()).min(tidegate_core::MAX_TIME),
            real_cost: None,
        }
    }

    /// The charge under the rule that now holds for its counter. `None` if its limit is gone.
    fn current(&self, snapshot: &Snapshot) -> Option<Charge<'static>> {
        Some(self.charge.under(snapshot.rebind(&self.charge.binding)?.into_owned()))
    }

    /// Takes the real cost from a response's headers, if the limit has `settle_from`.
    pub(crate) fn read_cost<'a>(
        &mut self,
        snapshot: &Snapshot,
        header: impl Fn(&str) -> Option<&'a str>,
    ) {
        let binding = snapshot.rebind(&self.charge.binding);
        let written = binding.and_then(|binding| header(binding.limit.spec.settle_from.as_ref()?));
        self.real_cost = written.and_then(parse_cost).or(self.real_cost);
    }

    /// The adjustment that admission has the driver make, for a request that will not go ahead. A bucket
    /// declines it if a later turn has been booked.
    pub(crate) fn withdrawal(&self) -> Adjustment {
        Adjustment::Withdraw { amount: self.charge.cost, receipt: self.receipt, turn: self.turn }
    }

    /// What the request has to pay in the end. `ending` is `None` if nobody reported one.
    pub(crate) fn owed(&self, limit: &Limit, ending: Option<Ending>) -> u64 {
        let is_counted = match (&limit.count, ending) {
            (Some(count), Some(ending)) => ending.is_counted_by(count),
            _ => true,
        };
        let reported = match limit.cost {
            Cost::Fixed(_) => None,
            _ => ending.and_then(|ending| ending.cost),
        };
        if limit.concurrency().is_some() || !is_counted {
            return 0;
        }
        self.real_cost.or(reported).unwrap_or(self.charge.cost)
    }

    /// What the request's completion changes.
    fn settlement(
        &self,
        charge: &Charge<'_>,
        ending: Option<Ending>,
        now: Micros,
    ) -> Option<Adjustment> {
        let owed = self.owed(charge.spec(), ending);
        match owed.checked_sub(charge.cost) {
            Some(0) => None,
            Some(more) => {
                warn_of_absurd_cost(charge, more, now);
                Some(debt(charge, more))
            }
            None => Some(Adjustment::Refund { amount: charge.cost - owed, receipt: self.receipt }),
        }
    }

    /// Releases a permit, or corrects a charge to what the request really cost.
    pub(crate) async fn settle(&self, node: &Node, ending: Option<Ending>) {
        // A limit that is gone may come back with the next reload, and must not find the permit still taken.
        let charge = self.current(&node.snapshot.load()).unwrap_or_else(|| self.charge.clone());
        if let Some(adjustment) = self.settlement(&charge, ending, node.clock().now()) {
            // If it fails now, the store makes it later.
            let _ = node
                .store
                .adjust(charge.for_store(), self.location, adjustment, Access::Write)
                .await;
            node.queues.wake_head(charge.key.fingerprint);
        }
    }

    /// Takes a permit again from now, and returns the new hold. One of the two must then be settled.
    /// `None` if this is no permit.
    pub(crate) async fn renewed(&self, node: &Node) -> Result<Option<Self>, NotRenewed> {
        let charge = self.current(&node.snapshot.load());
        let Some(charge) = charge.filter(|charge| charge.binding.holds_permits()) else {
            return Ok(None);
        };
        let again = Adjustment::force(charge.cost);
        let answer =
            node.store.adjust(charge.for_store(), self.location, again, Access::Write).await;
        let lapsed_at = self.receipt + charge.spec().hold();
        let renewed = Self::new(charge, &answer.map_err(|_| NotRenewed)?);
        if renewed.receipt >= lapsed_at {
            renewed.settle(node, None).await;
            return Err(NotRenewed);
        }
        Ok(Some(renewed))
    }
}

/// The most that a counter can have in use, debt included.
fn debt_ceiling(charge: &Charge<'_>) -> u64 {
    let tier = &charge.binding.tier;
    tier.rule
        .most_at_once()
        .saturating_add(tier.quota.rate.count().saturating_mul(MAX_DEBT_PERIODS))
}

/// Charges an amount whether it fits or not, as far as the bound on debt allows.
pub(crate) fn debt(charge: &Charge<'_>, amount: u64) -> Adjustment {
    let ceiling = debt_ceiling(charge);
    Adjustment::Force { amount: amount.min(ceiling), ceiling }
}

pub(crate) fn warn_of_absurd_cost(charge: &Charge<'_>, amount: u64, now: Micros) {
    let (ceiling, name) = (debt_ceiling(charge), &charge.spec().name);
    if amount > ceiling && charge.binding.limit.tally.may_warn(now) {
        tracing::warn!(
            "a cost of {amount} is more than limit `{name}` can ever be owed, so it is cut to {ceiling}"
        );
    }
}
