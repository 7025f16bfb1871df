//! Every mistake in a policy is reported at its place, with the likely fix.

use tidegate::Policy;

fn error(policy: &str) -> String {
    policy.parse::<Policy>().unwrap_err().to_string()
}

/// `^` marks where the error should point.
#[track_caller]
fn assert_rejected(marked: &str, words: &str) {
    let before = marked.split('^').next().unwrap();
    let (line, column) =
        (before.split('\n').count(), before.rsplit('\n').next().unwrap().chars().count() + 1);
    let error = error(&marked.replacen('^', "", 1));
    assert!(
        error.starts_with(&format!("policy:{line}:{column}: ")) && error.contains(words),
        "{marked}\n{error}"
    );
}

#[test]
fn a_policy_built_in_code_is_not_blamed_on_a_line() {
    let limit = tidegate::policy::Limit::rate("login", "5/fortnight");
    let error = tidegate::Policy::builder().limit(limit).build().unwrap_err();
    for text in [error.to_string(), error.report().to_owned()] {
        assert!(text.contains("fortnight") && !text.contains("policy:"), "{text}");
    }
}

#[test]
fn mistakes_in_a_limit() {
    for (settings, words) in [
        ("^rat: 1/s", "did you mean `rate`?"),
        ("^Rate: 1/s", "did you mean `rate`?"),
        ("rate: ^100", "such as `100/s`"),
        ("rate: ^5/fortnight", "not a period"),
        ("rate: 1/s, ^rate: 2/s", "appears twice"),
        ("rate: 1/s, algorithm: ^sliding-log", "did you mean `sliding_log`?"),
        ("rate: 1/s, algorithm: fixed_window, burst: ^5", "set `algorithm: token_bucket`"),
        ("rate: 1/s, algorithm: sliding_log, queue: ^5", "does not apply to a sliding_log"),
        ("rate: 1/s, algorithm: leaky_bucket, burst: ^5", "does not apply to a leaky_bucket"),
        ("rate: 1/s, slices: ^5", "set `algorithm: sliding_window`"),
        ("rate: 1/s, burst: ^0", "from 1 to"),
        ("rate: 1/s, burst: ^-3", "not a whole number"),
        ("rate: 1/s, max_wait: ^5", "a number and a unit"),
        ("rate: ^0.5/s, algorithm: sliding_log", "write `1/2s`"),
        ("rate: 1/day, timezone: ^Asia/Shangai", "did you mean `Asia/Shanghai`?"),
        ("rate: 1/h, algorithm: fixed_window, timezone: ^UTC", "has no effect"),
        ("rate: 1/s, on_missing: ^deny", "add `key`"),
        ("rate: 1/s, key: a, on_missing: ^share", "did you mean `shared`?"),
        ("rate: 1/s, key: ^[]", "`key` is empty"),
        ("rate: 1/s, key: ^user ip", "as a list"),
        ("rate: 1/s, key: ^path.id", "no path pattern captures `{id}`"),
        ("rate: 1/s, algorithm: sliding_log, sync: ^lease", "cannot be leased"),
        ("rate: 1/s, queue: 5, sync: ^lease", "cannot go into debt"),
        ("rate: 1/s, headroom: ^10%", "set `sync: local`"),
        ("rate: 1/s, sync: local, headroom: ^10", "such as `20%`"),
        ("rate: 9/s, sync: local, shards: ^2", "never calls Redis"),
        ("rate: 9/s, shards: ^10", "from 1 to 9"),
        ("rate: 1/s, concurrency: ^5", "not both"),
        ("rate: 1/s, hold: ^5s", "does not apply to a rate"),
        ("concurrency: ^lots", "a whole number, `auto`"),
        ("concurrency: {min: 9, max: ^3}", "from 9 to"),
        ("concurrency: 5, burst: ^5", "does not apply to `concurrency`"),
        ("concurrency: 5, sync: ^lease", "a permit cannot be leased"),
        ("concurrency: auto, sync: ^exact", "does not apply to `concurrency: auto`"),
        ("concurrency: 5, overrides: [{match: {a: b}, rate: ^1/s}]", "what kind of limit"),
        ("concurrency: 5, fair_by: ^[]", "`fair_by` is empty"),
        ("concurrency: 5, key: user, fair_by: ^user", "nothing to share"),
        ("concurrency: 5, fair_by: user, queue: ^0", "from 1 to"),
        ("concurrency: 5, overrides: [{match: {a: b}, weight: ^2}]", "add `fair_by`"),
        (
            "concurrency: auto, fair_by: a, overrides: [{match: {a: b}, weight: ^0}]",
            "from 0.01 to 1000",
        ),
        ("rate: 9/s, fair_by: a, overrides: [{match: {a: b}, queue: ^3}]", "share one queue"),
        ("rate: 9/day, fair_by: ^user", "`algorithm: token_bucket`"),
        ("rate: 9/s, algorithm: leaky_bucket, fair_by: ^user", "`burst: 1`"),
        ("rate: 9/s, quota_mode: true, fair_by: ^user", "does not go with"),
        ("rate: 9/s, ban: {after: 1, within: 1s, for: 1s}, fair_by: ^user", "all banned"),
        ("rate: 6/min, fair_by: ^user", "raise `max_wait`"),
        ("breaker: {}, fair_by: ^user", "has neither"),
        ("breaker: {errors: ^50}", "such as `20%`"),
        ("breaker: {}, queue: ^5", "does not apply to a breaker"),
        ("rate: 5/s, adapt: {floor: ^5/s, cpu: 80%}", "not below the rate"),
        ("rate: 5/s, adapt: ^{floor: 1/s}", "watches nothing"),
        ("rate: 5/s, count: ^failures", "write `errors`"),
        ("rate: 5/s, settle_from: ^x-tokens", "`header.x-tokens-used`"),
        ("rate: 5/s, ban: {after: ^0, within: 1h, for: 1h}", "from 1 to"),
        ("rate: 1/s, cost: ^1.5", "not a whole number"),
        ("rate: 1/s, match: ^[]", "`match` is empty"),
        ("rate: 1/s, match: {^user: }", "nothing to be matched against"),
        ("rate: 1/s, match: {user: ^''}", "never matches"),
        ("rate: 1/s, match: {ip: [10.0.0.0/8, ^10.0.0.0/33]}", "not an address or a CIDR range"),
        ("rate: 1/s, match: {path: ^'/users/:id'}", "as `{name}`"),
        ("rate: 1/s, match: {path: ^'/api/.*'}", "looks like a regular expression"),
        ("rate: 1/s, match: {method: ^'GET,POST'}", "as a list"),
        ("rate: 1/s, match: {host: ^'https://a.example'}", "the name alone"),
        ("rate: 1/s, match: {header: {^x-a: b}}", "a name with a dot"),
        ("rate: 1/s, fallback: {body: ^{a: 1}}", "in quotes"),
        ("rate: 1/s, match: {path: ^login}", "write `/login`"),
        ("rate: 1/s, match: {path: ^'/a?b=1'}", "match `query.NAME`"),
        ("rate: 1/s, match: {path: ^'/a/{b}.json'}", "whole segment"),
        ("rate: 1/s, match: {a: {regex: ^'('}}", "unclosed group"),
        ("rate: 1/s, overrides: [^{match: {a: b}}]", "changes nothing"),
        (
            "rate: 1/s, overrides: [{match: {a: b}, rate: 2/s, unlimited: ^true}]",
            "one or the other",
        ),
        ("rate: 1/day, overrides: [{match: {a: b}, rate: ^2/h}]", "keeps its period"),
        ("rate: 1/month, overrides: [{match: {a: b}, rate: ^2/30d}]", "keeps its period"),
        ("rate: 1/s, fallback: {status: ^99}", "from 200 to 599"),
        ("rate: 1/s, fallback: {headers: {a: ^\"b\\nc: d\"}}", "one line"),
        ("rate: 1/s, fallback: {headers: {^Content-Length: 1}}", "the server's to set"),
    ] {
        assert_rejected(&format!("limits:\n  - {{name: 限, {settings}}}"), words);
    }
}

