//! Tells lasting overload from a burst.
//!
//! A long queue does no harm while everyone in it is served in the end. Once requests keep being lost, whoever has
//! waited longest is about to give up, and serving the queue in order would spend the backend on those.

use tidegate_core::Micros;

/// Losses have to go on for this many times the target wait, with no gap as long.
const LASTING: u64 = 5;
/// At least one request has to be lost for this many that are served.
const SERVED_PER_LOSS: u64 = 4;

/// The current run of losses.
#[derive(Default)]
pub(super) struct Overload {
    first_loss: Micros,
    last_loss: Micros,
    lost: u64,
    served: u64,
}

impl Overload {
    fn is_over(&self, target: Micros, now: Micros) -> bool {
        self.lost == 0 || now.saturating_sub(self.last_loss) > LASTING * target
    }

    /// A request was refused, its caller left, or it has waited too long for a short queue.
    pub(super) fn note_loss(&mut self, target: Micros, now: Micros) {
        if self.is_over(target, now) {
            *self = Self { first_loss: now, ..Self::default() };
        }
        self.last_loss = now;
        self.lost += 1;
    }

    pub(super) fn note_served(&mut self) {
        self.served += 1;
    }

    pub(super) fn is_lasting(&self, target: Micros, now: Micros) -> bool {
        !self.is_over(target, now)
            && self.last_loss.saturating_sub(self.first_loss) >= LASTING * target
            && SERVED_PER_LOSS * self.lost >= self.served
    }
}
