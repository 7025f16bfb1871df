//! Decides for a counter while the store cannot be asked, and keeps the debt that this runs up.

use tidegate_core::{Adjustment, Ask, MAX_COUNT, Micros, Outcome, Retry, Rule, SECOND, State};

use super::{
    Draw, Queued, catching_up,
    knowledge::{Known, unannounced},
    table::{ENTRIES_PER_SHARD, Table},
};
use crate::store::{
    Access,
    fleet::{Action, Counter, CounterId, Operation, Tag},
};

/// With no current knowledge of a long limit's counter, the whole fleet admits one part in so many of the limit.
pub(crate) const BLIND_PARTS: u64 = 20;
/// The store is usually back by then, so a key that has only used up this node's allowance is told no longer.
const RATION_RETRY: Micros = 5 * SECOND;

/// What a counter's overdraft starts from.
pub(super) struct Start {
    pub(super) known: Option<Known>,
    /// No news of the counter can have been missed.
    pub(super) is_current: bool,
    /// The store has lost this much usage, and has yet to be given it back.
    pub(super) to_restore: u64,
    /// This node has admitted this much more, and the store has yet to hear of it.
    pub(super) owed: u64,
}

pub(in crate::store::fleet) struct Drawn {
    /// As the counter stands if the request is not charged.
    pub(in crate::store::fleet) before: Outcome,
    /// `None` if it does not fit.
    pub(in crate::store::fleet) after: Option<Outcome>,
    /// The key may have room, and it is this node's allowance that has none.
    pub(in crate::store::fleet) is_rationed: bool,
    pub(in crate::store::fleet) time: Micros,
}

#[derive(Clone)]
pub(super) struct Overdraft {
    counter: Counter,
    /// The store's clock less ours.
    offset: i64,
    /// The latest time used, since a state's time must never go back.
    time: Micros,
    /// The counter as it is thought to be, with and without this node's charges. The debt is the difference, so it
    /// shrinks as those charges stop counting.
    believed: State,
    baseline: State,
    /// What this node may admit. For a short limit that is a counter under this node's share of the rule. For a
    /// long one it is the counter at its worst, to which each charge is made once for every node.
    allowance: State,
    share: Option<Rule>,
    nodes: u64,
    has_admitted: bool,
    /// What this node has admitted and not yet handed to the backlog, whether it still counts or not.
    unpaid: u64,
    /// Lets the store take the debt only once. `None` once the debt has gone to the backlog.
    token: Option<u128>,
}

impl Overdraft {
    fn new(draw: &Draw<'_>, start: Start) -> Self {
        let rule = &draw.counter.rule;
        let (mut state, mut time) = (State::default(), draw.now);
        if let Some(known) = start.known {
            time = known.time_in_store(draw.now);
            state = known.state;
            rule.adopt(&known.rule, &mut state, time);
        }
        let charge = |state: &mut State, amount| {
            rule.adjust(state, time, Adjustment::force(amount), |_| true)
        };
        let lost = start.to_restore.saturating_sub(rule.used(&state, time));
        charge(&mut state, lost);

        let mut allowance = State::default();
        if draw.counter.is_long {
            let left = rule.most_at_once().saturating_sub(rule.used(&state, time));
            let mut spare = left.min(rule.capacity() / BLIND_PARTS);
            if start.is_current {
                let by_others = if draw.nodes > 1 { unannounced(rule) } else { 0 };
                spare = spare.max(left.saturating_sub(by_others));
            }
            allowance = state.clone();
            charge(
                &mut allowance,
                (left - spare).saturating_add(start.owed.saturating_mul(draw.nodes)),
            );
        } else if rule.is_bucket() {
            // The share starts as empty as the whole bucket was known to be.
            let share = draw.share.0;
            let used = u128::from(rule.used(&state, time).min(rule.capacity()))
                * u128::from(share.capacity());
            share.charge(
                &mut allowance,
                time,
                (used / u128::from(rule.capacity().max(1))) as u64,
                |_| true,
            );
        }
        rule.adjust(&mut state, time, catching_up(rule, start.owed), |_| true);
        Self {
            counter: draw.counter.clone(),
            offset: time as i64 - draw.now as i64,
            time,
            believed: state.clone(),
            baseline: state,
            allowance,
            share: (!draw.counter.is_long).then(|| draw.share.0.clone()),
            nodes: draw.nodes,
            has_admitted: start.owed > 0,
            unpaid: 0,
            token: Some(u128::from_le_bytes(crate::random::bytes())),
        }
    }

    fn time_at(&self, now: Micros) -> Micros {
        self.time.max(now.saturating_add_signed(self.offset)).min(tidegate_core::MAX_TIME)
    }

    fn owed(&self, now: Micros) -> u64 {
        let used = |state| self.counter.rule.used(state, self.time_at(now));
        let owed = used(&self.believed).saturating_sub(used(&self.baseline));
        match &self.share {
            // The whole bucket would refill one node's charges at once, but the other nodes are drawing on it too.
            Some(share) if share.is_bucket() => {
                owed.max(share.used(&self.allowance, self.time_at(now)).min(self.unpaid))
            }
            _ => owed,
        }
    }

