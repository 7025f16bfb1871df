//! What tenants get over time.

use std::time::Duration;

use super::traffic::{Served, Tenant, Traffic};

const WEIGHTS: &str = "fair_by: tenant, overrides: [{match: {tenant: b}, weight: 2}, {match: {tenant: c}, weight: 4}]";
const UNLOADED_P99: Duration = Duration::from_millis(44);
const PLENTY: usize = 100_000;

#[track_caller]
fn assert_shares(got: impl Iterator<Item = f64>, weights: &[f64]) {
    let got: Vec<_> = got.collect();
    let (all, all_weights) = (got.iter().sum::<f64>(), weights.iter().sum::<f64>());
    for (one, weight) in got.iter().zip(weights) {
        assert!(
            (one / all / (weight / all_weights) - 1.0).abs() <= 0.05,
            "{got:?} for weights of {weights:?}"
        );
    }
}

fn work(served: &[Served]) -> impl Iterator<Item = f64> {
    served.iter().map(|served| served.work.as_secs_f64())
}

#[test]
fn tenants_under_their_share_do_not_feel_a_flood() {
    // The backend serves 400 a second, and so does the rate.
    let limits = [
        ("concurrency: auto", 16, &[1, 16, 100][..]),
        ("concurrency: 16", 16, &[16]),
        ("rate: 400/s, burst: 10", PLENTY, &[16]),
    ];
    for (limit, workers, floods) in limits {
        for &floods in floods {
            let fair_share = 400.0 / f64::from(floods + 10);
            let light = (0..10).map(|nth| Tenant::new(nth, fair_share / 2.0, 40));
            let heavy = (0..floods)
                .map(|nth| Tenant::new(format!("flood {nth}"), 1_600.0 / f64::from(floods), 40));
            let (tenants, mut traffic) = (
                light.chain(heavy).collect::<Vec<_>>(),
                Traffic::new(&format!("{limit}, fair_by: tenant"), workers),
            );
            traffic.run(&tenants, 5);
            let served = traffic.run(&tenants, 10);
            let mut latencies: Vec<_> =
                served[..10].iter().flat_map(|served| served.latencies.clone()).collect();
            latencies.sort();
            let (lost, p99) = (
                served[..10].iter().map(|served| served.lost).sum::<usize>(),
                latencies[latencies.len() * 99 / 100],
            );
            let busy = work(&served).sum::<f64>() / 10.0 / 16.0;
            assert!(
                lost == 0 && p99 <= UNLOADED_P99.mul_f64(2.5) && busy >= 0.95,
                "{limit}, {floods}: {lost} lost, {p99:?}, {busy}"
            );
        }
    }
}

#[test]
fn backlogged_tenants_share_the_backends_time_by_their_weights() {
    for [a, b, c] in [[1_000, 10, 10], [10, 10, 1_000]] {
        let tenants = [("a", a), ("b", b), ("c", c)]
            .map(|(name, millis)| Tenant::new(name, 8_000.0 / millis as f64, millis));
        let mut traffic = Traffic::new(&format!("concurrency: 7, {WEIGHTS}"), 7);
        assert_shares(work(&traffic.run(&tenants, 40)), &[1.0, 2.0, 4.0]);
    }
}

#[test]
fn under_auto_the_wait_at_the_backend_is_no_part_of_a_share() {
    let tenants = [("a", 1_000), ("b", 10), ("c", 10)]
        .map(|(name, millis)| Tenant::new(name, 5_000.0 / millis as f64, millis));
    let mut traffic = Traffic::new(&format!("concurrency: auto, {WEIGHTS}"), 7);
    traffic.run(&tenants, 30);
    assert_shares(work(&traffic.run(&tenants, 40)), &[1.0, 2.0, 4.0]);
}

#[test]
fn auto_keeps_the_backend_busy_beside_a_flood_of_slow_requests() {
    for workers in [4, 16] {
        let tenants = |flood: f64| {
            let size = workers as f64;
            [Tenant::new("a", 0.75 * size, 100), Tenant::new("slow", flood * size, 2_000)]
        };
        let mut traffic = Traffic::new("concurrency: auto, fair_by: tenant", workers);
        traffic.run(&tenants(0.001), 20);
        traffic.run(&tenants(2.0), 100);
        let served = traffic.run(&tenants(2.0), 120);
        let busy = work(&served).sum::<f64>() / 120.0 / workers as f64;
        assert!(served[0].lost == 0 && busy >= 0.95, "{workers}: {} lost, {busy}", served[0].lost);
    }
}

#[test]
fn backlogged_tenants_share_a_rate_by_their_settled_costs() {
    for costs in [[100, 1, 1], [1, 1, 100]] {
        let tenant = |nth: usize| Tenant {
            real_cost: costs[nth],
            ..Tenant::new(["a", "b", "c"][nth], 200.0, 5)
        };
        let (tenants, mut traffic) =
            ([0, 1, 2].map(tenant), Traffic::new(&format!("rate: 200/s, {WEIGHTS}"), PLENTY));
        traffic.run(&tenants, 10);
        let served = traffic.run(&tenants, 40);
        let spent = || {
            served
                .iter()
                .zip(costs)
                .map(|(served, cost)| served.latencies.len() as f64 * cost as f64)
        };
        assert_shares(spent(), &[1.0, 2.0, 4.0]);
        assert!((0.97..1.03).contains(&(spent().sum::<f64>() / 40.0 / 200.0)));
    }
}

