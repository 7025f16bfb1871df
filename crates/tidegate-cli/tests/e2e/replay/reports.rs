//! What a replay says, in each of its forms.

use serde_json::{Value, json};

use super::{line, lines_of, report, traffic};
use crate::support::{Browser, Folder};

fn json_lines(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

#[tokio::test]
async fn a_limit_that_the_log_cannot_exercise_is_named_with_the_cause() {
    let policy = "
attributes: {user: {from: header.x-api-key, table: {k: ann}}}
deny: {path: /secret}
limits:
  - {name: per-user, key: user, rate: 1/s}
  - {name: running, concurrency: 1}
  - {name: elsewhere, match: {path: /other}, rate: 1/s}
  - {name: anonymous, except: {user: '*'}, key: ip, rate: 9/s}";
    let log = ["/", "/secret"]
        .map(|path| line("192.0.2.1", 0, &format!("GET {path} HTTP/1.1"), 200))
        .concat();
    let output =
        Folder::with(&[("p.yaml", policy), ("log", &log)]).output("replay p.yaml log").await;
    for words in [
        "per-user: the log has no header.x-api-key, which user comes from",
        "running: no durations were read",
        "elsewhere: no request matches it",
        "Note: the log has no header.x-api-key",
        "deny\n  Refused with 403.\n  Would refuse 1 ",
    ] {
        assert!(output.contains(words), "{words}\n{output}");
    }
}

#[tokio::test]
async fn delays_permits_statuses_and_bans_follow_the_log() {
    let policy = "
limits:
  - {name: paced, match: {path: /paced}, rate: 1/s, algorithm: leaky_bucket, queue: 2}
  - {name: running, match: {path: /slow}, key: ip, concurrency: 1, max_wait: 3s}
  - {name: failures, match: {path: /login}, key: ip, rate: 2/h, count: {status: [401]}, ban: {after: 1, within: 1h, for: 1day}}";
    let request = |path, ended: u64, status, duration| json!({"ts": 1_800_000_000 + ended, "ip": "192.0.2.1", "path": path, "status": status, "duration": duration});
    let logins = [200, 200, 200, 401, 401, 200, 200]
        .into_iter()
        .zip(0..)
        .map(|(status, nth)| request("/login", nth, status, 0));
    // All three began at once.
    let slow = [2, 4, 6].map(|takes| request("/slow", takes, 200, takes));
    let log =
        json_lines(vec![request("/paced", 0, 200, 0); 5].into_iter().chain(slow).chain(logins));
    let report = report(&Folder::with(&[("p.yaml", policy), ("log", &log)]), "p.yaml log").await;
    let figures = |nth: usize| {
        ["requests", "delayed", "refused", "longest_delay_ms", "clients_refused"]
            .map(|name| report["limits"][nth][name].as_u64().unwrap())
    };
    assert_eq!([0, 1, 2].map(figures), [[5, 2, 2, 2_000, 1], [3, 1, 1, 2_000, 1], [7, 0, 2, 0, 1]]);
    assert_eq!((&report["delayed"], &report["refused"]), (&json!(3), &json!(5)));
    assert_eq!(report["limits"][2]["clients"], 1);
}

#[tokio::test]
async fn against_an_old_policy_it_says_who_changes_and_can_fail_a_build() {
    let log = [("192.0.2.1", "/a", 5), ("192.0.2.2", "/b", 4), ("192.0.2.3", "/c", 1)]
        .map(|(ip, path, times)| line(ip, 0, &format!("GET {path} HTTP/1.1"), 200).repeat(times));
    let policy =
        |path| format!("limits: [{{name: l, match: {{path: {path}}}, key: ip, rate: 2/h}}]");
    let folder =
        Folder::with(&[("new", &policy("/a")), ("old", &policy("/b")), ("log", &log.concat())]);
    let against = report(&folder, "new log --against old").await["against"].take();
    let change = |requests, ip, before, after| json!({"requests": requests, "clients": 1, "top_clients": [{"client": ip, "refused_before": before, "refused_after": after}]});
    assert_eq!(against["newly_refused"], change(3, "ip=192.0.2.1", 0, 3));
    assert_eq!(against["no_longer_refused"], change(2, "ip=192.0.2.2", 2, 0));
    for (flags, expected) in [
        ("--max-refused 30%", 0),
        ("--max-refused 29.9%", 1),
        ("--against new --max-newly-refused 0%", 0),
        ("--against old --max-newly-refused 10%", 1),
        ("--max-refused 5", 2),
    ] {
        assert_eq!(folder.run(&format!("replay new log {flags}")).await.0, expected, "{flags}");
    }
}

#[tokio::test]
async fn text_from_the_log_stays_text_in_the_terminal_and_in_chromium() {
    let agent = "</title><img src=x onerror=alert(1)>\u{1b}[2J\u{202e}\n中";
    let policy = "limits: [{name: '<b>agents', key: header.user-agent, rate: 1/min}, {name: per-ip, key: ip, rate: 9/min}]";
    let odd = json_lines(vec![
        json!({"time": "2027-01-04T00:30:00Z", "ip": "192.0.2.1", "user_agent": agent});
        9_000
    ]);
    let folder = Folder::with(&[
        ("p.yaml", policy),
        ("odd", &odd),
        ("usual", &lines_of(&traffic(2_000)).concat()),
    ]);
    let output = folder.output("replay p.yaml odd usual --html report.html").await;
    let shown = r"</title><img src=x onerror=alert(1)>\u{1b}[2J\u{202e}\n中";
    assert!(output.contains(shown) && !output.contains(['\u{1b}', '\u{202e}']), "{output}");

    let browser = Browser::start().await;
    browser
        .send("/url", json!({"url": format!("file://{}", folder.path("report.html").display())}))
        .await;
    let first = browser.run("document.querySelector('td').textContent").await;
    assert_eq!(first, format!("header.user-agent={shown}"));
    assert_eq!(browser.run("document.querySelectorAll('img, h2 b, script, link').length").await, 0);
    let drawn = "[...document.querySelectorAll('svg')].map(plot => plot.querySelector('rect, path').getBBox().height > 0)";
    assert_eq!(browser.run(drawn).await, json!(vec![true; 5]));
    assert_eq!(browser.send("/se/log", json!({"type": "browser"})).await, json!([]));
}
