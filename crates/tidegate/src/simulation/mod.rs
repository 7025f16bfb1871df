//! A fleet on virtual time, under random policies, requests and faults.
//!
//! Everything follows from one seed. `TIDEGATE_SEEDS=17..18 cargo test -p tidegate --lib simulation` replays
//! seed 17, and a longer range makes a longer run. A new setting or action joins `policies.rs` or `run/`.

#![allow(clippy::unwrap_used, reason = "it is a test")]

mod audit;
mod cases;
pub(crate) mod counters;
mod outages;
mod policies;
mod run;
mod store;

use std::{ops::Range, panic::catch_unwind};

const SEEDS_IN_CI: Range<u64> = 0..2_000;
/// In this one, a reload moves a limit from the node to the fleet while a request waits.
const SEEDS_THAT_FOUND_BUGS: [u64; 1] = [454_724];
/// A thread stops after this many, so that a bug which most seeds meet does not flood the output.
const MAX_FAILURES: usize = 5;

/// SplitMix64, so that a seed means the same whatever version of a crate is installed.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }

    fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }
}

#[test]
fn a_fleet_keeps_its_promises() {
    let seeds = std::env::var("TIDEGATE_SEEDS").map_or(SEEDS_IN_CI, |range| {
        let (first, end) = range.split_once("..").expect("write TIDEGATE_SEEDS as FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let fails = |seed: &u64| catch_unwind(|| run::run(*seed)).is_err();
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let start = |thread| {
            let own = seeds.clone().chain(SEEDS_THAT_FOUND_BUGS).skip(thread).step_by(threads);
            scope.spawn(move || own.filter(fails).take(MAX_FAILURES).collect::<Vec<_>>())
        };
        let running: Vec<_> = (0..threads).map(start).collect();
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    if let Some(first) = failed.first() {
        panic!(
            "seeds {failed:?} failed. Replay the first with TIDEGATE_SEEDS={first}..{}",
            first + 1
        );
    }
}
