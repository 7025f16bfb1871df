//! From a request to a pending decision. A plan runs in one of two ways: directly, if it has only plain
//! rates that this node can decide by itself, and otherwise through the driver.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use arc_swap::Guard;
use smallvec::SmallVec;
use tidegate_core::Micros;

use super::{Engine, Pending, driver::Driver};
use crate::{
    Decision, RequestError,
    admission::{Entry, Options},
    decision::{Results, Summary},
    plan::{Charge, Denial, Plan, Standing},
    request::{Reporting, Source},
    snapshot::Snapshot,
    store::Access,
    tally::Metric,
};

/// How far [`Engine::run`] got.
pub(crate) enum Started {
    Decided(Results, Option<Denial>),
    Running(Pending),
}

impl Started {
    /// This is a step of its own because a plan borrows the snapshot, and a decision keeps it.
    #[inline(always)]
    pub(crate) fn into_pending(
        self,
        snapshot: Guard<Arc<Snapshot>>,
        options: Options,
        now: Micros,
    ) -> Pending {
        match self {
            Self::Running(pending) => pending,
            Self::Decided(results, denial) => {
                let is_peek = options.access == Access::Peek;
                let summary = Summary { denial, is_peek, ..Summary::at(now) };
                let decision = Decision::new(snapshot, results, summary, None);
                decision.count();
                Pending::ready(decision)
            }
        }
    }
}

impl Options {
    /// The request is charged, may queue for a permit, and leaves any delay to its caller.
    #[inline]
    pub(crate) fn of(source: &impl Source) -> Self {
        Self {
            access: Access::Write,
            is_offline: false,
            reporting: source.reporting(),
            settles: source.settles(),
            may_queue: true,
            is_gateway: false,
            waits_for_turn: false,
            timeout: None,
        }
    }

    /// The decision comes only when the request may go ahead.
    #[inline]
    pub(crate) fn waiting_for_turn(self) -> Self {
        Self { waits_for_turn: true, ..self }
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn start(
        &self,
        source: &impl Source,
        options: Options,
    ) -> Result<Pending, RequestError> {
        let (snapshot, now) = (self.node.snapshot.load(), self.node.clock().now());
        let started = {
            let mut plan = Plan::default();
            plan.request(&snapshot, source, now)?;
            self.run(&plan, &snapshot, options, now)
        };
        Ok(started.into_pending(snapshot, options, now))
    }

    #[inline(always)]
    pub(crate) fn run(
        &self,
        plan: &Plan<'_>,
        snapshot: &Arc<Snapshot>,
        options: Options,
        now: Micros,
    ) -> Started {
        if !plan.notes.is_empty() && options.access != Access::Peek {
            count_skipped_limits(plan, snapshot);
        }
        if !plan.resets.is_empty() {
            self.make_resets(plan);
        }
        if plan.denial.is_some() {
            return Started::Decided(Results::default(), plan.denial);
        }
        let cares_about_delay = options.waits_for_turn || options.timeout.is_some();
        let needs_driver = plan.needs_admission
            || options.settles
            || options.access == Access::Peek
            || options.is_offline
            || cares_about_delay && plan.may_delay();
        if !needs_driver {
            let is_in_fleet = snapshot.nodes.is_some();
            if !is_in_fleet || plan.charges.is_empty() {
                return Started::Decided(self.charge_in_memory(plan, now), None);
            }
            if let Some(results) = self.charge_without_call(plan) {
                return Started::Decided(results, None);
            }
        }
        self.run_through_driver(plan, snapshot, options, now)
    }

    #[inline(always)]
    fn charge_in_memory(&self, plan: &Plan<'_>, now: Micros) -> Results {
        let mut results = Results::default();
        let charges = &plan.charges[..];
        let in_memory = charges.iter().map(|charge| charge.for_store().in_memory());
        self.node.store.memory.decide_all(
            in_memory,
            now,
            true,
            #[inline(always)]
            |nth, outcome| {
                results.add(&charges[nth], outcome);
            },
        );
        results
    }

    /// `None` unless leases, counters that are known to be exhausted and this node's own counters decide it.
    #[inline(never)]
    fn charge_without_call(&self, plan: &Plan<'_>) -> Option<Results> {
        let charges: SmallVec<[_; 2]> = plan.charges.iter().map(Charge::for_store).collect();
        let charged = self.node.store.charge_without_call(&charges)?;
        let mut results = Results::default();
        for (charge, answer) in plan.charges.iter().zip(&charged.answers) {
            if let Some(answer) = answer.as_ref().filter(|answer| answer.is_for_client()) {
                results.add(charge, answer.outcome);
            }
        }
        Some(results)
    }

    #[inline(never)]
    fn run_through_driver(
        &self,
        plan: &Plan<'_>,
        snapshot: &Arc<Snapshot>,
        options: Options,
        now: Micros,
    ) -> Started {
        let needs_ticket = options.settles || plan.needs_admission && plan.needs_ticket();
        if options.reporting == Reporting::ByTicket && needs_ticket && self.tickets.is_full(now) {
            return Started::Decided(Results::default(), Some(Denial::NoRoomForTicket));
        }
        if options.reporting == Reporting::Never && options.access != Access::Peek {
            count_unsettled_costs(plan);
        }
        let mut entries = Vec::with_capacity(plan.charges.len());
        entries.extend(
            plan.charges.iter().filter_map(|charge| Entry::new(charge, plan.tenant(charge), now)),
        );
        let driver = Driver {
            node: self.node.clone(),
            snapshot: snapshot.clone(),
            caller: Arc::default(),
            options,
        };
        Started::Running(Pending::start(driver, entries, now))
    }

    /// An operator's reset reaches a node's own counters when that node next sees the key.
    #[cold]
    fn make_resets(&self, plan: &Plan<'_>) {
        for (is_due, counters) in &plan.resets {
            if is_due.swap(false, Relaxed) {
                for counter in counters {
                    self.node.store.clear_in_memory(counter.for_store());
                    self.node.queues.wake_head(counter.key.fingerprint);
                }
            }
        }
    }
}

fn count_skipped_limits(plan: &Plan<'_>, snapshot: &Snapshot) {
    for note in plan.notes_in_force(&snapshot.policy) {
        let event = match note.standing {
            Standing::MissingKey(_) => Metric::MissingKey,
            Standing::Unreported => Metric::Unreported,
            Standing::Unlimited(_) => Metric::Allowed,
            _ => continue,
        };
        snapshot.limit(note.limit).state.tally.note(event);
    }
}

/// Where nobody reports the real cost, a limit with `settle_from` has only its estimate.
fn count_unsettled_costs(plan: &Plan<'_>) {
    for charge in plan.charges.iter().filter(|charge| charge.is_to_main_counter()) {
        if charge.spec().settle_from.is_some() {
            charge.binding.limit.tally.note(Metric::Unreported);
        }
    }
}
