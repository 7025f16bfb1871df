//! A reqwest middleware for calling any limited API.

mod hints;
mod host;

use std::{cell::Cell, collections::HashMap, fmt, pin::pin, sync::Arc, time::Duration};

use http::Extensions;
use parking_lot::Mutex;
use reqwest::{Request, Response, redirect};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, Result};
use tidegate_core::Micros;
use tokio::sync::Notify;

use crate::{Clock, Refused, clock::micros};
use hints::Hints;
use host::{Departure, Host, Verdict, backoff};

/// Past this many, idle hosts are forgotten.
const MAX_HOSTS: usize = 10_000;

tokio::task_local!(static WAS_REDIRECTED: Cell<bool>);

/// Keeps a reqwest client to the limits that servers announce, and retries what is safe to retry.
///
/// ```
/// let client = tidegate::client::Polite::new().build(reqwest::Client::builder())?;
/// # Ok::<(), reqwest::Error>(())
/// ```
///
/// It reads `Retry-After`, `RateLimit`, `RateLimit-Policy` and `X-RateLimit-*`. When a host refuses, or has
/// nothing left, all callers to that host pause together. Afterwards one goes first, and the rest follow as
/// far as its answer leaves room. If it sees other clients spending the same quota, it stops short of the end.
///
/// | Outcome | Sent again |
/// |---|---|
/// | 429, or no connection | Any request that is known not to have been redirected, since it did not run |
/// | 502, 503, 504, a timeout, a broken connection, or a 403 with no quota left | `GET`, `HEAD`, `OPTIONS`, `TRACE`, and requests with an `Idempotency-Key` |
/// | A streamed body | Never |
///
/// It is an ordinary middleware, but only on a client from [`build`](Self::build) does it see redirects. Added to
/// another, it cannot know that a refused `POST` did not run, and so does not send it again.
///
/// Retries back off from 100 ms to 30 s, with jitter. Each host has a budget of 100 retries, which new requests
/// refill at one for every five. When it stops retrying, the caller gets the last response or error.
///
/// Clones share what they know. Use a separate one for each account that has its own quota.
#[derive(Clone)]
#[must_use]
pub struct Polite {
    hosts: Arc<Mutex<HashMap<String, Arc<Gate>>>>,
    retries: u32,
    max_wait: Duration,
    clock: Clock,
    sees_redirects: bool,
}

#[derive(Default)]
struct Gate {
    host: Mutex<Host>,
    answered: Notify,
}

/// Counts as in flight until it is dropped, as it is if the caller gives up.
struct Flight<'a>(&'a Gate);

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.0.host.lock().land();
        self.0.answered.notify_waiters();
    }
}

impl Default for Polite {
    fn default() -> Self {
        Self {
            hosts: Arc::default(),
            retries: 5,
            max_wait: Duration::from_secs(120),
            clock: Clock::default(),
            sees_redirects: false,
        }
    }
}

impl Polite {
    /// With 5 retries, and waits of at most two minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many times one request may be sent again.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// How long one request may wait, over all its tries. While a host is closed for longer, new requests fail at
    /// once, with a middleware error that holds a [`Refused`].
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Waits on a [`ManualClock`](crate::ManualClock).
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self }
    }

    /// A client with this middleware, which follows redirects as reqwest does by default. To add others, use
    /// `reqwest_middleware::ClientBuilder::from_client`.
    pub fn build(self, client: reqwest::ClientBuilder) -> reqwest::Result<ClientWithMiddleware> {
        let noting = redirect::Policy::custom(|attempt| {
            let _ = WAS_REDIRECTED.try_with(|noted| noted.set(true));
            redirect::Policy::default().redirect(attempt)
        });
        Ok(ClientBuilder::new(client.redirect(noting).build()?)
            .with(Self { sees_redirects: true, ..self })
            .build())
    }

    fn gate(&self, request: &Request) -> Arc<Gate> {
        let mut hosts = self.hosts.lock();
        if hosts.len() >= MAX_HOSTS && hosts.len().is_multiple_of(MAX_HOSTS) {
            hosts.retain(|_, gate| {
                Arc::strong_count(gate) > 1 || !gate.host.lock().is_idle(self.clock.now())
            });
        }
        hosts.entry(request.url().origin().ascii_serialization()).or_default().clone()
    }

    async fn turn(&self, gate: &Gate, deadline: Micros) -> Result<Departure> {
        loop {
            let mut answered = pin!(gate.answered.notified());
            answered.as_mut().enable();
            let verdict = gate.host.lock().ask(self.clock.now(), deadline);
            match verdict {
                Verdict::Go(departure) => return Ok(departure),
                Verdict::GiveUp(wait) => {
                    return Err(Error::middleware(Refused::for_at_least(Some(
                        Duration::from_micros(wait),
                    ))));
                }
                Verdict::Wait(until) => tokio::select! {
                    () = self.clock.sleep_until(until) => {}
                    () = answered => {}
                },
            }
        }
    }
}

