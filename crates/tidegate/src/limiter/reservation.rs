//! A turn that is booked before it comes.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tidegate_core::{Adjustment, Ask, MAX_TIME, Micros, State};

use super::Limiter;
use crate::{Key, Refused, Verdict, clock::Sleep, store::memory::Fingerprint};

/// A turn that has been charged for. Await it, or [block](Self::blocking) on it.
///
/// Dropping it before its turn gives the cost back, unless somebody has booked a later turn since.
#[must_use = "dropping a reservation cancels it"]
pub struct Reservation<'a> {
    limiter: &'a Limiter,
    key: Fingerprint,
    cost: u64,
    turn: Micros,
    sleep: Sleep,
}

impl Limiter {
    /// Books the next free turn, however far off it is.
    ///
    /// It fails if `cost` can never fit. A window cannot be booked ahead, so there it also fails unless the
    /// cost fits now.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let limiter = tidegate::Limiter::new("1/min".parse()?);
    /// limiter.reserve("ann", 1)?.blocking();
    ///
    /// let next = limiter.reserve("ann", 1)?;
    /// if next.delay() > Duration::from_secs(5) {
    ///     drop(next); // too far off, so give it back
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reserve(&self, key: impl Key, cost: u64) -> Result<Reservation<'_>, Refused> {
        let (key, now, rule) = (self.fingerprint(key), self.clock.now(), &self.rule.rule);
        if rule.is_bucket() && rule.fits(&State::default(), now, cost) {
            return Ok(self.reservation(key, cost, self.store.book(key, &self.rule, cost, now)));
        }
        let outcome = self.store.charge(key, &self.rule, Ask::charge(cost), now);
        if outcome.fits() {
            Ok(self.reservation(key, cost, now))
        } else {
            Err(Verdict(outcome).into())
        }
    }

    pub(super) fn reservation(&self, key: Fingerprint, cost: u64, turn: Micros) -> Reservation<'_> {
        Reservation { limiter: self, key, cost, turn, sleep: self.clock.sleep_until(turn) }
    }

    pub(crate) fn fingerprint(&self, key: impl Key) -> Fingerprint {
        key.with_bytes(|key| self.fingerprinter.of(key))
    }
}

impl Reservation<'_> {
    /// How long from now until its turn.
    pub fn delay(&self) -> Duration {
        Duration::from_micros(self.turn.saturating_sub(self.limiter.clock.now()))
    }

    /// Blocks this thread until its turn.
    pub fn blocking(self) {
        pollster::block_on(self);
    }
}

impl Future for Reservation<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.sleep).poll(context)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let (Limiter { store, rule, .. }, now) = (self.limiter, self.limiter.clock.now());
        if now < self.turn {
            let withdrawal =
                Adjustment::Withdraw { amount: self.cost, receipt: MAX_TIME, turn: self.turn };
            store.adjust(self.key, rule, withdrawal, now);
        }
    }
}

impl fmt::Debug for Reservation<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Reservation")
            .field("cost", &self.cost)
            .field("delay", &self.delay())
            .finish()
    }
}
