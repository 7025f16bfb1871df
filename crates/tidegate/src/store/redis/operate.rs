//! What operators do to a fleet: its controls, and deleting a counter.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use redis::cmd;
use tidegate_core::Micros;

use super::{
    RedisStore, Undecided,
    naming::{CounterId, Tag},
};

/// What the script puts before each control.
const END_BYTES: usize = 7;

impl RedisStore {
    /// `record` comes with its end. Without one, the control is removed.
    pub(crate) async fn put_control(
        &self,
        id: &str,
        record: Option<(Vec<u8>, Micros)>,
        now: Micros,
    ) -> Result<(), Undecided> {
        let ((record, until), mark) =
            (record.unwrap_or_default(), RandomState::new().hash_one(now));
        self.on_key(Tag::default(), "controls".into(), |key| {
            let script = include_str!("script/controls.lua");
            cmd("EVAL")
                .arg(script)
                .arg(1)
                .arg(key)
                .arg(id)
                .arg(record)
                .arg(until)
                .arg(now)
                .arg(mark)
                .take()
        })
        .await
    }

    /// Hands over every control, if they have changed since the last time. While Redis is down, none have.
    pub(crate) async fn fetch_controls(&self, take: impl FnOnce(Vec<Vec<u8>>)) -> Option<()> {
        // Held throughout, so that an older reading cannot be taken after a newer one.
        let mut known = self.controls_mark.lock().await;
        let mark: Option<Vec<u8>> = self
            .on_key(Tag::default(), "controls".into(), |key| cmd("HGET").arg(key).arg("").take())
            .await
            .ok()?;
        if mark != *known {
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
        Some(())
    }

    /// Another node that remembers it as exhausted finds out within a second.
    pub(crate) async fn delete_counter(&self, id: CounterId) -> Result<(), Undecided> {
        let mut name = String::new();
        id.write_name(&self.context.settings.prefix, &mut name);
        let deleted = self.router.run_errand(id.tag, cmd("UNLINK").arg(name).take()).await;
        self.recall.forget(&id);
        deleted.map(drop).map_err(|_| Undecided::StoreError)
    }
}
