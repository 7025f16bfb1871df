//! Bodies as they stream through, never held whole.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tidegate::Ticket;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::pool::Lease;
use crate::{
    net::{HttpError, IncomingBody, MAX_LINGER, RETRIES, Reservation},
    server::RequestBody,
};

/// The most of an upload that is kept for a retry. A backend that refuses a stream does so before this.
const MAX_KEPT_BYTES: usize = 8 << 20;

/// The client's body, on its way to the backend. Each try at sending it has a clone.
#[derive(Clone, Default)]
pub(super) struct Upload(Option<Arc<Mutex<Progress>>>);

struct Progress {
    body: RequestBody,
    ticket: Option<Arc<Ticket>>,
    /// The backend's time to answer counts from here.
    last_moved: Instant,
    has_begun: bool,
    has_failed: bool,
    kept: Option<Kept>,
}

/// What has been sent so far, in case it has to be sent again.
struct Kept {
    frames: Vec<Frame<Bytes>>,
    /// How many of the frames the current try has had.
    sent: usize,
    memory: Reservation,
}

fn copy(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.data_ref() {
        Some(data) => Frame::data(data.clone()),
        None => Frame::trailers(frame.trailers_ref().cloned().unwrap_or_default()),
    }
}

impl Kept {
    /// False if there is no room for it.
    fn add(&mut self, frame: &Frame<Bytes>) -> bool {
        let bytes =
            self.memory.bytes() + size_of_val(frame) + frame.data_ref().map_or(0, Bytes::len);
        self.frames.push(copy(frame));
        self.sent += 1;
        bytes <= MAX_KEPT_BYTES && self.memory.grow_to(bytes)
    }
}

impl Upload {
    pub(super) fn new(body: RequestBody, ticket: Option<Arc<Ticket>>) -> Self {
        if body.is_end_stream() {
            return Self(None);
        }
        let last_moved = Instant::now();
        let progress =
            Progress { body, ticket, last_moved, has_begun: false, has_failed: false, kept: None };
        Self(Some(Arc::new(Mutex::new(progress))))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn last_moved(&self) -> Option<Instant> {
        Some(self.0.as_ref()?.lock().last_moved)
    }

    /// Whether the client cut it short.
    pub(super) fn has_failed(&self) -> bool {
        self.0.as_ref().is_some_and(|progress| progress.lock().has_failed)
    }

    /// Keeps what is sent from now on, until [`stop_keeping`](Self::stop_keeping).
    pub(super) fn keep_for_retry(&self) {
        if let Some(mut progress) = self.0.as_ref().map(|progress| progress.lock())
            && !progress.has_begun
        {
            progress.kept = Some(Kept { frames: Vec::new(), sent: 0, memory: RETRIES.empty() });
        }
    }

    /// The backend has answered. It may do so before a second try has been given all that was kept.
    pub(super) fn stop_keeping(&self) {
        if let Some(progress) = &self.0 {
            progress.lock().kept.take_if(|kept| kept.sent == kept.frames.len());
        }
    }

    /// Starts again from the first byte. False if that is no longer there.
    pub(super) fn rewind(&self) -> bool {
        let Some(mut progress) = self.0.as_ref().map(|progress| progress.lock()) else {
            return true;
        };
        if let Some(kept) = &mut progress.kept {
            kept.sent = 0;
        }
        progress.kept.is_some() || !progress.has_begun
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        let Some(progress) = &self.0 else { return Poll::Ready(None) };
        let progress = &mut *progress.lock();
        if let Some(kept) = &mut progress.kept
            && let Some(frame) = kept.frames.get(kept.sent)
        {
            kept.sent += 1;
            progress.last_moved = Instant::now();
            return Poll::Ready(Some(Ok(copy(frame))));
        }

        let frame = Pin::new(&mut progress.body).poll_frame(context);
        progress.has_failed |= matches!(frame, Poll::Ready(Some(Err(_))));
        if let Some(ticket) = &progress.ticket {
            // Or a client could open a breaker for everyone by sending slowly.
            ticket.waits_for_client(frame.is_pending() || progress.has_failed);
        }
        let frame = ready!(frame);
        (progress.last_moved, progress.has_begun) = (Instant::now(), true);
        if let Some(Ok(frame)) = &frame {
            progress.kept.take_if(|kept| !kept.add(frame));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let Some(progress) = self.0.as_ref().map(|progress| progress.lock()) else { return true };
        let has_more_kept =
            progress.kept.as_ref().is_some_and(|kept| kept.sent < kept.frames.len());
        !has_more_kept && progress.body.is_end_stream()
    }

    /// The length of a body that has one is in the request's headers.
    fn size_hint(&self) -> SizeHint {
        if self.is_empty() { SizeHint::with_exact(0) } else { SizeHint::default() }
    }
}

/// The backend's body, on its way to the client. It keeps its connection until it is dropped.
pub(crate) struct Download {
    body: IncomingBody,
    _connection: Lease,
    /// The task that sends the request's body over HTTP/2. It is stopped if the response is abandoned.
    uploading: Option<(AbortOnDropHandle<()>, Upload)>,
}

impl Download {
    pub(super) fn new(
        body: IncomingBody,
        connection: Lease,
        uploading: Option<(AbortOnDropHandle<()>, Upload)>,
    ) -> Self {
        Self { body, _connection: connection, uploading }
    }
}

impl Drop for Download {
    /// A backend may answer in full and then read on, so its upload continues for as long as it moves.
    fn drop(&mut self) {
        let Some((mut task, upload)) = self.uploading.take() else { return };
        if task.is_finished() || !self.body.is_end_stream() {
            return;
        }
        tokio::spawn(async move {
            let is_moving = || upload.last_moved().is_some_and(|at| at.elapsed() < MAX_LINGER);
            while timeout(MAX_LINGER, &mut task).await.is_err() && is_moving() {}
        });
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
