//! `POST /api/explain`: what would happen to a request now, with nothing charged.

use serde_json::{Value, json};

use super::{Admin, Failure};
use crate::frontends::api::{Asked, json::parse};

impl Admin {
    pub(super) async fn explain(&self, body: &[u8]) -> Result<Value, Failure> {
        let Asked { request, .. } = parse(body)?;
        let explanation =
            self.engine.explain_without_secrets(&request).map_err(|error| error.to_string())?;
        let decision = self.engine.peek(&request).map_err(|error| error.to_string())?.await;
        let mut refusing = Vec::new();
        decision.each_part(|part| {
            if part.refuses {
                refusing.push(part.limit);
            }
        });
        let stats = self.engine.stats();

        let mut limits = Vec::new();
        for (position, (limit, stats)) in explanation.limits.iter().zip(&stats.limits).enumerate() {
            let usage = match &limit.key {
                Some(key) => self.key_json(key).await?,
                None => Value::Null,
            };
            // A limit in shadow refuses only a key that an operator has banned, and is then the deciding one.
            let has_a_say = !stats.is_shadow || decision.limit() == Some(&limit.name);
            let refuses = has_a_say && refusing.contains(&position);
            limits.push(json!({"name": limit.name, "applies": limit.applies, "refuses": refuses, "reason": limit.reason, "key": usage}));
        }
        Ok(json!({
            "allowed": decision.is_allowed(),
        "would_queue": decision.would_queue(),
            "settled": explanation.settled,
            "attributes": explanation.attributes.into_iter().map(|(name, values)| (name, json!(values))).collect::<Value>(),
            "ignored": explanation.ignored,
            "limits": limits,
        }))
    }
}
