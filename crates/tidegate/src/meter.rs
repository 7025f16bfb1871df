//! Counts that every request adds to. Each thread has a stripe of its own, so that none is contended.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

/// Threads past this many share one stripe, which keeps a policy of many limits small.
const MAX_STRIPES: usize = 32;

/// The first is the shared one. A server has a few threads besides its workers.
static STRIPES: LazyLock<usize> = LazyLock::new(|| {
    (std::thread::available_parallelism().map_or(1, usize::from) + 3).min(MAX_STRIPES)
});
static UNCLAIMED: LazyLock<Mutex<Vec<usize>>> =
    LazyLock::new(|| Mutex::new((1..*STRIPES).collect()));

/// A thread's stripe in every count, for as long as the thread lasts.
struct Claim(usize);

impl Drop for Claim {
    fn drop(&mut self) {
        UNCLAIMED.lock().extend((self.0 > 0).then_some(self.0));
    }
}

/// `N` counts that only go up.
pub struct Counts<const N: usize>(Box<[Stripe<N>]>);

#[repr(align(64))]
struct Stripe<const N: usize>([AtomicU64; N]);

impl<const N: usize> Default for Counts<N> {
    fn default() -> Self {
        Self((0..*STRIPES).map(|_| Stripe(std::array::from_fn(|_| AtomicU64::new(0)))).collect())
    }
}

impl<const N: usize> Counts<N> {
    /// Adds to the `nth` count.
    #[inline]
    pub fn add(&self, nth: usize, amount: u64) {
        thread_local!(static OWN: Claim = Claim(UNCLAIMED.lock().pop().unwrap_or(0)));
        match OWN.try_with(|own| own.0).unwrap_or(0) {
            0 => drop(self.0[0].0[nth].fetch_add(amount, Relaxed)),
            // With one writer there is no need of a locked instruction, which takes several times as long.
            own => self.0[own].0[nth]
                .store(self.0[own].0[nth].load(Relaxed).wrapping_add(amount), Relaxed),
        }
    }

    /// Every count, over all threads.
    pub fn read(&self) -> [u64; N] {
        std::array::from_fn(|nth| {
            self.0.iter().map(|stripe| stripe.0[nth].load(Relaxed)).fold(0, u64::wrapping_add)
        })
    }
}

/// The upper bound of each bucket but the last, in microseconds.
const BOUNDS: [u64; 20] = [
    5, 25, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000, 60_000_000,
];
const BUCKETS: usize = BOUNDS.len() + 1;

/// A histogram of lengths of time, from 5 µs to a minute.
#[derive(Default)]
pub struct Timings(Counts<{ BUCKETS + 1 }>);

impl Timings {
    /// Adds one.
    #[inline]
    pub fn record(&self, time: Duration) {
        let micros = crate::clock::micros(time);
        self.0.add(BOUNDS.iter().take_while(|bound| micros > **bound).count(), 1);
        if micros > 0 {
            self.0.add(BUCKETS, micros);
        }
    }

    /// As it stands.
    pub fn read(&self) -> Distribution {
        Distribution(self.0.read())
    }
}

/// What [`Timings`] held at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distribution([u64; BUCKETS + 1]);

impl Distribution {
    /// Each bound, with how many were no longer than it.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS.iter().zip(&self.0).scan(0, |total, (bound, count)| {
            *total += count;
            Some((Duration::from_micros(*bound), *total))
        })
    }

    /// How many there were.
    pub fn count(&self) -> u64 {
        self.0[..BUCKETS].iter().sum()
    }

    /// All of them together.
    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.0[BUCKETS])
    }

    /// Those that have come since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|nth| self.0[nth].saturating_sub(earlier.0[nth])))
    }

    /// The time that `share` of them were within, by proportion inside a bucket. `None` if there are none.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let (rank, mut below) = (share * self.count() as f64, (Duration::ZERO, 0));
        for (bound, total) in self.cumulative() {
            if total as f64 >= rank && total > 0 {
                return Some(
                    below.0
                        + (bound - below.0)
                            .mul_f64((rank - below.1 as f64) / (total - below.1) as f64),
                );
            }
            below = (bound, total);
        }
        (self.count() > 0).then_some(below.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_threads_than_stripes_lose_nothing() {
        let (counts, all_there) =
            (Counts::<1>::default(), std::sync::Barrier::new(2 * MAX_STRIPES));
        std::thread::scope(|scope| {
            for _ in 0..2 * MAX_STRIPES {
                scope.spawn(|| {
                    counts.add(0, 1);
                    all_there.wait();
                    (1..20_000).for_each(|_| counts.add(0, 1));
                });
            }
        });
        assert_eq!(counts.read(), [2 * MAX_STRIPES as u64 * 20_000]);
    }

    #[test]
    fn threads_add_up_and_a_quantile_falls_inside_its_bucket() {
        let timings = Timings::default();
        assert_eq!(timings.read().quantile(0.5), None);
        std::thread::scope(|scope| {
            for millis in [10, 10, 20, 20] {
                let timings = &timings;
                scope.spawn(move || timings.record(Duration::from_millis(millis)));
            }
        });
        let all = timings.read();
        assert_eq!((all.count(), all.sum()), (4, Duration::from_millis(60)));
        assert_eq!(
            [0.5, 0.75].map(|share| all.quantile(share).unwrap().as_micros()),
            [10_000, 17_500]
        );
        timings.record(Duration::from_secs(100));
        assert_eq!(timings.read().since(&all).quantile(0.5), Some(Duration::from_secs(60)));
    }
}
