//! The admin API, and `tidegate admin`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tidegate_testkit::{Cluster, Flavour, Redis};

use super::admitted;
use crate::{
    fleet::{PATIENT, fleet},
    support::{Server, eventually, status},
};

const POLICY: &str = "limits:
  - {name: per-user, key: user, rate: 3/365day}
  - {name: local, key: team, rate: 4/365day, sync: local}
  - {name: logins, key: ip, rate: 1/365day, ban: {after: 1, within: 1h, for: 1h}}
";

/// Runs `tidegate admin` as the server's own user would, with no token.
async fn admin(server: &Server, words: &str) -> (i32, String) {
    server.folder.run(&format!("admin {words} --url {}", server.admin)).await
}

#[tokio::test]
async fn the_command_looks_up_resets_overrides_and_bans_and_all_is_audited() {
    let server = Server::serving(POLICY, "--audit-log audit.log").await;
    assert_eq!(
        (admitted(&server, "user", "ann", 5).await, admitted(&server, "ip", "192.0.2.1", 2).await),
        (3, 1)
    );
    for (words, code, printed, then_admitted) in [
        (
            "status",
            0,
            "per-user: 3 allowed, 2 refused, 2 had no key\n         2 refused   user=ann  (0 of 3 left",
            0,
        ),
        ("status user=ann", 0, "per-user: user=ann: 0 of 3 left, whole in", 0),
        ("reset user=ann --reason ticket-7", 0, "3 of 3 left", 3),
        (
            "override user=ann --rate 5/365day --for 1h",
            0,
            "per-user: user=ann gets rate 5/365day until",
            2,
        ),
        ("override user=ann --unlimited --for 1h", 0, "unlimited", 9),
        ("ban user=ann --for 1h", 0, "user=ann is banned until", 0),
        ("unban user=ann", 0, "Lifted: per-user: user=ann is banned", 9),
        ("lift user=ann", 0, "Lifted: per-user: user=ann gets unlimited", 0),
        ("shadow per-user --for 1h", 0, "per-user is in shadow until", 9),
        ("lift --limit per-user", 0, "Lifted: per-user is in shadow", 0),
        ("status ip=192.0.2.1", 0, "logins: ip=192.0.2.1: banned for", 0),
        ("unban ip=192.0.2.1", 0, "logins: ip=192.0.2.1: 0 of 1 left", 0),
        ("unban user=ann", 2, "nothing of that kind", 0),
        ("reset usr=ann", 2, "The keys are: ip; team; user", 0),
        ("reset user=ann --limit per-usr", 2, "no limit named `per-usr`", 0),
        ("override user=ann --rate lots --for 1h", 2, "`lots` is not a count", 0),
        ("ban user=ann --for ever", 2, "such as 15m", 0),
        ("reset user=ann --token wrong", 2, "give the admin token", 0),
    ] {
        let (exit, output) = admin(&server, words).await;
        assert!(exit == code && output.contains(printed), "{words}: {output}");
        assert_eq!(admitted(&server, "user", "ann", 9).await, then_admitted, "{words}");
    }
    let audit = std::fs::read_to_string(server.folder.path("audit.log")).unwrap();
    let audit: Vec<Value> = audit.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let actions: Vec<_> = audit.iter().map(|line| line["audit"].as_str().unwrap()).collect();
    assert_eq!(
        actions,
        ["reset", "override", "override", "ban", "unban", "lift", "shadow", "lift", "unban"]
    );
    assert_eq!(
        [&audit[0]["key"], &audit[0]["reason"], &audit[0]["from"]],
        ["user=ann", "ticket-7", "127.0.0.1"]
    );
}

