//! An admitted request's ticket, from the backend's first byte to its last.

use std::sync::Arc;

use http::{HeaderMap, Response};
use tidegate::{Ending, Ticket};
use tokio::{sync::oneshot, time::timeout};

/// Renews the permits for as long as it lives, and releases them when it is dropped.
pub(super) struct Running {
    ticket: Arc<Ticket>,
    _stops_renewing: Option<oneshot::Sender<()>>,
}

impl Running {
    pub(super) fn new(ticket: Ticket) -> Self {
        let ticket = Arc::new(ticket);
        let renewing = ticket.hold().map(|_| {
            let (stop, stopped) = oneshot::channel();
            tokio::spawn(renew(ticket.clone(), stopped));
            stop
        });
        Self { ticket, _stops_renewing: renewing }
    }

    pub(super) fn ticket(&self) -> Arc<Ticket> {
        self.ticket.clone()
    }

    pub(super) fn answered<B>(&self, response: &Response<B>) {
        // The gRPC codes that a 5xx would be: unknown, deadline, internal, unavailable and data loss.
        let grpc_code = response.headers().get("grpc-status").map(|code| code.as_bytes());
        let is_grpc_error = matches!(grpc_code, Some(b"2" | b"4" | b"13" | b"14" | b"15"));
        self.ticket.answered(if is_grpc_error {
            Ending::error()
        } else {
            Ending::status(response.status().as_u16())
        });
        self.read_costs(response.headers());
    }

    pub(super) fn read_costs(&self, headers: &HeaderMap) {
        self.ticket.settle_from(|name| headers.get(name)?.to_str().ok());
    }

    pub(super) fn finish(self, ending: Ending) {
        self.ticket.finish(ending);
    }
}

impl Drop for Running {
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
