//! Admits one request that has more to it than rates: permits, breakers, bans, moving rates, or an end
//! to report. It is still all or nothing.

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::Poll,
};

use arc_swap::Guard;
use smallvec::SmallVec;
use tidegate_core::{Micros, Outcome, Retry, SECOND};

use super::{
    ban,
    lines::{Place, Rank, Turn},
    live::{NO_SAMPLE, Watch},
    ticket::{Hold, Ticket},
};
use crate::{
    Decision,
    engine::{
        Loaded,
        pending::Caller,
        plan::{Denial, Planned, Role},
        stores::{Answer, Home, Stores},
    },
    policy::limit::{Concurrency, Kind},
    store::memory::Amendment,
};

/// Nobody can say when a permit will come free, so a refused client is told to try again in this.
const PERMIT_RETRY: Micros = SECOND;
/// A permit that another node gives back wakes nobody here, so the head of a line asks this often.
const ASK_FLEET_EVERY: Micros = 10_000;

pub(in crate::engine) struct Admission {
    stores: Arc<Stores>,
    loaded: Arc<Loaded>,
    caller: Arc<Caller>,
    parts: Vec<Part>,
    settles: bool,
    arrival: u64,
    began: Micros,
    decided: Micros,
    denial: Option<Denial>,
    store_failed: bool,
    /// Of the breakers, from the latest try.
    passes: Vec<Watch>,
}

struct Part {
    planned: Planned,
    answer: Option<Answer>,
    is_charged: bool,
}

impl Part {
    fn ran_out(&self) -> bool {
        self.answer.is_some_and(|answer| !answer.outcome.fits())
    }
}

/// Which parts a try is about.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Everything,
    Rates,
    Permits,
}

impl Admission {
    pub(in crate::engine) fn new(
        stores: Arc<Stores>,
        loaded: Arc<Loaded>,
        caller: Arc<Caller>,
        charges: &[Planned],
        settles: bool,
        now: Micros,
    ) -> Self {
        let part = |planned: &Planned| {
            let mut planned = *planned;
            if let Role::Gate(_) = planned.role {
                let moved =
                    loaded.live(&planned).moved(loaded.limit(&planned), &stores.reports, now)?;
                planned.role = Role::Gate(moved);
            }
            Some(Part { planned, answer: None, is_charged: false })
        };
        let parts = charges.iter().filter_map(part).collect();
        let arrival = stores.lines.arrive();
        Self {
            stores,
            loaded,
            caller,
            parts,
            settles,
            arrival,
            began: now,
            decided: now,
            denial: None,
            store_failed: false,
            passes: Vec::new(),
        }
    }

    /// `hears_end` is whether the door will say how the request ends, and `may_queue` whether the request
    /// may wait for a permit.
    pub(in crate::engine) async fn run(mut self, hears_end: bool, may_queue: bool) -> Decision {
        // `adapt` counts those that wait as well as those that run.
        let mut watches = if hears_end { self.adapt_watches() } else { Vec::new() };
        let enforced = || self.parts.iter().filter(|part| !self.loaded.limit(&part.planned).shadow);
        let has_permits = enforced().any(|part| self.concurrency(part).is_some());
        let waits_first =
            has_permits && enforced().any(|part| self.loaded.limit(&part.planned).may_delay());

        let is_admitted = if waits_first {
            self.try_once(Phase::Rates).await
                && self.wait_out_delay().await
                && self.take_permits(Phase::Permits, may_queue).await
        } else {
            self.take_permits(Phase::Everything, may_queue).await
        };

        let now = self.stores.clock.now();
        watches.append(&mut self.passes);
        if !is_admitted {
            watches.drain(..).for_each(|watch| watch.end(NO_SAMPLE, &self.stores.reports, now));
            self.give_back().await;
            self.strike().await;
        }
        let mut decision = self.decision(is_admitted);
        if waits_first {
            decision.forget_delay();
        }
        if has_permits {
            decision.waited = now - self.began;
        }
        if is_admitted {
            decision.ticket =
                self.ticket(watches, now + crate::clock::micros(decision.delay())).map(Box::new);
        }
        decision
    }

    fn concurrency(&self, part: &Part) -> Option<&Concurrency> {
        match &self.loaded.limit(&part.planned).kind {
            Kind::Concurrency(concurrency) if part.planned.role == Role::Own => Some(concurrency),
            _ => None,
        }
    }

    fn refuses(&self, part: &Part) -> bool {
        !self.loaded.limit(&part.planned).shadow && part.ran_out()
    }

