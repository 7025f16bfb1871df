//! Bodies as they arrive over either version of HTTP, and as they leave over HTTP/2.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::Reservation;

/// What `h2` may hold of one stream's outgoing data.
pub(crate) const SEND_BUFFER_BYTES: usize = 64 << 10;
/// What the other side may send on one stream before we have read it.
pub(crate) const STREAM_WINDOW: u32 = 128 << 10;

/// The body of a client's request, or of a backend's response.
#[derive(Default)]
pub(crate) enum IncomingBody {
    #[default]
    Ended,
    Http1(Incoming),
    Http2(RecvStream),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpError {
    #[error("{0:?}")]
    Http1(#[from] hyper::Error),
    #[error(transparent)]
    Http2(#[from] h2::Error),
}

impl Body for IncomingBody {
    type Data = Bytes;
    type Error = HttpError;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        let frame = match &mut *self {
            Self::Ended => None,
            Self::Http1(body) => ready!(Pin::new(body).poll_frame(context)?),
            Self::Http2(stream) => match ready!(stream.poll_data(context)?) {
                Some(data) => {
                    stream.flow_control().release_capacity(data.len())?;
                    Some(Frame::data(data))
                }
                None => ready!(stream.poll_trailers(context)?).map(Frame::trailers),
            },
        };
        if frame.is_none() {
            *self = Self::Ended;
        }
        Poll::Ready(frame.map(Ok))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match self {
            Self::Ended => true,
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(stream) => stream.is_end_stream(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(body) => body.size_hint(),
            _ if self.is_end_stream() => SizeHint::with_exact(0),
            _ => SizeHint::default(),
        }
    }
}

/// Sends a body on a stream whose head has gone. The stream is reset if the body fails, if memory
/// runs out, or if the other side takes nothing for `send_timeout`.
pub(crate) async fn send_body(
    mut stream: SendStream<Bytes>,
    body: impl Body<Data = Bytes>,
    send_timeout: Duration,
    mut memory: Reservation,
) {
    if let Err(reason) = send_frames(&mut stream, body, send_timeout, &mut memory).await {
        stream.send_reset(reason);
    }
}

async fn send_frames(
    stream: &mut SendStream<Bytes>,
    body: impl Body<Data = Bytes>,
    send_timeout: Duration,
    memory: &mut Reservation,
) -> Result<(), Reason> {
    // What a slow reader leaves waiting: here, in `h2`, and on the connection that the body comes from.
    const MAX_WAITING: usize = 2 * SEND_BUFFER_BYTES + STREAM_WINDOW as usize;
    let (mut body, before, mut sent) = (pin!(body), memory.bytes(), 0);
    let gone = |_| Reason::CANCEL;
    loop {
        let next = poll_fn(|context| {
            if stream.poll_reset(context).is_ready() {
                return Poll::Ready(Err(Reason::CANCEL));
            }
            let frame = ready!(body.as_mut().poll_frame(context));
            Poll::Ready(frame.transpose().map_err(|_| Reason::INTERNAL_ERROR))
        });
        let mut data = match next.await?.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(frame)) => {
                return stream
                    .send_trailers(frame.into_trailers().unwrap_or_default())
                    .map_err(gone);
            }
            None => return stream.send_data(Bytes::new(), true).map_err(gone),
        };
        sent = (sent + 2 * data.len()).min(MAX_WAITING);
        if !memory.grow_to(before + sent.max(data.len())) {
            return Err(Reason::ENHANCE_YOUR_CALM);
        }
        while !data.is_empty() {
            let room = wait_for_room(stream, data.len(), send_timeout).await?;
            let piece = data.split_to(room.min(data.len()));
            let is_last = data.is_empty() && body.is_end_stream();
            stream.send_data(piece, is_last).map_err(gone)?;
            if is_last {
                return Ok(());
            }
        }
    }
}

async fn wait_for_room(
    stream: &mut SendStream<Bytes>,
    wanted: usize,
    send_timeout: Duration,
) -> Result<usize, Reason> {
    stream.reserve_capacity(wanted);
    while stream.capacity() == 0 {
        let more =
            tokio::time::timeout(send_timeout, poll_fn(|context| stream.poll_capacity(context)));
        let Ok(Some(Ok(_))) = more.await else { return Err(Reason::CANCEL) };
    }
    Ok(stream.capacity())
}
