//! The limits that need to know how requests end. One suite gives the same results at the proxy and behind each gateway.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate_testkit::Redis;

use super::shipped::{Gateway, Start};
use crate::support::{Backend, Server, Wire, eventually, status};

/// No permit lapses during a test, so each has to be released.
const POLICY: &str = "limits:
  - {name: queue, match: {header.x-case: queue}, concurrency: 2, queue: 2, max_wait: 9s, hold: 1h}
  - {name: single, match: {header.x-case: single}, key: header.x-case, concurrency: 1, hold: 1h}
  - {name: logins, match: {header.x-case: logins}, rate: 3/day, algorithm: sliding_log, count: {status: 401}}
  - {name: breaker, match: {header.x-case: breaker}, breaker: {min_calls: 4, window: 1h, open_for: 1h}}
  - {name: slow, match: {header.x-case: slow}, breaker: {min_calls: 2, slow: 200ms, window: 1h, open_for: 1h}}
  - {name: tokens, match: {header.x-case: tokens}, rate: 1000/year, cost: 100, settle_from: header.x-tokens-used}";

struct Scene {
    servers: Vec<Server>,
    app: Backend,
    gateway: Gateway,
}

impl Scene {
    fn get(&self, case: &str, path: &str) -> reqwest::RequestBuilder {
        self.gateway.request("GET", path).header("x-case", case)
    }

    async fn open(&self, case: &str, path: &str) -> Wire {
        Wire::send(&self.gateway.url, &format!("GET {path} HTTP/1.1\nhost: a\nx-case: {case}\n\n"))
            .await
    }

    /// Waits until the limit of that name has so much left.
    async fn has_left(&self, case: &str, remaining: u64) {
        let peek = json!({"attributes": {"header.x-case": case}, "peek": true});
        let after_one_more = remaining - if case == "tokens" { 100 } else { 1 };
        let is_it = async || {
            let (status, answer) = self.servers[0].check(&peek).await;
            status == 200 && answer["remaining"] == after_one_more
        };
        eventually(&format!("{remaining} of `{case}`"), is_it).await;
    }

