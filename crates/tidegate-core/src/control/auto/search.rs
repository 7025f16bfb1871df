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
    LIFT_AFTER, STREAM,
    detector::{Level, Queueing},
};
use crate::{Micros, SECOND};

const TOLERANCE: f64 = 1.45;
/// Latency within this of the base shows no queue.
const UNQUEUED: f64 = 1.2;
/// Latency this far above the base is acted on even if nobody is being refused.
const QUEUED: f64 = 2.0;
/// A probe lowers the limit to this share, which is a little below the knee, for about two rounds.
const PROBE: f64 = 0.6;
const ROUNDS_BETWEEN_PROBES: u32 = 20;
const MIN_BETWEEN_PROBES: Micros = 5 * SECOND;
const SHORTEST_ROUND: f64 = 50_000.0;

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
    base: Option<Level>,
    /// The squared coefficient of variation of latency. The more it varies, the longer a round.
    spread: f64,
    /// Of the last round. `None` before the first.
    last_latency: Option<f64>,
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
#[derive(Clone, Copy, Debug)]
struct Cuts {
    /// What the limit has been multiplied by since the first.
    factor: f64,
    before: Probe,
}

#[derive(Clone, Debug, Default)]
struct Round {
    /// Samples before this still show the last limit.
    from: Micros,
    samples: f64,
    failed: f64,
    sum: f64,
    sum_of_squares: f64,
    quickest: f64,
    most_in_flight: u64,
    turned_away: bool,
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    /// Before the limit was lowered, for each microsecond.
    throughput: f64,
    /// Before the limit was lowered.
    before: Level,
    /// Before the last halving. `None` if that is not known, so another halving is needed.
    previous: Option<Level>,
}

