//! Finds how many requests a backend can work on at once.
//!
//! Up to that number, the *knee*, latency stays at its base. Past it, throughput stays flat and
//! latency grows with the requests in flight. So the limit is steered to hold latency at
//! [`TOLERANCE`] times the base: enough of a queue to keep the backend busy, and no more.
//!
//! Under steady overload the base is never seen, and an estimate of it would drift. So, as BBR does,
//! the limit is halved now and then to measure it. That also tells a backend that has become slower
//! from one that is queueing, where a gradient alone would shrink the limit to nothing.

use super::Sample;
use crate::{Micros, SECOND};

const TOLERANCE: f64 = 1.6;
/// Latency within this of the base shows no queue.
const UNQUEUED: f64 = 1.2;
/// Latency this far above the base is acted on even if nobody is being refused.
const QUEUED: f64 = 2.0;
/// One stream that lasted minutes must not pass for a slow backend, so no request counts as more than
/// this many times the last round's mean.
const OUTLIER: f64 = 30.0;
const INITIAL: u64 = 20;
const FIRST_ROUNDS: u64 = 16;
/// A probe costs a fifth of the throughput for about two rounds.
const ROUNDS_BETWEEN_PROBES: u32 = 20;
const MIN_BETWEEN_PROBES: Micros = 5 * SECOND;
const SHORTEST_ROUND: f64 = 50_000.0;

/// The controller. It does not gate: ask [`limit`](Self::limit), and tell it what happens.
#[derive(Clone, Debug)]
pub struct AutoLimit {
    bounds: (f64, f64),
    limit: f64,
    in_flight: u64,
    /// Mean latency with no queue.
    base: Option<f64>,
    /// The quickest request of the round that gave the base.
    base_quickest: f64,
    /// The squared coefficient of variation of latency. The more it varies, the longer a round.
    spread: f64,
    last_latency: f64,
    rounds: u64,
    round: Round,
    probe: Option<Probe>,
    /// When the last probe ended, and the rounds since. `None` if one is due.
    probed: Option<(Micros, u32)>,
    /// In a run of cuts: what those after the first amount to, and the throughput before it.
    cuts: Option<(f64, f64)>,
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
    /// Before the probe, per microsecond.
    throughput: f64,
    /// Before the last halving.
    latency: f64,
}

impl Default for AutoLimit {
    fn default() -> Self {
        Self {
            bounds: (1.0, f64::MAX),
            limit: INITIAL as f64,
            in_flight: 0,
            base: None,
            base_quickest: 0.0,
            spread: 0.0,
            last_latency: 0.0,
            rounds: 0,
            round: Round::default(),
            probe: None,
            probed: None,
            cuts: None,
        }
    }
}

impl AutoLimit {
    /// The limit now, within bounds that a reload may have changed.
    pub fn limit(&mut self, min: u64, max: u64) -> u64 {
        self.bounds = (min as f64, max.max(min) as f64);
        self.limit = self.limit.clamp(self.bounds.0, self.bounds.1);
        self.limit.round() as u64
    }

    /// A request was admitted.
    pub fn begin(&mut self) {
        self.in_flight += 1;
        self.round.most_in_flight = self.round.most_in_flight.max(self.in_flight);
    }

    /// A request was refused or queued by this limit.
    pub fn turn_away(&mut self) {
        self.round.turned_away = true;
    }

    /// Whether it has no request in flight, and has not had one for `quiet`.
    pub fn is_idle(&self, now: Micros, quiet: Micros) -> bool {
        self.in_flight == 0 && now >= self.round.from + quiet
    }

    /// An admitted request has ended.
    pub fn end(&mut self, sample: Sample, now: Micros) {
        self.in_flight = self.in_flight.saturating_sub(1);
        let most = if self.rounds > 0 { OUTLIER * self.last_latency } else { f64::MAX };
        let latency = (sample.latency.max(1) as f64).min(most);
        // An error or a hang-up that comes quickly would pass for a fast backend.
        let is_telling =
            sample.failed == Some(false) || self.base.is_some_and(|base| latency > base);
        if !is_telling || now < self.round.from {
            return;
        }
        let round = &mut self.round;
        if round.samples == 0.0 {
            (round.from, round.quickest) = (now, latency);
        }
        round.quickest = round.quickest.min(latency);
        round.samples += 1.0;
        round.failed += f64::from(sample.failed != Some(false));
        round.sum += latency;
        round.sum_of_squares += latency * latency;

        let (mean, elapsed) =
            (round.sum / round.samples, now.saturating_sub(round.from).max(1) as f64);
        let spread = (round.sum_of_squares / round.samples / (mean * mean) - 1.0).max(0.0);
        // Enough for the mean to be good to about 7%, but a low limit must not make a round endless.
        let wanted = (200.0 * spread.max(self.spread)).min(30.0 * self.limit).clamp(10.0, 2_000.0);
        if round.samples >= wanted && elapsed >= mean.max(SHORTEST_ROUND) {
            self.spread += (spread - self.spread) / 2.0;
            self.conclude(mean, now);
        }
    }

