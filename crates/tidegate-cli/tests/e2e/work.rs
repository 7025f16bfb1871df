//! Permits, tickets and signals, through the proxy and the JSON API.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate_testkit::Redis;

use crate::{
    fleet::{PATIENT, fleet},
    support::{Backend, Folder, Server, Wire, eventually, status},
};

const ONE_AT_A_TIME: &str = "limits: [{name: l, concurrency: 1}]";
const STREAM: &str = "POST /echo HTTP/1.1\nHost: a\nTransfer-Encoding: chunked\n\n2\nhi\n";

async fn is_free(server: &Server) -> bool {
    status(server.through_proxy("/")).await == 200
}

async fn post(server: &Server, route: &str, body: Value) -> u16 {
    status(server.post(route, body)).await
}

async fn ticket(server: &Server, request: Value) -> Value {
    let (status, decision) = server.check(request).await;
    assert!(status == 200 && decision["ticket"].is_string(), "{decision}");
    decision["ticket"].clone()
}

#[tokio::test]
async fn a_stream_holds_its_permit_to_the_last_byte_and_past_its_hold() {
    let backend = Backend::start().await;
    let server =
        Server::proxying("limits: [{name: l, concurrency: 1, hold: 900ms}]", &backend.url, "")
            .await;
    let mut stream = Wire::send(&server.proxy, STREAM).await;
    assert!(stream.read_until("hi").await.contains(r#""l";q=1;qu="concurrent-requests""#));
    let since = std::time::Instant::now();
    eventually("two holds to pass", async || {
        assert_eq!(status(server.through_proxy("/")).await, 503);
        since.elapsed().as_millis() > 1_800
    })
    .await;
    stream.write("0\n\n").await;
    stream.read_until("0\r\n\r\n").await;
    assert!(is_free(&server).await);
}

#[tokio::test]
async fn no_permit_leaks_when_a_client_hangs_up_or_the_backend_fails() {
    let backend = Backend::start().await;
    let server = Server::proxying(
        "limits: [{name: l, concurrency: 1, hold: 1h}]",
        &backend.url,
        "--upstream-timeout 2s",
    )
    .await;
    for request in ["GET /held HTTP/1.1\nHost: a\n\n", STREAM] {
        let before = backend.requests();
        let client = Wire::send(&server.proxy, request).await;
        backend.has_received(before + 1).await;
        assert!(!is_free(&server).await);
        drop(client);
        eventually("the permit", async || is_free(&server).await).await;
    }
    assert_eq!(status(server.through_proxy("/held")).await, 504);
    assert!(is_free(&server).await);
}

#[tokio::test]
async fn a_waiter_that_hangs_up_gives_up_its_place_and_the_next_is_served() {
    let backend = Backend::start().await;
    let server = Server::proxying(
        "limits: [{name: l, concurrency: 1, queue: 1, max_wait: 1m}]",
        &backend.url,
        "",
    )
    .await;
    let running = tokio::spawn(server.through_proxy("/held").send());
    backend.has_received(1).await;
    // Of two, one takes the place and the other is refused at once.
    let wait = || Box::pin(status(server.through_proxy("/")));
    let (refused, _, waiting) = futures_util::future::select_all([wait(), wait()]).await;
    assert_eq!(refused, 503);
    drop(waiting);

    let mut next = None;
    eventually("the place", async || {
        let (_, _, rest) = futures_util::future::select_all([wait(), wait()]).await;
        next = rest.into_iter().next();
        tokio::time::timeout(std::time::Duration::from_millis(200), next.as_mut().unwrap())
            .await
            .is_err()
    })
    .await;
    backend.release(1);
    assert_eq!(
        (
            running.await.unwrap().unwrap().status().as_u16(),
            next.unwrap().await,
            backend.requests()
        ),
        (200, 200, 2)
    );
}

#[tokio::test]
async fn the_proxy_settles_counts_and_breaks_by_the_response() {
    let backend = Backend::start().await;
    let policy = "limits:
      - {name: tokens, match: {path: /settled}, rate: 100/year, cost: 40, settle_from: header.X-Backend}
      - {name: failures, match: {path: /counted}, rate: 1/year, count: errors}
      - {name: breaker, match: {path: /held}, breaker: {min_calls: 1, open_for: 1h}, fallback: {status: 200, body: stale}}";
    let server = Server::proxying(policy, &backend.url, "--upstream-timeout 500ms").await;
    for remaining in ["60", "59", "58"] {
        assert_eq!(
            server.through_proxy("/settled").send().await.unwrap().headers()["x-ratelimit-remaining"],
            remaining
        );
        assert_eq!(status(server.through_proxy("/counted")).await, 200);
    }
    assert_eq!(status(server.through_proxy("/held")).await, 504);
    let degraded = server.through_proxy("/held").send().await.unwrap();
    assert!(
        degraded.headers().contains_key("retry-after")
            && !degraded.headers().contains_key("ratelimit")
    );
    assert_eq!(degraded.text().await.unwrap(), "stale");
}

#[tokio::test]
async fn a_client_that_stalls_its_upload_cannot_open_a_breaker() {
    let backend = Backend::start().await;
    let policy = "limits: [{name: l, breaker: {min_calls: 1, slow: 400ms, open_for: 1h}}]";
    let server = Server::proxying(policy, &backend.url, "--upstream-timeout 800ms").await;
    let mut client =
        Wire::send(&server.proxy, "POST /held HTTP/1.1\nHost: a\nContent-Length: 9\n\nx").await;
    client.read_until("HTTP/1.1 504").await;
    assert!(is_free(&server).await);
}

#[tokio::test]
async fn forward_auth_leaves_out_what_needs_an_end_and_says_so() {
    let mut server = Server::serving("limits: [{name: slots, concurrency: 0}]", "").await;
    assert_eq!(status(server.get("/v1/auth").header("x-forwarded-uri", "/")).await, 200);
    assert!(server.logs("cannot be enforced on requests").await.contains("slots"));
}

const TICKETED: &str = "limits:
  - {name: slots, concurrency: 2}
  - {name: tokens, rate: 1000/year}
  - {name: breaker, breaker: {min_calls: 3, errors: 30%, open_for: 1h}}";

/// Tickets are issued by `first`, and finished by `second`.
async fn assert_tickets_work(first: &Server, second: &Server) {
    let tickets =
        [ticket(first, json!({"cost": 400})).await, ticket(first, json!({"cost": 400})).await];
    assert_eq!(second.check("{}").await.0, 503);
    assert_eq!(post(second, "/v1/renew", json!({"ticket": tickets[0]})).await, 200);
    assert_eq!(
        post(second, "/v1/finish", json!({"ticket": tickets[0], "outcome": "done"})).await,
        400
    );

    let finish = |server| post(server, "/v1/finish", json!({"ticket": tickets[0], "cost": 100}));
    let mut statuses = join_all([second, second, first, second].map(finish)).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 404, 404, 404]);
    assert_eq!(post(first, "/v1/renew", json!({"ticket": tickets[0]})).await, 404);

    let (_, third) = first.check(json!({"cost": 0})).await;
    assert_eq!([&third["limits"][0]["remaining"], &third["limits"][1]["remaining"]], [0, 500]);
    for ticket in [&tickets[1], &third["ticket"]] {
        assert_eq!(post(second, "/v1/finish", json!({"ticket": ticket, "status": 503})).await, 200);
    }
    eventually("the first's breaker to hear", async || {
        let (_, decision) = first.check(json!({"cost": 0})).await;
        if decision["ticket"].is_string() {
            post(first, "/v1/finish", json!({"ticket": decision["ticket"], "outcome": "ignore"}))
                .await;
        }
        decision["limit"] == "breaker"
    })
    .await;
}

