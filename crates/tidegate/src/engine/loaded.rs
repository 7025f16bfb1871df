//! A policy, tied to the stores that hold its counters.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use tidegate_core::{Ask, Micros};

use super::{
    operate::{Controls, Imposed, KeyIds, tally::Tally},
    plan::{Planned, Role, is_matched_by_credential},
    stores::Home,
    work::{Live, Moved},
};
#[cfg(feature = "redis")]
use crate::store::redis::{naming::CounterId, wire::Counter};
use crate::{
    Policy,
    key::digest,
    policy::limit::{Limit, Tier},
    store::memory::{
        Amendment, Charge, Fingerprint, Fingerprinter, KnownRule, MemoryStore, TooManyRates,
    },
};

pub(crate) struct Loaded {
    /// With the operators' controls in it.
    pub(crate) policy: Arc<Policy>,
    pub(super) written: Arc<Policy>,
    pub(super) controls: Arc<Controls>,
    /// When the first of them ends.
    pub(super) good_until: Micros,
    /// One for each limit.
    pub(super) counters: Vec<Counters>,
    /// Positions of the limits, for work that began under an earlier policy.
    pub(super) by_identity: HashMap<Arc<[u8]>, u32>,
    /// The limits that a request with a rejected credential might have matched, had it been accepted.
    pub(super) matched_by_credential: Vec<u32>,
    pub(super) key_ids: Arc<KeyIds>,
    /// The size of the fleet that the shares were worked out for. `None` without Redis.
    pub(super) nodes: Option<u64>,
    pub(super) memory: Arc<MemoryStore>,
    #[cfg(feature = "http")]
    pub(crate) labels: Vec<crate::http::Labels>,
}

/// How one limit's counters are found.
pub(super) struct Counters {
    pub(super) fingerprinter: Fingerprinter,
    pub(super) of_no_key: Fingerprint,
    /// In the order of [`Limit::rules`]: what this node enforces by itself. That is everything, or in
    /// a fleet, its share.
    rules: Vec<KnownRule>,
    /// For a rate that moves: by tier, then by step. Made when first needed.
    gates: Vec<OnceLock<Option<KnownRule>>>,
    pub(super) live: Arc<Live>,
    pub(super) tally: Arc<Tally>,
    /// By the digest of the key.
    pub(super) imposed: HashMap<[u8; 16], Imposed>,
    /// `None` if Redis has no part in this limit.
    #[cfg(feature = "redis")]
    pub(super) remote: Option<super::fleet::Remote>,
}

impl Loaded {
    pub(super) fn new(
        written: Arc<Policy>,
        controls: Arc<Controls>,
        memory: &Arc<MemoryStore>,
        seed: &[u8; 32],
        nodes: Option<u64>,
        old: Option<&Self>,
        now: Micros,
    ) -> Result<Self, TooManyRates> {
        let (policy, imposed) = controls.apply(&written, now);
        let first_built_in = policy.written_limits().len();
        let of_descriptors =
            old.map_or_else(Arc::default, |old| old.counters[old.counters.len() - 1].tally.clone());
        let counters =
            |(position, (limit, mut imposed)): (usize, (&Limit, HashMap<_, Imposed>))| {
                let sharers = if limit.auto_min().is_some() { 1 } else { nodes.unwrap_or(1) };
                let own = |(nth, tier): (usize, &Tier)| match nth < limit.tiers.len() {
                    true => {
                        memory.register(&tier.quota.node_share(sharers, limit.sharing.headroom))
                    }
                    false => memory.register(&tier.rule),
                };
                let earlier = old.and_then(|old| {
                    Some(&old.counters[*old.by_identity.get(&limit.identity)? as usize])
                });
                let gates = if limit.moves() { limit.tiers.len() * Moved::KINDS } else { 0 };
                let namesake = old.and_then(|old| {
                    Some(&old.counters[*old.policy.position_of(&limit.name).ok()? as usize])
                });
                // A reset that this node has made is not made again.
                for (key, Imposed { reset, .. }) in &mut imposed {
                    let before = namesake.and_then(|before| before.imposed.get(key)?.reset.clone());
                    *reset = before
                        .filter(|(end, _)| reset.as_ref().is_some_and(|(own, _)| own == end))
                        .or(reset.take());
                }
                let seeds: [u8; 32] = digest(&[&seed[..], &limit.identity].concat());
                let fingerprinter = Fingerprinter::new(std::array::from_fn(|nth| {
                    u64::from_le_bytes(seeds.as_chunks().0[nth])
                }));
                Ok(Counters {
                    of_no_key: fingerprinter.of(&[]),
                    fingerprinter,
                    rules: limit.rules().enumerate().map(own).collect::<Result<_, _>>()?,
                    gates: (0..gates).map(|_| OnceLock::new()).collect(),
                    live: earlier
                        .map_or_else(|| Arc::new(Live::new(now)), |earlier| earlier.live.clone()),
                    tally: match namesake {
                        _ if position >= first_built_in => of_descriptors.clone(),
                        Some(namesake) => namesake.tally.clone(),
                        None => Arc::default(),
                    },
                    imposed,
                    #[cfg(feature = "redis")]
                    remote: nodes.and_then(|_| super::fleet::Remote::new(limit)),
                })
            };
        Ok(Self {
            counters: policy
                .limits
                .iter()
                .zip(imposed)
                .enumerate()
                .map(counters)
                .collect::<Result<_, _>>()?,
            by_identity: policy
                .limits
                .iter()
                .map(|limit| limit.identity.clone())
                .zip(0..)
                .collect(),
            matched_by_credential: (0..)
                .zip(&policy.limits)
                .filter(|(_, limit)| is_matched_by_credential(&policy, limit))
                .map(|(position, _)| position)
                .collect(),
            key_ids: old.map_or_else(|| Arc::new(KeyIds::new(seed)), |old| old.key_ids.clone()),
            nodes,
            memory: memory.clone(),
            #[cfg(feature = "http")]
            labels: policy.limits.iter().map(crate::http::Labels::new).collect(),
            policy,
            written,
            good_until: controls.next_end(now),
            controls,
        })
    }

