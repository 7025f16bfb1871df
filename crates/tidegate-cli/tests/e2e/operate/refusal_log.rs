//! The refusal log.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::admitted;
use crate::support::{Server, status};

const POLICY: &str = "
deny: {path: /admin}
limits:
  - {name: per-user, key: user, rate: 1/365day}
  - {name: trial, key: ip, rate: 0/s, shadow: true}
";

async fn lines_at_exit(mut server: Server) -> Vec<Value> {
    server.signal(Signal::SIGTERM);
    assert_eq!(server.exit_code().await, Some(0));
    let text = std::fs::read_to_string(server.folder.path("refusals.log")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_line_says_who_was_refused_and_by_what() {
    let server = Server::serving(POLICY, "--refusal-log refusals.log").await;
    let ann = json!({"attributes": {"user": "ann", "method": "POST", "path": "/a?q=1"}});
    server.check(json!([ann, ann])).await;
    for path in ["/admin", "/b"] {
        status(
            server
                .get("/v1/auth")
                .header("x-forwarded-uri", path)
                .header("x-forwarded-for", "2001:db8::7"),
        )
        .await;
    }
    let lines = lines_at_exit(server).await;
    let brief = |line: &Value| {
        json!(["limit", "key", "method", "path", "status", "shadow"].map(|field| &line[field]))
    };
    assert_eq!(
        lines.iter().map(brief).collect::<Vec<_>>(),
        [
            json!(["per-user", "user=ann", "POST", "/a", 429, false]),
            json!([null, null, "GET", "/admin", 403, false]),
            json!(["trial", "ip=2001:db8::/64", "GET", "/b", 200, true]),
        ]
    );
    assert!(
        humantime::parse_rfc3339(lines[0]["time"].as_str().unwrap()).is_ok()
            && lines[1]["ip"] == "2001:db8::7"
    );
}

#[tokio::test]
async fn a_line_names_the_tenant_of_a_fair_limit() {
    let policy = "limits: [{name: l, concurrency: 1, fair_by: user}]";
    let server = Server::serving(policy, "--refusal-log refusals.log").await;
    server.check(json!([{"attributes": {"user": "ann"}}, {"attributes": {"user": "bob"}}])).await;
    assert_eq!(lines_at_exit(server).await[0]["tenant"], "user=bob");
}

#[tokio::test]
async fn a_flood_is_sampled_and_every_refusal_is_accounted_for() {
    let server = Server::serving(POLICY, "--refusal-log refusals.log").await;
    let start = std::time::Instant::now();
    for _ in 0..5 {
        admitted(&server, "user", "ann", 10_000).await;
    }
    let lines = lines_at_exit(server).await;
    let written = lines.iter().filter(|line| !line["limit"].is_null()).count() as u64;
    let left_out: u64 = lines.iter().filter_map(|line| line["left_out"].as_u64()).sum();
    assert_eq!(written + left_out, 49_999);
    assert!(written > 0 && written <= 200 * (start.elapsed().as_secs() + 1));
}

#[tokio::test]
async fn a_reader_that_stalls_holds_up_neither_requests_nor_the_exit() {
    // Nothing reads the server's standard output, and these fill its pipe in a second or two.
    let mut server = Server::serving(POLICY, "").await;
    let long = json!({"attributes": {"user": "a b".repeat(99), "path": "/a.b".repeat(99)}});
    let start = std::time::Instant::now();
    while start.elapsed().as_millis() < 1_500 {
        assert_eq!(server.check(json!(vec![&long; 100])).await.0, 200);
    }
    server.signal(Signal::SIGTERM);
    assert_eq!(server.exit_code().await, Some(0));
}
