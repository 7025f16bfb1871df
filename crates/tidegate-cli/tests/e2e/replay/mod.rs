//! `replay`, `suggest` and `docs`.

mod advice;
mod formats;
mod real_logs;
mod reports;

use serde_json::Value;

use crate::support::Folder;

/// A line of a combined log, `second` seconds into a day.
fn line(ip: &str, second: u64, request: &str, status: u16) -> String {
    let (hour, minute, second) = (second / 3_600, second / 60 % 60, second % 60);
    format!(
        "{ip} - - [04/Jan/2027:{hour:02}:{minute:02}:{second:02} +0000] \"{request}\" {status} 12 \"-\" \"curl/8\"\n"
    )
}

/// A seeded hour of traffic, in order: the second, the client and the path. A few clients send most of it.
fn traffic(requests: u64) -> Vec<(u64, String, String)> {
    let mut random = fastrand::Rng::with_seed(8);
    let request = |nth: u64| {
        let client = (random.f64().powi(4) * 400.0) as u32;
        let path = match random.u8(..10) {
            0 => "/login".to_owned(),
            1..4 => format!("/users/{}", random.u32(1..10_000)),
            4..7 => "/app.js".to_owned(),
            _ => format!("/page-{}", random.lowercase()),
        };
        (nth * 3_600 / requests, format!("10.0.{}.{}", client / 256, client % 256), path)
    };
    (0..requests).map(request).collect()
}

fn lines_of(traffic: &[(u64, String, String)]) -> Vec<String> {
    traffic
        .iter()
        .map(|(second, ip, path)| line(ip, *second, &format!("GET {path} HTTP/1.1"), 200))
        .collect()
}

async fn report(folder: &Folder, arguments: &str) -> Value {
    serde_json::from_str(&folder.output(&format!("replay {arguments} --json")).await).unwrap()
}
