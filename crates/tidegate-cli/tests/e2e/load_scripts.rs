//! The scripts that users can point at their own servers.

use tidegate_testkit::Program;

use crate::support::{Server, repository};

/// Three users get two requests each, and the rest are refused.
async fn spends_each_users_quota(program: &str, arguments: &str) {
    let server = Server::serving(
        "limits: [{name: l, key: user, rate: 2/h}]",
        "--token 0123456789abcdef --refusal-log off",
    )
    .await;
    let mut command = tokio::process::Command::from(Program::command(program));
    command
        .args(arguments.replace("API", &server.api).split(' '))
        .env("TIDEGATE_TOKEN", "0123456789abcdef");
    let output = command.current_dir(repository().join("bench/scripts")).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let metrics = server.metrics().await;
    assert!(
        metrics.contains("{limit=\"l\",result=\"allowed\"} 6\n")
            && !metrics.contains("result=\"refused\"} 0\n"),
        "{metrics}"
    );
}

#[tokio::test]
async fn in_wrk() {
    spends_each_users_quota("wrk", "-t1 -c2 -d1s -s check.lua API/v1/check -- 3").await;
}

#[tokio::test]
async fn in_k6() {
    spends_each_users_quota("k6", "run --no-usage-report --address 127.0.0.1:0 -e URL=API -e RATE=100 -e USERS=3 -e DURATION=1s check.js").await;
}
