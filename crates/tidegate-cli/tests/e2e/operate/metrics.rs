//! `/metrics`, and the files under `deploy/` that read it, in a real Prometheus.

use std::{io::Write, process::Stdio};

use serde_json::{Value, json};
use tidegate_testkit::{Program, Redis, free_port};

use super::admitted;
use crate::{
    fleet::PATIENT,
    support::{Backend, Folder, Server, eventually, repository, status},
};

fn value(metrics: &str, series: &str) -> Option<f64> {
    metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[tokio::test]
async fn a_flood_of_keys_adds_no_series_and_does_not_hide_the_hot_one() {
    let server =
        Server::serving("limits: [{name: per-user, key: user, rate: 100/365day}]", "--state off")
            .await;
    let flood = async |keys: std::ops::Range<u32>| {
        let user = |nth| if nth % 20 == 0 { "hot".into() } else { format!("u{nth}") };
        let each: Vec<_> =
            keys.map(|nth| format!(r#"{{"attributes":{{"user":"{}"}}}}"#, user(nth))).collect();
        assert_eq!(status(server.post("/v1/check", format!("[{}]", each.join(",")))).await, 200);
    };
    flood(0..20).await;
    let series = server.metrics().await.lines().count();
    for batch in 0..106 {
        flood(20 + batch * 10_000..20 + (batch + 1) * 10_000).await;
    }
    let metrics = server.metrics().await;
    assert_eq!(metrics.lines().count(), series);
    assert!(value(&metrics, "tidegate_keys") > Some(1e6));
    assert_eq!(
        value(&metrics, r#"tidegate_decisions_total{limit="per-user",result="refused"}"#),
        Some(53_001.0 - 100.0)
    );
    let limit = &server.admin("status", Value::Null).await.1["limits"][0];
    for list in ["heaviest", "most_refused"] {
        assert_eq!(
            (&limit[list][0]["key"], &limit[list][0]["remaining"]),
            (&json!("user=hot"), &json!(0))
        );
    }
}

#[tokio::test]
async fn trouble_shows_in_the_metrics_on_redis() {
    let mut redis = Redis::start();
    let policy = "limits: [{name: a, key: user, rate: 1/h}, {name: fuse, match: {path: /x}, breaker: {min_calls: 1, open_for: 1h}}]";
    let nobody = format!("http://127.0.0.1:{}", free_port());
    let mut server =
        Server::proxying(policy, &nobody, &format!("--redis {} {PATIENT}", redis.url())).await;
    assert_eq!(admitted(&server, "user", "ann", 1).await, 1);
    assert_eq!(
        [status(server.through_proxy("/x")).await, status(server.through_proxy("/x")).await],
        [502, 503]
    );
    server.folder.write("policy.yaml", "limits: nonsense");
    server.logs("reload failed").await;
    redis.kill();
    server.logs("on_store_error is in force").await;
    admitted(&server, "user", "bob", 1).await;

    let metrics = server.metrics().await;
    for (series, expected) in [
        ("tidegate_redis_up", 0.0),
        (r#"tidegate_redis_decisions_total{decider="redis"}"#, 1.0),
        (r#"tidegate_redis_decisions_total{decider="on_store_error"}"#, 1.0),
        ("tidegate_reload_ok", 0.0),
        ("tidegate_reload_failures_total", 1.0),
        (r#"tidegate_breakers_open{limit="fuse"}"#, 1.0),
        (r#"tidegate_backend_responses_total{class="failed"}"#, 1.0),
        (r#"tidegate_requests_total{status="503"}"#, 1.0),
    ] {
        assert_eq!(value(&metrics, series), Some(expected), "{series}");
    }
    assert!(value(&metrics, "tidegate_redis_errors_total") > Some(0.0));
    assert_eq!(
        server.admin("ban", json!({"attributes": {"user": "ann"}, "for": "1h"})).await.0,
        503
    );
    assert!(server.admin("status", Value::Null).await.1["redis"]["trouble"].is_string());
}

#[test]
fn each_alert_fires_under_the_tests_of_prometheus() {
    let mut promtool = Program::command("promtool");
    let output = promtool
        .args(["test", "rules"])
        .arg(repository().join("deploy/prometheus/alerts.test.yaml"))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[tokio::test]
async fn every_query_that_we_ship_has_data_in_prometheus_on_redis() {
    let policy = r#"limits:
      - {name: '每 "user" \ 名', key: ip, rate: 20/s, burst: 2, queue: 2}
      - {name: open, concurrency: 5, queue: 5}
      - {name: fuse, breaker: {}}"#;
    let (redis, backend) = (Redis::start(), Backend::start().await);
    let server =
        Server::proxying(policy, &backend.url, &format!("--redis {} {PATIENT}", redis.url())).await;

    let metrics = server.metrics().await;
    let mut lint = Program::command("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    lint.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    assert!(lint.wait().unwrap().success());
    let read = |file| std::fs::read_to_string(repository().join(file)).unwrap();
    let (alerts, manual) = (read("deploy/prometheus/alerts.yaml"), read("docs/operations.md"));
    for name in regex::Regex::new(r"tidegate_\w+").unwrap().find_iter(&alerts) {
        assert!(metrics.contains(&format!("# TYPE {} ", name.as_str())), "{name:?}");
    }
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(
            manual.contains(&format!("`{}", name.trim_start_matches("tidegate_"))),
            "{name} is not in the manual"
        );
    }

    let target = server.admin.trim_start_matches("http://");
    let config = format!(
        "scrape_configs: [{{job_name: a, scrape_interval: 250ms, static_configs: [{{targets: ['{target}']}}]}}]"
    );
    let (folder, port) = (Folder::with(&[("prometheus.yml", &config)]), free_port());
    let mut command = Program::command("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]);
    let _prometheus = Program::start(
        command.arg(format!("--web.listen-address=127.0.0.1:{port}")).current_dir(folder.path("")),
        port,
    );

    let dashboard: Value = serde_json::from_str(&read("deploy/grafana/tidegate.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| {
            target["expr"].as_str().unwrap().replace("$job", "a").replace("$__rate_interval", "1m")
        })
        .collect();
    assert!(queries.len() > 20);
    for query in queries {
        let url = reqwest::Url::parse_with_params(
            &format!("http://127.0.0.1:{port}/api/v1/query"),
            [("query", &query)],
        )
        .unwrap();
        eventually(&query, async || {
            futures_util::future::join_all((0..6).map(|_| status(server.through_proxy("/")))).await;
            let answer: Value = server
                .client
                .get(url.clone())
                .send()
                .await
                .unwrap()
                .json()
                .await
                .unwrap_or_default();
            let series = answer["data"]["result"].as_array().cloned().unwrap_or_default();
            series.iter().any(|series| series["value"][1] != "NaN")
        })
        .await;
    }
}
