//! Keeps the memory that clients can make the server hold within what the process has.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// For connections and HTTP/2 streams, and so for every request that runs or waits.
pub(crate) static TRAFFIC: Budget = Budget::unlimited();
/// For the other ports, when a flood at the proxy has used up [`TRAFFIC`]. Envoy lets everything
/// through if its calls fail.
pub(crate) static RESERVE: Budget = Budget::unlimited();
/// For the copies of uploads that are kept in case they have to be sent again.
pub(crate) static RETRIES: Budget = Budget::unlimited();
/// For the large bodies that the decision API has to gather whole.
pub(crate) static BODIES: Budget = Budget::unlimited();

/// Room for a new connection or stream.
#[inline]
pub(crate) fn admit_traffic(bytes: usize, may_use_reserve: bool) -> Option<Reservation> {
    match TRAFFIC.admit(bytes) {
        None if may_use_reserve => RESERVE.admit(bytes),
        admitted => admitted,
    }
}

pub(crate) struct Budget {
    used: AtomicUsize,
    limit: AtomicUsize,
}

/// Bytes of a [`Budget`], which go back to it when this is dropped.
pub(crate) struct Reservation {
    budget: &'static Budget,
    bytes: usize,
}

impl Budget {
    const fn unlimited() -> Self {
        Self { used: AtomicUsize::new(0), limit: AtomicUsize::new(usize::MAX) }
    }

    pub(crate) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// Room for new work. The last third of the budget is left for admitted work to grow into.
    #[inline]
    pub(crate) fn admit(&'static self, bytes: usize) -> Option<Reservation> {
        let has_room = self.take(bytes, self.limit.load(Relaxed) / 3 * 2);
        has_room.then(|| Reservation { budget: self, bytes })
    }

    /// Whether it will soon admit nothing more.
    #[inline]
    pub(crate) fn is_nearly_full(&self) -> bool {
        self.used.load(Relaxed) > self.limit.load(Relaxed) / 5 * 3
    }

    /// Room whether the budget has it or not. The caller bounds how often it asks.
    pub(crate) fn overdraw(&'static self, bytes: usize) -> Reservation {
        self.used.fetch_add(bytes, Relaxed);
        Reservation { budget: self, bytes }
    }

    /// A reservation of no bytes, which may grow into the whole budget.
    #[inline]
    pub(crate) fn empty(&'static self) -> Reservation {
        Reservation { budget: self, bytes: 0 }
    }

    #[inline]
    fn take(&self, bytes: usize, limit: usize) -> bool {
        let fits = self.used.fetch_add(bytes, Relaxed) + bytes <= limit;
        if !fits {
            self.used.fetch_sub(bytes, Relaxed);
        }
        fits
    }
}

impl Reservation {
    /// Makes it at least this large. False if there is no room.
    #[inline]
    #[must_use]
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes {
            return true;
        }
        let has_room = self.budget.take(bytes - self.bytes, self.budget.limit.load(Relaxed));
        if has_room {
            self.bytes = bytes;
        }
        has_room
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}
