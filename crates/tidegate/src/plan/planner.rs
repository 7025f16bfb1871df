//! Takes a request through the policy, limit by limit.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::Micros;

use super::{
    Charge, Denial, Keying, Note, Plan, Standing, all_counters,
    key::{first_override, tenant_of, write_key},
};
use crate::{
    RequestError,
    key::Parts,
    policy::{
        attributes::{View, value::Value},
        limit::{Cost, Limit},
        matching::Candidates,
        spec::OnMissing,
    },
    request::{Reporting, Source, parse_cost},
    snapshot::{Allowance, BoundLimit, Snapshot},
    store::Holdback,
};

pub(super) struct Planner<'a, 'r, 'v, S> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) source: &'r S,
    /// The ways in which a backend might read the request. There is nearly always one.
    pub(super) views: &'r [View<'v>],
    pub(super) now: Micros,
    pub(super) plan: &'r mut Plan<'a>,
}

impl<'a, S: Source> Planner<'a, '_, '_, S> {
    #[inline]
    pub(super) fn request(&mut self, instead: Option<Charge<'a>>) -> Result<(), RequestError> {
        let policy = &*self.snapshot.policy;
        if self.views.iter().any(|view| policy.deny.find(view).is_some()) {
            self.plan.denial = Some(Denial::Listed);
            return Ok(());
        }
        if policy.allow.holds_for_all(self.views) {
            return Ok(());
        }
        if let Some(charge) = instead {
            self.plan.charges.push(charge);
            return Ok(());
        }

        let mut found = Candidates::new();
        let positions = match self.source.only() {
            Some(name) => std::slice::from_ref(policy.position_of(name)?),
            None => policy.index.candidates(self.views, &mut found),
        };
        let is_preflight = self.source.is_preflight();
        let keying = if is_preflight { Keying::Preflight } else { Keying::Own };
        for &position in positions {
            let limit = self.snapshot.limit(position);
            // The usual request gets a copy of the code in which the compiler knows both arguments.
            let standing = match (self.views, keying) {
                (one @ [_], Keying::Own) => self.limit_for_views(limit, one, Keying::Own),
                _ => self.limit(limit, keying),
            };
            self.note(position, standing, keying);
        }
        if is_preflight || self.views.iter().any(View::has_rejected_credential) {
            self.count_by_address();
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn note(&mut self, limit: u32, standing: Standing, keying: Keying) {
        let is_plain =
            standing.is_charged() || matches!(standing, Standing::NoMatch | Standing::Excepted);
        if !is_plain || self.plan.is_traced {
            self.plan.notes.push(Note { limit, descriptor: 0, standing, keying });
        }
    }

    /// Adds one limit's charges. Views of the request that differ in their key each add their own.
    #[inline(never)]
    pub(super) fn limit(&mut self, limit: &'a BoundLimit, keying: Keying) -> Standing {
        self.limit_for_views(limit, self.views, keying)
    }

    #[inline(always)]
    fn limit_for_views(
        &mut self,
        limit: &'a BoundLimit,
        views: &[View<'_>],
        keying: Keying,
    ) -> Standing {
        let spec = &*limit.state.spec;
        let first_charge = self.plan.charges.len();
        let mut standing = Standing::NoMatch;
        for view in views {
            if !self.matches(spec, view, keying) {
                continue;
            }
            if matches!(standing, Standing::NoMatch) && spec.except.holds_for_all(views) {
                return Standing::Excepted;
            }
            let of_view = self.add_charges(limit, view, keying, first_charge);
            if of_view.stops_request() {
                return of_view;
            }
            // A view that charges outranks one that does not.
            if of_view.is_charged() || !standing.is_charged() {
                standing = of_view;
            }
        }
        if !spec.replaces.is_empty() && self.replaces_others(limit, standing, keying) {
            self.plan.replacing.push(limit.state.position);
        }
        standing
    }

    #[inline(always)]
    fn matches(&self, limit: &Limit, view: &View<'_>, keying: Keying) -> bool {
        limit.selects.is_empty()
            || self.source.only().is_some()
            || limit.selects.find(view).is_some()
            || matches!(keying, Keying::ByAddress(_)) && limit.selects.might_hold(view)
    }

    /// Replacing works in the caller's favour, so it must hold however the request is read.
    #[inline(never)]
    fn replaces_others(&self, limit: &BoundLimit, standing: Standing, keying: Keying) -> bool {
        let spec = &limit.state.spec;
        let applies = |view| self.matches(spec, view, keying) && spec.except.find(view).is_none();
        matches!(standing, Standing::Applies(_) | Standing::Unlimited(_))
            && !matches!(keying, Keying::ByAddress(_))
            && !limit.state.controls.is_shadow(self.now)
            && self.views.iter().all(applies)
    }

    /// Adds the charges for one view of a request that the limit matches.
    #[inline(always)]
    fn add_charges(
        &mut self,
        limit: &'a BoundLimit,
        view: &View<'_>,
        keying: Keying,
        first_charge: usize,
    ) -> Standing {
        let spec = &*limit.state.spec;
        let mut key = Parts::default();
        let absent = write_key(&self.snapshot.policy, spec, view, keying, &mut key).err();
        let has_counter = absent.is_none() || spec.on_missing == OnMissing::Shared;
        let key = if absent.is_none() { &key.0[..] } else { &[] };

        let in_policy = first_override(spec, view);
        let mut by_override = in_policy;
        let mut allowance = limit.allowance_from_policy(by_override);
        if has_counter && limit.state.controls.may_have_keys(self.now) {
            match self.apply_controls(limit, key) {
                Err(standing) => return standing,
                Ok(Some(operators)) => (allowance, by_override) = (operators, None),
                Ok(None) => {}
            }
        }

        if limit.needs_admission
            && spec.needs_completion()
            && self.source.reporting() == Reporting::Never
        {
            return Standing::Unreported;
        }
        let Allowance::Limited(binding) = allowance else {
            return Standing::Unlimited(by_override);
        };
        if let Some(part) = absent
            && matches!(spec.on_missing, OnMissing::Address | OnMissing::Skip)
        {
            return Standing::MissingKey(part);
        }
        if keying == Keying::Preflight && !spec.key.is_empty() {
            self.preflight(limit, key);
            return Standing::Preflight;
        }
        let is_shadow = limit.state.is_shadow(self.now);
        if let Some(part) = absent
            && !has_counter
        {
            return if is_shadow { Standing::MissingKey(part) } else { Standing::Denies(part) };
        }
        let Some(cost) = self.cost(spec, view) else {
            return if is_shadow { Standing::BadCostInShadow } else { Standing::BadCost };
        };

        let (store_key, reserved) = (limit.store_key(key), self.share_reserved_for_others(spec));
        let holdback = Holdback { reserved, reduction: 0 };
        let charge = Charge { is_shadow, holdback, ..Charge::new(binding, store_key, cost) };
        let is_only_charge = !limit.needs_admission
            && !spec.counts_each_tier
            && self.plan.charges.len() == first_charge;
        if is_only_charge {
            self.plan.charges.push(charge);
        } else {
            if spec.is_fair() {
                self.plan
                    .tenants
                    .push((charge.owner, tenant_of(&self.snapshot.policy, limit, view, in_policy)));
            }
            self.add_with_companions(limit, key, charge, first_charge);
        }
        Standing::Applies(by_override)
    }

    /// Takes in what operators have done to a key. It gives their override, if any, and fails if they banned it.
    #[cold]
    fn apply_controls(
        &mut self,
        limit: &'a BoundLimit,
        key: &[u8],
    ) -> Result<Option<Allowance<'static>>, Standing> {
        let Some(controls) = limit.state.controls.of_key(key, self.now) else { return Ok(None) };
        if let Some(until) = controls.banned_until {
            return Err(Standing::Banned(until));
        }
        let allowance = limit.allowance_from_operator(&controls);
        if let Some((is_due, _)) = controls.reset
            && is_due.load(Relaxed)
        {
            self.plan.resets.push((is_due, all_counters(limit, key)));
        }
        Ok(allowance)
    }

    /// In millionths.
    #[inline(always)]
    fn share_reserved_for_others(&self, limit: &Limit) -> u32 {
        match &limit.reserve {
            Some(reserve) if !reserve.selects.holds_for_all(self.views) => reserve.share as u32,
            _ => 0,
        }
    }

    #[inline(never)]
    fn add_with_companions(
        &mut self,
        limit: &'a BoundLimit,
        key: &[u8],
        charge: Charge<'a>,
        first_charge: usize,
    ) {
        self.plan.needs_admission |= limit.needs_admission;
        charge.with_companions(limit, key, |charge| {
            self.plan.push_or_tighten(first_charge, charge);
        });
    }

    /// `None` if the attribute that holds it is not a number.
    #[inline(always)]
    fn cost(&self, limit: &Limit, view: &View<'_>) -> Option<u64> {
        match &limit.cost {
            Cost::OfRequest => Some(self.source.cost()),
            Cost::Fixed(cost) => Some(*cost),
            Cost::Attribute(read) => match view.get(read).as_ref().map(|found| &found.value) {
                None => Some(self.source.cost()),
                Some(Value::Text(text)) => parse_cost(text),
                Some(_) => None,
            },
        }
    }
}
