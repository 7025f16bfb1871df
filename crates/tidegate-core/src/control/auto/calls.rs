//! The calls in flight, in cohorts by when they began.
//!
//! Calls that end together are a biased sample, because quick ones end first. Calls that began together are not.

use std::collections::VecDeque;

use crate::Micros;

const SMALLEST_COHORT: u64 = 10;

/// One call in flight.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub(super) serial: u64,
    pub(super) began: Micros,
    pub(super) tenant: u64,
    /// How many were in flight when it began, with itself and without streams.
    pub(super) depth: u64,
    /// It was let past a full limit, to see whether the backend answers.
    pub(super) is_trial: bool,
}

/// Calls that began one after another.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cohort {
    /// The serial number of its first call.
    pub(super) first: u64,
    pub(super) began: Micros,
    last_began: Micros,
    size: u64,
    running: u64,
    is_full: bool,
    is_reported: bool,
    /// The [`Calls::surplus`] when it began.
    surplus: i64,
    /// The figures below are of the calls that have ended, and that say something about the backend.
    samples: u64,
    failed: u64,
    sum_of_depths: u64,
    sum: f64,
    pub(super) quickest: f64,
}

impl Cohort {
    pub(super) fn mean(&self) -> f64 {
        self.sum / self.samples as f64
    }

    pub(super) fn depth(&self) -> f64 {
        self.sum_of_depths as f64 / self.samples as f64
    }

    pub(super) fn has_timed_out(&self) -> bool {
        self.failed == self.samples
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Calls {
    /// Those with calls in flight, and the one that is filling. Oldest first.
    cohorts: VecDeque<Cohort>,
    next_serial: u64,
    /// How many more calls have succeeded than have timed out.
    surplus: i64,
    working: u64,
    streams: u64,
    /// Every call in flight with a lower serial number is a stream.
    streams_before: u64,
}

impl Calls {
    /// The calls in flight that are not streams.
    pub(super) fn working(&self) -> u64 {
        self.working
    }

    pub(super) fn streams(&self) -> u64 {
        self.streams
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.working + self.streams
    }

    pub(super) fn have_mostly_failed_since(&self, cohort: &Cohort) -> bool {
        self.surplus < cohort.surplus
    }

    pub(super) fn is_stream(&self, call: Call) -> bool {
        call.serial < self.streams_before
    }

    pub(super) fn begin(&mut self, tenant: u64, is_trial: bool, now: Micros) -> Call {
        self.working += 1;
        let call =
            Call { serial: self.next_serial, began: now, tenant, depth: self.working, is_trial };
        self.next_serial += 1;
        if self.cohorts.back().is_none_or(|cohort| cohort.is_full) {
            self.cohorts.push_back(Cohort {
                first: call.serial,
                began: now,
                quickest: f64::MAX,
                surplus: self.surplus,
                ..Cohort::default()
            });
        }
        if let Some(cohort) = self.cohorts.back_mut() {
            cohort.size += 1;
            cohort.running += 1;
            cohort.last_began = now;
            // Cohorts grow with the calls in flight, so there are never many.
            cohort.is_full = cohort.size >= SMALLEST_COHORT.max(self.working / 8);
        }
        call
    }

    /// `sample` is the call's latency, and whether it succeeded. Returns its cohort, once, when half of that has ended.
    pub(super) fn end(&mut self, call: Call, sample: Option<(f64, bool)>) -> Option<Cohort> {
        self.surplus += sample.map_or(0, |(_, is_success)| if is_success { 1 } else { -1 });
        if self.is_stream(call) {
            self.streams = self.streams.saturating_sub(1);
            return None;
        }
        let at =
            self.cohorts.partition_point(|cohort| cohort.first <= call.serial).checked_sub(1)?;
        let cohort = &mut self.cohorts[at];
        self.working = self.working.saturating_sub(1);
        cohort.running = cohort.running.saturating_sub(1);
        if let Some((latency, is_success)) = sample {
            cohort.samples += 1;
            cohort.failed += u64::from(!is_success);
            cohort.sum += latency;
            cohort.sum_of_depths += call.depth;
            cohort.quickest = cohort.quickest.min(latency);
        }
        let has_enough = cohort.samples >= cohort.running.max(SMALLEST_COHORT / 2);
        let is_due = cohort.is_full && has_enough && !cohort.is_reported;
        cohort.is_reported |= is_due;
        let report = is_due.then_some(*cohort);
        if cohort.is_full && cohort.running == 0 {
            self.cohorts.remove(at);
        }
        report
    }

    /// Stops counting the calls that began `before` then, and returns how many there were. WebSockets and event
    /// streams are in no queue, and must not fill the limit.
    pub(super) fn set_aside_streams(&mut self, before: Micros) -> u64 {
        let mut found = 0;
        while let Some(cohort) = self.cohorts.pop_front_if(|cohort| cohort.last_began < before) {
            self.streams_before = cohort.first + cohort.size;
            found += cohort.running;
        }
        self.streams += found;
        self.working -= found;
        found
    }
}
