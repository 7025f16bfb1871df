//! Any server that listens on one port.

use std::{
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::wait_until;

/// Where `scripts/test` has installed something.
pub fn tool(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tools").join(path)
}

/// A running server. Dropping it kills it.
pub struct Program(Child);

impl Program {
    /// The command for one of the installed tools.
    pub fn command(name: &str) -> Command {
        Command::new(tool(&format!("{name}/bin/{name}")))
    }

    /// Returns once it listens on `port` of 127.0.0.1.
    pub fn start(command: &mut Command, port: u16) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let missing = |error| panic!("cannot run {name}: {error}; scripts/test installs it");
        let mut program = Self(command.stdin(Stdio::null()).spawn().unwrap_or_else(missing));
        wait_until(&name, || {
            assert!(program.0.try_wait().unwrap().is_none(), "{name} exited");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        program
    }

    /// Sends SIGTERM, and waits for it to exit with 0.
    pub fn terminate(&mut self) {
        kill(Pid::from_raw(self.id() as i32), Signal::SIGTERM).unwrap();
        assert!(self.0.wait().unwrap().success());
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
