//! Finds how many requests a backend can work on at once, and limits them only while it has to.
//!
//! | State | The limit | Ends when |
//! |---|---|---|
//! | `Watching` | None | `detector` finds that requests queue at the backend, or they time out |
//! | `Searching` | What `search` finds | Nobody has been refused for a while, or latency turns out not to depend on the limit |
//! | `Failing` | One trial call at a time | A few calls in a row succeed, or nobody has been refused for a while |

mod calls;
mod detector;
mod mix;
mod round;
mod search;

use super::{Sample, WHOLE, reserved_part};
use crate::{Micros, SECOND};
pub use calls::Call;
use calls::{Calls, Cohort};
use detector::Detector;
use search::{Finding, Search};

/// An error that comes sooner is not taken for a timeout.
const SHORTEST_TIMEOUT: f64 = 50_000.0;
/// A call is taken for a stream once another has ended that began this many latencies after it.
const STREAM: f64 = 30.0;
const SHORTEST_STREAM: f64 = 100_000.0;
/// What was taken for a stream and ends sooner than this was a slow call, and its latency counts.
const LONGEST_CALL: f64 = 10.0 * SECOND as f64;
const REMEMBER_SLOWEST: Micros = 60 * SECOND;
/// So many successes in a row end `Failing`.
const SUCCESSES_TO_HEAL: u64 = 3;
/// How many calls are let through at first, once a backend that was failing has answered one.
const FIRST_CALLS: u64 = 3;
/// A limit is lifted once it has held nobody back for this long, and for ten times the latency.
const LIFT_AFTER: f64 = 10.0 * SECOND as f64;

/// The controller. It does not gate: ask [`limit`](Self::limit), and tell it what happens.
#[derive(Clone, Debug, Default)]
pub struct AutoLimit {
    state: State,
    calls: Calls,
    /// The last known latency with no queue.
    usual_latency: Option<f64>,
    /// The latency and the end of the slowest recent call. One that takes no longer is no stream, and no stall.
    slowest_call: (f64, Micros),
    /// When a call last began or succeeded.
    last_news: Micros,
    /// When a call last ended, or began with none in flight.
    last_progress: Micros,
    healed: Option<Micros>,
}

#[derive(Clone, Debug)]
enum State {
    Watching(Detector),
    Searching(Box<Search>),
    Failing(Failing),
}

impl State {
    fn failing(is_relapse: bool, now: Micros) -> Self {
        Self::Failing(Failing { limit: 1, successes: 0, since: 0, last_needed: now, is_relapse })
    }
}

impl Default for State {
    fn default() -> Self {
        Self::Watching(Detector::default())
    }
}

#[derive(Clone, Copy, Debug)]
struct Failing {
    limit: u64,
    /// How many calls in a row have succeeded, and when the last of them began.
    successes: u64,
    since: Micros,
    /// When it began, or last held a request back.
    last_needed: Micros,
    /// Lifting the limit brought the timeouts straight back, so next time it is raised in steps.
    is_relapse: bool,
}

impl AutoLimit {
    /// The limit at `now`, streams included, within bounds that a reload may have changed.
    pub fn in_force(&mut self, min: u64, max: u64, now: Micros) -> u64 {
        self.follow_time(now);
        if let State::Searching(search) = &mut self.state {
            search.set_bounds(min.saturating_sub(self.calls.streams()), max);
        }
        self.found().map_or(max, |found| found.max(min).min(max))
    }

    /// How many calls may be in flight with the next one, for which a `reserved` share in millionths is kept for others.
    /// When a trial call is due there is room for one more, since calls that hang would otherwise keep the controller
    /// from seeing that the backend is well again.
    pub fn limit(&mut self, min: u64, max: u64, reserved: u64, now: Micros) -> u64 {
        let in_force = self.in_force(min, max, now);
        let for_calls = in_force.saturating_sub(self.calls.streams());
        if reserved >= WHOLE {
            return 0;
        }
        let kept = reserved_part(for_calls, reserved);
        let for_trial = if self.is_trial_due(now) { self.calls.in_flight() + 1 } else { 0 };
        (in_force - kept).max(for_trial).min(max)
    }

    /// What it has found, streams included, before the policy's bounds. `None` while it limits nothing.
    pub fn found(&self) -> Option<u64> {
        let found = match &self.state {
            State::Watching(_) => return None,
            State::Searching(search) => search.limit(),
            State::Failing(failing) => failing.limit,
        };
        Some(found + self.calls.streams())
    }

    /// How much of a call's latency is its wait in the backend's queue, as far as that is known.
    pub fn backend_wait(&self) -> Micros {
        match &self.state {
            State::Searching(search) => search.backend_wait() as Micros,
            _ => 0,
        }
    }

    fn slowest_call(&self, now: Micros) -> f64 {
        let (latency, ended) = self.slowest_call;
        if now.saturating_sub(ended) < REMEMBER_SLOWEST { latency } else { 0.0 }
    }

    fn usual_latency(&self) -> f64 {
        self.usual_latency.unwrap_or(0.0)
    }

    fn is_trial_due(&self, now: Micros) -> bool {
        let between_trials = (2.0 * self.usual_latency()).max(SECOND as f64) as Micros;
        now >= self.last_news.saturating_add(between_trials) && self.found().is_some()
    }

