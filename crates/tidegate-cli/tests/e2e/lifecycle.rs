//! Starting, reloading and stopping.

use std::{fs, os::unix::fs::symlink};

use nix::sys::signal::Signal::{SIGHUP, SIGTERM};
use serde_json::json;

use crate::{
    proxy::GENEROUS,
    support::{Backend, Folder, Server, Wire, eventually},
};

fn policy(per_year: u64) -> String {
    format!("limits: [{{name: l, rate: {per_year}/year, algorithm: token_bucket}}]")
}

/// Waits for the reload, then finds that the ten used at the start are still used.
async fn assert_reloaded_to(server: &mut Server, per_year: u64) {
    server.logs("policy reloaded").await;
    assert_eq!(server.check(json!({"cost": 0})).await.1["remaining"], per_year - 10);
}

#[tokio::test]
async fn a_reload_follows_writes_renames_and_sighup_and_refills_nothing() {
    let mut server = Server::serving(&policy(10), "").await;
    assert_eq!(server.check(json!({"cost": 10})).await.0, 200);

    server.folder.write("policy.yaml", &policy(20));
    assert_reloaded_to(&mut server, 20).await;
    for per_year in [30, 40] {
        server.folder.write("next", &policy(per_year));
        fs::rename(server.folder.path("next"), server.folder.path("policy.yaml")).unwrap();
        assert_reloaded_to(&mut server, per_year).await;
    }
    server.signal(SIGHUP);
    assert_reloaded_to(&mut server, 40).await;
}

#[tokio::test]
async fn a_reload_follows_the_symlink_swap_of_a_kubernetes_volume() {
    let folder = Folder::with(&[("..10/policy.yaml", &policy(10))]);
    symlink("..10", folder.path("..data")).unwrap();
    symlink("..data/policy.yaml", folder.path("policy.yaml")).unwrap();
    let mut server = Server::start(folder, "serve policy.yaml").await;
    assert_eq!(server.check(json!({"cost": 10})).await.0, 200);

    for per_year in [20, 30] {
        let folder = &server.folder;
        folder.write(&format!("..{per_year}/policy.yaml"), &policy(per_year));
        symlink(format!("..{per_year}"), folder.path("..data_tmp")).unwrap();
        fs::rename(folder.path("..data_tmp"), folder.path("..data")).unwrap();
        fs::remove_dir_all(folder.path(&format!("..{}", per_year - 10))).unwrap();
        assert_reloaded_to(&mut server, per_year).await;
    }
}

#[tokio::test]
async fn a_bad_empty_or_missing_file_leaves_the_old_policy_in_force() {
    let mut server = Server::serving(&policy(10), "").await;
    assert_eq!(server.check(json!({"cost": 10})).await.0, 200);
    for (text, words) in [
        (Some("limits: [{name: l, rate: 5}]"), "policy.yaml:1:26"),
        (Some(""), "empty"),
        (None, "cannot read"),
    ] {
        match text {
            Some(text) => server.folder.write("policy.yaml", text),
            None => fs::remove_file(server.folder.path("policy.yaml")).unwrap(),
        }
        assert!(server.logs("the old policy stays in force").await.contains(words));
        assert_eq!(server.check("{}").await.0, 429);
    }
    server.folder.write("policy.yaml", &policy(20));
    assert_reloaded_to(&mut server, 20).await;
}

#[tokio::test]
async fn a_table_is_reloaded_with_the_policy_even_if_it_arrives_later() {
    let mut server = Server::serving("limits: []", "").await;
    server.folder.write(
        "policy.yaml",
        "attributes: {state: {from: user, table: users.csv}}\ndeny: {state: blocked}",
    );
    server.logs("cannot read users.csv").await;
    for (table, status) in [("ann,blocked", 403), ("ann,welcome", 200)] {
        server.folder.write("users.csv", table);
        server.logs("policy reloaded").await;
        assert_eq!(server.check(json!({"attributes": {"user": "ann"}})).await.0, status);
    }
}

#[tokio::test]
async fn sigterm_finishes_what_is_under_way_and_takes_nothing_new() {
    let backend = Backend::start().await;
    let mut server = Server::proxying(GENEROUS, &backend.url, "").await;
    let mut idle = Wire::send(&server.api, "GET /healthz HTTP/1.1\nHost: a\n\n").await;
    idle.read_until("ok").await;
    let under_way = tokio::spawn(server.through_proxy("/held").send());
    backend.has_received(1).await;

    server.signal(SIGTERM);
    let address = server.proxy.trim_start_matches("http://");
    eventually("the port to close", async || std::net::TcpStream::connect(address).is_err()).await;
    assert_eq!(idle.read_until("the end of the connection").await, "");
    assert!(server.process.try_wait().unwrap().is_none());
    backend.release(1);
    assert_eq!(under_way.await.unwrap().unwrap().status(), 200);
    assert_eq!(server.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_drain_does_not_wait_for_ever() {
    let backend = Backend::start().await;
    let mut server = Server::proxying(GENEROUS, &backend.url, "--drain-timeout 100ms").await;
    let stuck = tokio::spawn(server.through_proxy("/held").send());
    backend.has_received(1).await;
    server.signal(SIGTERM);
    assert_eq!(server.exit_code().await, Some(0));
    assert!(stuck.await.unwrap().is_err());
}

#[tokio::test]
async fn a_bad_start_says_what_to_change() {
    let folder = Folder::with(&[("policy.yaml", GENEROUS)]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (flags, words) in [
        (&*format!("--listen {}", taken.local_addr().unwrap()), "choose another with --listen"),
        ("--proxy 0", "--upstream"),
        ("--proxy 0 --upstream 127.0.0.1:1", "must start with http://"),
        ("--proxy 0 --upstream http://127.0.0.1:1/api", "leave the path out"),
        ("--proxy 0 --upstream http://127.0.0.1:99999", "port"),
        ("--max-memory 512", "at least 1MiB"),
        ("--tls-cert absent.pem --tls-key absent.key", "absent.key"),
    ] {
        let (code, output) =
            folder.run(&format!("TIDEGATE_LISTEN=0 serve policy.yaml {flags}")).await;
        assert!(code == 2 && output.contains(words), "{flags}: {output}");
    }
}

#[tokio::test]
async fn the_systemd_units_commands_run() {
    let unit = std::fs::read_to_string(
        crate::support::repository().join("deploy/systemd/tidegate.service"),
    )
    .unwrap();
    let command = |setting: &str| {
        let line = unit
            .lines()
            .find_map(|line| line.strip_prefix(setting)?.strip_prefix("=/usr/local/bin/tidegate "));
        line.unwrap().replace("/etc/tidegate/", "")
    };
    let server =
        Server::start(Folder::with(&[("policy.yaml", "limits: []")]), &command("ExecStart")).await;
    assert!(server.folder.output(&command("ExecReload")).await.contains("is valid"));
    assert!(server.said.contains("state/tidegate/"), "{}", server.said);
}
