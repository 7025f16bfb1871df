//! Steers the limit of a backend that is overloaded.
//!
//! Up to the number of requests that it can work on at once, the *knee*, latency stays at its base. Past it, throughput
//! stays flat and latency grows with the requests in flight. So the limit is steered to hold latency at
//! [`TOLERANCE`] times the base: enough of a queue to keep the backend busy, and no more.
//!
//! Under steady overload the base is never seen, and an estimate of it would drift. So, as BBR does,
//! the limit is lowered now and then to measure it. That also tells a backend that has become slower
//! from one that is queueing, where a gradient alone would shrink the limit to nothing.

use super::{
    Call, LIFT_AFTER, STREAM,
    detector::{Level, Queueing},
    mix::{Measurement, Mix},
    round::{Round, Variation},
};
use crate::{Micros, SECOND};

const TOLERANCE: f64 = 1.45;
/// Latency within this of the base shows no queue.
const UNQUEUED: f64 = 1.2;
/// Latency this far above the base is acted on even if nobody is being refused.
const QUEUED: f64 = 2.0;
/// A probe lowers the limit to this share, which is a little below the knee, for about two rounds.
const PROBE: f64 = 0.6;
/// A backend that has answered nothing for this many times its usual latency has stalled.
const STALL: f64 = 10.0;
const ROUNDS_BETWEEN_PROBES: u32 = 20;
const MIN_BETWEEN_PROBES: Micros = 5 * SECOND;

/// Why the search cannot go on.
pub(super) enum Finding {
    /// Latency did not fall with the limit, so the backend is slower and not overloaded.
    NoQueue,
    Timeouts,
}

#[derive(Clone, Debug)]
pub(super) struct Search {
    bounds: (f64, f64),
    limit: f64,
    /// With no queue.
    base: Option<Measurement>,
    /// How much longer than that the calls take now.
    backend_wait: f64,
    variation: Variation,
    /// Of the last round. `None` before the first.
    last_latency: Option<f64>,
    /// The latency before there was a limit, which fades with each round. Calls that slow may be yet to come.
    unlimited_latency: f64,
    last_turned_away: Micros,
    /// Calls that began before this were admitted with no limit, or under one that streams had filled.
    calls_from: Micros,
    round: Round,
    probe: Option<Probe>,
    /// When the last probe ended, and the rounds since. `None` if one is due.
    probed: Option<(Micros, u32)>,
    cuts: Option<Cuts>,
}

/// Rounds in a row that have each lowered the limit.
#[derive(Clone, Debug)]
struct Cuts {
    /// What the limit has been multiplied by since the first.
    factor: f64,
    before: Probe,
}

#[derive(Clone, Debug)]
struct Probe {
    /// Before the limit was lowered, for each microsecond.
    throughput: f64,
    /// Before the limit was lowered.
    before: Measurement,
    /// Before the last halving. `None` if that is not known, so another halving is needed.
    previous: Option<Measurement>,
}

impl Probe {
    /// What the backend would have served before the limit was lowered, with the tenants of `now`.
    fn throughput_in_mix_of(&self, now: &Measurement) -> f64 {
        self.throughput * self.before.level.mean / self.before.in_mix_of(now).mean
    }
}

impl Search {
    /// Begins at a limit that is known to be low.
    pub(super) fn from_below(limit: u64, now: Micros) -> Self {
        Self {
            bounds: (1.0, f64::MAX),
            limit: limit as f64,
            base: None,
            backend_wait: 0.0,
            variation: Variation::default(),
            last_latency: None,
            unlimited_latency: 0.0,
            last_turned_away: now,
            calls_from: now,
            round: Round::starting(now, 0),
            probe: None,
            probed: None,
            cuts: None,
        }
    }

    /// Begins with a probe from about the knee, once the backend's queue has drained.
    pub(super) fn after(queueing: Queueing, in_flight: u64, now: Micros) -> Self {
        let Queueing { base, first, last, throughput } = queueing;
        // By Little's law, the queue held as many calls as are served during its delay.
        let knee = first.depth - throughput * (first.quickest - base.quickest);
        let limit = (1.2 * knee).max(first.depth / 8.0).max(1.0).floor();
        let draining = (in_flight as f64 / throughput).min(STREAM * last.mean);
        let mut search = Self::from_below(limit as u64, now);
        search.base = Some(Measurement::new(base, Mix::default()));
        search.unlimited_latency = last.mean;
        search.probe = Some(Probe {
            throughput,
            before: Measurement::new(last, Mix::default()),
            previous: None,
        });
        search.round.from = now + (draining + base.mean) as Micros;
        search
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit.round() as u64
    }

