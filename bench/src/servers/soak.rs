//! Three proxies on one Redis for ten minutes, through reloads, Redis faults, rolling restarts and clients that hang up.

use std::{
    path::Path,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread::sleep,
    time::{Duration, Instant},
};

use axum::routing::post;
use futures_util::future::join_all;
use tidegate_testkit::{Program, Redis, free_port, wait_until};

use crate::process::{memory, tidegate};

const MINUTES: u64 = 10;
const RATE: u64 = 100;
const PERMITS: u64 = 30;
/// The busier customers use this up, each at another time.
const QUOTA: u64 = 4_000;
const CUSTOMERS: usize = 20;

fn policy(edition: u64) -> String {
    format!(
        "limits:
  - {{name: total, match: {{path: /total}}, rate: {RATE}/s}}
  - {{name: running, match: {{path: /slow}}, concurrency: {PERMITS}, queue: 10, max_wait: 1s}}
  - {{name: quota, match: {{path: /quota}}, key: header.x-customer, rate: {QUOTA}/month}}
  - {{name: per-user, key: header.x-user, rate: {}/s}}",
        10 + edition % 7
    )
}

struct Node {
    /// For decisions, metrics and the proxy.
    ports: [u16; 3],
}

impl Node {
    fn start(&self, folder: &Path, flags: &str) -> Program {
        let [api, admin, proxy] = self.ports;
        let arguments = format!(
            "serve policy.yaml --threads 1 --grpc off --spoe off --listen {api} --admin {admin} --proxy {proxy} {flags}"
        );
        let mut command = Command::new(tidegate());
        command.args(arguments.split(' ')).current_dir(folder).env("XDG_STATE_HOME", folder);
        Program::start(command.stdout(Stdio::null()).stderr(Stdio::null()), admin)
    }

    async fn metric(&self, name: &str) -> f64 {
        let page = client()
            .get(format!("http://127.0.0.1:{}/metrics", self.ports[1]))
            .send()
            .await
            .expect("metrics");
        let page = page.text().await.expect("metrics");
        page.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .expect("the metric")
    }
}

fn client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(20))
        .build()
        .expect("a client")
}

#[derive(Default)]
struct Tally {
    sent: AtomicU64,
    failed: AtomicU64,
    hung_up: AtomicU64,
    admitted_by_total: AtomicU64,
    admitted_by_quota: [AtomicU64; CUSTOMERS],
    is_over: AtomicBool,
}

