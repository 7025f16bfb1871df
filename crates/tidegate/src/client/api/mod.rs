//! A client for the JSON API of `tidegate serve`.

mod answer;

use std::{
    fmt,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use reqwest::{StatusCode, Url, header};
use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};

use crate::Request;
pub use answer::{Answer, RemoteTicket};

/// How long a server that failed is left alone.
const REST: Duration = Duration::from_secs(1);
/// Even from a healthy server, as one connection can be dead while others work.
const MAX_QUEUE: Duration = Duration::from_secs(120);

/// Asks a `tidegate serve` for decisions. Clones share their connections.
///
/// ```no_run
/// # async fn example() -> Result<(), tidegate::client::ClientError> {
/// use tidegate::{Request, client::Client};
///
/// let client = Client::new("http://127.0.0.1:8080")?;
/// let answer = client.check(&Request::new().with("user", "alice")).await?;
/// if answer.is_allowed() {
///     // Do the work. Dropping `answer` releases any permits.
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Client {
    http: reqwest::Client,
    base: Url,
    token: Option<Arc<str>>,
    timeout: Duration,
    when_down: WhenDown,
    failed_at: Arc<Mutex<Option<Instant>>>,
}

/// What [`Client::check`] says while the server cannot be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenDown {
    /// Every request is allowed, so that the limiter's outage is not yours.
    #[default]
    Allow,
    /// Every request is refused, with 503.
    Deny,
}

/// The server could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The client's own settings are wrong.
    #[error("{0}")]
    Settings(String),
    /// It turned the call down, as for a wrong token, a malformed request or a finished ticket.
    #[error("the rate limit server answered {status}: {message}")]
    Rejected {
        /// The HTTP status.
        status: u16,
        /// What it said.
        message: String,
    },
    /// It cannot be reached. [`Client::check`] never returns this.
    #[error("the rate limit server is down: {0}")]
    Down(String),
}

impl Client {
    /// For `https://`, turn on one of reqwest's TLS features.
    pub fn new(url: &str) -> Result<Self, ClientError> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .build();
        Self::with_http(url, http.map_err(|error| ClientError::Settings(error.to_string()))?)
    }

    /// On a reqwest client of your own, as for a client certificate.
    pub fn with_http(url: &str, http: reqwest::Client) -> Result<Self, ClientError> {
        let base = Url::parse(&format!("{}/", url.trim_end_matches('/'))).ok();
        let base = base.filter(|base| matches!(base.scheme(), "http" | "https"));
        let base = base.ok_or(ClientError::Settings(
            "write the server's URL like http://127.0.0.1:8080".into(),
        ))?;
        let (timeout, when_down) = (Duration::from_millis(500), WhenDown::default());
        Ok(Self { http, base, token: None, timeout, when_down, failed_at: Arc::default() })
    }

    /// The server's `--token`.
    pub fn token(self, token: &str) -> Self {
        Self { token: Some(token.trim().into()), ..self }
    }

    /// How long the server may be silent. Default: 500 ms. A request may be queuing for a permit, so after
    /// half of this the server's health is asked for, and while it answers that, the wait goes on,
    /// for up to two minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Default: [`WhenDown::Allow`]. After a failure it holds for a second, without another try.
    pub fn when_down(self, when_down: WhenDown) -> Self {
        Self { when_down, ..self }
    }

    /// Decides a request, and waits out any delay. An error is a mistake in the call, and not an outage.
    pub async fn check(&self, request: &Request<'_>) -> Result<Answer, ClientError> {
        if request.only.is_some() {
            return Err(ClientError::Settings("the JSON API cannot apply only one limit".into()));
        }
        if self.is_resting() {
            return Ok(Answer::without_server(self.when_down));
        }
        let attributes: Map<_, _> =
            request.attributes().map(|(name, value)| (name.into(), value.into())).collect();
        let body =
            json!({"attributes": attributes, "cost": request.cost, "settle": request.settles});
        let answered = self.post("v1/check", &body, MAX_QUEUE).await.and_then(|(status, text)| {
            Answer::read(&text, self).ok_or_else(|| failure(status, &text))
        });
        match answered {
            Ok((answer, delay)) => {
                *self.failed_at.lock() = None;
                if !delay.is_zero() {
                    sleep(delay).await;
                }
                Ok(answer)
            }
            Err(error @ ClientError::Down(_)) => {
                if self.failed_at.lock().replace(Instant::now()).is_none() {
                    tracing::error!(
                        "{error}; until it is back, the answer is {:?}",
                        self.when_down
                    );
                }
                Ok(Answer::without_server(self.when_down))
            }
            Err(error) => {
                *self.failed_at.lock() = None;
                Err(error)
            }
        }
    }

    /// After each rest, one caller gets to try.
    fn is_resting(&self) -> bool {
        let mut failed_at = self.failed_at.lock();
        let is_resting = failed_at.is_some_and(|at| at.elapsed() < REST);
        if let Some(at) = failed_at.as_mut().filter(|_| !is_resting) {
            *at = Instant::now();
        }
        is_resting
    }

    /// For the calls that answer nothing but 200.
    async fn report(&self, route: &str, body: &Value) -> Result<(), ClientError> {
        let (status, text) = self.post(route, body, 4 * self.timeout.min(MAX_QUEUE)).await?;
        if status == StatusCode::OK { Ok(()) } else { Err(failure(status, &text)) }
    }

    async fn post(
        &self,
        route: &str,
        body: &Value,
        longest: Duration,
    ) -> Result<(StatusCode, String), ClientError> {
        let url = |route| format!("{}{route}", self.base);
        let mut call = self.http.post(url(route)).header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            call = call.bearer_auth(token);
        }
        let answer = async {
            let response = call.timeout(longest).body(body.to_string()).send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.text().await?))
        };
        let falls_silent = pin!(async {
            loop {
                sleep(self.timeout / 2).await;
                let health = timeout(self.timeout / 2, self.http.get(url("healthz")).send()).await;
                if !health
                    .is_ok_and(|health| health.is_ok_and(|health| health.status().is_success()))
                {
                    return;
                }
            }
        });
        tokio::select! {
            biased;
            answer = answer => answer.map_err(|error| match error.is_builder() {
                true => ClientError::Settings(error.to_string()),
                false => ClientError::Down(error.without_url().to_string()),
            }),
            () = falls_silent => Err(ClientError::Down(format!("no answer in {:?}", self.timeout))),
        }
    }
}

fn failure(status: StatusCode, text: &str) -> ClientError {
    let said = serde_json::from_str::<Value>(text)
        .ok()
        .and_then(|body| Some(body.get("message")?.as_str()?.to_owned()));
    let message = said.unwrap_or("something that is not a decision".into());
    match status.is_server_error() {
        true => ClientError::Down(format!("{status}: {message}")),
        false => ClientError::Rejected { status: status.as_u16(), message },
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Client").field("server", &self.base.host_str()).finish_non_exhaustive()
    }
}
