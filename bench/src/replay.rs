//! `tidegate replay` on ten million generated lines, on one core.

use std::{
    fs::File,
    io::{BufWriter, Write},
    net::Ipv4Addr,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::process::{peak_memory, tidegate};

const POLICY: &str = "
limits:
  - {name: per-ip, key: ip, rate: 120/min}
  - {name: login, match: {method: POST, path: /login}, key: ip, rate: 5/min}
  - {name: total, rate: 5000/s}";
const LINES_A_SECOND: u64 = 1_000;
const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36";

#[derive(Clone, Copy)]
enum Form {
    Combined,
    Gzipped,
    Json,
}

/// `live` clients send at any time, a few of them much. With `turnover` they give way to new ones, one every five lines.
fn generate(path: &Path, lines: u64, live: u64, turnover: bool, form: Form) -> std::io::Result<()> {
    let file = File::create(path)?;
    let mut out: BufWriter<Box<dyn Write>> = BufWriter::new(match form {
        Form::Gzipped => Box::new(flate2::write::GzEncoder::new(file, flate2::Compression::fast())),
        _ => Box::new(file),
    });
    let mut random = fastrand::Rng::with_seed(1);
    for nth in 0..lines {
        let client =
            (random.f64().powi(2) * live as f64) as u64 + if turnover { nth / 5 } else { 0 };
        let ip = Ipv4Addr::from_bits((client as u32).wrapping_mul(2_654_435_761));
        // One line in twenty-five is a second or two late.
        let second =
            2 + nth / LINES_A_SECOND - if random.u8(..25) == 0 { random.u64(1..=2) } else { 0 };
        let time = format!("{:02}:{:02}:{:02}", second / 3_600, second / 60 % 60, second % 60);
        let (method, path) = match random.u8(..20) {
            0 => ("POST", "/login".into()),
            _ => ("GET", format!("/api/items/{}?page=2", random.u32(..100_000))),
        };
        match form {
            Form::Json => writeln!(
                out,
                r#"{{"time":"2027-01-04T{time}Z","remote_addr":"{ip}","method":"{method}","request_uri":"{path}","status":200,"bytes":512,"http_user_agent":"{AGENT}"}}"#
            ),
            _ => writeln!(
                out,
                r#"{ip} - - [04/Jan/2027:{time} +0000] "{method} {path} HTTP/1.1" 200 512 "-" "{AGENT}""#
            ),
        }?;
    }
    out.flush()
}

/// Seconds, and the most memory held.
fn replay(folder: &Path, lines: u64) -> (f64, u64) {
    let (start, mut memory) = (Instant::now(), 0);
    let mut command = Command::new("taskset");
    command
        .args(["-c", "0"])
        .arg(tidegate())
        .args(["replay", "policy.yaml", "log", "--json"])
        .current_dir(folder);
    let mut child = command
        .stdout(Stdio::from(File::create(folder.join("report")).expect("a file")))
        .spawn()
        .expect("taskset");
    while child.try_wait().expect("a child").is_none() {
        memory = peak_memory(child.id()).unwrap_or(memory);
        std::thread::sleep(Duration::from_millis(10));
    }
    let seconds = start.elapsed().as_secs_f64();
    let report: serde_json::Value =
        serde_json::from_reader(File::open(folder.join("report")).expect("a file"))
            .expect("a report");
    assert!(
        report["requests"] == lines
            && report["skipped_lines"] == 0
            && report["limits"][2]["requests"] == lines,
        "a wrong report"
    );
    (seconds, memory)
}

pub(crate) fn run() {
    println!("tidegate replay with three limits, on one core");
    println!("{:<52} {:>14} {:>10}", "log", "lines a second", "memory, MB");
    let folder = tempfile::tempdir().expect("a folder");
    std::fs::write(folder.path().join("policy.yaml"), POLICY).expect("a file");
    for (name, lines, live, turnover, form) in [
        ("1 million combined lines, 10,000 clients", 1_000_000, 10_000, false, Form::Combined),
        ("10 million, 10,000 clients", 10_000_000, 10_000, false, Form::Combined),
        (
            "10 million, 2 million clients, 10,000 at a time",
            10_000_000,
            10_000,
            true,
            Form::Combined,
        ),
        ("2 million, gzipped", 2_000_000, 10_000, false, Form::Gzipped),
        ("2 million, JSON", 2_000_000, 10_000, false, Form::Json),
    ] {
        generate(&folder.path().join("log"), lines, live, turnover, form)
            .expect("room for the log");
        let (seconds, memory) = replay(folder.path(), lines);
        println!("{name:<52} {:>14.0} {:>10.0}", lines as f64 / seconds, memory as f64 / 1e6);
    }
}
