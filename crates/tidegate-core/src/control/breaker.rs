//! The circuit breaker: closed, open, half-open.

use super::{Sample, WHOLE};
use crate::Micros;

/// The window is kept in this many parts, and forgets one at a time.
const PARTS: usize = 10;

/// When a breaker opens, and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BreakerSettings {
    /// It opens when this share of calls, in millionths, are bad.
    pub errors: u64,
    /// A call that takes longer is bad, even if it succeeds.
    pub slow: Option<Micros>,
    /// It does not open on fewer calls than this.
    pub min_calls: u64,
    /// How far back calls count.
    pub window: Micros,
    /// How long it refuses before it lets a probe through.
    pub open_for: Micros,
}

impl BreakerSettings {
    /// Whether a call failed or was slow. `None` if it says nothing of the backend.
    pub fn is_bad(&self, sample: Sample) -> Option<bool> {
        if self.slow.is_some_and(|slow| sample.latency > slow) { Some(true) } else { sample.failed }
    }
}

/// One breaker's state. The default is closed.
#[derive(Clone, Debug, Default)]
pub struct Breaker {
    /// Calls and bad calls in each part of the window.
    parts: [(u64, u64); PARTS],
    newest_part: u64,
    /// A reload may change the window, and the parts then start afresh.
    part_length: Micros,
    /// While open or half-open, when the next probe may go.
    next_probe: Option<Micros>,
    /// Counts the changes between open and closed, so that a call from before one is not heard.
    era: u64,
}

/// Leave for one call. Hand it back to [`Breaker::record`], however the call ends.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    era: u64,
    /// For a probe, what it set `next_probe` to.
    probe_lapses: Option<Micros>,
}

impl Breaker {
    /// Lets a call through, or says how long until the next probe.
    ///
    /// One probe is out at a time. If it is not heard of within `open_for`, another may go, so one
    /// that hangs cannot wedge the breaker.
    pub fn admit(&mut self, settings: &BreakerSettings, now: Micros) -> Result<Pass, Micros> {
        match &mut self.next_probe {
            Some(next) if now < *next => return Err(*next - now),
            Some(next) => *next = now + settings.open_for,
            None => {}
        }
        Ok(Pass { era: self.era, probe_lapses: self.next_probe })
    }

    /// Whether it is open or half-open.
    pub fn is_open(&self) -> bool {
        self.next_probe.is_some()
    }

    /// Records how a call ended. A probe that never ran is recorded with no verdict.
    pub fn record(&mut self, settings: &BreakerSettings, pass: Pass, sample: Sample, now: Micros) {
        if pass.era != self.era {
            return;
        }
        let opens = match (pass.probe_lapses, settings.is_bad(sample)) {
            (Some(_), Some(is_bad)) => is_bad,
            (None, Some(is_bad)) if self.count(settings, 1, is_bad, now) => true,
            (Some(lapses), None) if self.next_probe == Some(lapses) => {
                return self.next_probe = Some(now);
            }
            _ => return,
        };
        self.change(opens.then_some(now + settings.open_for));
    }

    /// Hears that a call which was recorded as good has failed after all, as when its body is cut off.
    pub fn record_late_failure(&mut self, settings: &BreakerSettings, pass: Pass, now: Micros) {
        let opens = match pass.probe_lapses {
            // It was the probe that closed the breaker.
            Some(_) => pass.era + 1 == self.era && !self.is_open(),
            None => pass.era == self.era && self.count(settings, 0, true, now),
        };
        if opens {
            self.change(Some(now + settings.open_for));
        }
    }

    fn change(&mut self, next_probe: Option<Micros>) {
        *self = Self { era: self.era + 1, next_probe, ..Self::default() };
    }

