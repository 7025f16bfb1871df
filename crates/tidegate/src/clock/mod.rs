//! Where decisions get the time.

mod alarms;

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tidegate_core::{MAX_TIME, Micros};

pub(crate) use alarms::Sleep;

/// The time source of a limiter or engine: the system's, or a [`ManualClock`].
///
/// The system clock tells wall time, so that windows turn with the calendar, but runs on a
/// monotonic counter. When the wall clock steps forward it follows. When the wall clock steps back
/// it keeps going, 1% slow until the two meet, so the step neither frees nor freezes a limit.
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    System(&'static SystemClock),
    Manual(ManualClock),
}

impl Default for Clock {
    fn default() -> Self {
        static SYSTEM: LazyLock<SystemClock> = LazyLock::new(SystemClock::new);
        Self(Source::System(&SYSTEM))
    }
}

impl Clock {
    #[cfg(feature = "policy")]
    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.0, Source::Manual(_))
    }

    /// When the system clock is steered, a reading can be up to a millisecond before the last. So subtract with care.
    #[inline]
    pub(crate) fn now(&self) -> Micros {
        let now = match &self.0 {
            Source::System(system) => system.now(),
            Source::Manual(manual) => manual.0.now.load(Relaxed),
        };
        now.min(MAX_TIME)
    }
}

/// A clock that moves only when told to, for tests and simulations. Clones share one time.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock};
///
/// let clock = ManualClock::default();
/// let limiter = Limiter::builder("1/min".parse()?).clock(&clock).build()?;
/// assert!(limiter.check("alice").is_allowed());
/// assert!(!limiter.check("alice").is_allowed());
///
/// clock.advance(Duration::from_secs(60));
/// assert!(limiter.check("alice").is_allowed());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Manual>);

#[derive(Debug, Default)]
struct Manual {
    now: AtomicU64,
    alarms: alarms::Alarms,
}

impl ManualClock {
    /// A clock that stands at `time`. The default stands at the Unix epoch.
    pub fn new(time: SystemTime) -> Self {
        let clock = Self::default();
        clock.advance_to(time);
        clock
    }

    /// The time it stands at.
    pub fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.0.now.load(Relaxed))
    }

    /// Moves time on.
    pub fn advance(&self, by: Duration) {
        self.0.now.update(Relaxed, Relaxed, |now| now.saturating_add(micros(by)));
        self.ring();
    }

    /// Moves time on to `time`. An earlier time changes nothing.
    pub fn advance_to(&self, time: SystemTime) {
        self.0.now.fetch_max(unix_micros(time), Relaxed);
        self.ring();
    }

    /// The next time at which something that waits on this clock wants to be woken.
    pub fn next_alarm(&self) -> Option<SystemTime> {
        self.0.alarms.next().map(|at| UNIX_EPOCH + Duration::from_micros(at))
    }

    fn ring(&self) {
        self.0.alarms.ring(self.0.now.load(Relaxed));
    }
}

impl From<&ManualClock> for Clock {
    fn from(manual: &ManualClock) -> Self {
        Self(Source::Manual(manual.clone()))
    }
}

pub(crate) fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}

pub(crate) fn unix_micros(time: SystemTime) -> Micros {
    time.duration_since(UNIX_EPOCH).map_or(0, micros)
}

/// The CPU's counter, which is a third of the price of a system call, steered to the wall clock.
#[derive(Debug)]
struct SystemClock {
    counter: quanta::Clock,
    /// Microseconds per count, in units of 2^-64, so that converting is one multiplication.
    scale: u64,
    /// Wall time less counter time. Wraps.
    offset: AtomicU64,
    steered_at: AtomicU64,
    steering: Mutex<()>,
}

impl SystemClock {
    const STEER_EVERY: Micros = 100_000;

    fn new() -> Self {
        let counter = quanta::Clock::new();
        let clock = Self {
            scale: (counter.delta_as_nanos(0, 1 << 48) / 1_000) << 16,
            counter,
            offset: 0.into(),
            steered_at: 0.into(),
            steering: Mutex::new(()),
        };
        clock.steer();
        clock
    }

    #[inline]
    fn ticks(&self) -> Micros {
        ((u128::from(self.counter.raw()) * u128::from(self.scale)) >> 64) as Micros
    }

    #[inline]
    fn now(&self) -> Micros {
        let ticks = self.ticks();
        if ticks.wrapping_sub(self.steered_at.load(Relaxed)) >= Self::STEER_EVERY {
            return self.steer();
        }
        ticks.wrapping_add(self.offset.load(Relaxed))
    }

    #[cold]
    fn steer(&self) -> Micros {
        let _one_at_a_time = self.steering.lock();
        // The wall clock is read first, so a pause between the two readings cannot put us ahead.
        #[expect(clippy::disallowed_methods, reason = "this is the clock")]
        let wall = unix_micros(SystemTime::now());
        let ticks = self.ticks();
        let steered_at = self.steered_at.load(Relaxed);
        let then = steered_at.wrapping_add(self.offset.load(Relaxed));
        let now = steered(then, ticks.saturating_sub(steered_at), wall);
        self.offset.store(now.wrapping_sub(ticks), Relaxed);
        self.steered_at.store(ticks, Relaxed);
        now
    }
}

/// The time, given that it was `then` when the counter read `elapsed` less.
fn steered(then: Micros, elapsed: Micros, wall: Micros) -> Micros {
    wall.max(then + elapsed - elapsed / 100)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tidegate_core::SECOND;

    const NOON: Micros = 1_800_000_000 * SECOND;

    #[test]
    fn a_wall_clock_that_steps_back_neither_rewinds_nor_stops_time() {
        let (mut now, mut wall) = (NOON, NOON - 10 * SECOND);
        for _ in 0..1_000 {
            wall += SECOND;
            let next = steered(now, SECOND, wall);
            assert_eq!(next - now, 990_000);
            now = next;
        }
        assert_eq!(now, wall);
    }

    #[test]
    fn a_step_back_and_forward_again_gains_nothing() {
        let now = steered(NOON, SECOND, NOON - 3_600 * SECOND);
        assert_eq!(steered(now, SECOND, NOON + 2 * SECOND), NOON + 2 * SECOND);
    }

    #[test]
    fn the_system_clock_tells_wall_time() {
        #[expect(clippy::disallowed_methods, reason = "the reference")]
        let wall = unix_micros(SystemTime::now());
        assert!(Clock::default().now().abs_diff(wall) < 60 * SECOND);
    }
}
