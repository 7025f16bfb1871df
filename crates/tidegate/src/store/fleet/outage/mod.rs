//! Keeps usage through faults of the shared store.
//!
//! | Module | Job |
//! |---|---|
//! | `knowledge` | What the store last said of each counter, and whether it has lost that since |
//! | `news` | What nodes tell each other, so that this knowledge stays close to the truth |
//! | `overdraft` | Deciding without the store, and what that adds up to |
//! | `backlog` | What the store has yet to be told, each thing once |
//! | `doubt` | Calls that got no answer in time |
//! | `saved` | The part of all this that outlives the process |

mod backlog;
mod doubt;
mod knowledge;
mod news;
mod overdraft;
mod saved;
mod table;

use foldhash::HashSet;
use tidegate_core::{Adjustment, Ask, Micros, Outcome, Rule};

use super::{Action, Counter, CounterId, Operation, Reading, SharedStore, Tag};
use crate::store::Access;
use backlog::Backlog;
pub(super) use backlog::Queued;
use doubt::Doubts;
use knowledge::{Knowledge, Sighting};
use news::News;
pub(crate) use overdraft::BLIND_PARTS;
pub(super) use overdraft::Drawn;
use overdraft::{Overdrafts, Start};
pub(crate) use saved::SavedOutage;

#[derive(Default)]
pub(super) struct Outage {
    pub(super) knowledge: Knowledge,
    pub(super) news: News,
    overdrafts: Overdrafts,
    pub(super) backlog: Backlog,
    pub(super) doubts: Doubts,
}

/// What a request wants of a counter that the store cannot be asked about.
pub(super) struct Draw<'a> {
    pub(super) counter: &'a Counter,
    pub(super) ask: Ask,
    /// For a short limit, this node's share and what the request asks of that.
    pub(super) share: (&'a Rule, Ask),
    /// `on_store_error: allow`, under which only the limit itself bounds what is charged.
    pub(super) is_unrationed: bool,
    pub(super) nodes: u64,
    pub(super) now: Micros,
}

impl Outage {
    /// Learns from the answer to a call that was made at `asked`, in which the counter took `taken`. It announces
    /// what is news and queues what was lost, unless this is a peek. Returns how much usage this node knows of that
    /// the answer lacks.
    pub(super) fn take_in(
        &self,
        operation: &Operation,
        reading: &Reading,
        taken: u64,
        (asked, access): (Micros, Access),
        store: &dyn SharedStore,
    ) -> u64 {
        let counter = &operation.counter;
        if counter.rule.holds_permits() || counter.id.is_guard() {
            return 0;
        }
        let sighting = Sighting::of(operation, reading, taken);
        let should_hold = if access == Access::Peek {
            self.knowledge
                .loss(&counter.id, &sighting, asked, store)
                .map_or(0, |restore| restore.amount)
        } else {
            let findings = self.knowledge.learn(counter, &reading.state, &sighting, asked, store);
            if findings.is_news {
                self.news.announce(counter.id, &sighting);
            }
            let lost = findings.restore.as_ref().map_or(0, |restore| restore.amount);
            self.act_on(&counter.id, &sighting, findings.restore, asked);
            lost.max(findings.should_hold)
        };
        let (queued, owed) = self.backlog.pending(&counter.id);
        let to_restore = queued.max(should_hold);
        to_restore.saturating_sub(sighting.used_before)
            + owed
            + self.overdrafts.owed(&counter.id, asked)
    }

    fn act_on(&self, id: &CounterId, sighting: &Sighting, restore: Option<Operation>, now: Micros) {
        if sighting.is_clear {
            self.backlog.cancel_until(id, sighting.time);
            self.overdrafts.cancel_until(id, sighting.time);
        }
        if let Some(restore) = restore {
            self.backlog.push(Queued::new(restore, now));
        }
    }

    /// Whether this node knows or owes anything that another's news could change, as a reset does.
    pub(super) fn needs_news(&self) -> bool {
        !self.knowledge.is_empty() || self.backlog.len() > 0 || self.overdrafts.table.len() > 0
    }

