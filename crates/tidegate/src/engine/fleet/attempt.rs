//! One request's way through the stores.
//!
//! One Redis server takes all its counters in one atomic call. A Cluster takes them slot by slot, and
//! this node's own counters come last. If a later step refuses, the earlier ones are given back. That
//! can cost a bucket the refill of the moment between, so the shared counters, which refill fastest
//! and matter to everyone, go in the last step, where nothing is ever given back.

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};
use tidegate_core::{Micros, Outcome, Retry, SECOND, State};

use super::Remote;
use crate::{
    engine::{
        Loaded,
        pending::Caller,
        plan::{Denial, Planned, Role},
        stores::{Answer, Charged, Home, Stores},
    },
    policy::{limit::Limit, spec::OnStoreError},
    store::{
        memory::Amendment,
        redis::{
            Event, RedisStore, Undecided,
            recall::{Prepayment, Recalled},
            wire::{Action, Block, Counter, Operation, Operations, Readings},
        },
    },
};

pub(in crate::engine) struct Attempt<'a> {
    stores: &'a Stores,
    redis: &'a RedisStore,
    loaded: &'a Loaded,
    /// If not, the counters are only asked.
    may_charge: bool,
    parts: SmallVec<[Part; 2]>,
    denial: Option<Denial>,
    /// By our clock.
    began: Micros,
    /// By Redis's, once it has told us.
    decided: Option<Micros>,
    store_failed: bool,
}

struct Part {
    planned: Planned,
    stage: Stage,
    home: Home,
    /// The best that is known so far. `None` if the limit has no say.
    outcome: Option<Outcome>,
}

enum Stage {
    /// For this node's own counters.
    Local,
    ToAsk(Counter, Option<Block>),
    /// Taken from a lease.
    Prepaid(Counter, Prepayment),
    /// Taken in Redis, with this receipt.
    Charged(Counter, Micros),
    /// Nothing is held and nothing is left to do.
    Settled,
}

/// Positions in [`Attempt::parts`] that go to Redis together.
type Group = SmallVec<[usize; 4]>;

impl<'a> Attempt<'a> {
    pub(in crate::engine) fn new(
        stores: &'a Stores,
        redis: &'a RedisStore,
        loaded: &'a Loaded,
        charges: &[Planned],
        may_charge: bool,
        now: Micros,
    ) -> Self {
        let parts = charges
            .iter()
            .map(|&planned| Part {
                planned,
                stage: Stage::Local,
                home: Home::Memory,
                outcome: None,
            })
            .collect();
        Self {
            stores,
            redis,
            loaded,
            may_charge,
            parts,
            denial: None,
            began: now,
            decided: None,
            store_failed: false,
        }
    }

    fn limit(&self, part: &Part) -> &Limit {
        self.loaded.limit(&part.planned)
    }

    fn remote(&self, part: &Part) -> Option<&Remote> {
        self.loaded.counters[part.planned.limit as usize]
            .remote
            .as_ref()
            .filter(|_| !matches!(part.planned.role, Role::Gate(_)))
    }

    /// Finds out what can be known without Redis.
    fn consult(&mut self) {
        for at in 0..self.parts.len() {
            let part = &self.parts[at];
            let Some(remote) = self.remote(part) else { continue };
            if part.planned.is_offline {
                self.fall_back(at);
                continue;
            }
            let chosen = remote.choose(self.redis, self.limit(part), &part.planned, self.began);
            let home = Home::Redis(chosen.0.id);
            let (stage, outcome) = match chosen {
                (_, Recalled::Refused(outcome)) => (Stage::Settled, outcome),
                (counter, Recalled::Prepaid(outcome, prepayment)) => {
                    (Stage::Prepaid(counter, prepayment), outcome)
                }
                (counter, Recalled::Unknown(outcome, block)) => {
                    (Stage::ToAsk(counter, block), outcome)
                }
            };
            self.parts[at] = Part { stage, home, outcome: Some(outcome), ..self.parts[at] };
        }
        if self.parts.iter().any(|part| matches!(part.stage, Stage::ToAsk(..))) {
            self.ask_memory(false);
        }
    }

    fn refuses(&self, part: &Part) -> bool {
        let is_known = !matches!(part.stage, Stage::ToAsk(..));
        is_known && !self.limit(part).shadow && part.outcome.is_some_and(|outcome| !outcome.fits())
    }

    fn is_refused(&self) -> bool {
        !self.may_charge
            || self.denial.is_some()
            || self.parts.iter().any(|part| self.refuses(part))
    }

    fn needs_redis(&self) -> bool {
        self.parts.iter().any(|part| matches!(part.stage, Stage::ToAsk(..)))
            && !(self.is_refused() && self.redis.remembers_exhausted())
    }

