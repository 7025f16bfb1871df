//! Bodies as they stream through, never held whole.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tidegate::Ticket;
use tokio::time::Instant;

use super::pool::Lease;

/// When an upload last moved. The backend's time to answer counts from then.
pub(super) type LastProgress = Arc<Mutex<Instant>>;

/// The client's body, on its way to the backend.
#[derive(Default)]
pub(super) struct Upload(Option<(Incoming, LastProgress, Option<Arc<Ticket>>)>);

impl Upload {
    pub(super) fn new(body: Incoming, ticket: Option<Arc<Ticket>>) -> Self {
        Self((!body.is_end_stream()).then(|| (body, Arc::new(Instant::now().into()), ticket)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn last_progress(&self) -> Option<LastProgress> {
        self.0.as_ref().map(|(_, progress, _)| progress.clone())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, progress, ticket)) = &mut self.0 else { return Poll::Ready(None) };
        let frame = Pin::new(body).poll_frame(context);
        if frame.is_ready() {
            *progress.lock() = Instant::now();
        }
        // Or a client could open a breaker for everyone by sending slowly.
        let is_client_at_fault = matches!(frame, Poll::Pending | Poll::Ready(Some(Err(_))));
        ticket.iter().for_each(|ticket| ticket.waits_for_client(is_client_at_fault));
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, ..)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, ..)| body.size_hint())
    }
}

/// The backend's body, on its way to the client. It keeps its connection until it is dropped.
pub(crate) struct Download {
    body: Incoming,
    _connection: Lease,
}

impl Download {
    pub(super) fn new(body: Incoming, connection: Lease) -> Self {
        Self { body, _connection: connection }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
