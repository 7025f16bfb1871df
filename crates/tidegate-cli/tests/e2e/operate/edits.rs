//! Edits of a limit that keep its usage, or say that they do not.

use nix::sys::signal::Signal::SIGTERM;
use serde_json::{Value, json};
use tidegate_testkit::Redis;

use super::admitted;
use crate::{fleet::PATIENT, support::Server};

fn policy(settings: &str) -> String {
    format!("limits: [{{key: user, rate: 5/365day, {settings}}}]")
}

async fn edit(server: &mut Server, settings: &str) {
    server.folder.write("policy.yaml", &policy(settings));
    assert!(server.logs("reload").await.contains("policy reloaded"));
}

/// The limit and the reason of the latest fresh start, which the log must have too.
async fn fresh_start(server: &Server) -> Option<String> {
    let (_, status) = server.admin("status", Value::Null).await;
    let latest = status["fresh_starts"].as_array().unwrap().first()?;
    let [limit, reason] = ["limit", "reason"].map(|field| latest[field].as_str().unwrap());
    assert!(server.said.contains(&format!("`{limit}` start fresh: {reason}")), "{}", server.said);
    Some(format!("{limit}: {reason}"))
}

#[tokio::test]
async fn a_renamed_limit_keeps_its_usage_and_its_bans_in_memory_and_on_redis() {
    let redis = Redis::start();
    for flags in [String::new(), format!("{PATIENT} --redis {}", redis.url())] {
        let mut server = Server::serving(&policy("name: old"), &flags).await;
        assert_eq!(admitted(&server, "user", "ann", 3).await, 3);
        let bob = json!({"attributes": {"user": "bob"}, "for": "1h"});
        server.admin("ban", bob.clone()).await;

        edit(&mut server, "name: new, formerly: old").await;
        assert_eq!(admitted(&server, "user", "ann", 5).await, 2);
        assert_eq!(admitted(&server, "user", "bob", 1).await, 0);
        assert_eq!(fresh_start(&server).await, None);
        assert_eq!(server.admin("unban", bob).await.1["controls"][0]["limit"], "new");
        assert_eq!(admitted(&server, "user", "bob", 1).await, 1);
    }
}

#[tokio::test]
async fn adding_a_burst_keeps_the_usage_in_memory_and_says_that_it_does_not_on_redis() {
    let bucket = "name: quota, burst: 4, formerly: {algorithm: fixed_window}";
    let mut server = Server::serving(&policy("name: quota"), "").await;
    for user in ["ann", "bob"] {
        assert_eq!(admitted(&server, "user", user, 3).await, 3);
    }
    edit(&mut server, bucket).await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 1);
    let server = server.restart(SIGTERM, "serve policy.yaml").await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 0);
    assert_eq!(admitted(&server, "user", "bob", 5).await, 1);
    assert_eq!(fresh_start(&server).await, None);

    let redis = Redis::start();
    let flags = format!("{PATIENT} --redis {}", redis.url());
    let mut server = Server::serving(&policy("name: quota"), &flags).await;
    assert_eq!(admitted(&server, "user", "ann", 3).await, 3);
    edit(&mut server, bucket).await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 4);
    let said = fresh_start(&server).await.unwrap();
    assert_eq!(said, "quota: it changed from fixed_window to token_bucket");
}

#[tokio::test]
async fn a_fresh_start_is_reported_with_its_remedy() {
    let mut server = Server::serving(&policy("name: old"), "").await;
    assert_eq!(admitted(&server, "user", "ann", 3).await, 3);
    for (settings, remedy) in [
        ("name: old, burst: 5", "`formerly: {algorithm: fixed_window}`"),
        ("name: new", "`formerly: old`"),
    ] {
        edit(&mut server, settings).await;
        assert!(fresh_start(&server).await.unwrap().contains(remedy));
    }
    edit(&mut server, "name: new, formerly: old").await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 2);
}

#[tokio::test]
async fn an_edit_made_while_the_server_was_down_is_reported_once() {
    let mut server = Server::serving(&policy("name: old"), "").await;
    server.signal(SIGTERM);
    server.exit_code().await;
    server.folder.write("policy.yaml", &policy("name: new"));
    let server = Server::start(server.folder, "serve policy.yaml").await;
    assert!(fresh_start(&server).await.unwrap().starts_with("new: it is new, and `old` is gone"));
    let server = server.restart(SIGTERM, "serve policy.yaml").await;
    assert_eq!(fresh_start(&server).await, None);
}

#[tokio::test]
async fn applying_the_remedy_ends_the_report() {
    for (edited, formerly) in
        [("name: new", "old"), ("name: old, burst: 5", "{algorithm: fixed_window}")]
    {
        let mut server = Server::serving(&policy("name: old"), "").await;
        edit(&mut server, edited).await;
        assert!(fresh_start(&server).await.is_some());
        edit(&mut server, &format!("{edited}, formerly: {formerly}")).await;
        assert_eq!(fresh_start(&server).await, None);
    }
}