#[test]
fn one_tenant_may_have_it_all_and_idleness_earns_no_credit() {
    let mut traffic = Traffic::new("concurrency: 10, fair_by: tenant", 10);
    let alone = traffic.run(&[Tenant::new("a", 1_500.0, 20), Tenant::new("b", 0.01, 20)], 6);
    assert!(alone[0].work.as_secs_f64() > 0.99 * 10.0 * 6.0);
    let both = traffic.run(&[Tenant::new("a", 1_500.0, 20), Tenant::new("b", 1_500.0, 20)], 2);
    assert_shares(work(&both), &[1.0, 1.0]);
}

#[test]
fn under_lasting_overload_no_request_is_started_after_its_client_has_given_up() {
    for queue in [
        "queue: 10000",
        "queue: 200",
        "max_wait: 30s",
        "fair_by: tenant",
        "fair_by: tenant, max_wait: 30s",
    ] {
        let tenants = [Tenant { timeout: Duration::from_secs(1), ..Tenant::new("a", 400.0, 100) }];
        let mut traffic = Traffic::new(&format!("concurrency: 10, {queue}"), 10);
        traffic.run(&tenants, 3);
        let served = traffic.run(&tenants, 10).remove(0);
        let longest = served.latencies.iter().max().unwrap();
        assert!(
            served.latencies.len() >= 980 && longest.as_millis() <= 250,
            "{queue}: {}, {longest:?}",
            served.latencies.len()
        );
    }
}

#[test]
fn a_long_queue_that_loses_nobody_is_served_to_its_end() {
    let mut traffic = Traffic::new("concurrency: 10, max_wait: 30s", 10);
    let during = traffic.run(&[Tenant::new("a", 400.0, 100)], 5).remove(0);
    let after = traffic.run(&[Tenant::new("a", 20.0, 100)], 30).remove(0);
    assert_eq!((during.lost, after.lost), (0, 0));
    assert!(after.latencies.iter().any(|latency| latency.as_secs() > 10));
}

#[test]
fn a_keyed_auto_shows_the_limit_that_it_has_found() {
    let mut traffic = Traffic::new("key: tenant, concurrency: auto", 8);
    assert_eq!(traffic.engine.stats().limits[0].concurrency, Some(10_000));
    traffic.run(&[Tenant::new("a", 800.0, 40)], 4);
    assert!((4..=16).contains(&traffic.engine.stats().limits[0].concurrency.unwrap()));
}

#[test]
fn a_flood_whose_requests_were_overestimated_does_not_shut_others_out_afterwards() {
    let mut traffic = Traffic::new("concurrency: 10, fair_by: tenant", 10);
    let tenants = |millis| [Tenant::new("flood", 1_500.0, millis), Tenant::new("a", 20.0, 10)];
    traffic.run(&tenants(10), 1);
    traffic.run(&tenants(2_000), 1);
    traffic.run(&tenants(10), 4);
    let modest = traffic.run(&tenants(10), 2).remove(1);
    assert!(
        modest.latencies.len() > 25
            && modest.latencies.iter().all(|latency| latency.as_millis() < 30),
        "{modest:?}"
    );
}

#[test]
fn a_crowd_of_small_tenants_does_not_starve_a_large_one() {
    let mut tenants: Vec<_> = (0..3_000).map(|nth| Tenant::new(nth, 0.1, 20)).collect();
    tenants.push(Tenant::new("c", 100.0, 20));
    let mut traffic = Traffic::new(&format!("concurrency: 4, max_wait: 1s, {WEIGHTS}"), 4);
    traffic.run(&tenants, 5);
    assert!(traffic.run(&tenants, 10)[3_000].latencies.len() >= 15);
}

#[test]
fn a_modest_tenant_is_not_refused_while_it_waits_for_long_requests_to_end() {
    for rate in [4.0, 10.0] {
        let mut traffic = Traffic::new("concurrency: 4, fair_by: tenant", 4);
        let served =
            traffic.run(&[Tenant::new("a", rate, 100), Tenant::new("slow", 10.0, 2_000)], 120);
        assert_eq!(served[0].lost, 0, "{rate}");
    }
}

#[test]
fn a_modest_tenant_is_not_refused_while_the_start_of_a_flood_drains() {
    let mut traffic = Traffic::new("concurrency: auto, fair_by: tenant", 4);
    let tenants = |flood| [Tenant::new("a", 3.0, 200), Tenant::new("flood", flood, 200)];
    traffic.run(&tenants(0.01), 10);
    assert_eq!(traffic.run(&tenants(60.0), 20)[0].lost, 0);
}
