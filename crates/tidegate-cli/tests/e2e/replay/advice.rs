//! `suggest` and `docs`.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;

use super::{lines_of, report, traffic};
use crate::support::Folder;

#[tokio::test]
async fn a_suggested_policy_is_valid_in_shadow_and_touches_what_it_says() {
    let log = lines_of(&traffic(20_000)).concat();
    let folder = Folder::with(&[("log", &log)]);
    let mut command = folder.command("suggest - --capacity 1000/s --instances 4");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(log.as_bytes()).await.unwrap();
    let policy = String::from_utf8(child.wait_with_output().await.unwrap().stdout).unwrap();
    assert!(
        policy.contains("Each of 4 instances takes 300/s") && policy.contains("/users/{id}"),
        "{policy}"
    );
    assert!(!policy.contains("app.js"), "{policy}");

    folder.write("p.yaml", &policy);
    let (code, output) = folder.run("check p.yaml").await;
    assert!(code == 0 && !output.contains("warning"), "{output}");
    let report = report(&folder, "p.yaml log").await;
    assert_eq!(report["refused"], 0);
    let (limits, policy) = (report["limits"].as_array().unwrap(), policy.replace(',', ""));
    let claims: Vec<_> = policy.lines().filter(|line| line.contains("# Would touch")).collect();
    assert_eq!(claims.len(), limits.len());
    for (claim, limit) in claims.iter().zip(limits) {
        assert!(
            claim.contains(&format!(" {} of {} requests", limit["refused"], limit["requests"])),
            "{claim}"
        );
        let clients = format!(" {} of {} clients", limit["clients_refused"], limit["clients"]);
        assert!(limit["clients"].is_null() || claim.contains(&clients), "{claim}");
    }
    assert!((1..=4).contains(&limits[0]["clients_refused"].as_u64().unwrap()), "{policy}");

    let (code, output) = folder.run("suggest log --key header.x-api-key").await;
    assert!(code == 2 && output.contains("the log has no header.x-api-key"), "{output}");
}

#[tokio::test]
async fn the_page_for_clients_has_the_tiers_and_nothing_private() {
    let policy = "
attributes:
  user: {from: header.x-api-key, table: {PRIVATE-1: PRIVATE-2}}
  tier: {from: user, table: {PRIVATE-2: paid}, default: free}
  level: {from: header.x-internal}
deny: {ip: 203.0.113.0/24}
allow: {header.x-bypass: PRIVATE-3}
limits:
  - {name: anonymous, except: [{user: '*'}, {ip: 203.0.113.9}, {header.x-PRIVATE: '*'}], key: ip, rate: 60/min}
  - name: per-user
    key: user
    rate: 300/min
    overrides: [{match: {user: PRIVATE-2}, rate: 7777/min}, {match: [{level: PRIVATE-8}], unlimited: true},
      {match: {host: private.test}, rate: 7777/min}, {match: {tier: paid}, rate: 3000/min}]
  - {name: exports, match: {method: POST, path: '/export/{id}'}, key: user, concurrency: 2}
  - {name: PRIVATE-4, match: {tenant: PRIVATE-5}, rate: 1/s}
  - {name: PRIVATE-6, match: [{host: 203.0.113.1}, {path: /hook/PRIVATE0123456789abcdef}], rate: 1/s}
  - {name: PRIVATE-7, rate: 1/s, shadow: true}";
    let page = Folder::with(&[("p.yaml", policy)]).output("docs p.yaml").await;
    for hidden in ["private", "203.0.113", "7777"] {
        assert!(!page.to_lowercase().contains(hidden), "{hidden}\n{page}");
    }
    for words in [
        "except when the request gives its `user`",
        "| When the `tier` is `paid` | 3000/min, and up to 3000 at once |",
        "| Otherwise | 300/min, and up to 300 at once |",
        "the method is `POST` and the path is `/export/{id}`",
        "2 in progress at once",
        "terms of their own",
        "Retry-After",
    ] {
        assert!(page.contains(words), "{words}\n{page}");
    }
}
