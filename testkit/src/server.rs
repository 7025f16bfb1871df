//! One Redis process.

use std::{
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{free_port, tool, wait_until};

/// Which server to run. `scripts/test` installs them.
#[derive(Clone, Copy, Debug)]
pub enum Flavour {
    /// Redis 7.
    Redis7,
    /// Redis 8.
    Redis8,
    /// Valkey.
    Valkey,
}

impl Flavour {
    fn program(self) -> PathBuf {
        tool(match self {
            Self::Redis7 => "redis7/bin/redis-server",
            Self::Redis8 => "redis8/bin/redis-server",
            Self::Valkey => "valkey/bin/valkey-server",
        })
    }
}

/// A running server that saves nothing.
pub struct Redis {
    /// Its port on 127.0.0.1.
    pub port: u16,
    flavour: Flavour,
    is_sentinel: bool,
    folder: TempDir,
    process: Option<Child>,
}

impl Redis {
    /// Redis 7, with no further settings.
    pub fn start() -> Self {
        Self::start_with(Flavour::Redis7, "")
    }

    /// `config` is lines of its configuration file.
    pub fn start_with(flavour: Flavour, config: &str) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let common =
            format!("bind 127.0.0.1\nport {port}\nsave \"\"\nrepl-diskless-sync-delay 0\n");
        std::fs::write(folder.path().join("redis.conf"), common + config).unwrap();
        let mut redis = Self {
            port,
            flavour,
            is_sentinel: config.contains("sentinel monitor"),
            folder,
            process: None,
        };
        redis.restart();
        redis
    }

    /// Kills it if it runs, and starts it empty on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let program = self.flavour.program();
        let mut command = Command::new(&program);
        command.arg("redis.conf").args(self.is_sentinel.then_some("--sentinel"));
        command.current_dir(self.folder.path()).stdin(Stdio::null()).stdout(Stdio::null());
        let missing =
            |error| panic!("cannot run {}: {error}; scripts/test installs it", program.display());
        self.process = Some(command.spawn().unwrap_or_else(missing));
        wait_until("Redis to listen", || {
            self.try_run::<String>("PING").map_or_else(|error| !error.is_io_error(), |_| true)
        });
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Stops the process where it stands, or lets it go on. Its sockets stay open.
    pub fn freeze(&self, frozen: bool) {
        let process = Pid::from_raw(self.process.as_ref().unwrap().id() as i32);
        kill(process, if frozen { Signal::SIGSTOP } else { Signal::SIGCONT }).unwrap();
    }

    /// With no login.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs a command whose words are split at spaces, on a new connection.
    pub fn try_run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let mut words = redis::Cmd::new();
        words.arg(command.split(' ').collect::<Vec<_>>());
        words.query(&mut redis::Client::open(self.url())?.get_connection()?)
    }

    /// As [`try_run`](Self::try_run), for a command that should work.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    /// The number that follows `label` in `INFO everything`, or zero.
    pub fn info(&self, label: &str) -> f64 {
        let info: String = self.run("INFO everything");
        let after = info.split_once(&format!("\n{label}")).map(|(_, after)| after);
        after.and_then(|after| after.split([',', '\r']).next()?.parse().ok()).unwrap_or(0.0)
    }

    /// How many calls of scripts by their hash it has had. Those are decisions, not heartbeats.
    pub fn script_calls(&self) -> u64 {
        self.info("cmdstat_evalsha:calls=") as u64
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