    /// Waits until a figure of the status, over all nodes and limits, is this.
    async fn shows(&self, figure: &str, total: u64) {
        eventually(&format!("{total} {figure}"), async || {
            let mut sum = 0;
            for server in &self.servers {
                let (_, status) = server.admin("status", Value::Null).await;
                sum += status["limits"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(|limit| limit[figure].as_u64())
                    .sum::<u64>();
            }
            sum == total
        })
        .await;
    }

    async fn a_queue_holds_requests_until_there_is_a_permit(&self) {
        let before = self.app.requests();
        let requests = [(); 4].map(|()| tokio::spawn(status(self.get("queue", "/held"))));
        self.shows("waiting", 2).await;
        if self.servers.len() == 1 {
            assert_eq!(status(self.get("queue", "/held")).await, 503);
        }
        // This is longer than the gateways wait for a check that does not answer.
        tokio::time::sleep(Duration::from_millis(1_200)).await;
        assert_eq!(self.app.requests(), before + 2);
        self.app.release(4);
        for request in requests {
            assert_eq!(request.await.unwrap(), 200);
        }
        self.has_left("queue", 2).await;
    }

    async fn only_failed_logins_count(&self) {
        for _ in 0..5 {
            assert_eq!(status(self.get("logins", "/status/200")).await, 200);
            self.has_left("logins", 3).await;
        }
        for expected in [401, 401, 401, 429] {
            assert_eq!(status(self.get("logins", "/status/401")).await, expected);
        }
    }

    async fn a_backend_that_resets_opens_the_breaker_and_frees_its_permit(&self) {
        assert!(status(self.get("single", "/reset")).await >= 500);
        self.has_left("single", 1).await;
        eventually("the breaker", async || {
            let response = self.get("breaker", "/reset").send().await.unwrap();
            assert!(response.status().is_server_error());
            response.status() == 503 && response.headers().contains_key("retry-after")
        })
        .await;
    }

    async fn stalled_uploads_do_not_open_the_breaker(&self) {
        let head = "POST /held HTTP/1.1\nhost: a\nx-case: slow\ncontent-length: 9\n\n";
        let uploads = join_all([(); 3].map(|()| Wire::send(&self.gateway.url, head))).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        drop(uploads);
        // No figure shows when these have been reported.
        tokio::time::sleep(Duration::from_millis(300)).await;
        assert_eq!(status(self.get("slow", "/")).await, 200);
    }

    async fn a_cost_is_settled(&self) {
        assert_eq!(status(self.get("tokens", "/status/200")).await, 200);
        self.has_left("tokens", 993).await;
    }

    async fn a_stream_holds_its_permit_to_its_end(&self) {
        let mut stream = self.open("single", "/stream").await;
        assert!(stream.read_until("first").await.contains("first"));
        assert_eq!(status(self.get("single", "/")).await, 429);
        self.app.release(1);
        assert!(stream.read_until("last").await.contains("last"));
        self.has_left("single", 1).await;
    }

    async fn a_client_that_leaves_gives_its_permit_back(&self) {
        for leave in [drop, Wire::reset] {
            let mut stream = self.open("single", "/stream").await;
            stream.read_until("first").await;
            leave(stream);
            self.has_left("single", 1).await;

            let before = self.app.requests();
            let running = [self.open("queue", "/held").await, self.open("queue", "/held").await];
            self.app.has_received(before + 2).await;
            let waiting = self.open("queue", "/").await;
            self.shows("waiting", 1).await;
            leave(waiting);
            running.into_iter().for_each(leave);
            self.shows("waiting", 0).await;
            self.has_left("queue", 2).await;
        }
        // These leave at any moment of the check. They come last, as some may reach the app much later.
        for leave in [drop, Wire::reset] {
            for _ in 0..50 {
                leave(self.open("queue", "/").await);
            }
            self.shows("waiting", 0).await;
            self.has_left("queue", 2).await;
        }
    }

    async fn no_ticket_reaches_the_client_or_the_app(&self) {
        let response = self.get("single", "/").send().await.unwrap();
        let seen = format!("{:?}", response.headers()) + &response.text().await.unwrap();
        assert!(seen.contains("concurrent-requests") && !seen.contains("ticket"), "{seen}");
    }
}

async fn passes_the_suite(start: Start, redis: Option<Redis>) {
    let (app, mut servers) = (Backend::start().await, Vec::new());
    let flags = redis.as_ref().map(|redis| format!("--redis {} --redis-timeout 10s", redis.url()));
    for _ in 0..1 + usize::from(redis.is_some()) {
        servers
            .push(Server::proxying(POLICY, &app.url, flags.as_deref().unwrap_or_default()).await);
    }
    let gateway = start(&servers.iter().collect::<Vec<_>>(), &app.url).ready().await;
    let scene = Scene { servers, app, gateway };
    scene.a_queue_holds_requests_until_there_is_a_permit().await;
    scene.only_failed_logins_count().await;
    scene.a_backend_that_resets_opens_the_breaker_and_frees_its_permit().await;
    scene.a_cost_is_settled().await;
    scene.a_stream_holds_its_permit_to_its_end().await;
    scene.no_ticket_reaches_the_client_or_the_app().await;
    scene.has_left("single", 1).await;
    scene.a_client_that_leaves_gives_its_permit_back().await;
    scene.stalled_uploads_do_not_open_the_breaker().await;
    scene.shows("in_flight", 0).await;
    scene.shows("unheard", 0).await;
}

macro_rules! suite {
    ($($name:ident: $start:ident, $redis:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            passes_the_suite(Gateway::$start, $redis).await;
        }
    )*};
}

suite! {
    at_the_proxy: none, None;
    in_nginx: nginx, None;
    in_envoy: envoy, None;
    in_envoy_with_streamed_bodies: envoy_streamed, None;
    in_haproxy: haproxy, None;
    in_the_kong_plugin: kong_plugin, None;
    chained_in_caddy: caddy_chain, None;
    chained_in_traefik: traefik_chain, None;
    on_redis_in_nginx: nginx, Some(Redis::start());
    on_redis_in_envoy: envoy, Some(Redis::start());
    on_redis_in_haproxy: haproxy, Some(Redis::start());
}
