//! The answer to a request.

use std::{
    cmp::Reverse,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use arc_swap::Guard;

use tidegate_core::{Micros, Outcome};

use super::{
    Loaded,
    operate::tally::Event,
    plan::{Denial, Planned, Role},
    recycled::Recycled,
    stores::Charged,
    work::{Moved, Ticket},
};
use crate::{
    Policy, Verdict,
    policy::limit::{Kind, Limit},
};

/// The answer to a request, from all the limits that applied.
///
/// The figures are those of the *deciding limit*: on a refusal, the refusing limit with the longest
/// wait; otherwise the one with the least remaining. Ties go to the first in the file. Shadow
/// limits have no part in it.
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Decision {
    /// Keeps the names alive across a reload, without a write that threads would contend for.
    pub(crate) loaded: Guard<Arc<Loaded>>,
    pub(crate) now: Micros,
    pub(super) denial: Option<Denial>,
    pub(crate) applied: Recycled<Applied>,
    /// What the limits in shadow said.
    pub(super) shadowed: Option<Recycled<Applied>>,
    /// When the request came, by this node's clock.
    pub(super) began: Micros,
    deciding: u32,
    pub(super) store_failed: bool,
    pub(super) waited: Micros,
    /// The concurrency limit in whose line it last stood.
    pub(super) queued_at: Option<u32>,
    has_delay: bool,
    /// It had a turn, later than its caller could wait.
    pub(super) is_too_late: bool,
    pub(super) ticket: Option<Box<Ticket>>,
}

pub(crate) struct Applied {
    pub(crate) limit: u32,
    pub(crate) tier: u32,
    /// In a call, the first descriptor to reach this counter.
    pub(crate) descriptor: u16,
    /// It is in `quota_mode`, and another such limit speaks for it.
    pub(super) is_set_aside: bool,
    /// A part of the key's fingerprint.
    pub(super) counter: u64,
    pub(super) cost: u64,
    pub(crate) outcome: Outcome,
    /// If its rate is below its full value.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) moved: Option<Moved>,
}

impl Applied {
    /// The greatest decides.
    #[inline]
    pub(super) fn severity(&self) -> impl Ord + use<> {
        let retry = self.outcome.retry();
        let remaining = if retry.is_some() { 0 } else { self.outcome.remaining() };
        (!self.is_set_aside, retry, Reverse(remaining), Reverse(self.limit))
    }
}

impl Decision {
    #[inline]
    pub(super) fn new(loaded: Guard<Arc<Loaded>>, now: Micros, denial: Option<Denial>) -> Self {
        Self {
            loaded,
            now,
            denial,
            applied: Recycled::default(),
            shadowed: None,
            began: now,
            deciding: 0,
            store_failed: false,
            waited: 0,
            queued_at: None,
            has_delay: true,
            is_too_late: false,
            ticket: None,
        }
    }

    /// Charges a request that has only rates to it, all of them in this process.
    #[inline]
    pub(super) fn in_memory(loaded: Guard<Arc<Loaded>>, charges: &[Planned], now: Micros) -> Self {
        let mut decision = Self::new(loaded, now, None);
        let Self { loaded, applied, shadowed, .. } = &mut decision;
        loaded.memory.decide_all(
            charges.iter().map(|planned| loaded.charge(planned)),
            now,
            true,
            |nth, outcome| {
                record(loaded, (applied, shadowed), &charges[nth], outcome, false);
            },
        );
        decision.conclude();
        decision.count();
        decision
    }

    /// The same, for what the stores have already said.
    pub(super) fn of_charges(
        loaded: Guard<Arc<Loaded>>,
        charges: &[Planned],
        charged: &Charged,
        began: Micros,
    ) -> Self {
        let mut decision = Self::new(loaded, charged.time, charged.denial);
        (decision.store_failed, decision.began) = (charged.store_failed, began);
        for (planned, answer) in
            charges.iter().zip(&charged.answers).filter(|_| charged.denial.is_none())
        {
            answer.iter().for_each(|answer| decision.record(planned, answer.outcome, false));
        }
        decision.conclude();
        decision.count();
        decision
    }

    /// Takes in a counter's outcome. Those of one limit and descriptor must come together.
    #[inline]
    pub(super) fn record(&mut self, planned: &Planned, outcome: Outcome, is_set_aside: bool) {
        record(
            &self.loaded,
            (&mut self.applied, &mut self.shadowed),
            planned,
            outcome,
            is_set_aside,
        );
    }

    /// Adds it to its limits' figures. A refusal counts only for those that refused.
    #[inline]
    pub(super) fn count(&self) {
        let is_allowed = self.is_allowed();
        if let Some(limit) = self.denying_limit() {
            self.loaded.tally(limit as u32).note(Event::Refused);
        }
        for Applied { limit, outcome, .. } in
            self.applied.iter().filter(|applied| !applied.is_set_aside)
        {
            let tally = self.loaded.tally(*limit);
            match (outcome.fits(), is_allowed) {
                (false, _) => tally.note(Event::Refused),
                (true, false) => {}
                (true, true) if outcome.delay() == 0 && self.queued_at != Some(*limit) => {
                    tally.note(Event::Allowed)
                }
                (true, true) => {
                    tally.note(Event::Delayed);
                    tally.waited(if outcome.delay() > 0 { outcome.delay() } else { self.waited });
                    tally.turns_to_come(
                        self.has_delay.then(|| self.began + outcome.delay()),
                        self.began,
                    );
                }
            }
        }
        for Applied { limit, outcome, .. } in self.shadowed.iter().flatten() {
            if !outcome.fits() || is_allowed {
                self.loaded.tally(*limit).note(if outcome.fits() {
                    Event::Allowed
                } else {
                    Event::ShadowRefused
                });
            }
        }
    }

    /// The limit that refused without a counter.
    #[inline]
    pub(super) fn denying_limit(&self) -> Option<usize> {
        match self.denial? {
            Denial::Listed => None,
            Denial::MissingKey { limit, .. }
            | Denial::StoreDown { limit }
            | Denial::Banned { limit, .. } => Some(limit as usize),
        }
    }

    /// Whether a limit in shadow would have refused it.
    #[inline]
    pub fn is_refused_in_shadow(&self) -> bool {
        self.shadowed.iter().flatten().any(|applied| !applied.outcome.fits())
    }

    /// The delay has been waited out already.
    pub(super) fn forget_delay(&mut self) {
        self.has_delay = false;
    }

    /// Picks the deciding limit, once every outcome is in.
    #[inline]
    pub(super) fn conclude(&mut self) {
        if self.applied.len() < 2 {
            return;
        }
        // A limit that was charged to several counters speaks once, at its worst.
        self.applied.dedup_by(|next, kept| {
            if (next.limit, next.descriptor) != (kept.limit, kept.descriptor) {
                return false;
            }
            let rank = |one: &Applied| (one.severity(), one.outcome.delay());
            let capacity = next.outcome.capacity().min(kept.outcome.capacity());
            if rank(next) > rank(kept) {
                (kept.tier, kept.outcome) = (next.tier, next.outcome);
            }
            kept.counter = next.counter;
            if kept.moved.is_some() {
                kept.outcome =
                    kept.outcome.with_amounts(capacity, kept.outcome.remaining().min(capacity));
            }
            true
        });
        let positions = (0..self.applied.len()).rev();
        self.deciding = positions.max_by_key(|&at| self.applied[at].severity()).unwrap_or(0) as u32;
    }

    #[inline]
    pub(crate) fn deciding(&self) -> Option<&Applied> {
        self.applied.get(self.deciding as usize)
    }

    pub(crate) fn limit_of(&self, applied: &Applied) -> &Limit {
        &self.loaded.policy.limits[applied.limit as usize]
    }

    /// The limit that refused because Redis is down.
    pub(super) fn limit_without_store(&self) -> Option<u32> {
        let Some(Denial::StoreDown { limit }) = self.denial else { return None };
        Some(limit)
    }

    /// Whether its count came with a descriptor, and not from the policy.
    pub(crate) fn is_descriptors_own(&self, applied: &Applied) -> bool {
        applied.limit as usize >= self.loaded.policy.written_limits().len()
    }

    /// Whether the request may go ahead, after [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.denial.is_none() && self.deciding().is_none_or(|applied| applied.outcome.fits())
    }

    /// The HTTP status: 200; 429 from a rate, a ban or a keyed `concurrency`; 403 from `deny` or
    /// `on_missing: deny`; 503 from a shared `concurrency`, a breaker or `on_store_error: deny`.
    pub fn status(&self) -> u16 {
        match self.denial {
            Some(Denial::StoreDown { .. }) => 503,
            Some(Denial::Banned { .. }) => 429,
            Some(_) => 403,
            None if self.is_allowed() => 200,
            None => match self.deciding_limit() {
                Some(Limit { kind: Kind::Breaker(_), .. }) => 503,
                Some(Limit { kind: Kind::Concurrency(_), key, .. }) if key.is_empty() => 503,
                _ => 429,
            },
        }
    }

    #[inline]
    pub(crate) fn deciding_limit(&self) -> Option<&Limit> {
        let denying = self.denying_limit().map(|limit| &self.loaded.policy.limits[limit]);
        denying.or_else(|| self.deciding().map(|applied| self.limit_of(applied)))
    }

    /// The deciding limit's name. `None` if no limit applied.
    pub fn limit(&self) -> Option<&str> {
        self.deciding_limit().map(|limit| &*limit.name)
    }

    /// The attribute for want of which `on_missing: deny` refused the request.
    pub fn missing_attribute(&self) -> Option<&str> {
        let Some(Denial::MissingKey { limit, part }) = self.denial else { return None };
        let policy = &self.loaded.policy;
        Some(policy.attributes.name(&policy.limits[limit as usize].key[part]))
    }

    /// The deciding limit's figures.
    pub fn verdict(&self) -> Option<Verdict> {
        self.deciding().map(|applied| Verdict(applied.outcome))
    }

    /// How much more the deciding limit would admit now.
    pub fn remaining(&self) -> Option<u64> {
        self.verdict().map(|verdict| verdict.remaining())
    }

    /// When the same request would be allowed. `None` if it was allowed, or never would be.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.denial {
            // Redis is tried several times a second.
            Some(Denial::StoreDown { .. }) => Some(Duration::from_secs(1)),
            Some(Denial::Banned { until, .. }) => {
                Some(Duration::from_micros(until.saturating_sub(self.now)))
            }
            _ => self.verdict()?.retry_after(),
        }
    }

    /// How long an allowed request must wait for its turn: the longest of the limits' delays.
    pub fn delay(&self) -> Duration {
        let delays = self
            .applied
            .iter()
            .filter(|applied| !applied.is_set_aside)
            .map(|applied| applied.outcome.delay());
        Duration::from_micros(if self.is_allowed() && self.has_delay {
            delays.max().unwrap_or(0)
        } else {
            0
        })
    }

    /// Every limit that applied, by name, in the order of the file. On a refusal, one that
    /// [would have allowed it](Verdict::is_allowed) was still not charged.
    pub fn limits(&self) -> impl ExactSizeIterator<Item = (&str, Verdict)> {
        self.applied.iter().map(|applied| (&*self.limit_of(applied).name, Verdict(applied.outcome)))
    }

    /// How long it has already waited, in a queue for a permit or for a delay that came before one.
    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.waited)
    }

    /// There is one if the request was allowed and some limit has to hear how it ends. Keep it, or the
    /// decision, for as long as the work lasts.
    pub fn ticket(&self) -> Option<&Ticket> {
        self.ticket.as_deref()
    }

    /// Takes the ticket, to keep it longer than the decision.
    pub fn take_ticket(&mut self) -> Option<Ticket> {
        self.ticket.take().map(|ticket| *ticket)
    }

    /// Whether Redis could not be reached, so that `on_store_error` decided for some limit.
    pub fn store_failed(&self) -> bool {
        self.store_failed
    }

    /// When it was decided. The waits count from here.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.now)
    }

    /// The policy that decided it.
    pub fn policy(&self) -> &Policy {
        &self.loaded.policy
    }
}

