//! A response's body, which holds its request's permits.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::InFlight;
use crate::Ending;

pin_project! {
    /// The service's body as it streams through, or the body of a refusal.
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        own: Bytes,
        in_flight: Option<InFlight>,
    }
}

impl<B: Body> ResponseBody<B> {
    #[inline]
    pub(super) fn new(inner: B, in_flight: Option<InFlight>) -> Self {
        Self {
            in_flight: in_flight.filter(|_| !inner.is_end_stream()),
            inner: Some(inner),
            own: Bytes::new(),
        }
    }
}

impl<B> From<Bytes> for ResponseBody<B> {
    fn from(own: Bytes) -> Self {
        Self { inner: None, own, in_flight: None }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        let Some(mut inner) = this.inner.as_pin_mut() else {
            return Poll::Ready(
                (!this.own.is_empty()).then(|| Ok(Frame::data(std::mem::take(this.own)))),
            );
        };
        let frame = ready!(inner.as_mut().poll_frame(context));
        // Released as the last frame is handed on, so that the client's next request finds them free.
        match (this.in_flight.take(), &frame) {
            (Some(work), Some(Err(_))) => work.ticket().finish(Ending::error()),
            (Some(work), Some(Ok(frame))) => match frame.trailers_ref() {
                Some(trailers) => work.ended_with(trailers),
                None => *this.in_flight = (!inner.is_end_stream()).then_some(work),
            },
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.own.is_empty(), Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner
            .as_ref()
            .map_or_else(|| SizeHint::with_exact(self.own.len() as u64), Body::size_hint)
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
