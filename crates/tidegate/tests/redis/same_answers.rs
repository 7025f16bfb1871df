//! Random policies and requests get the same answers in memory, on one Redis and on a Cluster.

use std::time::Duration;

use proptest::{
    prelude::*,
    sample::select,
    test_runner::{RngSeed, TestRunner},
};
use tidegate::{Algorithm, Engine, Request};
use tidegate_testkit::{Cluster, Flavour, Redis};

use crate::{clock, settings};

fn policies() -> impl Strategy<Value = String> {
    let limit = (
        select(&Algorithm::ALL[..]),
        select(&["", "key: user,", "key: team,", "key: [user, team],"][..]),
        (0..12, select(&["s", "3s"][..])),
        select(
            &[
                "",
                "",
                "",
                "shadow: true",
                "cost: 1",
                "sync: local",
                "overrides: [{match: {path: /b}, unlimited: true}]",
            ][..],
        ),
    );
    prop::collection::vec(limit, 1..5).prop_map(|limits| {
        let limits = limits.iter().enumerate().map(|(nth, (algorithm, key, (count, period), extra))| {
            let faster = format!("overrides: [{{match: {{path: /b}}, rate: {}/{period}}}]", count + 3);
            let extra = if extra.is_empty() && nth == 0 { &faster } else { *extra };
            format!("{{name: l{nth}, algorithm: {algorithm}, {key} rate: {count}/{period}, {extra}}}")
        });
        format!("limits: [{}]", limits.collect::<Vec<_>>().join(", "))
    })
}

fn answer(engine: &Engine, request: &Request<'_>) -> String {
    let decision = engine.check(request).unwrap();
    let mut headers = http::HeaderMap::new();
    decision.write_headers(&mut headers);
    let limits = decision.limits().map(|(name, verdict)| {
        (name, verdict.remaining(), verdict.retry_after(), verdict.reset_after())
    });
    format!("{decision:?} {:?} {headers:?}", limits.collect::<Vec<_>>())
}

fn assert_same_answers_as_in_memory(url: &str) {
    let config = ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Default::default()
    };
    let step = (0..300u64, 0..3u8, 0..2u8, select(&["/a", "/b"][..]), 0..4u64);
    let cases = ([policies(), policies()], prop::collection::vec(step, 60));
    let result = TestRunner::new(config).run(&cases, |([first, second], steps)| {
        let clock = clock();
        let builder = || Engine::builder(first.parse().unwrap()).clock(&clock);
        let engines = [builder(), builder().redis(settings(url).always_ask())]
            .map(|builder| builder.build().unwrap());
        engines[1].delete_redis_keys().unwrap();
        for (nth, (gap, user, team, path, cost)) in steps.into_iter().enumerate() {
            // A counter that is local is another counter than the one in Redis.
            if nth == 40 && !(first.clone() + &second).contains("sync") {
                engines.iter().for_each(|engine| engine.reload(second.parse().unwrap()).unwrap());
            }
            clock.advance(Duration::from_millis(gap));
            let request = Request::from_iter([
                ("user", format!("u{user}")),
                ("team", format!("t{team}")),
                ("path", path.into()),
            ])
            .cost(cost);
            prop_assert_eq!(
                answer(&engines[0], &request),
                answer(&engines[1], &request),
                "step {}",
                nth
            );
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn on_redis_7() {
    assert_same_answers_as_in_memory(&Redis::start().url());
}

#[test]
fn on_redis_8_cluster() {
    assert_same_answers_as_in_memory(&Cluster::start(Flavour::Redis8).url());
}