    #[inline]
    pub(super) fn limit(&self, planned: &Planned) -> &Limit {
        &self.policy.limits[planned.limit as usize]
    }

    pub(super) fn live(&self, planned: &Planned) -> &Arc<Live> {
        &self.counters[planned.limit as usize].live
    }

    /// A planned charge, as this node would make it by itself.
    #[inline(always)]
    pub(super) fn charge(&self, planned: &Planned) -> Charge<'_> {
        let (limit, counters) = (self.limit(planned), &self.counters[planned.limit as usize]);
        let own = &counters.rules[planned.rule_index(limit)];
        let rule = match planned.role {
            Role::Gate(moved) => self.gate(planned, moved).unwrap_or(own),
            _ => own,
        };
        let ask = Ask {
            cost: planned.cost,
            keep: planned.keep(limit, || rule.rule.most_at_once()),
            charge: true,
        };
        Charge { key: planned.key, rule, ask, shadow: limit.shadow }
    }

    #[cfg(feature = "redis")]
    pub(super) fn remote_counter(&self, planned: &Planned, id: CounterId) -> Option<Counter> {
        let remote = self.counters[planned.limit as usize].remote.as_ref()?;
        remote.counter(planned.rule_index(self.limit(planned)), id)
    }

    #[inline]
    pub(super) fn tally(&self, limit: u32) -> &Arc<Tally> {
        &self.counters[limit as usize].tally
    }

    /// Forgets what this node itself has counted for a key.
    pub(super) fn clear_here(&self, counters: Vec<Planned>, now: Micros) {
        for planned in counters {
            self.memory.amend(planned.key, self.charge(&planned).rule, Amendment::Clear, now);
        }
    }

    /// Where all of a charge's counter is kept.
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    pub(super) fn homes(&self, planned: &Planned) -> Vec<Home> {
        #[cfg(feature = "redis")]
        if let Some(remote) = &self.counters[planned.limit as usize].remote
            && !matches!(planned.role, Role::Gate(_))
        {
            return remote.ids(planned).map(Home::Redis).collect();
        }
        vec![Home::Memory]
    }

    fn gate(&self, planned: &Planned, moved: Moved) -> Option<&KnownRule> {
        let (limit, tier) = (self.limit(planned), planned.tier as usize);
        let make = || {
            let (times, over) = moved.fraction(limit);
            // The nodes' gates add up to the lowered rate. One client may well stay on one node.
            let sharers = if limit.key.is_empty() { self.nodes.unwrap_or(1) } else { 1 };
            self.memory.register(&limit.tiers[tier].quota.fraction(times, over * sharers)).ok()
        };
        self.counters[planned.limit as usize]
            .gates
            .get(tier * Moved::KINDS + moved.index())?
            .get_or_init(make)
            .as_ref()
    }
}