#[test]
fn mistakes_in_the_file() {
    for (policy, words) in [
        ("^", "the file is empty"),
        ("^# nothing yet\n", "the file is empty"),
        ("^limits:\n", "has no `limits`"),
        ("limits: []\nallow: ^{}", "holds for every request"),
        ("^limit: []", "did you mean `limits`?"),
        ("limits: [{name: ^a}]", "has no `rate`"),
        ("limits:\n- {name: a, rate: 1/s}\n- {name: ^a, rate: 2/s}", "already a limit named `a`"),
        ("limits: []\ntrusted_proxies: [^localhost]", "not an address"),
        ("limits: []\nclient_ip_header: ^X-Real-IP", "in `trusted_proxies`"),
        ("limits: []\nipv6_prefix: ^129", "from 1 to 128"),
        ("limits: []\njwt: ^{issuer: me}", "add `secret_env` or `jwks`"),
        ("limits: []\njwt: {secret_env: ^NO_SUCH_SECRET}", "NO_SUCH_SECRET is not set"),
        ("limits: []\nattributes: {^ip: {from: header.x-ip}}", "built-in"),
        ("limits: []\nattributes: {a: {from: b}, b: {from: ^a}}", "a from b from a"),
        ("limits: []\nattributes: {a: {from: b, table: ^no-such.csv}}", "cannot read no-such.csv"),
    ] {
        assert_rejected(policy, words);
    }
}

