//! The reqwest middleware, against a server that answers from a script.

use std::{collections::VecDeque, sync::Arc, time::UNIX_EPOCH};

use axum::{Router, http::Response};
use futures_util::future::join_all;
use parking_lot::Mutex;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error};
use tidegate::{ManualClock, Refused, client::Polite};

use crate::seconds;

struct Stage {
    client: ClientWithMiddleware,
    url: String,
    clock: ManualClock,
    /// When each request came, in milliseconds.
    arrivals: Arc<Mutex<Vec<u128>>>,
}

impl Stage {
    /// An answer is a status and headers, separated by bars. After the last comes 200.
    async fn with(polite: Polite, answers: &[&'static str]) -> Self {
        let (clock, arrivals) = (ManualClock::default(), Arc::<Mutex<Vec<_>>>::default());
        let script = (
            Arc::new(Mutex::new(VecDeque::from(answers.to_vec()))),
            clock.clone(),
            arrivals.clone(),
        );
        let app = Router::new().fallback(async move || {
            let (answers, clock, arrivals) = script;
            arrivals.lock().push(clock.now().duration_since(UNIX_EPOCH).unwrap().as_millis());
            let mut parts = answers.lock().pop_front().unwrap_or("200").split('|');
            let response = Response::builder().status(parts.next().unwrap());
            let headers = parts.map(|header| header.split_once(": ").unwrap());
            headers
                .fold(response, |response, (name, value)| response.header(name, value))
                .body(String::new())
                .unwrap()
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        Self { client: polite.clock(&clock).build(http).unwrap(), url, clock, arrivals }
    }

    /// Jumps to each alarm, while `work` has nothing else to do.
    async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let jump = async {
            loop {
                tokio::task::yield_now().await;
                self.clock.next_alarm().into_iter().for_each(|alarm| self.clock.advance_to(alarm));
            }
        };
        tokio::select! { biased; done = work => done, () = jump => unreachable!() }
    }

    async fn send(&self, method: &str) -> u16 {
        let request = self.client.request(method.parse().unwrap(), &self.url).body("x");
        self.run(request.send()).await.unwrap().status().as_u16()
    }

    fn arrivals(&self) -> Vec<u128> {
        self.arrivals.lock().clone()
    }
}

#[tokio::test]
async fn each_kind_of_hint_sets_the_wait() {
    for answer in [
        "429|retry-after: 30",
        "503|retry-after: Fri, 15 Jan 2027 08:00:30 GMT|date: Fri, 15 Jan 2027 08:00:00 GMT",
        "429|ratelimit: \"a\";r=0;t=30",
        "403|x-ratelimit-remaining: 0|x-ratelimit-reset: 30",
        "200|ratelimit: \"a\";r=0;t=30",
        "200|x-ratelimit-remaining: 0|x-ratelimit-reset: 1800000030|date: Fri, 15 Jan 2027 08:00:00 GMT",
    ] {
        let stage = Stage::with(Polite::new(), &[answer]).await;
        assert_eq!([stage.send("GET").await, stage.send("GET").await], [200, 200], "{answer}");
        assert!(
            (30_000..=30_100).contains(&stage.arrivals()[1]),
            "{answer}: {:?}",
            stage.arrivals()
        );
    }
}

#[tokio::test]
async fn backoff_doubles_and_ends_with_the_last_response() {
    for answer in ["429", "502"] {
        let stage = Stage::with(Polite::new(), &[answer; 9]).await;
        assert_eq!(stage.send("GET").await.to_string(), answer);
        let gaps: Vec<u128> = stage.arrivals().windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(gaps.len(), 5);
        assert!(
            (0..).zip(&gaps).all(|(nth, gap)| ((50 << nth) - 1..=(100 << nth) + 1).contains(gap)),
            "{answer}: {gaps:?}"
        );
    }
}

#[tokio::test]
async fn an_unsafe_request_is_repeated_only_if_it_did_not_run() {
    for (answers, status, sent) in [
        (&["429"][..], 200, 2),
        (&["503|retry-after: 1"], 503, 1),
        (&["504"], 504, 1),
        (&["500"], 500, 1),
        (&["303|location: /done", "429"], 429, 2),
        (&["303|location: /", "429"], 429, 2),
    ] {
        for method in ["POST", "PUT"] {
            let stage = Stage::with(Polite::new(), answers).await;
            assert_eq!(
                (stage.send(method).await, stage.arrivals().len()),
                (status, sent),
                "{method} {answers:?}"
            );
        }
    }
    let mut blind = Stage::with(Polite::new(), &["429"]).await;
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    blind.client = ClientBuilder::new(http).with(Polite::new().clock(&blind.clock)).build();
    assert_eq!(blind.send("POST").await, 429);

    let stage = Stage::with(Polite::new(), &["504"]).await;
    let keyed = stage.client.post(&stage.url).header("idempotency-key", "1");
    assert_eq!(stage.run(keyed.send()).await.unwrap().status(), 200);

    let nobody = format!("http://127.0.0.1:{}", tidegate_testkit::free_port());
    let before = stage.clock.now();
    assert!(stage.run(stage.client.post(nobody).send()).await.unwrap_err().is_connect());
    assert!(stage.clock.now() > before + seconds(1), "it tried five more times");
}

#[tokio::test]
async fn all_callers_to_a_host_pause_together_and_one_goes_first() {
    let stage = Stage::with(
        Polite::new().retries(0),
        &["429|retry-after: 10", "200|ratelimit: \"a\";r=0;t=20"],
    )
    .await;
    assert_eq!(stage.send("GET").await, 429);
    let mut callers = Box::pin(join_all((0..5).map(|_| stage.client.get(&stage.url).send())));
    assert!(crate::ready(&mut callers).is_none());
    stage.clock.advance(seconds(11));
    let is_closed_again = async {
        while stage.clock.next_alarm().is_none_or(|alarm| alarm < UNIX_EPOCH + seconds(31)) {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! { biased; _ = &mut callers => panic!("they did not wait"), () = is_closed_again => {} }
    assert_eq!(stage.arrivals(), [0, 11_000]);
    assert!(stage.run(callers).await.iter().all(Result::is_ok));
    assert!(stage.arrivals()[2..].iter().all(|&time| time >= 31_000));
}

#[tokio::test]
async fn retries_stop_at_the_budget_and_a_long_closure_fails_at_once() {
    let stage = Stage::with(Polite::new(), &["502"; 400]).await;
    for _ in 0..50 {
        assert_eq!(stage.send("GET").await, 502);
    }
    assert_eq!(stage.arrivals().len(), 50 + 100 + 49 / 5);

    let stage = Stage::with(Polite::new(), &["429|retry-after: 3600"]).await;
    assert_eq!(stage.send("GET").await, 429);
    let Err(Error::Middleware(error)) = stage.client.get(&stage.url).send().await else {
        panic!("it was sent")
    };
    assert_eq!(error.downcast_ref::<Refused>().unwrap().retry_after(), Some(seconds(3_600)));
    assert_eq!(stage.arrivals(), [0]);
}

#[tokio::test]
async fn a_hosts_other_limit_is_not_taken_for_other_clients() {
    let answers = ["200|ratelimit: \"core\";r=5000;t=600", "200|ratelimit: \"search\";r=29;t=60"];
    let stage = Stage::with(Polite::new(), &answers).await;
    for _ in 0..3 {
        stage.send("GET").await;
    }
    assert_eq!(stage.arrivals(), [0; 3]);
}
