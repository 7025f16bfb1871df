//! An admitted request that is still running, and whose completion some limit needs to know of.

mod record;
mod registry;
mod report;
mod table;

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tidegate_core::{Micros, control::Sample};

use crate::{
    controller::{Feedback, NO_SAMPLE},
    ledger::{Ending, Hold, NotRenewed},
    node::{Node, Uncancellable},
    queues::Share,
    tally::Span,
};
pub use record::TicketError;
pub use registry::TicketRegistry;
pub use report::Report;

/// Holds an admitted request's permits, and reports how it completes.
///
/// [`finish`](Self::finish) it when the work is over. Dropping it also releases the permits. During a
/// panic that counts as an error. Otherwise it counts as what the backend had [answered](Self::answered),
/// or as a completion that was never reported.
#[must_use = "dropping a ticket releases its permits"]
pub struct Ticket {
    node: Arc<Node>,
    running: Mutex<Running>,
}

/// What a request holds while it runs.
#[derive(Default)]
pub(crate) struct Holdings {
    pub(crate) holds: Vec<Hold>,
    pub(crate) feedback: Vec<Feedback>,
    /// What it has been counted against its tenant. The holds are copies, since those may move to the fleet's store.
    pub(crate) shares: Vec<(Share, Hold)>,
    /// These count it in the metrics as in flight.
    pub(crate) gauges: Vec<Span>,
}

#[derive(Default)]
struct Running {
    holdings: Holdings,
    answer: Option<Ending>,
    /// Its frontend reports every answer, so if it ends without one, the client has hung up.
    expects_answer: bool,
    /// A gateway has said that the client hung up.
    client_left: bool,
    /// How long the backend took to begin an answer whose outcome comes only at its end.
    first_byte: Option<Micros>,
    /// When the backend could begin. `None` while it is the client that is being waited for.
    starts: Option<Micros>,
}

impl Running {
    fn sample(&self, ending: Option<Ending>, at: Micros) -> Sample {
        Sample {
            latency: at.saturating_sub(self.starts.unwrap_or(at)),
            failed: ending.and_then(|ending| ending.failed),
        }
    }
}

impl Ticket {
    pub(crate) fn new(node: Arc<Node>, holdings: Holdings, starts: Micros) -> Self {
        Self {
            node,
            running: Mutex::new(Running { holdings, starts: Some(starts), ..Running::default() }),
        }
    }

    #[cfg(test)]
    pub(crate) fn is_of(&self, node: &Arc<Node>) -> bool {
        Arc::ptr_eq(&self.node, node)
    }

    fn holds_nothing(&self) -> bool {
        let Holdings { holds, feedback, shares, gauges } = &self.running.lock().holdings;
        holds.is_empty() && feedback.is_empty() && shares.is_empty() && gauges.is_empty()
    }

    /// Says whether the work is held up by its client, as by an upload. Latency counts from the last
    /// `false`, and a request that ends while it is `true` says nothing about the backend.
    pub fn waits_for_client(&self, waits: bool) {
        self.running.lock().starts = (!waits).then(|| self.node.clock().now());
    }

    /// Has latency count from this long ago, for a frontend that learns only later when the upload ended.
    #[doc(hidden)]
    pub fn upload_ended(&self, ago: Duration) {
        self.running.lock().starts =
            Some(self.node.clock().now().saturating_sub(crate::clock::micros(ago)));
    }

    /// The backend has begun its response. Breakers and `adapt` take their latency from here, and the
    /// permits stay held, so call it before streaming a long body.
    pub fn answered(&self, ending: Ending) {
        let now = self.node.clock().now();
        let mut running = self.running.lock();
        running.answer = Some(ending);
        let sample = running.sample(Some(ending), now);
        for feedback in &mut running.holdings.feedback {
            feedback.report(sample, now);
        }
    }

    /// Its frontend will call [`answered`](Self::answered) unless the client hangs up first.
    #[cfg(feature = "tower")]
    pub(crate) fn expect_answer(&self) {
        self.running.lock().expects_answer = true;
    }

    /// As [`answered`](Self::answered), for a response that may yet turn out to be an error.
    #[cfg(feature = "tower")]
    pub(crate) fn answered_for_now(&self, ending: Ending) {
        let mut running = self.running.lock();
        running.answer = Some(ending);
        running.first_byte = Some(running.sample(None, self.node.clock().now()).latency);
    }

