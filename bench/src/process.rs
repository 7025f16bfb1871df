//! Servers in processes of their own, and what they spend.

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;
use tidegate_testkit::Program;

pub(crate) fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().expect("a folder");
    files
        .iter()
        .for_each(|(name, text)| fs::write(folder.path().join(name), text).expect("a file"));
    folder
}

pub(crate) const NGINX_FLAGS: &str = "-p . -c nginx.conf -e stderr";

pub(crate) fn nginx_folder(http: &str) -> TempDir {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let main = "daemon off; master_process off; pid nginx.pid; events { worker_connections 4000; }";
    folder_with(&[(
        "nginx.conf",
        &format!("{main} http {{ keepalive_requests 1000000000; {temporary}\n{http} }}"),
    )])
}

/// Starts a server on the first core, with `arguments` split at spaces and its own files in `folder`.
pub(crate) fn pinned(program: &Path, arguments: &str, port: u16, folder: &Path) -> Program {
    let mut command = Command::new("taskset");
    command
        .env("XDG_STATE_HOME", folder)
        .current_dir(folder)
        .args(["-c", "0"])
        .arg(program)
        .args(arguments.split_whitespace());
    Program::start(
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()),
        port,
    )
}

/// The release binary, which is built beside this one.
pub(crate) fn tidegate() -> std::path::PathBuf {
    let program = std::env::current_exe().expect("our own path").with_file_name("tidegate");
    assert!(program.exists(), "run `cargo build --release` first");
    program
}

/// User and system time so far, over all its threads.
pub(crate) fn cpu_micros(program: &Program) -> f64 {
    threads_cpu_micros(program, "")
}

/// The same, for the threads whose names start with `name`.
pub(crate) fn threads_cpu_micros(program: &Program, name: &str) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", program.id())).expect("Linux's /proc");
    let nanos = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    let is_named = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|own| own.starts_with(name))
    };
    threads.flatten().filter(is_named).filter_map(nanos).sum::<f64>() / 1e3
}

/// The most memory that it has held, in bytes.
pub(crate) fn peak_memory(process: u32) -> Option<u64> {
    bytes_in_status(process, "VmHWM:")
}

pub(crate) fn memory(process: u32) -> Option<u64> {
    bytes_in_status(process, "VmRSS:")
}

fn bytes_in_status(process: u32, label: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(label))?;
    Some(1_024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
}
