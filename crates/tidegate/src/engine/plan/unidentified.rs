//! Requests that lack the key which a limit counts by: those whose credential was rejected, and CORS
//! preflights, which a browser sends without credentials. Neither may go unlimited for it.

use std::net::IpAddr;

use tidegate_core::Micros;

use super::{PAST_ANY_TIER, Plan, Planned, Role, Standing};
use crate::{
    Policy, RequestError,
    engine::{Loaded, operate::tally::Event},
    key::{Parts, digest},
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
            if address.is_none() {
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

    /// The counter that a key's preflights have to themselves.
    pub(in crate::engine) fn preflight_counter(&self, position: u32, key: &[u8]) -> Planned {
        let mut key = Parts(key.into());
        key.push_number(PAST_ANY_TIER + 3);
        let cost = match self.policy.limits[position as usize].cost {
            Cost::Fixed(cost) => cost,
            _ => 1,
        };
        self.planned(position, 0, Role::Preflight, &key.0, cost)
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
                self.write_preflight_address(source, &mut own);
            }
            add(self.preflight_counter(position, &own.0));
        }
        if limit.ban.is_some() && !key.is_empty() {
            self.counters_of(position, key)
                .into_iter()
                .filter(|one| one.role == Role::Ban)
                .for_each(add);
            plan.is_work = true;
        }
    }

    /// Behind a balancer that is not in `trusted_proxies`, every preflight has the balancer's address, and
    /// one counter would refuse all its users. So the clients that it names are spread over many counters.
    /// Their number is fixed, because any client can pose as such a balancer.
    fn write_preflight_address(&self, source: &impl Source, key: &mut Parts) {
        const COUNTERS_FOR_A_BALANCER: u128 = 1_024;
        let attributes = &self.policy.attributes;
        let address = attributes.client_address(source);
        self.write_address(address, key);
        if let Some(client) = address.and_then(|ip| attributes.trust.client_behind(source, ip)) {
            let mut named = Parts::default();
            self.write_address(Some(client), &mut named);
            let counter = u128::from_be_bytes(digest(&named.0)) % COUNTERS_FOR_A_BALANCER;
            key.push_number(counter as u64);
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
