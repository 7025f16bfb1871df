//! From a request's attributes to the charges that it needs.
//!
//! Planning reads the snapshot and changes nothing. It is the only step that can fail.

mod charge;
mod key;
mod planner;
mod unidentified;

use std::sync::{Arc, atomic::AtomicBool};

use smallvec::SmallVec;
use tidegate_core::Micros;

use crate::{
    Policy, RequestError,
    policy::{
        attributes::{View, Views},
        limit::Cost,
    },
    queues::Tenant,
    request::Source,
    snapshot::Snapshot,
};
pub(crate) use charge::{Charge, all_counters};
pub use key::CounterKey;
pub(crate) use key::{Keying, key_of, show_key};
use planner::Planner;

/// What a request needs from the stores.
#[derive(Default)]
pub(crate) struct Plan<'a> {
    pub(crate) denial: Option<Denial>,
    /// In the order of the file.
    pub(crate) charges: SmallVec<[Charge<'a>; 4]>,
    /// Whether there is more to do than to charge rates.
    pub(crate) needs_admission: bool,
    /// The limits that matched and charge nothing. With `is_traced`, every limit that was looked at.
    pub(crate) notes: SmallVec<[Note; 2]>,
    /// Operators' resets that this node has yet to make, each with the counters to clear.
    pub(crate) resets: Vec<(Arc<AtomicBool>, Vec<Charge<'a>>)>,
    /// For each charge to a limit with `fair_by`, its owner and the request's tenant.
    tenants: Vec<(u64, Tenant)>,
    /// The limits that apply and replace others.
    replacing: Vec<u32>,
    is_traced: bool,
}

/// Where one limit stood with a request.
#[derive(Clone, Copy)]
pub(crate) struct Note {
    pub(crate) limit: u32,
    /// In an Envoy call, the position of the descriptor.
    pub(crate) descriptor: u16,
    pub(crate) standing: Standing,
    pub(crate) keying: Keying,
}

#[derive(Clone, Copy)]
pub(crate) enum Standing {
    NoMatch,
    Excepted,
    /// A CORS preflight, which is counted apart.
    Preflight,
    /// The limit needs to know how requests complete, and this frontend cannot say.
    Unreported,
    /// By the override at this position, or else by an operator.
    Unlimited(Option<usize>),
    /// The limit is skipped, because this part of its key is absent.
    MissingKey(usize),
    /// The limit refuses the request, because this part of its key is absent.
    Denies(usize),
    /// By an operator, until then.
    Banned(Micros),
    /// The attribute that holds the cost is not a number.
    BadCost,
    /// The same in a shadow limit, which must not fail a request.
    BadCostInShadow,
    /// With the position of the override, if one holds.
    Applies(Option<usize>),
}

impl Standing {
    fn is_charged(self) -> bool {
        matches!(self, Self::Applies(_) | Self::Preflight)
    }

    /// Whether it stops the request before any counter is asked.
    pub(crate) fn stops_request(self) -> bool {
        matches!(self, Self::Denies(_) | Self::Banned(_) | Self::BadCost)
    }
}

/// A refusal that no counter had a part in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Denial {
    /// By the policy's `deny`.
    Listed,
    /// By a limit with `on_missing: deny`, because this part of its key is absent.
    MissingKey { limit: u32, part: usize },
    /// By an operator.
    Banned { limit: u32, until: Micros },
    /// It needs a ticket, and there is no room for another.
    NoRoomForTicket,
    /// By a limit with `on_store_error: deny`.
    StoreDown { limit: u32 },
    /// The caller no longer wants an answer. Nobody sees such a decision, and it is not counted.
    Cancelled,
}

impl<'a> Plan<'a> {
    /// Plans one request.
    #[inline]
    pub(crate) fn request(
        &mut self,
        snapshot: &'a Snapshot,
        source: &impl Source,
        now: Micros,
    ) -> Result<(), RequestError> {
        self.add(snapshot, source, None, now)?;
        self.finish(&snapshot.policy)
    }

