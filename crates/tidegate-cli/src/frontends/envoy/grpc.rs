//! The gRPC port. `ShouldRateLimit` is served straight from `h2`, and the rest through tonic, with no task for each call.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header};
use prost::Message;
use tokio::time::{Instant, interval_at, timeout_at};
use tonic::Status;

use super::{
    RateLimitService, processor,
    proto::{METHOD, PROCESS, RateLimitRequest, RateLimitResponse},
    standard_services::StandardServices,
    tonic_bridge::{self, incoming},
};
use crate::{
    frontends::{
        api::Access,
        body::{BODY_TIMEOUT, Gathered, MAX_BODY_BYTES, Overflow},
    },
    net::admit_traffic,
    server::{Caller, Connection, Lifecycle, Protocol, Stream, accept_http2, stream_bytes},
};

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
/// A quarter of a call's deadline is left for the answer to travel, up to this.
const MAX_TRAVEL: Duration = Duration::from_millis(50);

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

pub(crate) struct Grpc {
    service: RateLimitService,
    standard: StandardServices,
    access: Access,
    ping_every: Duration,
}

impl Protocol for Grpc {
    const NAME: &'static str = "Envoy's gRPC service";

    async fn speak(
        self: &std::sync::Arc<Self>,
        Connection { stream, caller, .. }: Connection<impl Stream>,
        draining: impl Future<Output = ()> + Send,
    ) {
        let Some(mut connection) = accept_http2(stream).await else { return };
        let (mut calls, mut draining) = (FuturesUnordered::new(), pin!(draining.fuse()));
        let mut pings = connection.ping_pong();
        let mut ping_times = interval_at(Instant::now() + self.ping_every, self.ping_every);
        // Every call that has come is answered before the connection is polled again, so that the
        // answers leave in one write.
        poll_fn(|context| {
            if draining.as_mut().poll(context).is_ready() {
                connection.graceful_shutdown();
            }
            // A stream is quiet for as long as its response lasts, and closing it as idle would release its permits.
            while ping_times.poll_tick(context).is_ready() {
                if let Some(pings) = pings.as_mut().filter(|_| !calls.is_empty()) {
                    // No further ping is sent while the last one is unanswered, so a dead peer still times out.
                    let _ = pings.poll_pong(context);
                    let _ = pings.send_ping(h2::Ping::opaque());
                }
            }
            loop {
                while let Poll::Ready(accepted) = connection.poll_accept(context) {
                    let Some(Ok((request, reply))) = accepted else { return Poll::Ready(()) };
                    calls.push(self.answer(request, reply, caller));
                }
                let before = calls.len();
                while let Poll::Ready(Some(())) = calls.poll_next_unpin(context) {}
                if calls.len() == before {
                    return Poll::Pending;
                }
            }
        })
        .await;
    }
}

impl Grpc {
    pub(crate) fn new(
        service: RateLimitService,
        access: Access,
        lifecycle: &Lifecycle,
        idle_timeout: Duration,
    ) -> Self {
        let standard = StandardServices::new(&service.engine, lifecycle);
        Self {
            standard,
            service,
            access,
            ping_every: (idle_timeout / 3).max(Duration::from_millis(1)),
        }
    }

    /// An error in sending means that the caller has gone.
    async fn answer(
        &self,
        request: Request<RecvStream>,
        mut reply: SendResponse<Bytes>,
        caller: Caller,
    ) {
        let Some(_memory) = admit_traffic(stream_bytes(request.headers()), Self::MAY_USE_RESERVE)
        else {
            let status = Status::resource_exhausted("there is no memory for more calls at once");
            return drop(reply.send_response(status.into_http::<()>(), true));
        };
        if request.uri().path() != METHOD {
            return Box::pin(self.answer_through_tonic(request, reply, caller)).await;
        }
        let (http::request::Parts { headers, .. }, body) = request.into_parts();
        let _ = match self.call(&headers, body, caller).await {
            Ok(response) => send(&response, headers, &mut reply),
            Err(status) => reply.send_response(status.into_http::<()>(), true).map(drop),
        };
    }

