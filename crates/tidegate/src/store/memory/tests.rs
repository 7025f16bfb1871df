use tidegate_core::{Algorithm, Quota, SECOND};

use super::*;
use crate::Key;

const START: Micros = 1_800_000_000 * SECOND;
const MIB: usize = 1 << 20;

struct Fixture {
    store: MemoryStore,
    rule: KnownRule,
    fingerprinter: Fingerprinter,
}

impl Fixture {
    fn new(rate: &str, algorithm: Algorithm, max_memory: usize) -> Self {
        let mut quota = Quota::new(rate.parse().unwrap());
        quota.algorithm = Some(algorithm);
        let (store, rule) = MemoryStore::for_one_rule(max_memory, quota.rule().unwrap());
        Self { store, rule, fingerprinter: Fingerprinter::random() }
    }

    fn admits(&self, key: impl Key, now: Micros) -> bool {
        let key = key.with_bytes(|bytes| self.fingerprinter.of(bytes));
        self.store.charge(key, &self.rule, Ask::charge(1), now).fits()
    }
}

#[test]
fn time_that_steps_back_frees_nothing() {
    for algorithm in Algorithm::ALL {
        let limit = Fixture::new("1/min", algorithm, MIB);
        assert!(limit.admits("a", START));
        for now in [START - 3_600 * SECOND, START - 1, 0, START, START + SECOND] {
            assert!(!limit.admits("a", now), "{algorithm} at {now}");
        }
    }
}

#[test]
fn no_counter_is_lost_while_the_table_grows() {
    let limit = Fixture::new("1/h", Algorithm::TokenBucket, 64 * MIB);
    assert!((0..200_000).all(|key| limit.admits(key, START)));
    assert!((0..200_000).all(|key| !limit.admits(key, START)));
    let usage = limit.store.usage();
    assert_eq!((usage.keys, usage.evictions), (200_000, 0));
    assert!(usage.bytes <= 32 * 200_000, "{usage:?}");
}

#[test]
fn idle_keys_are_reclaimed_by_calls_for_other_keys() {
    for algorithm in Algorithm::ALL {
        let limit = Fixture::new("50/s", algorithm, 64 * MIB);
        for now in [START, START + SECOND / 5] {
            assert!((0..20_000).all(|key| limit.admits(key, now)));
        }
        assert!(limit.store.usage().bytes > 24 * 10_000);
        for tick in 0..MIN_SHARDS as u64 {
            limit.admits("other", START + 10 * SECOND + tick * SWEEP_EVERY);
        }
        let usage = limit.store.usage();
        assert!(usage.keys == 1 && usage.bytes < 1_000, "{algorithm}: {usage:?}");
    }
}

#[test]
fn a_flood_stays_under_the_cap_frees_no_exhausted_key_and_locks_nobody_out() {
    for (rate, algorithm) in [
        ("3/h", Algorithm::TokenBucket),
        ("1/h", Algorithm::FixedWindow),
        ("3/h", Algorithm::SlidingLog),
    ] {
        let limit = Fixture::new(rate, algorithm, MIB);
        for abuser in 0..100 {
            while limit.admits(("abuser", abuser), START) {}
        }
        assert!((0..200_000).all(|key| limit.admits(key, START + key)));

        let usage = limit.store.usage();
        assert!(usage.bytes <= MIB && usage.evictions > 150_000, "{algorithm}: {usage:?}");
        assert!((0..100).all(|abuser| !limit.admits(("abuser", abuser), START + SECOND)));
        let admitted = (0..10).filter(|_| limit.admits("newcomer", START + SECOND)).count();
        assert_eq!(admitted as u64, limit.rule.rule.capacity());
    }
}

#[test]
fn sliding_logs_share_the_cap_and_stay_within_their_limit() {
    let limit = Fixture::new("500/h", Algorithm::SlidingLog, MIB);
    let admitted = (0..300_000).filter(|tick| limit.admits(tick % 500, START + tick)).count();
    assert_eq!(admitted, 500 * 500);
    let usage = limit.store.usage();
    assert!((MIB / 2..=MIB).contains(&usage.bytes) && usage.evictions == 0, "{usage:?}");
}

#[test]
fn a_flood_evicts_no_live_permit() {
    let flood = Fixture::new("1/h", Algorithm::TokenBucket, MIB);
    let permits =
        flood.store.register(&Quota::permits(1_000, 3_600 * SECOND).rule().unwrap()).unwrap();
    let take = |key: u32, now| {
        let key = ("permit", key).with_bytes(|bytes| flood.fingerprinter.of(bytes));
        flood.store.charge(key, &permits, Ask::charge(1), now).remaining()
    };
    assert!((0..100).all(|key| take(key, START) == 999));
    assert!((0..200_000).all(|key| flood.admits(key, START)));
    assert!((0..100).all(|key| take(key, START + 1) == 998));
}