    /// Moves to the rules of this request, after a reload or a change of tier.
    fn follow(&mut self, draw: &Draw<'_>) {
        let (rule, time) = (&draw.counter.rule, self.time);
        if self.counter.rule != *rule {
            let owed = self.owed(draw.now);
            rule.adopt(&self.counter.rule, &mut self.believed, time);
            if rule.is_bucket() {
                self.baseline = self.believed.clone();
                rule.refund(&mut self.baseline, time, owed, time);
            }
            if self.share.is_none() {
                rule.adopt(&self.counter.rule, &mut self.allowance, time);
            }
            self.counter.rule = rule.clone();
        }
        if let Some(share) = self.share.as_mut().filter(|share| *share != draw.share.0) {
            draw.share.0.adopt(share, &mut self.allowance, time);
            *share = draw.share.0.clone();
        }
    }

    /// A short limit reports this node's share, and a long one the key's own figures.
    fn outcome(&self) -> Outcome {
        match &self.share {
            Some(share) => share.outcome(&self.allowance, self.time, None),
            None => self.counter.rule.outcome(&self.believed, self.time, None),
        }
    }

    /// This node's part of what the key is thought to have left. Even its first request may cost no more.
    fn equal_part(&self) -> u64 {
        let rule = &self.counter.rule;
        rule.most_at_once()
            .saturating_sub(rule.used(&self.believed, self.time))
            .div_ceil(self.nodes.max(1))
    }

    /// How long until the allowance has room for the request. `None` if it has now.
    fn ration(&self, draw: &Draw<'_>) -> Option<Retry> {
        let (rule, needed) = match &self.share {
            _ if draw.is_unrationed => return None,
            Some(share) => (share, draw.share.1.needed()),
            None if !self.has_admitted && draw.ask.cost <= self.equal_part() => return None,
            None => {
                let for_all =
                    Ask { cost: draw.ask.cost.max(1).saturating_mul(self.nodes), ..draw.ask };
                (&*self.counter.rule, for_all.needed().min(MAX_COUNT))
            }
        };
        if rule.fits(&self.allowance, self.time, needed) {
            return None;
        }
        rule.outcome(&self.allowance, self.time, Some(needed)).retry()
    }

    fn draw(&mut self, draw: &Draw<'_>) -> Drawn {
        self.time = self.time_at(draw.now);
        self.follow(draw);
        let (rule, time, needed) = (&self.counter.rule, self.time, draw.ask.needed());
        let mut drawn = Drawn { before: self.outcome(), after: None, is_rationed: false, time };
        if !rule.fits(&self.believed, time, needed) {
            drawn.before = rule.outcome(&self.believed, time, Some(needed));
        } else if let Some(retry) = self.ration(draw) {
            let wait = if let Retry::After(wait) = retry { wait.min(RATION_RETRY) } else { SECOND };
            drawn.before = drawn.before.with_wait(wait, true);
            drawn.is_rationed = true;
        } else {
            self.charge(draw.ask.cost);
            drawn.after = Some(self.outcome());
        }
        drawn
    }

    fn allowance_rule(&self) -> (Rule, u64) {
        match &self.share {
            Some(share) => (share.clone(), 1),
            None => (Rule::clone(&self.counter.rule), self.nodes),
        }
    }

    fn charge(&mut self, amount: u64) {
        let (rule, times) = self.allowance_rule();
        rule.adjust(
            &mut self.allowance,
            self.time,
            Adjustment::force(amount.saturating_mul(times)),
            |_| true,
        );
        self.counter.rule.charge(&mut self.believed, self.time, amount, |_| true);
        self.has_admitted |= amount > 0;
        self.unpaid = self.unpaid.saturating_add(amount);
    }

    /// Returns the part of the adjustment that is about a debt which has been paid.
    fn adjust(&mut self, adjustment: Adjustment, now: Micros) -> Option<Adjustment> {
        self.time = self.time_at(now);
        let (amount, receipt) = match adjustment {
            Adjustment::Force { amount, ceiling } => {
                let used = self.counter.rule.used(&self.believed, self.time);
                self.charge(amount.min(ceiling.min(MAX_COUNT).saturating_sub(used)));
                return None;
            }
            Adjustment::Withdraw { turn, .. }
                if self.outcome().delay() > turn.saturating_sub(self.time) =>
            {
                return None;
            }
            Adjustment::Refund { amount, receipt }
            | Adjustment::Withdraw { amount, receipt, .. } => (amount, receipt),
        };
        let ((rule, times), here) = (self.allowance_rule(), amount.min(self.owed(now)));
        let charged_at = rule.charged_at(amount, receipt);
        rule.refund(&mut self.allowance, self.time, here.saturating_mul(times), charged_at);
        self.counter.rule.refund(&mut self.believed, self.time, here, charged_at);
        self.unpaid = self.unpaid.saturating_sub(here);
        self.has_admitted &= here == 0 || self.owed(now) > 0;
        (here < amount).then_some(Adjustment::Refund { amount: amount - here, receipt })
    }

