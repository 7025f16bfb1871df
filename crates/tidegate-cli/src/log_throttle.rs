//! Keeps a message that a flood would repeat from filling the log.

use std::time::{Duration, Instant};

#[derive(Default)]
pub(crate) struct LogThrottle(parking_lot::Mutex<Option<Instant>>);

impl LogThrottle {
    pub(crate) fn is_due(&self, every: Duration) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= every);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
