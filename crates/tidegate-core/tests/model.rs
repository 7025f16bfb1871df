//! Holds every algorithm equal to a naive model that keeps everything and is written straight from
//! the definitions.

#![allow(clippy::unwrap_used)]

use proptest::{prelude::*, test_runner::RngSeed};
use tidegate_core::{
    Algorithm, Ask, MAX_COUNT, MAX_PERIOD, MAX_TIME, Micros, Quota, Retry, Rule, SECOND, State,
};

const YEAR: Micros = 365 * 86_400 * SECOND;

#[derive(Clone, Debug)]
struct Setup {
    algorithm: Algorithm,
    count: u64,
    period: Micros,
    burst: u64,
    queue: Option<u64>,
    max_wait: Option<Micros>,
    slices: u64,
}

impl Setup {
    fn rule(&self) -> Rule {
        let mut quota = Quota::new(format!("{}/{}us", self.count, self.period).parse().unwrap());
        quota.algorithm = Some(self.algorithm);
        quota.burst = (self.algorithm == Algorithm::TokenBucket).then_some(self.burst);
        quota.slices = (self.algorithm == Algorithm::SlidingWindow).then_some(self.slices);
        if self.algorithm.is_bucket() {
            (quota.queue, quota.max_wait) = (self.queue, self.max_wait);
        }
        quota.rule().unwrap()
    }

    fn capacity(&self) -> u64 {
        match self.algorithm {
            Algorithm::TokenBucket => self.burst,
            Algorithm::LeakyBucket => 1,
            _ => self.count,
        }
    }
}

/// Every admitted request. Amounts are fractions over the period.
struct Model {
    setup: Setup,
    admitted: Vec<(i128, i128)>,
}

impl Model {
    fn available(&self, now: i128) -> i128 {
        let Setup { count, period, slices, .. } = self.setup;
        let (count, period, slices) = (count as i128, period as i128, slices as i128);
        let full = self.setup.capacity() as i128 * period;
        if self.setup.algorithm.is_bucket() {
            let (mut tokens, mut last) = (full, 0);
            for &(at, cost) in self.admitted.iter().chain([&(now, 0)]) {
                tokens = full.min(tokens.saturating_add((at - last).saturating_mul(count)));
                tokens -= cost * period;
                last = at;
            }
            return tokens;
        }
        let weight = |at: i128| match self.setup.algorithm {
            Algorithm::FixedWindow if at / period == now / period => period,
            Algorithm::SlidingLog if at > now - period => period,
            Algorithm::SlidingWindow => match now * slices / period - at * slices / period {
                age if age < slices => period,
                age if age == slices => period - now * slices % period,
                _ => 0,
            },
            _ => 0,
        };
        full - self.admitted.iter().map(|&(at, cost)| cost * weight(at)).sum::<i128>()
    }

    fn fits(&self, now: i128, cost: u64) -> bool {
        let Setup { algorithm, count, period, queue, mut max_wait, .. } = self.setup;
        let debt = cost.max(1) as i128 * period as i128 - self.available(now);
        if algorithm == Algorithm::LeakyBucket && queue.is_none() && max_wait.is_none() {
            max_wait = Some(5 * SECOND);
        }
        debt <= 0
            || algorithm.is_bucket()
                && (queue.is_some() || max_wait.is_some())
                && debt <= queue.unwrap_or(MAX_COUNT) as i128 * period as i128
                && max_wait.is_none_or(|wait| debt <= wait as i128 * count as i128)
    }

    fn remaining(&self, now: i128) -> u64 {
        (self.available(now).max(0) / self.setup.period as i128) as u64
    }
}

/// `wait` is exactly the first time that `holds`. A wait beyond 64 bits saturates.
fn assert_first(what: &str, now: Micros, wait: Micros, holds: impl Fn(i128) -> bool) {
    let then = now as i128 + wait as i128;
    assert!(wait == Micros::MAX || holds(then), "{what} does not hold after {wait}");
    assert!(wait == 0 || !holds(then - 1), "{what} holds before {wait}");
}

