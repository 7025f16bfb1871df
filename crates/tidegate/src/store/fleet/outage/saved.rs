//! What a node owes the store and knows of it, in a form that outlives the process. Its JSON is stored data.

use serde::{Deserialize, Serialize};
use tidegate_core::{MAX_PERIOD, Micros, Quota, Rule, State, Terms};

use super::{
    Outage, Queued,
    knowledge::{self, Known},
};
use crate::store::fleet::{Action, Counter, CounterId, Loss, Operation, ServerId};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SavedOutage {
    pub(crate) backlog: Vec<SavedOperation>,
    pub(crate) known: Vec<SavedKnown>,
}

#[derive(Serialize, Deserialize)]
struct SavedCounter {
    id: CounterId,
    is_long: bool,
    holds_permits: bool,
    rule: (u8, [u64; 5]),
    /// For a fixed window. Calendars are not saved, because only this one window matters.
    window_end: Option<Micros>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedOperation {
    counter: SavedCounter,
    action: SavedAction,
    amount: u64,
    token: u128,
    expires: Micros,
    dated: Micros,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedAction {
    Charge { ceiling: u64 },
    Debt { stamp: Micros },
    Refund { receipt: Micros },
    Restore { known_at: Micros, known_on: u64, survived: u64, receipt: Micros },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedKnown {
    counter: SavedCounter,
    state: SavedState,
    store_time: Micros,
    asked: Micros,
    server: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedState {
    Bucket(u128),
    Hits(Vec<(Micros, u64)>),
}

impl SavedCounter {
    /// `time` is within the window that matters.
    fn of(counter: &Counter, time: Micros) -> Self {
        let Counter { id, rule, is_long } = counter;
        Self {
            id: *id,
            is_long: *is_long,
            holds_permits: rule.holds_permits(),
            rule: rule.terms().to_numbers(),
            window_end: rule.window_end(time),
        }
    }

    fn restore(&self) -> Option<Counter> {
        let rule = match (Terms::from_numbers(self.rule.0, self.rule.1)?, self.window_end) {
            (Terms::Fixed { limit, period }, Some(end))
                if period.is_none_or(|period| period > MAX_PERIOD) =>
            {
                Rule::window_until(limit, end)
            }
            (Terms::ShortLog { limit, period }, _) if self.holds_permits => {
                Quota::permits(limit, period).fraction(1, 1)
            }
            (terms, _) => Rule::from_terms(terms)?,
        };
        Some(Counter { id: self.id, rule: rule.into(), is_long: self.is_long })
    }
}

impl SavedOperation {
    fn of(Queued { operation, token, expires, dated }: &Queued) -> Option<Self> {
        let action = match operation.action {
            Action::Force => SavedAction::Charge { ceiling: operation.keep },
            Action::Debt { stamp } => SavedAction::Debt { stamp },
            Action::Refund { receipt } => SavedAction::Refund { receipt },
            // A bucket's turn will have passed by the time that this is read.
            Action::Withdraw { receipt, .. } => SavedAction::Refund { receipt },
            Action::Restore(Loss { known_at, known_on, survived, receipt }) => {
                SavedAction::Restore { known_at, known_on: known_on.0, survived, receipt }
            }
            _ => return None,
        };
        // A moment that stays the same from one save to the next, and is in the right window.
        let counter = SavedCounter::of(&operation.counter, expires.saturating_sub(CLOCK_MARGIN));
        Some(Self {
            counter,
            action,
            amount: operation.amount,
            token: *token,
            expires: *expires,
            dated: *dated,
        })
    }

    fn restore(&self) -> Option<Queued> {
        let (action, keep) = match self.action {
            SavedAction::Charge { ceiling } => (Action::Force, ceiling),
            SavedAction::Debt { stamp } => (Action::Debt { stamp }, tidegate_core::MAX_COUNT),
            SavedAction::Refund { receipt } => (Action::Refund { receipt }, 0),
            SavedAction::Restore { known_at, known_on, survived, receipt } => (
                Action::Restore(Loss { known_at, known_on: ServerId(known_on), survived, receipt }),
                0,
            ),
        };
        let operation =
            Operation { counter: self.counter.restore()?, amount: self.amount, keep, action };
        Some(Queued { operation, token: self.token, expires: self.expires, dated: self.dated })
    }
}

/// More than a node's clock differs from the store's, and less than the shortest window of a calendar.
const CLOCK_MARGIN: Micros = 3_600 * tidegate_core::SECOND;

impl SavedKnown {
    fn of(id: CounterId, known: &Known) -> Self {
        let state = match known.state {
            State::Word(word) if known.rule.is_bucket() => SavedState::Bucket(word),
            _ => SavedState::Hits(known.state.hits()),
        };
        let Known { store_time, asked, server, .. } = *known;
        Self {
            counter: SavedCounter::of(&known.counter(id), store_time),
            state,
            store_time,
            asked,
            server: server.0,
        }
    }

    fn restore(self) -> Option<(CounterId, Known)> {
        let Counter { id, rule, is_long } = self.counter.restore()?;
        let state = match self.state {
            SavedState::Bucket(word) => State::Word(word),
            SavedState::Hits(hits) => State::from_hits(hits.into_iter()),
        };
        let (store_time, asked, server) = (self.store_time, self.asked, ServerId(self.server));
        Some((
            id,
            Known { rule, is_long, state, store_time, asked, server, before_fall: None, gap: None },
        ))
    }
}

impl Outage {
    /// Everything that is owed. Of what is known, all with `is_complete`. Otherwise, and only while the store
    /// `is_down`, the counters that are used up or have a debt.
    pub(in crate::store::fleet) fn save(
        &self,
        is_complete: bool,
        is_down: bool,
        now: Micros,
    ) -> SavedOutage {
        let mut saved = SavedOutage::default();
        // A debt only moves from an overdraft to the backlog, so in this order none is missed.
        let mut owed = Vec::new();
        self.overdrafts.table.for_each(|_, overdraft| owed.extend(overdraft.debt(now)));
        let tokens: foldhash::HashSet<u128> = owed.iter().map(|debt| debt.token).collect();
        let mut queued = Vec::new();
        self.backlog.table.for_each(|_, list| {
            queued.extend(list.iter().filter(|one| !tokens.contains(&one.token)).cloned())
        });
        queued.append(&mut owed);
        saved.backlog.extend(queued.iter().filter_map(SavedOperation::of));

        if is_complete || is_down {
            let in_debt: foldhash::HashSet<_> =
                queued.iter().map(|one| one.operation.counter.id).collect();
            self.knowledge.table.for_each(|id, known| {
                if is_complete || in_debt.contains(id) || known.is_exhausted(now) {
                    saved.known.push(SavedKnown::of(*id, known));
                }
            });
        }
        saved
    }

    /// Adds what another process saved.
    pub(in crate::store::fleet) fn restore(&self, saved: SavedOutage, now: Micros) {
        for queued in saved.backlog.iter().filter_map(SavedOperation::restore) {
            self.backlog.push(queued);
        }
        for (id, known) in saved.known.into_iter().filter_map(SavedKnown::restore) {
            // Other nodes may have spent more of it since.
            self.news.note_gap(known.asked.min(now) + 1);
            self.knowledge.table.with(&id, |shard| {
                if shard.get(&id).is_none_or(|ours| ours.store_time < known.store_time) {
                    knowledge::insert(shard, id, known, now);
                }
            });
        }
    }
}