    pub(in crate::engine) async fn run(mut self, caller: Option<&Caller>) -> Charged {
        self.consult();
        // A lease of ours that has just lapsed may hold the very tokens that this request needs.
        for part in
            self.parts.iter().filter(|part| self.remote(part).is_some_and(Remote::is_leased))
        {
            if let Stage::ToAsk(counter, _) = &part.stage {
                self.redis.send_returns_to(counter.id).await;
            }
        }
        // A shard that turns out to be empty is now known to be, and the next try passes over it.
        let shards = self
            .parts
            .iter()
            .filter_map(|part| self.remote(part))
            .map(|remote| remote.shards() - 1);
        for _ in 0..shards.sum() {
            if !self.needs_redis() {
                break;
            }
            self.ask_redis().await;
            let is_sharded =
                |part: &Part| self.remote(part).is_some_and(|remote| remote.shards() > 1);
            let mut refusing = self.parts.iter().filter(|part| self.refuses(part));
            if self.store_failed
                || !self.may_charge
                || !self.is_refused()
                || !refusing.all(is_sharded)
            {
                break;
            }
            self.give_back().await;
            self.release_prepayments();
            self.consult();
        }
        if self.needs_redis() {
            self.ask_redis().await;
        }

        if let Some(&was_allowed) = caller.and_then(|caller| caller.superseded.get()) {
            if !was_allowed {
                self.give_back().await;
            }
            self.denial = Some(Denial::Listed);
            self.parts.iter_mut().for_each(|part| part.outcome = None);
            return self.conclude(false);
        }
        let admitted = self.charge_locally();
        if !admitted {
            self.give_back().await;
        }
        self.conclude(admitted)
    }

    fn groups(&self, stage_counter: impl Fn(&Stage) -> Option<&Counter>) -> SmallVec<[Group; 2]> {
        let is_cluster = self.redis.is_cluster();
        let mut groups = SmallVec::<[(_, Group); 2]>::new();
        for (at, counter) in self
            .parts
            .iter()
            .enumerate()
            .filter_map(|(at, part)| Some((at, stage_counter(&part.stage)?)))
        {
            let tag = is_cluster.then_some(counter.id.tag);
            match groups.iter_mut().find(|(other, _)| *other == tag) {
                Some((_, group)) => group.push(at),
                None => groups.push((tag, smallvec![at])),
            }
        }
        groups.sort_by_key(|(_, group)| {
            group.iter().any(|&at| self.limit(&self.parts[at]).key.is_empty())
        });
        groups.into_iter().map(|(_, group)| group).collect()
    }

    async fn ask_redis(&mut self) {
        let mut groups = self.groups(|stage| match stage {
            Stage::ToAsk(counter, _) => Some(counter),
            _ => None,
        });
        let mut learnt = SmallVec::<[(Group, Operations, Readings); 1]>::new();
        while let Some(last) = groups.pop() {
            // All but the last go at once.
            let mut answers = SmallVec::<[_; 1]>::new();
            if groups.is_empty() {
                answers.push((self.redis.decide(self.operations(&last)).await, last));
            } else {
                let earlier = std::mem::replace(&mut groups, smallvec![last]);
                let sent =
                    join_all(earlier.iter().map(|group| self.redis.decide(self.operations(group))));
                answers.extend(sent.await.into_iter().zip(earlier));
            }
            for (answer, group) in answers {
                match answer {
                    Ok((operations, readings)) => {
                        self.take_in(&group, &operations, &readings);
                        learnt.push((group, operations, readings));
                    }
                    Err(Undecided::Apart) => {
                        groups.insert_many(0, group.into_iter().map(|at| smallvec![at]))
                    }
                    Err(Undecided::StoreError) => {
                        group.into_iter().for_each(|at| self.fall_back(at))
                    }
                }
            }
        }

        // When one counter has run out, the others are kept too: a refusal reports them all.
        let mut counters =
            learnt.iter().flat_map(|(_, operations, readings)| operations.iter().zip(readings));
        let ran_out = counters.any(|(operation, reading)| {
            !operation.counter.rule.fits(&reading.state, reading.now, operation.needed())
        });
        for (group, operations, readings) in &learnt {
            for ((&at, operation), reading) in group.iter().zip(operations).zip(readings) {
                let needs_recall = self.remote(&self.parts[at]).is_some_and(Remote::needs_recall);
                self.redis.recall.learn(
                    operation,
                    reading,
                    self.began,
                    needs_recall || ran_out && self.redis.remembers_exhausted(),
                );
            }
        }
    }

    fn operations(&self, group: &Group) -> Operations {
        let is_refused = self.is_refused();
        let operation = |&at: &usize| {
            let part = &self.parts[at];
            let Stage::ToAsk(counter, block) = &part.stage else { return None };
            let action = match block {
                _ if is_refused => Action::Ask,
                _ if self.limit(part).shadow => Action::Shadow,
                Some(block) => Action::Lease(*block),
                None => Action::Charge,
            };
            let keep = part.planned.keep(self.limit(part), || counter.rule.most_at_once());
            Some(Operation { counter: counter.clone(), amount: part.planned.cost, keep, action })
        };
        group.iter().filter_map(operation).collect()
    }

