//! What this node remembers of counters in Redis, so that it need not ask.
//!
//! An exhausted counter's state is used only to refuse. A lease is used only to admit, and was
//! charged in Redis before it got here.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_core::{Ask, Micros, Outcome, Rule, SECOND, State, Terms};

use super::{Action, Block, Counter, CounterId, Operation, Reading};

/// How long a state is trusted to refuse, and a lease may be spent.
const LIFETIME: Micros = SECOND;
/// From this age, one request goes to Redis for news while the rest are still refused here.
const REFRESH_FROM: Micros = LIFETIME - LIFETIME / 10;
/// An older state still says what a limit stood at, when another limit refuses.
const FORGET_AFTER: Micros = 10 * SECOND;
/// A node that has emptied a leased bucket lets this much refill before it asks again.
const LEASE_PAUSE: Micros = 20_000;

const SHARDS: usize = 64;
/// When a shard is full, further counters are simply asked about every time.
const ENTRIES_PER_SHARD: usize = 4_096;

/// With the above, this bounds the whole to about 130 MiB.
const LARGEST_STATE: usize = 400;

#[derive(Clone)]
struct Entry {
    rule: Arc<Rule>,
    is_long: bool,
    state: State,
    /// Redis's time for the state, and ours when we asked. Counting from the asking makes Redis's
    /// time seem later than it is, which refuses less and ends leases sooner.
    store_time: Micros,
    asked: Micros,
    /// A log's state is a sketch, good only up to the cost it was made for, and until a hit expires.
    cost: u64,
    /// One request is asking Redis for news or for a block, so the others need not until this time.
    refreshing_until: Micros,
    lease: Lease,
}

#[derive(Clone, Default)]
struct Lease {
    left: u64,
    granted: u64,
    /// What was asked for, which near exhaustion is more than was granted.
    wanted: u64,
    expires: Micros,
    receipt: Micros,
}

/// What this node can say of a request without Redis.
pub(crate) enum Cached {
    Refused(Outcome),
    /// Taken from a lease. [`LocalCache::put_back`] undoes that.
    Prepaid(Outcome, Prepayment),
    /// Redis has to be asked. The outcome is the last known, for when another limit refuses first.
    Unknown(Option<Outcome>, Refresh),
}

/// What a request that goes to Redis fetches for the requests after it.
#[derive(Default)]
pub(crate) struct Refresh {
    /// The others count on this request for news. If it does not go, call [`LocalCache::cancel_refresh`].
    pub(super) is_claimed: bool,
    pub(super) block: Option<Block>,
}

/// What a request wants to know of a counter.
pub(super) struct Question {
    pub(super) ask: Ask,
    pub(super) now: Micros,
    /// The number of nodes, if the request may take a lease.
    pub(super) lease_among: Option<u64>,
    pub(super) is_peek: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Prepayment {
    receipt: Micros,
    expires: Micros,
}

pub(crate) struct LocalCache {
    shards: Box<[Mutex<HashMap<CounterId, Entry>>]>,
    /// Unspent leases, to be given back.
    returns: Mutex<Vec<Operation>>,
}

impl Default for LocalCache {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| Mutex::default()).collect(), returns: Mutex::default() }
    }
}

impl Entry {
    fn time_in_store(&self, now: Micros) -> Micros {
        self.store_time + now.saturating_sub(self.asked)
    }

    /// Counts what is left of the lease as available, which it is.
    fn outcome(&self, now: Micros, refused: Option<u64>) -> Outcome {
        let time = self.time_in_store(now);
        if self.lease.left == 0 || refused.is_some() {
            return self.rule.outcome(&self.state, time, refused);
        }
        let mut state = self.state.clone();
        let receipt = self.rule.receipt(&state, time);
        self.rule.refund(&mut state, time, self.lease.left, receipt);
        self.rule.outcome(&state, time, None)
    }

