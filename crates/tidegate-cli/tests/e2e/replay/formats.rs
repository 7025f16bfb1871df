//! Logs as they are really found: out of order, split, compressed, damaged, or not logs at all.

use std::{collections::HashMap, io::Write};

use serde_json::{Value, json};

use super::{line, lines_of, report, traffic};
use crate::support::Folder;

const POLICY: (&str, &str) = ("p.yaml", "limits: [{name: per-ip, key: ip, rate: 6/min, burst: 4}]");

fn counts(report: &Value) -> [u64; 4] {
    ["requests", "allowed", "refused", "skipped_lines"].map(|name| report[name].as_u64().unwrap())
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn the_counts_equal_a_plain_calculation_however_the_log_is_stored() {
    let traffic = traffic(5_000);
    // A token is ten of these, and one arrives each second.
    let (mut buckets, mut refused) = (HashMap::new(), HashMap::<_, u64>::new());
    for (second, ip, _) in &traffic {
        let (tenths, seen) = buckets.entry(ip).or_insert((40, *second));
        (*tenths, *seen) = ((*tenths + second - *seen).min(40), *second);
        if *tenths >= 10 { *tenths -= 10 } else { *refused.entry(ip).or_default() += 1 }
    }
    let all: u64 = refused.values().sum();
    assert!(all > 500);

    let lines = lines_of(&traffic);
    let (clean, mut shuffled) = (lines.concat(), lines.clone());
    shuffled.chunks_mut(7).for_each(<[_]>::reverse);
    let third = |nth| lines.iter().skip(nth).step_by(3).cloned().collect::<String>();
    let folder = Folder::with(&[
        POLICY,
        ("clean", &clean),
        ("shuffled", &shuffled.concat()),
        ("windows", &format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"))),
        ("returns", clean.replace('\n', "\r").trim_end()),
        ("common", &clean.replace(" \"-\" \"curl/8\"", "")),
        ("vhost", &clean.replace("10.0.", "example.com:443 10.0.")),
        ("elsewhere", &clean.replace("2027:00:", "2027:05:").replace("+0000", "+0500")),
        ("by-address", &clean.replace("10.0.", "192.0.2.9:443 10.0.")),
        ("compose", &lines.iter().map(|line| format!("web-1  | {line}")).collect::<String>()),
        ("first", &third(0)),
        ("empty", ""),
    ]);
    std::fs::write(folder.path("rest.gz"), [gzipped(&third(1)), gzipped(&third(2))].concat())
        .unwrap();
    for logs in [
        "clean",
        "shuffled",
        "windows",
        "returns",
        "common",
        "vhost",
        "by-address",
        "compose",
        "elsewhere",
        "rest.gz empty first",
    ] {
        let report = report(&folder, &format!("p.yaml {logs}")).await;
        assert_eq!(counts(&report), [5_000, 5_000 - all, all, 0], "{logs}");
        let limit = &report["limits"][0];
        assert_eq!(
            (&limit["clients"], &limit["clients_refused"]),
            (&json!(buckets.len()), &json!(refused.len()))
        );
        assert_eq!(limit["top_clients"][0]["client"], "ip=10.0.0.0");
        assert_eq!(limit["top_clients"][0]["refused"], refused[&"10.0.0.0".to_owned()]);
        assert_eq!(report["from"], "2027-01-04T00:00:00Z");
    }

    let mut piped = folder.command("replay p.yaml - --json");
    let piped =
        piped.stdin(std::fs::File::open(folder.path("shuffled")).unwrap()).output().await.unwrap();
    assert_eq!(counts(&serde_json::from_slice(&piped.stdout).unwrap())[2], all);
}

#[tokio::test]
async fn a_garbled_request_counts_for_its_address_and_an_unreadable_line_is_named() {
    let garbled = [r"\x16\x03\x01", "-", r#"t3 \"12.1\"\n"#, "", "GET / HTTP/1.1"];
    let log = garbled.map(|request| line("192.0.2.1", 0, request, 400)).concat()
        + "\nsk-secret\n"
        + &line("192.0.2.1", 0, "GET / HTTP/1.1", 200).replace("04/Jan", "32/Jan")
        + &line("192.0.2.1", 0, &"a".repeat(600_000), 200)
        + &line("www.example.com", 0, "GET / HTTP/1.1", 200);
    let report = report(&Folder::with(&[POLICY, ("log", &log)]), "p.yaml log").await;
    assert_eq!(counts(&report), [5, 4, 1, 4]);
    let skipped = report["first_skipped"].as_array().unwrap().iter();
    assert_eq!(
        skipped
            .map(|one| format!("{}: {}", one["line"], one["cause"].as_str().unwrap()))
            .collect::<Vec<_>>(),
        [
            "7: it stops fitting the format at $remote_addr",
            "8: its time cannot be read",
            "9: it is longer than 256 KiB",
            "10: its client is not an IP address"
        ]
    );
}

#[tokio::test]
async fn what_is_not_a_log_is_an_error() {
    let good = line("192.0.2.1", 0, "GET / HTTP/1.1", 200);
    let errors = "2027/01/04 00:00:00 [error] 7#7: *1 open() failed, client: 192.0.2.1\n".repeat(3);
    let folder = Folder::with(&[
        POLICY,
        ("good", &good),
        ("errors", &errors),
        ("mostly", &(good.clone() + &errors)),
        ("app", "{\"ts\": 1800000000, \"msg\": \"started\"}\n"),
        ("empty", "\n"),
    ]);
    std::fs::write(folder.path("cut.gz"), &gzipped(&good.repeat(1_000))[..200]).unwrap();
    std::fs::write(folder.path("wide"), b"\xFF\xFE1\0").unwrap();
    for (logs, words) in [
        ("errors", "errors is not an access log"),
        ("good errors", "errors is not an access log"),
        ("mostly", "3 of 4 lines"),
        ("app", "neither a client nor a path"),
        ("p.yaml", "the policy comes first"),
        ("good --field ip=nosuch", "no field named nosuch"),
        ("cut cut.gz", "given twice"),
        ("empty", "no requests"),
        ("cut.gz", "cut short"),
        ("wide", "UTF-16"),
        ("good ./good", "given twice"),
        (".", "is a folder"),
        ("good --log-format $remote_addr", "has no time"),
        ("good --html errors", "would overwrite"),
    ] {
        let (code, output) = folder.run(&format!("replay p.yaml {logs}")).await;
        assert!(code == 2 && output.contains(words), "{logs}: {output}");
    }
}

#[tokio::test]
async fn a_given_format_brings_headers_proxies_and_fields_of_the_users_own() {
    let policy = "
trusted_proxies: 10.0.0.0/8
limits:
  - {name: per-ip, key: ip, rate: 1/h, shadow: true}
  - {name: per-key, key: [header.x-api-key, tenant], match: {query.q: a b}, rate: 1/h, shadow: true}";
    let log = ["192.0.2.1, 10.0.0.2", "192.0.2.1", "192.0.2.2"].map(|forwarded| {
        format!("10.0.0.1 {forwarded} 04/Jan/2027:00:00:00 +0000 0.1, 0.2 : 0.3 /s?q=a+b \"k\\x221\" 租户\n")
    });
    let folder = Folder::with(&[("p.yaml", policy), ("log", &log.concat())]);
    let format = "log_format own escape=default '$remote_addr $http_x_forwarded_for $time_local '\n\
        '$upstream_response_time $request_uri \"$http_x_api_key\" ${org}';";
    let mut command = folder.command("replay p.yaml log --json --field tenant=$org --log-format");
    let report: Value =
        serde_json::from_slice(&command.arg(format).output().await.unwrap().stdout).unwrap();
    let [by_ip, by_key] = [0, 1].map(|nth| &report["limits"][nth]["top_clients"][0]);
    assert_eq!((&by_ip["client"], &by_ip["refused"]), (&json!("ip=192.0.2.1"), &json!(1)));
    let key = by_key["client"].as_str().unwrap();
    assert!(
        key.ends_with("tenant=租户") && !key.contains("k\"1") && by_key["refused"] == 2,
        "{by_key}"
    );
}

#[tokio::test]
async fn more_lines_and_clients_than_are_kept_give_exact_counts_and_close_estimates() {
    let ip = |nth: u64| std::net::Ipv4Addr::from_bits(nth as u32 + (1 << 24)).to_string();
    let mut log: String = (0..240_000).map(|nth| line(&ip(nth), nth / 10, "-", 400)).collect();
    log += &(line("192.0.2.1", 24_000, "-", 400).repeat(9) + &line("192.0.2.2", 0, "-", 400));
    // Its second line is stamped hours ahead.
    let other = [0, 80_000, 10, 20].map(|second| line("192.0.2.3", second, "-", 400)).concat();
    let report =
        report(&Folder::with(&[POLICY, ("log", &log), ("other", &other)]), "p.yaml log other")
            .await;
    assert_eq!(counts(&report), [240_013, 240_008, 5, 1]);
    assert!(report["first_skipped"][0]["cause"].as_str().unwrap().contains("out of order"));
    let limit = &report["limits"][0];
    assert_eq!(
        (&limit["clients_are_estimated"], &limit["clients_refused"]),
        (&json!(true), &json!(1))
    );
    assert!(limit["clients"].as_u64().unwrap().abs_diff(240_001) < 8_000, "{}", limit["clients"]);
}
