//! Envoy's form of a request: several descriptors, matched each on its own and charged all or nothing.

mod descriptor;
mod status;

use std::{sync::Arc, time::Duration};

use arc_swap::Guard;
use smallvec::SmallVec;
use tidegate_core::{MAX_TIME, Micros};

use super::{
    Decision, Engine, Loaded, Pending,
    plan::{Plan, Planned, Role},
    stores::{Answer, Stores},
};
use crate::{Policy, RequestError, clock::micros, key::Parts, store::memory::Amendment};
pub use descriptor::Descriptor;
use descriptor::InDomain;
pub use status::{CallDecision, DescriptorStatus};
use status::{Reach, Reached};

const MAX_DESCRIPTORS: usize = 256;
const MAX_ENTRIES: usize = 256;
/// How many of a window's newest times or slices one refund can reach back through.
const REFUND_REACH: usize = 64;

/// Several [`Descriptor`]s that pass or are refused together. A counter that two of them reach is
/// charged once, at the greater cost.
///
/// Nobody says how a call's request ends, so `concurrency`, `breaker` and `count` limits leave it alone.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a> {
    domain: &'a str,
    descriptors: &'a [Descriptor<'a>],
    patience: Option<Duration>,
    is_offline: bool,
}

impl<'a> Call<'a> {
    /// From 1 to 256 descriptors, each of at most 256 entries.
    pub fn new(domain: &'a str, descriptors: &'a [Descriptor<'a>]) -> Self {
        Self { domain, descriptors, patience: None, is_offline: false }
    }

    /// Refuses it if its turn in a bucket's queue would come later than this.
    pub fn waiting_at_most(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// Decides it at once, as if Redis were down. For a call that can wait for Redis no longer.
    pub fn offline(self) -> Self {
        Self { is_offline: true, ..self }
    }

    fn check(&self) -> Result<(), RequestError> {
        let entries = || self.descriptors.iter().map(|descriptor| &descriptor.entries);
        Err(RequestError::BadCall(match self.descriptors.len() {
            _ if self.domain.is_empty() => "the domain is empty",
            0 => "there are no descriptors",
            many if many > MAX_DESCRIPTORS => "a call can have at most 256 descriptors",
            _ if entries().any(|entries| entries.len() > MAX_ENTRIES) => {
                "a descriptor can have at most 256 entries"
            }
            _ => return Ok(()),
        }))
    }
}

#[derive(Default)]
struct CallPlan {
    charges: Plan,
    refunds: Plan,
    reach: Reach,
}

impl Engine {
    /// Decides a call. If it is allowed, its charges are made, and then its refunds.
    ///
    /// ```
    /// use tidegate::{Call, Descriptor, Engine};
    ///
    /// # pollster::block_on(async {
    /// let engine = Engine::new("limits: [{name: per-user, key: user, rate: 2/min}]".parse()?)?;
    /// let both = [Descriptor::new([("user", "ann")]), Descriptor::new([("user", "bob")]).cost(2)];
    /// assert!(engine.decide_call(Call::new("api", &both)).await?.decision().is_allowed());
    /// assert!(!engine.decide_call(Call::new("api", &both)).await?.decision().is_allowed());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub async fn decide_call(&self, call: Call<'_>) -> Result<CallDecision, RequestError> {
        let (pending, refunds, reach) = {
            let (loaded, now) = (self.stores.current(), self.stores.clock.now());
            let mut plan = CallPlan::default();
            loaded.plan_call(call, now, &mut plan)?;
            let refunds = (!plan.refunds.charges.is_empty()).then(|| plan.refunds.charges.to_vec());
            (self.charge(loaded, &plan.charges, now, false, false), refunds, plan.reach)
        };
        let decision = pending.await;
        let refunds = match refunds.filter(|_| decision.is_allowed()) {
            Some(refunds) => {
                let work = refund(self.stores.clone(), decision.loaded.clone(), refunds);
                Some(Box::new(Pending::start(&self.stores, None, work).await))
            }
            None => None,
        };
        Ok(CallDecision { decision, refunds, reach })
    }
}

impl Loaded {
    #[inline]
    fn plan_call(
        &self,
        call: Call<'_>,
        now: Micros,
        plan: &mut CallPlan,
    ) -> Result<(), RequestError> {
        call.check()?;
        let CallPlan { charges, refunds, reach } = plan;
        for (nth, descriptor) in (0..).zip(call.descriptors) {
            let (source, mut own) = (InDomain { domain: call.domain, descriptor }, Plan::default());
            self.plan_unreplaced(&source, self.own_limit(&source)?, now, &mut own)?;
            let (whole, first) = (
                if descriptor.is_refund { &mut *refunds } else { &mut *charges },
                reach.counters.len(),
            );
            whole.denial = whole.denial.or(own.denial);
            whole.is_work |= own.is_work;
            whole.replacing.append(&mut own.replacing);
            for charge in &own.charges {
                let limit = self.limit(charge);
                let same =
                    |other: &&mut Planned| (other.limit, other.key) == (charge.limit, charge.key);
                let reached_by = match whole.charges.iter_mut().find(same) {
                    Some(other) => {
                        other.tighten(charge, limit);
                        other.descriptor
                    }
                    None => {
                        whole.charges.push(Planned {
                            descriptor: nth,
                            is_offline: call.is_offline,
                            ..*charge
                        });
                        nth
                    }
                };
                reach.counters.push((charge.limit, reached_by));
                whole.is_work |= call.patience.is_some() && limit.may_delay();
            }
            reach.descriptors.push(Reached {
                counters: first..reach.counters.len(),
                is_refund: descriptor.is_refund,
                is_denied: own.denial.is_some() && !descriptor.is_refund,
                is_unlimited: own.is_unlimited,
            });
        }
        charges.patience = call.patience.map(micros);
        charges.drop_replaced(&self.policy);
        refunds.drop_replaced(&self.policy);
        refunds.charges.retain(|refund| matches!(refund.role, Role::Own));
        Ok(())
    }

