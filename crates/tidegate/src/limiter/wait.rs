//! Waiting for a limiter. A caller stands in the queue, and is charged only at the moment it may go.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tidegate_core::{Ask, Micros, Retry};

use super::{Limiter, Reservation};
use crate::{
    Key, Refused, Verdict,
    clock::{Sleep, micros},
    queues::{Claim, Room, Turn, WaitQueues, Waiter},
    store::memory::Fingerprint,
};

/// When to come back, for one that fits and is refused only because others are ahead.
const BEHIND_OTHERS: Micros = 100_000;

/// A wait for a [`Limiter`]. Await it on any runtime, or [block](Self::blocking) on it.
///
/// Callers for one key go in the order in which they began to wait. It is safe to cancel: until it is ready,
/// nothing has been charged. A cost above the burst is the exception, and waits as a [`Reservation`].
#[must_use = "a wait does nothing until it is awaited, or `blocking` is called"]
pub struct Wait<'a> {
    limiter: &'a Limiter,
    key: Fingerprint,
    cost: u64,
    deadline: Micros,
    /// Not for one that may be left unpolled, which would hold up the queue.
    takes_a_place: bool,
    /// Taken once it has to wait.
    place: Option<Waiter<&'a WaitQueues>>,
    sleep: Option<Sleep>,
    /// For a cost above the burst, which only a bucket's queue can take.
    booked: Option<Reservation<'a>>,
}

impl Limiter {
    /// Waits until `key` can be charged for one request, and charges it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # pollster::block_on(async {
    /// let limiter = tidegate::Limiter::new("100/s".parse()?);
    /// limiter.wait("api.example.com").await?;
    /// limiter.wait("api.example.com").cost(100).timeout(Duration::from_secs(2)).await?;
    /// limiter.wait("api.example.com").blocking()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// It fails if the cost can never fit, on a timeout, or if 100,000 callers are waiting already.
    pub fn wait(&self, key: impl Key) -> Wait<'_> {
        self.wait_for(self.fingerprint(key))
    }

    pub(crate) fn wait_for(&self, key: Fingerprint) -> Wait<'_> {
        Wait {
            limiter: self,
            key,
            cost: 1,
            deadline: Micros::MAX,
            takes_a_place: true,
            place: None,
            sleep: None,
            booked: None,
        }
    }

    /// A wait that cannot fail. A cost above the burst is paid in parts, and a rate of zero never ends.
    #[cfg(any(feature = "stream", feature = "macros"))]
    pub(crate) async fn wait_however_long(
        &self,
        key: Fingerprint,
        mut cost: u64,
        takes_a_place: bool,
    ) {
        while cost > 0 {
            let part = cost.min(self.rule.rule.capacity().max(1));
            match (Wait { takes_a_place, ..self.wait_for(key).cost(part) }).await {
                Ok(()) => cost -= part,
                Err(_) => self.clock.sleep_until(self.clock.now() + tidegate_core::SECOND).await,
            }
        }
    }
}

impl Wait<'_> {
    /// Sets the cost. Default: 1.
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Gives up this long from now, or sooner once it is clear that the wait would be longer.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { deadline: self.limiter.clock.now().saturating_add(micros(timeout)), ..self }
    }

    /// As [`timeout`](Self::timeout), up to an instant.
    pub fn deadline(self, deadline: std::time::Instant) -> Self {
        self.timeout(deadline.saturating_duration_since(std::time::Instant::now()))
    }

    /// Blocks this thread for the wait.
    pub fn blocking(mut self) -> Result<(), Refused> {
        pollster::block_on(poll_fn(|context| self.step(context)))
    }

    fn step(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refused>> {
        let (limiter, key) = (self.limiter, self.key);
        let Limiter { store, rule, clock, queues, .. } = limiter;
        loop {
            if let Some(booked) = &mut self.booked {
                return Pin::new(booked).poll(context).map(Ok);
            }
            let is_first = match self.place.as_ref().map(|place| place.turn(context.waker())) {
                Some(Turn::NotYet { is_head }) => is_head,
                Some(Turn::Woken) => continue,
                Some(Turn::PushedOut) => {
                    return Poll::Ready(Err(Refused::for_at_least(Some(Duration::from_micros(
                        BEHIND_OTHERS,
                    )))));
                }
                None => {
                    !self.takes_a_place
                        || !queues.has_anyone_before(&Claim::first_come(key, u64::MAX))
                }
            };
            // A bucket's own queue is left alone where the burst will do, as a debt is hard to take back.
            let queue = rule.rule.most_at_once() - rule.rule.capacity();
            let keep = if self.cost > rule.rule.capacity() { 0 } else { queue };
            let now = clock.now();
            let outcome =
                store.charge(key, rule, Ask { cost: self.cost, keep, charge: is_first }, now);
            let soonest = match outcome.retry() {
                Some(Retry::Never) => return Poll::Ready(Err(Verdict(outcome).into())),
                Some(Retry::After(wait)) => wait,
                None if is_first => {
                    self.place = None;
                    if outcome.delay() == 0 {
                        return Poll::Ready(Ok(()));
                    }
                    let booked = limiter.reservation(key, self.cost, clock.now() + outcome.delay());
                    if now + outcome.delay() > self.deadline {
                        return Poll::Ready(Err(Refused::for_at_least(Some(booked.delay()))));
                    }
                    self.booked = Some(booked);
                    continue;
                }
                None => 0,
            };
            let refused = || {
                Poll::Ready(Err(Refused::for_at_least(Some(Duration::from_micros(
                    if soonest > 0 { soonest } else { BEHIND_OTHERS },
                )))))
            };
            if now.saturating_add(soonest.max(1)) > self.deadline {
                return refused();
            }
            if self.place.is_none() && self.takes_a_place {
                let claim = Claim::first_come(key, queues.arrive());
                self.place = WaitQueues::join(queues, claim, Room::Cost(u64::MAX), now);
                if self.place.is_none() {
                    return refused();
                }
                continue;
            }
            let until = if is_first { now + soonest } else { self.deadline };
            if until == Micros::MAX {
                return Poll::Pending;
            }
            ready!(Pin::new(self.sleep.insert(clock.sleep_until(until))).poll(context));
        }
    }
}

impl Future for Wait<'_> {
    type Output = Result<(), Refused>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.step(context));
        // Those behind it must not wait for it to be dropped.
        (self.place, self.sleep) = (None, None);
        Poll::Ready(result)
    }
}

impl fmt::Debug for Wait<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Wait").field("cost", &self.cost).finish_non_exhaustive()
    }
}
