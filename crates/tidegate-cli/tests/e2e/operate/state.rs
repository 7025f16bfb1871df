//! The state file.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use serde_json::json;

use super::admitted;
use crate::support::{Folder, Server, Wire, eventually};

const POLICY: &str = "limits: [{name: quota, key: user, rate: 3/365day}]";

#[tokio::test]
async fn a_quota_and_a_ban_outlive_a_restart_by_default() {
    let server = Server::serving(POLICY, "--state-interval 1h").await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 3);
    server.admin("ban", json!({"attributes": {"user": "bob"}, "for": "1h"})).await;
    assert_eq!(admitted(&server, "user", "eve", 1).await, 1);

    let server = server.restart(Signal::SIGTERM, "serve ./policy.yaml").await;
    for (user, expected) in [("ann", 0), ("bob", 0), ("eve", 2), ("joe", 3)] {
        assert_eq!(admitted(&server, "user", user, 5).await, expected, "{user}");
    }
    let server = server.restart(Signal::SIGTERM, "serve policy.yaml --state off").await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 3);
}

#[tokio::test]
async fn a_crash_loses_only_what_came_after_the_last_save() {
    let arguments = "serve policy.yaml --state kept --state-interval 50ms";
    let server = Server::start(Folder::with(&[("policy.yaml", POLICY)]), arguments).await;
    let size = || fs::metadata(server.folder.path("kept")).map_or(0, |file| file.len());
    eventually("the first save", async || size() > 0).await;
    let empty = size();
    assert_eq!(admitted(&server, "user", "ann", 1).await, 1);
    eventually("the next save", async || size() > empty).await;
    assert_eq!(
        fs::metadata(server.folder.path("kept")).unwrap().permissions().mode() & 0o777,
        0o600
    );

    let server = server.restart(Signal::SIGKILL, arguments).await;
    assert_eq!(admitted(&server, "user", "ann", 5).await, 2);
}

#[tokio::test]
async fn two_servers_never_share_a_file() {
    let first = Server::serving(POLICY, "").await;
    let taken =
        first.said.lines().find_map(|line| line.split_once("counters are kept in ")).unwrap().1;
    let (code, output) =
        first.folder.run(&format!("serve policy.yaml --listen 0 --state {taken}")).await;
    assert!(code == 2 && output.contains("another server is using"), "{output}");

    let (home, policy) = (first.folder.path("state"), first.folder.path("policy.yaml"));
    let second = Server::start(
        Folder::with(&[]),
        &format!("XDG_STATE_HOME={} serve {}", home.display(), policy.display()),
    )
    .await;
    assert!(second.said.contains(&taken.replace(".state", "-2.state")), "{}", second.said);
}

#[tokio::test]
async fn a_server_waits_for_the_file_of_one_that_is_draining() {
    let mut old = Server::serving(POLICY, "--state-interval 1h --drain-timeout 1s").await;
    let _unfinished =
        Wire::send(&old.api, "POST /v1/check HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
            .await;
    assert_eq!(admitted(&old, "user", "ann", 5).await, 3);
    old.signal(Signal::SIGTERM);
    old.logs("draining").await;

    let (home, policy) = (old.folder.path("state"), old.folder.path("policy.yaml"));
    let arguments = format!("XDG_STATE_HOME={} serve {}", home.display(), policy.display());
    let new = Server::start(Folder::with(&[]), &arguments).await;
    assert_eq!(admitted(&new, "user", "ann", 5).await, 0, "{}", new.said);
}

#[tokio::test]
async fn a_damaged_file_is_set_aside_and_reported() {
    let folder =
        Folder::with(&[("policy.yaml", POLICY), ("kept", "second"), ("kept.damaged-1", "first")]);
    let mut server = Server::start(folder, "serve policy.yaml --state kept").await;
    assert!(
        server.said.contains("as it is damaged") && server.said.contains("kept.damaged-2"),
        "{}",
        server.said
    );
    assert_eq!(admitted(&server, "user", "ann", 5).await, 3);
    server.signal(Signal::SIGTERM);
    server.exit_code().await;
    let read = |name| fs::read(server.folder.path(name)).unwrap();
    assert_eq!([read("kept.damaged-1"), read("kept.damaged-2")], [&b"first"[..], b"second"]);
    assert!(read("kept").starts_with(b"tidegate-state\n"));
}