    /// Whether the window now calls for opening.
    fn count(
        &mut self,
        settings: &BreakerSettings,
        new_calls: u64,
        is_bad: bool,
        now: Micros,
    ) -> bool {
        let part_length = settings.window.div_ceil(PARTS as u64).max(1);
        if part_length != self.part_length {
            *self = Self { part_length, era: self.era, ..Self::default() };
        }
        let part = (now / part_length).max(self.newest_part);
        for stale in (self.newest_part + 1..=part).take(PARTS) {
            self.parts[stale as usize % PARTS] = (0, 0);
        }
        self.newest_part = part;
        let (calls, bad) = &mut self.parts[part as usize % PARTS];
        *calls += new_calls;
        *bad += u64::from(is_bad);

        let (calls, bad) =
            self.parts.iter().fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1));
        // A long call may fail after it has left the window.
        let calls = calls.max(bad);
        calls >= settings.min_calls && bad > 0 && bad * WHOLE >= calls * settings.errors
    }

    /// Whether it has seen nothing for so long that it may be forgotten.
    pub fn is_idle(&self, settings: &BreakerSettings, now: Micros) -> bool {
        match self.next_probe {
            Some(next) => now >= next + settings.window,
            None => now >= (self.newest_part + PARTS as u64) * self.part_length,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SECOND;

    const SETTINGS: BreakerSettings = BreakerSettings {
        errors: WHOLE / 2,
        slow: Some(SECOND),
        min_calls: 4,
        window: 10 * SECOND,
        open_for: 5 * SECOND,
    };

    fn end(breaker: &mut Breaker, pass: Pass, failed: Option<bool>, now: Micros) {
        breaker.record(&SETTINGS, pass, Sample { latency: 0, failed }, now);
    }

    fn call(breaker: &mut Breaker, failed: bool, now: Micros) -> bool {
        breaker.admit(&SETTINGS, now).map(|pass| end(breaker, pass, Some(failed), now)).is_ok()
    }

    fn opened() -> Breaker {
        let mut breaker = Breaker::default();
        assert!([false, true, false, true].into_iter().all(|failed| call(&mut breaker, failed, 0)));
        assert_eq!(breaker.admit(&SETTINGS, SECOND).unwrap_err(), 4 * SECOND);
        breaker
    }

    #[test]
    fn errors_that_have_left_the_window_do_not_count() {
        let mut breaker = Breaker::default();
        assert!((0..100).all(|nth| call(&mut breaker, true, nth * 4 * SECOND)));
    }

    #[test]
    fn it_still_forgets_after_its_window_is_made_longer() {
        let (mut breaker, start) = (Breaker::default(), 1_000_000 * SECOND);
        let (shorter, pass) = (
            BreakerSettings { window: SECOND, ..SETTINGS },
            breaker.admit(&SETTINGS, start).unwrap(),
        );
        breaker.record(&shorter, pass, Sample { latency: 0, failed: Some(false) }, start);
        assert!((0..500).all(|_| call(&mut breaker, false, start)));
        assert_eq!((0..100).filter(|_| call(&mut breaker, true, start + 60 * SECOND)).count(), 4);
    }

    #[test]
    fn a_slow_call_is_bad_even_if_its_client_left() {
        let mut breaker = Breaker::default();
        for failed in [None, Some(false), None, Some(false)] {
            let pass = breaker.admit(&SETTINGS, 0).unwrap();
            breaker.record(&SETTINGS, pass, Sample { latency: SECOND + 1, failed }, 0);
        }
        assert!(!call(&mut breaker, false, 0));
    }

    #[test]
    fn a_probe_closes_it_or_opens_it_again() {
        let mut breaker = opened();
        assert!(call(&mut breaker, true, 5 * SECOND) && !call(&mut breaker, false, 9 * SECOND));
        assert!(call(&mut breaker, false, 10 * SECOND));
        assert!((0..5).all(|_| breaker.admit(&SETTINGS, 10 * SECOND).is_ok()));
    }

    #[test]
    fn a_probe_that_is_cancelled_or_hangs_makes_way_for_another() {
        let mut breaker = opened();
        let cancelled = breaker.admit(&SETTINGS, 5 * SECOND).unwrap();
        assert!(!call(&mut breaker, false, 5 * SECOND));
        end(&mut breaker, cancelled, None, 5 * SECOND);

        let hung = breaker.admit(&SETTINGS, 5 * SECOND).unwrap();
        assert!(call(&mut breaker, false, 10 * SECOND));
        end(&mut breaker, hung, Some(true), 11 * SECOND);
        assert!(call(&mut breaker, false, 11 * SECOND));
    }
}
