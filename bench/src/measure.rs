//! Keys, timers and byte counts that the benchmarks share.

use std::time::{Duration, Instant};

use stats_alloc::INSTRUMENTED_SYSTEM;

/// Keys like `user-0003fa9c`, written into one buffer. A server has just parsed the key it checks,
/// so the key's own bytes should not cost a cache miss here either.
pub(crate) struct Keys {
    count: u64,
    random: u64,
    text: String,
}

impl Keys {
    pub(crate) fn new(count: u64, seed: u64) -> Self {
        Self {
            count,
            random: seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1,
            text: "user-00000000".into(),
        }
    }

    // governor's keyed limiter takes `&String`.
    pub(crate) fn nth(&mut self, number: u64) -> &String {
        self.text.truncate("user-".len());
        for shift in (0..8).rev() {
            self.text.push(char::from(
                b"0123456789abcdef"[(number >> (4 * shift)) as usize & 15] & 0x7F,
            ));
        }
        &self.text
    }

    /// A uniformly random key.
    pub(crate) fn any(&mut self) -> &String {
        let number = self.any_number();
        self.nth(number)
    }

    pub(crate) fn any_number(&mut self) -> u64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        ((u128::from(self.random) * u128::from(self.count)) >> 64) as u64
    }
}

/// Nanoseconds per call. Every call must answer `true`.
pub(crate) fn nanos_per_call(calls: u64, mut call: impl FnMut() -> bool) -> f64 {
    let start = Instant::now();
    let right = (0..calls).filter(|_| call()).count();
    let elapsed = start.elapsed();
    assert_eq!(right as u64, calls, "wrong answers");
    elapsed.as_nanos() as f64 / calls as f64
}

/// The longest of `calls` calls.
pub(crate) fn worst_call(calls: u64, mut call: impl FnMut(u64) -> bool) -> Duration {
    let timed = |number| {
        let start = Instant::now();
        assert!(call(number), "wrong answer");
        start.elapsed()
    };
    (0..calls).map(timed).max().unwrap_or_default()
}

/// Runs the contenders in turn, several times over, so that noise falls on all alike, and returns
/// the median of each.
pub(crate) fn medians<const N: usize>(mut contenders: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    const ROUNDS: usize = 7;
    let rounds: [[f64; N]; ROUNDS] =
        std::array::from_fn(|_| contenders.each_mut().map(|run| run()));
    std::array::from_fn(|contender| {
        let mut samples = rounds.map(|round| round[contender]);
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    })
}

/// Bytes asked of the allocator and not yet returned.
pub(crate) fn heap_bytes() -> usize {
    let stats = INSTRUMENTED_SYSTEM.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

pub(crate) fn allocations() -> usize {
    INSTRUMENTED_SYSTEM.stats().allocations
}