#[test]
fn yaml_slips_get_a_hint() {
    assert_rejected("limits:\n\t^- name: a", "not tabs");
    assert_rejected("deny:\n  - host: ^*.example.com", "in quotes");
    assert_rejected("# 注\r\ndeny: [{path: /用户/^{id}}]", "in quotes");
    assert!(
        error("limits:\n  - name: a\n    rate: 1/s\n    match:\n").contains("`match` is empty")
    );
}

#[test]
fn every_problem_is_reported_at_once_and_logs_get_no_secret() {
    let policy = "attributes: {u: {from: a, table: {k-secret: x}}, ip: {from: b}}\nlimits: [{name: a, rate: 1}]";
    let error = policy.parse::<Policy>().unwrap_err();
    assert_eq!(error.to_string().lines().count(), 2);
    assert!(
        !self::error("attributes: {u: {from: a, table: {}, k-secret: x}}").contains("k-secret")
    );
    assert!(!error.to_string().contains("k-secret"));
    assert!(error.report().contains("2 | limits: [{name: a, rate: 1}]"), "{}", error.report());
    assert!(
        !self::error("attributes: {u: {from: a, table: {k-secret: x, k-secret: y}}}")
            .contains("k-secret")
    );
}

#[test]
fn a_likely_typo_in_an_attribute_is_a_warning() {
    let policy = "attributes: {user: {from: header.x-user}}\nlimits: [{name: a, rate: 1/s, key: [usr, headers.a, id, ip., ｈｏｓｔ]}]";
    let policy: Policy = policy.parse().unwrap();
    let meant: Vec<_> =
        policy.warnings().iter().map(|warning| warning.rsplit('`').nth(1).unwrap()).collect();
    assert_eq!(meant, ["user", "header.a", "ip", "host"]);
    assert_eq!(policy.caller_attributes(), ["usr", "headers.a", "id", "ip.", "ｈｏｓｔ"]);
}

#[test]
fn json_a_byte_order_mark_and_windows_line_ends_read_the_same() {
    let plain = "limits:\n  - name: a\n    match: {v: 1.10}\n    rate: 1/s\n";
    let described = |text: &str| text.parse::<Policy>().unwrap().to_string();
    assert_eq!(described(&format!("\u{feff}{}", plain.replace('\n', "\r\n"))), described(plain));
    let json = "{\n\t\"$schema\": \"x\",\n\t\"limits\": [{\"name\": \"a\", \"match\": {\"v\": 1.10}, \"rate\": \"1\\/s\"}]\n}";
    assert_eq!(described(json), described(plain));
}
