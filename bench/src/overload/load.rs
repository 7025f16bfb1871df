//! Clients: one that sends on schedule however slowly the answers come, and one that waits for each answer.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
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
    pub(super) tenant: usize,
    pub(super) due: Duration,
    pub(super) at: Duration,
    pub(super) latency: Duration,
}

type Idle = Arc<Mutex<Vec<SendRequest<Empty<Bytes>>>>>;

/// `schedule` has each request's time and tenant, in order.
pub(super) async fn offer(port: u16, schedule: Vec<(Duration, usize)>) -> Vec<Answer> {
    let (start, idle, mut requests) = (Instant::now(), Idle::default(), JoinSet::new());
    for (due, tenant) in schedule {
        let idle = idle.clone();
        sleep_until(start + due).await;
        requests.spawn(async move {
            let status = timeout(TIMEOUT, send(port, tenant, idle)).await.ok()?.expect("an answer");
            assert!(matches!(status.as_u16(), 200 | 429 | 503), "{status}");
            let at = start.elapsed();
            status.is_success().then(|| Answer { tenant, due, at, latency: at - due })
        });
    }
    requests.join_all().await.into_iter().flatten().collect()
}

/// Gives each tenant 24 clients that send again as soon as they are answered. Returns how many of each tenant's
/// requests were served within `period`.
pub(super) async fn keep_busy(port: u16, tenants: &[usize], period: Range<Duration>) -> Vec<usize> {
    let start = Instant::now();
    let client = async |tenant| {
        let (idle, mut served) = (Idle::default(), 0);
        while start.elapsed() < period.end {
            let status = send(port, tenant, idle.clone()).await.expect("an answer");
            served += usize::from(status.is_success() && period.contains(&start.elapsed()));
            if !status.is_success() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        served
    };
    let all_clients =
        async |&tenant| join_all((0..24).map(|_| client(tenant))).await.into_iter().sum();
    join_all(tenants.iter().map(all_clients)).await
}

async fn send(
    port: u16,
    tenant: usize,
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
        .send_request(
            Request::get("/")
                .header("host", "bench")
                .header("x-tenant", tenant)
                .body(Empty::new())?,
        )
        .await?
        .into_parts();
    body.collect().await?;
    idle.lock().expect("no panic").push(sender);
    Ok(head.status)
}
