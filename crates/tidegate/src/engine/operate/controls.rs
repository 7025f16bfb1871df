//! What an operator has laid over the policy for a time: bans, overrides and shadows.
//!
//! They are folded into the loaded policy, so a request pays for them only in a limit that has some.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tidegate_core::{MAX_PERIOD, Micros};

use super::{CounterKey, KeyIds};
use crate::{Engine, Policy, clock::micros, engine::stores::Stores};

const MOST_CONTROLS: usize = 10_000;

/// One ban, override or shadow. Its JSON is stored data, in Redis and in the state file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Control {
    /// The limit's name.
    pub limit: String,
    /// The key's [id](CounterKey::id). Empty for a shadow. In stored data it is the key's plain digest.
    pub key_id: String,
    /// The key, [for people](CounterKey::shown).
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
    /// Carries [`Engine::reset`] to counters that each node keeps for itself.
    #[doc(hidden)]
    Reset,
}

/// An operator's action had no effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// The policy has no such limit, or no longer counts it in the same way.
    #[error("the policy has no limit named `{0}`")]
    UnknownLimit(String),
    /// This says what is wrong with it.
    #[error("{0}")]
    Invalid(String),
    /// It is safe to try again.
    #[error("Redis cannot be reached")]
    StoreFailed,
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

    /// A stored control, with the id that may be shown in place of its key's plain digest.
    fn public(&self, ids: &KeyIds) -> Self {
        let key_id = u128::from_str_radix(&self.key_id, 16).map(|digest| ids.of(digest));
        Self { key_id: key_id.unwrap_or_default(), ..self.clone() }
    }

    #[cfg(feature = "redis")]
    fn record(&self) -> Option<(Vec<u8>, Micros)> {
        Some((serde_json::to_vec(self).ok()?, self.until))
    }
}

/// By id.
#[derive(Clone, Default, PartialEq)]
pub(in crate::engine) struct Controls(pub(super) BTreeMap<String, Control>);

/// What holds for one key.
#[derive(Default)]
pub(in crate::engine) struct Imposed {
    pub(in crate::engine) banned_until: Option<Micros>,
    /// Within it, `None` is unlimited.
    pub(in crate::engine) tier: Option<Option<usize>>,
    /// Named by its end, and whether this node has yet to make it.
    pub(in crate::engine) reset: Option<(Micros, Arc<AtomicBool>)>,
}

impl FromIterator<Control> for Controls {
    fn from_iter<I: IntoIterator<Item = Control>>(controls: I) -> Self {
        Self(controls.into_iter().map(|control| (control.id(), control)).collect())
    }
}

impl Controls {
    pub(super) fn live(&self, now: Micros) -> impl Iterator<Item = &Control> {
        self.0.values().filter(move |control| control.until > now)
    }

    pub(in crate::engine) fn next_end(&self, now: Micros) -> Micros {
        self.live(now).map(|control| control.until).min().unwrap_or(Micros::MAX)
    }

    /// The policy with the shadows and the overrides' tiers in it, and what holds for each limit's keys.
    /// One that no longer suits its limit does nothing.
    pub(in crate::engine) fn apply(
        &self,
        written: &Arc<Policy>,
        now: Micros,
    ) -> (Arc<Policy>, Vec<HashMap<[u8; 16], Imposed>>) {
        let (mut policy, mut tiers) = (written.clone(), HashMap::default());
        let mut imposed: Vec<HashMap<_, Imposed>> =
            written.limits.iter().map(|_| HashMap::default()).collect();
        for Control { limit, key_id, effect, until, .. } in self.live(now) {
            let Ok(position) = written.position_of(limit).map(|position| *position as usize) else {
                continue;
            };
            let key = u128::from_str_radix(key_id, 16).unwrap_or(0).to_be_bytes();
            let keys = &mut imposed[position];
            match effect {
                Effect::Ban => keys.entry(key).or_default().banned_until = Some(*until),
                Effect::Reset => {
                    keys.entry(key).or_default().reset = Some((*until, Arc::new(true.into())))
                }
                Effect::Shadow => {
                    let limit = &mut Arc::make_mut(&mut policy).limits[position];
                    // It must not switch another limit off, or stand in for one.
                    (limit.shadow, limit.quota_mode, limit.replaces) = (true, false, Vec::new());
                }
                Effect::Override { to } => {
                    let add = || {
                        let tier = written.limits[position].tier_for(to).ok()?;
                        let tiers = &mut Arc::make_mut(&mut policy).limits[position].tiers;
                        let place = tier.is_some().then_some(tiers.len());
                        tiers.extend(tier);
                        Some(place)
                    };
                    keys.entry(key).or_default().tier =
                        *tiers.entry((position, to)).or_insert_with(add);
                }
            }
        }
        (policy, imposed)
    }
}

impl Stores {
    pub(super) fn change_controls(&self, change: impl FnOnce(&mut Controls)) {
        let _alone = self.reloading.lock();
        let loaded = self.loaded.load();
        let mut controls: Controls = loaded.controls.live(self.clock.now()).cloned().collect();
        change(&mut controls);
        if controls != *loaded.controls
            && let Err(error) = self.install(loaded.written.clone(), Arc::new(controls))
        {
            tracing::error!("an operator's control is not in force: {error}");
        }
    }

