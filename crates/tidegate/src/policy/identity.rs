//! What gives a limit's counters their meaning, and why an edit makes them start fresh.

use std::{hash::Hash, sync::Arc};

use serde::{Deserialize, Serialize};
use tidegate_core::{Algorithm, Micros};

use super::{Policy, spec::SyncMode};
use crate::key::Parts;

/// While all of this stays the same, so do a limit's counters.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The name in `formerly`, or else the limit's own. Its bans and overrides are stored under this too.
    pub(crate) stored_name: String,
    /// It may also be `concurrency` or `breaker`.
    pub(crate) algorithm: String,
    /// It is zero for anything but a window.
    pub(crate) period: Micros,
    pub(crate) shards: u64,
    pub(crate) key: Vec<String>,
}

impl Identity {
    /// The same limit under `algorithm`, with a rate that is per `period`.
    pub(crate) fn under(self, algorithm: Algorithm, period: Micros) -> Self {
        let period = if algorithm.is_bucket() { 0 } else { period };
        Self { algorithm: algorithm.name().into(), period, ..self }
    }

    /// Counters are found by these bytes, so they are stored data.
    pub(crate) fn to_bytes(&self) -> Arc<[u8]> {
        let mut parts = Parts::default();
        parts.push(self.stored_name.as_bytes());
        parts.push(self.algorithm.as_bytes());
        parts.push_number(self.period);
        parts.push_number(self.shards);
        self.key.iter().for_each(|part| parts.push(part.as_bytes()));
        parts.0[..].into()
    }
}

/// A limit, as far as is needed to tell whether a later policy keeps its counters. Its JSON is stored data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LimitRecord {
    name: String,
    #[serde(flatten)]
    identity: Identity,
    is_in_redis: bool,
}

impl LimitRecord {
    /// The limit's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why the limit's usage starts fresh, given the limits of the last policy whose counters no limit has kept.
    /// It is `None` for a limit that was merely added.
    pub fn why_fresh(&self, dropped: &[&Self]) -> Option<String> {
        let new = &self.identity;
        let find = |holds: &dyn Fn(&Self) -> bool| dropped.iter().find(|old| holds(old));
        if let Some(old) = find(&|old| old.identity.stored_name == new.stored_name) {
            return Some(self.difference_from(old));
        }
        if let Some(old) = find(&|old| old.name == self.name || old.name == new.stored_name) {
            let stored_name = &old.identity.stored_name;
            return Some(format!(
                "its `formerly` changed, and its counters were kept under `{stored_name}`"
            ));
        }
        let alike = |old: &Self| old.identity.key == new.key;
        let old = find(&|old| alike(old) && old.identity.period == new.period)
            .or_else(|| find(&alike))
            .or(dropped.first())?;
        let gone = format!("it is new, and `{}` is gone", old.name);
        if !alike(old) {
            return Some(gone);
        }
        // A resource writes the name without its namespace and its own name.
        let shared = self.name.rfind('/').map_or("", |at| &self.name[..=at]);
        let former = old.identity.stored_name.strip_prefix(shared);
        Some(former.map_or(gone.clone(), |former| {
            format!("{gone}. If that is a rename, add `formerly: {former}` to keep the usage")
        }))
    }

    /// Two limits count on the same counters if this is equal.
    pub fn counters(&self) -> impl Eq + Hash {
        (&self.identity, self.is_in_redis)
    }

    fn difference_from(&self, earlier: &Self) -> String {
        let (old, new) = (&earlier.identity, &self.identity);
        let is_rate = |name: &str| Algorithm::ALL.iter().any(|known| known.name() == name);
        if old.key != new.key {
            format!("its key changed from [{}] to [{}]", old.key.join(", "), new.key.join(", "))
        } else if old.shards != new.shards {
            "its `shards` changed".into()
        } else if earlier.is_in_redis != self.is_in_redis {
            "it moved to or from `sync: local`".into()
        } else if old.algorithm == new.algorithm {
            "its window's period changed".into()
        } else {
            let change = format!("it changed from {} to {}", old.algorithm, new.algorithm);
            if self.is_in_redis || !is_rate(&old.algorithm) || !is_rate(&new.algorithm) {
                return change;
            }
            format!("{change}. Add `formerly: {{algorithm: {}}}` to keep the usage", old.algorithm)
        }
    }
}

impl Policy {
    /// A record of each limit, as an engine with or without Redis counts it.
    #[doc(hidden)]
    pub fn limit_records(&self, has_redis: bool) -> Vec<LimitRecord> {
        let mut records = Vec::new();
        for limit in self.written_limits() {
            let is_in_redis = has_redis && limit.sharing.sync != SyncMode::Local;
            let identity = match &limit.former_identity {
                Some((former, _)) if !is_in_redis => former,
                _ => &limit.identity_parts,
            };
            let (name, identity) = (limit.name.clone(), identity.clone());
            records.push(LimitRecord { name, identity, is_in_redis });
        }
        records
    }
}
