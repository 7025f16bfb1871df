//! The answer to a request.

mod drawing;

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
    plan::Denial,
    recycled::Recycled,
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
    /// The limit that refused without a counter.
    #[inline]
    pub(super) fn denying_limit(&self) -> Option<usize> {
        match self.denial? {
            Denial::Listed | Denial::NoRoomForTicket => None,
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
            Some(Denial::StoreDown { .. } | Denial::NoRoomForTicket) => 503,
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
            // Redis is tried several times a second, and a ticket may be finished at any moment.
            Some(Denial::StoreDown { .. } | Denial::NoRoomForTicket) => {
                Some(Duration::from_secs(1))
            }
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