#[inline(always)]
fn record(
    loaded: &Loaded,
    (enforced, shadowed): (&mut Recycled<Applied>, &mut Option<Recycled<Applied>>),
    planned: &Planned,
    mut outcome: Outcome,
    is_set_aside: bool,
) {
    let Planned { limit, tier, role, cut, is_ordinary, descriptor, cost, key, .. } = *planned;
    let own = loaded.limit(planned);
    let moved = if let Role::Gate(moved) = role { Some(moved) } else { None };
    let counter = key.short();
    let applied =
        |outcome| Applied { limit, tier, descriptor, is_set_aside, counter, cost, outcome, moved };
    if own.shadow {
        let shadowed = shadowed.get_or_insert_default();
        match shadowed
            .last_mut()
            .filter(|last| (last.limit, last.descriptor) == (limit, descriptor))
        {
            Some(last) => {
                last.outcome = if last.outcome.fits() { outcome } else { last.outcome };
                last.counter = if role == Role::Own { counter } else { last.counter };
            }
            None => shadowed.push(applied(outcome)),
        }
        return;
    }
    // The key's own counter comes after any that belongs to its tier, and names it for all of them.
    let named = enforced.last().filter(|last| role == Role::Ban && last.limit == limit);
    let (counter, cost) = named.map_or((counter, cost), |own| (own.counter, own.cost));
    if role == Role::Ban {
        outcome = outcome.with_amounts(own.tiers[tier as usize].rule.capacity(), 0);
    } else if is_ordinary || cut > 0 {
        // What is kept from this request is not among what remains for it.
        let rule = &own.tiers[tier as usize].rule;
        let most = outcome.capacity() + rule.most_at_once() - rule.capacity();
        outcome = outcome.with_amounts(
            outcome.capacity().saturating_sub(planned.cut_from(own, most)),
            outcome.remaining().saturating_sub(planned.keep(own, || most)),
        );
    }
    enforced.push(Applied { counter, cost, ..applied(outcome) });
}

impl fmt::Debug for Decision {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Decision")
            .field("status", &self.status())
            .field("limit", &self.limit())
            .field("remaining", &self.remaining())
            .field("retry_after", &self.retry_after())
            .field("delay", &self.delay())
            .finish()
    }
}
