//! Counters that a fleet shares. This wraps any [`SharedStore`] with leases, a cache of exhausted
//! counters, and what to do during an outage.

#![cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only Redis makes a fleet"))]

mod attempt;
mod cache;
mod naming;
mod operation;
mod rule;
mod traits;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tidegate_core::Adjustment;

use super::{Access, Answer, Location};
use crate::{Clock, meter::Counts};
pub(super) use attempt::Attempt;
use cache::LocalCache;
pub(crate) use naming::{CounterId, KeyDigest, LimitDigest, Tag};
pub(crate) use operation::*;
pub(crate) use rule::SharedRule;
pub(crate) use traits::*;

const UPKEEP_EVERY: Duration = Duration::from_millis(250);
/// So that many leases lapsing together do not crowd out decisions.
const RETURNS_AT_ONCE: usize = 512;
const RETRIES_IN_TEN_MINUTES: u32 = 2_400;

/// Who made a decision.
pub(crate) enum Decider {
    SharedStore,
    /// No call was needed.
    ThisNode,
    OnStoreError,
}

pub(crate) struct Fleet {
    pub(crate) shared: Arc<dyn SharedStore>,
    /// By [`Decider`].
    pub(crate) decisions: Counts<3>,
    cache: LocalCache,
    caches_exhausted: bool,
    clock: Clock,
}

impl Fleet {
    pub(crate) fn join(
        shared: Arc<dyn SharedStore>,
        clock: Clock,
        caches_exhausted: bool,
    ) -> Arc<Self> {
        let (decisions, cache) = (Counts::default(), LocalCache::default());
        let fleet = Arc::new(Self { shared, decisions, cache, caches_exhausted, clock });
        let weak = Arc::downgrade(&fleet);
        fleet.shared.spawn(Box::pin(async move {
            while let Some(pause) = weak.upgrade().map(|fleet| fleet.shared.sleep(UPKEEP_EVERY)) {
                pause.await;
                let Some(fleet) = weak.upgrade() else { return };
                fleet.cache.sweep(fleet.clock.now());
                fleet.return_leases(fleet.cache.take_returns()).await;
            }
        }));
        fleet
    }

    /// Gives back every lease, and stops counting as a node.
    pub(crate) fn leave(self: &Arc<Self>) {
        let fleet = self.clone();
        self.cache.sweep(u64::MAX);
        self.shared
            .leave(Box::pin(async move { fleet.return_leases(fleet.cache.take_returns()).await }));
    }

    /// A return that fails is lost, which only ever admits less.
    async fn return_leases(&self, returns: Vec<Operation>) {
        for batch in returns.chunks(RETURNS_AT_ONCE) {
            join_all(batch.iter().map(|operation| self.apply(operation.clone()))).await;
        }
    }

    async fn apply(&self, operation: Operation) -> Result<Reading, Unavailable> {
        let asked = self.clock.now();
        let decided = self.shared.decide(smallvec::smallvec![operation]).await;
        let (operations, mut readings) = decided.map_err(|_| Unavailable)?;
        let reading = readings.pop().ok_or(Unavailable)?;
        if !matches!(operations[0].action, Action::Peek) {
            self.cache.learn(&operations[0], &reading, asked, false);
        }
        Ok(reading)
    }

    pub(super) async fn adjust(
        &self,
        counter: Counter,
        adjustment: Adjustment,
        access: Access,
    ) -> Result<Answer, Unavailable> {
        let (id, rule) = (counter.id, counter.rule.clone());
        let operation = match access {
            Access::Write => Operation::adjusting(counter, adjustment),
            Access::Peek => Operation { counter, amount: 0, keep: 0, action: Action::Peek },
        };
        let Reading { mut state, now, .. } = self.apply(operation).await?;
        if access == Access::Peek {
            rule.adjust(&mut state, now, adjustment, |_| true);
        }
        Ok(Answer::new(rule.outcome(&state, now, None), Location::Shared(id), now))
    }

    /// Tries now, and then in the background until the store is back.
    pub(super) async fn adjust_eventually(
        self: &Arc<Self>,
        counter: Counter,
        adjustment: Adjustment,
    ) {
        if self.try_adjusting(&counter, adjustment).await {
            return;
        }
        let fleet = self.clone();
        self.shared.spawn(Box::pin(async move {
            for _ in 0..RETRIES_IN_TEN_MINUTES {
                fleet.shared.sleep(UPKEEP_EVERY).await;
                if fleet.try_adjusting(&counter, adjustment).await {
                    return;
                }
            }
        }));
    }

    /// False if it should be tried again. An adjustment that was sent and never answered may have been
    /// made, so only the release of a permit is repeated: a permit that stays taken refuses requests.
    async fn try_adjusting(&self, counter: &Counter, adjustment: Adjustment) -> bool {
        if !self.shared.is_up(counter.id.tag) {
            return false;
        }
        let result = self.adjust(counter.clone(), adjustment, Access::Write).await;
        result.is_ok() || !counter.rule.holds_permits()
    }

    /// Another node that has the counter cached as exhausted finds out within a second.
    pub(super) async fn clear(&self, id: CounterId) -> Result<(), Unavailable> {
        let cleared = self.shared.clear(id).await;
        self.cache.forget(&id);
        cleared
    }
}
