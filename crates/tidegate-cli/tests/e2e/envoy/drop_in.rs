//! `serve --from envoy` and `import envoy`.

use std::collections::HashMap;

use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::rate_limit_descriptor::RateLimitOverride,
    service::ratelimit::v3::RateLimitRequest,
};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{Envoy, descriptor, request};
use crate::support::{Folder, Server, status};

const RULES: &str = "
domain: api
descriptors:
  - {key: user, rate_limit: {name: basic, unit: YEAR, requests_per_unit: 2}}
  - {key: user, value: 007, rate_limit: {unlimited: yes}}
  - {key: user, value: blocked, rate_limit: {unit: year}}
  - {key: user, value: friend}
  - {key: user, value: trial, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 0}}
  - {key: team, rate_limit: {name: basic, unit: year, requests_per_unit: 5}}
  - {key: plan, value: gold, rate_limit: {unit: year, requests_per_unit: 9, replaces: [{name: basic}, {name: gone}]}}
  - {key: pool, value: a, quota_mode: true, metadata: {any: [thing]}, rate_limit: {unit: year, requests_per_unit: 0}}
  - {key: pool, value: b, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
";

#[tokio::test]
async fn a_folder_is_served_as_it_is_and_followed() {
    let folder = Folder::with(&[("config/api.yaml", RULES), ("config/..data/api.yaml", RULES)]);
    let mut server = Server::start(folder, "serve --from envoy config").await;
    let envoy = Envoy::of(&server).await;
    for (descriptors, expected) in [
        ("user=ann, user=Ann, user=", "ok: ok 1, ok 1, ok 1"),
        ("user=ann team=red", "ok: ok"),
        ("user=007, user=7, user=friend, user=trial", "ok: unlimited, ok 1, ok, ok"),
        ("user=blocked", "over: over 0"),
        ("user=ann, team=red, plan=gold", "ok: ok, ok, ok 8"),
        ("pool=a, pool=b", "ok: over 0, ok 0"),
        ("pool=a, pool=b, team=red", "over: over 0, over 0, ok 5"),
    ] {
        assert_eq!(envoy.ask(descriptors).await, expected, "{descriptors}");
    }
    let mut own = descriptor("user=ann");
    own.limit = Some(RateLimitOverride { requests_per_unit: 0, unit: 1 });
    let elsewhere = RateLimitRequest { domain: "web".into(), ..request([own.clone()]) };
    assert_eq!(
        [envoy.brief(request([own])).await, envoy.brief(elsewhere.clone()).await],
        ["over: over 0", "ok: ok"]
    );

    server.folder.write("config/web", "domain: api");
    assert!(server.logs("reload failed").await.contains("another file has the domain `api`"));
    server.folder.write("config/web", "domain: web");
    server.logs("policy reloaded").await;
    assert_eq!(envoy.brief(elsewhere).await, "over: over 0");

    let call = json!({"domain": "api", "descriptors": [{"entries": [{"key": "user", "value": "ann"}]}], "hitsAddend": 1});
    let last: Value = server.post("/json", &call).send().await.unwrap().json().await.unwrap();
    assert_eq!(last["overallCode"], "OK");
    assert_eq!(
        last["statuses"][0]["currentLimit"],
        json!({"name": "api.user", "requestsPerUnit": 2, "unit": "YEAR"})
    );
    assert_eq!(status(server.post("/json", &call)).await, 429);
    for bad in ["", "{}", r#"{"domain": "api", "descriptor": []}"#] {
        assert_eq!(status(server.post("/json", bad)).await, 400, "{bad}");
    }
    assert_eq!(server.get("/healthcheck").send().await.unwrap().text().await.unwrap(), "OK");
}

#[tokio::test]
async fn what_that_server_refuses_is_refused_with_its_place() {
    for (descriptors, cause) in [
        ("{key: a, ratelimit: {}}", "did you mean `rate_limit`"),
        ("{key: a, value: b}, {key: a_b}", "duplicate descriptor"),
        ("{key: a, descriptors: [{key: b}, {key: b}]}", "duplicate descriptor"),
        ("{value: a}", "`key` is missing"),
        ("{key: ''}", "the key is empty"),
        ("{key: a, rate_limit: {unit: fortnight}}", "no valid unit"),
        ("{key: a, rate_limit: {requests_per_unit: 1}}", "no valid unit"),
        ("{key: a, rate_limit: {unit: day, unlimited: true}}", "no use for a unit"),
        ("{key: a, rate_limit: {unit: day, name: x, replaces: [{name: x}]}}", "must name another"),
        ("{key: a, rate_limit: {unit: day, replaces: [{name: ''}]}}", "must name another"),
        ("{key: a, value: b, share_threshold: true}", "needs a value with `*`"),
    ] {
        let folder =
            Folder::with(&[("a.yaml", &format!("domain: api\ndescriptors: [{descriptors}]"))]);
        let (code, output) = folder.run("import envoy a.yaml").await;
        assert!(
            code == 2 && output.contains(cause) && output.contains("a.yaml:2:"),
            "{descriptors}: {output}"
        );
    }

    let folder =
        Folder::with(&[("c/a", RULES), ("c/b", "{domain: api, descriptors: [{key: 'x*'}]}")]);
    assert_eq!(folder.run("import envoy c").await.0, 2);
    let (code, output) = folder.run("import envoy c --merge-domains").await;
    assert!(
        code == 1 && output.contains("# NOT CARRIED OVER: the rules at and below api.x*"),
        "{output}"
    );
}

/// Among them, names that a policy would otherwise read as something else.
const KEYS: [&str; 5] = ["a", "path", "ip", "header.X", "domain"];
const VALUES: [&str; 7] = ["x", "X", "xy", "/x/../y/", "no", "1.0", "x: #y"];
const WILDCARDS: [&str; 4] = ["x*", "*y*", "*", "x*y"];

fn random_tree(random: &mut Rng, depth: usize) -> Vec<Value> {
    let mut nodes = Vec::<Value>::new();
    for _ in 0..[12, 4, 3, 0][depth] {
        let value =
            [random.choice(VALUES), random.choice(WILDCARDS), Some("")][random.usize(..3)].unwrap();
        let key = random.choice(KEYS).unwrap();
        let mut node =
            json!({"key": key, "value": value, "descriptors": random_tree(random, depth + 1)});
        node["share_threshold"] = (value.contains('*') && random.bool()).into();
        if random.u8(..4) > 0 {
            node["rate_limit"] = json!({"unit": "year", "requests_per_unit": random.u32(..5)});
        }
        if !nodes.iter().any(|other| other["key"] == key && other["value"] == value) {
            nodes.push(node);
        }
    }
    nodes
}

/// That server's walk, from its description: the limit, and the name of the counter.
fn walk(mut level: &[Value], entries: &[(&str, &str)]) -> Option<(u64, String)> {
    let (mut counter, mut limit) = (String::new(), None);
    for (key, value) in entries {
        let find = |holds: &dyn Fn(&str) -> bool| {
            level.iter().find(|node| node["key"] == *key && holds(node["value"].as_str().unwrap()))
        };
        let is_like = |pattern: &str| {
            let regex = format!("^{}$", regex::escape(pattern).replace(r"\*", ".*"));
            pattern.contains('*') && regex::Regex::new(&regex).unwrap().is_match(value)
        };
        let node = find(&|exact| exact == *value)
            .or_else(|| find(&is_like))
            .or_else(|| find(&str::is_empty))?;
        let counted = if node["share_threshold"] == true { node["value"].as_str()? } else { value };
        counter += &format!("{key}={counted};");
        (limit, level) =
            (node["rate_limit"]["requests_per_unit"].as_u64(), node["descriptors"].as_array()?);
    }
    Some((limit?, counter))
}

#[tokio::test]
async fn the_printed_policy_of_a_random_tree_decides_as_its_walk_does() {
    let mut outcomes = HashMap::<_, u32>::new();
    for seed in 0..6 {
        let random = &mut Rng::with_seed(seed);
        let tree = random_tree(random, 0);
        let folder =
            Folder::with(&[("a.yaml", &json!({"domain": "api", "descriptors": tree}).to_string())]);
        let policy = folder.output("import envoy a.yaml").await;
        let server = Server::serving(&policy, "").await;
        let (envoy, mut counts) = (Envoy::of(&server).await, HashMap::<_, u64>::new());
        for _ in 0..500 {
            let entries: Vec<_> = (0..random.usize(1..4))
                .map(|_| (random.choice(KEYS).unwrap(), random.choice(VALUES).unwrap()))
                .collect();
            let expected = walk(&tree, &entries).map_or("ok: ok".into(), |(limit, counter)| {
                let count = counts.entry(counter).or_default();
                *count += 1;
                limit
                    .checked_sub(*count)
                    .map_or("over: over 0".into(), |left| format!("ok: ok {left}"))
            });
            let mut sent = descriptor(&vec!["="; entries.len()].join(" "));
            for (entry, (key, value)) in sent.entries.iter_mut().zip(&entries) {
                (entry.key, entry.value) = (key.to_string(), value.to_string());
            }
            assert_eq!(
                envoy.brief(request([sent])).await,
                expected,
                "seed {seed}: {entries:?}\n{policy}"
            );
            *outcomes.entry(expected.len()).or_default() += 1;
        }
    }
    assert!(outcomes.len() == 3 && outcomes.values().all(|&count| count > 200), "{outcomes:?}");
}
