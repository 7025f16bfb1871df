//! Envoy's form of a request: several descriptors, matched each on its own and charged all or nothing.

mod descriptor;
mod status;

mod planning;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use arc_swap::Guard;
use futures_util::{FutureExt, future::FusedFuture};

use crate::{
    Decision, Engine, Pending, RequestError,
    admission::Options,
    clock::micros,
    decision::{Results, Summary},
    engine::describe,
    node::{Node, Uncancellable},
    plan::Charge,
    request::Reporting,
    snapshot::Snapshot,
    store::Access,
};
pub use descriptor::Descriptor;
use descriptor::InDomain;
use planning::CallPlan;
use status::Reach;
pub use status::{CallDecision, DescriptorStatus};

const MAX_DESCRIPTORS: usize = 256;
const MAX_ENTRIES: usize = 256;

/// Several [`Descriptor`]s that pass or are refused together. A counter that two of them reach is
/// charged once, at the greater cost.
///
/// Nobody says how a call's request ends, so `concurrency`, `breaker` and `count` limits leave it alone.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a> {
    domain: &'a str,
    descriptors: &'a [Descriptor<'a>],
    timeout: Option<Duration>,
    waits_for_turn: bool,
}

impl<'a> Call<'a> {
    /// From 1 to 256 descriptors, each of at most 256 entries.
    pub fn new(domain: &'a str, descriptors: &'a [Descriptor<'a>]) -> Self {
        Self { domain, descriptors, timeout: None, waits_for_turn: false }
    }

    /// Refuses it if its turn in a bucket's queue would come later than this.
    pub fn waiting_at_most(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Has it decided only when its turn has come, so that the decision has no [delay](Decision::delay).
    pub fn waiting_for_turn(self) -> Self {
        Self { waits_for_turn: true, ..self }
    }

    fn options(&self) -> Options {
        Options {
            access: Access::Write,
            is_offline: false,
            reporting: Reporting::Never,
            is_gateway: false,
            settles: false,
            may_queue: self.waits_for_turn,
            waits_for_turn: self.waits_for_turn,
            timeout: self.timeout.map(micros),
        }
    }

    fn check(&self) -> Result<(), RequestError> {
        let problem = if self.domain.is_empty() {
            "the domain is empty"
        } else if self.descriptors.is_empty() {
            "there are no descriptors"
        } else if self.descriptors.len() > MAX_DESCRIPTORS {
            "a call can have at most 256 descriptors"
        } else if self.descriptors.iter().any(|descriptor| descriptor.entries.len() > MAX_ENTRIES) {
            "a descriptor can have at most 256 entries"
        } else {
            return Ok(());
        };
        Err(RequestError::BadCall(problem))
    }
}

/// A call whose charges are on their way.
struct Submitted {
    pending: Pending,
    reach: Reach,
    refunds: Vec<Charge<'static>>,
    /// The snapshot that the refunds were planned under.
    snapshot: Option<Arc<Snapshot>>,
}

impl Engine {
    /// Decides a call. If it is allowed, its charges are made, and then its refunds.
    ///
    /// ```
    /// use tidegate::{Call, Descriptor, Engine};
    ///
    /// # pollster::block_on(async {
    /// let engine = Engine::new("limits: [{name: per-user, key: user, rate: 2/min}]".parse()?)?;
    /// let both = [Descriptor::new([("user", "ann")]), Descriptor::new([("user", "bob")]).cost(2)];
    /// assert!(engine.decide_call(Call::new("api", &both)).await?.decision().is_allowed());
    /// assert!(!engine.decide_call(Call::new("api", &both)).await?.decision().is_allowed());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    #[doc(hidden)]
    pub async fn decide_call(&self, call: Call<'_>) -> Result<CallDecision, RequestError> {
        self.decide_call_by(call, std::future::pending()).await
    }

    /// As [`decide_call`](Self::decide_call). But if Redis has not answered when `deadline` is ready,
    /// `on_store_error` decides at once, and whatever Redis charges later is given back.
    #[doc(hidden)]
    pub async fn decide_call_by(
        &self,
        call: Call<'_>,
        deadline: impl Future<Output = ()>,
    ) -> Result<CallDecision, RequestError> {
        call.check()?;
        let mut deadline = pin!(deadline.fuse());
        let mut submitted = self.submit_call(call, call.options())?;
        let in_time = poll_fn(|context| match Pin::new(&mut submitted.pending).poll(context) {
            Poll::Ready(decision) => Poll::Ready(Some(decision)),
            // The deadline does not count here, because admission has checked that the delay fits.
            Poll::Pending if submitted.pending.is_waiting() => Poll::Pending,
            Poll::Pending => deadline.as_mut().poll(context).map(|()| None),
        });
        let decision = match in_time.await {
            Some(decision) => decision,
            None => {
                let at_once = Options { is_offline: true, timeout: Some(0), ..call.options() };
                let slow = std::mem::replace(&mut submitted, self.submit_call(call, at_once)?);
                let decision = (&mut submitted.pending).await;
                slow.pending.supersede();
                decision
            }
        };

        let Submitted { reach, refunds, snapshot, .. } = submitted;
        let mut refunded = None;
        if let Some(snapshot) = snapshot
            && decision.is_allowed()
        {
            let mut refunding =
                Uncancellable::new(self.node.clone(), refund(self.node.clone(), snapshot, refunds));
            let in_time = poll_fn(|context| match Pin::new(&mut refunding).poll(context) {
                Poll::Ready(standing) => Poll::Ready(Some(Box::new(standing))),
                Poll::Pending if deadline.is_terminated() => Poll::Ready(None),
                Poll::Pending => deadline.as_mut().poll(context).map(|()| None),
            });
            refunded = in_time.await;
        }
        self.observe_call(call, &decision, &reach);
        Ok(CallDecision { decision, refunds: refunded, reach })
    }

    #[inline]
    fn submit_call(&self, call: Call<'_>, options: Options) -> Result<Submitted, RequestError> {
        let (snapshot, now) = (self.node.snapshot.load(), self.node.clock().now());
        let mut plan = CallPlan::default();
        plan.call(&snapshot, call, now)?;
        let started = self.run(&plan.charges, &snapshot, options, now);
        let (refunds, reach) = plan.into_refunds_and_reach();
        let for_refunds = (!refunds.is_empty()).then(|| Arc::clone(&snapshot));
        Ok(Submitted {
            pending: started.into_pending(snapshot, options, now),
            reach,
            refunds,
            snapshot: for_refunds,
        })
    }

    #[inline]
    fn observe_call(&self, call: Call<'_>, decision: &Decision, reach: &Reach) {
        self.show(decision, &|description| {
            for (descriptor, reached) in call.descriptors.iter().zip(&reach.descriptors) {
                if !reached.is_refund && (decision.summary.denial.is_none() || reached.is_denied) {
                    let is_own =
                        |counter| reach.counters[reached.counters.clone()].contains(&counter);
                    describe(
                        &InDomain { domain: call.domain, descriptor },
                        decision,
                        is_own,
                        description,
                    );
                }
            }
        });
    }
}

/// Gives costs back, and says how the counters then stand.
async fn refund(
    node: Arc<Node>,
    snapshot: Arc<Snapshot>,
    refunds: Vec<Charge<'static>>,
) -> Decision {
    let mut results = Results::default();
    for charge in &refunds {
        if let Some(outcome) = node.store.refund_newest(charge.for_store()).await {
            results.add(charge, outcome);
        }
    }
    Decision::new(Guard::from_inner(snapshot), results, Summary::at(node.clock().now()), None)
}
