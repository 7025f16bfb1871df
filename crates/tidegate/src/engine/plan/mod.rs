//! From a request's attributes to the charges it needs. Nothing here touches a counter.

mod charge;
mod unidentified;

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::Micros;

use super::{Loaded, operate::tally::Event, recycled::Recycled, work::Moved};

use crate::{
    Policy, RequestError,
    key::{Parts, digest},
    policy::{
        attributes::{Completion, Source, View, Views, one_view, value::Value},
        limit::{Cost, Limit},
        matching::Candidates,
        spec::OnMissing,
    },
};
pub(super) use charge::{Planned, Role};
pub(super) use unidentified::{Keying, is_matched_by_credential};

/// The marks that tell a key's counters apart start here, above the numbers of its tiers.
const PAST_ANY_TIER: u64 = 1 << 32;

/// What a request needs from the store.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) denial: Option<Denial>,
    /// In the order of the file.
    pub(super) charges: Recycled<Planned>,
    /// Whether there is more to it than charging rates.
    pub(super) is_work: bool,
    pub(super) settles: bool,
    /// The longest delay that the caller can wait out.
    pub(super) patience: Option<Micros>,
    /// Whether a limit matched and said `unlimited`.
    pub(super) is_unlimited: bool,
    /// The limits that apply, and replace others.
    pub(super) replacing: Vec<u32>,
    /// The limits that count the request by its address, for want of its key.
    pub(super) by_address: Vec<u32>,
    /// The limits that matched and were left out, and why.
    pub(super) skipped: smallvec::SmallVec<[(u32, Event); 2]>,
}

impl Plan {
    /// Has the request refused if its turn at a bucket would come later than this.
    #[inline]
    pub(super) fn wait_at_most(&mut self, patience: Micros, loaded: &Loaded) {
        self.patience = Some(patience);
        self.is_work |= self.charges.iter().any(|charge| loaded.limit(charge).may_delay());
    }

    pub(super) fn needs_ticket(&self, loaded: &Loaded) -> bool {
        let wants_completion = |limit: &Limit| limit.holds_until_the_end() || limit.adapt.is_some();
        self.settles || self.charges.iter().any(|charge| wants_completion(loaded.limit(charge)))
    }

    /// Takes in where one limit stands. A denial leaves nothing to charge.
    #[inline]
    fn note(&mut self, limit: u32, standing: Standing) {
        match standing {
            Standing::Denies(part) => self.deny(Denial::MissingKey { limit, part }),
            Standing::Banned(until) => self.deny(Denial::Banned { limit, until }),
            Standing::MissingKey(_) => self.skipped.push((limit, Event::MissingKey)),
            Standing::Unheard => self.skipped.push((limit, Event::Unheard)),
            Standing::Unlimited(_) => self.skipped.push((limit, Event::Allowed)),
            _ => {}
        }
    }

    pub(super) fn deny(&mut self, denial: Denial) {
        self.denial = Some(denial);
        self.charges.clear();
        self.is_work = false;
    }

    /// Which limit takes the place of this one.
    pub(super) fn replacer(&self, policy: &Policy, limit: u32) -> Option<u32> {
        let replaces = |other: &u32| policy.limits[*other as usize].replaces.contains(&limit);
        self.replacing.iter().copied().find(replaces)
    }

    #[inline]
    pub(super) fn drop_replaced(&mut self, policy: &Policy) {
        if !self.replacing.is_empty() {
            let mut charges = std::mem::take(&mut self.charges);
            charges.retain(|charge| self.replacer(policy, charge.limit).is_none());
            self.charges = charges;
        }
    }
}

/// A refusal that no counter had a part in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Denial {
    Listed,
    /// By a limit, for want of one part of its key.
    MissingKey {
        limit: u32,
        part: usize,
    },
    /// By an operator.
    Banned {
        limit: u32,
        until: Micros,
    },
    /// It needs a ticket, and there is no room for another.
    NoRoomForTicket,
    /// By a limit with `on_store_error: deny`.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    StoreDown {
        limit: u32,
    },
}

