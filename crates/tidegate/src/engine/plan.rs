//! From a request's attributes to the charges it needs. Nothing here touches a counter.

use smallvec::SmallVec;
use tidegate_core::Micros;

use super::Loaded;
use crate::{
    RequestError,
    key::Parts,
    policy::{
        attributes::{Source, View, Views, value::Value},
        limit::{Cost, Limit},
        matching::Candidates,
        spec::OnMissing,
    },
    store::memory::Fingerprint,
};

/// What a request needs from the store.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) denial: Option<Denial>,
    /// In the order of the file.
    pub(super) charges: SmallVec<[Planned; 4]>,
}

/// A refusal that no counter had a part in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Denial {
    Listed,
    /// By a limit, for want of one part of its key.
    MissingKey {
        limit: usize,
        part: usize,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Planned {
    pub(super) limit: u32,
    pub(super) tier: u32,
    pub(super) key: Fingerprint,
    pub(super) cost: u64,
}

/// Where one limit stands with one request.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    NoMatch,
    Excepted,
    Preflight,
    /// By the override at this position.
    Unlimited(usize),
    /// Skipped, for want of this part of the key.
    MissingKey(usize),
    Denies(usize),
    /// With the position of the override, if one holds.
    Applies(Option<usize>),
}

impl Loaded {
    #[inline]
    pub(super) fn plan(
        &self,
        source: &impl Source,
        now: Micros,
        plan: &mut Plan,
    ) -> Result<(), RequestError> {
        let policy = &self.policy;
        let mut views = Views::new();
        policy.attributes.resolve(source, now, &mut views)?;
        if views.iter().any(|view| policy.deny.find(view).is_some()) {
            plan.denial = Some(Denial::Listed);
        } else if !policy.allow.holds_for_all(&views) {
            for &limit in policy.index.candidates(&views, &mut Candidates::new()) {
                if let Standing::Denies(part) = self.plan_limit(limit, source, &views, plan)? {
                    plan.denial = Some(Denial::MissingKey { limit: limit as usize, part });
                    plan.charges.clear();
                    break;
                }
            }
        }
        Ok(())
    }

    /// Adds one limit's charges. Readings of the request that differ in their key each add one.
    pub(super) fn plan_limit(
        &self,
        position: u32,
        source: &impl Source,
        views: &[View<'_>],
        plan: &mut Plan,
    ) -> Result<Standing, RequestError> {
        let limit = &self.policy.limits[position as usize];
        let selected =
            |view: &&View<'_>| limit.selects.is_empty() || limit.selects.find(view).is_some();
        let mut matching = views.iter().filter(selected).peekable();
        if matching.peek().is_none() {
            return Ok(Standing::NoMatch);
        }
        if limit.except.holds_for_all(views) {
            return Ok(Standing::Excepted);
        }
        if !limit.key.is_empty() && source.is_preflight() {
            return Ok(Standing::Preflight);
        }
        let special = first_override(limit, views);
        let tier = match special.map(|at| (at, limit.overrides[at].tier)) {
            None => 0,
            Some((_, Some(tier))) => tier as u32,
            Some((at, None)) => return Ok(Standing::Unlimited(at)),
        };

        let (first_charge, mut standing) = (plan.charges.len(), Standing::NoMatch);
        for view in matching {
            let mut key = Parts::default();
            if let Err(part) = self.write_key(limit, view, &mut key) {
                match limit.on_missing {
                    OnMissing::Shared => key.0.clear(),
                    OnMissing::Deny if !limit.shadow => return Ok(Standing::Denies(part)),
                    _ => {
                        standing = Standing::MissingKey(part);
                        continue;
                    }
                }
            }
            let cost = match self.cost(limit, view, source) {
                Err(_) if limit.shadow => continue,
                cost => cost?,
            };
            let key = self.counters[position as usize].fingerprinter.of(&key.0);
            match plan.charges[first_charge..].iter_mut().find(|planned| planned.key == key) {
                Some(planned) => planned.cost = planned.cost.max(cost),
                None => plan.charges.push(Planned { limit: position, tier, key, cost }),
            }
        }
        Ok(if plan.charges.len() > first_charge { Standing::Applies(special) } else { standing })
    }

    /// Fails with the position of the first absent part.
    #[inline]
    fn write_key(&self, limit: &Limit, view: &View<'_>, key: &mut Parts) -> Result<(), usize> {
        for (part, read) in limit.key.iter().enumerate() {
            let found = view.get(read).ok_or(part)?;
            key.push_number(found.origin);
            found.value.write_key(self.policy.attributes.ipv6_prefix, key);
        }
        Ok(())
    }

    #[inline]
    fn cost(
        &self,
        limit: &Limit,
        view: &View<'_>,
        source: &impl Source,
    ) -> Result<u64, RequestError> {
        let read = match &limit.cost {
            Cost::OfRequest => return Ok(source.cost()),
            Cost::Fixed(cost) => return Ok(*cost),
            Cost::Attribute(read) => read,
        };
        let cost = match view.get(read).as_ref().map(|found| &found.value) {
            None => Some(source.cost()),
            Some(Value::Text(text)) => crate::request::parse_cost(text),
            Some(_) => None,
        };
        cost.ok_or_else(|| RequestError::NotACost(self.policy.attributes.name(read).to_owned()))
    }
}

#[inline]
fn first_override(limit: &Limit, views: &[View<'_>]) -> Option<usize> {
    let mut found = Candidates::new();
    let candidates = limit.override_index.candidates(views, &mut found).iter();
    candidates.map(|&at| at as usize).find(|&at| limit.overrides[at].selects.holds_for_all(views))
}
