//! Envoy's form of a request: several descriptors, matched each on its own and charged all or nothing.

mod descriptor;
mod status;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use arc_swap::Guard;

use tidegate_core::{MAX_TIME, Micros};

use super::{
    Decision, Engine, Loaded, Pending,
    operate::describe,
    plan::{Plan, Planned, Role},
    stores::Stores,
};
use crate::{
    Policy, RequestError, clock::micros, key::Parts, policy::attributes::Completion,
    store::memory::Amendment,
};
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
struct Plans {
    charges: Plan,
    refunds: Plan,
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
        self.decide_call_by(call, std::future::pending()).await
    }

    /// As [`decide_call`](Self::decide_call). But if Redis has not answered when `deadline` is ready,
    /// `on_store_error` decides at once. If that refuses, whatever Redis charges later is given back.
    pub async fn decide_call_by(
        &self,
        call: Call<'_>,
        deadline: impl Future<Output = ()>,
    ) -> Result<CallDecision, RequestError> {
        let (mut deadline, mut is_late) = (pin!(deadline), false);
        let mut in_time = async |pending: &mut Pending| {
            poll_fn(|context| match Pin::new(&mut *pending).poll(context) {
                Poll::Ready(decision) => Poll::Ready(Some(decision)),
                Poll::Pending => {
                    is_late = is_late || deadline.as_mut().poll(context).is_ready();
                    if is_late { Poll::Ready(None) } else { Poll::Pending }
                }
            })
            .await
        };
        let (mut reach, mut refunds) = (Reach::default(), Vec::new());
        let mut pending = self.submit_call(call, &mut reach, &mut refunds)?;
        let decision = match in_time(&mut pending).await {
            Some(decision) => decision,
            None => {
                let at_once = Call { is_offline: true, ..call.waiting_at_most(Duration::ZERO) };
                reach = Reach::default();
                let decision = self.submit_call(at_once, &mut reach, &mut refunds)?.await;
                pending.supersede(decision.is_allowed());
                decision
            }
        };
        let mut refunded = None;
        if !refunds.is_empty() && decision.is_allowed() {
            let work = refund(self.stores.clone(), decision.loaded.clone(), refunds);
            refunded = in_time(&mut Pending::start(&self.stores, None, work)).await.map(Box::new);
        }
        self.show(&decision, &|description| {
            for (descriptor, reached) in call
                .descriptors
                .iter()
                .zip(&reach.descriptors)
                .filter(|(_, reached)| !reached.is_refund)
            {
                if decision.denial.is_none() || reached.is_denied {
                    let is_own =
                        |counter| reach.counters[reached.counters.clone()].contains(&counter);
                    describe(
                        &InDomain { domain: call.domain, descriptor },
                        &decision,
                        is_own,
                        description,
                    );
                }
            }
        });
        Ok(CallDecision { decision, refunds: refunded, reach })
    }

    #[inline]
    fn submit_call(
        &self,
        call: Call<'_>,
        reach: &mut Reach,
        refunds: &mut Vec<Planned>,
    ) -> Result<Pending, RequestError> {
        let (loaded, now) = self.stores.current();
        let mut plans = Plans::default();
        loaded.plan_call(call, now, &mut plans, reach)?;
        refunds.clone_from(&plans.refunds.charges);
        Ok(self.charge(loaded, &plans.charges, now, Completion::Never, false))
    }
}

impl Loaded {
    #[inline]
    fn plan_call(
        &self,
        call: Call<'_>,
        now: Micros,
        plans: &mut Plans,
        reach: &mut Reach,
    ) -> Result<(), RequestError> {
        call.check()?;
        let Plans { charges, refunds } = plans;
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
            whole.skipped.extend_from_slice(&own.skipped);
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
            }
            reach.descriptors.push(Reached {
                counters: first..reach.counters.len(),
                is_refund: descriptor.is_refund,
                is_denied: own.denial.is_some() && !descriptor.is_refund,
                is_unlimited: own.is_unlimited,
            });
        }
        charges.wait_at_most(call.patience.map_or(Micros::MAX, micros), self);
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
    let mut decision = Decision::new(Guard::from_inner(loaded.clone()), stores.clock.now(), None);
    for planned in &refunds {
        let (mut owed, mut last) = (planned.cost, None);
        for home in loaded.homes(planned) {
            let give_back = |amount, receipt| {
                stores.amend(&loaded, planned, home, Amendment::Refund { amount, receipt })
            };
            let Some(mut standing) = give_back(0, MAX_TIME).await else { continue };
            for _ in 0..REFUND_REACH {
                if owed == 0 || standing.used() == 0 {
                    break;
                }
                let amount = owed.min(standing.used());
                let Some(next) = give_back(amount, standing.receipt()).await else { break };
                // Unless the newest hit is gone, it had enough to give.
                let is_gone = next.receipt() < standing.receipt();
                owed -= if is_gone {
                    standing.used().saturating_sub(next.used()).min(amount)
                } else {
                    amount
                };
                standing = next;
            }
            last = Some(standing);
        }
        last.into_iter().for_each(|standing| decision.record(planned, standing, false));
    }
    decision.conclude();
    decision
}
