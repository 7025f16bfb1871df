//! Starts loading a counter's slot before its shard is locked, so that the cache miss overlaps with
//! taking the lock and, in a policy, the other limits' misses.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{slot::Slot, table::home_of};

/// Where a shard's table was when last heard of. Stale or torn values only waste a prefetch.
#[derive(Default)]
pub(super) struct PrefetchHint {
    address: AtomicUsize,
    /// Zero for a table small enough to stay in the cache.
    homes: AtomicUsize,
}

impl PrefetchHint {
    pub(super) fn update(&self, (address, homes): (usize, usize)) {
        if self.address.load(Relaxed) != address {
            self.address.store(address, Relaxed);
            self.homes.store(if homes < 64 { 0 } else { homes }, Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, order: u64) {
        let homes = self.homes.load(Relaxed);
        if homes > 0 {
            let home =
                self.address.load(Relaxed).wrapping_add(home_of(order, homes) * size_of::<Slot>());
            // In a dense table a search often runs on for a few cache lines.
            for line in 0..4 {
                prefetch_line(home.wrapping_add(64 * line));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[expect(unsafe_code, reason = "a fifth off a check among millions of keys")]
fn prefetch_line(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 has SSE, and a prefetch is a hint that never faults and gives the
    // program no data, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: usize) {}
