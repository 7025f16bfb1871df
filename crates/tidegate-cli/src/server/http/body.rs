//! A request's body, which is read to its end even if nobody wants it.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, Version, header, request::Parts};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};

use super::Interim;
use crate::net::{HttpError, IncomingBody, MAX_LINGER, Reservation};

/// Dropping it discards the rest in the background. A client that is refused part way through an upload
/// often reads no answer until it has sent everything, so cutting it off would hide the refusal.
pub(crate) struct RequestBody {
    body: IncomingBody,
    interim: Interim,
    /// The client sent `Expect: 100-continue`, and holds the body back until somebody reads it.
    is_held_back: bool,
    /// The response may end only when the connection closes, which reading on would delay. The socket
    /// discards the rest as it closes.
    is_http_10: bool,
    memory: Option<Reservation>,
}

pub(super) fn expects_continue(headers: &HeaderMap) -> bool {
    let expect = headers.get(header::EXPECT);
    expect.is_some_and(|expect| expect.as_bytes().eq_ignore_ascii_case(b"100-continue"))
}

impl RequestBody {
    #[inline]
    pub(super) fn new(
        body: IncomingBody,
        head: &Parts,
        interim: Interim,
        memory: Option<Reservation>,
    ) -> Self {
        let is_held_back = !body.is_end_stream() && expects_continue(&head.headers);
        Self { body, interim, is_held_back, is_http_10: head.version == Version::HTTP_10, memory }
    }

    /// The way to send this request's client a response before the final one.
    pub(crate) fn interim(&self) -> &Interim {
        &self.interim
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = HttpError;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        // Over HTTP/1.1, hyper sends this itself.
        if std::mem::take(&mut self.is_held_back) && matches!(self.body, IncomingBody::Http2(_)) {
            let mut go_on = Response::new(());
            *go_on.status_mut() = StatusCode::CONTINUE;
            self.interim.send(go_on);
        }
        let frame = Pin::new(&mut self.body).poll_frame(context);
        if self.body.is_end_stream() {
            self.memory = None;
        }
        frame
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for RequestBody {
    #[inline]
    fn drop(&mut self) {
        if self.body.is_end_stream() || self.is_held_back || self.is_http_10 {
            return;
        }
        let (mut body, memory) = (std::mem::take(&mut self.body), self.memory.take());
        tokio::spawn(tokio::time::timeout(MAX_LINGER, async move {
            while let Some(Ok(_)) = body.frame().await {}
            drop(memory);
        }));
    }
}
