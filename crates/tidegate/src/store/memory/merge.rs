//! Adds to a store what another process has counted, when both started from the same counters.

use tidegate_core::{Micros, Rule, State};

use super::{
    Fingerprint, KnownRule, MemoryStore,
    records::{Records, shuffled},
};

/// A counter as the other process left it, and the amount of it that both had to begin with, if that is known.
struct Theirs {
    counter: Option<(KnownRule, State)>,
    common: Option<u64>,
}

fn used(counter: &Option<(KnownRule, State)>, now: Micros) -> u64 {
    counter.as_ref().map_or(0, |(known, state)| known.rule.used(state, now))
}

/// What a key has used in all, if `common` is the part that both amounts began with.
fn combined(ours: u64, theirs: u64, common: u64) -> u64 {
    if ours < common && theirs < common {
        // The key may have been reset on both sides, and then its old usage must not be taken off twice.
        return ours.max(theirs);
    }
    ours.saturating_add(theirs).saturating_sub(common)
}

/// A state in which only the newest `amount` of `state` is in use.
fn newest(rule: &Rule, state: &State, mut amount: u64, now: Micros) -> State {
    if rule.is_bucket() {
        let mut fresh = State::default();
        rule.charge(&mut fresh, now, amount, |_| false);
        return fresh;
    }
    let mut hits = state.hits();
    for (_, count) in hits.iter_mut().rev() {
        *count = amount.min(*count);
        amount -= *count;
    }
    hits.retain(|(_, count)| *count > 0);
    State::from_hits(hits.into_iter())
}

impl MemoryStore {
    /// An empty store with the same cap.
    pub(crate) fn scratch(&self) -> Self {
        Self::new(self.shared.budget.cap)
    }

    /// With `base`, which holds the counters that both started from, each key gains or loses what it did in
    /// `other`. Without it, each key gets the greater of the two amounts. Only `wanted` keys of `base` are read.
    pub(crate) fn merge(
        &self,
        other: &Self,
        base: Option<Records<'_>>,
        now: Micros,
        wanted: impl Fn(Fingerprint) -> bool,
    ) {
        let common = base.is_some().then_some(0);
        let mut base = base.unwrap_or_else(|| Records::new(&[]));
        while let Some(record) = base.counter() {
            if wanted(record.key) {
                let common = Some(base.rules[record.rule].used(&record.state, now));
                let counter = other.remove(record.key, now);
                self.merge_counter(record.key, Theirs { counter, common }, now);
            }
        }
        for number in 0..other.shards.len() {
            let counters = other.lock(number, now).copy(number);
            for (key, id, state) in shuffled(counters) {
                let known = other.shared.rules.read().known(id).clone();
                if !known.rule.is_idle(&state, now) {
                    self.merge_counter(key, Theirs { counter: Some((known, state)), common }, now);
                }
            }
        }
    }

    fn remove(&self, key: Fingerprint, now: Micros) -> Option<(KnownRule, State)> {
        let mut shard = self.lock(self.shared.shard_of(key), now);
        let (known, state) = shard.get(&self.shared, key)?;
        shard.clear(&self.shared, key, &known);
        Some((known, state))
    }

    fn merge_counter(&self, key: Fingerprint, Theirs { counter, common }: Theirs, now: Micros) {
        let their_use = used(&counter, now);
        if common == Some(their_use) {
            return;
        }
        // Registering a rule may lock every shard, so it comes first.
        let theirs =
            counter.and_then(|(known, state)| Some((self.register(&known.rule).ok()?, state)));
        let mut shard = self.lock(self.shared.shard_of(key), now);
        let (ours, now) = (shard.get(&self.shared, key), shard.now);
        let our_use = used(&ours, now);
        let common = common.unwrap_or(our_use.min(their_use));
        let total = combined(our_use, their_use, common);
        if total == our_use {
            return;
        }
        let their_rule = theirs.as_ref().map(|(known, _)| known.id);
        // Where only they have changed it, their state is the better one, since it has the times of the hits.
        let source = if our_use == common || our_use == 0 { theirs.or(ours) } else { ours };
        let Some((known, mut state)) = source else { return };
        // Two servers that each admitted the whole limit leave a key with nothing, and not in debt.
        let in_state = known.rule.used(&state, now);
        let mut most = known.rule.capacity().max(in_state);
        // As over a reload, what was used under another rate does no more than empty a bucket.
        if !known.rule.is_bucket() || their_rule == Some(known.id) {
            most = most.max(their_use);
        }
        let total = total.min(most);
        match total.checked_sub(in_state) {
            Some(more) => known.rule.charge(&mut state, now, more, |_| true),
            None => state = newest(&known.rule, &state, total, now),
        }
        shard.put(&self.shared, key, &known.journaled(true), state);
    }
}
