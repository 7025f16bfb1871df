//! One HTTP/1 connection, served by hyper.

mod wire;

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
};

use http::{HeaderValue, Request, Response, StatusCode, Version, header};
use hyper::{body::Incoming, server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tidegate::http::error_response;

use super::{Frontend, Http, RequestBody, body::expects_continue};
use crate::{
    net::{IncomingBody, SocketWatch, TRAFFIC, has_unknown_transfer_coding},
    server::{Caller, Connection, HEAD_TIMEOUT, MAX_HEAD_BYTES, Stream},
};
use wire::{Exchange, Wire};

pub(super) async fn serve<D: Frontend>(
    http: &Arc<Http<D>>,
    Connection { stream, caller, socket, .. }: Connection<impl Stream>,
    drained: impl Future<Output = ()>,
) {
    let exchange = Arc::<Exchange>::default();
    let service = service_fn(|request| {
        let (http, exchange, socket) = (&**http, &*exchange, &socket);
        async move { Ok::<_, Infallible>(answer(http, exchange, socket, request, caller).await) }
    });
    let mut settings = Builder::new();
    settings
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        // `Exchange::client_left` tells a client that only stopped sending from one that is gone.
        .half_close(true)
        // Copying a body after its head is cheaper than the kernel's way through `writev`.
        .writev(false);
    let wire = TokioIo::new(Wire::new(stream, exchange.clone()));
    let mut connection = pin!(settings.serve_connection(wire, service).with_upgrades());
    let mut client_left = pin!(exchange.client_left(&socket));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = client_left.as_mut() => return,
        () = drained => connection.as_mut().graceful_shutdown(),
    }
    tokio::select! {
        biased;
        _ = connection => {}
        () = client_left => {}
    }
}

async fn answer<D: Frontend>(
    http: &Http<D>,
    exchange: &Exchange,
    socket: &SocketWatch,
    request: Request<Incoming>,
    caller: Caller,
) -> Response<D::Body> {
    let (head, body) = request.into_parts();
    let body = IncomingBody::Http1(body);
    let has_body = !hyper::body::Body::is_end_stream(&body);
    let body = RequestBody::new(body, &head, exchange.interim.clone(), None);
    if has_body && has_unknown_transfer_coding(&head.headers) {
        let message = "No transfer coding but `chunked` is supported. Use Content-Encoding.";
        return error_response(StatusCode::NOT_IMPLEMENTED, message).map(Into::into);
    }
    let takes_interim = head.version == Version::HTTP_11;
    let may_hold_body_back = has_body && expects_continue(&head.headers);

    let mut answering = pin!(http.frontend.answer(Request::from_parts(head, body), caller));
    let mut had_to_wait = false;
    let mut response = poll_fn(|context| {
        let response = answering.as_mut().poll(context);
        if response.is_pending() && !std::mem::replace(&mut had_to_wait, true) {
            exchange.begin_waiting(context.waker(), takes_interim);
        }
        response
    })
    .await;
    if had_to_wait {
        // The wire wakes this task when it has taken an interim response.
        poll_fn(|_| if exchange.end_waiting() { Poll::Ready(()) } else { Poll::Pending }).await;
    }
    if has_body && socket.has_stopped_sending() {
        exchange.stopped_before_response();
    }

    let is_last = http.is_draining.load(Relaxed);
    if is_last {
        http.last_requests.fetch_add(1, Relaxed);
    }
    // After a refusal, nobody can tell whether the next bytes are the body or another request.
    let is_ambiguous = may_hold_body_back && !response.status().is_success();
    // An idle connection keeps its buffers, and that memory is better spent on new clients.
    if is_last || is_ambiguous || TRAFFIC.is_nearly_full() {
        let close = HeaderValue::from_static("close");
        response.headers_mut().entry(header::CONNECTION).or_insert(close);
    }
    response
}