    /// What the store has to be told, if anything.
    pub(super) fn debt(&self, now: Micros) -> Option<Queued> {
        let (amount, token) = (self.owed(now), self.token?);
        let rule = &self.counter.rule;
        let counts_for =
            |rule: &Rule, state| rule.outcome(state, self.time_at(now), None).reset_after();
        let of_share = self.share.as_ref().map_or(0, |share| counts_for(share, &self.allowance));
        let action = Action::Debt { stamp: rule.receipt(&self.believed, self.time) };
        let operation =
            Operation { counter: self.counter.clone(), amount, keep: MAX_COUNT, action };
        (amount > 0).then(|| Queued {
            operation,
            token,
            dated: self.time,
            expires: now.saturating_add(counts_for(rule, &self.believed).max(of_share)),
        })
    }
}

#[derive(Default)]
pub(super) struct Overdrafts {
    pub(super) table: Table<Overdraft>,
}

impl Overdrafts {
    pub(super) fn owed(&self, id: &CounterId, now: Micros) -> u64 {
        self.table.read(id, |overdraft| overdraft.owed(now)).unwrap_or(0)
    }

    /// The counter was cleared at `time`, which cancels an overdraft that has not been used since.
    pub(super) fn cancel_until(&self, id: &CounterId, time: Micros) {
        self.table.with(id, |shard| {
            if shard.get(id).is_some_and(|overdraft| overdraft.time <= time) {
                shard.remove(id);
            }
        });
    }

    /// Charges the request if it fits and `draw.ask.charge` is set. `None` if there is no room for its counter.
    pub(super) fn draw(&self, draw: &Draw<'_>, start: impl FnOnce() -> Start) -> Option<Drawn> {
        let id = &draw.counter.id;
        self.table.with(id, |shard| {
            // Half of the room is kept for long limits, whose debts matter most.
            let room = if draw.counter.is_long { ENTRIES_PER_SHARD } else { ENTRIES_PER_SHARD / 2 };
            let has_room = shard.len() < room;
            let mut overdraft = match shard.get_mut(id) {
                Some(open) if open.token.is_some() && draw.ask.charge => {
                    return Some(open.draw(draw));
                }
                Some(open) if open.token.is_some() => open.clone(),
                // A share outlives its debt, so that a store which comes and goes does not refill it.
                Some(paid) => {
                    let Overdraft { allowance, share, time, .. } = paid.clone();
                    let new = Overdraft::new(draw, start());
                    Overdraft { allowance, share, time: time.max(new.time), ..new }
                }
                None => Overdraft::new(draw, start()),
            };
            let drawn = overdraft.draw(draw);
            let takes_something = drawn.after.is_some() && draw.ask.cost > 0;
            if takes_something && !has_room && !shard.contains_key(id) {
                return None;
            }
            if takes_something && draw.ask.charge {
                shard.insert(*id, overdraft);
            }
            Some(drawn)
        })
    }

    /// Returns the part of the adjustment that is for the store, and how the counter stands if that is known.
    pub(super) fn adjust(
        &self,
        id: &CounterId,
        adjustment: Adjustment,
        now: Micros,
        access: Access,
    ) -> (Option<Adjustment>, Option<(Outcome, Micros)>) {
        self.table.with(id, |shard| {
            let Some(mut overdraft) =
                shard.get_mut(id).filter(|overdraft| overdraft.token.is_some())
            else {
                return (Some(adjustment), None);
            };
            let mut copy = None;
            if access == Access::Peek {
                overdraft = copy.insert(overdraft.clone());
            }
            (overdraft.adjust(adjustment, now), Some((overdraft.outcome(), overdraft.time)))
        })
    }

    /// Takes up to `amount` off a debt, because the store may have it already. Returns how much that was.
    pub(super) fn forgive(&self, id: &CounterId, amount: u64, now: Micros) -> u64 {
        self.table.with(id, |shard| {
            let Some(overdraft) = shard.get_mut(id) else { return 0 };
            overdraft.time = overdraft.time_at(now);
            let amount = amount.min(overdraft.owed(now));
            overdraft.unpaid = overdraft.unpaid.saturating_sub(amount);
            overdraft
                .counter
                .rule
                .charge(&mut overdraft.baseline, overdraft.time, amount, |_| true);
            amount
        })
    }

    /// Hands `pay` each debt that can be paid now, and drops the overdrafts that mean nothing any more.
    pub(super) fn close(
        &self,
        tag: Tag,
        is_payable: impl Fn(&CounterId) -> bool,
        now: Micros,
        mut pay: impl FnMut(Queued),
    ) {
        self.table.retain_in(tag, |id, overdraft| {
            if is_payable(id) {
                overdraft.debt(now).into_iter().for_each(&mut pay);
                (overdraft.token, overdraft.unpaid) = (None, 0);
                overdraft.baseline = overdraft.believed.clone();
            }
            match &overdraft.share {
                Some(share) => {
                    overdraft.owed(now) > 0
                        || !share.is_idle(&overdraft.allowance, overdraft.time_at(now))
                }
                None => overdraft.token.is_some(),
            }
        });
    }
}
