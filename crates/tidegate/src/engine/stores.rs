//! What an engine shares with its pending decisions and tickets, and the two things they ask of its
//! stores: to charge counters together, and to amend one later.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use tidegate_core::{Micros, Outcome};

use super::{
    EngineError, Loaded,
    operate::Controls,
    pending::Caller,
    plan::{Denial, Planned},
    recycled::Recycled,
    work::Reports,
};
#[cfg(feature = "redis")]
use crate::store::redis::{RedisStore, naming::CounterId};
use crate::{
    Clock, Policy,
    lines::Lines,
    store::memory::{Amendment, MemoryStore},
};

pub(super) struct Stores {
    pub(super) loaded: ArcSwap<Loaded>,
    /// Held while `loaded` is replaced, so that a change of the fleet cannot undo a reload.
    pub(super) reloading: Mutex<()>,
    pub(super) memory: Arc<MemoryStore>,
    /// Of the fingerprints.
    pub(super) seed: [u8; 32],
    pub(super) clock: Clock,
    pub(super) lines: Lines,
    pub(super) reports: Reports,
    #[cfg(feature = "redis")]
    pub(super) redis: Option<Arc<RedisStore>>,
}

/// What the stores said to a list of charges.
pub(super) struct Charged {
    /// One for each charge. `None` if its limit had no say.
    pub(super) answers: Recycled<Option<Answer>>,
    pub(super) is_admitted: bool,
    pub(super) denial: Option<Denial>,
    pub(super) time: Micros,
    pub(super) store_failed: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Answer {
    pub(super) outcome: Outcome,
    pub(super) home: Home,
}

/// Where a counter is kept.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Memory,
    #[cfg(feature = "redis")]
    Redis(CounterId),
}

impl Stores {
    /// The time, and the policy in force then, for the fleet as it now is.
    #[inline]
    pub(super) fn current(&self) -> (Guard<Arc<Loaded>>, Micros) {
        let (loaded, now) = (self.loaded.load(), self.clock.now());
        if (loaded.nodes != self.nodes() || now >= loaded.good_until)
            && let Some(_alone) = self.reloading.try_lock()
        {
            // If there is no room for more rates, the old shares stay.
            let _ = self.reinstall();
            return (self.loaded.load(), now);
        }
        (loaded, now)
    }

    pub(super) fn reinstall(&self) -> Result<(), EngineError> {
        let loaded = self.loaded.load();
        self.install(loaded.written.clone(), loaded.controls.clone())
    }

    pub(super) fn reload(&self, policy: Policy) -> Result<(), EngineError> {
        let _alone = self.reloading.lock();
        #[cfg(feature = "jwt")]
        if let (Some(new), Some(old)) =
            (&policy.attributes.verifier, &self.loaded.load().policy.attributes.verifier)
            && !Arc::ptr_eq(new, old)
        {
            new.inherit(old);
        }
        self.install(Arc::new(policy), self.loaded.load().controls.clone())
    }

    pub(super) fn install(
        &self,
        policy: Arc<Policy>,
        controls: Arc<Controls>,
    ) -> Result<(), EngineError> {
        let old = self.loaded.load();
        let loaded = Loaded::new(
            policy,
            controls,
            &self.memory,
            &self.seed,
            self.nodes(),
            Some(&old),
            self.clock.now(),
        )?;
        self.loaded.store(Arc::new(loaded));
        // A concurrency limit may have been raised.
        self.lines.call_every_head();
        Ok(())
    }

    #[inline]
    pub(super) fn nodes(&self) -> Option<u64> {
        #[cfg(feature = "redis")]
        return self.redis.as_ref().map(|redis| redis.nodes());
        #[cfg(not(feature = "redis"))]
        None
    }

    /// Asks every counter and, if `charge` is set, charges all or none.
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    pub(super) async fn charge(
        &self,
        loaded: &Arc<Loaded>,
        charges: &[Planned],
        charge: bool,
        caller: Option<&Caller>,
    ) -> Charged {
        let now = self.clock.now();
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            return super::fleet::Attempt::new(self, redis, loaded, charges, charge, now)
                .run(caller)
                .await;
        }
        self.charge_in_memory(loaded, charges, charge, now)
    }

    fn charge_in_memory(
        &self,
        loaded: &Loaded,
        charges: &[Planned],
        charge: bool,
        now: Micros,
    ) -> Charged {
        let mut charged = Charged {
            answers: Recycled::default(),
            is_admitted: charge,
            denial: None,
            time: now,
            store_failed: false,
        };
        self.memory.decide_all(
            charges.iter().map(|planned| loaded.charge(planned)),
            now,
            charge,
            |nth, outcome| {
                charged.is_admitted &= outcome.fits() || loaded.limit(&charges[nth]).shadow;
                charged.answers.push(Some(Answer { outcome, home: Home::Memory }));
            },
        );
        charged
    }

    /// Returns the counter as it then stands, or `None` if Redis could not be reached.
    pub(super) async fn amend(
        &self,
        loaded: &Loaded,
        planned: &Planned,
        home: Home,
        amendment: Amendment,
    ) -> Option<Outcome> {
        match home {
            Home::Memory => Some(self.memory.amend(
                planned.key,
                loaded.charge(planned).rule,
                amendment,
                self.clock.now(),
            )),
            #[cfg(feature = "redis")]
            Home::Redis(id) => {
                self.redis.as_ref()?.amend(loaded.remote_counter(planned, id)?, amendment).await
            }
        }
    }

    /// As [`amend`](Self::amend), but if Redis is down it is made when Redis is back.
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    pub(super) async fn amend_eventually(
        &self,
        loaded: &Loaded,
        planned: &Planned,
        home: Home,
        amendment: Amendment,
        may_repeat: bool,
    ) {
        #[cfg(feature = "redis")]
        if let (Home::Redis(id), Some(redis)) = (home, &self.redis)
            && let Some(counter) = loaded.remote_counter(planned, id)
        {
            return redis.amend_eventually(counter, amendment, may_repeat).await;
        }
        self.amend(loaded, planned, home, amendment).await;
    }

    /// Sees `work` through without its caller. It must not wait on anything but Redis.
    pub(super) fn see_through(&self, mut work: std::pin::Pin<Box<dyn Future<Output = ()> + Send>>) {
        let is_done = work
            .as_mut()
            .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
            .is_ready();
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis.as_ref().filter(|_| !is_done) {
            redis.detach(work);
        }
        #[cfg(not(feature = "redis"))]
        debug_assert!(is_done);
    }
}
