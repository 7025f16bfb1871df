//! Threads racing on overlapping limits admit exactly what fits.

use std::thread;

use tidegate::{Algorithm, Limiter, ManualClock, Request};

use crate::engine;

const THREADS: usize = 8;

pub(crate) fn on_threads<T: Send>(run: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (barrier, run) = (&std::sync::Barrier::new(THREADS), &run);
    thread::scope(|scope| {
        let start = |thread| {
            scope.spawn(move || {
                barrier.wait();
                run(thread)
            })
        };
        let threads: Vec<_> = (0..THREADS).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_limiter_admits_exactly_its_burst_for_every_key() {
    let limiter =
        Limiter::builder("3/h".parse().unwrap()).clock(&ManualClock::default()).build().unwrap();
    let admitted =
        on_threads(|_| (0..20_000).filter(|key| limiter.check(key).is_allowed()).count());
    assert_eq!(admitted.iter().sum::<usize>(), 3 * 20_000);
}

#[test]
fn overlapping_limits_are_charged_together_or_not_at_all() {
    for algorithm in
        Algorithm::ALL.into_iter().filter(|algorithm| *algorithm != Algorithm::LeakyBucket)
    {
        let (engine, _) = engine(&format!(
            "limits:
              - {{name: user, key: user, rate: 400/h, algorithm: {algorithm}}}
              - {{name: team, key: team, rate: 500/h, algorithm: {algorithm}}}
              - {{name: total, rate: 2400/h, algorithm: {algorithm}}}"
        ));
        let check = |attributes: &[(&'static str, usize)], cost| {
            let request = Request::from_iter(
                attributes.iter().map(|(name, number)| (*name, number.to_string())),
            );
            engine.check(&request.cost(cost)).unwrap()
        };
        let pairs = |thread| (0..2_000).map(move |nth| ((nth + thread) % 7, nth % 5));
        let admitted = on_threads(|thread| {
            let passes =
                |&(user, team): &_| check(&[("user", user), ("team", team)], 1).is_allowed();
            pairs(thread).filter(passes).collect::<Vec<_>>()
        })
        .concat();

        assert_eq!(admitted.len(), 2_400, "{algorithm}");
        let remaining = |(name, number): (&str, usize)| {
            let request = Request::new().with(name, number.to_string()).only(name).cost(0);
            engine.check(&request).unwrap().remaining().unwrap() as usize
        };
        for user in 0..7 {
            assert_eq!(
                remaining(("user", user)) + admitted.iter().filter(|pair| pair.0 == user).count(),
                400
            );
        }
        for team in 0..5 {
            assert_eq!(
                remaining(("team", team)) + admitted.iter().filter(|pair| pair.1 == team).count(),
                500
            );
        }
    }
}

#[test]
fn reloading_under_load_refills_nothing() {
    let policy =
        |thread: usize| format!("limits: [{{name: l, rate: {}/h, burst: 5000}}]", thread + 1);
    let (engine, _) = engine(&policy(0));
    let admitted = on_threads(|thread| {
        let passes = |nth: &usize| {
            if nth.is_multiple_of(100) {
                engine.reload(policy(thread).parse().unwrap()).unwrap();
            }
            engine.check(&Request::new()).unwrap().is_allowed()
        };
        (0..1_000).filter(passes).count()
    });
    assert_eq!(admitted.iter().sum::<usize>(), 5_000);
}

#[test]
fn a_malformed_request_in_a_batch_charges_none_of_it() {
    let (engine, _) = engine("limits: [{name: all, rate: 5/h}, {name: ip, key: ip, rate: 5/h}]");
    let batch = [Request::new(), Request::new().with("ip", "nowhere")];
    assert_eq!(engine.submit_each(batch.iter().zip(std::iter::repeat(false))).unwrap_err().0, 1);
    assert_eq!(engine.check(&Request::new()).unwrap().remaining(), Some(4));
}

#[test]
fn a_shadow_limit_reports_what_it_would_have_refused() {
    let (engine, _) = engine("limits: [{name: trial, rate: 2/h, shadow: true}]");
    assert!((0..5).all(|_| engine.check(&Request::new()).unwrap().limit().is_none()));
    assert_eq!(engine.stats().limits[0].shadow_refused, 3);
}

crate::stores::on_every_store!(
    overlapping_limits_are_charged_together_or_not_at_all,
    reloading_under_load_refills_nothing,
    a_malformed_request_in_a_batch_charges_none_of_it,
    a_shadow_limit_reports_what_it_would_have_refused,
);
