//! An open-loop client: it sends on schedule, however slowly the answers come.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use http_body_util::{BodyExt, Empty};
use hyper::{
    Request, StatusCode,
    body::Bytes,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

/// Users give up. It also bounds the connections that an unlimited backend piles up.
pub(super) const TIMEOUT: Duration = Duration::from_secs(1);

/// A request that was served in time. Its latency counts from when it was due to be sent.
pub(super) struct Answer {
    pub(super) at: Duration,
    pub(super) latency: Duration,
}

type Idle = Arc<Mutex<Vec<SendRequest<Empty<Bytes>>>>>;

pub(super) async fn offer(port: u16, per_second: f64, seconds: usize) -> Vec<Answer> {
    let (start, idle, mut requests) = (Instant::now(), Idle::default(), JoinSet::new());
    for nth in 0..(per_second * seconds as f64) as u32 {
        let (due, idle) =
            (start + Duration::from_secs_f64(f64::from(nth) / per_second), idle.clone());
        sleep_until(due).await;
        requests.spawn(async move {
            let status = timeout(TIMEOUT, send(port, idle)).await.ok()?.expect("an answer");
            assert!(matches!(status, StatusCode::OK | StatusCode::SERVICE_UNAVAILABLE), "{status}");
            status.is_success().then(|| Answer { at: start.elapsed(), latency: due.elapsed() })
        });
    }
    requests.join_all().await.into_iter().flatten().collect()
}

async fn send(
    port: u16,
    idle: Idle,
) -> Result<StatusCode, Box<dyn std::error::Error + Send + Sync>> {
    let pooled = idle.lock().expect("no panic").pop().filter(|sender| !sender.is_closed());
    let mut sender = match pooled {
        Some(sender) => sender,
        None => {
            let (sender, connection) =
                http1::handshake(TokioIo::new(TcpStream::connect(("127.0.0.1", port)).await?))
                    .await?;
            tokio::spawn(connection);
            sender
        }
    };
    sender.ready().await?;
    let (head, body) = sender
        .send_request(Request::get("/").header("host", "bench").body(Empty::new())?)
        .await?
        .into_parts();
    body.collect().await?;
    idle.lock().expect("no panic").push(sender);
    Ok(head.status)
}
