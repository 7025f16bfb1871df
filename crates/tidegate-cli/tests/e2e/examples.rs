//! The library's examples, each run as a program and driven over a socket.

use std::{path::Path, process::Command};

use tidegate_testkit::{Program, free_port};
use tonic::{Code, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::{Backend, Server, client, status};

fn example(name: &str) -> Command {
    let program = Path::new(env!("CARGO_BIN_EXE_tidegate")).with_file_name("examples").join(name);
    assert!(program.exists(), "build the examples first: cargo build --all-features --examples");
    Command::new(program)
}

fn serve(name: &str) -> (Program, String) {
    let port = free_port();
    (
        Program::start(example(name).arg(format!("127.0.0.1:{port}")), port),
        format!("http://127.0.0.1:{port}"),
    )
}

#[tokio::test]
async fn axum_limits_addresses_and_users_apart() {
    let ((_program, url), http) = (serve("axum"), client().build().unwrap());
    assert_eq!([status(http.get(&url)).await, status(http.get(&url)).await], [200, 200]);
    let refused = http.get(&url).header("x-forwarded-for", "192.0.2.9").send().await.unwrap();
    assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
    let signed_in = http.get(&url).bearer_auth("ann-secret").send().await.unwrap();
    assert_eq!(signed_in.headers()["ratelimit-policy"], "\"per-user\";q=100;w=60");
    assert_eq!(signed_in.text().await.unwrap(), "Hello\n");
}

#[tokio::test]
async fn tonic_refuses_with_resource_exhausted_and_a_hint() {
    let (_program, url) = serve("tonic");
    let mut health = HealthClient::new(Channel::from_shared(url).unwrap().connect().await.unwrap());
    for remaining in ["1", "0"] {
        let answer = health.check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(answer.metadata().get("x-ratelimit-remaining").unwrap(), remaining);
    }
    let refused = health.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(refused.code(), Code::ResourceExhausted);
    let hint = refused.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap();
    assert!((1..=30_000).contains(&hint.parse().unwrap()));
    assert!(health.watch(HealthCheckRequest::default()).await.is_ok());
}

#[tokio::test]
async fn the_attribute_refuses_falls_back_and_waits() {
    let ((_program, url), http) = (serve("attribute"), client().build().unwrap());
    let get = |path: &str| http.get(format!("{url}{path}"));
    assert_eq!([status(get("/export/7")).await, status(get("/export/8")).await], [200, 200]);
    let refused = get("/export/7").send().await.unwrap();
    assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
    for expected in ["fresh results for a\n", "fresh results for a\n", "popular results\n"] {
        assert_eq!(get("/search/a").send().await.unwrap().text().await.unwrap(), expected);
    }
    let start = std::time::Instant::now();
    assert_eq!([status(get("/notify")).await, status(get("/notify")).await], [200, 200]);
    assert!(start.elapsed().as_millis() >= 195);
}

#[tokio::test]
async fn the_client_settles_its_jobs_and_calls_politely() {
    let policy = "limits: [{name: jobs, key: user, rate: 20/h}, {name: calls, key: ip, rate: 10/s, burst: 1}]";
    let backend = Backend::start().await;
    let server = Server::proxying(policy, &backend.url, "").await;
    let output = tokio::process::Command::from(example("client"))
        .args([&server.api, &server.proxy])
        .output()
        .await
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.starts_with("job 1: done\njob 2: done\njob 3: refused"), "{printed}");
    assert!(printed.ends_with("call 1: 200 OK\ncall 2: 200 OK\ncall 3: 200 OK\n"), "{printed}");
}
