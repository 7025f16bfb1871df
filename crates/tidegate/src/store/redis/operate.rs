//! What operators do to a fleet: its controls, and deleting a counter.

use std::collections::HashMap;

use redis::cmd;
use tidegate_core::{Micros, SECOND};

use super::{
    RedisStore, Undecided,
    naming::{CounterId, Tag},
};
use crate::clock::micros;

/// What the script puts before each control.
const END_BYTES: usize = 7;

/// A control's id, and its record with its end. Without those, the control is removed.
pub(crate) type ControlChange = (String, Option<(Vec<u8>, Micros)>);

impl RedisStore {
    /// By Redis's clock. Asking first also keeps a change from being sent to a server that is stalled, and
    /// would make it later, after the operator was told that it had failed.
    async fn deadline(&self, tag: Tag) -> Result<Micros, Undecided> {
        let time = self.router.run_errand(tag, cmd("TIME")).await.ok();
        let (seconds, rest): (u64, u64) = time
            .and_then(|time| redis::from_redis_value(time).ok())
            .ok_or(Undecided::StoreError)?;
        Ok(seconds * SECOND + rest + micros(self.context.settings.timeout))
    }

    pub(crate) async fn put_controls(
        &self,
        changes: Vec<ControlChange>,
        now: Micros,
    ) -> Result<(), Undecided> {
        let (mark, deadline) = (crate::random::number(), self.deadline(Tag::default()).await?);
        let command = |key: &str| {
            let mut command = cmd("EVAL");
            command
                .arg(include_str!("script/controls.lua"))
                .arg(1)
                .arg(key)
                .arg((now, mark, deadline));
            for (id, record) in changes {
                command.arg(id).arg(record.unwrap_or_default());
            }
            command
        };
        let was_in_time: bool = self.on_key(Tag::default(), "controls".into(), command).await?;
        was_in_time.then_some(()).ok_or(Undecided::StoreError)
    }

    /// Hands over every control, if they have changed since the last time. While Redis is down, none have.
    /// Returns whether Redis has the hash at all, which it keeps until well after the last control has ended.
    pub(crate) async fn fetch_controls(&self, take: impl FnOnce(Vec<Vec<u8>>)) -> Option<bool> {
        // Held throughout, so that an older reading cannot be taken after a newer one.
        let mut known = self.controls_mark.lock().await;
        let mark: Option<Vec<u8>> = self
            .on_key(Tag::default(), "controls".into(), |key| cmd("HGET").arg(key).arg("").take())
            .await
            .ok()?;
        if mark.is_some() && mark != *known {
            let mut fields: HashMap<Vec<u8>, Vec<u8>> = self
                .on_key(Tag::default(), "controls".into(), |key| cmd("HGETALL").arg(key).take())
                .await
                .ok()?;
            *known = fields.remove(&b""[..]);
            take(
                fields
                    .into_values()
                    .filter_map(|record| Some(record.get(END_BYTES..)?.to_vec()))
                    .collect(),
            );
        }
        Some(mark.is_some())
    }

    /// The secret that the whole fleet makes key ids with. If Redis has none, ours becomes it.
    pub(crate) async fn share_secret(&self, ours: [u8; 32]) -> Option<[u8; 32]> {
        let command = |key: &str| {
            cmd("EVAL").arg(include_str!("script/secret.lua")).arg(1).arg(key).arg(&ours[..]).take()
        };
        let shared: Vec<u8> = self.on_key(Tag::default(), "secret".into(), command).await.ok()?;
        shared.try_into().ok()
    }

    /// Another node that remembers it as exhausted finds out within a second.
    pub(crate) async fn delete_counter(&self, id: CounterId) -> Result<(), Undecided> {
        let mut name = String::new();
        id.write_name(&self.context.settings.prefix, &mut name);
        self.deadline(id.tag).await?;
        let deleted = self.router.run_errand(id.tag, cmd("UNLINK").arg(name).take()).await;
        self.recall.forget(&id);
        deleted.map(drop).map_err(|_| Undecided::StoreError)
    }
}
