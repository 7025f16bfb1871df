//! Calls that were sent and not answered in time. Their requests were decided without them, so whatever such a
//! call turns out to have charged is given back, and an adjustment that it did not make is made later.

use std::sync::{Arc, Weak};

use foldhash::HashSet;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tidegate_core::{MAX_COUNT, Micros};

use super::{Outage, undoing};
use crate::store::fleet::{
    Action, CounterId, Fate, Operation, ServerId, Tag, Unanswered, amounts_taken,
};

/// For this many rounds after the store is back, debts wait for the answers that may bear on them.
const ROUNDS_TO_WAIT: u32 = 10;

struct Doubt {
    call: Unanswered,
    /// The connection has closed, so no answer will come.
    is_hopeless: bool,
    rounds_since_back: u32,
    /// It lives until the request has been decided, and so has run up all the debt that it will.
    request: Weak<()>,
    /// What was taken off debts on the guess that the call had run. `None` until that guess is made.
    forgiven: Option<Vec<Operation>>,
}

/// Whether it has to be undone if it ran, because its caller was told that it failed. Any other is made later if it did not.
fn must_be_undone(operation: &Operation) -> bool {
    match operation.action {
        Action::Force => operation.counter.rule.holds_permits(),
        Action::Refund { .. } | Action::Withdraw { .. } => false,
        _ => true,
    }
}

impl Doubt {
    /// True once there is nothing left to do.
    fn resolve(&mut self, outage: &Outage, server: Option<ServerId>, now: Micros) -> bool {
        let answer = if self.is_hopeless { None } else { self.call.fate.as_mut().now_or_never() };
        match answer {
            Some(Fate::Unknown) => self.is_hopeless = true,
            Some(fate) => return self.conclude(fate, outage, now),
            None => {}
        }
        let Some(server) = server else { return false };
        self.rounds_since_back += 1;
        let has_waited = self.is_hopeless || self.rounds_since_back > ROUNDS_TO_WAIT;
        // A server that has gone nearly always took the call with it.
        if has_waited && server != self.call.server {
            return self.conclude(Fate::NotRun, outage, now);
        }
        if has_waited && self.forgiven.is_none() && self.request.strong_count() == 0 {
            self.assume_it_ran(outage, now);
        }
        let is_over = self.is_hopeless && self.forgiven.is_some();
        if is_over {
            // A permit that stays taken refuses requests, so its release is worth the risk of making it twice.
            let permits = self
                .call
                .operations
                .iter()
                .filter(|operation| operation.counter.rule.holds_permits());
            for release in permits.filter(|operation| !must_be_undone(operation)) {
                outage.defer_operation(release.clone(), now);
            }
        }
        is_over
    }

    /// On a server that is still there, missing a charge is a lesser mistake than making it twice.
    fn assume_it_ran(&mut self, outage: &Outage, now: Micros) {
        let charges = self.call.operations.iter().filter(|operation| operation.action.is_charge());
        let forgive = |Operation { counter, amount, .. }: &Operation| Operation {
            counter: counter.clone(),
            amount: outage.overdrafts.forgive(&counter.id, *amount, now),
            keep: MAX_COUNT,
            action: Action::Force,
        };
        self.forgiven = Some(charges.map(forgive).collect());
    }

    fn conclude(&mut self, fate: Fate, outage: &Outage, now: Micros) -> bool {
        for debt in self.forgiven.take().into_iter().flatten() {
            outage.defer_operation(debt, now);
        }
        let operations = &self.call.operations;
        if let Fate::Ran(readings) = fate {
            let taken = amounts_taken(operations, &readings);
            for ((operation, reading), taken) in operations.iter().zip(&readings).zip(taken) {
                if must_be_undone(operation) {
                    outage.defer_operation(undoing(operation, reading, taken), now);
                }
            }
        } else {
            for adjustment in operations.iter().filter(|operation| !must_be_undone(operation)) {
                outage.defer_operation(adjustment.clone(), now);
            }
        }
        true
    }
}

#[derive(Default)]
pub(in crate::store::fleet) struct Doubts(Mutex<Vec<Doubt>>);

impl Doubts {
    /// Keep the result until the call's request has been decided.
    pub(in crate::store::fleet) fn add(&self, call: Unanswered) -> Arc<()> {
        let request = Arc::new(());
        let doubt = Doubt {
            call,
            is_hopeless: false,
            rounds_since_back: 0,
            request: Arc::downgrade(&request),
            forgiven: None,
        };
        self.0.lock().push(doubt);
        request
    }

    /// The node is stopping, and its successor gets its debts without these doubts. So the guess about the calls whose
    /// connection had closed before is made now.
    pub(in crate::store::fleet) fn guess_now(&self, outage: &Outage, now: Micros) {
        let mut doubts = self.0.lock();
        for doubt in doubts.iter_mut().filter(|doubt| doubt.is_hopeless && doubt.forgiven.is_none())
        {
            doubt.assume_it_ran(outage, now);
        }
    }

    /// Acts on what has become known. Returns the counters whose debts have to wait.
    pub(in crate::store::fleet) fn resolve(
        &self,
        outage: &Outage,
        server: impl Fn(Tag) -> Option<ServerId>,
        now: Micros,
    ) -> HashSet<CounterId> {
        let mut doubts = self.0.lock();
        doubts.retain_mut(|doubt| {
            let tag =
                doubt.call.operations.first().map(|first| first.counter.id.tag).unwrap_or_default();
            !doubt.resolve(outage, server(tag), now)
        });
        let open = doubts.iter().filter(|doubt| doubt.forgiven.is_none());
        open.flat_map(|doubt| doubt.call.operations.iter().map(|operation| operation.counter.id))
            .collect()
    }
}
