//! Faults in Redis while two servers are under load.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Cluster, Flavour, Redis, Sentinels, wait_until};

use super::{ask, fleet};
use crate::support::{Server, eventually};

const CAP: u64 = 50;
const METER: u64 = 1_000_000_000;
/// Load either presses on the cap, or is counted by two meters that share a slot and one that does
/// not. `probe` answers 200 only if Redis decided.
const POLICY: &str = "limits:
  - {name: cap, match: {on: cap}, rate: 50/year}
  - {name: meter, match: {on: meter}, rate: 1000000000/year}
  - {name: by-log, match: {on: meter}, key: on, rate: 1000000000/year, algorithm: sliding_log}
  - {name: by-bucket, match: {on: meter}, key: on, rate: 1/year, burst: 1000000000}
  - {name: probe, key: probe, rate: 1/year, on_store_error: deny}";

/// Far above the default, since tests share a machine, and far below the length of a freeze.
const TIMEOUT: Duration = Duration::from_secs(1);

/// What a fault may cost, as the manual says.
#[derive(Clone, Copy, PartialEq)]
enum Costs {
    Nothing,
    /// The charges whose calls were on a connection when it broke. A client has one such call each time.
    CallsInFlight(u64),
    /// Some of the charges that were made while two servers were both primaries.
    Overlap,
}

const CLIENTS: usize = 6;

/// Lets a fault wait for the load, so that each of its stages is met by requests.
struct Load<'a>(&'a AtomicU64);

impl Load<'_> {
    fn run_on(&self) {
        let until = self.0.load(SeqCst) + 200;
        wait_until("more requests", || self.0.load(SeqCst) >= until);
    }
}