    fn rank(&self, part: &Part) -> Rank {
        Rank { is_ordinary: part.planned.is_ordinary, arrival: self.arrival }
    }

    fn adapt_watches(&self) -> Vec<Watch> {
        let mut limits: SmallVec<[u32; 4]> =
            self.parts.iter().map(|part| part.planned.limit).collect();
        limits.dedup();
        let watch = |limit: u32| {
            let thresholds = self.loaded.policy.limits[limit as usize].adapt.as_ref()?.thresholds;
            thresholds
                .need_endings()
                .then(|| Watch::adapt(&self.loaded.counters[limit as usize].live, thresholds))
        };
        limits.into_iter().filter_map(watch).collect()
    }

    /// Asks the breakers and then the counters, and charges those if all agree.
    async fn try_once(&mut self, phase: Phase) -> bool {
        let (stores, loaded, now) =
            (self.stores.clone(), self.loaded.clone(), self.stores.clock.now());
        self.release_passes(now);
        let (mut asked, mut behind, mut may_charge) =
            (SmallVec::<[usize; 4]>::new(), SmallVec::<[usize; 1]>::new(), true);
        for at in 0..self.parts.len() {
            let planned @ Planned { key, role, .. } = self.parts[at].planned;
            let (limit, live) = (loaded.limit(&planned), loaded.live(&planned));
            let is_permit = self.concurrency(&self.parts[at]).is_some();
            if let Kind::Breaker(settings) = &limit.kind {
                let refusal = Watch::breaker(live, key, settings, now)
                    .map(|pass| self.passes.push(pass))
                    .err();
                self.parts[at].answer = refusal
                    .map(|wait| Answer { outcome: Outcome::closed_for(wait), home: Home::Memory });
                may_charge &= refusal.is_none() || limit.shadow;
            } else if role != Role::Strikes
                && (phase == Phase::Everything || is_permit == (phase == Phase::Permits))
            {
                if let Some(min) = limit.auto_min().filter(|_| is_permit) {
                    let max = limit.tiers[0].rule.capacity();
                    self.parts[at].planned.cut =
                        max - live.with_auto(key, now, |auto| auto.limit(min, max));
                }
                if is_permit
                    && !limit.shadow
                    && stores.lines.has_anyone_before(key, self.rank(&self.parts[at]))
                {
                    behind.push(asked.len());
                }
                asked.push(at);
            }
        }

        let charges: SmallVec<[Planned; 4]> =
            asked.iter().map(|&at| self.parts[at].planned).collect();
        let mut charged = stores.charge(&loaded, &charges, may_charge && behind.is_empty()).await;
        // A limit that lets everything through while Redis is down has no line to wait in.
        if may_charge
            && !behind.is_empty()
            && charged.denial.is_none()
            && behind.iter().all(|&nth| charged.answers[nth].is_none())
        {
            behind.clear();
            charged = stores.charge(&loaded, &charges, true).await;
        }
        for (nth, (&at, mut answer)) in asked.iter().zip(charged.answers).enumerate() {
            let (planned, limit) = (&charges[nth], loaded.limit(&charges[nth]));
            if let Some(answer) =
                answer.as_mut().filter(|answer| behind.contains(&nth) && answer.outcome.fits())
            {
                answer.outcome = answer.outcome.with_wait(limit.hold(), true);
            }
            let fits = answer.is_some_and(|answer| answer.outcome.fits());
            if !fits && limit.auto_min().is_some() {
                loaded.live(planned).with_auto(planned.key, now, |auto| auto.turn_away());
            }
            (self.parts[at].answer, self.parts[at].is_charged) =
                (answer, charged.is_admitted && fits);
        }
        (self.denial, self.decided) = (charged.denial, charged.time);
        self.store_failed |= charged.store_failed;
        charged.is_admitted
    }

    /// A half-open breaker's probe must not be held by a request that is not running.
    fn release_passes(&mut self, now: Micros) {
        self.passes.drain(..).for_each(|pass| pass.end(NO_SAMPLE, &self.stores.reports, now));
    }

