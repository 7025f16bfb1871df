//! Headless Chromium, driven over WebDriver.

use std::{os::unix::process::CommandExt, process::Stdio};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde_json::{Value, json};
use tidegate_testkit::{Program, free_port};

use super::{Folder, client, eventually};

pub(crate) struct Browser {
    session: String,
    http: reqwest::Client,
    driver: Program,
    _profile: Folder,
}

impl Browser {
    pub(crate) async fn start() -> Self {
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

    pub(crate) async fn send(&self, command: &str, body: Value) -> Value {
        let response =
            self.http.post(format!("{}{command}", self.session)).json(&body).send().await.unwrap();
        response.json::<Value>().await.unwrap()["value"].take()
    }

    pub(crate) async fn run(&self, script: &str) -> Value {
        self.send("/execute/sync", json!({"script": format!("return {script}"), "args": []})).await
    }

    /// Waits for the element, and returns the path of its commands.
    pub(crate) async fn find(&self, xpath: &str) -> String {
        let mut id = None;
        eventually(xpath, async || {
            let found = self.send("/element", json!({"using": "xpath", "value": xpath})).await;
            id = found["element-6066-11e4-a52e-4f735466cecf"].as_str().map(str::to_owned);
            id.is_some()
        })
        .await;
        format!("/element/{}", id.unwrap())
    }

    pub(crate) async fn click(&self, xpath: &str) {
        eventually(xpath, async || {
            self.send(&format!("{}/click", self.find(xpath).await), json!({})).await.is_null()
        })
        .await;
    }

    pub(crate) async fn type_in(&self, xpath: &str, text: &str) {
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
