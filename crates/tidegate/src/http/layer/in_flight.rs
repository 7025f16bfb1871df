//! An admitted request's ticket, from the service's first byte to its last.

use std::sync::Arc;

use http::{HeaderMap, Response};
use tokio::{runtime::Handle, sync::oneshot, time::timeout};

use crate::{Ending, Ticket};

/// An extension on each request whose completion some limit needs to know of.
///
/// The request's permits are renewed, and held, until the response's body has ended and every clone of this is
/// dropped. So keep a clone for work that outlives the response, such as a WebSocket.
#[derive(Clone, Debug)]
pub struct InFlight(Arc<Held>);

#[derive(Debug)]
struct Held {
    ticket: Arc<Ticket>,
    _stops_renewing: Option<oneshot::Sender<()>>,
}

impl InFlight {
    /// Keeps a ticket's permits renewed. A request that ends with no answer counts as one whose client has left.
    #[doc(hidden)]
    pub fn new(ticket: Ticket) -> Self {
        ticket.expect_answer();
        let ticket = Arc::new(ticket);
        let renewing = ticket.hold().and(Handle::try_current().ok()).map(|runtime| {
            let (stop, stopped) = oneshot::channel();
            runtime.spawn(renew(ticket.clone(), stopped));
            stop
        });
        Self(Arc::new(Held { ticket, _stops_renewing: renewing }))
    }

    /// To [finish](Ticket::finish) it yourself, with another outcome or the real cost.
    pub fn ticket(&self) -> &Arc<Ticket> {
        &self.0.ticket
    }

    /// The backend has begun this response.
    #[doc(hidden)]
    pub fn answered<B>(&self, response: &Response<B>) {
        let (headers, status) = (response.headers(), Ending::status(response.status().as_u16()));
        let is_grpc = || {
            headers
                .get(http::header::CONTENT_TYPE)
                .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
        };
        match headers.contains_key("grpc-status") {
            true if is_grpc_error(headers) => self.ticket().answered(Ending::error()),
            false if is_grpc() => self.ticket().answered_for_now(status),
            _ => self.ticket().answered(status),
        }
        self.read_costs(response.headers());
    }

    /// The response has ended with these trailers.
    #[doc(hidden)]
    pub fn ended_with(&self, trailers: &HeaderMap) {
        self.read_costs(trailers);
        if is_grpc_error(trailers) {
            self.ticket().finish(Ending::error());
        }
    }

    fn read_costs(&self, headers: &HeaderMap) {
        self.ticket().settle_from(|name| headers.get(name)?.to_str().ok());
    }
}

/// The codes that a 5xx would be: unknown, deadline, internal, unavailable and data loss.
fn is_grpc_error(headers: &HeaderMap) -> bool {
    matches!(
        headers.get("grpc-status").map(|code| code.as_bytes()),
        Some(b"2" | b"4" | b"13" | b"14" | b"15")
    )
}

impl Drop for Held {
    fn drop(&mut self) {
        self.ticket.release();
    }
}

async fn renew(ticket: Arc<Ticket>, mut stopped: oneshot::Receiver<()>) {
    while let Some(hold) = ticket.hold()
        && timeout(hold / 3, &mut stopped).await.is_err()
    {
        ticket.renew().await;
    }
}
