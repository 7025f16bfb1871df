//! Wakes waiting requests at a time on the engine's clock, with no async runtime.

use std::{
    collections::BTreeMap,
    io,
    pin::Pin,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tidegate_core::Micros;

use super::{Clock, Source};

type AlarmKey = (Micros, u64);

#[derive(Debug, Default)]
pub(super) struct Alarms {
    /// The next id, and the wakers by time and id.
    set: Mutex<(u64, BTreeMap<AlarmKey, Waker>)>,
    earlier: Condvar,
    has_thread: AtomicBool,
}

/// Dropping it cancels it.
pub(crate) struct Alarm {
    clock: Clock,
    key: AlarmKey,
}

static SYSTEM_ALARMS: LazyLock<Alarms> = LazyLock::new(Alarms::default);

impl Alarms {
    pub(super) fn next(&self) -> Option<Micros> {
        self.set.lock().1.keys().next().map(|(at, _)| *at)
    }

    pub(super) fn ring(&self, now: Micros) {
        let due = {
            let set = &mut self.set.lock().1;
            let later = set.split_off(&(now.saturating_add(1), 0));
            std::mem::replace(set, later)
        };
        due.into_values().for_each(Waker::wake);
    }

    /// Starts the thread that rings the alarms, unless it runs. At a limit on threads that fails, and
    /// is tried again with the next alarm.
    fn ensure_thread(&self, spawn: impl FnOnce() -> io::Result<()>) -> bool {
        if self.has_thread.load(SeqCst) {
            return true;
        }
        let _alone = self.set.lock();
        let is_running = self.has_thread.load(SeqCst) || spawn().is_ok();
        self.has_thread.store(is_running, SeqCst);
        is_running
    }

    fn ring_for_ever(&self) {
        let clock = Clock::default();
        loop {
            self.ring(clock.now());
            let mut set = self.set.lock();
            // The wall clock may step forward meanwhile, so it is looked at every second.
            let wait =
                set.1.keys().next().map(|(at, _)| at.saturating_sub(clock.now()).min(1_000_000));
            match wait {
                Some(wait) => drop(self.earlier.wait_for(&mut set, Duration::from_micros(wait))),
                None => self.earlier.wait(&mut set),
            }
        }
    }
}

impl Clock {
    fn alarms(&self) -> &Alarms {
        match &self.0 {
            Source::Manual(manual) => &manual.0.alarms,
            Source::System(_) => &SYSTEM_ALARMS,
        }
    }

    pub(crate) fn sleep_until(&self, until: Micros) -> Sleep {
        Sleep { clock: self.clone(), until, alarm: None }
    }

    /// Look at the time again after setting one, as it may have passed meanwhile.
    pub(crate) fn alarm(&self, at: Micros, waker: Waker) -> Alarm {
        let alarms = self.alarms();
        // Only a program in which something has had to wait pays for the thread.
        let spawn = || {
            let thread = std::thread::Builder::new().name("alarms".into());
            thread.spawn(|| SYSTEM_ALARMS.ring_for_ever()).map(drop)
        };
        if matches!(self.0, Source::System(_)) && !alarms.ensure_thread(spawn) {
            // With no thread to wake it, the waiter has to keep looking at the time itself.
            waker.wake_by_ref();
        }
        let (next_id, wakers) = &mut *alarms.set.lock();
        let key = (at, *next_id);
        *next_id += 1;
        wakers.insert(key, waker);
        if wakers.keys().next() == Some(&key) {
            alarms.earlier.notify_one();
        }
        Alarm { clock: self.clone(), key }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let waker = self.clock.alarms().set.lock().1.remove(&self.key);
        drop(waker);
    }
}

/// Ready at a time on a [`Clock`].
pub(crate) struct Sleep {
    clock: Clock,
    until: Micros,
    alarm: Option<Alarm>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let is_due = |sleep: &Self| sleep.clock.now() >= sleep.until;
        self.alarm =
            (!is_due(&self)).then(|| self.clock.alarm(self.until, context.waker().clone()));
        if is_due(&self) { Poll::Ready(()) } else { Poll::Pending }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_could_not_start_is_tried_again() {
        let alarms = Alarms::default();
        assert!(!alarms.ensure_thread(|| Err(io::ErrorKind::WouldBlock.into())));
        assert!(alarms.ensure_thread(|| Ok(())));
        assert!(alarms.ensure_thread(|| unreachable!()));
    }
}
