//! `Limiter::check` beside governor, with string keys.

use std::{hint::black_box, num::NonZeroU32, thread};

use governor::{Quota, RateLimiter};
use tidegate::Limiter;

use crate::measure::{Keys, heap_bytes, medians, nanos_per_call, worst_call};

const CALLS: u64 = 1_000_000;
/// A slow refill keeps every key live, and the burst is more than a run can use. So each call
/// finds its key, is admitted, and writes.
pub(crate) const BURST: u32 = 100_000_000;
pub(crate) const REFILL: &str = "1/min";

pub(crate) fn governor_quota() -> Quota {
    Quota::per_minute(NonZeroU32::MIN).allow_burst(NonZeroU32::new(BURST).expect("not zero"))
}

fn tidegate() -> Limiter {
    let builder = Limiter::builder(REFILL.parse().expect("a rate"));
    builder.burst(BURST.into()).build().expect("valid settings")
}

/// Fills a limiter, and reports its bytes per key and its worst call in milliseconds.
pub(crate) fn fill(count: u64, check: impl Fn(&String) -> bool) -> (f64, f64) {
    let (mut keys, before) = (Keys::new(count, 0), heap_bytes());
    let worst = worst_call(count, |number| check(keys.nth(number)));
    ((heap_bytes() - before) as f64 / count as f64, worst.as_secs_f64() * 1e3)
}

pub(crate) fn timed(
    count: u64,
    threads: u64,
    check: impl Fn(&String) -> bool + Sync,
) -> impl FnMut() -> f64 {
    timed_over(Keys::new(count, 0), threads, check)
}

pub(crate) fn timed_over(
    keys: Keys,
    threads: u64,
    check: impl Fn(&String) -> bool + Sync,
) -> impl FnMut() -> f64 {
    let mut round = 0;
    move || {
        round += threads;
        let on_thread = &|seed| {
            let mut keys = keys.clone().seeded(seed);
            nanos_per_call(CALLS, || check(black_box(keys.next())))
        };
        thread::scope(|scope| {
            let spawn = |thread| scope.spawn(move || on_thread(round + thread));
            let threads: Vec<_> = (0..threads).map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().expect("no panic")).fold(0.0, f64::max)
        })
    }
}

pub(crate) fn run() {
    println!("Limiter::check beside governor, string keys: ns per call, less making the key");
    println!(
        "      keys threads  tidegate  governor  (ratio)  foldhash  (ratio)   bytes/key  worst call, ms"
    );
    for count in [1, 10_000, 1_000_000, 10_000_000] {
        let ours = tidegate();
        let default = RateLimiter::keyed(governor_quota());
        let hasher = foldhash::fast::RandomState::default();
        let folded = RateLimiter::dashmap_with_hasher(governor_quota(), hasher);
        let ours = |key: &String| ours.check(key).is_allowed();
        let default = |key: &String| default.check_key(key).is_ok();
        let folded = |key: &String| folded.check_key(key).is_ok();

        let (their_bytes, their_worst) = fill(count, folded);
        fill(count, default);
        let (bytes, worst) = fill(count, ours);
        for threads in [1, 2] {
            let [making_keys, ours, default, folded] = medians([
                &mut timed(count, threads, |_| true),
                &mut timed(count, threads, ours),
                &mut timed(count, threads, default),
                &mut timed(count, threads, folded),
            ]);
            let [ours, default, folded] = [ours, default, folded].map(|ns| ns - making_keys);
            print!("{count:>10} {threads:>7} {ours:>9.1}");
            print!(
                " {default:>9.1} ({:>5.2}x) {folded:>9.1} ({:>5.2}x)",
                default / ours,
                folded / ours
            );
            if threads == 1 {
                print!("  {bytes:>4.1} vs {their_bytes:<3.0}  {worst:.1} vs {their_worst:.0}");
            }
            println!();
        }
    }
}
