//! The default state file, as servers come and go on one machine.

use std::{fs, os::unix::fs::symlink};

use nix::sys::signal::Signal::{self, SIGKILL, SIGTERM};
use serde_json::json;

use super::admitted;
use crate::support::{Folder, Server};

const POLICY: &str = "limits: [{name: quota, key: user, rate: 10/365day}]";

/// A machine with three releases, and one state folder for all its servers.
struct Machine(Folder);

impl Machine {
    fn new() -> Self {
        let names = [1, 2, 3].map(|release| format!("app/releases/{release}/policy.yaml"));
        let machine = Self(Folder::with(&names.each_ref().map(|name| (&**name, POLICY))));
        machine.deploy(1);
        machine
    }

    fn deploy(&self, release: u32) {
        symlink(format!("releases/{release}"), self.0.path("app/next")).unwrap();
        fs::rename(self.0.path("app/next"), self.0.path("app/current")).unwrap();
    }

    async fn start_in(&self, folder: &str, arguments: &str) -> Server {
        let mut command = self.0.command(&format!("serve {arguments}"));
        command.current_dir(self.0.path(folder));
        Server::spawn(Folder::with(&[]), command).await
    }

    async fn start(&self) -> Server {
        self.start_in("app/current", "policy.yaml").await
    }
}

async fn stop(mut server: Server, signal: Signal) {
    server.signal(signal);
    server.exit_code().await;
}

async fn spend(server: &Server, user: &str, amount: usize) {
    assert_eq!(admitted(server, "user", user, amount).await, amount);
}

async fn act(server: &Server, action: &str, user: &str) {
    let order = json!({"attributes": {"user": user}, "for": "1h"});
    assert_eq!(server.admin(action, order).await.0, 200);
}

/// What each user has left, which is nothing while they are banned.
async fn left<const N: usize>(server: &Server, users: [&str; N]) -> [u64; N] {
    let peeks = users.map(|user| json!({"attributes": {"user": user}, "cost": 0}));
    let (_, answers) = server.check(json!(peeks[..])).await;
    std::array::from_fn(|nth| answers[nth]["remaining"].as_u64().unwrap_or(0))
}

#[tokio::test]
async fn usage_follows_a_link_to_the_next_release() {
    let machine = Machine::new();
    let server = machine.start().await;
    spend(&server, "ann", 4).await;
    act(&server, "ban", "bob").await;
    stop(server, SIGTERM).await;
    for (release, folder, policy) in
        [(2, "app/current", "policy.yaml"), (3, "app", "current/policy.yaml")]
    {
        machine.deploy(release);
        let server = machine.start_in(folder, policy).await;
        assert_eq!(left(&server, ["ann", "bob", "eve"]).await, [6, 0, 10]);
        stop(server, SIGTERM).await;
    }
}

#[tokio::test]
async fn a_file_with_no_label_is_found_by_the_name_of_an_earlier_release() {
    let machine = Machine::new();
    let server = machine.start().await;
    spend(&server, "ann", 4).await;
    stop(server, SIGTERM).await;
    // This leaves what release 0.1.0 leaves.
    for file in machine.0.path("state/tidegate").read_dir().unwrap() {
        let file = file.unwrap().path();
        if file.extension().unwrap() != "state" {
            fs::remove_file(file).unwrap();
        }
    }
    machine.deploy(2);
    assert_eq!(left(&machine.start().await, ["ann"]).await, [6]);
}

#[tokio::test]
async fn the_survivor_of_a_blue_green_deploy_has_what_both_counted() {
    for (signal, green_survives) in [(SIGTERM, true), (SIGKILL, true), (SIGTERM, false)] {
        let machine = Machine::new();
        let blue = machine.start().await;
        spend(&blue, "ann", 2).await;
        spend(&blue, "joe", 9).await;
        spend(&blue, "kim", 9).await;
        act(&blue, "ban", "bob").await;

        machine.deploy(2);
        let green = machine.start().await;
        assert_eq!(left(&green, ["ann", "bob"]).await, [8, 0]);
        spend(&green, "ann", 1).await;
        act(&green, "reset", "joe").await;
        act(&green, "unban", "bob").await;
        spend(&blue, "ann", 3).await;
        act(&blue, "reset", "kim").await;
        act(&blue, "ban", "eve").await;

        let (mut survivor, other) = if green_survives { (green, blue) } else { (blue, green) };
        stop(other, signal).await;
        survivor.logs("took on").await;
        let (users, expected) = (["ann", "bob", "eve", "joe", "kim"], [4, 10, 0, 10, 10]);
        assert_eq!(left(&survivor, users).await, expected);
        stop(survivor, SIGTERM).await;
        assert_eq!(left(&machine.start().await, users).await, expected);
    }
}

