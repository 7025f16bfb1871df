//! Asks until a request is allowed, for a caller who would rather wait than be refused.

use std::time::Duration;

use tidegate_core::Micros;

use super::{Decision, Engine, Pending, plan::Plan};
use crate::{Refused, Request, clock::micros, policy::attributes::Completion};

/// How soon it sees a reload that has raised the limit.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

impl Engine {
    /// Waits until the request is allowed and its turn has come. It gives up as soon as it is clear that
    /// this would take longer than `timeout`. Use it to pace calls to something else, across a fleet.
    ///
    /// Callers that wait are not served in order, unless the limit has a queue. Dropping the future while it
    /// is in such a queue leaves the request charged.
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
        let clock = &self.stores.clock;
        let deadline = clock.now().saturating_add(micros(timeout));
        loop {
            let decision = self.submit_by(request, deadline)?.await;
            if decision.is_allowed() {
                return Ok(self.when_due(decision).await);
            }
            let now = clock.now();
            match decision.retry_after().filter(|wait| {
                !decision.is_too_late && now.saturating_add(micros(*wait)) <= deadline
            }) {
                Some(wait) => {
                    // Each refusal may be a strike or a charge, so those are not repeated early.
                    let is_harmless =
                        !decision.deciding_limit().is_some_and(|limit| limit.is_more_than_a_rate());
                    drop(decision);
                    clock
                        .sleep_until(
                            now + micros(if is_harmless { wait.min(LONGEST_SLEEP) } else { wait }),
                        )
                        .await;
                }
                None => return Err(Refused::from(&decision)),
            }
        }
    }

    fn submit_by(&self, request: &Request<'_>, deadline: Micros) -> Result<Pending, Refused> {
        let (loaded, now) = self.stores.current();
        let mut plan = Plan::default();
        loaded.plan(request, now, &mut plan)?;
        plan.wait_at_most(deadline.saturating_sub(now), &loaded);
        Ok(self.charge(loaded, &plan, now, Completion::ByTicket, true))
    }

    /// Waits out an allowed decision's delay.
    pub(crate) async fn when_due(&self, mut decision: Decision) -> Decision {
        let (clock, delay) = (&self.stores.clock, micros(decision.delay()));
        if delay > 0 {
            clock.sleep_until(clock.now().saturating_add(delay)).await;
            decision.waited += delay;
            decision.forget_delay();
        }
        decision
    }
}
