//! Plans each descriptor of a call on its own, and merges the plans.

use std::{borrow::Cow, time::Duration};

use tidegate_core::Micros;

use super::{
    Call, InDomain,
    status::{Reach, Reached},
};
use crate::{
    Policy, RequestError,
    key::Parts,
    plan::{Charge, Plan, Standing},
    snapshot::{Role, Snapshot},
};

#[derive(Default)]
pub(super) struct CallPlan<'a> {
    pub(super) charges: Plan<'a>,
    refunds: Option<Box<Plan<'a>>>,
    reach: Reach,
}

impl<'a> CallPlan<'a> {
    #[inline]
    pub(super) fn call(
        &mut self,
        snapshot: &'a Snapshot,
        call: Call<'_>,
        now: Micros,
    ) -> Result<(), RequestError> {
        let Self { charges, refunds, reach } = self;
        for (nth, descriptor) in (0..).zip(call.descriptors) {
            let source = InDomain { domain: call.domain, descriptor };
            let mut own = Plan::default();
            own.add(snapshot, &source, own_limit(snapshot, &source)?, now)?;
            let is_unlimited = own.notes.iter().any(|note| {
                matches!(note.standing, Standing::Unlimited(_))
                    && !snapshot.limit(note.limit).state.is_shadow(now)
            });
            let is_denied = own.denial.is_some() && !descriptor.is_refund;

            if descriptor.is_refund && own.notes.iter().any(|note| note.standing.stops_request()) {
                own.charges.clear();
            }
            let whole =
                if descriptor.is_refund { refunds.get_or_insert_default() } else { &mut *charges };
            let first = reach.counters.len();
            whole.merge(&mut own, nth, |counter| reach.counters.push(counter));
            let counters = first..reach.counters.len();
            reach.descriptors.push(Reached {
                counters,
                is_refund: descriptor.is_refund,
                is_denied,
                is_unlimited,
            });
        }

        // A limit that one descriptor reaches may replace a limit that another does, so denials are worked out last.
        charges.finish(&snapshot.policy)?;
        for note in
            charges.notes_in_force(&snapshot.policy).filter(|note| note.standing.stops_request())
        {
            reach.descriptors[usize::from(note.descriptor)].is_denied = true;
        }
        refunds.as_mut().map_or(Ok(()), |refunds| refunds.finish(&snapshot.policy))
    }

    #[inline]
    pub(super) fn into_refunds_and_reach(self) -> (Vec<Charge<'static>>, Reach) {
        let refunds = self.refunds.iter().flat_map(|refunds| &refunds.charges);
        let own = refunds.filter(|refund| refund.binding.role == Role::Own && !refund.awaits_scale);
        (own.map(Charge::to_static).collect(), self.reach)
    }
}

/// The charge for a descriptor that brings its own limit. The policy has a built-in limit for each period,
/// which the descriptor's count reduces.
#[inline]
fn own_limit<'a>(
    snapshot: &'a Snapshot,
    source: &InDomain<'_>,
) -> Result<Option<Charge<'a>>, RequestError> {
    let InDomain { domain, descriptor } = *source;
    let Some((count, period)) = descriptor.limit else { return Ok(None) };
    let nth =
        Policy::DESCRIPTOR_PERIODS.iter().position(|&known| Duration::from_secs(known) == period);
    let nth = nth.ok_or(RequestError::BadCall("a descriptor's limit has no known unit"))?;
    if let Some(domains) = &snapshot.policy.descriptor_limits
        && !domains.iter().any(|known| known == domain)
    {
        return Ok(None);
    }
    let mut key = Parts::default();
    key.push(domain.as_bytes());
    for (name, value) in &descriptor.entries {
        key.push(name.as_bytes());
        key.push(value.as_bytes());
    }
    let limit = &snapshot.limits[snapshot.policy.written_limits().len() + nth];
    let mut charge =
        Charge::new(Cow::Borrowed(&limit.tiers[0]), limit.store_key(&key.0), descriptor.cost);
    charge.holdback.reduction = (u32::MAX - count).into();
    Ok(Some(charge))
}