#[tokio::test]
async fn a_ticket_is_finished_once() {
    let server = Server::serving(TICKETED, "").await;
    assert_tickets_work(&server, &server).await;
    assert_eq!(post(&server, "/v1/finish", json!({"ticket": "invented"})).await, 404);
}

#[tokio::test]
async fn on_redis_a_ticket_is_finished_once_on_any_node() {
    let redis = Redis::start();
    let [first, second] = fleet(TICKETED, &format!("{PATIENT} --redis {}", redis.url())).await;
    assert_tickets_work(&first, &second).await;
}

#[tokio::test]
async fn on_redis_a_queue_hears_of_another_nodes_release_and_a_crashed_nodes_permit_lapses() {
    let redis = Redis::start();
    let policy = "limits: [{name: l, concurrency: 1, hold: 3s, max_wait: 20s}]";
    let [mut first, second] = fleet(policy, &format!("{PATIENT} --redis {}", redis.url())).await;
    let held = ticket(&second, json!({})).await;
    let (_, released) = tokio::join!(
        ticket(&first, json!({})),
        post(&second, "/v1/finish", json!({"ticket": held}))
    );
    assert_eq!(released, 200);

    let since = std::time::Instant::now();
    first.process.kill().await.unwrap();
    ticket(&second, json!({})).await;
    assert!(since.elapsed().as_secs() >= 1);
}