    /// Makes the changes that need no call to end.
    fn follow_time(&mut self, now: Micros) {
        if let State::Failing(failing) = &self.state
            && now.saturating_sub(failing.last_needed) as f64
                > LIFT_AFTER.max(10.0 * self.usual_latency())
        {
            self.state = State::default();
        }
        let State::Searching(search) = &self.state else { return };
        let silence = now.saturating_sub(self.last_progress) as f64;
        let longest_silence =
            search.longest_silence().max(2.0 * self.slowest_call(now)).max(SECOND as f64);
        if self.calls.working() > 0 && silence > longest_silence && search.is_holding_back() {
            self.state = State::failing(false, now);
        } else if search.is_unneeded(now) {
            self.state = State::Watching(Detector::from_base(search.base()));
        }
    }

    /// A request was admitted. If tenants share the limit, `tenant` tells them apart.
    pub fn begin(&mut self, tenant: u64, now: Micros) -> Call {
        if self.calls.working() == 0 {
            self.last_progress = now;
        }
        let call = self.calls.begin(tenant, self.is_trial_due(now), now);
        self.last_news = now;
        if let State::Searching(search) = &mut self.state {
            search.note_in_flight(self.calls.working());
        }
        call
    }

    /// A request was refused or queued by this limit.
    pub fn turn_away(&mut self, now: Micros) {
        match &mut self.state {
            State::Watching(_) => {}
            State::Searching(search) => search.turn_away(now),
            State::Failing(failing) => failing.last_needed = now,
        }
    }

    /// Whether it has no request in flight, and has not had one for `quiet`.
    pub fn is_idle(&self, now: Micros, quiet: Micros) -> bool {
        self.calls.in_flight() == 0 && now >= self.last_progress.saturating_add(quiet)
    }

    /// An admitted request has ended. Report a client that gave up waiting as a failure.
    pub fn end(&mut self, call: Call, sample: Sample, now: Micros) {
        let (latency, is_success) = (sample.latency.max(1) as f64, sample.failed == Some(false));
        // An error that comes quickly would pass for a fast backend.
        let is_telling = is_success
            || sample.failed.is_some() && latency >= self.usual_latency().max(SHORTEST_TIMEOUT);
        let was_stream = self.calls.is_stream(call);
        let cohort = self.calls.end(call, is_telling.then_some((latency, is_success)));
        if was_stream && latency >= LONGEST_CALL.max(3.0 * STREAM * self.usual_latency()) {
            return;
        }
        // A call that waited in a long queue at the backend says nothing about how slow calls can be.
        let was_limited =
            matches!(&self.state, State::Searching(search) if search.has_limited(call));
        let may_be_slowest = was_stream || was_limited && latency < LONGEST_CALL;
        if is_success && may_be_slowest && latency > 0.9 * self.slowest_call(now) {
            self.slowest_call = (latency, now);
        }
        self.last_progress = now;
        if is_success {
            self.last_news = now;
            let base = match &self.state {
                State::Watching(detector) => detector.base(),
                State::Searching(search) => search.base(),
                State::Failing(_) => None,
            };
            self.usual_latency =
                base.map(|base| base.mean).or(self.usual_latency).or(Some(latency));
            self.set_aside_streams(call, latency, now);
        }
        match &mut self.state {
            State::Watching(detector) => {
                if is_success {
                    detector.note(call, latency);
                }
                if let Some(cohort) = cohort {
                    self.watch(cohort, now);
                }
            }
            State::Searching(search) if is_telling => {
                match search.end(call.tenant, latency, is_success, self.calls.working(), now) {
                    Some(Finding::NoQueue) => {
                        self.state = State::Watching(Detector::from_base(search.base()))
                    }
                    Some(Finding::Timeouts) => self.state = State::failing(false, now),
                    None => {}
                }
            }
            State::Failing(failing) if is_success => {
                failing.successes += 1;
                failing.since = call.began;
                failing.limit = self.calls.working() + FIRST_CALLS;
                if failing.successes >= SUCCESSES_TO_HEAL {
                    let is_relapse = failing.is_relapse;
                    self.heal(is_relapse, now);
                }
            }
            State::Failing(failing) if is_telling && call.began >= failing.since => {
                (failing.limit, failing.successes) = (1, 0);
            }
            _ => {}
        }
    }

    fn set_aside_streams(&mut self, ended: Call, latency: f64, now: Micros) {
        let mut lead = (STREAM * latency.max(self.usual_latency())).max(SHORTEST_STREAM);
        // A trial follows a long silence, so any earlier call that is still running is a stream or has hung.
        if ended.is_trial {
            lead = 0.0;
        }
        let lead = lead.max(2.0 * self.slowest_call(now)) as Micros;
        let streams = self.calls.set_aside_streams(ended.began.saturating_sub(lead));
        if let State::Searching(search) = &mut self.state
            && streams > 0
        {
            search.discount(streams, now);
        }
    }

    fn watch(&mut self, cohort: Cohort, now: Micros) {
        let State::Watching(detector) = &mut self.state else { return };
        if cohort.has_timed_out() {
            // Calls from before the backend healed may still be timing out, and one client's may fail among others' that succeed.
            if Some(cohort.began) > self.healed && self.calls.have_mostly_failed_since(&cohort) {
                let is_relapse = self
                    .healed
                    .is_some_and(|at| ((cohort.began - at) as f64) < 2.0 * cohort.mean());
                self.state = State::failing(is_relapse, now);
            }
            return;
        }
        if let Some(queueing) = detector.judge(&cohort, self.calls.working(), now) {
            self.state =
                State::Searching(Box::new(Search::after(queueing, self.calls.working(), now)));
        }
    }

    fn heal(&mut self, is_relapse: bool, now: Micros) {
        self.healed = Some(now);
        self.state = if is_relapse {
            State::Searching(Box::new(Search::from_below(FIRST_CALLS, now)))
        } else {
            State::Watching(Detector::default())
        };
    }
}