#[tokio::test]
async fn two_servers_keep_their_usage_when_they_start_in_the_other_order() {
    let machine = Machine::new();
    let start = async |port: u16| {
        machine.start_in("app/current", &format!("policy.yaml --listen 127.0.0.1:{port}")).await
    };
    let ports = [(); 2].map(|()| tidegate_testkit::free_port());
    let (first, second) = (start(ports[0]).await, start(ports[1]).await);
    spend(&first, "ann", 4).await;
    act(&first, "ban", "bob").await;
    spend(&second, "eve", 7).await;
    act(&second, "ban", "joe").await;
    tokio::join!(stop(first, SIGTERM), stop(second, SIGTERM));

    let (second, first) = (start(ports[1]).await, start(ports[0]).await);
    assert_eq!(left(&first, ["ann", "bob"]).await, [6, 0]);
    assert_eq!(left(&second, ["eve", "joe"]).await, [3, 0]);
}

#[tokio::test]
async fn another_service_starts_fresh_and_says_so() {
    let machine = Machine::new();
    let server = machine.start().await;
    spend(&server, "ann", 4).await;
    let address = server.api.replace("http://", "");
    stop(server, SIGTERM).await;

    machine.0.write("other/policy.yaml", POLICY);
    let other = machine.start_in("other", &format!("policy.yaml --listen {address}")).await;
    assert_eq!(left(&other, ["ann"]).await, [10]);
    let warning = other.said.lines().find(|line| line.contains("counters start fresh"));
    assert!(warning.unwrap().contains("releases/1/policy.yaml"), "{}", other.said);
    assert_eq!(left(&machine.start().await, ["ann"]).await, [6]);
}

#[tokio::test]
async fn the_last_of_four_servers_has_each_charge_once() {
    for order in [[0, 0, 0], [1, 0, 1], [3, 1, 0]] {
        let (machine, mut servers, mut charged) = (Machine::new(), Vec::new(), 0);
        for _ in 0..4 {
            servers.push(machine.start().await);
            spend(&servers[servers.len() - 1], "ann", 1).await;
            charged += 1;
        }
        for at in order {
            stop(servers.remove(at), SIGTERM).await;
            spend(&servers[0], "ann", 1).await;
            charged += 1;
        }
        stop(servers.remove(0), SIGTERM).await;
        assert_eq!(left(&machine.start().await, ["ann"]).await, [10 - charged], "{order:?}");
    }
}

#[tokio::test]
async fn a_file_that_the_operator_has_named_is_left_alone() {
    for has_copy in [false, true] {
        let machine = Machine::new();
        let first = machine.start().await;
        spend(&first, "ann", 4).await;
        // An action puts the charges in the journal, where a copy finds them.
        act(&first, "ban", "bob").await;
        let file = first.said.lines().find_map(|line| line.split_once("counters are kept in "));
        let arguments = format!("policy.yaml --state {}", file.unwrap().1);
        // A copy would merge the file as soon as it is free, so it is paused until the file is named.
        let copy = if has_copy { Some(machine.start().await) } else { None };
        copy.iter().for_each(|copy| copy.signal(Signal::SIGSTOP));
        stop(first, SIGTERM).await;
        let named = machine.start_in("app/current", &arguments).await;
        copy.iter().for_each(|copy| copy.signal(Signal::SIGCONT));
        let other = if let Some(copy) = copy { copy } else { machine.start().await };
        assert_eq!(left(&other, ["ann"]).await, [if has_copy { 6 } else { 10 }]);

        stop(named, SIGTERM).await;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(left(&machine.start_in("app/current", &arguments).await, ["ann"]).await, [6]);
    }
}
