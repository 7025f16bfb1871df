//! The answer to a request.

mod counting;
mod results;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use arc_swap::Guard;
use tidegate_core::Micros;

use crate::{
    Policy, Ticket, Verdict,
    plan::Denial,
    policy::limit::{Kind, Limit},
    snapshot::{Binding, Snapshot},
};
pub use counting::LimitPart;
pub(crate) use results::{LimitResult, Results};

const NOT_YET_CHOSEN: u32 = u32::MAX;

/// The answer to a request, from all the limits that applied.
///
/// The figures are those of the *deciding limit*: on a refusal, the refusing limit with the longest
/// wait; otherwise the one with the least remaining. Ties go to the first in the file. Shadow
/// limits have no part in it.
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Decision {
    /// Keeps the names alive across a reload, without a write that threads would contend for.
    pub(crate) snapshot: Guard<Arc<Snapshot>>,
    pub(crate) results: Results,
    pub(crate) summary: Summary,
    ticket: Option<Box<Ticket>>,
    /// The position of the deciding result. Choosing it takes a division for each, so that waits until it is asked for.
    deciding: AtomicU32,
    is_allowed: bool,
}

/// What became of a request, apart from each limit's result.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub(crate) denial: Option<Denial>,
    /// When the request came, by this node's clock.
    pub(crate) began: Micros,
    /// When the counters answered, by their store's clock.
    pub(crate) decided: Micros,
    pub(crate) waited: Micros,
    /// The limits' delays have been waited out already.
    pub(crate) has_had_turn: bool,
    /// It had a turn, later than its caller could wait.
    pub(crate) is_too_late: bool,
    pub(crate) is_peek: bool,
    /// It is a peek, and the real request would wait in a queue for a permit.
    pub(crate) would_queue: bool,
    pub(crate) store_failed: bool,
}

impl Summary {
    #[inline]
    pub(crate) fn at(now: Micros) -> Self {
        Self { began: now, decided: now, ..Self::default() }
    }
}

impl Decision {
    /// The one way to a decision.
    #[inline(always)]
    pub(crate) fn new(
        snapshot: Guard<Arc<Snapshot>>,
        results: Results,
        summary: Summary,
        ticket: Option<Ticket>,
    ) -> Self {
        let is_allowed =
            summary.denial.is_none() && !results.enforced().iter().any(LimitResult::refuses);
        Self {
            snapshot,
            results,
            summary,
            ticket: ticket.map(Box::new),
            deciding: NOT_YET_CHOSEN.into(),
            is_allowed,
        }
    }

    /// The limit that refused without a counter.
    #[inline]
    pub(crate) fn denying_limit(&self) -> Option<u32> {
        match self.summary.denial? {
            Denial::Listed | Denial::NoRoomForTicket | Denial::Cancelled => None,
            Denial::MissingKey { limit, .. }
            | Denial::StoreDown { limit }
            | Denial::Banned { limit, .. } => Some(limit),
        }
    }

    #[inline]
    pub(crate) fn deciding(&self) -> Option<&LimitResult> {
        let results = self.results.enforced();
        if results.len() < 2 {
            return results.first();
        }
        if self.deciding.load(Relaxed) == NOT_YET_CHOSEN {
            let worst = (0..results.len()).rev().max_by_key(|&at| results[at].severity())?;
            self.deciding.store(worst as u32, Relaxed);
        }
        results.get(self.deciding.load(Relaxed) as usize)
    }

    #[inline]
    pub(crate) fn binding_of<'a>(&'a self, result: &'a LimitResult) -> &'a Binding {
        self.results.binding_of(result, &self.snapshot)
    }

    #[inline]
    fn spec(&self, limit: u32) -> &Limit {
        &self.snapshot.policy.limits[limit as usize]
    }

    #[inline]
    pub(crate) fn deciding_limit(&self) -> Option<&Limit> {
        let position = self.denying_limit().or_else(|| Some(self.deciding()?.limit))?;
        Some(self.spec(position))
    }