#[tokio::test]
async fn on_redis_what_ends_during_an_outage_is_released_after_it() {
    let (redis, backend) = (Redis::start(), Backend::start().await);
    let policy = "limits: [{name: l, concurrency: 2, hold: 1h, on_store_error: deny}]";
    let flags = format!("--redis-timeout 500ms --redis {}", redis.url());
    let server = Server::proxying(policy, &backend.url, &flags).await;
    let finish = json!({"ticket": ticket(&server, json!({})).await});
    let running = tokio::spawn(server.through_proxy("/held").send());
    backend.has_received(1).await;

    redis.freeze(true);
    backend.release(1);
    assert_eq!(running.await.unwrap().unwrap().status(), 200);
    assert_eq!(post(&server, "/v1/finish", finish.clone()).await, 503);
    assert!(!is_free(&server).await);
    redis.freeze(false);

    eventually("the proxy's permit", async || server.check("{}").await.0 == 200).await;
    assert_eq!(post(&server, "/v1/finish", finish).await, 200);
    assert!(is_free(&server).await);
}

#[tokio::test]
async fn on_redis_racing_nodes_hold_exactly_the_limit() {
    let redis = Redis::start();
    let servers: [_; 3] =
        fleet(&ONE_AT_A_TIME.replace('1', "25"), &format!("{PATIENT} --redis {}", redis.url()))
            .await;
    for _ in 0..3 {
        let decisions = join_all((0..90).map(|nth| servers[nth % 3].check("{}"))).await;
        let tickets: Vec<_> = decisions
            .iter()
            .map(|(_, decision)| &decision["ticket"])
            .filter(|ticket| ticket.is_string())
            .collect();
        assert_eq!(tickets.len(), 25);
        let finishing = tickets
            .iter()
            .enumerate()
            .map(|(nth, ticket)| post(&servers[nth % 3], "/v1/finish", json!({"ticket": ticket})));
        assert_eq!(join_all(finishing).await, [200; 25]);
    }
}