    /// The next block follows demand: twice the last if that ran out, else half of what was spent of it.
    fn next_block(&self, now: Micros, nodes: u64) -> Block {
        let spent = self.lease.granted - self.lease.left;
        let least = match self.rule.terms() {
            Terms::Bucket { tokens, micros, burst, .. } => {
                (tokens.saturating_mul(LEASE_PAUSE) / micros).min(burst / (4 * nodes))
            }
            _ => 0,
        };
        let wanted = match now < self.lease.expires {
            true => (2 * spent + 1).max(least.min(2 * self.lease.wanted)),
            false => spent / 2,
        };
        Block { wanted, least: least.min(wanted), divisor: 2 * nodes }
    }

    fn end_lease(&mut self, id: CounterId, returns: &Mutex<Vec<Operation>>) {
        let amount = std::mem::take(&mut self.lease.left);
        if amount > 0 {
            self.lease.granted -= amount;
            let counter = Counter { id, rule: self.rule.clone(), is_long: self.is_long };
            returns.lock().push(Operation {
                counter,
                amount,
                keep: 0,
                action: Action::Refund { receipt: self.lease.receipt },
            });
            // The state still counts what is being given back.
            self.asked = self.asked.saturating_sub(LIFETIME);
            self.store_time = self.store_time.saturating_sub(LIFETIME);
        }
    }
}

impl LocalCache {
    fn shard(&self, id: &CounterId) -> &Mutex<HashMap<CounterId, Entry>> {
        &self.shards[usize::from(id.spread()) % SHARDS]
    }

    pub(super) fn consult(&self, counter: &Counter, question: Question) -> Cached {
        let Question { ask: Ask { cost, keep, .. }, now, lease_among, is_peek } = question;
        let mut shard = self.shard(&counter.id).lock();
        let Some(mut entry) = shard.get_mut(&counter.id).filter(|entry| entry.rule == counter.rule)
        else {
            return Cached::Unknown(None, Refresh::default());
        };
        let (mut copy, discarded, mut returns) = (None, Mutex::default(), &self.returns);
        if is_peek {
            (entry, returns) = (copy.insert(entry.clone()), &discarded);
        }
        // What is too little for this request goes back, as it may be just what Redis lacks for it.
        if now >= entry.lease.expires || entry.lease.left < cost {
            entry.end_lease(counter.id, returns);
        }
        if entry.lease.left >= cost.max(1) {
            entry.lease.left -= cost;
            let Lease { receipt, expires, .. } = entry.lease;
            return Cached::Prepaid(entry.outcome(now, None), Prepayment { receipt, expires });
        }

        let block = lease_among.map(|nodes| entry.next_block(now, nodes));
        let needed = cost.max(block.map_or(1, |block| block.least.max(1))).saturating_add(keep);
        let (rule, time) = (&entry.rule, entry.time_in_store(now));
        let is_sketch = matches!(rule.terms(), Terms::Log { .. });

        let is_current = !is_sketch
            || rule.used(&entry.state, time) == rule.used(&entry.state, entry.store_time)
                && entry.cost >= needed;
        let refuses = is_current && !rule.fits(&entry.state, time, needed);
        let (age, is_refreshing) = (now.saturating_sub(entry.asked), now < entry.refreshing_until);
        let outcome = entry.outcome(now, refuses.then_some(needed));
        if refuses && (age < REFRESH_FROM || age < LIFETIME && is_refreshing) {
            return Cached::Refused(outcome);
        }
        if is_refreshing {
            return Cached::Unknown(Some(outcome), Refresh::default());
        }
        entry.refreshing_until = now + LIFETIME - REFRESH_FROM;
        Cached::Unknown(Some(outcome), Refresh { is_claimed: true, block })
    }

    /// Counts this node's unspent leases as given back, which a real request does before it asks.
    pub(super) fn credit_unspent(&self, operation: &Operation, reading: &mut Reading) {
        let Counter { id, rule, .. } = &operation.counter;
        if let Some(Entry { lease, .. }) =
            self.shard(id).lock().get(id).filter(|entry| entry.rule == *rule)
        {
            rule.refund(&mut reading.state, reading.now, lease.left, lease.receipt);
        }
        for unspent in
            self.returns.lock().iter().filter(|unspent| unspent.counter == operation.counter)
        {
            if let Action::Refund { receipt } = unspent.action {
                rule.refund(&mut reading.state, reading.now, unspent.amount, receipt);
            }
        }
        reading.fits |= rule.fits(&reading.state, reading.now, operation.needed());
    }

