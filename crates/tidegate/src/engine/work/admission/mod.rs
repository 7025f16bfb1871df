//! Admits one request that has more to it than rates: permits, breakers, bans, moving rates, or an end
//! to report. It is still all or nothing.

mod queueing;
mod quota_mode;
mod refusal;

use std::sync::Arc;

use arc_swap::Guard;
use smallvec::SmallVec;
use tidegate_core::{Micros, Outcome, Retry, SECOND};

use super::{
    live::{NO_SAMPLE, Watch},
    ticket::{Hold, Ticket},
};
use crate::{
    Decision,
    engine::{
        Loaded,
        operate::tally::Event,
        pending::Caller,
        plan::{Denial, Plan, Planned, Role},
        stores::{Answer, Home, Stores},
    },
    lines::Rank,
    policy::limit::{Concurrency, Kind},
};

/// Nobody can say when a permit will come free, so a refused client is told to try again in this.
const PERMIT_RETRY: Micros = SECOND;

pub(in crate::engine) struct Admission {
    stores: Arc<Stores>,
    loaded: Arc<Loaded>,
    caller: Arc<Caller>,
    parts: Vec<Part>,
    settles: bool,
    /// The longest that it may wait.
    patience: Micros,
    is_too_late: bool,
    arrival: u64,
    began: Micros,
    decided: Micros,
    denial: Option<Denial>,
    store_failed: bool,
    /// Of the breakers, from the latest try.
    passes: Vec<Watch>,
    queued_at: Option<u32>,
}

struct Part {
    planned: Planned,
    answer: Option<Answer>,
    is_charged: bool,
    /// Its limit is in `quota_mode`, and has no room.
    is_set_aside: bool,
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
        plan: &Plan,
        now: Micros,
    ) -> Self {
        let part = |planned: &Planned| {
            let mut planned = *planned;
            if let Role::Gate(_) = planned.role {
                let moved =
                    loaded.live(&planned).moved(loaded.limit(&planned), &stores.reports, now)?;
                planned.role = Role::Gate(moved);
            }
            Some(Part { planned, answer: None, is_charged: false, is_set_aside: false })
        };
        let parts = plan.charges.iter().filter_map(part).collect();
        let arrival = stores.lines.arrive();
        Self {
            stores,
            loaded,
            caller,
            parts,
            settles: plan.settles,
            patience: plan.patience.unwrap_or(Micros::MAX),
            is_too_late: false,
            arrival,
            began: now,
            decided: now,
            denial: None,
            store_failed: false,
            passes: Vec::new(),
            queued_at: None,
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
            self.try_alternatives(Phase::Rates).await
                && self.is_in_time().await
                && self.wait_out_delay().await
                && self.take_permits(Phase::Permits, may_queue).await
        } else {
            self.take_permits(Phase::Everything, may_queue).await && self.is_in_time().await
        };

        let now = self.stores.clock.now();
        watches.append(&mut self.passes);
        if !is_admitted {
            watches.drain(..).for_each(|watch| watch.end(NO_SAMPLE, &self.stores.reports, now));
            self.give_back().await;
            self.strike().await;
        }
        self.charge_regardless().await;
        let mut decision = self.decision(is_admitted);
        if waits_first {
            decision.forget_delay();
        }
        if has_permits {
            decision.waited = now.saturating_sub(self.began);
        }
        (decision.began, decision.queued_at) = (self.began, self.queued_at);
        decision.is_too_late = self.is_too_late;
        decision.count();
        if is_admitted {
            // A breaker that is closed has no part in the answer.
            let is_closed_breaker = |part: &&Part| {
                part.answer.is_none()
                    && matches!(self.loaded.limit(&part.planned).kind, Kind::Breaker(_))
            };
            self.parts
                .iter()
                .filter(is_closed_breaker)
                .for_each(|part| self.loaded.tally(part.planned.limit).note(Event::Allowed));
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

    fn has_a_say(&self, part: &Part) -> bool {
        !self.loaded.limit(&part.planned).shadow && !part.is_set_aside
    }

    fn refuses(&self, part: &Part) -> bool {
        self.has_a_say(part) && part.ran_out()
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
                && !self.parts[at].is_set_aside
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
        let mut charged = stores
            .charge(&loaded, &charges, may_charge && behind.is_empty(), Some(&self.caller))
            .await;
        // A limit that lets everything through while Redis is down has no line to wait in.
        if may_charge
            && !behind.is_empty()
            && charged.denial.is_none()
            && behind.iter().all(|&nth| charged.answers[nth].is_none())
        {
            behind.clear();
            charged = stores.charge(&loaded, &charges, true, Some(&self.caller)).await;
        }
        for (nth, (&at, mut answer)) in
            asked.iter().zip(charged.answers.iter().copied()).enumerate()
        {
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
            decision.record(planned, outcome, part.is_set_aside);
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
        for Part { planned, .. } in charged().filter(|part| self.concurrency(part).is_some()) {
            let span = self.loaded.tally(planned.limit).span(Event::Started, Event::Ended);
            watches.push(Watch::gauge(self.loaded.live(planned), span));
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
