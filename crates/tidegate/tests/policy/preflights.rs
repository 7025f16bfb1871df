//! A CORS preflight spends nothing of its client's quota, and is no way around a limit or a ban.

use std::time::Duration;

use tidegate::{Engine, Request, http::HttpRequest, operate::Effect};

use crate::{engine, head};

const PREFLIGHT: [(&str, &str); 2] =
    [("origin", "https://app.example"), ("access-control-request-method", "PUT")];

fn status(engine: &Engine, peer: &str, line: &str, more: &[(&str, &str)]) -> u16 {
    let head = head(line, &[&PREFLIGHT, more].concat());
    engine.check_http(&HttpRequest::from_client(&head, peer.parse().unwrap())).unwrap().status()
}

fn preflights_that_pass(engine: &Engine, peer: &str, more: &[(&str, &str)]) -> usize {
    (0..100).filter(|_| status(engine, peer, "OPTIONS /", more) == 200).count()
}

#[test]
fn each_address_gets_five_times_the_limit_apart_from_its_quota() {
    for limit in [
        "key: ip, rate: 2/h",
        "key: ip, rate: 2/day",
        "key: ip, rate: 2/h, algorithm: sliding_log",
        "key: ip, concurrency: 2",
        "key: header.x-user, rate: 2/h",
        "key: header.x-user, on_missing: deny, rate: 2/h",
        "key: header.x-user, on_missing: shared, rate: 2/h",
        "key: ip, rate: 1/h, overrides: [{match: {header.x-user: ann}, rate: 2/h}]",
    ] {
        let (engine, _) = engine(&format!("limits: [{{name: l, {limit}}}]"));
        for peer in ["192.0.2.1", "192.0.2.2"] {
            assert_eq!(preflights_that_pass(&engine, peer, &[]), 10, "{limit}");
        }
        for _ in 0..2 {
            assert_eq!(status(&engine, "192.0.2.1", "PUT /", &[("x-user", "ann")]), 200, "{limit}");
        }
    }
}

#[test]
fn a_request_that_only_looks_like_one_is_charged() {
    let (engine, _) = engine("limits: [{name: l, key: ip, rate: 2/h}]");
    assert_eq!(preflights_that_pass(&engine, "192.0.2.1", &[("cookie", "a=1")]), 2);
    assert_eq!(preflights_that_pass(&engine, "192.0.2.2", &[("x-api-key", "a")]), 2);
}

#[test]
fn users_behind_an_unlisted_balancer_do_not_share_their_preflights() {
    let (engine, _) = engine("limits: [{name: l, key: header.x-user, rate: 2/h}]");
    for client in ["192.0.2.1", "192.0.2.2"] {
        assert_eq!(preflights_that_pass(&engine, "10.0.0.1", &[("x-forwarded-for", client)]), 10);
    }
    let passes = |nth: &u32| {
        let forged = std::net::Ipv4Addr::from(0x0b00_0000 + nth).to_string();
        status(&engine, "10.0.0.2", "OPTIONS /", &[("x-real-ip", &forged)]) == 200
    };
    assert!((0..20_000).filter(passes).count() <= 1_024 * 10);
}

#[test]
fn a_reset_reaches_them() {
    for key in ["ip", "bearer"] {
        let (engine, _) = engine(&format!("limits: [{{name: l, key: {key}, rate: 2/h}}]"));
        assert_eq!(preflights_that_pass(&engine, "192.0.2.1", &[]), 10);
        let key =
            &engine.admin().keys_of(&Request::new().with("ip", "192.0.2.1").only("l")).unwrap()[0];
        pollster::block_on(engine.admin().reset(key)).unwrap();
        assert_eq!(preflights_that_pass(&engine, "192.0.2.1", &[]), 10);
    }
}

#[test]
fn bans_hold() {
    let (engine, _) =
        engine("limits: [{name: l, key: ip, rate: 1/h, ban: {after: 1, within: 1h, for: 1h}}]");
    let key = &engine.admin().keys_of(&Request::new().with("ip", "192.0.2.1")).unwrap()[0];
    pollster::block_on(engine.admin().set_control(key, Effect::Ban, Duration::from_secs(60)))
        .unwrap();
    assert_eq!([(); 2].map(|()| status(&engine, "192.0.2.2", "PUT /", &[])), [200, 429]);
    let passed = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
        .map(|peer| preflights_that_pass(&engine, peer, &[]));
    assert_eq!(passed, [0, 0, 5]);
    assert_eq!(status(&engine, "192.0.2.3", "PUT /", &[]), 200, "a refused preflight is no strike");
}

crate::stores::on_every_store!(
    each_address_gets_five_times_the_limit_apart_from_its_quota,
    a_request_that_only_looks_like_one_is_charged,
    users_behind_an_unlisted_balancer_do_not_share_their_preflights,
    a_reset_reaches_them,
    bans_hold,
);