impl Search {
    /// Begins at a limit that is known to be low.
    pub(super) fn from_below(limit: u64, now: Micros) -> Self {
        Self {
            bounds: (1.0, f64::MAX),
            limit: limit as f64,
            base: None,
            spread: 0.0,
            last_latency: None,
            last_turned_away: now,
            calls_from: now,
            round: Round { from: now, ..Round::default() },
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
        search.base = Some(base);
        search.probe = Some(Probe { throughput, before: last, previous: None });
        search.round.from = now + (draining + base.mean) as Micros;
        search
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit.round() as u64
    }

    pub(super) fn base(&self) -> Option<Level> {
        self.base
    }

    pub(super) fn set_bounds(&mut self, min: u64, max: u64) {
        self.bounds = (min.max(1) as f64, max.max(min).max(1) as f64);
        self.limit = self.limit.clamp(self.bounds.0, self.bounds.1);
    }

    /// The greater of the base and the last round's mean.
    pub(super) fn longest_latency(&self) -> f64 {
        let before_probe = self.probe.map_or(0.0, |probe| probe.before.mean);
        self.last_latency.unwrap_or(before_probe).max(self.base.map_or(0.0, |base| base.mean))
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
        self.round = Round { from: self.round.from.max(now), ..Round::default() };
        if let Some(probe) = &mut self.probe {
            probe.previous = None;
        }
    }

    pub(super) fn end(
        &mut self,
        latency: f64,
        is_success: bool,
        in_flight: u64,
        now: Micros,
    ) -> Option<Finding> {
        let round = &mut self.round;
        if now < round.from || now.saturating_sub(latency as Micros) < self.calls_from {
            return None;
        }
        let latency = self.last_latency.map_or(latency, |last| latency.min(STREAM * last));
        if round.samples == 0.0 {
            (round.from, round.quickest) = (now, latency);
        }
        round.quickest = round.quickest.min(latency);
        round.samples += 1.0;
        round.failed += f64::from(!is_success);
        round.sum += latency;
        round.sum_of_squares += latency * latency;

        let (mean, elapsed) =
            (round.sum / round.samples, now.saturating_sub(round.from).max(1) as f64);
        let spread = (round.sum_of_squares / round.samples / (mean * mean) - 1.0).max(0.0);
        // Enough for the mean to be good to about 7%, but a low limit must not make a round endless.
        let wanted = (200.0 * spread.max(self.spread)).min(30.0 * self.limit).clamp(10.0, 2_000.0);
        if round.samples < wanted || elapsed < mean.max(SHORTEST_ROUND) {
            return None;
        }
        self.spread += (spread - self.spread) / 2.0;
        let level = Level {
            depth: self.limit.min(round.most_in_flight as f64),
            mean,
            quickest: round.quickest,
        };
        self.conclude(level, in_flight, now)
    }

    fn conclude(&mut self, level: Level, in_flight: u64, now: Micros) -> Option<Finding> {
        let (before, failed) = (self.limit.round(), self.round.failed / self.round.samples);
        if failed > 0.9 {
            return Some(Finding::Timeouts);
        }
        if self.probe.is_some_and(|probe| self.shows_no_queue(probe, level)) {
            self.base = Some(level);
            return Some(Finding::NoQueue);
        }
        self.limit = match self.probe {
            // Latency that is mostly timeouts says nothing about the base.
            _ if failed > 0.5 && self.round.turned_away => self.limit / 2.0,
            _ if failed > 0.5 => self.limit,
            Some(probe) => self.after_probe(probe, level, now),
            None => self.steer(level, now),
        }
        .clamp(self.bounds.0, self.bounds.1);
        self.last_latency = Some(level.mean);

        // Requests under way when the limit changes take this long to clear: their mean latency,
        // weighted by how long each stays, and longer if a queue may now be building.
        let clearing = 1.25 * self.round.sum_of_squares / self.round.sum
            * (self.limit / before).clamp(1.0, 3.0);
        let from = if self.limit.round() == before { now } else { now + clearing as Micros };
        self.round =
            Round { from, most_in_flight: in_flight.min(self.limit as u64), ..Round::default() };
        None
    }

    fn shows_no_queue(&self, probe: Probe, level: Level) -> bool {
        let is_slower = self.base.is_some_and(|base| level.mean > TOLERANCE * base.mean);
        let has_not_fallen =
            level.mean > 0.85 * probe.before.mean && level.quickest > 0.7 * probe.before.quickest;
        is_slower && has_not_fallen && level.depth < 0.7 * probe.before.depth
    }

    fn steer(&mut self, level: Level, now: Micros) -> f64 {
        let (base, latency) = (*self.base.get_or_insert(level), level.mean);
        if latency < base.mean / UNQUEUED {
            self.base = Some(Level { mean: (base.mean + latency) / 2.0, ..level });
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
        let throughput = (self.round.samples / now.saturating_sub(self.round.from).max(1) as f64)
            .min(self.limit.round() / latency);
        let mut probe = Probe { throughput, before: level, previous: Some(level) };
        let earlier = self.cuts.take();
        if self.round.turned_away && ratio < 1.0 {
            self.cuts = Some(earlier.map_or(Cuts { factor: 1.0, before: probe }, |cuts| Cuts {
                factor: cuts.factor * ratio,
                ..cuts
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
        let cuts_do_not_help = self.cuts.is_some_and(|cuts| cuts.factor < 0.85);
        // Half of a limit that is somewhat too high would still be past the knee, so cut first.
        let (is_near_target, is_far_over) = (ratio > 0.8, ratio < 0.4);
        if is_due && is_near_target || cuts_do_not_help || is_far_over {
            if let Some(Cuts { before: first, .. }) = self.cuts {
                (probe.throughput, probe.before) = (first.throughput.max(throughput), first.before);
            }
            self.probe = Some(probe);
            return (self.limit * if is_near_target { PROBE } else { 0.5 }).floor();
        }
        // With one, the backend would stand idle between requests.
        (self.limit * ratio).max(2.0)
    }

    fn after_probe(&mut self, probe: Probe, level: Level, now: Micros) -> f64 {
        let latency = level.mean;
        let base = self.base.replace(level).unwrap_or(level);
        let is_as_before = self.probed.is_some()
            && !level.has_fallen_from(base, 0.9)
            && latency < UNQUEUED * base.mean;
        let has_fallen = probe.previous.is_none_or(|previous| {
            previous.may_be_queued() && level.has_fallen_from(previous, 0.7)
        });
        // A throughput from before the probe may have been counted over too few calls.
        let most = probe.previous.map_or(f64::MAX, |previous| 2.0 * previous.depth / previous.mean);
        let throughput = probe.throughput.min(most.max(level.depth / latency));
        if has_fallen && !is_as_before && self.limit > self.bounds.0 {
            self.probe = Some(Probe { previous: Some(level), ..probe });
            return (self.limit / 2.0).floor();
        }
        (self.probe, self.probed, self.cuts) = (None, Some((now, 0)), None);
        (TOLERANCE * throughput * latency).max(self.limit + 1.0)
    }
}