    /// Takes the real cost for each limit with `settle_from`, from a response's headers or trailers.
    pub fn settle_from<'a>(&self, header: impl Fn(&str) -> Option<&'a str>) {
        let snapshot = self.node.snapshot.load();
        let Holdings { holds, shares, .. } = &mut self.running.lock().holdings;
        for hold in holds.iter_mut().chain(shares.iter_mut().map(|(_, hold)| hold)) {
            hold.read_cost(&snapshot, &header);
        }
    }

    /// Takes in what a gateway saw, before the ticket is completed.
    fn read_report(&self, report: &Report) {
        let (snapshot, running) = (self.node.snapshot.load(), &mut *self.running.lock());
        (running.first_byte, running.client_left) = (report.first_byte, report.client_left);
        if report.was_uploading {
            running.starts = None;
        }
        for hold in &mut running.holdings.holds {
            report.correct(hold, &snapshot);
        }
        for (_, hold) in &mut running.holdings.shares {
            hold.read_cost(&snapshot, |name| report.header(name));
        }
    }

    /// How long its permits last unless [renewed](Self::renew). `None` if it holds none.
    pub fn hold(&self) -> Option<Duration> {
        let snapshot = self.node.snapshot.load();
        let running = self.running.lock();
        let bindings =
            running.holdings.holds.iter().filter_map(|hold| snapshot.rebind(&hold.charge.binding));
        let permits = bindings.filter(|binding| binding.holds_permits());
        permits.map(|binding| binding.limit.spec.hold()).min().map(Duration::from_micros)
    }

    /// Holds its permits for another [`hold`](Self::hold). False if one had lapsed already, or Redis
    /// cannot be reached.
    pub async fn renew(&self) -> bool {
        let holds = self.running.lock().holdings.holds.clone();
        let mut all_held = true;
        for (nth, old) in holds.into_iter().enumerate() {
            let (node, old_receipt) = (self.node.clone(), old.receipt);
            // The new permit is in a ticket of its own, so that it is released if this future is dropped.
            let renewing = async move {
                let holds = old.renewed(&node).await?.into_iter().collect();
                Ok::<_, NotRenewed>(Self::new(node, Holdings { holds, ..Holdings::default() }, 0))
            };
            let Ok(spare) = Uncancellable::new(self.node.clone(), renewing).await else {
                all_held = false;
                continue;
            };
            // The ticket may have been finished, or renewed by another call, meanwhile.
            if let Some(held) = self.running.lock().holdings.holds.get_mut(nth)
                && let Some(new) = spare.running.lock().holdings.holds.first_mut()
                && held.receipt == old_receipt
            {
                std::mem::swap(held, new);
            }
            spare.complete(None, 0).await;
        }
        all_held
    }

    /// Releases the permits and corrects the charges. Only the first call does anything. With Redis it
    /// returns at once, and the work is done in the background.
    pub fn finish(&self, ending: Ending) {
        drop(self.complete(Some(ending), self.node.clock().now()));
    }

    /// As [`finish`](Self::finish), but ready only when Redis has been told. If the future is dropped
    /// half way, the rest is done in the background.
    pub async fn finished(&self, ending: Ending) {
        self.complete(Some(ending), self.node.clock().now()).await;
    }

    /// Ends it as dropping it would, for a ticket that is shared.
    pub fn release(&self) {
        let ending = if std::thread::panicking() {
            Some(Ending::error())
        } else {
            self.running.lock().answer
        };
        drop(self.complete(ending, self.node.clock().now()));
    }

    /// Tells the controllers at once. The result settles the holds, whether it is awaited or dropped.
    fn complete(&self, ending: Option<Ending>, completed: Micros) -> Uncancellable<()> {
        let running = std::mem::take(&mut *self.running.lock());
        let sample =
            if running.starts.is_some() { running.sample(ending, completed) } else { NO_SAMPLE };
        let now = self.node.clock().now();
        for mut feedback in running.holdings.feedback {
            if let Some(latency) = running.first_byte {
                feedback.report(
                    Sample { latency, failed: ending.and_then(|ending| ending.failed) },
                    now,
                );
            }
            if running.client_left || running.expects_answer && ending.is_none() {
                feedback.client_left(sample, now);
            }
            feedback.complete(sample, now);
        }
        for (share, hold) in running.holdings.shares {
            let limit = &hold.charge.binding.limit;
            let wait = limit.controllers.backend_wait(&limit.spec, hold.charge.key.fingerprint);
            share.settle(hold.owed(&limit.spec, ending), wait, completed);
        }
        let (node, holds) = (self.node.clone(), running.holdings.holds);
        Uncancellable::new(self.node.clone(), async move {
            for hold in holds {
                hold.settle(&node, ending).await;
            }
        })
    }

    /// Stops counting a request that nobody has reported for a long time. Its caller may just never finish
    /// tickets, so how long it took says nothing.
    fn lapse(&self, now: Micros) {
        let holdings = &mut self.running.lock().holdings;
        holdings.gauges.clear();
        for (share, _) in holdings.shares.extract_if(.., |(share, _)| share.is_for_permits()) {
            share.settle(0, 0, now);
        }
        for feedback in &mut holdings.feedback {
            feedback.stop_counting(NO_SAMPLE, now);
        }
    }

    /// Ends it with no sample for the controllers.
    fn forget(&self) {
        drop(self.complete(None, 0));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.holds_nothing() {
            self.release();
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Ticket").finish_non_exhaustive()
    }
}
