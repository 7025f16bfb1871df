//! The record of what operators have done.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    json_lines::{JsonLines, timestamp},
    server::Caller,
};

const RECENT: usize = 20;
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Audit {
    out: JsonLines,
    /// The latest first.
    recent: Mutex<VecDeque<Value>>,
}

impl Audit {
    pub(crate) fn new(out: JsonLines) -> Self {
        Self { out, recent: Mutex::default() }
    }

    /// `entry` is an object that says what was done.
    pub(super) async fn record(&self, action: &str, caller: Caller, mut entry: Value) {
        #[expect(clippy::disallowed_methods, reason = "it is no decision")]
        let time = timestamp(SystemTime::now());
        (entry["time"], entry["audit"], entry["from"]) =
            (time.into(), action.into(), json!(caller.ip));
        {
            let mut recent = self.recent.lock();
            recent.truncate(RECENT - 1);
            recent.push_front(entry.clone());
        }
        let out = self.out.clone();
        let write = move || {
            out.write(&[&entry]).inspect_err(|error| {
                tracing::error!("cannot write the audit log ({error}): {entry}")
            })
        };
        // If the log's reader has stalled, the line waits for it and the operator does not.
        let _ = tokio::time::timeout(WRITE_TIMEOUT, tokio::task::spawn_blocking(write)).await;
    }

    pub(super) fn recent(&self) -> Value {
        self.recent.lock().iter().cloned().collect()
    }
}