    async fn answer_through_tonic(
        &self,
        request: Request<RecvStream>,
        reply: SendResponse<Bytes>,
        caller: Caller,
    ) {
        let request = request.map(incoming);
        let response = if request.uri().path() != PROCESS {
            self.standard.route(request).await
        } else if let Some(lack) = self.access.lack(request.headers(), caller) {
            Status::unauthenticated(lack).into_http()
        } else {
            processor::call(&self.service.engine, request, caller).await
        };
        tonic_bridge::send(response, reply).await;
    }

    async fn call(
        &self,
        headers: &HeaderMap,
        body: RecvStream,
        caller: Caller,
    ) -> Result<RateLimitResponse, Status> {
        if let Some(lack) = self.access.lack(headers, caller) {
            return Err(Status::unauthenticated(lack));
        }
        let arrived = Instant::now();
        let allowed = headers.get(GRPC_TIMEOUT).map(deadline).transpose()?;
        let due = allowed.and_then(|time| arrived.checked_add(time - (time / 4).min(MAX_TRAVEL)));
        let message = timeout_at(arrived + BODY_TIMEOUT, read_message(body))
            .await
            .map_err(|_| Status::deadline_exceeded("the message took more than 10 seconds"))??;
        let message = RateLimitRequest::decode(message)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let answer = self.service.should_rate_limit(&message, due).await;
        answer.map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

fn deadline(written: &HeaderValue) -> Result<Duration, Status> {
    let read = || {
        let (unit, digits) = written.as_bytes().split_last()?;
        let count: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
        let unit = match unit {
            b'H' => Duration::from_secs(3_600),
            b'M' => Duration::from_secs(60),
            b'S' => Duration::from_secs(1),
            b'm' => Duration::from_millis(1),
            b'u' => Duration::from_micros(1),
            b'n' => Duration::from_nanos(1),
            _ => return None,
        };
        unit.checked_mul(count)
    };
    read().ok_or_else(|| Status::invalid_argument("grpc-timeout is not a number and a unit"))
}

/// The call's one message.
async fn read_message(mut body: RecvStream) -> Result<Bytes, Status> {
    let mut gathered = Gathered::default();
    while let Some(frame) = body.data().await {
        let frame = frame.map_err(|error| Status::cancelled(error.to_string()))?;
        // At once, or calls that wait for their turn would hold the connection's window shut.
        let _ = body.flow_control().release_capacity(frame.len());
        let added = gathered.add(frame, PREFIX_BYTES);
        let announced = gathered
            .so_far()
            .get(1..PREFIX_BYTES)
            .map_or(0, |mut length| length.get_u32() as usize);
        match added {
            Ok(()) if announced <= MAX_BODY_BYTES => {}
            Err(Overflow::NoRoom) => {
                return Err(Status::resource_exhausted(
                    "too many large messages are being sent at once",
                ));
            }
            _ => return Err(Status::resource_exhausted("the message is larger than 1 MiB")),
        }
        if body.is_end_stream() {
            break;
        }
    }
    let mut message = gathered.finish();
    match (message.try_get_u8(), message.try_get_u32()) {
        (Ok(0), Ok(length)) if length as usize == message.len() => Ok(message),
        (Ok(1), _) => Err(Status::unimplemented("compressed messages are not read")),
        _ => Err(Status::invalid_argument("the call must hold exactly one whole message")),
    }
}

/// `headers` is the request's map, for its room.
fn send(
    response: &RateLimitResponse,
    mut headers: HeaderMap,
    reply: &mut SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let length = response.encoded_len();
    let mut message = Vec::with_capacity(PREFIX_BYTES + length);
    message.put_u8(0);
    message.put_u32(length as u32);
    response.encode_raw(&mut message);

    headers.clear();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut head = Response::new(());
    *head.headers_mut() = headers;
    let mut stream = reply.send_response(head, false)?;
    stream.send_data(message.into(), false)?;
    stream.send_trailers(HeaderMap::from_iter([(GRPC_STATUS, HeaderValue::from_static("0"))]))
}
