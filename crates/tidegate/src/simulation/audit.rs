//! The simulation's own books, and the promises that it holds the engine to.

use tidegate_core::{Micros, SECOND};

use super::policies::{MAX_WAIT, PACE, PERMITS, QUOTA};
use crate::{Decision, Request, clock::micros};

pub(super) const USERS: [&str; 2] = ["ann", "bob"];
/// No limit of a random policy refuses for longer, however much it is owed.
const MAX_RETRY: Micros = 60 * SECOND;

/// What one request asks for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub(super) user: usize,
    pub(super) path: &'static str,
    pub(super) cost: u64,
    pub(super) is_work: bool,
    pub(super) is_metered: bool,
    pub(super) has_team: bool,
    /// Without this, a request that meets only plain rates is charged directly.
    pub(super) settles: bool,
    /// The position of the node that it goes to.
    pub(super) node: usize,
}

impl Order {
    pub(super) fn request(&self) -> Request<'static> {
        let flag = |is_set| if is_set { "yes" } else { "" };
        let attributes = [
            ("user", USERS[self.user]),
            ("path", self.path),
            ("work", flag(self.is_work)),
            ("metered", flag(self.is_metered)),
            ("team", flag(self.has_team)),
        ];
        let request = Request::from_iter(attributes).cost(self.cost);
        if self.settles { request.settle() } else { request }
    }

    fn metered(&self, cost: u64) -> i64 {
        if self.is_metered { cost as i64 } else { 0 }
    }
}

#[derive(Default)]
struct Account {
    /// The least and the most that `meter` may have counted.
    metered: [i64; 2],
    /// The most that it can have counted if no refund was made.
    ever_charged: i64,
    /// What the store itself admitted under `quota`, and the nodes that have since heard that refuse.
    quota_in_store: u64,
    seen_used_up: [bool; 3],
    quota_admitted: u64,
    /// Requests that `quota` admitted, or that may have held a part of it for a moment.
    quota_asked: u64,
    running: u64,
}

#[derive(Default)]
pub(super) struct Audit {
    accounts: [Account; 2],
    turns: Vec<Micros>,
    /// The store has failed at some point, so limits may have been enforced on each node.
    pub(super) has_had_fault: bool,
    /// A connection closed while it owed an answer, so nobody knows whether that call ran.
    pub(super) has_lost_answer: bool,
    pub(super) has_been_emptied: bool,
    /// What unanswered calls had charged by then. A node may put that back, and its own node pay it again.
    pub(super) lost_in_flight: u64,
    /// The store takes time, so the moment of a charge is not known.
    pub(super) is_slow: bool,
    /// A reload may take away the limit that a request was waiting for.
    pub(super) last_reload: Micros,
    /// How many refusals by `permits` the callers saw, or may have missed by leaving.
    pub(super) refusals_by_permits: u64,
}

impl Audit {
    pub(super) fn submitted(&mut self, order: &Order) {
        let account = &mut self.accounts[order.user];
        account.metered[1] += order.metered(order.cost);
        account.ever_charged += order.metered(order.cost);
        account.quota_asked += u64::from(order.path == "/quota");
    }

    /// `was_waiting` means that it waited for its turn or a permit, and so has to be charged nowhere.
    pub(super) fn cancelled(&mut self, order: &Order, was_waiting: bool) {
        if !was_waiting {
            self.refusals_by_permits += 1;
        } else {
            self.accounts[order.user].metered[1] -= order.metered(order.cost);
        }
    }

    pub(super) fn decided(
        &mut self,
        order: &Order,
        decision: &Decision,
        submitted: Micros,
        has_waited: bool,
    ) {
        let verdict =
            |name| decision.limits().find(|(limit, _)| *limit == name).map(|(_, verdict)| verdict);
        let refuses = |name| verdict(name).is_some_and(|verdict| !verdict.is_allowed());
        let account = &mut self.accounts[order.user];
        self.refusals_by_permits += u64::from(refuses("permits"));
        if decision.limit().is_some_and(|name| name.starts_with('l')) {
            assert!(
                decision.retry_after().map_or(0, micros) <= MAX_RETRY,
                "debt is not bounded: {decision:?}"
            );
        }
        if !decision.is_allowed() {
            account.metered[1] -= order.metered(order.cost);
            account.seen_used_up[order.node] |=
                refuses("quota") && !decision.store_failed() && account.quota_in_store >= QUOTA;
            if !self.has_had_fault {
                assert!(
                    !refuses("quota") || account.quota_asked > QUOTA,
                    "`quota` refused what fits"
                );
                // Another request may have met what this one held while it waited.
                account.quota_asked -= u64::from(order.path == "/quota" && !has_waited);
            }
            return;
        }

        account.metered[0] += order.metered(order.cost);
        account.quota_admitted += u64::from(order.path == "/quota");
        account.running += u64::from(order.is_work);
        if order.path == "/quota" && !has_waited {
            assert!(
                !account.seen_used_up[order.node]
                    || self.has_been_emptied && !decision.store_failed(),
                "a node admitted what it knew to be used up"
            );
        }
        account.quota_in_store += u64::from(order.path == "/quota" && !decision.store_failed());
        if self.has_had_fault {
            return;
        }
        assert!(account.quota_admitted <= QUOTA, "`quota` admitted too many");
        assert!(account.running <= PERMITS, "`permits` admitted too many at once");
        if self.is_slow {
            return;
        }
        let counted = decision.results.enforced().iter().filter(|result| !result.is_set_aside);
        let delay = counted.map(|result| result.outcome.delay()).max().unwrap_or(0);
        assert!(
            micros(decision.waited()) <= delay + MAX_WAIT || submitted <= self.last_reload,
            "it waited for a limit that did not admit it"
        );
        if let Some(verdict) = verdict("pace") {
            let turn = submitted + micros(verdict.delay());
            assert!(
                self.turns.iter().all(|other| other.abs_diff(turn) >= PACE),
                "two requests got one turn"
            );
            self.turns.push(turn);
        }
    }

    /// `cost` is what the request is settled at.
    pub(super) fn completed(&mut self, order: &Order, cost: u64) {
        let account = &mut self.accounts[order.user];
        account.running -= u64::from(order.is_work);
        let change = order.metered(cost) - order.metered(order.cost);
        account.metered[0] += change;
        account.metered[1] += change;
        account.ever_charged += change.max(0);
    }

    /// Once everything has ended.
    pub(super) fn check_usage(&self, user: usize, metered: u64, permits: u64) {
        let Account { metered: [least, most], ever_charged, .. } = self.accounts[user];
        // Where it cannot be known what the store had, a charge or a refund may be missed.
        let is_exact = !self.has_lost_answer && !self.has_been_emptied;
        let most = if is_exact { most } else { ever_charged + self.lost_in_flight as i64 };
        assert!(
            metered as i64 <= most,
            "something was charged twice: {metered} for at most {most}"
        );
        assert!(
            !is_exact || metered as i64 >= least,
            "a charge was lost: {metered} for at least {least}"
        );
        // A permit whose answer never came is released only by its `hold`.
        assert!(self.has_lost_answer || permits == 0, "{permits} permits outlive their requests");
    }
}
