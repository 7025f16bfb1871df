//! Logins, TLS, and starting without Redis.

use serde_json::json;
use tidegate_testkit::{Flavour, Redis, Sentinels, free_port};

use super::{PATIENT, ask};
use crate::support::{Authority, Folder, Server, eventually};

/// It says 200 only if Redis decided.
const NEEDS_REDIS: &str = "limits: [{name: l, rate: 1000/s, on_store_error: deny}]";

async fn assert_refuses_to_start(folder: &Folder, flags: &str, words: &str) {
    let (code, output) = folder.run(&format!("serve policy.yaml --listen 0 {flags}")).await;
    assert!(code == 2 && output.contains(words) && !output.contains("s3cret"), "{flags}: {output}");
}

#[tokio::test]
async fn on_redis_a_wrong_login_or_url_is_an_error_at_start() {
    // The user `limiter` has what the manual says is needed, and no more.
    let manual =
        std::fs::read_to_string(crate::support::repository().join("docs/redis.md")).unwrap();
    let rights = manual
        .lines()
        .find_map(|line| line.strip_prefix("ACL SETUSER limiter on >PASSWORD "))
        .unwrap();
    let users = format!(
        "requirepass s3cret\nuser limiter on >s3cret/2 {rights}\nuser guest on >s3cret ~other:* +@all"
    );
    let redis = Redis::start_with(Flavour::Redis7, &users);
    let url =
        |login: &str, path: &str| format!("--redis redis://{login}127.0.0.1:{}{path}", redis.port);
    let folder = Folder::with(&[("policy.yaml", NEEDS_REDIS)]);
    for (flags, words) in [
        (url("", ""), "needs a password"),
        (url(":s3cret-not@", ""), "password is wrong"),
        (url("nobody:s3cret@", ""), "password is wrong"),
        (url("guest:s3cret@", ""), "permissions to access"),
        (url(":s3cret@", &format!(",127.0.0.1:{}", redis.port)), "no Cluster node"),
        (url(":s3cret@", "/99"), "database"),
        (url(":s3cret@", " --redis-prefix a{b}"), "prefix"),
        ("--redis :s3cret@127.0.0.1".to_owned(), "must start with redis://"),
    ] {
        assert_refuses_to_start(&folder, &flags, words).await;
    }

    let every_kind = ["token_bucket", "sliding_log"].map(|kind| {
        format!("{{name: {kind}, algorithm: {kind}, key: user, rate: 999/s, on_store_error: deny}}")
    });
    let server = Server::serving(
        &format!("limits: [{}]", every_kind.join(",")),
        &format!("{PATIENT} {}", url("limiter:s3cret%2F2@", "/3")),
    )
    .await;
    for _ in 0..2 {
        let (status, decision) =
            server.check(json!({"attributes": {"user": "ann"}, "settle": true})).await;
        assert_eq!(status, 200);
        for route in ["/v1/renew", "/v1/finish"] {
            let call = server.post(route, json!({"ticket": decision["ticket"]}));
            assert_eq!(crate::support::status(call).await, 200);
        }
    }
    for action in ["ban", "unban", "reset"] {
        let order = json!({"attributes": {"user": "ann"}, "for": "1h"});
        assert_eq!(server.admin(action, order).await.0, 200);
    }

    // The rights name every command that is sent, and none that reaches past the prefix.
    let sources = crate::support::repository().join("crates/tidegate/src/store/redis/**/*");
    let sent = regex::Regex::new(r#"(?:call|cmd)\("([A-Z]+)""#).unwrap();
    for file in glob::glob(sources.to_str().unwrap()).unwrap().flatten() {
        let is_product = file.is_file() && !file.ends_with("tests.rs");
        let text = if is_product { std::fs::read_to_string(file).unwrap() } else { String::new() };
        for command in sent.captures_iter(&text).map(|found| found[1].to_lowercase()) {
            let is_granted = rights.split([' ', '|']).any(|right| right == format!("+{command}"));
            assert!(is_granted || ["msetex", "scan", "sentinel"].contains(&&*command), "{command}");
        }
    }
    for command in ["FLUSHALL", "FLUSHDB", "KEYS *", "SCAN 0", "SCRIPT FLUSH", "SWAPDB 0 1"] {
        let address = format!("http://127.0.0.1:{}", redis.port);
        let mut wire = crate::support::Wire::send(
            &address,
            &format!("AUTH limiter s3cret/2\n{command}\nQUIT\n"),
        )
        .await;
        assert!(wire.read_until("the end").await.starts_with("+OK\r\n-NOPERM"), "{command}");
    }
}

#[tokio::test]
async fn on_redis_sentinels_that_know_no_such_name_are_an_error_at_start() {
    let sentinels = Sentinels::start();
    let flags = format!("--redis {}", sentinels.url().replace("/main", "/mian"));
    assert_refuses_to_start(
        &Folder::with(&[("policy.yaml", NEEDS_REDIS)]),
        &flags,
        "no primary named `mian`",
    )
    .await;
}

#[tokio::test]
async fn on_redis_tls_is_verified_both_ways() {
    let (authority, port) = (Authority::new(), free_port());
    let (certificate, key) = authority.issue();
    let folder = Folder::with(&[
        ("policy.yaml", NEEDS_REDIS),
        ("ca.pem", &authority.pem()),
        ("other.pem", &Authority::new().pem()),
        ("cert.pem", &certificate),
        ("key.pem", &key),
    ]);
    let [ca, cert, key] =
        ["ca.pem", "cert.pem", "key.pem"].map(|name| folder.path(name).display().to_string());
    let _redis = Redis::start_with(
        Flavour::Redis7,
        &format!(
            "tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}"
        ),
    );
    let url = format!("--redis rediss://127.0.0.1:{port}");
    assert_refuses_to_start(
        &folder,
        &format!("{url} --redis-ca other.pem"),
        "invalid peer certificate",
    )
    .await;

    let server = Server::start(folder, &format!("serve policy.yaml {PATIENT} {url} --redis-ca ca.pem --redis-cert cert.pem --redis-key key.pem")).await;
    assert_eq!(ask(&server, json!({})).await.0, 200);
}

#[tokio::test]
async fn on_redis_a_server_starts_without_it_and_joins_later() {
    let mut redis = Redis::start();
    redis.kill();
    let mut server = Server::serving(NEEDS_REDIS, &format!("--redis {}", redis.url())).await;
    let refused = server.post("/v1/check", "{}").send().await.unwrap();
    assert_eq!(
        (refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()),
        (503, "1")
    );
    assert_eq!(server.get("/readyz").send().await.unwrap().status(), 200);

    redis.restart();
    server.logs("Redis is back").await;
    eventually("a decision from Redis", async || ask(&server, json!({})).await.0 == 200).await;
}

#[tokio::test]
async fn on_redis_prefixes_keep_fleets_apart() {
    let redis = Redis::start();
    for (prefix, status) in [("one", 200), ("two", 200), ("one", 429)] {
        let server = Server::serving(
            "limits: [{name: l, rate: 1/year}]",
            &format!("{PATIENT} --redis {} --redis-prefix {prefix}", redis.url()),
        )
        .await;
        assert_eq!(ask(&server, json!({})).await.0, status);
    }
}
