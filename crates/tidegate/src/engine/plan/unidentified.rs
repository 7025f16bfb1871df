//! Requests that lack the key which a limit counts by: those whose credential was rejected, and CORS
//! preflights, which a browser sends without credentials. Neither may go unlimited for it.

use std::net::IpAddr;

use tidegate_core::Micros;

use super::{PAST_ANY_TIER, Plan, Planned, Role, Standing};
use crate::{
    Policy, RequestError,
    engine::{Loaded, operate::tally::Event},
    key::Parts,
    policy::{
        attributes::{Source, View, value::Value},
        limit::{Cost, Limit},
        spec::OnMissing,
    },
};

/// A policy may have a limit for each of hundreds of plans, and one false credential should not charge them all.
const MAX_GUESSED_LIMITS: usize = 16;

/// How a limit finds a request's counter.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum Keying {
    Own,
    Preflight,
    /// The address stands in for each part of the key whose credential was rejected. Requests with
    /// no known address share a counter.
    ByAddress(Option<IpAddr>),
}

pub(in crate::engine) fn is_matched_by_credential(policy: &Policy, limit: &Limit) -> bool {
    let mut conditions = limit.selects.matchers.iter().flat_map(|matcher| &matcher.0);
    limit.counts_rejected_by_address
        && !limit.singles_clients_out()
        && conditions.any(|condition| policy.attributes.of(&condition.read).may_be_rejected)
}

impl Loaded {
    /// Counts the request by its address under each limit that it skipped, unless another limit of
    /// the same kind already counts its client.
    #[cold]
    pub(super) fn plan_by_address(
        &self,
        source: &impl Source,
        views: &[View<'_>],
        now: Micros,
        plan: &mut Plan,
    ) -> Result<(), RequestError> {
        let Policy { limits, attributes, .. } = &*self.policy;
        let lacks_key = plan.skipped.iter().filter(|(_, why)| matches!(why, Event::MissingKey));
        let mut skipped: Vec<u32> = lacks_key.map(|(position, _)| *position).collect();
        if source.only().is_none() && !source.is_preflight() {
            let might_match = |position: &&u32| {
                views.iter().any(|view| limits[**position as usize].selects.might_hold(view))
            };
            let guessed = self.matched_by_credential.iter().filter(might_match);
            skipped.extend(guessed.take(MAX_GUESSED_LIMITS));
            skipped.sort_unstable();
            skipped.dedup();
        }
        skipped.retain(|&position| {
            let limit = &limits[position as usize];
            limit.on_missing == OnMissing::Address && !self.counts_the_client(plan, position)
        });
        if skipped.is_empty() {
            return Ok(());
        }

        let address = attributes.client_address(source);
        if source.is_preflight() {
            plan.skipped.retain(|(_, why)| !matches!(why, Event::MissingKey));
            // A policy that is keyed on users alone has no need of `trusted_proxies`. Counting a balancer's
            // preflights together would then refuse all its users, and an attacker could skip these limits
            // just as well with a plain request.
            if address.is_none_or(|ip| attributes.trust.client_behind(source, ip).is_some()) {
                return Ok(());
            }
        }
        for position in skipped {
            if source.is_preflight() {
                self.plan_preflight(position, source, &[], plan);
                continue;
            }
            let keying = Keying::ByAddress(address);
            let standing = self.plan_limit(position, source, views, keying, now, plan)?;
            if matches!(standing, Standing::Applies(_) | Standing::Banned(_)) {
                plan.skipped.retain(|(other, _)| *other != position);
                plan.by_address.push(position);
                plan.note(position, standing);
            }
            if plan.denial.is_some() {
                break;
            }
        }
        plan.charges.sort_by_key(|charge| charge.limit);
        Ok(())
    }

    /// Whether the plan already charges this client, in this limit or in an enforced one of its kind.
    fn counts_the_client(&self, plan: &Plan, position: u32) -> bool {
        // A limit on failed logins, or on requests at once, is no bound on the rate of all requests.
        let kind = |limit: &Limit| (std::mem::discriminant(&limit.kind), limit.count.is_some());
        let skipped = &self.policy.limits[position as usize];
        plan.charges.iter().any(|charge| {
            let other = self.limit(charge);
            let is_enforced = !other.shadow && plan.replacer(&self.policy, charge.limit).is_none();
            charge.limit == position
                || other.is_per_client && is_enforced && kind(other) == kind(skipped)
        })
    }

    /// Charges the counter that a key's preflights have to themselves, and checks the key's ban. With no
    /// key, the counter is the address's.
    pub(super) fn plan_preflight(
        &self,
        position: u32,
        source: &impl Source,
        key: &[u8],
        plan: &mut Plan,
    ) {
        let limit = &self.policy.limits[position as usize];
        let mut add = |charge: Planned| {
            if plan.charges.iter().all(|other| other.key != charge.key) {
                plan.charges.push(charge);
            }
        };
        if limit.preflight.is_some() {
            let mut own = Parts(key.into());
            if key.is_empty() {
                self.write_address(self.policy.attributes.client_address(source), &mut own);
            }
            own.push_number(PAST_ANY_TIER + 3);
            let cost = if let Cost::Fixed(cost) = limit.cost { cost } else { 1 };
            add(self.planned(position, 0, Role::Preflight, &own.0, cost));
        }
        if limit.ban.is_some() && !key.is_empty() {
            self.counters_of(position, key)
                .into_iter()
                .filter(|one| one.role == Role::Ban)
                .for_each(add);
            plan.is_work = true;
        }
    }

    pub(super) fn write_address(&self, address: Option<IpAddr>, key: &mut Parts) {
        // This stands where a part's origin does, and is no attribute's origin.
        key.push_number(u64::MAX);
        match address {
            Some(ip) => Value::Ip(ip).write_key(self.policy.attributes.ipv6_prefix, key),
            None => key.push(&[]),
        }
    }
}