    fn conclude(&mut self, latency: f64, now: Micros) {
        let before = self.limit.round();
        let is_failing = self.round.failed > self.round.samples / 2.0;
        self.limit = match self.probe {
            // Latency that is mostly timeouts says nothing about the base.
            _ if is_failing && self.round.turned_away => self.limit / 2.0,
            _ if is_failing => self.limit,
            Some(probe) => self.after_probe(probe, latency, now),
            None => self.steer(latency, now),
        }
        .clamp(self.bounds.0, self.bounds.1);

        (self.last_latency, self.rounds) = (latency, self.rounds + 1);

        // Requests under way when the limit changes take this long to clear: their mean latency,
        // weighted by how long each stays, and longer if a queue may now be building.
        let clearing =
            1.25 * self.round.sum_of_squares / self.round.sum * (self.limit / before).max(1.0);
        let from = if self.limit.round() == before { now } else { now + clearing as Micros };
        self.round = Round {
            from,
            most_in_flight: self.in_flight.min(self.limit as u64),
            ..Round::default()
        };
    }

    fn steer(&mut self, latency: f64, now: Micros) -> f64 {
        let base = self.base.unwrap_or_else(|| self.rebase(latency));
        if latency < base / UNQUEUED {
            self.rebase((base + latency) / 2.0);
            self.probed = None;
        }
        // A queue delays every request, where a change in the mix leaves the quick ones as they were.
        let is_queue = self.round.quickest - self.base_quickest > (latency - base) / 2.0;
        // Until a probe has measured the base, that may itself have had a queue in it.
        let is_long = latency > QUEUED * base
            || self.probed.is_none()
                && latency > UNQUEUED * base
                && self.round.quickest > base.max(QUEUED * self.base_quickest);
        // A fixed pool of clients can sit just under the limit, queueing, and never be refused.
        let used = self.round.most_in_flight as f64;
        if !self.round.turned_away && is_queue && is_long && 2.0 * used >= self.limit {
            (self.limit, self.round.turned_away) = (self.limit.min(used), true);
        }
        self.probed = self.probed.map(|(at, rounds)| (at, rounds + 1));
        let ratio = TOLERANCE * base / latency;
        let is_cut = self.round.turned_away && ratio < 1.0;
        // Little's law caps a count that happened to take in two bursts of endings.
        let throughput = (self.round.samples / now.saturating_sub(self.round.from).max(1) as f64)
            .min(self.limit.round() / latency);
        let earlier = self.cuts.take();
        self.cuts = is_cut
            .then(|| earlier.map_or((1.0, throughput), |(cuts, before)| (cuts * ratio, before)));

        if latency < UNQUEUED * base {
            // Room to grow, but only from what is being used, and gently once the knee has been seen.
            let growth =
                if self.probed.is_some() && self.round.turned_away { TOLERANCE } else { 2.0 };
            return self.limit.max(growth * used.min(self.limit));
        }
        if !self.round.turned_away {
            // The first rounds see only the requests that are quick to finish. Later, following a rise
            // would let a load that creeps past the capacity drag the limit up with it.
            if self.rounds < FIRST_ROUNDS && latency < UNQUEUED * self.last_latency && !is_queue {
                self.rebase(latency);
            }
            return self.limit;
        }
        let is_due = self.probed.is_none_or(|(at, rounds)| {
            rounds >= ROUNDS_BETWEEN_PROBES && now >= at + MIN_BETWEEN_PROBES
        });
        let cuts_do_not_help = self.cuts.is_some_and(|(cuts, _)| cuts < 0.85);
        // Half of a limit that is far too high would still be past the knee, so cut first.
        if is_due && ratio > 0.8 || cuts_do_not_help {
            let throughput = self.cuts.map_or(throughput, |(_, before)| before.max(throughput));
            self.probe = Some(Probe { throughput, latency });
            return (self.limit / 2.0).floor();
        }
        // With one, the backend would stand idle between requests.
        (self.limit * ratio).max(2.0)
    }

    fn rebase(&mut self, base: f64) -> f64 {
        self.base_quickest = self.round.quickest;
        *self.base.insert(base)
    }

    fn after_probe(&mut self, probe: Probe, latency: f64, now: Micros) -> f64 {
        let base = self.base.unwrap_or(latency);
        self.rebase(latency);
        let is_still_queueing =
            latency < 0.7 * probe.latency && (latency < 0.85 * base || self.probed.is_none());
        if is_still_queueing && self.limit > self.bounds.0 {
            self.probe = Some(Probe { latency, ..probe });
            return (self.limit / 2.0).floor();
        }
        (self.probe, self.probed, self.cuts) = (None, Some((now, 0)), None);
        (TOLERANCE * probe.throughput * latency).max(self.limit + 1.0)
    }
}
