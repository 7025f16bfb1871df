//! Files that are written slowly, often or badly, as the server and the library follow them.

use std::{
    fs::{self, File},
    io::Write,
    time::{Duration, Instant},
};

use serde_json::json;
use tidegate::{Engine, Request};
use tokio::time::sleep;

use crate::support::{Folder, Server, eventually};

const POLICY: &str = "attributes: {account: {from: user, table: users.csv}}
limits:
  - {name: known, key: account, rate: 1000/s, on_missing: deny}
";
const BAR_EVE: &str = "  - {name: barred, match: {user: eve}, rate: 0/s}\n";
const TABLE: &str = "user,account\nann,a\nbob,b\neve,e\n";
/// Several polls.
const PAUSE: Duration = Duration::from_millis(800);

/// A server and an engine that follow the same files.
struct Followers(Server, Engine);

impl Followers {
    async fn start() -> Self {
        let policy = format!("{POLICY}{BAR_EVE}");
        let folder = Folder::with(&[("policy.yaml", &policy), ("users.csv", TABLE)]);
        let engine = Engine::from_file(folder.path("policy.yaml")).unwrap();
        Self(Server::start(folder, "serve policy.yaml").await, engine)
    }

    async fn statuses(&self, user: &str) -> [u16; 2] {
        let in_library = self.1.check(&Request::new().with("user", user)).unwrap().status();
        [self.0.check(json!({"attributes": {"user": user}})).await.0, in_library]
    }

    async fn come_to(&self, user: &str, status: u16) {
        eventually("the reload", async || self.statuses(user).await == [status; 2]).await;
    }
}

#[tokio::test]
async fn a_file_is_not_loaded_while_its_writer_pauses() {
    let both = Followers::start().await;
    for (is_made_anew, newcomer) in [(false, "joe"), (true, "kim")] {
        if is_made_anew {
            fs::remove_file(both.0.folder.path("users.csv")).unwrap();
        }
        let mut table = File::create(both.0.folder.path("users.csv")).unwrap();
        write!(table, "user,account\nann,a\n").unwrap();
        sleep(PAUSE).await;
        assert_eq!(both.statuses("bob").await, [200; 2]);
        write!(table, "bob,b\neve,e\n{newcomer},n\n").unwrap();
        drop(table);
        both.come_to(newcomer, 200).await;
    }

    let mut policy = File::create(both.0.folder.path("policy.yaml")).unwrap();
    write!(policy, "{POLICY}").unwrap();
    sleep(PAUSE).await;
    assert_eq!(both.statuses("eve").await, [429; 2]);
    write!(policy, "{}", BAR_EVE.replace("eve", "ann")).unwrap();
    drop(policy);
    both.come_to("ann", 429).await;
}

#[tokio::test]
async fn a_table_with_only_its_header_is_refused_unless_it_says_that_it_is_empty() {
    let mut both = Followers::start().await;
    both.0.folder.write("users.csv", "user,account\n");
    sleep(PAUSE).await;
    assert_eq!(both.statuses("ann").await, [200; 2]);
    let error = both.0.logs("the old policy stays in force").await;
    assert!(error.contains("`account` has a header and no rows") && error.contains("`# empty`"));

    both.0.folder.write("users.csv", "user,account\n# empty\n");
    both.come_to("ann", 403).await;
}

#[tokio::test]
async fn a_table_that_is_replaced_all_the_time_comes_into_force() {
    assert_comes_into_force_when_written_all_the_time("next").await;
}

#[tokio::test]
async fn a_table_that_is_rewritten_in_place_all_the_time_comes_into_force() {
    assert_comes_into_force_when_written_all_the_time("users.csv").await;
}

async fn assert_comes_into_force_when_written_all_the_time(first_name: &str) {
    let both = Followers::start().await;
    let [next, table] = [first_name, "users.csv"].map(|name| both.0.folder.path(name));
    let (_running, stopped) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        let pause = Duration::from_millis(70);
        while fs::write(&next, format!("{TABLE}joe,j\n")).is_ok()
            && fs::rename(&next, &table).is_ok()
            && stopped.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
        {
        }
    });
    let start = Instant::now();
    both.come_to("joe", 200).await;
    assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
}
