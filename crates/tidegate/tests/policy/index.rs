//! The index over many limits finds what trying every limit finds.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use tidegate::Request;

use crate::engine;

const CONDITIONS: &[&str] = &[
    "path: /",
    "path: /a",
    "path: /a/b",
    "path: /a/*",
    "path: /a/b*",
    "path: /a/b/*",
    "path: '*/b'",
    "path: '/a/{x}'",
    "path: '/{x}/b'",
    "path: [/b, /a/b/c/*]",
    "path: /é/*",
    "path: {regex: b$}",
    "method: GET",
    "method: [get, post]",
    "user: ann",
    "user: 'a*'",
    "user: '*'",
    "ip: 10.0.0.0/8",
    "ip: 10.1.0.0/16",
    "ip: [10.1.1.1, '::/0']",
    "ip: '10.*'",
    "caller: 10.1.0.0/16",
    "caller: ann",
];
const PATHS: &[&str] =
    &["", "/", "/a", "/A/b", "/a/bc", "/a/b/c", "/b", "/a/../b", "/a%2Fb", "/É/x"];

fn matchers() -> impl Strategy<Value = String> {
    let matcher = prop::collection::vec(select(CONDITIONS), 0..3).prop_map(|mut conditions| {
        conditions.dedup_by_key(|condition| condition.split(':').next());
        format!("{{{}}}", conditions.join(", "))
    });
    prop::collection::vec(matcher, 1..3).prop_map(|any_of| any_of.join(", "))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_limits_charged_are_those_that_explain_names(
        limits in prop::collection::vec(matchers(), 5..25),
        requests in prop::collection::vec((
            select(PATHS),
            select(&["", "GET", "post"][..]),
            select(&["", "ann", "al", "bo"][..]),
            select(&["", "10.1.1.1", "10.2.0.1", "192.0.2.1", "2001:db8::1"][..]),
        ), 30),
    ) {
        let limit = |(nth, any_of)| format!("{{name: l{nth}, rate: 1000/s, match: [{any_of}]}}");
        let limits: Vec<_> = limits.iter().enumerate().map(limit).collect();
        let (engine, _) = engine(&format!("attributes: {{caller: {{from: [user, ip]}}}}\nlimits: [{}]", limits.join(", ")));
        for (path, method, user, ip) in requests {
            let request = Request::from_iter([("path", path), ("method", method), ("user", user), ("ip", ip)]);
            let tried = engine.explain(&request).unwrap().limits.into_iter().filter(|limit| limit.applies);
            let found = engine.check(&request).unwrap();
            let found: Vec<_> = found.limits().map(|(name, _)| name).collect();
            assert_eq!(found, tried.map(|limit| limit.name).collect::<Vec<_>>());
        }
    }
}