    /// Takes in what other nodes have announced.
    pub(super) fn hear(&self, news: &[u8], now: Micros, store: &dyn SharedStore) {
        for (id, sighting) in self.news.read(news, now) {
            let restore = self.knowledge.hear(&id, &sighting, now, store);
            self.act_on(&id, &sighting, restore, now);
        }
    }

    /// Decides without the store. `None` if there is no room to keep track of another counter.
    pub(super) fn draw(&self, draw: &Draw<'_>) -> Option<Drawn> {
        self.overdrafts.draw(draw, || {
            let known = self.knowledge.get(&draw.counter.id);
            let is_current =
                known.as_ref().is_some_and(|known| self.news.covers(known.asked, draw.now));
            let (to_restore, owed) = self.backlog.pending(&draw.counter.id);
            Start { known, is_current, to_restore, owed }
        })
    }

    /// Makes an adjustment that the store cannot be asked for now, and says how the counter then stands if that is
    /// known. `was_drawn` means that the charge was made by [`draw`](Self::draw).
    pub(super) fn defer(
        &self,
        counter: Counter,
        adjustment: Adjustment,
        was_drawn: bool,
        (now, access): (Micros, Access),
    ) -> Option<(Outcome, Micros)> {
        let (mut rest, mut standing) = (Some(adjustment), None);
        if was_drawn || matches!(adjustment, Adjustment::Force { .. }) {
            (rest, standing) = self.overdrafts.adjust(&counter.id, adjustment, now, access);
        }
        if let Some(rest) = rest.filter(|_| access == Access::Write) {
            self.defer_operation(Operation::adjusting(counter, rest), now);
        }
        standing
    }

    pub(super) fn defer_operation(&self, operation: Operation, now: Micros) {
        if operation.amount > 0 {
            self.backlog.push(Queued::new(operation, now));
        }
    }

    /// Moves a tag's debts to the backlog, except those `in_doubt`, and returns what is waiting there.
    pub(super) fn due(
        &self,
        tag: Tag,
        in_doubt: &HashSet<CounterId>,
        now: Micros,
    ) -> Vec<Vec<Queued>> {
        self.overdrafts.close(
            tag,
            |id| !in_doubt.contains(id),
            now,
            |debt| self.backlog.push(debt),
        );
        self.backlog.due(tag, now)
    }

    /// For a tag that cannot be reached, drops the overdrafts that mean nothing any more.
    pub(super) fn sweep(&self, tag: Tag, now: Micros) {
        self.overdrafts.close(tag, |_| false, now, drop);
    }

    /// How many counters have usage that the store has yet to hear of.
    pub(super) fn unsettled(&self, now: Micros) -> usize {
        let mut debts = 0;
        self.overdrafts
            .table
            .for_each(|_, overdraft| debts += usize::from(overdraft.debt(now).is_some()));
        self.backlog.len() + debts
    }

    pub(super) fn forget_all(&self) {
        self.knowledge.table.retain(|_, _| false);
        self.news.take_outgoing(false);
        self.overdrafts.table.retain(|_, _| false);
        self.backlog.table.retain(|_, _| false);
    }
}

/// Adds to a counter the usage that the store lacks. That may have been admitted at another rate, and a slow
/// bucket would take very long to repay it, so a bucket is only emptied.
pub(super) fn catching_up(rule: &Rule, lacking: u64) -> Adjustment {
    let ceiling = if rule.is_bucket() { rule.most_at_once() } else { tidegate_core::MAX_COUNT };
    Adjustment::Force { amount: lacking, ceiling }
}

/// The refund of all that an operation took.
pub(super) fn undoing(operation: &Operation, reading: &Reading, taken: u64) -> Operation {
    let receipt = operation.counter.rule.receipt(&reading.state, reading.now);
    Operation {
        counter: operation.counter.clone(),
        amount: taken,
        keep: 0,
        action: Action::Refund { receipt },
    }
}
