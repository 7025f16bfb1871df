//! What one limit has learnt on this node: its breakers, its found concurrency, its moving rate.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_core::{
    Micros, SECOND,
    control::{Adapter, AutoLimit, Breaker, BreakerSettings, Pass, Sample, Thresholds},
};

use super::Reports;
use crate::{engine::operate::tally::Span, policy::limit::Limit, store::memory::Fingerprint};

/// Keys beyond this many share one breaker or controller.
const MOST_KEYS: usize = 65_536;
const FORGET_AUTO_AFTER: Micros = 3_600 * SECOND;
/// From its floor to its full value, once the pressure is off.
const ADAPT_RECOVERS_IN: Micros = 15 * SECOND;

/// It outlives a reload that keeps the limit.
pub(in crate::engine) struct Live {
    born: Micros,
    breakers: Mutex<PerKey<Breaker>>,
    autos: Mutex<PerKey<AutoLimit>>,
    adapter: Mutex<Adapter>,
}

#[derive(Default)]
struct PerKey<T> {
    each: HashMap<Fingerprint, T>,
    overflow: T,
    swept_at: Micros,
}

impl<T: Default> PerKey<T> {
    fn get(&mut self, key: Fingerprint, now: Micros, is_idle: impl Fn(&T) -> bool) -> &mut T {
        if self.each.len() >= MOST_KEYS && now >= self.swept_at + SECOND {
            self.each.retain(|_, one| !is_idle(one));
            self.swept_at = now;
        }
        let has_room = self.each.len() < MOST_KEYS || self.each.contains_key(&key);
        if has_room { self.each.entry(key).or_default() } else { &mut self.overflow }
    }
}

/// How far a rate is below its full value, in steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moved {
    WarmingUp(u8),
    Adapted(u8),
}

const STEPS: u64 = Adapter::STEPS as u64;

impl Moved {
    pub(in crate::engine) const KINDS: usize = 2 * (STEPS as usize + 1);

    pub(in crate::engine) fn index(self) -> usize {
        match self {
            Self::WarmingUp(steps) => 2 * usize::from(steps),
            Self::Adapted(steps) => 2 * usize::from(steps) + 1,
        }
    }

    /// The rate in force, as a fraction of the full one.
    pub(crate) fn fraction(self, limit: &Limit) -> (u64, u64) {
        let (steps, (floor, over)) = match self {
            Self::WarmingUp(steps) => (steps, (1, 3)),
            Self::Adapted(steps) => {
                (steps, limit.adapt.as_ref().map_or((1, 1), |adapt| adapt.floor))
            }
        };
        (over * STEPS - (over - floor) * u64::from(steps), over * STEPS)
    }
}

impl Live {
    pub(in crate::engine) fn new(now: Micros) -> Self {
        Self {
            born: now,
            breakers: Mutex::default(),
            autos: Mutex::default(),
            adapter: Mutex::default(),
        }
    }

    /// `None` at the full rate. The lower of warming up and adapting holds.
    pub(in crate::engine) fn moved(
        &self,
        limit: &Limit,
        reports: &Reports,
        now: Micros,
    ) -> Option<Moved> {
        let warming = limit
            .warm_up
            .map(|length| STEPS - (now.saturating_sub(self.born) * STEPS / length).min(STEPS));
        let adapted = limit.adapt.as_ref().map(|adapt| {
            self.adapter.lock().steps_down(&adapt.thresholds, now, |at| reports.at(at))
        });
        let warming = warming.filter(|&steps| steps > 0).map(|steps| Moved::WarmingUp(steps as u8));
        let adapted = adapted.filter(|&steps| steps > 0).map(|steps| Moved::Adapted(steps as u8));
        warming.into_iter().chain(adapted).min_by_key(|moved| {
            let (times, over) = moved.fraction(limit);
            times * 1_000_000 / over
        })
    }

    /// How long until a lowered rate is whole again, if nothing presses on it meanwhile.
    pub(super) fn lifts_in(&self, limit: &Limit, now: Micros) -> Micros {
        let warm_in = limit.warm_up.map_or(0, |length| (self.born + length).saturating_sub(now));
        warm_in.max(if limit.adapt.is_some() { ADAPT_RECOVERS_IN } else { 1 })
    }

    pub(in crate::engine) fn with_auto<T>(
        &self,
        key: Fingerprint,
        now: Micros,
        act: impl FnOnce(&mut AutoLimit) -> T,
    ) -> T {
        act(self.autos.lock().get(key, now, |auto| auto.is_idle(now, FORGET_AUTO_AFTER)))
    }

