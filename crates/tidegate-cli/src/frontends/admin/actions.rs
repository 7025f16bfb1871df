//! `POST /api/...`: looking up, resetting, banning and overriding keys, and putting a limit in shadow.

use std::time::Duration;

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidegate::operate::{Control, CounterKey, Effect};

use super::{Admin, Failure, status::control_json};
use crate::{
    frontends::api::{Attributes, json::parse},
    server::Caller,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[serde(bound(deserialize = "Attributes<'a>: Deserialize<'de>"))]
struct Order<'a> {
    limit: Option<String>,

    attributes: Option<Attributes<'a>>,
    key_id: Option<String>,
    /// A control's.
    id: Option<String>,
    #[serde(rename = "for")]
    lasts: Option<String>,
    to: Option<Map<String, Value>>,
    reason: Option<String>,
}

impl Order<'_> {
    fn lasts(&self) -> Result<Duration, String> {
        let lasts = self
            .lasts
            .as_ref()
            .and_then(|text| humantime::parse_duration(&text.to_lowercase()).ok());
        lasts.ok_or("say how long in `for`, such as 15m or 2h".into())
    }

    fn limit(&self) -> Result<&str, String> {
        self.limit.as_deref().ok_or("name the `limit`".into())
    }
}

fn not_found(cause: impl Into<String>) -> Failure {
    Failure(StatusCode::NOT_FOUND, cause.into())
}

impl Admin {
    pub(super) async fn act(
        &self,
        action: &str,
        body: &[u8],
        caller: Caller,
    ) -> Result<Value, Failure> {
        let order: Order<'_> = parse(body)?;
        let reason =
            order.reason.as_deref().map(|reason| &reason[..reason.floor_char_boundary(500)]);
        let record = async |mut done: Value| {
            done["reason"] = json!(reason);
            self.audit.record(action, caller, done).await;
        };
        let (mut controls, mut keys) = (Vec::<Control>::new(), Vec::new());
        match action {
            "lookup" => keys = self.keys(&order)?,
            "reset" => {
                keys = self.keys(&order)?;
                keys.retain(|key| order.limit.is_some() || !key.holds_permits());
                if keys.is_empty() {
                    return Err("that key holds only permits; to forget them, name the `limit`"
                        .to_owned()
                        .into());
                }
                for key in &keys {
                    self.engine.admin().reset(key).await?;
                    record(json!({"limit": key.limit(), "key": key.shown(), "key_id": key.id()}))
                        .await;
                }
            }
            "ban" | "override" => {
                let effect = match &order.to {
                    _ if action == "ban" => Effect::Ban,
                    Some(to) => Effect::Override { to: to.clone() },
                    None => {
                        return Err("say in `to` what the key gets, such as {\"rate\": \"10/s\"}"
                            .to_owned()
                            .into());
                    }
                };
                keys = self.keys(&order)?;
                let mut limits: Vec<_> = keys.iter().map(CounterKey::limit).collect();
                limits.dedup();
                if effect != Effect::Ban && limits.len() > 1 {
                    return Err(format!(
                        "name the `limit`, as this is a key of several: {}",
                        limits.join(", ")
                    )
                    .into());
                }
                for key in &keys {
                    controls.push(
                        self.engine
                            .admin()
                            .set_control(key, effect.clone(), order.lasts()?)
                            .await?,
                    );
                    record(control_json(&controls[controls.len() - 1])).await;
                }
            }
            "shadow" => {
                controls.push(self.engine.admin().shadow(order.limit()?, order.lasts()?).await?);
                record(control_json(&controls[0])).await;
            }
            "unban" | "lift" => {
                controls = self.controls(action, &order)?;
                for control in &controls {
                    self.engine.admin().lift(&control.id()).await?;
                    record(control_json(control)).await;
                }
                // A ban that the limit itself gave is part of the key's counters.
                for key in
                    self.keys(&order).unwrap_or_default().into_iter().filter(|_| action == "unban")
                {
                    let is_banned = self.engine.admin().look_up(&key).await?.banned_for.is_some();
                    if is_banned {
                        self.engine.admin().unban(&key).await?;
                        record(
                            json!({"limit": key.limit(), "key": key.shown(), "key_id": key.id()}),
                        )
                        .await;
                        keys.push(key);
                    }
                }
                if controls.is_empty() && keys.is_empty() {
                    return Err(not_found("there is nothing of that kind in force"));
                }
            }
            _ => {
                return Err(not_found(
                    "The calls are status, explain, lookup, reset, ban, unban, override, shadow and lift.",
                ));
            }
        }
        if action != "lookup" {
            self.save().await?;
        }
        let mut standings = Vec::new();
        for key in &keys {
            standings.push(self.key_json(key).await?);
        }
        Ok(
            json!({"keys": standings, "controls": controls.iter().map(control_json).collect::<Value>()}),
        )
    }

    /// Waits until what was done is on the disk, so that no crash can undo an action that was acknowledged.
    async fn save(&self) -> Result<(), Failure> {
        let Some(journal) = self.journal.clone() else { return Ok(()) };
        let saved = tokio::task::spawn_blocking(move || journal.commit()).await;
        saved.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            let cause = format!(
                "this is in force, but a restart may undo it, as the state file cannot be written: {error}"
            );
            Failure(StatusCode::INTERNAL_SERVER_ERROR, cause)
        })
    }

    /// At least one.
    fn keys(&self, order: &Order<'_>) -> Result<Vec<CounterKey>, Failure> {
        if let Some(id) = &order.key_id {
            let key = self.monitor.recent_key(order.limit()?, id);
            return Ok(vec![key.ok_or(not_found(
                "this node has not seen that key lately; give its attributes",
            ))?]);
        }
        let request: tidegate::Request<'_> =
            order.attributes.iter().flat_map(|given| given.0.attributes()).collect();
        if order.limit.is_none() && request.attributes().next().is_none() {
            return Err("say which key, such as user=alice or ip=192.0.2.1".to_owned().into());
        }
        let keys = self
            .engine
            .admin()
            .keys_of(&order.limit.iter().fold(request, |request, limit| request.only(limit)));
        match keys {
            Ok(keys) if keys.is_empty() => Err(not_found(format!(
                "{} is keyed on other attributes. Give every part of a key, as NAME=VALUE. The keys are: {}",
                order
                    .limit
                    .as_ref()
                    .map_or("each limit".into(), |limit| format!("limit `{limit}`")),
                self.engine.policy().key_names().join("; "),
            ))),
            keys => Ok(keys?),
        }
    }

    /// Those that an `unban` or a `lift` means.
    fn controls(&self, action: &str, order: &Order<'_>) -> Result<Vec<Control>, Failure> {
        let mut controls = self.engine.admin().controls();
        let names_a_key =
            order.attributes.as_ref().is_some_and(|given| given.0.attributes().next().is_some());
        match (&order.id, &order.key_id) {
            (Some(id), _) => controls.retain(|control| control.id() == *id),
            (_, Some(key_id)) => controls.retain(|control| {
                control.key_id == *key_id
                    && order.limit.as_ref().is_none_or(|limit| *limit == control.limit)
            }),
            _ if names_a_key => {
                let keys = self.keys(order)?;
                controls.retain(|control| {
                    keys.iter()
                        .any(|key| key.limit() == control.limit && key.id() == control.key_id)
                });
            }
            _ => {
                let limit = order.limit()?;
                controls.retain(|control| control.limit == limit && control.key.is_empty());
            }
        }
        controls.retain(|control| action == "lift" || control.effect == Effect::Ban);
        Ok(controls)
    }
}
