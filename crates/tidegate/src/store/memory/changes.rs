//! Which of a shard's counters have changed since the journal last took them.
//!
//! A changed slot has a flag. A bitmap over ranges of fingerprints says where to look for flags, so taking the
//! changes reads little of a large table, and noting one takes no memory.

use std::ops::RangeInclusive;

use tidegate_core::Micros;

use super::slot::Slot;

const RANGE_BITS: u32 = 12;
const RANGE_SHIFT: u32 = u64::BITS - RANGE_BITS;

pub(super) struct Changes {
    ranges: [u64; (1 << RANGE_BITS) / 64],
    /// No hit of a sliding log from before this time has been added or refunded.
    pub(super) since: Micros,
}

impl Changes {
    pub(super) fn new(since: Micros) -> Self {
        Self { ranges: [0; _], since }
    }

    #[inline]
    pub(super) fn note(&mut self, slot: &mut Slot) {
        if !slot.is_changed() {
            slot.set_changed(true);
            let range = (slot.order >> RANGE_SHIFT) as usize;
            self.ranges[range / 64] |= 1 << (range % 64);
        }
    }

    /// The ranges of `order` that hold a changed slot.
    pub(super) fn orders(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        let words = (0u64..).zip(self.ranges).filter(|(_, word)| *word != 0);
        let ranges = words.flat_map(|(nth, word)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| nth * 64 + bit)
        });
        ranges.map(|range| range << RANGE_SHIFT..=range << RANGE_SHIFT | u64::MAX >> RANGE_BITS)
    }
}