    pub(super) fn base(&self) -> Option<Level> {
        self.base.as_ref().map(|base| base.level)
    }

    pub(super) fn backend_wait(&self) -> f64 {
        self.backend_wait
    }

    pub(super) fn set_bounds(&mut self, min: u64, max: u64) {
        self.bounds = (min.max(1) as f64, max.max(min).max(1) as f64);
        self.limit = self.limit.clamp(self.bounds.0, self.bounds.1);
    }

    /// A backend that has answered nothing for this long has stalled.
    pub(super) fn longest_silence(&self) -> f64 {
        (STALL * self.longest_latency()).max(self.unlimited_latency)
    }

    /// The greater of the base and the last round's mean.
    fn longest_latency(&self) -> f64 {
        let before_probe = self.probe.as_ref().map_or(0.0, |probe| probe.before.level.mean);
        self.last_latency.unwrap_or(before_probe).max(self.base().map_or(0.0, |base| base.mean))
    }

    /// Whether the call began under the limit, with no older queue before it.
    pub(super) fn has_limited(&self, call: Call) -> bool {
        call.began > self.calls_from
    }

    pub(super) fn is_holding_back(&self) -> bool {
        self.round.turned_away
    }

    pub(super) fn is_unneeded(&self, now: Micros) -> bool {
        now.saturating_sub(self.last_turned_away) as f64
            > LIFT_AFTER.max(10.0 * self.longest_latency())
    }

    pub(super) fn note_in_flight(&mut self, in_flight: u64) {
        self.round.most_in_flight = self.round.most_in_flight.max(in_flight);
    }

    pub(super) fn turn_away(&mut self, now: Micros) {
        (self.round.turned_away, self.last_turned_away) = (true, now);
    }

    /// Some of the calls that filled the limit have turned out to be streams, and no longer count.
    pub(super) fn discount(&mut self, streams: u64, now: Micros) {
        if (streams as f64) < (self.limit / 4.0).max(10.0) {
            return;
        }
        self.limit = (self.limit - streams as f64).max(self.bounds.0);
        self.calls_from = now;
        self.round = Round::starting(self.round.from.max(now), 0);
        if let Some(probe) = &mut self.probe {
            probe.previous = None;
        }
    }

    pub(super) fn end(
        &mut self,
        tenant: u64,
        latency: f64,
        is_success: bool,
        in_flight: u64,
        now: Micros,
    ) -> Option<Finding> {
        // The queue from before there was a limit has yet to drain.
        if self.last_latency.is_none() && in_flight > self.limit() {
            self.calls_from = now;
        }
        if now < self.round.from || now.saturating_sub(latency as Micros) < self.calls_from {
            return None;
        }
        let latency = self.last_latency.map_or(latency, |last| latency.min(STREAM * last));
        self.round.add(tenant, latency, is_success, now);
        let measured = self.round.measure(self.limit, &mut self.variation, now)?;
        self.conclude(measured, in_flight, now)
    }

    fn conclude(&mut self, measured: Measurement, in_flight: u64, now: Micros) -> Option<Finding> {
        let (before, failed) = (self.limit.round(), self.round.share_failed());
        if failed > 0.9 {
            return Some(Finding::Timeouts);
        }
        if self.probe.as_ref().is_some_and(|probe| self.shows_no_queue(probe, &measured)) {
            self.base = Some(measured);
            return Some(Finding::NoQueue);
        }
        self.limit = match self.probe.clone() {
            // Latency that is mostly timeouts says nothing about the base.
            _ if failed > 0.5 && self.round.turned_away => self.limit / 2.0,
            _ if failed > 0.5 => self.limit,
            Some(probe) => self.after_probe(probe, &measured, now),
            None => self.steer(&measured, now),
        }
        .clamp(self.bounds.0, self.bounds.1);
        self.last_latency = Some(measured.level.mean);
        self.unlimited_latency *= 0.9;
        // Latency grows with the calls in flight once the backend is full, and a probe leaves it room.
        let expected = measured.level.mean * self.limit.round() / before;
        self.backend_wait = match (&self.base, &self.probe) {
            (Some(base), None) => (expected - base.in_mix_of(&measured).mean).max(0.0),
            _ => 0.0,
        };

        // Requests under way when the limit changes take this long to clear, and longer if a queue may now be building.
        let clearing =
            1.25 * self.round.latency_in_flight() * (self.limit / before).clamp(1.0, 3.0);
        let from = if self.limit.round() == before { now } else { now + clearing as Micros };
        self.round = Round::starting(from, in_flight.min(self.limit as u64));
        None
    }