fn counts() -> impl Strategy<Value = u64> {
    prop_oneof![
        4 => 1..20u64,
        2 => 1..10_000_000u64,
        1 => Just(1_000_000_000_000),
        1 => MAX_COUNT - 9..=MAX_COUNT,
    ]
}

fn setups() -> impl Strategy<Value = Setup> {
    let periods = prop_oneof![1_000..1_100u64, Just(SECOND), 1_000..=YEAR, Just(MAX_PERIOD)];
    let waits = prop_oneof![0..10 * SECOND, 0..=MAX_PERIOD];
    (
        prop::sample::select(&Algorithm::ALL[..]),
        (counts(), periods, counts()),
        (prop::option::of(counts()), prop::option::of(waits)),
        prop_oneof![1..12u64, Just(1_000)],
    )
        .prop_map(|(algorithm, (count, period, burst), (queue, max_wait), slices)| Setup {
            algorithm,
            count,
            period,
            burst,
            queue,
            max_wait,
            slices,
        })
}

/// Gaps and costs in thousandths of the period and the capacity, so that every setup gets busy.
fn steps() -> impl Strategy<Value = Vec<(u64, u64, u64)>> {
    let gap = prop_oneof![3 => Just(0), 6 => 0..120u64, 1 => 0..2_500u64];
    let cost = prop_oneof![3 => Just(0), 4 => 0..250u64, 1 => 0..1_300u64];
    prop::collection::vec((gap, cost, 0..3u64), 1..80)
}

fn timeline(setup: &Setup, start: Micros, steps: &[(u64, u64, u64)]) -> Vec<(Micros, u64)> {
    let mut now = start;
    let step = |&(gap, cost, jitter): &(u64, u64, u64)| {
        now = MAX_TIME.min(now + setup.period * gap / 1_000 + jitter / 2);
        (now, setup.capacity() * cost / 1_000 + jitter)
    };
    steps.iter().map(step).collect()
}

