//! Requests that lack the key which a limit counts by: those whose credential was rejected, and CORS
//! preflights, which a browser sends without credentials. Neither may go unlimited for it.

use std::borrow::Cow;

use super::{Charge, Keying, Planner, Standing, charge::mark, key::write_address};
use crate::{
    key::{Parts, digest},
    policy::{
        limit::{Cost, Limit},
        spec::OnMissing,
    },
    request::Source,
    snapshot::BoundLimit,
};

/// A policy may have a limit for each of hundreds of plans, and one false credential should not charge them all.
const MAX_GUESSED_LIMITS: usize = 16;

impl<'a, S: Source> Planner<'a, '_, '_, S> {
    /// Counts the request by its address under each limit that it skipped, unless another limit of
    /// the same kind already counts its client.
    #[cold]
    pub(super) fn count_by_address(&mut self) {
        let address = self.snapshot.policy.attributes.client_address(self.source);
        let is_preflight = self.source.is_preflight();
        let skipped = self.limits_to_count_by_address();
        if is_preflight {
            // A preflight is not expected to have the key, so the metrics should not report it as missing.
            self.plan.notes.retain(|note| !matches!(note.standing, Standing::MissingKey(_)));
        }
        for position in skipped {
            let limit = self.snapshot.limit(position);
            if !is_preflight {
                let keying = Keying::ByAddress(address);
                let standing = self.limit(limit, keying);
                if standing.is_charged() || standing.stops_request() {
                    self.plan.notes.retain(|note| note.limit != position);
                    self.note(position, standing, keying);
                }
            } else if address.is_some() {
                self.preflight(limit, &[]);
                self.note(position, Standing::Preflight, Keying::Preflight);
            }
        }
        self.plan.charges.sort_by_key(Charge::position);
    }

    fn limits_to_count_by_address(&self) -> Vec<u32> {
        let limits = &self.snapshot.policy.limits;
        let lacks_key =
            self.plan.notes.iter().filter(|note| matches!(note.standing, Standing::MissingKey(_)));
        let mut skipped: Vec<u32> = lacks_key.map(|note| note.limit).collect();
        if self.source.only().is_none() && !self.source.is_preflight() {
            let might_match = |at: &&u32| {
                self.views.iter().any(|view| limits[**at as usize].selects.might_hold(view))
            };
            let guessed = self.snapshot.matched_by_credential.iter().filter(might_match);
            skipped.extend(guessed.take(MAX_GUESSED_LIMITS));
            skipped.sort_unstable();
            skipped.dedup();
        }
        skipped.retain(|&at| {
            limits[at as usize].on_missing == OnMissing::Address && !self.counts_the_client(at)
        });
        skipped
    }

    /// Whether the plan already charges this client, in this limit or in an enforced one of its kind.
    fn counts_the_client(&self, position: u32) -> bool {
        let policy = &self.snapshot.policy;
        // A limit on failed logins, or on requests at once, is no bound on the rate of all requests.
        let kind = |limit: &Limit| (std::mem::discriminant(&limit.kind), limit.count.is_some());
        let skipped = kind(&policy.limits[position as usize]);
        self.plan.charges.iter().any(|charge| {
            let is_enforced =
                !charge.is_shadow && self.plan.replacer(policy, charge.position()).is_none();
            let stands_in =
                charge.spec().is_per_client && is_enforced && kind(charge.spec()) == skipped;
            charge.position() == position || stands_in
        })
    }

    /// Charges the counter that a key's preflights have to themselves, and checks the key's ban. With no
    /// key, the counter is the address's.
    #[cold]
    pub(super) fn preflight(&mut self, limit: &'a BoundLimit, key: &[u8]) {
        let cost = if let Cost::Fixed(cost) = limit.state.spec.cost { cost } else { 1 };
        let address;
        let counted = if key.is_empty() {
            address = self.preflight_address();
            &address.0
        } else {
            key
        };
        let mut own = Charge::new(Cow::Borrowed(&limit.tiers[0]), limit.store_key(counted), cost);
        own.is_shadow = limit.state.is_shadow(self.now);
        if let Some(preflight) = &limit.preflight {
            self.plan.push_or_tighten(0, own.apart(preflight, limit, counted, mark::PREFLIGHT));
        }
        if let Some([ban, _]) = &limit.ban
            && !key.is_empty()
        {
            self.plan
                .push_or_tighten(0, Charge { cost: 0, ..own.apart(ban, limit, key, mark::BAN) });
            self.plan.needs_admission = true;
        }
    }

    /// Behind a balancer that is not in `trusted_proxies`, every preflight has the balancer's address, and
    /// one counter would refuse all its users. So the clients that it names are spread over many counters.
    /// Their number is fixed, because any client can pose as such a balancer.
    fn preflight_address(&self) -> Parts {
        const COUNTERS_FOR_A_BALANCER: u128 = 1_024;
        let policy = &self.snapshot.policy;
        let address = policy.attributes.client_address(self.source);
        let mut key = Parts::default();
        write_address(policy, address, &mut key);
        if let Some(client) =
            address.and_then(|ip| policy.attributes.trust.client_behind(self.source, ip))
        {
            let mut named = Parts::default();
            write_address(policy, Some(client), &mut named);
            key.push_number(
                (u128::from_be_bytes(digest(&named.0)) % COUNTERS_FOR_A_BALANCER) as u64,
            );
        }
        key
    }
}