    /// Takes the fleet's controls from Redis if they have changed, or gives them back if it has lost them.
    #[cfg(feature = "redis")]
    pub(in crate::engine) async fn fetch_controls(&self) {
        let Some(redis) = &self.redis else { return };
        let read = |record: Vec<u8>| serde_json::from_slice(&record).ok();
        let take = |records: Vec<_>| {
            self.change_controls(|all| *all = records.into_iter().filter_map(read).collect())
        };
        if redis.fetch_controls(take).await == Some(false) {
            let now = self.clock.now();
            let lost: Vec<_> = self
                .loaded
                .load()
                .controls
                .live(now)
                .map(|control| (control.id(), control.record()))
                .collect();
            if !lost.is_empty() && redis.put_controls(lost, now).await.is_ok() {
                tracing::warn!("Redis had lost the bans, overrides and shadows; they are put back");
            }
        }
    }

    /// Keeps doing so, for as long as the engine lives.
    #[cfg(feature = "redis")]
    pub(in crate::engine) fn follow_controls(self: &Arc<Self>) {
        const EVERY: Duration = Duration::from_millis(500);
        let (Some(redis), stores) = (&self.redis, Arc::downgrade(self)) else { return };
        pollster::block_on(self.fetch_controls());
        let ids = self.loaded.load().key_ids.clone();
        let mut is_shared = pollster::block_on(ids.share(redis));
        redis.detach(async move {
            for turn in 1u64.. {
                tokio::time::sleep(EVERY).await;
                let Some(stores) = stores.upgrade() else { return };
                stores.fetch_controls().await;
                // This keeps the secret alive, and puts it back soon after a loss.
                if let Some(redis) = &stores.redis
                    && (!is_shared || turn.is_multiple_of(4))
                {
                    is_shared = ids.share(redis).await;
                }
            }
        });
    }

    async fn set_control(&self, id: String, control: Option<Control>) -> Result<(), ControlError> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            // In case Redis has just lost the others.
            self.fetch_controls().await;
            redis
                .put_controls(
                    vec![(id, control.as_ref().and_then(Control::record))],
                    self.clock.now(),
                )
                .await
                .map_err(|_| ControlError::StoreFailed)?;
            self.fetch_controls().await;
            return Ok(());
        }
        self.change_controls(|all| match control {
            Some(control) => drop(all.0.insert(id, control)),
            None => drop(all.0.remove(&id)),
        });
        Ok(())
    }
}

impl Engine {
    /// The bans, overrides and shadows in force.
    pub fn controls(&self) -> Vec<Control> {
        let (loaded, now) = self.stores.current();
        loaded
            .controls
            .live(now)
            .filter(|control| control.effect != Effect::Reset)
            .map(|control| control.public(&loaded.key_ids))
            .collect()
    }

    /// Bans or overrides one key, for a time. On Redis it reaches every engine with the same prefix within a
    /// second, and otherwise it is part of the [saved state](Self::save_state).
    pub async fn impose(
        &self,
        key: &CounterKey,
        effect: Effect,
        lasts: Duration,
    ) -> Result<Control, ControlError> {
        let (key_id, shown) = if effect == Effect::Shadow {
            Default::default()
        } else {
            (format!("{:032x}", key.digest()), key.shown.clone())
        };
        self.add_control(
            Control { limit: key.limit.clone(), key_id, key: shown, effect, until: 0 },
            lasts,
        )
        .await
    }

    /// Puts a whole limit in shadow, for a time.
    pub async fn shadow(&self, limit: &str, lasts: Duration) -> Result<Control, ControlError> {
        let control = Control {
            limit: limit.into(),
            key_id: String::new(),
            key: String::new(),
            effect: Effect::Shadow,
            until: 0,
        };
        self.add_control(control, lasts).await
    }

    /// Ends a control early. False if there was none with that [id](Control::id).
    pub async fn lift(&self, id: &str) -> Result<bool, ControlError> {
        #[cfg(feature = "redis")]
        self.stores.fetch_controls().await;
        let (loaded, now) = self.stores.current();
        let mut live = loaded.controls.live(now);
        let stored =
            live.find(|control| control.public(&loaded.key_ids).id() == id).map(Control::id);
        drop(live);
        drop(loaded);
        let Some(stored) = stored else { return Ok(false) };
        self.stores.set_control(stored, None).await.map(|()| true)
    }

    async fn add_control(
        &self,
        mut control: Control,
        lasts: Duration,
    ) -> Result<Control, ControlError> {
        let (policy, invalid) =
            (self.policy(), |text: &str| ControlError::Invalid(text.to_owned()));
        let position = policy
            .position_of(&control.limit)
            .map_err(|_| ControlError::UnknownLimit(control.limit.clone()))?;
        if let Effect::Override { to } = &control.effect {
            policy.limits[*position as usize].tier_for(to).map_err(ControlError::Invalid)?;
        }
        if lasts.is_zero() || micros(lasts) > 2 * MAX_PERIOD {
            return Err(invalid("it must last from a moment to twenty years"));
        }
        let now = self.stores.clock.now();
        if self
            .stores
            .loaded
            .load()
            .controls
            .live(now)
            .filter(|other| other.id() != control.id())
            .count()
            >= MOST_CONTROLS
        {
            return Err(invalid(
                "there are 10,000 controls already; put lasting ones in the policy",
            ));
        }
        control.until = now + micros(lasts);
        self.stores.set_control(control.id(), Some(control.clone())).await?;
        Ok(control.public(&self.stores.loaded.load().key_ids))
    }
}
