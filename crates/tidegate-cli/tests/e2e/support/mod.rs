//! Starts servers on free loopback ports, and waits on what they say and not on the clock.

mod backend;
mod browser;
mod certificates;
mod forward_proxy;
mod nginx;

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
    sync::mpsc,
};

pub(crate) use backend::Backend;
pub(crate) use browser::Browser;
pub(crate) use certificates::Authority;
pub(crate) use forward_proxy::ForwardProxy;
pub(crate) use nginx::start_nginx;

/// How long anything may take before a test calls it hung.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.unwrap_or_else(|_| panic!("timed out: {what}"))
}

/// Polls for something that another process is about to bring about.
pub(crate) async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    soon(what, async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

pub(crate) fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A temporary working directory.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), text).unwrap();
    }

    /// `arguments` are split at spaces. Leading `NAME=value` words set the environment.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        let mut words = arguments.split_whitespace().peekable();
        command
            .env_clear()
            .env("XDG_STATE_HOME", self.path("state"))
            .current_dir(self.0.path())
            .kill_on_drop(true);
        command
            .envs(std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('=')));
        command.args(words).stdin(Stdio::null());
        command
    }

    /// What a command that should work prints.
    pub(crate) async fn output(&self, arguments: &str) -> String {
        let output = soon(arguments, self.command(arguments).output()).await.unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// The exit code, and both outputs together.
    pub(crate) async fn run(&self, arguments: &str) -> (i32, String) {
        let output = soon(arguments, self.command(arguments).output()).await.unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }
}

/// A running `tidegate serve` or `tidegate demo`. Dropping it kills it.
pub(crate) struct Server {
    pub(crate) folder: Folder,
    pub(crate) api: String,
    pub(crate) grpc: String,
    pub(crate) spoe: String,
    pub(crate) admin: String,
    /// With the token, if the server made it.
    pub(crate) dashboard: String,
    pub(crate) proxy: String,
    pub(crate) client: reqwest::Client,
    pub(crate) process: Child,
    log: mpsc::UnboundedReceiver<String>,
    /// The lines of its log that have been waited for or passed over.
    pub(crate) said: String,
}

impl Server {
    pub(crate) async fn serving(policy: &str, flags: &str) -> Self {
        Self::start(Folder::with(&[("policy.yaml", policy)]), &format!("serve policy.yaml {flags}"))
            .await
    }

    pub(crate) async fn proxying(policy: &str, upstream: &str, flags: &str) -> Self {
        Self::serving(policy, &format!("--proxy 127.0.0.1:0 --upstream {upstream} {flags}")).await
    }

    pub(crate) async fn start(folder: Folder, arguments: &str) -> Self {
        let command = folder.command(arguments);
        Self::spawn(folder, command).await
    }