    fn shows_no_queue(&self, probe: &Probe, measured: &Measurement) -> bool {
        let (level, before) = (measured.level, probe.before.in_mix_of(measured));
        let is_slower = self
            .base
            .as_ref()
            .is_some_and(|base| level.mean > TOLERANCE * base.in_mix_of(measured).mean);
        let has_not_fallen =
            level.mean > 0.85 * before.mean && level.quickest > 0.7 * before.quickest;
        is_slower && has_not_fallen && level.depth < 0.7 * before.depth
    }

    fn steer(&mut self, measured: &Measurement, now: Micros) -> f64 {
        let base = self.base.get_or_insert_with(|| measured.clone()).in_mix_of(measured);
        let (level, latency) = (measured.level, measured.level.mean);
        if latency < base.mean / UNQUEUED {
            self.base = Some(measured.with_mean((base.mean + latency) / 2.0));
            self.probed = None;
        }
        // A queue delays every request, where a change in the mix leaves the quick ones as they were.
        let is_queue = level.quickest - base.quickest > (latency - base.mean) / 2.0;
        // A fixed pool of clients can sit just under the limit, queueing, and never be refused.
        if !self.round.turned_away
            && is_queue
            && latency > QUEUED * base.mean
            && 2.0 * level.depth >= self.limit
        {
            self.limit = level.depth;
            self.turn_away(now);
        }
        self.probed = self.probed.map(|(at, rounds)| (at, rounds + 1));
        let ratio = TOLERANCE * base.mean / latency;
        // Little's law caps a count that happened to take in two bursts of endings.
        let throughput = self.round.throughput(now).min(self.limit.round() / latency);
        let mut probe =
            Probe { throughput, before: measured.clone(), previous: Some(measured.clone()) };
        let earlier = self.cuts.take();
        if self.round.turned_away && ratio < 1.0 {
            self.cuts = Some(earlier.map_or(Cuts { factor: 1.0, before: probe.clone() }, |cuts| {
                Cuts { factor: cuts.factor * ratio, ..cuts }
            }));
        }

        if latency < UNQUEUED * base.mean {
            // Room to grow, but only from what is being used, and gently once the knee has been seen.
            let growth =
                if self.probed.is_some() && self.round.turned_away { TOLERANCE } else { 2.0 };
            return self.limit.max(growth * level.depth);
        }
        if !self.round.turned_away {
            return self.limit;
        }
        let is_due = self.probed.is_none_or(|(at, rounds)| {
            rounds >= ROUNDS_BETWEEN_PROBES && now >= at + MIN_BETWEEN_PROBES
        });
        let cuts_do_not_help = self.cuts.as_ref().is_some_and(|cuts| cuts.factor < 0.85);
        // Half of a limit that is somewhat too high would still be past the knee, so cut first.
        let (is_near_target, is_far_over) = (ratio > 0.8, ratio < 0.4);
        if is_due && is_near_target || cuts_do_not_help || is_far_over {
            if let Some(Cuts { before: first, .. }) = &self.cuts {
                let in_first_mix = probe.throughput_in_mix_of(&first.before);
                (probe.throughput, probe.before) =
                    (first.throughput.max(in_first_mix), first.before.clone());
            }
            self.probe = Some(probe);
            return (self.limit * if is_near_target { PROBE } else { 0.5 }).floor();
        }
        // With one, the backend would stand idle between requests.
        (self.limit * ratio).max(2.0)
    }

    fn after_probe(&mut self, probe: Probe, measured: &Measurement, now: Micros) -> f64 {
        let (level, latency) = (measured.level, measured.level.mean);
        let base =
            self.base.replace(measured.clone()).map_or(level, |base| base.in_mix_of(measured));
        let previous = probe.previous.as_ref().map(|previous| previous.in_mix_of(measured));
        let is_as_before = self.probed.is_some()
            && !level.has_fallen_from(base, 0.9)
            && latency < UNQUEUED * base.mean;
        let has_fallen = previous.is_none_or(|previous| {
            previous.may_be_queued() && level.has_fallen_from(previous, 0.7)
        });
        // A throughput from before the probe may have been counted over too few calls.
        let most = previous.map_or(f64::MAX, |previous| 2.0 * previous.depth / previous.mean);
        let throughput = probe.throughput_in_mix_of(measured).min(most.max(level.depth / latency));
        if has_fallen && !is_as_before && self.limit > self.bounds.0 {
            self.probe = Some(Probe { previous: Some(measured.clone()), ..probe });
            return (self.limit / 2.0).floor();
        }
        (self.probe, self.probed, self.cuts) = (None, Some((now, 0)), None);
        (TOLERANCE * throughput * latency).max(self.limit + 1.0)
    }
}