    pub(super) fn forget(&self, id: &CounterId) {
        self.shard(id).lock().remove(id);
    }

    /// The request that was to fetch a block or news is not going to Redis after all.
    pub(crate) fn cancel_refresh(&self, id: &CounterId) {
        if let Some(entry) = self.shard(id).lock().get_mut(id) {
            entry.refreshing_until = 0;
        }
    }

    pub(crate) fn put_back(&self, counter: &Counter, amount: u64, prepayment: Prepayment) {
        let mut shard = self.shard(&counter.id).lock();
        match shard.get_mut(&counter.id).map(|entry| &mut entry.lease) {
            Some(lease)
                if lease.expires == prepayment.expires && lease.left + amount <= lease.granted =>
            {
                lease.left += amount
            }
            _ => {
                let action = Action::Refund { receipt: prepayment.receipt };
                self.returns.lock().push(Operation {
                    counter: counter.clone(),
                    amount,
                    keep: 0,
                    action,
                });
            }
        }
    }

    /// Takes in what Redis said to a call made at `asked`. A counter that is new here is kept only if
    /// it is `worth_keeping`.
    pub(crate) fn learn(
        &self,
        operation: &Operation,
        reading: &Reading,
        asked: Micros,
        worth_keeping: bool,
    ) {
        let Counter { id, rule, is_long } = &operation.counter;
        let mut shard = self.shard(id).lock();
        let has_room = shard.len() < ENTRIES_PER_SHARD || reading.leased > 0;
        // Permits come free too often for a memory of them to be worth anything.
        if rule.holds_permits()
            || reading.state.heap_bytes() > LARGEST_STATE
            || !(worth_keeping && has_room || shard.contains_key(id))
        {
            return;
        }
        let entry = shard.entry(*id).or_insert_with(|| Entry {
            rule: rule.clone(),
            is_long: *is_long,
            state: State::default(),
            store_time: 0,
            asked,
            cost: 0,
            refreshing_until: 0,
            // As if a lease had just run out, so that a second request within its lifetime takes one.
            lease: Lease { expires: asked + LIFETIME, ..Lease::default() },
        });
        let asked_for_block = matches!(operation.action, Action::Lease(_));
        if asked_for_block || entry.rule != *rule {
            entry.end_lease(*id, &self.returns);
        }
        if let Action::Lease(Block { wanted, .. }) = operation.action {
            let window_left =
                rule.window_end(reading.now).map_or(LIFETIME, |end| end - reading.now);
            entry.lease = Lease {
                left: reading.leased,
                granted: reading.leased,
                wanted,
                expires: asked + window_left.min(LIFETIME),
                receipt: rule.receipt(&reading.state, reading.now),
            };
        }
        if asked_for_block || entry.lease.granted == 0 {
            entry.refreshing_until = 0;
        }
        // Two answers can be taken in out of order.
        if asked >= entry.asked || reading.now >= entry.store_time || entry.rule != *rule {
            (entry.rule, entry.state) = (rule.clone(), reading.state.clone());
            (entry.store_time, entry.asked) = (reading.now, asked);
            entry.cost = if matches!(
                operation.action,
                Action::Refund { .. } | Action::Withdraw { .. } | Action::Restore(_)
            ) {
                0
            } else {
                operation.needed()
            };
        }
    }

    /// Ends the leases and forgets the states that are too old at `now`.
    pub(super) fn sweep(&self, now: Micros) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            let max_age = if shard.len() < ENTRIES_PER_SHARD / 2 { FORGET_AFTER } else { LIFETIME };
            shard.retain(|id, entry| {
                if now >= entry.lease.expires {
                    entry.end_lease(*id, &self.returns);
                }
                entry.lease.left > 0 || now.saturating_sub(entry.asked) < max_age
            });
        }
    }

    pub(super) fn take_returns_to(&self, counter: &Counter) -> Vec<Operation> {
        self.returns.lock().extract_if(.., |refund| refund.counter == *counter).collect()
    }

    pub(super) fn take_returns(&self) -> Vec<Operation> {
        std::mem::take(&mut self.returns.lock())
    }
}
