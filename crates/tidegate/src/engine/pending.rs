//! A decision that may still be on its way.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker, ready},
};

use super::{Decision, stores::Stores};

/// A decision that may have to come from Redis, or wait in a queue for a permit. Await it on any
/// runtime, or [`wait`](Self::wait).
///
/// Dropping it gives up its place in a queue, and whatever it had been charged while it waited. In no
/// case is a request left charged to only some of its limits.
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Pending(Progress);

enum Progress {
    Ready(Decision),
    Working(Working),
    Taken,
}

struct Working {
    work: Option<Pin<Box<dyn Future<Output = Decision> + Send>>>,
    caller: Option<Arc<Caller>>,
    stores: Arc<Stores>,
}

/// What a request that may queue and its [`Pending`] tell each other.
#[derive(Default)]
pub(super) struct Caller {
    pub(super) has_left: AtomicBool,
    /// It waits for its turn or for a time, and not for Redis.
    pub(super) is_queued: AtomicBool,
    /// Redis was too slow, and it has been decided without. This says whether it was allowed.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(super) superseded: OnceLock<bool>,
}

impl Pending {
    #[inline]
    pub(super) fn ready(decision: Decision) -> Self {
        Self(Progress::Ready(decision))
    }

    /// Takes the first step here, so that requests are served in the order of their submission.
    pub(super) fn start(
        stores: &Arc<Stores>,
        caller: Option<Arc<Caller>>,
        work: impl Future<Output = Decision> + Send + 'static,
    ) -> Self {
        let mut work = Box::pin(work);
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(decision) => Self::ready(decision),
            Poll::Pending => Self(Progress::Working(Working {
                work: Some(work),
                caller,
                stores: stores.clone(),
            })),
        }
    }

    /// The decision, if it has been made and says that there is nothing to wait for.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn take_if_final(&mut self) -> Option<Decision> {
        let is_final = matches!(&self.0, Progress::Ready(decision) if decision.delay().is_zero());
        match is_final.then(|| std::mem::replace(&mut self.0, Progress::Taken))? {
            Progress::Ready(decision) => Some(decision),
            _ => None,
        }
    }

    /// Drops it for a decision that was made without Redis. What Redis has charged stays only if that one
    /// `is_allowed`, and this node's own counters are not charged again.
    pub(super) fn supersede(self, is_allowed: bool) {
        if let Progress::Working(Working { caller: Some(caller), .. }) = &self.0 {
            let _ = caller.superseded.set(is_allowed);
        }
    }

    /// Blocks this thread until the decision is made.
    #[inline]
    pub fn wait(self) -> Decision {
        match self.0 {
            Progress::Ready(decision) => decision,
            progress => pollster::block_on(Self(progress)),
        }
    }

    /// Blocks for Redis, but returns `None` rather than wait in a queue. With a
    /// [`ManualClock`](crate::ManualClock), call it again after each step of time.
    #[inline]
    pub fn wait_unless_queued(&mut self) -> Option<Decision> {
        if matches!(self.0, Progress::Ready(_))
            && let Progress::Ready(decision) = std::mem::replace(&mut self.0, Progress::Taken)
        {
            return Some(decision);
        }
        pollster::block_on(poll_fn(|context| match (Pin::new(&mut *self).poll(context), &self.0) {
            (Poll::Pending, Progress::Working(Working { caller, .. }))
                if !caller.as_ref().is_some_and(|caller| caller.is_queued.load(SeqCst)) =>
            {
                Poll::Pending
            }
            (Poll::Pending, _) => Poll::Ready(None),
            (Poll::Ready(decision), _) => Poll::Ready(Some(decision)),
        }))
    }
}

impl Future for Pending {
    type Output = Decision;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        if let Progress::Working(Working { work: slot @ Some(_), .. }) = &mut self.0 {
            let decision =
                ready!(slot.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(context)));
            *slot = None;
            self.0 = Progress::Taken;
            return Poll::Ready(decision);
        }
        match std::mem::replace(&mut self.0, Progress::Taken) {
            Progress::Ready(decision) => Poll::Ready(decision),
            _ => Poll::Pending,
        }
    }
}

impl Drop for Working {
    /// Stopping half way would leave some limits charged and others not.
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.caller.iter().for_each(|caller| caller.has_left.store(true, SeqCst));
            self.stores.see_through(Box::pin(async { drop(work.await) }));
        }
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Pending").finish_non_exhaustive()
    }
}