    /// The charge for a descriptor that brings its own limit.
    #[inline]
    fn own_limit(&self, source: &InDomain<'_>) -> Result<Option<Planned>, RequestError> {
        let InDomain { domain, descriptor } = *source;
        let Some((count, period)) = descriptor.limit else { return Ok(None) };
        let nth = Policy::DESCRIPTOR_PERIODS
            .iter()
            .position(|&known| Duration::from_secs(known) == period);
        let nth = nth.ok_or(RequestError::BadCall("a descriptor's limit has no known unit"))?;
        if self
            .policy
            .descriptor_limits
            .as_ref()
            .is_some_and(|known| !known.iter().any(|one| one == domain))
        {
            return Ok(None);
        }
        let mut key = Parts::default();
        let entries = descriptor.entries.iter().flat_map(|(key, value)| [&**key, &**value]);
        std::iter::once(domain).chain(entries).for_each(|part| key.push(part.as_bytes()));
        let limit = (self.policy.written_limits().len() + nth) as u32;
        let charge = self.planned(limit, 0, Role::Own, &key.0, descriptor.cost);
        Ok(Some(Planned { cut: (u32::MAX - count).into(), ..charge }))
    }
}

/// Nothing says which charge a refund is for, so a window loses its newest hits.
async fn refund(stores: Arc<Stores>, loaded: Arc<Loaded>, refunds: Vec<Planned>) -> Decision {
    let asked: SmallVec<[_; 4]> =
        refunds.iter().map(|refund| Planned { cost: 0, ..*refund }).collect();
    let found = stores.charge(&loaded, &asked, false).await;
    let mut decision = Decision::new(Guard::from_inner(loaded.clone()), found.time, None);
    for (planned, answer) in refunds.iter().zip(found.answers) {
        let Some(Answer { home, .. }) = answer else { continue };
        let give_back = |amount, receipt| {
            stores.amend(&loaded, planned, home, Amendment::Refund { amount, receipt })
        };
        // A bucket takes it all under this receipt. A window takes none, and names its newest hit.
        let Some(mut standing) = give_back(planned.cost, MAX_TIME).await else { continue };
        let is_bucket = loaded.limit(planned).tiers[planned.tier as usize].rule.is_bucket();
        let mut owed = if is_bucket { 0 } else { planned.cost };
        for _ in 0..REFUND_REACH {
            if owed == 0 || standing.used() == 0 {
                break;
            }
            let Some(next) = give_back(owed, standing.receipt()).await else { break };
            // While the same hit is the newest, it had enough to give.
            let given = standing.used().saturating_sub(next.used());
            owed =
                if next.receipt() == standing.receipt() { 0 } else { owed.saturating_sub(given) };
            standing = next;
        }
        decision.record(planned, standing, false);
    }
    decision.conclude();
    decision
}
