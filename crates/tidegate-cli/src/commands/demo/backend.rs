//! The API that the demo protects. It has a finite capacity, and can be slowed down.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use tidegate::http::error_response;
use tokio::sync::Semaphore;

use crate::server::{Caller, Frontend, RequestBody};

/// At 800 ms a request that is 625 a second: too few for the full rate, and enough for the floor.
const WORKERS: usize = 500;
/// These make 80 reports a second.
const REPORT_WORKERS: usize = 8;
const REPORT_TIME: Duration = Duration::from_millis(100);
const MAX_SERVICE_MILLIS: u64 = 60_000;

#[derive(Clone)]
pub(super) struct HelloWorld {
    workers: Arc<Semaphore>,
    report_workers: Arc<Semaphore>,
    service_millis: Arc<AtomicU64>,
}

impl HelloWorld {
    pub(super) fn new() -> Self {
        Self {
            workers: Arc::new(Semaphore::new(WORKERS)),
            report_workers: Arc::new(Semaphore::new(REPORT_WORKERS)),
            service_millis: Arc::default(),
        }
    }

    async fn respond(&self, request: Request<RequestBody>) -> Response<Bytes> {
        let message = match request
            .uri()
            .path()
            .strip_prefix("/slow/")
            .filter(|_| request.method() == Method::POST)
        {
            Some(millis) => {
                let Some(millis) =
                    millis.parse().ok().filter(|millis| *millis <= MAX_SERVICE_MILLIS)
                else {
                    return error_response(
                        StatusCode::BAD_REQUEST,
                        "Give up to 60000 milliseconds, as in /slow/800.",
                    );
                };
                self.service_millis.store(millis, Relaxed);
                format!("Each request now takes {millis} ms.")
            }
            None if request.uri().path() == "/reports" => {
                let _worker = self.report_workers.acquire().await;
                tokio::time::sleep(REPORT_TIME).await;
                "Here is your report.".to_owned()
            }
            None => {
                let _worker = self.workers.acquire().await;
                if let millis @ 1.. = self.service_millis.load(Relaxed) {
                    tokio::time::sleep(Duration::from_millis(millis)).await;
                }
                "Hello, world!".to_owned()
            }
        };
        let mut response = Response::new(format!("{{\"message\":\"{message}\"}}\n").into());
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

impl Frontend for HelloWorld {
    const NAME: &'static str = "the HelloWorld backend";
    type Body = Full<Bytes>;

    async fn answer(&self, request: Request<RequestBody>, _: Caller) -> Response<Full<Bytes>> {
        self.respond(request).await.map(Full::new)
    }
}
