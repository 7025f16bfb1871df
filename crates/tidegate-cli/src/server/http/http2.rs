//! One HTTP/2 connection. It is served by `h2` directly, because hyper's wrapper can neither send an
//! interim response nor give up on a stream that is not being read.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Body;

use super::{Frontend, Http, Interim, RequestBody};
use crate::{
    net::{IncomingBody, Reservation, STREAM_WINDOW, admit_traffic, content_length, send_body},
    server::{Caller, Connection, Stream, accept_http2, stream_bytes},
};

pub(super) async fn serve<D: Frontend>(
    http: &Arc<Http<D>>,
    Connection { stream, caller, send_timeout, .. }: Connection<impl Stream>,
    drained: impl Future<Output = ()>,
) {
    let Some(mut connection) = accept_http2(stream).await else { return };
    let mut drained = pin!(drained.fuse());
    loop {
        tokio::select! {
            biased;
            () = drained.as_mut() => connection.graceful_shutdown(),
            accepted = connection.accept() => {
                let Some(Ok((request, reply))) = accepted else { return };
                match admit::<D>(request) {
                    Ok((request, memory)) => {
                        let stream = ServerStream { reply, memory, send_timeout };
                        drop(tokio::spawn(stream.answer(http.clone(), request, caller)));
                    }
                    Err(()) => refuse(reply),
                }
            }
        }
    }
}

/// Finds memory for a request, and for as much of its body as the client may send unasked.
fn admit<D: Frontend>(
    request: Request<RecvStream>,
) -> Result<(Request<RequestBody>, Reservation), ()> {
    let (head, body) = request.into_parts();
    let memory = admit_traffic(stream_bytes(&head.headers), D::MAY_USE_RESERVE).ok_or(())?;
    let mut for_body = None;
    if !body.is_end_stream() {
        let length = content_length(&head.headers).unwrap_or(u64::MAX).min(STREAM_WINDOW.into());
        for_body = Some(admit_traffic(length as usize, D::MAY_USE_RESERVE).ok_or(())?);
    }
    let body = RequestBody::new(IncomingBody::Http2(body), &head, Interim::default(), for_body);
    Ok((Request::from_parts(head, body), memory))
}

/// No body is sent, because an unread one would hold memory.
fn refuse(mut reply: SendResponse<Bytes>) {
    let mut refusal = Response::new(());
    *refusal.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    refusal.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    let _ = reply.send_response(refusal, true);
}

struct ServerStream {
    reply: SendResponse<Bytes>,
    memory: Reservation,
    send_timeout: Duration,
}

impl ServerStream {
    /// An error in sending means that the client has gone, and there is nobody to tell.
    async fn answer<D: Frontend>(
        mut self,
        http: Arc<Http<D>>,
        request: Request<RequestBody>,
        caller: Caller,
    ) {
        let (is_head, interim) =
            (request.method() == Method::HEAD, request.body().interim().clone());
        let mut answering = pin!(http.frontend.answer(request, caller));
        let answered = poll_fn(|context| {
            interim.open(context.waker());
            let response = answering.as_mut().poll(context);
            while let Some(interim) = interim.take() {
                let _ = self.reply.send_informational(interim);
            }
            match response {
                Poll::Ready(response) => Poll::Ready(Some(response)),
                Poll::Pending => self.reply.poll_reset(context).map(|_| None),
            }
        });
        let Some(response) = answered.await else { return };
        interim.close();

        let (mut head, body) = response.into_parts();
        let forbids_body =
            [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status);
        let has_content = !forbids_body && !body.is_end_stream();
        if let Some(length) = body.size_hint().exact()
            && has_content
        {
            head.headers.entry(header::CONTENT_LENGTH).or_insert(length.into());
        }
        if let header::Entry::Vacant(date) = head.headers.entry(header::DATE) {
            date.insert(now());
        }
        let sends_body = has_content && !is_head;
        if let Ok(stream) = self.reply.send_response(Response::from_parts(head, ()), !sends_body)
            && sends_body
        {
            send_body(stream, body, self.send_timeout, self.memory).await;
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "it is no decision")]
fn now() -> HeaderValue {
    let date = httpdate::fmt_http_date(std::time::SystemTime::now());
    HeaderValue::try_from(date).unwrap_or(HeaderValue::from_static(""))
}
