//! Deciding with Redis: all or nothing across Redis, leases and this node's own counters.

mod attempt;
mod remote;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use tidegate_core::Micros;

use super::{Decision, Loaded, Pending, plan::Plan};
use crate::{
    Clock,
    store::{memory::MemoryStore, redis::RedisStore},
};
use attempt::Attempt;
pub(super) use remote::Remote;

pub(super) struct Fleet {
    pub(super) redis: Arc<RedisStore>,
    pub(super) memory: Arc<MemoryStore>,
    pub(super) clock: Clock,
}

impl Fleet {
    pub(super) fn submit(
        self: &Arc<Self>,
        loaded: Arc<Loaded>,
        plan: &Plan,
        now: Micros,
    ) -> Pending {
        let mut attempt = Attempt::new(self, loaded, plan, now);
        if !attempt.needs_redis(self) {
            let admitted = attempt.charge_locally(self);
            return Pending::ready(attempt.conclude(self, admitted));
        }
        let fleet = self.clone();
        let mut work = Box::pin(async move { attempt.run(&fleet).await });
        // Started here, so that requests reach Redis in the order in which they were submitted.
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(decision) => Pending::ready(decision),
            Poll::Pending => {
                Pending::asking(Asking { work: Some(work), redis: self.redis.clone() })
            }
        }
    }
}

/// A decision that is waiting for Redis.
pub(super) struct Asking {
    work: Option<Pin<Box<dyn Future<Output = Decision> + Send>>>,
    redis: Arc<RedisStore>,
}

impl Future for Asking {
    type Output = Decision;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        let Some(work) = &mut self.work else { return Poll::Pending };
        let decision = ready!(work.as_mut().poll(context));
        self.work = None;
        Poll::Ready(decision)
    }
}

impl Drop for Asking {
    /// Stopping half way would leave some limits charged and others not.
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.redis.detach(work);
        }
    }
}
