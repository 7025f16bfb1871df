//! What operators have laid over the policy for a time: bans, overrides and shadows.
//!
//! These change in place, so one more ban costs the same however many there are, and rebuilds no snapshot.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tidegate_core::Micros;

use crate::key::digest;

pub(crate) const MAX_CONTROLS: usize = 10_000;

/// An override's numbers, as one of a limit's `overrides` would write them.
pub(crate) type Numbers = serde_json::Map<String, serde_json::Value>;

/// One ban, override or shadow. Its JSON is stored data, in Redis and in the state file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Control {
    /// The limit's name. In stored data it is the name in the limit's `formerly`, if that has one.
    pub limit: String,
    /// The key's id, as the logs show it. Empty for a shadow. In stored data it is the key's plain digest.
    pub key_id: String,
    /// The key, as people read it.
    pub key: String,
    /// What it does.
    pub effect: Effect,
    /// When it ends, in Unix microseconds.
    pub until: u64,
}

/// What a [`Control`] does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Effect {
    /// The key is refused with 429 wherever the limit applies, even if that is in shadow.
    Ban,
    /// The key gets other numbers, as one of the limit's `overrides` would write them.
    Override {
        /// Such as `{"rate": "10/s", "burst": 20}`, `{"concurrency": 5}` or `{"unlimited": true}`.
        to: serde_json::Map<String, serde_json::Value>,
    },
    /// The whole limit counts, and refuses nobody.
    Shadow,
    /// Carries a reset to the counters that each node keeps for itself.
    #[doc(hidden)]
    Reset,
}

impl Control {
    /// A new control with the same id takes the old one's place.
    pub fn id(&self) -> String {
        let kind = match self.effect {
            Effect::Ban => "ban",
            Effect::Override { .. } => "override",
            Effect::Shadow => "shadow",
            Effect::Reset => "reset",
        };
        format!("{kind}:{}:{}", self.key_id, self.limit)
    }
}

/// What is in force for one key.
#[derive(Clone, Default)]
pub(crate) struct KeyControls {
    pub(crate) banned_until: Option<Micros>,
    /// With its end.
    pub(crate) numbers: Option<(Arc<Numbers>, Micros)>,
    /// Whether this node has yet to make the reset, and its end.
    pub(crate) reset: Option<(Arc<AtomicBool>, Micros)>,
}

impl KeyControls {
    fn is_empty(&self) -> bool {
        self.banned_until.is_none() && self.numbers.is_none() && self.reset.is_none()
    }
}

/// What is in force for the limit of one name. Requests read this.
#[derive(Default)]
pub(crate) struct LimitControls {
    shadow_until: AtomicU64,
    /// No key has a control after this, so a request need not take the lock.
    keys_until: AtomicU64,
    /// By the key's digest.
    keys: RwLock<HashMap<[u8; 16], KeyControls>>,
}

impl LimitControls {
    #[inline]
    pub(crate) fn is_shadow(&self, now: Micros) -> bool {
        now < self.shadow_until.load(Relaxed)
    }

    /// A quick test that spares most requests the lookup.
    #[inline]
    pub(crate) fn may_have_keys(&self, now: Micros) -> bool {
        now < self.keys_until.load(Relaxed)
    }

    pub(crate) fn of_key(&self, key: &[u8], now: Micros) -> Option<KeyControls> {
        if !self.may_have_keys(now) {
            return None;
        }
        self.of_digest(&digest(key), now)
    }

    pub(crate) fn of_digest(&self, digest: &[u8; 16], now: Micros) -> Option<KeyControls> {
        let mut controls = self.keys.read().get(digest)?.clone();
        controls.banned_until.take_if(|until| *until <= now);
        controls.numbers.take_if(|(_, until)| *until <= now);
        controls.reset.take_if(|(_, until)| *until <= now);
        Some(controls)
    }

