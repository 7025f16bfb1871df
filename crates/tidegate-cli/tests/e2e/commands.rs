//! `check`, `test`, `explain`, `demo` and `completions`.

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{Folder, Server, repository, soon, status};

fn helloworld() -> Folder {
    Folder::with(&[("policy.yaml", include_str!("../../helloworld.yaml"))])
}

/// Runs `tidegate test` on files of the repository, and checks how many timelines passed.
pub(crate) async fn assert_timelines_pass(files: &[std::path::PathBuf], flags: &str) {
    let timelines = |file| std::fs::read_to_string(file).unwrap().matches("\n- name:").count();
    let expected = format!("{} passed, 0 failed\n", files.iter().map(timelines).sum::<usize>());
    let output =
        Folder::with(&[]).command(&format!("test {flags}")).args(files).output().await.unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    assert!(output.status.success() && text.ends_with(&expected), "{text}");
}

/// Every case of the project's own, and every example's test.
pub(crate) fn timelines() -> Vec<std::path::PathBuf> {
    let files = |folder| {
        std::fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path())
    };
    let examples = files("examples").filter(|path| path.to_string_lossy().ends_with(".test.yaml"));
    files("crates/tidegate-cli/tests/cases").chain(examples).collect()
}

#[tokio::test]
async fn every_case_and_example_passes() {
    assert_timelines_pass(&timelines(), "").await;
}

#[tokio::test]
async fn test_tells_a_failure_from_a_bad_file() {
    let timeline = |step| {
        format!("- name: t\n  policy: {{limits: [{{name: l, rate: 1/s}}]}}\n  steps:\n    - {step}")
    };
    let folder = Folder::with(&[
        ("fails.yaml", &timeline("{request: {}, times: 2, expect: {allowed: 2, retry_after: 1s}}")),
        ("typo.yaml", &timeline("{request: {}, expect: {alowed: 1}}")),
        ("neither.yaml", &timeline("{at: 1s}")),
        ("empty.yaml", "[]"),
    ]);
    let expected = "FAIL t\n       fails.yaml:4:49: step 1: expected allowed: 2, got allowed: 1\n\n0 passed, 1 failed\n";
    assert_eq!(folder.run("test fails.yaml").await, (1, expected.to_owned()));
    for (file, words) in [
        ("typo.yaml", "did you mean `allowed`?"),
        ("neither.yaml", "either a `reload` or a `request`"),
        ("empty.yaml", "no tests"),
        ("absent.yaml", "cannot read absent.yaml"),
    ] {
        let (code, output) = folder.run(&format!("test fails.yaml {file}")).await;
        assert!(code == 2 && output.contains(words), "{output}");
    }
}

#[tokio::test]
async fn check_says_what_each_limit_admits_or_points_at_the_mistake() {
    let folder = helloworld();
    let (code, output) = folder.run("check policy.yaml").await;
    assert_eq!(code, 0);
    assert!(
        output.contains("per-user\n  Each user gets 600 at once, refilled at 300/min.\n"),
        "{output}"
    );

    folder.write("policy.yaml", "limits:\n  - name: a\n    rate: 1/s\n    brust: 5\n");
    let (code, output) = folder.run("check policy.yaml").await;
    assert_eq!(code, 2);
    for words in ["policy.yaml:4:5", "brust: 5", "^^^^^", "did you mean `burst`?"] {
        assert!(output.contains(words), "{output}");
    }
}

#[tokio::test]
async fn explain_says_why_each_limit_applies_or_not() {
    let folder = helloworld();
    for (request, words) in [
        ("header.X-API-Key=k-alice", "`except` holds: user is present"),
        (
            "header.X-API-Key=k-alice",
            "to user=alice, which gets 6000 at once, refilled at 3000/min, as tier is important",
        ),
        ("ip=192.0.2.1", "its key needs user, which is absent"),
        ("ip=192.0.2.1", "allowed, leaving 59 of anonymous"),
        ("x-api-key=k-bob", "x-api-key: nothing in the policy reads it"),
        ("path=/HEALTH/", "`allow` holds: path is /health"),
    ] {
        let (code, output) = folder.run(&format!("explain policy.yaml {request}")).await;
        assert!(code == 0 && output.contains(words), "{output}");
    }
    assert_eq!(
        folder.run("explain policy.yaml ip=nowhere").await,
        (2, "error: `ip` is not an IP address\n".to_owned())
    );
}

#[tokio::test]
async fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (code, script) = Folder::with(&[]).run(&format!("completions {shell}")).await;
        assert!(code == 0 && script.contains("max-memory"), "{shell}");
    }
}

#[tokio::test]
async fn the_demo_refuses_the_61st_anonymous_request_and_its_curl_lines_run() {
    let mut demo = Server::start(Folder::with(&[]), "demo --proxy 127.0.0.1:0").await;
    for nth in 0..60 {
        let dodging =
            demo.through_proxy("/hello").header("x-forwarded-for", format!("192.0.2.{nth}"));
        assert_eq!(status(dodging.header("x-api-key", format!("invented-{nth}"))).await, 200);
    }
    let refused = demo.through_proxy("/hello").send().await.unwrap();
    assert_eq!(refused.status(), 429);
    assert_eq!(refused.headers()["x-ratelimit-limit"], "60");
    let wait = refused.headers()["retry-after"].to_str().unwrap().to_owned();
    assert_eq!(
        refused.text().await.unwrap(),
        format!(
            r#"{{"error":"Too Many Requests","message":"Rate limit exceeded. Retry after {wait} seconds."}}"#
        )
    );

    let mut printed = BufReader::new(demo.process.stdout.take().unwrap()).lines();
    let mut script = String::new();
    while !script.contains("/v1/check") {
        let line = soon("the demo's text", printed.next_line()).await.unwrap().unwrap();
        script.extend(
            (line.contains("curl ") && !line.contains("--parallel") && !line.contains("/slow/800"))
                .then(|| line + "\n"),
        );
    }
    let output = tokio::process::Command::new("sh")
        .args(["-ec", &script])
        .env("no_proxy", "*")
        .output()
        .await
        .unwrap();
    let output = String::from_utf8(output.stdout).unwrap().to_lowercase();
    for words in ["61 429", "x-ratelimit-limit: 600\r", "hello, world!", r#""limit":"per-user""#] {
        assert!(output.contains(words), "{output}");
    }
}