async fn rate_in_force(request: reqwest::RequestBuilder) -> String {
    request.send().await.unwrap().headers()["ratelimit-policy"].to_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_backends_signals_and_this_machines_lower_the_rate_and_the_headers_show_it() {
    let policy = "limits:
      - {name: told, rate: 1000/s, adapt: {floor: 400/s, latency: 500ms}}
      - {name: measured, rate: 1000/s, adapt: {floor: 300/s, memory: 0.0001%}}";
    let server = Server::serving(policy, "").await;
    assert_eq!(post(&server, "/v1/signals", json!({"cpu": 90})).await, 400);
    eventually("the floors", async || {
        assert_eq!(
            post(&server, "/v1/signals", json!({"latency_ms": 900, "queue": 40})).await,
            200
        );
        rate_in_force(server.get("/v1/auth").header("x-forwarded-uri", "/")).await
            == r#""told";q=400;w=1, "measured";q=300;w=1"#
    })
    .await;
}

#[tokio::test]
async fn the_demo_degrades_when_its_backend_is_slowed() {
    let demo = Server::start(Folder::with(&[]), "demo --proxy 127.0.0.1:0").await;
    let alice = || demo.through_proxy("/hello").header("x-api-key", "k-alice");
    assert_eq!(status(demo.client.post(format!("{}/slow/600", demo.proxy))).await, 200);
    eventually("the floor", async || {
        join_all((0..20).map(|_| rate_in_force(alice()))).await[0].ends_with(r#""total";q=500;w=1"#)
    })
    .await;

    let (_, decisions) =
        demo.check(json!(vec![json!({"attributes": {"user": "alice"}, "cost": 100}); 8])).await;
    assert_eq!([&decisions[3]["allowed"], &decisions[7]["limit"]], [&json!(true), &json!("total")]);
    eventually("a degraded answer", async || {
        demo.check(json!(vec![json!({"cost": 10}); 50])).await;
        join_all((0..40).map(async |_| alice().send().await.unwrap().text().await.unwrap()))
            .await
            .concat()
            .contains("Hello (cached)")
    })
    .await;
}

fn forward_auth(server: &Server) -> reqwest::RequestBuilder {
    server
        .get("/v1/auth")
        .header("x-forwarded-uri", "/")
        .header("x-forwarded-method", "GET")
        .header("x-forwarded-for", "192.0.2.1")
}

/// Waits until so many requests are in the queue, by the metrics.
async fn has_waiting(server: &Server, count: usize) {
    let line = format!("tidegate_queue_depth{{limit=\"l\"}} {count}\n");
    eventually("the queue", async || server.metrics().await.contains(&line)).await;
}

#[tokio::test]
async fn a_tenant_goes_ahead_of_a_flood_at_the_proxy() {
    let backend = Backend::start().await;
    let policy = "limits: [{name: l, concurrency: 1, fair_by: header.x-tenant, max_wait: 1m}]";
    let server = Server::proxying(policy, &backend.url, "").await;
    let send =
        |tenant, path| tokio::spawn(status(server.through_proxy(path).header("x-tenant", tenant)));
    let _flood = [(); 6].map(|()| send("a", "/held"));
    has_waiting(&server, 5).await;
    let other = send("b", "/");
    has_waiting(&server, 6).await;
    // The flood's first waiter came before it, and has had no more than it has.
    backend.release(2);
    assert_eq!(other.await.unwrap(), 200);
    has_waiting(&server, 3).await;
}

#[tokio::test]
async fn a_tenant_goes_ahead_of_a_flood_on_a_rate_at_forward_auth() {
    let policy = "limits: [{name: l, rate: 2/s, burst: 1, fair_by: header.x-tenant, max_wait: 1m}]";
    let server = Server::serving(policy, "").await;
    let send = |tenant| tokio::spawn(status(forward_auth(&server).header("x-tenant", tenant)));
    let flood = [(); 60].map(|()| send("a"));
    eventually("the flood's third turn", async || {
        flood.iter().filter(|one| one.is_finished()).count() >= 3
    })
    .await;
    assert_eq!(send("b").await.unwrap(), 200);
    assert!(flood.iter().filter(|one| one.is_finished()).count() < 30);
}

#[tokio::test]
async fn open_streams_take_nothing_from_auto() {
    let backend = Backend::start().await;
    let server = Server::proxying("limits: [{name: l, concurrency: auto}]", &backend.url, "").await;
    let mut streams = Vec::new();
    for _ in 0..30 {
        let mut stream = Wire::send(&server.proxy, STREAM).await;
        assert!(stream.read_until("hi").await.starts_with("HTTP/1.1 200"));
        streams.push(stream);
    }
    for _ in 0..50 {
        assert!(is_free(&server).await);
    }
}

#[tokio::test]
async fn adapt_says_that_it_has_no_signal_behind_a_gateway() {
    let policy = "limits: [{name: l, rate: 9/s, adapt: {floor: 1/s, latency: 1s}}]";
    let mut server = Server::serving(policy, "").await;
    assert_eq!(status(forward_auth(&server)).await, 200);
    server.logs("its `adapt` has no signal to read").await;
}

#[tokio::test]
async fn clients_that_hang_up_on_a_silent_backend_bring_auto_down() {
    let backend = Backend::start().await;
    let server = Server::proxying(
        "limits: [{name: l, key: header.x-tenant, concurrency: auto}]",
        &backend.url,
        "",
    )
    .await;
    let impatient = || {
        server
            .through_proxy("/held")
            .header("x-tenant", "a")
            .timeout(std::time::Duration::from_millis(300))
            .send()
    };
    eventually("the limit to fall", async || {
        join_all([(); 30].map(|()| impatient())).await;
        server.metrics().await.contains("tidegate_concurrency_limit{limit=\"l\"} 1\n")
    })
    .await;
}