/// Runs `fault`, which returns once Redis is well again, on a thread beside the load.
async fn assert_survives(url: &str, costs: Costs, fault: impl FnOnce(&Load<'_>) + Send) {
    let servers: [Server; 2] =
        fleet(POLICY, &format!("--threads 1 --redis {url} --redis-timeout {TIMEOUT:?}")).await;
    let (answered, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let during_fault = AtomicU64::new(0);
    let (capped, metered, longest) = (Cell::new(0), Cell::new(0), Cell::new(Duration::ZERO));
    let cap_last_admitted = Cell::new(0);
    let client = async |nth: usize| {
        let (on, admitted) = if nth < 2 { ("cap", &capped) } else { ("meter", &metered) };
        while !is_over.load(SeqCst) {
            let sent = Instant::now();
            let (status, _) = ask(&servers[nth % 2], json!({"on": on})).await;
            assert!(status == 200 || status == 429 && on == "cap", "{status}");
            longest.set(longest.get().max(sent.elapsed()));
            if on == "cap" && status == 200 {
                cap_last_admitted.set(answered.load(SeqCst));
            }
            admitted.set(admitted.get() + u64::from(status == 200));
            answered.fetch_add(1, SeqCst);
        }
    };

    let runtime = tokio::runtime::Handle::current();
    tokio::task::block_in_place(|| {
        std::thread::scope(|scope| {
            let faulting = scope.spawn(|| {
                Load(&answered).run_on();
                let before = answered.load(SeqCst);
                fault(&Load(&answered));
                during_fault.store(answered.load(SeqCst) - before, SeqCst);
            });
            let recovery = async {
                while !faulting.is_finished() {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                let (well_since, mut probes) = (Instant::now(), 0);
                // Twenty keys in a row reach every server of a Cluster.
                eventually("exact limiting", async || {
                    for _ in 0..20 {
                        probes += 1;
                        if [
                            ask(&servers[0], json!({"probe": probes})).await.0,
                            ask(&servers[1], json!({"probe": probes})).await.0,
                        ] != [200, 429]
                        {
                            return false;
                        }
                    }
                    true
                })
                .await;
                is_over.store(true, SeqCst);
                assert!(
                    well_since.elapsed() < Duration::from_secs(5),
                    "back after {:?}",
                    well_since.elapsed()
                );
            };
            runtime.block_on(async { tokio::join!(recovery, join_all((0..CLIENTS).map(client))) });
        });
    });

    assert!(longest.get() < 2 * TIMEOUT, "a caller waited {:?}", longest.get());
    assert_eq!(
        capped.get(),
        CAP,
        "the last after {} answers, {during_fault:?} of all coming in the fault",
        cap_last_admitted.get()
    );
    for server in &servers {
        let is_settled =
            async || server.metrics().await.contains("tidegate_redis_unsettled_counters 0");
        eventually("the debts to be paid", is_settled).await;
    }
    let missed = match costs {
        Costs::Nothing => 0,
        Costs::CallsInFlight(breaks) => breaks * CLIENTS as u64,
        Costs::Overlap => during_fault.load(SeqCst).min(metered.get()),
    };
    eventually("all to be charged once", async || {
        let peek = json!({"attributes": {"on": "meter"}, "cost": 0, "peek": true});
        let (_, meters) = servers[0].check(peek).await;
        println!("{} admitted: {meters}", metered.get());
        meters["limits"].as_array().unwrap().iter().all(|meter| {
            (metered.get() - missed..=metered.get())
                .contains(&(METER - meter["remaining"].as_u64().unwrap()))
        })
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_killed_and_restarted_empty() {
    let mut redis = Redis::start();
    assert_survives(&redis.url(), Costs::Nothing, |load| {
        redis.kill();
        load.run_on();
        redis.restart();
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_frozen() {
    let redis = Redis::start();
    assert_survives(&redis.url(), Costs::Nothing, |load| {
        redis.freeze(true);
        let since = Instant::now();
        while since.elapsed() < 3 * TIMEOUT {
            load.run_on();
        }
        redis.freeze(false);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_scripts_flushed() {
    let redis = Redis::start();
    assert_survives(&redis.url(), Costs::Nothing, |load| {
        for _ in 0..5 {
            redis.run::<()>("SCRIPT FLUSH");
            load.run_on();
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_busy_connections_dropped() {
    let redis = Redis::start();
    assert_survives(&redis.url(), Costs::CallsInFlight(5), |load| {
        for _ in 0..5 {
            redis.run::<u64>("CLIENT KILL TYPE normal");
            load.run_on();
        }
    })
    .await;
}

#[tokio::test]
async fn on_redis_idle_connections_dropped_cost_no_decision() {
    let redis = Redis::start();
    let [server] = fleet(POLICY, &format!("{} --redis {}", super::PATIENT, redis.url())).await;
    for probe in 0..5 {
        assert!(redis.run::<u64>("CLIENT KILL TYPE normal") > 0);
        assert_eq!(ask(&server, json!({"probe": probe})).await.0, 200);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_out_of_memory() {
    let redis = Redis::start();
    assert_survives(&redis.url(), Costs::Nothing, |load| {
        redis.run::<()>("CONFIG SET maxmemory 1");
        load.run_on();
        assert!(redis.info("errorstat_OOM:count=") > 0.0);
        redis.run::<()>("CONFIG SET maxmemory 0");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_primary_demoted() {
    let redis = Redis::start();
    assert_survives(&redis.url(), Costs::Nothing, |load| {
        redis.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", tidegate_testkit::free_port()));
        load.run_on();
        assert!(redis.info("errorstat_READONLY:count=") > 0.0);
        redis.run::<()>("REPLICAOF NO ONE");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_sentinel_fails_over_from_a_dead_primary() {
    let mut sentinels = Sentinels::start();
    assert_survives(&sentinels.url(), Costs::Nothing, |_| {
        sentinels.primary.kill();
        sentinels.wait_for_failover();
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_sentinel_fails_over_from_a_live_primary() {
    let sentinels = Sentinels::start();
    assert_survives(&sentinels.url(), Costs::Overlap, |_| {
        sentinels.sentinel.run::<()>("SENTINEL FAILOVER main");
        sentinels.wait_for_failover();
        // Sentinel leaves the old primary writable for a while, so the servers must move unprompted.
        wait_until("both to move", || {
            sentinels.replica.run::<String>("CLIENT LIST").matches("cmd=eval").count() == 2
        });
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_cluster_slots_migrated() {
    let cluster = Cluster::start(Flavour::Redis7);
    assert_survives(&cluster.url(), Costs::Nothing, |load| {
        for (from, to) in [(0, 1), (1, 2), (2, 0)] {
            cluster.migrate(from, to, || load.run_on());
        }
    })
    .await;
    for redirection in ["ASK", "MOVED", "TRYAGAIN"] {
        assert!(
            cluster
                .nodes
                .iter()
                .any(|node| node.info(&format!("errorstat_{redirection}:count=")) > 0.0),
            "{redirection}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_8_cluster_the_node_in_the_url_dies_and_its_replica_takes_over() {
    let mut cluster = Cluster::start(Flavour::Redis8);
    cluster.add_replica(Flavour::Redis8, 0);
    assert_survives(&cluster.url(), Costs::Nothing, |_| {
        cluster.nodes[0].kill();
        wait_until("the failover", || {
            cluster.nodes[3].run::<String>("INFO replication").contains("role:master")
        });
    })
    .await;
}