#[tokio::test]
async fn nothing_works_without_the_token_or_from_another_site() {
    let server = Server::serving(POLICY, "").await;
    let ban = || {
        server
            .client
            .post(format!("{}/api/ban", server.admin))
            .body(r#"{"attributes": {"user": "ann"}, "for": "1h"}"#)
    };
    assert_eq!([status(ban()).await, status(ban().bearer_auth("guess")).await], [401, 401]);
    assert_eq!(status(server.client.get(format!("{}/api/status", server.admin))).await, 401);
    let signed =
        || ban().bearer_auth(server.admin_token()).header("content-type", "application/json");
    assert_eq!(status(signed().header("origin", "http://other.example")).await, 403);
    assert_eq!(status(signed().header("sec-fetch-site", "same-site")).await, 403);
    assert_eq!(admitted(&server, "user", "ann", 1).await, 1);

    let own = Server::serving(POLICY, "--admin-token my-own-token").await;
    assert!(!own.said.contains("my-own-token") && !own.dashboard.contains('#'));
    assert_eq!(admin(&own, "status --token my-own-token").await.0, 0);
}

async fn actions_reach_every_node(url: &str) {
    let flags = format!("--redis {url} {PATIENT}");
    let [one, other] = fleet(POLICY, &flags).await;
    assert_eq!(
        (admitted(&other, "user", "ann", 9).await, admitted(&other, "team", "red", 9).await),
        (3, 2)
    );
    for (words, name, value, expected) in [
        ("reset user=ann", "user", "ann", 3),
        ("reset team=red", "team", "red", 2),
        ("override user=ann --rate 7/365day --for 1h", "user", "ann", 4),
        ("shadow per-user --for 1h", "user", "ann", 9),
    ] {
        assert_eq!(admin(&one, words).await.0, 0);
        let mut passed = 0;
        eventually(words, async || {
            passed += admitted(&other, name, value, 9).await;
            passed >= expected
        })
        .await;
        assert!(passed == expected || words.starts_with("shadow"), "{words}: {passed}");
    }
    assert_eq!(admitted(&other, "team", "red", 9).await, 0, "a reset is made once");
    admin(&other, "ban user=bob --for 1h").await;
    eventually("the ban", async || admitted(&one, "user", "bob", 1).await == 0).await;

    drop(other);
    let again = one.restart(Signal::SIGKILL, &format!("serve policy.yaml {flags}")).await;
    assert_eq!(
        (admitted(&again, "user", "bob", 1).await, admitted(&again, "user", "ann", 9).await),
        (0, 9)
    );
}

#[tokio::test]
async fn actions_reach_every_node_and_outlive_them_on_redis() {
    let redis = Redis::start();
    actions_reach_every_node(&redis.url()).await;
    assert!(redis.run::<i64>("TTL tidegate:{nbd}:controls") > 0);
}

#[tokio::test]
async fn actions_reach_every_node_and_outlive_them_on_redis_cluster() {
    let cluster = Cluster::start(Flavour::Redis7);
    actions_reach_every_node(&cluster.url()).await;
}

#[tokio::test]
async fn an_action_that_failed_never_happens_and_a_lost_ban_is_put_back_on_redis() {
    let redis = Redis::start();
    let server =
        Server::serving(POLICY, &format!("--redis {} --redis-timeout 300ms", redis.url())).await;
    let fields = || redis.run::<i64>("HLEN tidegate:{nbd}:controls");
    assert_eq!(admin(&server, "ban user=ann --for 1h").await.0, 0);
    redis.run::<()>("FLUSHALL");
    eventually("the ban and its mark", async || fields() == 2).await;

    redis.freeze(true);
    assert_eq!(admin(&server, "ban user=bob --for 1h").await.0, 2);
    redis.freeze(false);
    eventually("Redis", async || admin(&server, "ban user=eve --for 1h").await.0 == 0).await;
    assert_eq!(fields(), 3);
    assert_eq!(
        (admitted(&server, "user", "ann", 1).await, admitted(&server, "user", "bob", 1).await),
        (0, 1)
    );

    for user in ["ann", "eve"] {
        assert_eq!(admin(&server, &format!("unban user={user}")).await.0, 0);
    }
    assert!(redis.run::<i64>("TTL tidegate:{nbd}:controls") > 3_000, "it outlasts a lifted ban");
}

#[tokio::test]
async fn what_is_left_after_an_override_is_what_is_admitted_on_redis() {
    let redis = Redis::start();
    let flags = format!("--redis {} {PATIENT}", redis.url());
    let server = Server::serving("limits: [{name: each, key: user, rate: 2/h}]", &flags).await;
    assert_eq!(admitted(&server, "user", "ann", 3).await, 2);
    let printed = admin(&server, "override user=ann --rate 9/h --for 1h").await.1;
    assert!(printed.contains("7 of 9 left"), "{printed}");
    assert_eq!(admitted(&server, "user", "ann", 9).await, 7);
}

#[tokio::test]
async fn permits_are_reset_only_by_name_and_their_ban_holds_at_a_gateway() {
    let server =
        Server::serving("limits: [{name: open, key: header.x-user, concurrency: 1}]", "").await;
    assert!(admin(&server, "reset header.x-user=ann").await.1.contains("only permits"));
    assert_eq!(admin(&server, "reset header.x-user=ann --limit open").await.0, 0);
    assert_eq!(admin(&server, "ban header.x-user=ann --for 1h").await.0, 0);
    for (user, expected) in [("ann", 429), ("bob", 200)] {
        let asked = server
            .get("/v1/auth")
            .header("x-user", user)
            .header("x-forwarded-uri", "/")
            .header("x-forwarded-for", "192.0.2.1");
        assert_eq!(crate::support::status(asked).await, expected);
    }
}

#[tokio::test]
async fn no_credential_is_shown_whole_and_a_key_stays_text() {
    let policy = "
deny: {header.x-api-key: sesame-denied}
attributes: {caller: {from: [query.code, ip]}}
limits:
  - {name: by-key, key: header.x-api-key, rate: 1/h, overrides: [{match: {header.x-api-key: sesame-vip}, rate: 0/h}]}
  - {name: by-caller, key: caller, rate: 1/h}
  - {name: by-link, match: {path: '/reset/{token}'}, key: path.token, rate: 1/h}
  - {name: by-user, key: user, rate: 1/h}
  - {name: invites, match: {path: '/invite/{secret}'}, rate: 1/h}
";
    let mut server = Server::serving(policy, "--refusal-log stderr").await;
    let mut shown = String::new();
    for attributes in [
        json!({"header.x-api-key": "sesame-denied"}),
        json!({"header.x-api-key": "sesame-vip"}),
        json!({"header.x-api-key": "sesame-plain"}),
        json!({"path": "/a?code=sesame-query"}),
        json!({"path": "/reset/sesame-link"}),
        json!({"path": "/invite/sesame-invite"}),
        json!({"user": "sesame0123456789abcdefgh"}),
        json!({"user": "line\nbreak\u{1b}[2J"}),
    ] {
        let request = json!({"attributes": attributes});
        server.check(json!([request, request])).await;
        shown += &server.admin("explain", request).await.1.to_string();
        shown += &server
            .admin("ban", json!({"attributes": attributes, "for": "1h"}))
            .await
            .1
            .to_string();
    }
    let printed = admin(&server, "status").await.1;
    assert!(
        printed.contains(r"user=line\nbreak\u{1b}[2J") && printed.contains("--key-id"),
        "{printed}"
    );
    shown += &(server.admin("status", Value::Null).await.1.to_string()
        + &server.metrics().await
        + &printed);
    server.signal(Signal::SIGTERM);
    server.logs(r#""limit":"by-user","key":"user=line\nbreak"#).await;
    server.exit_code().await;
    for file in std::fs::read_dir(server.folder.path("state/tidegate")).unwrap() {
        shown += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
    }
    let all = shown + &server.said;
    let leak = ["sesame-", "sesame0"].iter().find_map(|secret| all.find(secret));
    assert_eq!(
        leak.map(|at| &all
            [all.floor_char_boundary(at.saturating_sub(80))..all.floor_char_boundary(at + 20)]),
        None
    );
}

#[tokio::test]
async fn every_answer_is_as_the_openapi_document_says() {
    let server = Server::serving(&format!("{POLICY}  - {{name: open, concurrency: 9}}"), "").await;
    let document: Value = server.get("/openapi.json").send().await.unwrap().json().await.unwrap();
    let (ann, mut tried) = (json!({"user": "ann"}), Vec::new());
    let ticket = server.check("{}").await.1["ticket"].clone();
    for (route, body, expected) in [
        ("/v1/check", json!({"attributes": ann, "cost": 3}), 200),
        ("/v1/check", json!({"attributes": ann}), 429),
        ("/v1/check", json!([{}]), 200),
        ("/v1/renew", json!({"ticket": ticket}), 200),
        ("/v1/finish", json!({"ticket": ticket, "outcome": "error"}), 200),
        ("/v1/finish", json!({"ticket": ticket}), 404),
        ("/v1/signals", json!({"cpu": 0.5}), 200),
        ("/api/explain", json!({"attributes": ann}), 200),
        ("/api/lookup", json!({"attributes": ann}), 200),
        ("/api/override", json!({"attributes": ann, "to": {"rate": "9/365day"}, "for": "1h"}), 200),
        ("/api/ban", json!({"attributes": ann, "for": "1h"}), 200),
        ("/api/shadow", json!({"limit": "open", "for": "1h"}), 200),
        ("/api/status", Value::Null, 200),
        ("/api/unban", json!({"attributes": ann}), 200),
        ("/api/reset", json!({"limit": "absent"}), 404),
        ("/api/lift", json!({"limit": "open"}), 200),
    ] {
        let (status, answer) = match route.strip_prefix("/api/") {
            Some(call) => server.admin(call, body.clone()).await,
            None => {
                let response = server.post(route, &body).send().await.unwrap();
                (response.status().as_u16(), response.json().await.unwrap())
            }
        };
        assert_eq!(status, expected, "{route}: {answer}");
        let operation = &document["paths"][route][if body.is_null() { "get" } else { "post" }];
        let response = operation["responses"]
            .get(status.to_string())
            .unwrap_or(&document["components"]["responses"]["Error"]);
        for (described, real) in [(&operation["requestBody"], &body), (response, &answer)]
            .into_iter()
            .filter(|(_, real)| !real.is_null())
        {
            let schema = json!({"allOf": [described["content"]["application/json"]["schema"]], "components": document["components"]});
            assert_eq!(
                jsonschema::validate(&schema, real).map_err(|error| error.to_string()),
                Ok(()),
                "{route}"
            );
        }
        tried.push(route);
    }
    assert!(document["paths"].as_object().unwrap().keys().all(|route| matches!(
        &**route,
        "/v1/auth" | "/v1/start"
    )
        || tried.contains(&&**route)));
}