/// As a load balancer does, it tries the next node when it cannot connect, and never repeats what it has sent.
async fn keep_sending(nodes: &[Node], tally: &Tally, path: &str, seed: u64) {
    let (client, mut random) = (client(), fastrand::Rng::with_seed(seed));
    while !tally.is_over.load(SeqCst) {
        let url = format!("http://127.0.0.1:{}{path}", nodes[random.usize(..nodes.len())].ports[2]);
        let customer = random.usize(..CUSTOMERS).min(random.usize(..CUSTOMERS));
        let exchange = async {
            let request =
                client.post(url).header("x-user", random.u64(..)).header("x-customer", customer);
            let response = request.body("work").send().await?;
            let status = response.status().as_u16();
            response.bytes().await.map(|_| status)
        };
        let gives_up_after = Duration::from_millis(if path == "/slow" && seed.is_multiple_of(2) {
            20 + seed * 4
        } else {
            30_000
        });
        match tokio::time::timeout(gives_up_after, exchange).await {
            Ok(Ok(200)) if path == "/quota" => {
                _ = tally.admitted_by_quota[customer].fetch_add(1, SeqCst)
            }
            Ok(Ok(200)) => _ = tally.admitted_by_total.fetch_add((path == "/total").into(), SeqCst),
            Ok(Ok(429 | 503)) => {}
            Ok(Err(error)) if error.is_connect() => continue,
            Ok(other) => {
                eprintln!("failed: {other:?}");
                tally.failed.fetch_add(1, SeqCst);
            }
            Err(_) => _ = tally.hung_up.fetch_add(1, SeqCst),
        }
        tally.sent.fetch_add(1, SeqCst);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Returns how many outages Redis had, and the first node's memory in each minute. That node is never restarted.
fn make_trouble(
    redis: &mut Redis,
    programs: &mut [Program],
    restart: impl Fn(usize) -> Program,
    folder: &Path,
) -> (u64, Vec<u64>) {
    let (start, mut faults, mut held) = (Instant::now(), 0, Vec::new());
    for step in 1..=12 * MINUTES {
        sleep((start + Duration::from_secs(5 * step)).saturating_duration_since(Instant::now()));
        std::fs::write(folder.join("next.yaml"), policy(step)).expect("a file");
        std::fs::rename(folder.join("next.yaml"), folder.join("policy.yaml")).expect("a file");
        match step % 12 {
            2 => {
                redis.freeze(true);
                sleep(Duration::from_secs(1));
                // Every other time, a node restarts in the middle of the outage.
                if step % 24 == 2 {
                    programs[1].terminate();
                    programs[1] = restart(1);
                }
                sleep(Duration::from_secs(2));
                redis.freeze(false);
                faults += 1;
            }
            4 => redis.run("SCRIPT FLUSH"),
            5 => redis.run("CLIENT KILL TYPE normal"),
            7 if step % 24 == 7 => {
                redis.kill();
                sleep(Duration::from_secs(2));
                redis.restart();
                faults += 1;
            }
            nth @ (9 | 10) => {
                let node = nth as usize - 8;
                programs[node].terminate();
                programs[node] = restart(node);
            }
            0 => held.push(memory(programs[0].id()).expect("a live node") >> 20),
            _ => {}
        }
    }
    (faults, held)
}

/// What each customer has used, as a new node finds it in Redis.
fn stored_quotas(redis: &Redis, runtime: &tokio::runtime::Runtime) -> [u64; CUSTOMERS] {
    let engine = tidegate::Engine::builder(policy(0).parse().expect("a valid policy"));
    let engine = engine.redis(redis.url().parse().expect("a URL")).build().expect("a Redis");
    std::array::from_fn(|customer| {
        let request =
            tidegate::Request::new().with("header.x-customer", customer.to_string()).only("quota");
        let key = engine.admin().keys_of(&request).expect("a key").remove(0);
        runtime.block_on(engine.admin().look_up(&key)).expect("a Redis").used
    })
}

pub(crate) fn run() {
    println!(
        "Three nodes for {MINUTES} minutes, with a reload every five seconds, and Redis faults and two restarts each minute"
    );
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).expect("a port");
    let (mut redis, folder) = (Redis::start(), tempfile::tempdir().expect("a folder"));
    let flags = format!(
        "--redis {} --upstream http://{}",
        redis.url(),
        listener.local_addr().expect("a port")
    );
    let slow = post(async |_: String| tokio::time::sleep(Duration::from_millis(200)).await);
    runtime.spawn(
        axum::serve(
            listener,
            axum::Router::new().route("/slow", slow).fallback(async |_: String| "done"),
        )
        .into_future(),
    );

    std::fs::write(folder.path().join("policy.yaml"), policy(0)).expect("a file");
    let nodes = [(); 3].map(|()| Node { ports: [(); 3].map(|()| free_port()) });
    let restart = |nth: usize| nodes[nth].start(folder.path(), &flags);
    let mut programs = [0, 1, 2].map(restart);
    let metric = |nth: usize, name: &str| runtime.block_on(nodes[nth].metric(name));
    let (idle_tasks, tally, start) =
        (metric(0, "tidegate_tasks"), Tally::default(), Instant::now());
    let (faults, held) = std::thread::scope(|scope| {
        let trouble = scope.spawn(|| {
            let outcome = make_trouble(&mut redis, &mut programs, restart, folder.path());
            tally.is_over.store(true, SeqCst);
            outcome
        });
        let paths = [("/total", 8), ("/slow", 48), ("/other", 8), ("/quota", 2)]
            .map(|(path, clients)| vec![path; clients])
            .concat();
        runtime.block_on(join_all(
            (0..).zip(paths).map(|(seed, path)| keep_sending(&nodes, &tally, path, seed)),
        ));
        trouble.join().expect("every node to stop cleanly")
    });
    let [sent, failed, hung_up, admitted] =
        [&tally.sent, &tally.failed, &tally.hung_up, &tally.admitted_by_total]
            .map(|count| count.load(SeqCst));
    let exact = RATE + (RATE as f64 * start.elapsed().as_secs_f64()) as u64;
    println!("{sent} requests: {failed} failed, and {hung_up} were hung up on");
    println!(
        "`total` admitted {admitted}, where it allows {exact}, and the manual {} more for the outages",
        RATE * faults
    );
    println!("MiB held by the node that was never restarted, minute by minute: {held:?}");

    let quiet = Instant::now();
    let gauges =
        ["tidegate_in_flight{limit=\"running\"}", "tidegate_queue_depth{limit=\"running\"}"];
    wait_until("no work in flight", || {
        (0..3).all(|nth| gauges.iter().all(|gauge| metric(nth, gauge) == 0.0))
    });
    let one_permit = r#"{"attributes": {"path": "/slow"}}"#;
    let mut taken = 0;

    wait_until("every permit", || {
        let url = format!("http://127.0.0.1:{}/v1/check", nodes[0].ports[0]);
        let answer = runtime
            .block_on(async { client().post(url).body(one_permit).send().await?.text().await });
        taken += u64::from(answer.expect("an answer").starts_with(r#"{"allowed":true"#));
        taken == PERMITS
    });
    println!("Every permit was free {:.1} s after the load", quiet.elapsed().as_secs_f64());
    wait_until("every debt", || {
        (0..3).all(|nth| metric(nth, "tidegate_redis_unsettled_counters") == 0.0)
    });
    let admitted_by_quota = tally.admitted_by_quota.each_ref().map(|count| count.load(SeqCst));
    let stored = stored_quotas(&redis, &runtime);
    println!("`quota` of {QUOTA} admitted {admitted_by_quota:?}");
    println!("Redis holds            {stored:?}");
    // The backend's connections are kept for use again, and go with it.
    runtime.shutdown_background();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    wait_until("tasks to end", || {
        runtime.block_on(nodes[0].metric("tidegate_tasks")) <= idle_tasks
    });
    println!("That node is back to the {idle_tasks} tasks that it started with");

    assert_eq!(failed, 0);
    assert_eq!(stored, admitted_by_quota);
    assert!(stored.iter().all(|used| *used <= QUOTA + QUOTA / 20));
    assert!((exact * 9 / 10..=exact + RATE * faults).contains(&admitted));
    assert!(held[held.len() - 1] <= held[2] + held[2] / 10 + 2, "memory grew");
}