    pub(crate) async fn spawn(folder: Folder, mut command: Command) -> Self {
        command.envs(
            ["TIDEGATE_LISTEN", "TIDEGATE_GRPC", "TIDEGATE_SPOE", "TIDEGATE_ADMIN"]
                .map(|port| (port, "127.0.0.1:0")),
        );
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let (sender, log) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                println!("server: {line}");
                let _ = sender.send(line);
            }
        });
        let client = client().build().unwrap();
        let mut server = Self {
            folder,
            api: String::new(),
            grpc: String::new(),
            spoe: String::new(),
            admin: String::new(),
            dashboard: String::new(),
            proxy: String::new(),
            client,
            process,
            log,
            said: String::new(),
        };
        loop {
            let line = server.logs("").await;
            match line.split_once(" is on ") {
                Some((frontend, url)) if frontend.ends_with("API") => {
                    server.api = url.replace("0.0.0.0", "127.0.0.1")
                }
                Some((frontend, url)) if frontend.ends_with("proxy") => {
                    server.proxy = url.to_owned()
                }
                Some((frontend, url)) if frontend.contains("gRPC") => server.grpc = url.to_owned(),
                Some((frontend, url)) if frontend.ends_with("agent") => {
                    server.spoe = url.to_owned()
                }
                Some((frontend, url)) if frontend.ends_with("admin port") => {
                    server.admin = url.to_owned()
                }
                _ if let Some((_, link)) = line.split_once("dashboard is at ") => {
                    server.dashboard = link.to_owned()
                }
                _ if line.contains("serving") => return server,
                _ => {}
            }
        }
    }

    /// Waits for the next log line that holds `words`.
    pub(crate) async fn logs(&mut self, words: &str) -> String {
        let reading = async {
            loop {
                let line = self.log.recv().await.expect("the server exited");
                self.said += &format!("{line}\n");
                if line.contains(words) {
                    return line;
                }
            }
        };
        soon(words, reading).await
    }

    /// The most memory that it has held, in MiB.
    pub(crate) fn peak_memory(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id().unwrap()))
                .unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    }

    pub(crate) fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(self.process.id().unwrap() as i32),
            signal,
        )
        .unwrap();
    }

    pub(crate) async fn exit_code(&mut self) -> Option<i32> {
        soon("exit", self.process.wait()).await.unwrap().code()
    }

    pub(crate) fn post(&self, route: &str, body: impl ToString) -> reqwest::RequestBuilder {
        self.client.post(format!("{}{route}", self.api)).body(body.to_string())
    }

    /// The status and body of `/v1/check`.
    pub(crate) async fn check(&self, body: impl ToString) -> (u16, Value) {
        let response = self.post("/v1/check", body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// The status and body of a call to the admin API. `null` makes it a GET.
    pub(crate) async fn admin(&self, call: &str, body: Value) -> (u16, Value) {
        let url = format!("{}/api/{call}", self.admin);
        let request =
            if body.is_null() { self.client.get(url) } else { self.client.post(url).json(&body) };
        let response = request.bearer_auth(self.admin_token()).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub(crate) fn admin_token(&self) -> &str {
        self.dashboard.split_once("#token=").unwrap().1
    }

    pub(crate) async fn metrics(&self) -> String {
        self.client
            .get(format!("{}/metrics", self.admin))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    /// Stops it with `signal`, and starts another in the same folder.
    pub(crate) async fn restart(
        mut self,
        signal: nix::sys::signal::Signal,
        arguments: &str,
    ) -> Self {
        self.signal(signal);
        self.exit_code().await;
        Self::start(self.folder, arguments).await
    }

    pub(crate) fn get(&self, route: &str) -> reqwest::RequestBuilder {
        self.client.get(format!("{}{route}", self.api))
    }

    pub(crate) fn through_proxy(&self, target: &str) -> reqwest::RequestBuilder {
        self.client.get(format!("{}{target}", self.proxy))
    }
}

pub(crate) fn client() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy().timeout(TIMEOUT).tls_certs_only([])
}

pub(crate) async fn status(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// A connection for requests that a well-behaved client would not send, or not send in pieces.
pub(crate) struct Wire(TcpStream);

impl Wire {
    pub(crate) async fn send(url: &str, text: &str) -> Self {
        let mut wire = Self(TcpStream::connect(url.trim_start_matches("http://")).await.unwrap());
        wire.write(text).await;
        wire
    }

    pub(crate) async fn write(&mut self, text: &str) {
        self.write_bytes(text.replace('\n', "\r\n").as_bytes()).await;
    }

    pub(crate) async fn write_bytes(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    pub(crate) fn reset(self) {
        socket2::SockRef::from(&self.0).set_linger(Some(Duration::ZERO)).unwrap();
    }

    pub(crate) async fn stop_sending(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    /// The server may hang up part way.
    pub(crate) async fn try_write(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes).await;
    }

    /// Reads until `words` arrive or the connection ends.
    pub(crate) async fn read_until(&mut self, words: &str) -> String {
        let mut read = Vec::new();
        while !String::from_utf8_lossy(&read).contains(words) {
            if soon(words, self.0.read_buf(&mut read)).await.unwrap_or(0) == 0 {
                break;
            }
        }
        String::from_utf8(read).unwrap()
    }
}
