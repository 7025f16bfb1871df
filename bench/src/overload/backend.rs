//! A backend with so many workers and one queue. Like most, it finishes work whose client has left.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use http_body_util::Empty;
use hyper::{Response, StatusCode, body::Bytes, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, time::Instant};

use super::{SERVICE, gradient2::Gradient2, queueing::Queues};

/// This tenant's requests take a hundred times as long as those of the tenants after it.
pub(super) const DEAR_TENANT: usize = 1_000;

/// The baselines are no part of Tidegate, so they act here, just behind the proxy.
pub(super) enum Gate {
    None,
    Gradient2(Mutex<Gradient2>),
    Queues(Queues),
}

pub(super) struct Backend {
    /// When each worker is next free. Booking time ahead keeps the capacity exact, whatever the timer does.
    workers: Mutex<Vec<Instant>>,
    gate: Gate,
}

impl Backend {
    pub(super) fn new(gate: Gate) -> Self {
        Self { workers: Mutex::default(), gate }
    }

    pub(super) fn set_workers(&self, count: usize) {
        let mut workers = self.workers.lock().expect("no panic");
        let backlog_ends = workers.iter().copied().max().unwrap_or_else(Instant::now);
        workers.resize(count, backlog_ends);
    }

    /// How long a tenant's requests take.
    pub(super) fn service_time(tenant: usize) -> Duration {
        if tenant == DEAR_TENANT {
            100 * SERVICE / 4
        } else if tenant > DEAR_TENANT {
            SERVICE / 4
        } else {
            SERVICE
        }
    }

    async fn answer(&self, tenant: usize) -> StatusCode {
        let came = Instant::now();
        match &self.gate {
            Gate::None => self.work(tenant).await,
            Gate::Gradient2(gate) => {
                if !gate.lock().expect("no panic").admit() {
                    return StatusCode::SERVICE_UNAVAILABLE;
                }
                self.work(tenant).await;
                gate.lock().expect("no panic").end(came.elapsed());
            }
            Gate::Queues(queues) => {
                let Some(_seat) = queues.wait(tenant).await else {
                    return StatusCode::SERVICE_UNAVAILABLE;
                };
                self.work(tenant).await;
            }
        }
        StatusCode::OK
    }

    async fn work(&self, tenant: usize) {
        let came = Instant::now();
        let done = self.workers.lock().expect("no panic").iter_mut().min().map(|free| {
            *free = came.max(*free) + Self::service_time(tenant);
            *free
        });
        tokio::time::sleep_until(done.unwrap_or(came)).await;
    }

    pub(super) async fn listen(self: Arc<Self>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let address = listener.local_addr().expect("an address");
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let backend = self.clone();
                let service = service_fn(move |request: hyper::Request<_>| {
                    let tenant = request.headers()["x-tenant"]
                        .to_str()
                        .expect("text")
                        .parse()
                        .expect("a number");
                    let backend = backend.clone();
                    let work = tokio::spawn(async move { backend.answer(tenant).await });
                    async {
                        let mut response = Response::new(Empty::<Bytes>::new());
                        *response.status_mut() = work.await.expect("no panic");
                        Ok::<_, Infallible>(response)
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        address
    }
}
