//! The dashboard, in a real browser.

use std::{os::unix::process::CommandExt, process::Stdio};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde_json::{Value, json};
use tidegate_testkit::{Program, free_port};

use super::admitted;
use crate::support::{Backend, Folder, Server, client, eventually};

/// Headless Chromium, driven over WebDriver.
struct Browser {
    session: String,
    http: reqwest::Client,
    driver: Program,
    _profile: Folder,
}

impl Browser {
    async fn start() -> Self {
        let (port, profile) = (free_port(), Folder::with(&[]));
        let mut command = Program::command("chromedriver");
        let driver = Program::start(
            command.arg(format!("--port={port}")).stdout(Stdio::null()).process_group(0),
            port,
        );
        let mut flags = vec![format!("--user-data-dir={}", profile.path("").display())];
        let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1300,2000";
        flags.extend(quiet.split_whitespace().map(str::to_owned));
        // It will not start as root with its sandbox.
        flags.extend(nix::unistd::geteuid().is_root().then(|| "--no-sandbox".into()));
        let (session, http) =
            (format!("http://127.0.0.1:{port}/session"), client().build().unwrap());
        let mut browser = Self { session, http, driver, _profile: profile };
        let options = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let started = browser.send("", json!({"capabilities": {"alwaysMatch": options}})).await;
        browser.session +=
            &format!("/{}", started["sessionId"].as_str().unwrap_or_else(|| panic!("{started}")));
        browser
    }

    async fn send(&self, command: &str, body: Value) -> Value {
        let response =
            self.http.post(format!("{}{command}", self.session)).json(&body).send().await.unwrap();
        response.json::<Value>().await.unwrap()["value"].take()
    }

    async fn run(&self, script: &str) -> Value {
        self.send("/execute/sync", json!({"script": format!("return {script}"), "args": []})).await
    }

    /// Waits for the element, and returns the path of its commands.
    async fn find(&self, xpath: &str) -> String {
        let mut id = None;
        eventually(xpath, async || {
            let found = self.send("/element", json!({"using": "xpath", "value": xpath})).await;
            id = found["element-6066-11e4-a52e-4f735466cecf"].as_str().map(str::to_owned);
            id.is_some()
        })
        .await;
        format!("/element/{}", id.unwrap())
    }

    async fn click(&self, xpath: &str) {
        eventually(xpath, async || {
            self.send(&format!("{}/click", self.find(xpath).await), json!({})).await.is_null()
        })
        .await;
    }

    async fn type_in(&self, xpath: &str, text: &str) {
        let keys = json!({"text": text});
        eventually(xpath, async || {
            self.send(&format!("{}/value", self.find(xpath).await), keys.clone()).await.is_null()
        })
        .await;
    }
}

impl Drop for Browser {
    /// The browser is the driver's child, and would outlive it.
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.driver.id() as i32), Signal::SIGKILL);
    }
}

#[tokio::test]
async fn an_operator_finds_the_hot_key_and_bans_it_in_chromium() {
    let policy = "limits: [{name: per-user, key: user, rate: 100/365day}, {name: idle, key: team, rate: 1/s}]";
    let (server, browser) = tokio::join!(Server::serving(policy, ""), Browser::start());
    browser.send("/url", json!({"url": server.dashboard})).await;
    browser.find("//*[@id='never-matched']//td[.='per-user']").await;
    assert_eq!(browser.run("location.hash").await, "");

    let markup = "<img src=x onerror=\"document.title='run'\">\nb";
    for (user, times) in [("ann", 3), ("mallory", 60), (markup, 2)] {
        assert_eq!(admitted(&server, "user", user, times).await, times);
    }
    let (card, hottest) =
        ("//article[@data-limit='per-user']", "//table[.//th[.='Heaviest']]/tr[2]");
    browser.find(&format!("{card}//span[contains(., 'allowed')]/b[. != '0/s']")).await;
    browser
        .find(&format!("{card}{hottest}[td[1]='user=mallory' and td[2]='60' and td[3]='40 / 100']"))
        .await;
    browser.find(&format!("{card}//td[starts-with(., 'user=<img src=x')]")).await;
    browser.find("//*[@id='never-matched']//td[.='65 requests had no key']").await;
    browser.find("//*[@id='policy']/pre[contains(., 'Each user gets 100/365day')]").await;

    browser.click(&format!("{card}{hottest}//button[.='Ban']")).await;
    browser.find("//dialog[@open]//*[.='per-user: user=mallory']").await;
    browser.type_in("//dialog//input[@name='reason']", "scraping").await;
    browser.click("//dialog//button[.='Confirm']").await;
    browser.find("//*[@id='controls']//td[.='user=mallory']").await;
    assert_eq!(
        (admitted(&server, "user", "mallory", 1).await, admitted(&server, "user", "ann", 1).await),
        (0, 1)
    );
    browser.find("//*[@id='refusals']//tr[td[.='429'] and td[.='user=mallory']]").await;
    browser.find("//*[@id='audit']//td[.='scraping']").await;

    browser.type_in("//textarea", "user = mallory").await;
    browser.click("//button[.='Explain']").await;
    browser.find("//*[@id='explanation']//*[.='would be refused']").await;
    browser.click("//*[@id='explanation']//button[.='Unban']").await;
    browser.click("//dialog//button[.='Confirm']").await;
    browser.find("//*[@id='controls'][not(*)]").await;
    assert_eq!(admitted(&server, "user", "mallory", 50).await, 40, "explaining charged nothing");

    let outside = "performance.getEntriesByType('resource').filter((one) => !one.name.startsWith(location.origin)).length";
    assert_eq!(
        browser.run(&format!("[document.title, document.images.length, {outside}]")).await,
        json!(["Tidegate", 0, 0])
    );
    assert_eq!(browser.send("/se/log", json!({"type": "browser"})).await, json!([]));

    // Another origin's page gets nowhere, even with the token.
    browser.send("/url", json!({"url": Backend::start().await.url})).await;
    let ban = format!(
        "fetch('{}/api/ban', {{method: 'POST', headers: {{authorization: 'Bearer {}', 'content-type': 'application/json'}},
            body: JSON.stringify({{attributes: {{user: 'ann'}}, for: '1h'}})}}).then(() => 'sent', () => 'blocked')",
        server.admin,
        server.admin_token()
    );
    assert_eq!(
        (browser.run(&ban).await, admitted(&server, "user", "ann", 1).await),
        (json!("blocked"), 1)
    );
}