    /// Of one key, or of all.
    pub(in crate::engine) fn open_breakers(&self, key: Option<Fingerprint>) -> u64 {
        let breakers = self.breakers.lock();
        match key {
            Some(key) => breakers.each.get(&key).is_some_and(Breaker::is_open).into(),
            None => breakers
                .each
                .values()
                .chain([&breakers.overflow])
                .filter(|one| one.is_open())
                .count() as u64,
        }
    }

    fn with_breaker<T>(
        &self,
        key: Fingerprint,
        settings: &BreakerSettings,
        now: Micros,
        act: impl FnOnce(&mut Breaker) -> T,
    ) -> T {
        act(self.breakers.lock().get(key, now, |breaker| breaker.is_idle(settings, now)))
    }
}

/// For a request that says nothing of the backend.
pub(super) const NO_SAMPLE: Sample = Sample { latency: 0, failed: None };

/// One controller's interest in one request. It must be [ended](Self::end), however the request is.
pub(super) struct Watch {
    live: Arc<Live>,
    interest: Interest,
    is_in_flight: bool,
    heard: Heard,
}

/// What the controller has been told of the request so far.
#[derive(Clone, Copy)]
enum Heard {
    Nothing,
    /// The response began well, and may still be cut off.
    Success,
    Everything,
}

enum Interest {
    Breaker(Fingerprint, BreakerSettings, Pass),
    Auto(Fingerprint),
    Adapt(Thresholds),
    /// Only for the count of requests in flight.
    Gauge(Option<Span>),
}

impl Watch {
    fn new(live: &Arc<Live>, interest: Interest) -> Self {
        Self { live: live.clone(), interest, is_in_flight: true, heard: Heard::Nothing }
    }

    /// Fails with the time until the breaker's next probe.
    pub(super) fn breaker(
        live: &Arc<Live>,
        key: Fingerprint,
        settings: &BreakerSettings,
        now: Micros,
    ) -> Result<Self, Micros> {
        let pass = live.with_breaker(key, settings, now, |breaker| breaker.admit(settings, now))?;
        Ok(Self::new(live, Interest::Breaker(key, *settings, pass)))
    }

    pub(super) fn auto(live: &Arc<Live>, key: Fingerprint, now: Micros) -> Self {
        live.with_auto(key, now, AutoLimit::begin);
        Self::new(live, Interest::Auto(key))
    }

    pub(super) fn gauge(live: &Arc<Live>, span: Span) -> Self {
        Self::new(live, Interest::Gauge(Some(span)))
    }

    pub(super) fn adapt(live: &Arc<Live>, thresholds: Thresholds) -> Self {
        live.adapter.lock().begin();
        Self::new(live, Interest::Adapt(thresholds))
    }

    /// The backend has begun to answer. A long stream is not a slow call, so latency ends here.
    pub(super) fn hear(&mut self, sample: Sample, reports: &Reports, now: Micros) {
        let mut is_good = sample.failed == Some(false);
        match (&self.interest, self.heard) {
            (Interest::Breaker(key, settings, pass), Heard::Nothing) => {
                is_good = settings.is_bad(sample) == Some(false);
                self.live.with_breaker(*key, settings, now, |breaker| {
                    breaker.record(settings, *pass, sample, now)
                });
            }
            (Interest::Adapt(thresholds), Heard::Nothing) => {
                let mut adapter = self.live.adapter.lock();
                adapter.steps_down(thresholds, now, |at| reports.at(at));
                adapter.record(thresholds, sample);
            }
            (_, Heard::Success) if sample.failed != Some(true) => return,
            (Interest::Breaker(key, settings, pass), Heard::Success) => {
                self.live.with_breaker(*key, settings, now, |breaker| {
                    breaker.record_late_failure(settings, *pass, now)
                });
            }
            (Interest::Adapt(_), Heard::Success) => self.live.adapter.lock().record_late_failure(),
            _ => return,
        }
        self.heard = if is_good { Heard::Success } else { Heard::Everything };
    }

    pub(super) fn end(mut self, sample: Sample, reports: &Reports, now: Micros) {
        self.hear(sample, reports, now);
        self.leave_flight(sample, now);
    }

    /// It is no longer counted as in flight. A breaker or `adapt` can still hear how it went.
    pub(super) fn leave_flight(&mut self, sample: Sample, now: Micros) {
        match self.interest {
            _ if !std::mem::take(&mut self.is_in_flight) => {}
            Interest::Auto(key) => self.live.with_auto(key, now, |auto| auto.end(sample, now)),
            Interest::Adapt(_) => self.live.adapter.lock().end(),
            Interest::Gauge(ref mut span) => drop(span.take()),
            Interest::Breaker(..) => {}
        }
    }
}
