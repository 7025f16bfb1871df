//! What a limit learns from the backend on this node: its breakers, its found concurrency and its rate scale.

mod feedback;
mod scale;
mod signals;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_core::{
    Micros, SECOND,
    control::{Adapter, AutoLimit, Breaker, BreakerSettings},
};

use crate::{Clock, policy::limit::Limit, store::memory::Fingerprint};
pub(crate) use feedback::{Feedback, NO_SAMPLE};
pub(crate) use scale::RateScale;
pub(crate) use signals::Reports;
pub use signals::Signals;

/// Keys beyond this many share one breaker or controller.
const MAX_KEYS: usize = 65_536;
const FORGET_AUTO_AFTER: Micros = 3_600 * SECOND;
/// How long `adapt` takes from its floor to the full rate, once the pressure is off.
const ADAPT_RECOVERS_IN: Micros = 15 * SECOND;

/// One limit's controllers. They outlive a reload that keeps the limit.
pub(crate) struct Controllers {
    created: Micros,
    clock: Clock,
    reports: Arc<Reports>,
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

impl<T: Default + Clone> PerKey<T> {
    fn get(&mut self, key: Fingerprint, now: Micros, is_idle: impl Fn(&T) -> bool) -> &mut T {
        if self.each.len() >= MAX_KEYS && now >= self.swept_at + SECOND {
            self.each.retain(|_, one| !is_idle(one));
            self.swept_at = now;
        }
        let has_room = self.each.len() < MAX_KEYS || self.each.contains_key(&key);
        if has_room { self.each.entry(key).or_default() } else { &mut self.overflow }
    }

    fn copy(&self, key: Fingerprint) -> T {
        match self.each.get(&key) {
            Some(own) => own.clone(),
            None if self.each.len() >= MAX_KEYS => self.overflow.clone(),
            None => T::default(),
        }
    }
}

impl Controllers {
    pub(crate) fn new(clock: Clock, reports: Arc<Reports>) -> Self {
        Self {
            created: clock.now(),
            clock,
            reports,
            breakers: Mutex::default(),
            autos: Mutex::default(),
            adapter: Mutex::default(),
        }
    }

    /// The lower of what `warm_up` and `adapt` allow. `None` at the full rate.
    pub(crate) fn scale(&self, limit: &Limit, now: Micros) -> Option<RateScale> {
        let age = now.saturating_sub(self.created);
        let warming = limit.warm_up.and_then(|length| RateScale::warming_up(age, length));
        let adapted = limit.adapt.as_ref().and_then(|adapt| {
            let pressure = |at| self.reports.at(at);
            RateScale::adapted(self.adapter.lock().steps_down(&adapt.thresholds, now, pressure))
        });
        warming.into_iter().chain(adapted).min_by_key(|scale| {
            let (times, over) = scale.fraction(limit);
            times * 1_000_000 / over
        })
    }

    /// How long until a lowered rate is full again, if there is no pressure meanwhile.
    pub(crate) fn recovers_in(&self, limit: &Limit, now: Micros) -> Micros {
        let warm_in = limit.warm_up.map_or(0, |length| (self.created + length).saturating_sub(now));
        warm_in.max(if limit.adapt.is_some() { ADAPT_RECOVERS_IN } else { 1 })
    }

    pub(crate) fn with_auto<T>(
        &self,
        key: Fingerprint,
        now: Micros,
        act: impl FnOnce(&mut AutoLimit) -> T,
    ) -> T {
        act(self.autos.lock().get(key, now, |auto| auto.is_idle(now, FORGET_AUTO_AFTER)))
    }

    /// For a look that changes nothing.
    pub(crate) fn copy_auto(&self, key: Fingerprint) -> AutoLimit {
        self.autos.lock().copy(key)
    }

    /// How long calls wait in the backend's own queue, as far as `auto` knows.
    pub(crate) fn backend_wait(&self, limit: &Limit, key: Fingerprint) -> Micros {
        if limit.auto_min().is_none() {
            return 0;
        }
        self.autos.lock().each.get(&key).map_or(0, AutoLimit::backend_wait)
    }

    /// The lowest limit that `auto` has in force for any key.
    pub(crate) fn lowest_auto(&self, min: u64, max: u64, now: Micros) -> u64 {
        let autos = self.autos.lock();
        let limiting =
            autos.each.values().chain([&autos.overflow]).filter(|auto| auto.found().is_some());
        limiting.map(|auto| auto.clone().in_force(min, max, now)).min().unwrap_or(max)
    }

    /// Whether the limit has `adapt`, and none of the signals that it names can be read.
    pub(crate) fn lacks_signal(&self, limit: &Limit, now: Micros) -> bool {
        limit.adapt.as_ref().is_some_and(|adapt| {
            !self.adapter.lock().has_signal(&adapt.thresholds, &self.reports.at(now))
        })
    }

    /// How long a breaker would refuse a call for. It does not take the probe.
    pub(crate) fn peek_breaker(
        &self,
        key: Fingerprint,
        settings: &BreakerSettings,
        now: Micros,
    ) -> Option<Micros> {
        self.breakers.lock().copy(key).admit(settings, now).err()
    }

    pub(crate) fn open_breakers(&self) -> u64 {
        let breakers = self.breakers.lock();
        let all = breakers.each.values().chain([&breakers.overflow]);
        all.filter(|breaker| breaker.is_open()).count() as u64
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
