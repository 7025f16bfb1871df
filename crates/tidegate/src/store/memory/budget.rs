//! The memory cap, shared by all shards and touched only when something is resized.
//!
//! Tables and histories each leave the other a part of it. So a flood of keys leaves room for the
//! sliding logs of real clients, and a few huge logs leave room for keys.

use parking_lot::Mutex;

pub(super) struct Budget {
    pub(super) cap: usize,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    tables: usize,
    histories: usize,
}

impl Budget {
    pub(super) fn new(cap: usize) -> Self {
        Self { cap, held: Mutex::default() }
    }

    pub(super) fn held(&self) -> usize {
        let held = self.held.lock();
        held.tables + held.histories
    }

    pub(super) fn take_for_table(&self, bytes: usize) -> bool {
        let mut held = self.held.lock();
        let granted = held.tables + held.histories.max(self.cap / 8) + bytes <= self.cap;
        held.tables += if granted { bytes } else { 0 };
        granted
    }

    pub(super) fn take_for_history(&self, bytes: usize, regardless: bool) -> bool {
        let mut held = self.held.lock();
        let granted =
            regardless || held.histories + held.tables.max(self.cap / 4) + bytes <= self.cap;
        held.histories += if granted { bytes } else { 0 };
        granted
    }

    /// Corrects the books once a table's real size is known.
    pub(super) fn settle_table(&self, booked: usize, actual: usize) {
        if booked != actual {
            let mut held = self.held.lock();
            held.tables = held.tables + actual - booked;
        }
    }

    pub(super) fn settle_history(&self, booked: usize, actual: usize) {
        if booked != actual {
            let mut held = self.held.lock();
            held.histories = held.histories + actual - booked;
        }
    }
}
