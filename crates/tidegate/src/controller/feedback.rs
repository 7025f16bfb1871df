//! The way back from a running request to a controller that wants to know how it goes.

use std::sync::Arc;

use tidegate_core::{
    Micros,
    control::{BreakerSettings, Call, Pass, Sample, Thresholds},
};

use super::Controllers;
use crate::store::memory::Fingerprint;

/// For a request that says nothing about the backend.
pub(crate) const NO_SAMPLE: Sample = Sample { latency: 0, failed: None };

/// Reports one request to one controller. Dropping it completes the request with no sample, which
/// frees a half-open breaker's probe.
pub(crate) struct Feedback {
    controllers: Arc<Controllers>,
    target: Target,
    is_in_flight: bool,
    reported: Reported,
}

enum Target {
    Breaker(Fingerprint, BreakerSettings, Pass),
    Auto(Fingerprint, Call),
    Adapt(Thresholds),
}

/// What the controller has been told of the request so far.
#[derive(Clone, Copy)]
enum Reported {
    Nothing,
    /// The response began well, and may still be cut off.
    Success,
    Everything,
}

impl Feedback {
    fn new(controllers: &Arc<Controllers>, target: Target) -> Self {
        Self {
            controllers: controllers.clone(),
            target,
            is_in_flight: true,
            reported: Reported::Nothing,
        }
    }

    /// Asks a breaker to let a call through. Fails with the time until its next probe.
    pub(crate) fn breaker(
        controllers: &Arc<Controllers>,
        key: Fingerprint,
        settings: &BreakerSettings,
        now: Micros,
    ) -> Result<Self, Micros> {
        let pass =
            controllers.with_breaker(key, settings, now, |breaker| breaker.admit(settings, now))?;
        Ok(Self::new(controllers, Target::Breaker(key, *settings, pass)))
    }

    pub(crate) fn auto(
        controllers: &Arc<Controllers>,
        key: Fingerprint,
        tenant: u64,
        now: Micros,
    ) -> Self {
        let call = controllers.with_auto(key, now, |auto| auto.begin(tenant, now));
        Self::new(controllers, Target::Auto(key, call))
    }

    pub(crate) fn adapt(controllers: &Arc<Controllers>, thresholds: Thresholds) -> Self {
        controllers.adapter.lock().begin();
        Self::new(controllers, Target::Adapt(thresholds))
    }

    /// The backend has begun to answer. A long stream is not a slow call, so latency ends here.
    pub(crate) fn report(&mut self, sample: Sample, now: Micros) {
        match self.reported {
            Reported::Nothing => {
                let is_good = self.record(sample, now);
                self.reported = if is_good { Reported::Success } else { Reported::Everything };
            }
            Reported::Success if sample.failed == Some(true) => {
                self.record_late_failure(now);
                self.reported = Reported::Everything;
            }
            _ => {}
        }
    }

    /// Says whether the controller took the sample for a success.
    fn record(&self, sample: Sample, now: Micros) -> bool {
        let controllers = &self.controllers;
        match &self.target {
            Target::Breaker(key, settings, pass) => {
                controllers.with_breaker(*key, settings, now, |breaker| {
                    breaker.record(settings, *pass, sample, now)
                });
                settings.is_bad(sample) == Some(false)
            }
            Target::Adapt(thresholds) => {
                let mut adapter = controllers.adapter.lock();
                adapter.steps_down(thresholds, now, |at| controllers.reports.at(at));
                adapter.record(thresholds, sample);
                sample.failed == Some(false)
            }
            Target::Auto(..) => false,
        }
    }

    fn record_late_failure(&self, now: Micros) {
        match &self.target {
            Target::Breaker(key, settings, pass) => {
                self.controllers.with_breaker(*key, settings, now, |breaker| {
                    breaker.record_late_failure(settings, *pass, now)
                });
            }
            Target::Adapt(_) => self.controllers.adapter.lock().record_late_failure(),
            Target::Auto(..) => {}
        }
    }

    /// The client hung up before the backend answered. `auto` takes that for a timeout, and no other controller does.
    pub(crate) fn client_left(&mut self, sample: Sample, now: Micros) {
        if let Target::Auto(..) = self.target {
            self.stop_counting(Sample { failed: Some(true), ..sample }, now);
        }
    }

    pub(crate) fn complete(&mut self, sample: Sample, now: Micros) {
        self.report(sample, now);
        self.stop_counting(sample, now);
    }

    /// The request is no longer counted as in flight. A breaker or `adapt` can still be told how it went.
    pub(crate) fn stop_counting(&mut self, sample: Sample, now: Micros) {
        if !std::mem::take(&mut self.is_in_flight) {
            return;
        }
        match self.target {
            Target::Auto(key, call) => {
                self.controllers.with_auto(key, now, |auto| auto.end(call, sample, now))
            }
            Target::Adapt(_) => self.controllers.adapter.lock().end(),
            Target::Breaker(..) => {}
        }
    }
}

impl Drop for Feedback {
    fn drop(&mut self) {
        if self.is_in_flight || matches!(self.reported, Reported::Nothing) {
            self.complete(NO_SAMPLE, self.controllers.clock.now());
        }
    }
}
