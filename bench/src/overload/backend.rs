//! A backend with so many workers and one queue. Like most, it finishes work whose client has left.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use http_body_util::Empty;
use hyper::{Response, StatusCode, body::Bytes, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, time::Instant};

use super::{SERVICE, gradient2::Gradient2};

pub(super) struct Backend {
    /// When each worker is next free. Booking time ahead keeps the capacity exact, whatever the timer does.
    workers: Mutex<Vec<Instant>>,
    /// The baseline is no part of Tidegate, so it gates here, just behind the proxy.
    gradient2: Option<Mutex<Gradient2>>,
}

impl Backend {
    pub(super) fn new(gradient2: bool) -> Self {
        Self { workers: Mutex::default(), gradient2: gradient2.then(Mutex::default) }
    }

    pub(super) fn set_workers(&self, count: usize) {
        let mut workers = self.workers.lock().expect("no panic");
        let backlog_ends = workers.iter().copied().max().unwrap_or_else(Instant::now);
        workers.resize(count, backlog_ends);
    }

    async fn work(&self) -> StatusCode {
        let came = Instant::now();
        if self.gradient2.as_ref().is_some_and(|gate| !gate.lock().expect("no panic").admit()) {
            return StatusCode::SERVICE_UNAVAILABLE;
        }
        let done = self.workers.lock().expect("no panic").iter_mut().min().map(|free| {
            *free = came.max(*free) + SERVICE;
            *free
        });
        tokio::time::sleep_until(done.unwrap_or(came)).await;
        self.gradient2.iter().for_each(|gate| gate.lock().expect("no panic").end(came.elapsed()));
        StatusCode::OK
    }

    pub(super) async fn listen(self: Arc<Self>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let address = listener.local_addr().expect("an address");
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let backend = self.clone();
                let service = service_fn(move |_| {
                    let backend = backend.clone();
                    let work = tokio::spawn(async move { backend.work().await });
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
