//! The state file.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;

use super::admitted;
use crate::support::{Backend, Folder, Server, eventually};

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
async fn a_crash_keeps_long_limits_and_every_action_without_a_snapshot() {
    let algorithms = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"];
    let limit =
        |name| format!("- {{name: {name}, key: {name}, rate: 5/365day, algorithm: {name}}}\n");
    let policy = format!("limits:\n{}", algorithms.map(limit).concat());
    let arguments = "serve policy.yaml --state-interval 1h";
    let mut server = Server::start(Folder::with(&[("policy.yaml", &policy)]), arguments).await;
    for _ in 0..2 {
        for name in algorithms {
            assert_eq!(admitted(&server, name, "ann", 2).await, 2);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        server = server.restart(Signal::SIGKILL, arguments).await;
    }
    for name in algorithms {
        assert_eq!(admitted(&server, name, "ann", 5).await, 1, "{name}");
    }
    for (action, expected) in [("reset", 1), ("ban", 0), ("unban", 1)] {
        let order = json!({"attributes": {"sliding_log": "ann"}, "for": "1h"});
        assert_eq!(server.admin(action, order).await.0, 200);
        server = server.restart(Signal::SIGKILL, arguments).await;
        assert_eq!(admitted(&server, "sliding_log", "ann", 1).await, expected, "{action}");
    }
}

#[tokio::test]
async fn a_state_that_cannot_be_written_fails_the_action_and_the_exit() {
    let folder = Folder::with(&[("policy.yaml", POLICY), ("disk/other", "")]);
    let mut server = Server::start(folder, "serve policy.yaml --state disk/kept").await;
    let ban = |user| json!({"attributes": {"user": user}, "for": "1h"});
    assert_eq!(server.admin("ban", ban("ann")).await.0, 200);
    fs::rename(server.folder.path("disk"), server.folder.path("gone")).unwrap();

    let (status, answer) = server.admin("ban", ban("bob")).await;
    assert!(status == 500 && answer.to_string().contains("cannot be written"), "{answer}");
    assert_eq!(admitted(&server, "user", "bob", 1).await, 0);
    server.signal(Signal::SIGTERM);
    server.logs("the last save").await;
    assert_eq!(server.exit_code().await, Some(1));
}

#[tokio::test]
async fn a_new_server_serves_while_the_old_one_drains_and_gets_what_that_settles() {
    let policy = "limits: [{name: tokens, key: header.user, rate: 10/365day, cost: header.cost,
        settle_from: header.x-backend}]";
    let order = |cost| json!({"attributes": {"header.user": "ann", "header.cost": cost}});
    for names_file in [false, true] {
        let (backend, shared) = (Backend::start().await, Folder::with(&[("policy.yaml", policy)]));
        let [home, policy, kept] = ["state", "policy.yaml", "kept"].map(|name| shared.path(name));
        let mut arguments = format!("XDG_STATE_HOME={} serve {}", home.display(), policy.display());
        if names_file {
            arguments += &format!(" --state {}", kept.display());
        }
        let start = async |ports: String| {
            let flags = format!("--upstream {} {ports}", backend.url)
                .replace("--proxy http://", "--proxy ");
            Server::start(Folder::with(&[]), &format!("{arguments} {flags}")).await
        };
        let mut old = start("--proxy 127.0.0.1:0".into()).await;
        assert_eq!(old.check(order("3")).await.1["remaining"], 7);
        let stream =
            tokio::spawn(old.through_proxy("/held").header("user", "ann").header("cost", 0).send());
        backend.has_received(1).await;
        old.signal(Signal::SIGTERM);
        old.logs("draining").await;

        let mut new = start(format!("--proxy {}", old.proxy)).await;
        assert!(old.process.try_wait().unwrap().is_none(), "the old server is still draining");
        assert_eq!(new.check(order("2")).await.1["remaining"], 5);
        backend.release(1);
        assert_eq!(stream.await.unwrap().unwrap().status(), 200);
        assert_eq!(old.exit_code().await, Some(0));
        new.logs("took on").await;
        assert_eq!(new.check(order("0")).await.1["remaining"], 4);
    }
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

/// The journals of `--state kept`.
fn journals(server: &Server) -> Vec<PathBuf> {
    let all = server.folder.path(".").read_dir().unwrap().map(|file| file.unwrap().path());
    all.filter(|file| file.to_string_lossy().contains("kept.journal-")).collect()
}

#[tokio::test]
async fn a_journal_that_was_deleted_is_begun_again() {
    let server = Server::serving(POLICY, "--state kept --state-interval 1h").await;
    let ban =
        async || server.admin("ban", json!({"attributes": {"user": "bob"}, "for": "1h"})).await.0;
    assert_eq!(ban().await, 200);
    fs::remove_file(&journals(&server)[0]).unwrap();
    assert_eq!(ban().await, 500);
    eventually("an action that is saved", async || ban().await == 200).await;
}

#[tokio::test]
async fn journals_do_not_pile_up_over_crashes() {
    let server = Server::serving(POLICY, "--state kept --state-interval 1h").await;
    server.admin("ban", json!({"attributes": {"user": "bob"}, "for": "1h"})).await;
    assert_eq!(journals(&server).len(), 1);
    let arguments = "serve policy.yaml --state kept --state-interval 1h";
    let server = server.restart(Signal::SIGKILL, arguments).await;
    eventually("a snapshot", async || journals(&server).is_empty()).await;
    let server = server.restart(Signal::SIGKILL, arguments).await;
    assert_eq!(admitted(&server, "user", "bob", 1).await, 0);
}