    /// Plans a request with a note on every limit, and shows `look` the readings of the request beside the plan.
    pub(crate) fn trace<T>(
        snapshot: &'a Snapshot,
        source: &impl Source,
        now: Micros,
        look: impl FnOnce(&[View<'_>], &Self) -> T,
    ) -> Result<T, RequestError> {
        let (mut views, mut plan) = (Views::default(), Self { is_traced: true, ..Self::default() });
        snapshot.policy.attributes.resolve(source, now, &mut views)?;
        Planner { snapshot, source, views: &views, now, plan: &mut plan }.request(None)?;
        plan.finish(&snapshot.policy)?;
        Ok(look(&views, &plan))
    }

    /// The first half of [`request`](Self::request). `instead` stands in for the policy's limits, though
    /// not for `deny` and `allow`.
    #[inline]
    pub(crate) fn add(
        &mut self,
        snapshot: &'a Snapshot,
        source: &impl Source,
        instead: Option<Charge<'a>>,
        now: Micros,
    ) -> Result<(), RequestError> {
        let mut views = Views::default();
        snapshot.policy.attributes.resolve(source, now, &mut views)?;
        Planner { snapshot, source, views: &views, now, plan: self }.request(instead)
    }

    /// Takes in the plan of one descriptor of a call. For each of its charges, `reached` is given the
    /// limit and the first descriptor that reached the same counter.
    pub(crate) fn merge(
        &mut self,
        other: &mut Self,
        descriptor: u16,
        mut reached: impl FnMut((u32, u16)),
    ) {
        self.denial = self.denial.or(other.denial);
        self.needs_admission |= other.needs_admission;
        self.replacing.append(&mut other.replacing);
        self.resets.append(&mut other.resets);
        self.tenants.append(&mut other.tenants);
        self.notes.extend(other.notes.iter().map(|note| Note { descriptor, ..*note }));
        for charge in other.charges.drain(..) {
            let limit = charge.position();
            reached((limit, self.push_or_tighten(0, Charge { descriptor, ..charge })));
        }
    }

    /// Adds a charge, unless one from `first` on is to the same counter. Returns that charge's descriptor.
    fn push_or_tighten(&mut self, first: usize, charge: Charge<'a>) -> u16 {
        let is_same = |other: &&mut Charge<'_>| other.key.fingerprint == charge.key.fingerprint;
        if let Some(same) = self.charges[first..].iter_mut().find(is_same) {
            same.tighten(charge);
            return same.descriptor;
        }
        let descriptor = charge.descriptor;
        self.charges.push(charge);
        descriptor
    }

    /// Drops the limits that others replace, and then takes the first denial or cost error that remains.
    #[inline]
    pub(crate) fn finish(&mut self, policy: &Policy) -> Result<(), RequestError> {
        if !self.replacing.is_empty() {
            let replacing = &self.replacing;
            self.charges.retain(|charge| replacer(replacing, policy, charge.position()).is_none());
        }
        if self.denial.is_none() && !self.notes.is_empty() {
            self.denial = self.first_objection(policy)?;
        }
        Ok(())
    }

    fn first_objection(&self, policy: &Policy) -> Result<Option<Denial>, RequestError> {
        for &Note { limit, standing, .. } in self.notes_in_force(policy) {
            match (standing, &policy.limits[limit as usize].cost) {
                (Standing::Denies(part), _) => return Ok(Some(Denial::MissingKey { limit, part })),
                (Standing::Banned(until), _) => return Ok(Some(Denial::Banned { limit, until })),
                (Standing::BadCost, Cost::Attribute(read)) => {
                    return Err(RequestError::NotACost(policy.attributes.name(read).to_owned()));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// The notes of the limits that nothing replaces. An operator's ban holds in any case.
    pub(crate) fn notes_in_force(&self, policy: &Policy) -> impl Iterator<Item = &Note> {
        let is_in_force = |note: &&Note| {
            matches!(note.standing, Standing::Banned(_))
                || self.replacer(policy, note.limit).is_none()
        };
        self.notes.iter().filter(is_in_force)
    }

    /// Which limit takes the place of this one.
    pub(crate) fn replacer(&self, policy: &Policy, limit: u32) -> Option<u32> {
        replacer(&self.replacing, policy, limit)
    }

    /// A request that can be read in several ways gets the least of their weights.
    pub(crate) fn tenant(&self, charge: &Charge<'_>) -> Option<Tenant> {
        let own = self.tenants.iter().filter(|(owner, _)| *owner == charge.owner);
        own.map(|(_, tenant)| *tenant).min_by_key(|tenant| tenant.weight)
    }

    pub(crate) fn may_delay(&self) -> bool {
        self.charges.iter().any(|charge| charge.binding.may_delay && !charge.is_shadow)
    }

    pub(crate) fn needs_ticket(&self) -> bool {
        let mut limits = self.charges.iter().map(Charge::spec);
        limits.any(|limit| limit.is_settled_on_completion() || limit.adapt.is_some())
    }
}

fn replacer(replacing: &[u32], policy: &Policy, limit: u32) -> Option<u32> {
    replacing.iter().copied().find(|&other| policy.limits[other as usize].replaces.contains(&limit))
}