    /// Whether the request may go ahead, after [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.is_allowed
    }

    /// Whether a limit in shadow would have refused it.
    #[inline]
    pub fn is_refused_in_shadow(&self) -> bool {
        self.results.in_shadow().iter().any(LimitResult::refuses)
    }

    /// For a [peek](crate::Engine::peek) that is not allowed: whether the real request would wait in a queue
    /// for a permit, and not be refused at once.
    pub fn would_queue(&self) -> bool {
        self.summary.would_queue
    }

    /// The HTTP status: 200; 429 from a rate, a ban or a keyed `concurrency`; 403 from `deny` or
    /// `on_missing: deny`; 503 from a shared `concurrency`, a breaker or `on_store_error: deny`.
    pub fn status(&self) -> u16 {
        match self.summary.denial {
            Some(Denial::StoreDown { .. } | Denial::NoRoomForTicket | Denial::Cancelled) => 503,
            Some(Denial::Banned { .. }) => 429,
            Some(Denial::Listed | Denial::MissingKey { .. }) => 403,
            None if self.is_allowed => 200,
            None => match self.deciding_limit() {
                Some(Limit { kind: Kind::Breaker(_), .. }) => 503,
                Some(Limit { kind: Kind::Concurrency(_), key, .. }) if key.is_empty() => 503,
                _ => 429,
            },
        }
    }

    /// The deciding limit's name. `None` if no limit applied.
    pub fn limit(&self) -> Option<&str> {
        self.deciding_limit().map(|limit| &*limit.name)
    }

    /// The absent attribute for which `on_missing: deny` refused the request.
    pub fn missing_attribute(&self) -> Option<&str> {
        let Some(Denial::MissingKey { limit, part }) = self.summary.denial else { return None };
        Some(self.snapshot.policy.attributes.name(&self.spec(limit).key[part]))
    }

    /// The deciding limit's figures.
    pub fn verdict(&self) -> Option<Verdict> {
        self.deciding().map(|result| Verdict(result.outcome))
    }

    /// How much more the deciding limit would admit now.
    pub fn remaining(&self) -> Option<u64> {
        self.deciding().map(|result| result.outcome.remaining())
    }

    /// When the same request would be allowed. `None` if it was allowed, or never would be.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.summary.denial {
            // Redis is tried several times a second, and a ticket may be finished at any moment.
            Some(Denial::StoreDown { .. } | Denial::NoRoomForTicket) => {
                Some(Duration::from_secs(1))
            }
            Some(Denial::Banned { until, .. }) => {
                Some(Duration::from_micros(until.saturating_sub(self.summary.decided)))
            }
            None if !self.is_allowed => self.verdict()?.retry_after(),
            _ => None,
        }
    }

    /// How long an allowed request must wait for its turn: the longest of the limits' delays.
    pub fn delay(&self) -> Duration {
        if !self.is_allowed || self.summary.has_had_turn {
            return Duration::ZERO;
        }
        let counted = self.results.enforced().iter().filter(|result| !result.is_set_aside);
        Duration::from_micros(counted.map(|result| result.outcome.delay()).max().unwrap_or(0))
    }

    /// Every limit that applied, by name, in the order of the file. On a refusal, one that
    /// [would have allowed it](Verdict::is_allowed) was still not charged.
    pub fn limits(&self) -> impl ExactSizeIterator<Item = (&str, Verdict)> {
        self.results
            .enforced()
            .iter()
            .map(|result| (&*self.spec(result.limit).name, Verdict(result.outcome)))
    }

    /// How long it has already waited, for a permit or for its turn at a bucket.
    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.summary.waited)
    }

    /// There is one if the request was allowed and some limit needs to know how it completes. Keep it, or the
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
        self.summary.store_failed
    }

    /// When it was decided. The waits count from here.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.summary.decided)
    }

    /// The policy that decided it.
    pub fn policy(&self) -> &Policy {
        &self.snapshot.policy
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
