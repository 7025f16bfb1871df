//! A decision that may still be on its way.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll, Waker, ready},
};

use tidegate_core::Micros;

use super::driver::{Caller, Driver};
use crate::{Decision, admission::Entry, node::Uncancellable};

/// A decision that may have to come from Redis, or wait in a queue for a permit. Await it on any
/// runtime, or [`wait`](Self::wait).
///
/// Dropping it gives up its place in a queue, and whatever it had been charged while it waited. A request
/// is never left charged to only some of its limits.
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Pending(Progress);

enum Progress {
    Ready(Decision),
    Running(Running),
    Taken,
}

struct Running {
    caller: Arc<Caller>,
    work: Uncancellable<Decision>,
}

impl Drop for Running {
    /// The work is dropped after this, and goes on without waiting any more.
    fn drop(&mut self) {
        self.caller.has_left.store(true, SeqCst);
    }
}

impl Pending {
    #[inline]
    pub(super) fn ready(decision: Decision) -> Self {
        Self(Progress::Ready(decision))
    }

    /// Takes the first step here, so that requests are served in the order of their submission.
    pub(super) fn start(driver: Driver, entries: Vec<Entry>, now: Micros) -> Self {
        let (caller, node) = (driver.caller.clone(), driver.node.clone());
        let mut work = Uncancellable::new(node, driver.run(entries, now));
        match Pin::new(&mut work).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(decision) => Self::ready(decision),
            Poll::Pending => Self(Progress::Running(Running { caller, work })),
        }
    }

    /// The decision, if it was made at once.
    #[inline]
    pub(crate) fn take_if_ready(&mut self) -> Option<Decision> {
        match std::mem::replace(&mut self.0, Progress::Taken) {
            Progress::Ready(decision) => Some(decision),
            other => {
                self.0 = other;
                None
            }
        }
    }

    /// Whether the request waits for its turn or for a permit, and not for the store.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(&self.0, Progress::Running(running) if running.caller.is_waiting.load(SeqCst))
    }

    /// Drops it for a decision that is made without Redis. Whatever Redis has charged it is given back.
    pub(crate) fn supersede(self) {
        if let Progress::Running(running) = &self.0 {
            running.caller.is_superseded.store(true, SeqCst);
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
        if let Some(decision) = self.take_if_ready() {
            return Some(decision);
        }
        pollster::block_on(poll_fn(|context| match Pin::new(&mut *self).poll(context) {
            Poll::Ready(decision) => Poll::Ready(Some(decision)),
            Poll::Pending if self.is_waiting() || matches!(self.0, Progress::Taken) => {
                Poll::Ready(None)
            }
            Poll::Pending => Poll::Pending,
        }))
    }
}

impl Future for Pending {
    type Output = Decision;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        if let Progress::Running(running) = &mut self.0 {
            let decision = ready!(Pin::new(&mut running.work).poll(context));
            self.0 = Progress::Taken;
            return Poll::Ready(decision);
        }
        self.take_if_ready().map_or(Poll::Pending, Poll::Ready)
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Pending").finish_non_exhaustive()
    }
}
