//! Names in any script, and files as editors and spreadsheets save them.

use serde_json::{Value, json};

use crate::support::{Backend, Folder, Server, eventually};

const POLICY: &str = "attributes:
  用户: {from: header.x-key, table: 密钥.csv}
limits:
  - {name: 每个用户 «é» 🙂, match: {path: /搜索/*}, key: 用户, rate: 1/h}
";
const TABLE: &str = "API 密钥,用户\nk-1,张三\n";
const NAME: &str = "每个用户 «é» 🙂";

#[tokio::test]
async fn names_and_keys_in_any_script_reach_every_header_metric_and_page() {
    let (folder, app) =
        (Folder::with(&[("策略.yaml", POLICY), ("密钥.csv", TABLE)]), Backend::start().await);
    let arguments = format!(
        "serve 策略.yaml --proxy 127.0.0.1:0 --upstream {} --refusal-log 拒绝.log",
        app.url
    );
    let server = Server::start(folder, &arguments).await;
    let search =
        async || server.through_proxy("/搜索/书").header("x-key", "k-1").send().await.unwrap();
    assert_eq!(search().await.status(), 200);
    let refusal = search().await;
    let header = refusal.headers()["ratelimit"].to_str().unwrap();
    assert_eq!(refusal.status(), 429);
    assert!(
        percent_encoding::percent_decode_str(header)
            .decode_utf8()
            .unwrap()
            .starts_with(&format!("\"{NAME}\";r=0"))
    );

    assert_eq!(
        server.check(json!({"attributes": {"用户": "张三", "path": "/搜索"}})).await.1["limit"],
        NAME
    );
    let entries = json!([{"key": "用户", "value": "张三"}, {"key": "path", "value": "/搜索"}]);
    let envoy = server
        .post("/json", json!({"domain": "域", "descriptors": [{"entries": entries}]}))
        .send()
        .await
        .unwrap();
    assert_eq!(envoy.json::<Value>().await.unwrap()["statuses"][0]["currentLimit"]["name"], NAME);
    assert!(
        server.metrics().await.contains(&format!(
            "tidegate_decisions_total{{limit=\"{NAME}\",result=\"refused\"}} 3"
        ))
    );
    assert!(server.admin("status", Value::Null).await.1.to_string().contains("用户=张三"));
    let log = || std::fs::read_to_string(server.folder.path("拒绝.log")).unwrap_or_default();
    eventually("the refusal log", async || log().contains(NAME) && log().contains("张三")).await;
    assert!(server.folder.output("docs 策略.yaml").await.contains(&format!("## {NAME}")));
}

#[tokio::test]
async fn a_policy_and_its_table_mean_the_same_however_they_were_saved() {
    let explain = async |policy: &str, table: &str| {
        Folder::with(&[("p.yaml", policy), ("密钥.csv", table)])
            .output("explain p.yaml header.x-key=k-1 path=/搜索")
            .await
    };
    let clean = explain(POLICY, TABLE).await;
    assert!(clean.contains("张三"));
    let ways: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.replace('\n', "\r"),
        |text| format!("\n\n{}", text.replace('\n', "  \n\n")),
        |text| text.trim_end().to_owned(),
    ];
    for saved in ways {
        assert_eq!(explain(&saved(POLICY), &saved(TABLE)).await, clean);
    }

    // As a spreadsheet saves it on Windows in Chinese, and as "Unicode text".
    for table in [&b"k-1,\xD5\xC5\xC8\xFD"[..], b"\xFF\xFEk\0"] {
        let folder = Folder::with(&[("p.yaml", POLICY)]);
        std::fs::write(folder.path("密钥.csv"), table).unwrap();
        let (code, output) = folder.run("check p.yaml").await;
        assert!(code == 2 && output.contains("save it as UTF-8"), "{output}");
    }
}
