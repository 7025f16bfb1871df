//! What requests count as in a fair queue, and the virtual clock that a returning tenant is lifted to.

use tidegate_core::Micros;

use super::{
    Claim, Tenant,
    lane::{Lane, VirtualTime, weighted},
};

/// A tenant that comes back starts this many usual requests before the others, so that its small bursts do not wait
/// for a whole round of them.
const HEAD_START: f64 = 6.0;
/// No permit counts as held for more than so many times the usual, or the end of one stream would shut its tenant
/// out for long.
const MAX_RATIO: f64 = 1_000.0;
/// With more tenants than this waiting, those that have just come may be enough to take everything.
const CROWD: usize = 32;

/// What a request was counted at when it started.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    /// The id of the queue that counted it.
    pub(super) queue: u64,
    pub(super) at: Micros,
    pub(super) cost: f64,
}

/// A moving average, which one absurd value moves only so far.
#[derive(Clone, Copy, Default)]
struct Usual(Option<f64>);

impl Usual {
    fn get(self) -> f64 {
        self.0.unwrap_or(1.0)
    }

    fn cap(self, value: f64) -> f64 {
        self.0.map_or(value, |usual| value.min(MAX_RATIO * usual))
    }

    fn add(&mut self, value: f64) {
        let value = self.cap(value).max(1.0);
        self.0 = Some(self.0.map_or(value, |usual| usual + (value - usual) / 32.0));
    }
}

#[derive(Default)]
pub(super) struct Accounts {
    /// The most that a tenant had had when one of its requests started: for reserved requests, and for ordinary ones.
    clocks: [VirtualTime; 2],
    /// In tokens for a rate. For permits it is their number times the microseconds for which they are held.
    cost: Usual,
    /// In microseconds. A rate has none.
    hold: Usual,
    hold_squared: Usual,
}

impl Accounts {
    pub(super) fn clock(&self, is_ordinary: bool) -> VirtualTime {
        self.clocks[usize::from(is_ordinary)]
    }

    /// How long the permits that are out at any moment are held for. Long requests weigh more in this than in the
    /// mean, since they have the permits for more of the time.
    pub(super) fn usual_hold(&self) -> Micros {
        (self.hold_squared.get() / self.hold.get()).max(self.hold.get()) as Micros
    }

    /// The least that a tenant counts as having had when it comes back.
    pub(super) fn floor(&self, claim: &Claim) -> VirtualTime {
        self.clock(claim.is_ordinary) - weighted(HEAD_START * self.cost.get(), Tenant::USUAL_WEIGHT)
    }

    /// Estimates the cost of a request that starts, whose tenant has been `served` so much.
    pub(super) fn start(
        &mut self,
        claim: &Claim,
        lane: Option<&Lane>,
        served: VirtualTime,
        tenants: usize,
        now: Micros,
    ) -> f64 {
        let mut cost = claim.cost as f64;
        if claim.is_for_permits {
            cost *= self
                .hold
                .cap(lane.map_or(self.hold.get(), |lane| lane.expected_hold(self.hold.get(), now)));
        } else {
            self.cost.add(cost);
        }
        // The clock also creeps on for those that use their head start, or a crowd of new tenants would stop it and
        // keep the others waiting for ever. Tenants with a backlog must not make it creep. They are never lifted, so it
        // would run away from them, and a returning tenant would start behind them all.
        let has_backlog = lane.is_some_and(|lane| lane.places.len() > 1);
        let step = if has_backlog { 0.0 } else { cost.min(self.cost.get()) };
        let creep = weighted(step / tenants.max(1) as f64, Tenant::USUAL_WEIGHT);
        let clock = &mut self.clocks[usize::from(claim.is_ordinary)];
        *clock =
            if served < *clock && tenants > CROWD { *clock + creep } else { served.max(*clock) };
        cost
    }

    /// The real cost of a request that has ended.
    pub(super) fn end(&mut self, claim: &Claim, used: u64) -> f64 {
        let mut cost = used as f64;
        if claim.is_for_permits {
            let held = self.hold.cap(cost);
            self.hold.add(held);
            self.hold_squared.add(held * held);
            cost = held * claim.cost as f64;
        }
        self.cost.add(cost);
        cost
    }
}
