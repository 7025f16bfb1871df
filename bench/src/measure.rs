//! Keys, timers and byte counts that the benchmarks share.

use std::time::{Duration, Instant};

use stats_alloc::INSTRUMENTED_SYSTEM;
use tidegate::Algorithm;

/// Keys like `user-0003fa9c`, written into one buffer. A server has just parsed the key it checks,
/// so the key's own bytes should not cost a cache miss here either.
#[derive(Clone)]
pub(crate) struct Keys {
    count: u64,
    order: Order,
    state: u64,
    text: String,
}

#[derive(Clone, Copy)]
enum Order {
    Uniform,
    Skewed,
    InTurn,
    EachTwice,
}

impl Keys {
    /// Uniformly random.
    pub(crate) fn new(count: u64, seed: u64) -> Self {
        Self { count, order: Order::Uniform, state: 0, text: "user-00000000".into() }.seeded(seed)
    }

    pub(crate) fn seeded(self, seed: u64) -> Self {
        Self { state: seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1, ..self }
    }

    /// The nth key comes up about 1/n as often as the first.
    pub(crate) fn skewed(self) -> Self {
        Self { order: Order::Skewed, ..self }
    }

    pub(crate) fn in_turn(self) -> Self {
        Self { order: Order::InTurn, ..self }
    }

    /// In turn, and each again a little later.
    pub(crate) fn each_twice(self) -> Self {
        Self { order: Order::EachTwice, ..self }
    }

    pub(crate) fn padded_to(self, length: usize) -> Self {
        Self { text: "k".repeat(length), ..self }
    }

    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    // governor's keyed limiter takes `&String`.
    pub(crate) fn nth(&mut self, number: u64) -> &String {
        self.text.truncate(self.text.len() - 8);
        for shift in (0..8).rev() {
            self.text.push(char::from(
                b"0123456789abcdef"[(number >> (4 * shift)) as usize & 15] & 0x7F,
            ));
        }
        &self.text
    }

    pub(crate) fn next(&mut self) -> &String {
        let number = self.next_number();
        self.nth(number)
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        if let Order::InTurn | Order::EachTwice = self.order {
            self.state += 1;
            let turn = if let Order::InTurn = self.order {
                self.state
            } else {
                self.state / 2 + self.state % 2 * 20_000
            };
            return turn % self.count;
        }
        self.state ^= self.state << 13;
        self.state ^= self.state >> 7;
        self.state ^= self.state << 17;
        let uniform = ((u128::from(self.state) * u128::from(self.count)) >> 64) as u64;
        match self.order {
            Order::Skewed => uniform >> (self.state as u32 % (self.count.ilog2() + 1)),
            _ => uniform,
        }
    }
}

/// A limit's settings, under which a key that has been seen once is always allowed, or always refused.
pub(crate) fn numbers_for(algorithm: Algorithm, allows: bool) -> String {
    let numbers = match (algorithm, allows) {
        (Algorithm::TokenBucket, true) => "rate: 1/min, burst: 100000000",
        (Algorithm::LeakyBucket, true) => "rate: 10000000/s",
        (_, true) => "rate: 100000000/h",
        (_, false) => "rate: 1/365day",
    };
    format!("algorithm: {}, {numbers}", algorithm.name())
}

/// Marks each cell that is over three times the least of its column among `neighbours`.
pub(crate) fn print_row<'a>(
    name: &str,
    cells: &[f64],
    neighbours: impl IntoIterator<Item = &'a [f64]> + Clone,
) {
    let cell = |(column, cell): (usize, &f64)| {
        let is_slow = neighbours.clone().into_iter().any(|row| *cell > 3.0 * row[column]);
        format!(
            "{:>8}",
            format!(
                "{}{cell:.digits$}",
                if is_slow { "*" } else { "" },
                digits = usize::from(*cell < 100.0)
            )
        )
    };
    println!("{name:<32}{}", cells.iter().enumerate().map(cell).collect::<String>());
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
    std::array::from_fn(|contender| median(rounds.map(|round| round[contender])))
}

pub(crate) fn median<const N: usize>(mut samples: [f64; N]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[N / 2]
}

/// Bytes asked of the allocator and not yet returned.
pub(crate) fn heap_bytes() -> usize {
    let stats = INSTRUMENTED_SYSTEM.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

pub(crate) fn allocations() -> usize {
    INSTRUMENTED_SYSTEM.stats().allocations
}