    async fn wait_out_delay(&mut self) -> bool {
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
    async fn take_permits(&mut self, phase: Phase, may_queue: bool) -> bool {
        let (stores, since) = (self.stores.clone(), self.stores.clock.now());
        let mut place: Option<Place<'_>> = None;
        loop {
            if self.try_once(phase).await {
                return true;
            }
            let now = stores.clock.now();
            self.release_passes(now);
            let may_wait =
                |part: &Part| match (self.concurrency(part), part.answer?.outcome.retry()?) {
                    (
                        Some(&Concurrency { queue, max_wait: Some(wait), .. }),
                        Retry::After(lapse),
                    ) if now < since + wait => Some((
                        part.planned,
                        self.rank(part),
                        queue.unwrap_or(u64::MAX),
                        since + wait,
                        now + lapse,
                    )),
                    _ => None,
                };
            let refusing = self.parts.iter().filter(|part| self.refuses(part));
            let Some(lacking) = refusing.map(may_wait).collect::<Option<SmallVec<[_; 2]>>>() else {
                return false;
            };
            // It keeps its place for as long as that line is one of those it lacks.
            let current = lacking
                .iter()
                .find(|(planned, ..)| place.as_ref().is_some_and(|place| place.key == planned.key));
            let Some(&(planned, rank, queue, deadline, lapses)) =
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
        let (old, current) = (self.loaded.clone(), Guard::into_inner(self.stores.current()));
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

    /// Undoes the rates of a request that waited for them and then got no permit.
    async fn give_back(&mut self) {
        for part in self.parts.iter_mut().filter(|part| part.is_charged && part.planned.cost > 0) {
            let Some(answer) = &mut part.answer else { continue };
            let refund =
                Amendment::Refund { amount: part.planned.cost, receipt: answer.outcome.receipt() };
            answer.outcome = self
                .stores
                .amend(&self.loaded, &part.planned, answer.home, refund)
                .await
                .unwrap_or(answer.outcome);
        }
    }

    /// The plan puts a key's ban and strikes right after its other counters.
    async fn strike(&mut self) {
        for at in 2..self.parts.len() {
            let [before @ .., ban, strikes] = &self.parts[..=at] else { continue };
            let is_same_key = |part: &&Part| {
                part.planned.limit == ban.planned.limit && part.planned.role != Role::Strikes
            };
            if strikes.planned.role == Role::Strikes
                && before.iter().rev().take_while(is_same_key).any(Part::ran_out)
                && ban.answer.is_some_and(|answer| answer.outcome.fits())
            {
                let sentence =
                    ban::strike(&self.stores, &self.loaded, &ban.planned, &strikes.planned).await;
                self.parts[at - 1].answer =
                    sentence.map(|outcome| Answer { outcome, home: Home::Memory });
            }
        }
    }

    fn decision(&self, is_admitted: bool) -> Decision {
        // One whose caller left is refused by nothing, and is never seen.
        let left = (!is_admitted && !self.parts.iter().any(|part| self.refuses(part)))
            .then_some(Denial::Listed);
        let mut decision = Decision::new(
            Guard::from_inner(self.loaded.clone()),
            self.decided,
            self.denial.or(left),
        );
        decision.store_failed = self.store_failed;
        if decision.denial.is_some() {
            return decision;
        }
        for part @ Part { planned, answer, .. } in &self.parts {
            let Some(Answer { outcome, .. }) = *answer else { continue };
            let outcome = match planned.role {
                Role::Ban if outcome.fits() => continue,
                Role::Gate(_) => until_lifted(
                    outcome,
                    self.loaded.live(planned).lifts_in(self.loaded.limit(planned), self.decided),
                ),
                _ if self.concurrency(part).is_some() => {
                    outcome.with_wait(PERMIT_RETRY, !outcome.fits())
                }
                _ => outcome,
            };
            decision.record(planned, outcome);
        }
        decision.conclude();
        decision
    }

    fn ticket(&self, mut watches: Vec<Watch>, starts: Micros) -> Option<Ticket> {
        let charged = || {
            self.parts.iter().filter(|part| {
                part.is_charged && matches!(part.planned.role, Role::Own | Role::Gate(_))
            })
        };
        for Part { planned, .. } in
            charged().filter(|part| self.loaded.limit(&part.planned).auto_min().is_some())
        {
            watches.push(Watch::auto(self.loaded.live(planned), planned.key, starts));
        }
        let is_needed = self.settles
            || !watches.is_empty()
            || charged().any(|part| self.loaded.limit(&part.planned).holds_until_the_end());
        let hold = |part: &Part| {
            Some(Hold::new(self.loaded.limit(&part.planned), &part.planned, &part.answer?))
        };
        is_needed.then(|| {
            Ticket::new(self.stores.clone(), charged().filter_map(hold).collect(), watches, starts)
        })
    }
}

/// A lowered rate refuses for no longer than it stays lowered.
fn until_lifted(outcome: Outcome, lifts_in: Micros) -> Outcome {
    match outcome.retry() {
        None => outcome,
        Some(Retry::After(wait)) if wait <= lifts_in => outcome,
        Some(_) => outcome.refused_for(lifts_in),
    }
}