#[derive(PartialEq)]
enum Failure {
    DidNotRun,
    MayHaveRun,
}

#[async_trait::async_trait]
impl Middleware for Polite {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let (gate, deadline) =
            (self.gate(&request), self.clock.now().saturating_add(micros(self.max_wait)));
        let may_run_twice =
            request.method().is_safe() || request.headers().contains_key("idempotency-key");
        let origin = request.url().origin();
        gate.host.lock().earn_retries();
        let mut departure = self.turn(&gate, deadline).await?;
        let mut attempt = 0;
        loop {
            let (flight, spare) = (Flight(&gate), request.try_clone());
            let run = async {
                (next.clone().run(request, extensions).await, WAS_REDIRECTED.with(Cell::get))
            };
            let (result, was_redirected) = WAS_REDIRECTED.scope(Cell::new(false), run).await;
            let now = self.clock.now();
            let (mut failure, mut is_refusal) = (None, false);
            match &result {
                Ok(response) => {
                    let hints = Hints::read(response.headers(), now);
                    let is_spent = hints.retry_after.is_some()
                        || hints.quota.is_some_and(|quota| quota.remaining == 0);
                    (failure, is_refusal) = match response.status().as_u16() {
                        429 => (Some(Failure::DidNotRun), true),
                        403 | 502..=504 if is_spent => (Some(Failure::MayHaveRun), true),
                        502..=504 => (Some(Failure::MayHaveRun), false),
                        _ => (None, false),
                    };
                    if response.url().origin() == origin {
                        gate.host.lock().record(departure, hints, is_refusal, now);
                    } else {
                        (failure, is_refusal) = (None, false);
                    }
                }
                Err(Error::Reqwest(error)) if error.is_connect() => {
                    failure = Some(Failure::DidNotRun)
                }
                Err(Error::Reqwest(error)) if error.is_timeout() || error.is_request() => {
                    failure = Some(Failure::MayHaveRun)
                }
                Err(_) => {}
            }
            drop(flight);

            // After a redirect, what did not run is the second request.
            let did_not_run =
                failure == Some(Failure::DidNotRun) && self.sees_redirects && !was_redirected;
            let again_at =
                if is_refusal { gate.host.lock().closed_until() } else { now + backoff(attempt) };
            let is_worth_it = failure.is_some()
                && (may_run_twice || did_not_run)
                && attempt < self.retries
                && again_at <= deadline;
            let Some(spare) = spare.filter(|_| is_worth_it && gate.host.lock().spend_a_retry())
            else {
                return result;
            };
            self.clock.sleep_until(again_at).await;
            (request, departure) = match self.turn(&gate, deadline).await {
                Ok(departure) => (spare, departure),
                Err(_) => return result,
            };
            attempt += 1;
        }
    }
}

impl fmt::Debug for Polite {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Polite")
            .field("retries", &self.retries)
            .field("max_wait", &self.max_wait)
            .finish_non_exhaustive()
    }
}
