//! A server's decision, and its ticket.

use std::{fmt, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{Client, ClientError, REST, WhenDown};
use crate::Ending;

/// A server's decision. The figures are those of its deciding limit.
#[derive(Debug, Default, Deserialize)]
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Answer {
    allowed: bool,
    status: u16,
    limit: Option<String>,
    remaining: Option<u64>,
    retry_after_ms: Option<u64>,
    delay_ms: u64,
    #[serde(rename = "ticket")]
    ticket_id: Option<Id>,
    #[serde(skip)]
    ticket: Option<RemoteTicket>,
    #[serde(skip)]
    server_failed: bool,
}

/// Whoever has it can finish the request, so it is kept out of `Debug`.
#[derive(Deserialize)]
struct Id(String);

impl fmt::Debug for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("..")
    }
}

impl Answer {
    /// With the delay that has yet to be waited out.
    pub(super) fn read(text: &str, client: &Client) -> Option<(Self, Duration)> {
        let mut answer: Self = serde_json::from_str(text).ok()?;
        let hold =
            |id| RemoteTicket { id: Some(id), client: client.clone(), runtime: Handle::current() };
        answer.ticket = answer.ticket_id.take().map(hold);
        let delay = Duration::from_millis(answer.delay_ms);
        Some((answer, delay))
    }

    pub(super) fn without_server(when_down: WhenDown) -> Self {
        let allowed = when_down == WhenDown::Allow;
        Self {
            allowed,
            status: if allowed { 200 } else { 503 },
            retry_after_ms: (!allowed).then_some(REST.as_millis() as u64),
            server_failed: true,
            ..Self::default()
        }
    }

    /// Whether the request may go ahead now.
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }

    /// As [`Decision::status`](crate::Decision::status).
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The deciding limit's name. `None` if no limit applied.
    pub fn limit(&self) -> Option<&str> {
        self.limit.as_deref()
    }

    /// How much more the deciding limit would admit now.
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    /// When the same request would be allowed. `None` if it was allowed, or never would be.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_ms.map(Duration::from_millis)
    }

    /// Whether the server could not be reached, so that [`WhenDown`] decided.
    pub fn server_failed(&self) -> bool {
        self.server_failed
    }

    /// There is one if some limit has to know how the request ends. Keep it, or the answer, while the work lasts.
    pub fn take_ticket(&mut self) -> Option<RemoteTicket> {
        self.ticket.take()
    }
}

/// An admitted request's permits, on the server.
///
/// Dropping it finishes it in the background: as an error during a panic, and otherwise as
/// [unknown](Ending::unknown). If the server cannot be reached then, the permits lapse after their `hold`.
#[derive(Debug)]
#[must_use = "dropping a ticket releases its permits"]
pub struct RemoteTicket {
    id: Option<Id>,
    client: Client,
    runtime: Handle,
}

impl RemoteTicket {
    /// Releases the permits and corrects the charges. It goes through even if this future is dropped.
    pub async fn finish(mut self, ending: Ending) -> Result<(), ClientError> {
        let Some(finishing) = self.start_finishing(ending) else { return Ok(()) };
        finishing.await.unwrap_or_else(|error| Err(ClientError::Down(error.to_string())))
    }

    /// Holds its permits for another `hold`. Work that takes longer than that must call it.
    pub async fn renew(&self) -> Result<(), ClientError> {
        self.client.report("v1/renew", &json!({"ticket": self.id.as_ref().map(|id| &id.0)})).await
    }

    fn start_finishing(
        &mut self,
        ending: Ending,
    ) -> Option<tokio::task::JoinHandle<Result<(), ClientError>>> {
        let outcome = match ending.failed {
            Some(true) => "error",
            Some(false) => "success",
            None if ending.is_unknown => "unknown",
            None => "ignore",
        };
        let body: Value = json!({"ticket": self.id.take()?.0, "outcome": outcome, "status": ending.status, "cost": ending.cost});
        let client = self.client.clone();
        Some(self.runtime.spawn(async move { client.report("v1/finish", &body).await }))
    }
}

impl Drop for RemoteTicket {
    fn drop(&mut self) {
        self.start_finishing(if std::thread::panicking() {
            Ending::error()
        } else {
            Ending::unknown()
        });
    }
}
