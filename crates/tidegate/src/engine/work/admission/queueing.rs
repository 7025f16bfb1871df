//! A request's wait for its turn at a bucket, or in line for a permit.

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::Poll,
};

use arc_swap::Guard;
use smallvec::SmallVec;
use tidegate_core::{Micros, Retry};

use super::{Admission, Part, Phase};
use crate::{
    engine::{operate::tally::Event, plan::Planned},
    lines::{Place, Rank, Turn},
    policy::limit::Concurrency,
};

/// A permit that another node gives back wakes nobody here, so the head of a line asks this often.
const ASK_FLEET_EVERY: Micros = 10_000;

/// A permit that a request lacks, and may wait for.
#[derive(Clone, Copy)]
struct Lack {
    planned: Planned,
    rank: Rank,
    queue: u64,
    deadline: Micros,
    /// When the oldest permit in its way lapses.
    lapses: Micros,
}

impl Admission {
    pub(super) async fn wait_out_delay(&mut self) -> bool {
        let now = self.stores.clock.now();
        self.release_passes(now);
        let delays = self
            .parts
            .iter()
            .filter(|part| !self.loaded.limit(&part.planned).shadow)
            .filter_map(|part| Some(part.answer?.outcome.delay()));
        let until = now.saturating_add(delays.max().unwrap_or(0));
        self.park(None, until, until).await
    }

    /// Tries, and waits in line for as long as permits are all that it lacks.
    pub(super) async fn take_permits(&mut self, phase: Phase, may_queue: bool) -> bool {
        let (stores, since) = (self.stores.clone(), self.stores.clock.now());
        let gives_up = self.began.saturating_add(self.patience);
        let mut place: Option<Place<'_>> = None;
        loop {
            if self.try_alternatives(phase).await {
                return true;
            }
            let now = stores.clock.now();
            self.release_passes(now);
            let may_wait =
                |part: &Part| match (self.concurrency(part), part.answer?.outcome.retry()?) {
                    (
                        Some(&Concurrency { queue, max_wait: Some(wait), .. }),
                        Retry::After(lapse),
                    ) if now < gives_up.min(since + wait) => Some(Lack {
                        planned: part.planned,
                        rank: self.rank(part),
                        queue: queue.unwrap_or(u64::MAX),
                        deadline: gives_up.min(since + wait),
                        lapses: now + lapse,
                    }),
                    _ => None,
                };
            let refusing = self.parts.iter().filter(|part| self.refuses(part));
            let Some(lacking) = refusing.map(may_wait).collect::<Option<SmallVec<[_; 2]>>>() else {
                return false;
            };
            // It keeps its place for as long as that line is one of those it lacks.
            let current = lacking
                .iter()
                .find(|lack| place.as_ref().is_some_and(|place| place.key == lack.planned.key));
            let Some(&Lack { planned, rank, queue, deadline, lapses }) =
                current.or(lacking.first()).filter(|_| may_queue && self.denial.is_none())
            else {
                return false;
            };
            if current.is_none() {
                place = stores.lines.join(planned.key, rank, planned.cost.max(1), queue);
            }
            let others_may_release = stores.nodes().is_some() && !stores.clock.is_manual();
            let ask_again =
                if others_may_release { lapses.min(now + ASK_FLEET_EVERY) } else { lapses };
            self.queued_at = Some(planned.limit);
            let _waiting = self.loaded.tally(planned.limit).span(Event::Queued, Event::Unqueued);
            if place.is_none() || !self.park(place.as_ref(), ask_again, deadline).await {
                return false;
            }
            self.follow_reload();
        }
    }

    /// Waits to be called, until `deadline` or, at the head of the line, until `ask_again`. False if
    /// there is no point in trying again.
    async fn park(&self, place: Option<&Place<'_>>, ask_again: Micros, deadline: Micros) -> bool {
        let mut _alarm = None;
        let outcome = poll_fn(|context| {
            let until = match place.map(|place| place.turn(context.waker())) {
                _ if self.caller.has_left.load(SeqCst) => return Poll::Ready(false),
                Some(Turn::PushedOut) => return Poll::Ready(false),
                Some(Turn::Called) => return Poll::Ready(true),
                Some(Turn::NotYet { is_head: true }) => ask_again.min(deadline),
                _ => deadline,
            };
            if self.stores.clock.now() < until {
                _alarm = Some(self.stores.clock.alarm(until, context.waker().clone()));
            }
            self.caller.is_queued.store(true, SeqCst);
            if self.stores.clock.now() < until { Poll::Pending } else { Poll::Ready(true) }
        })
        .await;
        self.caller.is_queued.store(false, SeqCst);
        outcome
    }

    /// Takes the numbers of a policy that was loaded while it waited, unless that counts differently.
    fn follow_reload(&mut self) {
        let (old, current) = (self.loaded.clone(), Guard::into_inner(self.stores.current().0));
        if Arc::ptr_eq(&current, &old) {
            return;
        }
        let position =
            |part: &Part| current.by_identity.get(&old.limit(&part.planned).identity).copied();
        self.parts.retain(|part| position(part).is_some());
        let kept = |part: &Part| {
            position(part).filter(|&at| {
                current.policy.limits[at as usize].has_counters_of(old.limit(&part.planned))
            })
        };
        if let Some(positions) = self.parts.iter().map(kept).collect::<Option<Vec<_>>>() {
            for (part, position) in self.parts.iter_mut().zip(positions) {
                (part.planned.limit, part.planned.cut) = (position, 0);
            }
            self.loaded = current;
        }
    }
}
