//! `POST /api/explain`: what would happen to a request now, with nothing charged.

use serde_json::{Value, json};
use tidegate::operate::Effect;

use super::{Admin, Failure};
use crate::doors::api::{Asked, json::parse};

impl Admin {
    pub(super) async fn explain(&self, body: &[u8]) -> Result<Value, Failure> {
        let Asked(request) = parse(body)?;
        let explanation =
            self.engine.explain_without_secrets(&request).map_err(|error| error.to_string())?;
        let (stats, controls) = (self.engine.stats(), self.engine.controls());
        let mut is_allowed = !explanation.is_denied;
        let (mut limits, mut alternatives) = (Vec::new(), Vec::new());
        for (limit, stats) in explanation.limits.iter().zip(&stats.limits) {
            let (mut refuses, mut standing) =
                (limit.applies && limit.charge.is_none(), Value::Null);
            if let Some((key, cost)) = &limit.charge {
                let now = self.engine.look_up(key).await?;
                let is_banned = controls.iter().any(|one| {
                    one.effect == Effect::Ban && one.limit == limit.name && one.key_id == key.id()
                });
                refuses = is_banned
                    || !stats.is_shadow && (now.banned_for.is_some() || now.room < (*cost).max(1));
                standing = self.key_json(key).await?;
                if limit.is_alternative && !is_banned {
                    alternatives.push(refuses);
                } else {
                    is_allowed &= !refuses;
                }
            } else {
                is_allowed &= !refuses;
            }
            limits.push(json!({"name": limit.name, "applies": limit.applies, "refuses": refuses, "reason": limit.reason, "key": standing}));
        }
        Ok(json!({
            "allowed": is_allowed && (alternatives.is_empty() || alternatives.contains(&false)),
            "settled": explanation.settled,
            "attributes": explanation.attributes.into_iter().map(|(name, values)| (name, json!(values))).collect::<Value>(),
            "ignored": explanation.ignored,
            "limits": limits,
        }))
    }
}