fn starts() -> impl Strategy<Value = Micros> {
    prop_oneof![Just(0), 57 * YEAR..58 * YEAR, MAX_TIME - YEAR..MAX_TIME]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1_500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn decisions_and_waits_equal_the_model(setup in setups(), start in starts(), steps in steps()) {
        let (rule, mut state) = (setup.rule(), State::default());
        let mut model = Model { setup: setup.clone(), admitted: Vec::new() };
        let full = setup.capacity() as i128 * setup.period as i128;
        for (now, cost) in timeline(&setup, start, &steps) {
            let fits = rule.fits(&state, now, cost);
            assert_eq!(fits, model.fits(now.into(), cost));
            if fits {
                rule.charge(&mut state, now, cost, |_| true);
                model.admitted.push((now.into(), cost.into()));
            }
            if let State::Word(word) = state {
                assert_eq!(word >> State::WORD_BITS, 0);
            }

            let outcome = rule.outcome(&state, now, (!fits).then_some(cost));
            assert_eq!(outcome.remaining(), model.remaining(now.into()));
            assert_eq!(rule.is_idle(&state, now), model.available(now.into()) == full);
            assert_first("whole", now, outcome.reset_after(), |t| model.available(t) == full);
            assert_first("out of debt", now, outcome.delay(), |t| model.available(t) >= 0);
            let more = setup.capacity().min(outcome.remaining() + 1);
            assert_first("more", now, outcome.more_after(), |t| model.remaining(t) >= more);
            match outcome.retry() {
                None => assert!(fits),
                Some(Retry::Never) => {
                    assert!(!Model { setup: setup.clone(), admitted: Vec::new() }.fits(0, cost));
                }
                Some(Retry::After(wait)) => {
                    assert_first("retry", now, wait, |t| model.fits(t, cost));
                    if now.saturating_add(wait) <= MAX_TIME {
                        assert!(rule.fits(&state, now + wait, cost));
                        assert!(!rule.fits(&state, now + wait - 1, cost));
                    }
                }
            }
        }
    }

    #[test]
    fn a_lack_of_memory_never_admits_more(
        setup in setups(),
        start in starts(),
        steps in steps(),
        budget in 0..400usize,
    ) {
        let (rule, mut state) = (setup.rule(), State::default());
        let mut model = Model { setup: setup.clone(), admitted: Vec::new() };
        for (now, cost) in timeline(&setup, start, &steps) {
            if rule.fits(&state, now, cost) {
                assert!(model.fits(now.into(), cost));
                let room = budget - state.heap_bytes();
                rule.charge(&mut state, now, cost, |bytes| bytes <= room);
                model.admitted.push((now.into(), cost.into()));
                assert!(state.heap_bytes() <= budget);
            }
        }
    }

    #[test]
    fn a_refund_never_leaves_more_than_if_the_charge_had_not_been_made(
        setup in setups(),
        start in starts(),
        steps in steps(),
    ) {
        let (rule, mut state) = (setup.rule(), State::default());
        let mut model = Model { setup: setup.clone(), admitted: Vec::new() };
        let mut receipts = Vec::new();
        for (step, (now, cost)) in timeline(&setup, start, &steps).into_iter().enumerate() {
            if step % 3 == 2 && !receipts.is_empty() {
                let nth = step % receipts.len();
                rule.refund(&mut state, now, model.admitted.remove(nth).1 as u64, receipts.remove(nth));
            } else if cost > 0 && rule.decide(&mut state, now, Ask::charge(cost), |_| true).fits() {
                model.admitted.push((now.into(), cost.into()));
                receipts.push(rule.receipt(&state, now));
            }
            let (ours, ideal) = (rule.outcome(&state, now, None).remaining(), model.remaining(now.into()));
            assert!(ours == ideal || ours < ideal && setup.algorithm.is_bucket());
        }
    }

    #[test]
    fn shards_sum_to_the_whole(setup in setups(), shards in 1..40u64) {
        let mut quota = Quota::new(format!("{}/{}us", setup.count, setup.period).parse().unwrap());
        quota.algorithm = Some(setup.algorithm);
        let whole = quota.rule().unwrap().capacity();
        assert_eq!((0..shards).map(|index| quota.shard(index, shards).capacity()).sum::<u64>(), whole);
        assert_eq!(quota.node_share(shards, 0).capacity(), (whole / shards).max(1));
    }

    #[test]
    fn a_new_rate_keeps_what_was_used(
        old in setups(),
        new in setups(),
        start in starts(),
        steps in steps(),
    ) {
        let plain = |setup| {
            Setup { algorithm: Algorithm::TokenBucket, queue: None, max_wait: None, ..setup }
        };
        let (old, new) = (plain(old), plain(new));
        let (rule, mut state, mut end) = (old.rule(), State::default(), start);
        for (now, cost) in timeline(&old, start, &steps) {
            if rule.fits(&state, now, cost) {
                rule.charge(&mut state, now, cost, |_| true);
            }
            end = now;
        }
        let used = rule.used(&state, end);
        let mut restated = state.clone();
        if new.rule().adopt(&rule, &mut restated, end) == tidegate_core::Adoption::Converted {
            assert_eq!(new.rule().used(&restated, end), used);
        } else {
            // The key is told when the old rate will have brought it within the new burst.
            assert!(used > new.burst);
            let wait = new.rule().outcome(&restated, end, Some(1)).more_after();
            if wait < tidegate_core::MAX_PERIOD {
                new.rule().adopt(&rule, &mut state, end + wait);
                assert!(new.rule().fits(&state, end + wait, 1));
            }
        }
    }
}

#[test]
fn a_logs_memory_follows_its_hits_down_as_well_as_up() {
    let mut quota = Quota::new("1000000000/min".parse().unwrap());
    quota.algorithm = Some(Algorithm::SlidingLog);
    let (rule, mut state) = (quota.rule().unwrap(), State::default());
    for now in 0..10_000 {
        rule.charge(&mut state, now, 1, |_| true);
    }
    assert!((160_000..330_000).contains(&state.heap_bytes()));
    for now in [50 * SECOND, 100 * SECOND] {
        rule.charge(&mut state, now, 1, |_| true);
    }
    assert_eq!(rule.used(&state, 100 * SECOND), 2);
    assert!(state.heap_bytes() < 300);
}