    /// Puts a control in force until `until`, or with `None`, ends it.
    fn apply(&self, control: &Control, until: Option<Micros>) {
        if control.effect == Effect::Shadow {
            return self.shadow_until.store(until.unwrap_or(0), Relaxed);
        }
        let key = u128::from_str_radix(&control.key_id, 16).unwrap_or(0).to_be_bytes();
        let mut keys = self.keys.write();
        let own = keys.entry(key).or_default();
        match &control.effect {
            Effect::Ban => own.banned_until = until,
            Effect::Override { to } => {
                own.numbers = until.map(|until| (Arc::new(to.clone()), until))
            }
            Effect::Reset => own.reset = until.map(|until| (Arc::new(true.into()), until)),
            Effect::Shadow => {}
        }
        if own.is_empty() {
            keys.remove(&key);
        }
        if keys.is_empty() {
            self.keys_until.store(0, Relaxed);
        } else {
            self.keys_until.fetch_max(until.unwrap_or(0), Relaxed);
        }
    }
}

/// Every control that this node knows.
#[derive(Default)]
pub(crate) struct Controls(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_id: BTreeMap<String, Control>,
    by_limit: HashMap<String, Arc<LimitControls>>,
    /// The fleet's version of the controls that this is a copy of.
    version: Vec<u8>,
    /// Controls that have ended are dropped when the table has grown to this size.
    prune_at: usize,
}

impl Table {
    fn set(&mut self, id: String, control: Option<Control>) {
        // Setting a reset again would have this node make it again.
        if self.by_id.get(&id) == control.as_ref() {
            return;
        }
        let until = control.as_ref().map(|control| control.until);
        let Some(control) = control.or_else(|| self.by_id.remove(&id)) else { return };
        self.by_limit.entry(control.limit.clone()).or_default().apply(&control, until);
        if until.is_some() {
            self.by_id.insert(id, control);
        }
    }

    fn retain(&mut self, keeps: impl Fn(&String, &Control) -> bool) {
        let dropped = self.by_id.iter().filter(|(id, control)| !keeps(id, control));
        for id in dropped.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.set(id, None);
        }
    }
}

impl Controls {
    pub(super) fn of_limit(&self, name: &str) -> Arc<LimitControls> {
        self.0.lock().by_limit.entry(name.to_owned()).or_default().clone()
    }

    /// Forgets the names of limits that are in no snapshot and have no control.
    pub(crate) fn forget_unused_limits(&self) {
        self.0.lock().by_limit.retain(|_, limit| {
            let has_controls =
                limit.keys_until.load(Relaxed) > 0 || limit.shadow_until.load(Relaxed) > 0;
            has_controls || Arc::strong_count(limit) > 1
        });
    }

    pub(crate) fn in_force(&self, now: Micros) -> Vec<Control> {
        self.0.lock().by_id.values().filter(|control| control.until > now).cloned().collect()
    }

    /// Drops those that have ended, each time the table has doubled or is full. Says whether it looked.
    pub(crate) fn prune_if_due(&self, now: Micros) -> bool {
        let mut table = self.0.lock();
        let is_due = table.by_id.len() >= table.prune_at.min(MAX_CONTROLS);
        if is_due {
            table.retain(|_, control| control.until > now);
            table.prune_at = 2 * table.by_id.len();
        }
        is_due
    }

    pub(crate) fn has_room_for(&self, id: &str) -> bool {
        let table = self.0.lock();
        table.by_id.len() < MAX_CONTROLS || table.by_id.contains_key(id)
    }

    /// Sets one control, or with `None` removes it.
    pub(crate) fn set(&self, id: String, control: Option<Control>) {
        self.0.lock().set(id, control);
    }

    pub(crate) fn version(&self) -> Vec<u8> {
        self.0.lock().version.clone()
    }

    /// Makes the change that took the fleet from one version to the next. False if this is a copy of neither.
    pub(crate) fn advance(
        &self,
        [before, after]: [Vec<u8>; 2],
        id: String,
        control: Option<Control>,
    ) -> bool {
        let mut table = self.0.lock();
        if table.version == before {
            table.set(id, control);
            table.version = after.clone();
        }
        table.version == after
    }

    /// Takes the fleet's controls in place of version `known`. It does nothing if the table has moved on since.
    pub(crate) fn replace(
        &self,
        known: &[u8],
        version: Vec<u8>,
        controls: impl Iterator<Item = Control>,
    ) {
        let new: BTreeMap<_, _> = controls.map(|control| (control.id(), control)).collect();
        let mut table = self.0.lock();
        if table.version != known {
            return;
        }
        table.retain(|id, _| new.contains_key(id));
        for (id, control) in new {
            table.set(id, Some(control));
        }
        table.version = version;
    }
}
