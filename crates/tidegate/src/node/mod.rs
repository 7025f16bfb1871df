//! What an engine shares with its pending decisions and its tickets: the snapshot, the store and the queues.

mod controls;
mod uncancellable;

use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::{
    Clock, Policy,
    queues::WaitQueues,
    snapshot::{Environment, Snapshot},
    store::{
        Store,
        fleet::{Fleet, SharedStore},
        memory::TooManyRates,
    },
};
pub(crate) use uncancellable::Uncancellable;

pub(crate) struct Node {
    pub(crate) snapshot: ArcSwap<Snapshot>,
    pub(crate) store: Store,
    pub(crate) queues: Arc<WaitQueues>,
    pub(crate) environment: Environment,
    /// Held while the snapshot is replaced, so that a change of the fleet cannot undo a reload.
    rebuilding: Mutex<()>,
}

impl Node {
    pub(crate) fn new(
        policy: Policy,
        environment: Environment,
        fleet: Option<Arc<Fleet>>,
    ) -> Result<Arc<Self>, TooManyRates> {
        let nodes = fleet.as_ref().map(|fleet| fleet.shared.nodes());
        let node = Arc::new(Self {
            snapshot: ArcSwap::from_pointee(Snapshot::new(
                Arc::new(policy),
                &environment,
                nodes,
                None,
            )?),
            store: Store {
                memory: environment.memory.clone(),
                fleet,
                clock: environment.clock.clone(),
            },
            queues: Arc::default(),
            environment,
            rebuilding: Mutex::default(),
        });
        if let Some(shared) = node.shared() {
            let weak = Arc::downgrade(&node);
            shared.on_nodes_changed(Box::new(move || {
                if let Some(node) = weak.upgrade() {
                    node.follow_fleet_size();
                }
            }));
            node.follow_fleet_size();
        }
        Ok(node)
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.store.clock
    }

    /// The store that the fleet shares, if this node is in one.
    pub(crate) fn shared(&self) -> Option<&dyn SharedStore> {
        Some(&*self.store.fleet.as_ref()?.shared)
    }

    pub(crate) fn reload(&self, policy: Policy) -> Result<(), TooManyRates> {
        let _alone = self.rebuilding.lock();
        #[cfg(feature = "jwt")]
        if let (Some(new), Some(old)) =
            (&policy.attributes.verifier, &self.snapshot.load().policy.attributes.verifier)
            && !Arc::ptr_eq(new, old)
        {
            new.inherit(old);
        }
        self.rebuild(Arc::new(policy))
    }

    /// Works out this node's shares again, if the number of nodes has changed.
    pub(crate) fn follow_fleet_size(&self) {
        let _alone = self.rebuilding.lock();
        let snapshot = self.snapshot.load_full();
        if snapshot.nodes != self.shared().map(|shared| shared.nodes())
            && let Err(error) = self.rebuild(snapshot.policy.clone())
        {
            tracing::error!("the fleet has changed, and this node keeps its old shares: {error}");
        }
    }

    fn rebuild(&self, policy: Arc<Policy>) -> Result<(), TooManyRates> {
        let nodes = self.shared().map(|shared| shared.nodes());
        let snapshot =
            Snapshot::new(policy, &self.environment, nodes, Some(&self.snapshot.load()))?;
        self.snapshot.store(Arc::new(snapshot));
        self.environment.controls.forget_unused_limits();
        // A concurrency limit may have been raised.
        self.queues.wake_all_heads();
        Ok(())
    }
}