/// Where one limit stands with one request.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    NoMatch,
    Excepted,
    /// A CORS preflight, which is counted apart.
    Preflight,
    /// It has to hear how requests end, and this door cannot say.
    Unheard,
    /// By the override at this position, or else by an operator.
    Unlimited(Option<usize>),
    /// Skipped, for want of this part of the key.
    MissingKey(usize),
    Denies(usize),
    /// By an operator, until then.
    Banned(Micros),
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
        self.plan_unreplaced(source, None, now, plan)?;
        plan.drop_replaced(&self.policy);
        plan.settles = source.settles() && plan.denial.is_none();
        plan.is_work |= plan.settles;
        Ok(())
    }

    /// `instead` is a charge that stands in for the policy's limits, though not for `deny` and `allow`.
    #[inline]
    pub(super) fn plan_unreplaced(
        &self,
        source: &impl Source,
        instead: Option<Planned>,
        now: Micros,
        plan: &mut Plan,
    ) -> Result<(), RequestError> {
        let policy = &self.policy;
        let mut views = one_view();
        policy.attributes.resolve(source, now, &mut views)?;
        if views.iter().any(|view| policy.deny.find(view).is_some()) {
            plan.denial = Some(Denial::Listed);
        } else if policy.allow.holds_for_all(&views) {
        } else if let Some(charge) = instead {
            plan.charges.push(charge);
        } else {
            let mut found = Candidates::new();
            let limits = match source.only() {
                Some(name) => std::slice::from_ref(policy.position_of(name)?),
                None => policy.index.candidates(&views, &mut found),
            };
            let keying = if source.is_preflight() { Keying::Preflight } else { Keying::Own };
            for &limit in limits {
                let standing = self.plan_limit(limit, source, &views, keying, now, plan)?;
                plan.note(limit, standing);
                if plan.denial.is_some() {
                    return Ok(());
                }
            }
            if keying == Keying::Preflight || views.iter().any(View::has_rejected_credential) {
                self.plan_by_address(source, &views, now, plan)?;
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
        keying: Keying,
        now: Micros,
        plan: &mut Plan,
    ) -> Result<Standing, RequestError> {
        let limit = &self.policy.limits[position as usize];
        let selected = |view: &&View<'_>| {
            limit.selects.is_empty()
                || source.only().is_some()
                || limit.selects.find(view).is_some()
                || matches!(keying, Keying::ByAddress(_)) && limit.selects.might_hold(view)
        };
        let mut matching = views.iter().filter(selected).peekable();
        if matching.peek().is_none() {
            return Ok(Standing::NoMatch);
        }
        if limit.except.holds_for_all(views) {
            return Ok(Standing::Excepted);
        }
        let is_ordinary =
            limit.reserve.as_ref().is_some_and(|reserve| !reserve.selects.holds_for_all(views));
        let (first_charge, mut standing) = (plan.charges.len(), Standing::NoMatch);
        for view in matching {
            let mut key = Parts::default();
            let absent = self.write_key(limit, view, keying, &mut key).err();
            if absent.is_some() {
                key.0.clear();
            }
            let has_counter = absent.is_none() || limit.on_missing == OnMissing::Shared;
            let mut special = first_override(limit, view);
            let mut tier = special.map_or(Some(0), |at| limit.overrides[at].tier);
            let imposed = &self.counters[position as usize].imposed;
            if !imposed.is_empty()
                && has_counter
                && let Some(imposed) = imposed.get(&digest(&key.0))
            {
                if let Some(until) = imposed.banned_until {
                    return Ok(Standing::Banned(until));
                }
                if imposed.reset.as_ref().is_some_and(|(_, is_due)| is_due.swap(false, Relaxed)) {
                    self.clear_here(self.counters_of(position, &key.0), now);
                }
                (tier, special) = imposed.tier.map_or((tier, special), |tier| (tier, None));
            }
            let is_preflight = keying == Keying::Preflight && !limit.key.is_empty();
            let reached = match (tier, absent) {
                _ if limit.needs_the_end() && source.completion() == Completion::Never => {
                    Standing::Unheard
                }
                (None, _) => Standing::Unlimited(special),
                (_, Some(part))
                    if matches!(limit.on_missing, OnMissing::Address | OnMissing::Skip) =>
                {
                    Standing::MissingKey(part)
                }
                (Some(_), _) if is_preflight => {
                    self.plan_preflight(position, source, &key.0, plan);
                    Standing::Preflight
                }
                (_, Some(part)) if !has_counter && limit.shadow => Standing::MissingKey(part),
                (_, Some(part)) if !has_counter => return Ok(Standing::Denies(part)),
                _ => Standing::Applies(special),
            };
            let (Standing::Applies(_), Some(tier)) = (reached, tier) else {
                if !matches!(standing, Standing::Applies(_) | Standing::Preflight) {
                    standing = reached;
                }
                continue;
            };
            let cost = match self.cost(limit, view, source) {
                Err(_) if limit.shadow => continue,
                cost => cost?,
            };
            standing = reached;
            let is_work = limit.is_more_than_a_rate();
            plan.is_work |= is_work;
            if !is_work && !limit.counts_each_tier && plan.charges.len() == first_charge {
                plan.charges.push(Planned {
                    is_ordinary,
                    ..self.planned(position, tier, Role::Own, &key.0, cost)
                });
                continue;
            }
            self.each_counter(position, tier, &mut key, cost, |mut charge| {
                charge.is_ordinary =
                    is_ordinary && !matches!(charge.role, Role::Ban | Role::Strikes);
                match plan.charges[first_charge..].iter_mut().find(|other| other.key == charge.key)
                {
                    Some(other) => other.tighten(&charge, limit),
                    None => plan.charges.push(charge),
                }
            });
        }
        let has_a_say = matches!(standing, Standing::Applies(_) | Standing::Unlimited(_));
        plan.is_unlimited |= matches!(standing, Standing::Unlimited(_)) && !limit.shadow;
        // Replacing works in the caller's favour, so it must hold however the request is read.
        if has_a_say
            && !limit.replaces.is_empty()
            && !matches!(keying, Keying::ByAddress(_))
            && views.iter().all(|view| selected(&view) && limit.except.find(view).is_none())
        {
            plan.replacing.push(position);
        }
        Ok(standing)
    }

    /// The charges to one key's counters.
    #[inline]
    pub(super) fn each_counter(
        &self,
        position: u32,
        tier: usize,
        key: &mut Parts,
        cost: u64,
        mut take: impl FnMut(Planned),
    ) {
        let limit = &self.policy.limits[position as usize];
        let mut add = |role, mark: Option<u64>, cost| {
            // What follows the key tells its counters apart. These bytes name keys in Redis.
            let length = key.0.len();
            mark.into_iter().for_each(|mark| key.push_number(mark));
            take(self.planned(position, tier, role, &key.0, cost));
            key.0.truncate(length);
        };
        if limit.moves() {
            add(Role::Gate(Moved::Adapted(0)), Some(PAST_ANY_TIER), cost);
        }
        if limit.counts_each_tier {
            add(Role::Own, Some(tier as u64), cost);
        }
        add(Role::Own, None, cost);
        if limit.ban.is_some() {
            add(Role::Ban, Some(PAST_ANY_TIER + 1), 0);
            add(Role::Strikes, Some(PAST_ANY_TIER + 2), 1);
        }
    }

    /// Reads a request, for what is not a decision.
    pub(super) fn with_views<T>(
        &self,
        source: &impl Source,
        now: Micros,
        look: impl FnOnce(&Views<'_>) -> T,
    ) -> Result<T, RequestError> {
        let mut views = one_view();
        self.policy.attributes.resolve(source, now, &mut views)?;
        Ok(look(&views))
    }

    #[inline(always)]
    pub(super) fn planned(
        &self,
        limit: u32,
        tier: usize,
        role: Role,
        key: &[u8],
        cost: u64,
    ) -> Planned {
        let counters = &self.counters[limit as usize];
        let fingerprint =
            if key.is_empty() { counters.of_no_key } else { counters.fingerprinter.of(key) };
        // The counter is on its way from memory while the rest is planned.
        self.memory.prefetch(fingerprint);
        Planned {
            #[cfg(feature = "redis")]
            digest: counters.remote.as_ref().map(|_| digest(key)).unwrap_or_default(),
            ..Planned::new(limit, tier as u32, role, fingerprint, cost)
        }
    }

    /// Fails with the position of the first absent part.
    #[inline]
    pub(super) fn write_key(
        &self,
        limit: &Limit,
        view: &View<'_>,
        keying: Keying,
        key: &mut Parts,
    ) -> Result<(), usize> {
        for (part, read) in limit.key.iter().enumerate() {
            let written = view.with(read, |found| {
                key.push_number(found.origin);
                found.value.write_key(self.policy.attributes.ipv6_prefix, key);
            });
            match keying {
                _ if written.is_some() => {}
                Keying::ByAddress(address) if view.is_rejected(read) => {
                    self.write_address(address, key)
                }
                _ => return Err(part),
            }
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
pub(super) fn first_override(limit: &Limit, view: &View<'_>) -> Option<usize> {
    if limit.overrides.is_empty() {
        return None;
    }
    let mut found = Candidates::new();
    let candidates = limit.override_index.candidates(std::slice::from_ref(view), &mut found).iter();
    candidates.map(|&at| at as usize).find(|&at| limit.overrides[at].selects.find(view).is_some())
}
