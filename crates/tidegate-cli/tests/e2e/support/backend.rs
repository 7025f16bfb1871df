//! A backend that reports what reached it.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use serde_json::{Map, json};
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_rustls::TlsAcceptor;

/// `/echo` streams the body back. `/held` waits for [`Backend::release`]. `/document` sends what was
/// last [published](Backend::publish). `/stream` waits for that after its first line. `/reset` closes the connection.
/// `/status/N` answers with that status, and says that it cost 7. Anything else gets the request described in JSON.
pub(crate) struct Backend {
    pub(crate) url: String,
    state: Arc<State>,
}

struct State {
    connections: AtomicUsize,
    requests: AtomicUsize,
    gate: Semaphore,
    document: Mutex<String>,
}

impl Backend {
    pub(crate) async fn start() -> Self {
        Self::start_with(None).await
    }

    pub(crate) async fn start_with(tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!(
            "http{}://{}",
            if tls.is_some() { "s" } else { "" },
            listener.local_addr().unwrap()
        );
        let state = State {
            connections: 0.into(),
            requests: 0.into(),
            gate: Semaphore::new(0),
            document: Mutex::default(),
        };
        let backend = Self { url, state: Arc::new(state) };
        let state = backend.state.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                state.connections.fetch_add(1, SeqCst);
                let (state, tls) = (state.clone(), tls.clone());
                tokio::spawn(async move {
                    let service = service_fn(|request| answer(state.clone(), request));
                    let http = auto::Builder::new(TokioExecutor::new());
                    match tls {
                        Some(tls) => {
                            http.serve_connection(TokioIo::new(tls.accept(stream).await?), service)
                                .await
                        }
                        None => http.serve_connection(TokioIo::new(stream), service).await,
                    }
                });
            }
        });
        backend
    }

    pub(crate) fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }

    pub(crate) fn requests(&self) -> usize {
        self.state.requests.load(SeqCst)
    }

    pub(crate) async fn has_received(&self, requests: usize) {
        super::eventually("requests at the backend", async || self.requests() >= requests).await;
    }

    pub(crate) fn release(&self, requests: usize) {
        self.state.gate.add_permits(requests);
    }

    pub(crate) fn publish(&self, document: impl ToString) {
        *self.state.document.lock() = document.to_string();
    }
}

async fn answer(
    state: Arc<State>,
    request: Request<Incoming>,
) -> anyhow::Result<Response<BoxBody<Bytes, hyper::Error>>> {
    state.requests.fetch_add(1, SeqCst);
    let (head, body) = request.into_parts();
    let text = match head.uri.path() {
        "/echo" => {
            return Ok(Response::builder()
                .header("content-type", "text/event-stream")
                .body(body.boxed())
                .unwrap());
        }
        "/stream" => {
            let last = async move {
                state.gate.acquire().await.unwrap().forget();
                "last\n"
            };
            let lines = stream::iter(["first\n"]).chain(stream::once(last));
            let body = StreamBody::new(lines.map(|line| Ok(Frame::data(line.into()))));
            return Ok(Response::builder()
                .header("x-accel-buffering", "no")
                .body(BodyExt::boxed(body))?);
        }
        "/reset" => anyhow::bail!("the test asked for a reset"),
        path if let Some(status) = path.strip_prefix("/status/") => {
            return Ok(Response::builder()
                .status(status)
                .header("x-tokens-used", 7)
                .body(BoxBody::default())?);
        }
        "/document" => state.document.lock().clone(),
        path => {
            if path == "/held" {
                state.gate.acquire().await.unwrap().forget();
            }
            let headers = head.headers.iter().map(|(name, value)| {
                (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())
            });
            json!({
                "method": head.method.as_str(),
                "target": head.uri.to_string(),
                "version": format!("{:?}", head.version),
                "headers": headers.collect::<Map<_, _>>(),
                "body": String::from_utf8_lossy(&body.collect().await?.to_bytes()),
            })
            .to_string()
        }
    };
    let response = Response::builder()
        .header("connection", "x-backend-hop")
        .header("x-backend-hop", "1")
        .header("x-backend", "1");
    Ok(response.body(Full::from(text).map_err(|never: Infallible| match never {}).boxed()).unwrap())
}
