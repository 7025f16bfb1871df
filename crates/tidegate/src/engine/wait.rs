//! Asks until a request is allowed, for a caller who would rather wait than be refused.

use std::time::Duration;

use tidegate_core::{Micros, SECOND};

use super::Engine;
use crate::{Decision, Refused, Request, RequestError, admission::Options, clock::micros};

/// How soon a waiting caller sees a reload that has raised the limit.
const MAX_SLEEP: Micros = SECOND;

impl Engine {
    /// Waits until the request is allowed and its turn has come. It gives up as soon as it is clear that
    /// this would take longer than `timeout`. Use it to pace calls to something else, across a fleet.
    ///
    /// Callers that wait are not served in order, unless the limit has a queue. Dropping the future while it
    /// is in such a queue gives its turn back, unless a later turn has been booked.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # pollster::block_on(async {
    /// let engine = tidegate::Engine::new("limits: [{name: sms, rate: 50/s, burst: 1}]".parse()?)?;
    /// for _ in 0..3 {
    ///     let _decision = engine.wait(&tidegate::Request::new(), Duration::from_secs(5)).await?;
    ///     // send one message
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub async fn wait(
        &self,
        request: &Request<'_>,
        timeout: Duration,
    ) -> Result<Decision, Refused> {
        let clock = self.node.clock();
        let deadline = clock.now().saturating_add(micros(timeout));
        loop {
            let timeout = Some(deadline.saturating_sub(clock.now()));
            let decision = self
                .start(request, Options { timeout, ..Options::of(request).waiting_for_turn() })?
                .await;
            if decision.is_allowed() {
                return Ok(decision);
            }
            let now = clock.now();
            let Some(mut wait) = decision.retry_after().map(micros) else {
                return Err((&decision).into());
            };
            if decision.summary.is_too_late || now.saturating_add(wait) > deadline {
                return Err((&decision).into());
            }
            // Each refusal by a limit that is more than a rate may be a strike or a charge, so that is not asked early.
            if !decision.deciding_limit().is_some_and(|limit| limit.needs_admission()) {
                wait = wait.min(MAX_SLEEP);
            }
            drop(decision);
            clock.sleep_until(now.saturating_add(wait)).await;
        }
    }
}

impl From<&Decision> for Refused {
    fn from(decision: &Decision) -> Self {
        Self::by_limit(decision.status(), decision.limit(), decision.retry_after())
    }
}

impl From<RequestError> for Refused {
    fn from(error: RequestError) -> Self {
        Self::by_mistake(error)
    }
}
