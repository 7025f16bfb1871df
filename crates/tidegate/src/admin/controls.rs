//! Setting and lifting bans, overrides and shadows.

use std::time::Duration;

use tidegate_core::MAX_PERIOD;

use super::{Admin, ControlError};
use crate::{
    clock::micros,
    plan::CounterKey,
    snapshot::{Control, Effect},
};

impl Admin<'_> {
    /// The bans, overrides and shadows in force.
    pub fn controls(self) -> Vec<Control> {
        let mut controls = self.0.node.environment.controls.in_force(self.0.node.clock().now());
        controls.retain(|control| control.effect != Effect::Reset);
        controls.into_iter().map(|control| self.for_display(control)).collect()
    }

    /// Bans or overrides one key, for a time. On Redis it reaches every engine with the same prefix within a
    /// second, and otherwise it is part of the saved state.
    pub async fn set_control(
        self,
        key: &CounterKey,
        effect: Effect,
        lasts: Duration,
    ) -> Result<Control, ControlError> {
        if effect == Effect::Shadow {
            return self.shadow(key.limit(), lasts).await;
        }
        let key_id = format!("{:032x}", key.digest());
        self.add(
            Control {
                limit: key.limit().into(),
                key_id,
                key: key.shown().into(),
                effect,
                until: 0,
            },
            lasts,
        )
        .await
    }

    /// Puts a whole limit in shadow, for a time.
    pub async fn shadow(self, limit: &str, lasts: Duration) -> Result<Control, ControlError> {
        let (key_id, key) = Default::default();
        self.add(
            Control { limit: limit.into(), key_id, key, effect: Effect::Shadow, until: 0 },
            lasts,
        )
        .await
    }

    /// Ends a control early. False if there was none with that [id](Control::id).
    pub async fn lift(self, id: &str) -> Result<bool, ControlError> {
        let node = &self.0.node;
        node.fetch_controls().await;
        let in_force = node.environment.controls.in_force(node.clock().now());
        let Some(control) =
            in_force.iter().find(|control| self.for_display((*control).clone()).id() == id)
        else {
            return Ok(false);
        };
        node.set_control(control.id(), None, false).await?;
        Ok(true)
    }

    async fn add(self, mut control: Control, lasts: Duration) -> Result<Control, ControlError> {
        let (node, policy) = (&self.0.node, self.0.policy());
        let position = policy
            .position_of(&control.limit)
            .map_err(|_| ControlError::UnknownLimit(control.limit.clone()))?;
        let limit = &policy.limits[*position as usize];
        if let Effect::Override { to } = &control.effect {
            limit.tier_for(to).map_err(ControlError::Invalid)?;
        }
        control.limit = limit.stored_name().into();
        if lasts.is_zero() || micros(lasts) > 2 * MAX_PERIOD {
            return Err(ControlError::Invalid(
                "`for` must be more than zero and at most 20 years".into(),
            ));
        }
        let now = node.clock().now();
        let has_pruned = node.environment.controls.prune_if_due(now);
        if !node.environment.controls.has_room_for(&control.id()) {
            return Err(ControlError::Invalid(
                "there are 10,000 controls already; put lasting ones in the policy".into(),
            ));
        }
        control.until = now + micros(lasts);
        node.set_control(control.id(), Some(control.clone()), has_pruned).await?;
        Ok(self.for_display(control))
    }

    /// Puts the id that may be shown in place of the key's plain digest, and the limit's name of today.
    fn for_display(self, control: Control) -> Control {
        let key_ids = &self.0.node.environment.key_ids;
        let key_id = u128::from_str_radix(&control.key_id, 16).map(|digest| key_ids.of(digest));
        let renamed = self.0.node.snapshot.load().renamed.get(&control.limit).cloned();
        let limit = renamed.unwrap_or(control.limit);
        Control { key_id: key_id.unwrap_or_default(), limit, ..control }
    }
}