    fn take_in(&mut self, group: &Group, operations: &Operations, readings: &Readings) {
        let was_charged =
            operations.iter().zip(readings).all(|(operation, reading)| match operation.action {
                Action::Ask => false,
                Action::Shadow => true,
                _ => reading.fits,
            });
        for ((&at, operation), reading) in group.iter().zip(operations).zip(readings) {
            let (part, rule) = (&mut self.parts[at], &operation.counter.rule);
            let receipt = rule.receipt(&reading.state, reading.now);
            part.stage = match was_charged && reading.fits && operation.amount > 0 {
                true => Stage::Charged(operation.counter.clone(), receipt),
                false => Stage::Settled,
            };
            // What was leased beyond this request is still there to be used.
            let mut unleased = reading.clone();
            rule.refund(&mut unleased.state, reading.now, reading.leased, receipt);
            part.outcome = Some(unleased.outcome(operation));
            self.decided = Some(reading.now);
        }
    }

    fn fall_back(&mut self, at: usize) {
        let (limit, position) =
            (self.limit(&self.parts[at]), self.parts[at].planned.limit as usize);
        let stage = match limit.sharing.on_store_error {
            OnStoreError::Local => Stage::Local,
            OnStoreError::Deny if !limit.shadow => {
                self.denial = self.denial.or(Some(Denial::StoreDown { limit: position as u32 }));
                Stage::Settled
            }
            _ => Stage::Settled,
        };
        self.store_failed = true;
        self.parts[at] = Part { stage, home: Home::Memory, outcome: None, ..self.parts[at] };
    }

    fn ask_memory(&mut self, charge: bool) {
        let local: Group = (0..self.parts.len())
            .filter(|&at| matches!(self.parts[at].stage, Stage::Local))
            .collect();
        if local.is_empty() {
            return;
        }
        let charges: SmallVec<[_; 4]> = local.iter().map(|&at| self.parts[at].planned).collect();
        let (stores, loaded) = (self.stores, self.loaded);
        let charges = charges.iter().map(|planned| loaded.charge(planned));
        stores.memory.decide_all(charges, stores.clock.now(), charge, |nth, mut outcome| {
            let part = &mut self.parts[local[nth]];
            // A cost that is only too much for this node's share may well pass once Redis is back.
            let whole = &loaded.limit(&part.planned).tiers[part.planned.tier as usize].rule;
            if self.store_failed
                && outcome.retry() == Some(Retry::Never)
                && whole.fits(
                    &State::default(),
                    0,
                    part.planned.cost.max(1).saturating_add(part.planned.cut),
                )
            {
                outcome = outcome.refused_for(SECOND);
            }
            part.outcome = Some(outcome);
        });
    }

    /// The last step. Says whether the request is admitted.
    fn charge_locally(&mut self) -> bool {
        self.ask_memory(!self.is_refused());
        !self.is_refused()
    }

    /// One that fails is lost, which only ever admits less.
    async fn give_back(&mut self) {
        let redis = self.redis;
        let refund = |(at, part): (usize, &Part)| {
            let Stage::Charged(counter, receipt) = &part.stage else { return None };
            let refund = Amendment::Refund { amount: part.planned.cost, receipt: *receipt };
            let refunding = redis.amend(counter.clone(), refund);
            Some(async move { (at, refunding.await) })
        };
        let refunds: Vec<_> = self.parts.iter().enumerate().filter_map(refund).collect();
        for (at, outcome) in join_all(refunds).await {
            let part = &mut self.parts[at];
            (part.stage, part.outcome) = (Stage::Settled, outcome.or(part.outcome));
        }
    }

    fn release_prepayments(&mut self) {
        for part in &mut self.parts {
            match std::mem::replace(&mut part.stage, Stage::Settled) {
                Stage::Prepaid(counter, prepayment) => {
                    self.redis.recall.put_back(&counter, part.planned.cost, prepayment)
                }
                Stage::ToAsk(counter, Some(_)) => self.redis.recall.drop_errand(&counter.id),
                other => part.stage = other,
            }
        }
    }

    fn conclude(mut self, admitted: bool) -> Charged {
        if !admitted {
            self.release_prepayments();
        }
        let event = match self.decided {
            _ if self.store_failed => Event::Failed,
            Some(_) => Event::Asked,
            None => Event::Local,
        };
        self.redis.meters().events.add(event as usize, 1);
        let answer = |part: &Part| {
            let mut outcome = part.outcome?;
            if !matches!(part.home, Home::Memory)
                && part.planned.role == Role::Own
                && self.limit(part).sharing.shards > 1
            {
                // The other shards are taken to stand as this one does.
                let whole = self.limit(part).tiers[part.planned.tier as usize].rule.capacity();
                let remaining = u128::from(outcome.remaining()) * u128::from(whole)
                    / u128::from(outcome.capacity().max(1));
                outcome = outcome.with_amounts(whole, remaining as u64);
            }
            Some(Answer { outcome, home: part.home })
        };
        Charged {
            answers: self.parts.iter().map(answer).collect(),
            is_admitted: admitted,
            denial: self.denial,
            time: self.decided.unwrap_or(self.began),
            store_failed: self.store_failed,
        }
    }
}
