//! Who was refused: the latest for the dashboard, and a log that a flood can neither fill nor block.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, SystemTime},
};

use serde::Serialize;
use tidegate::{
    Decision,
    operate::{CounterKey, Description},
};

use super::Monitor;
use crate::json_lines::{JsonLines, timestamp};

const RECENT: usize = 50;
/// So at most 200 lines a second.
const BATCH: (usize, Duration) = (50, Duration::from_millis(250));

#[derive(Clone, Default, Serialize)]
pub(crate) struct Refusal {
    time: String,
    limit: Option<String>,
    key: Option<String>,
    key_id: Option<String>,
    /// Only for a limit with `fair_by`.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    method: Option<String>,
    path: Option<String>,
    ip: Option<String>,
    status: Option<u16>,
    retry_after_ms: Option<u64>,
    shadow: bool,
    /// How many refusals since the line before are not in the log.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out: Option<u64>,
    #[serde(skip)]
    counter: Option<CounterKey>,
}

#[derive(Default)]
pub(crate) struct Refusals {
    /// The latest first, and only the latest of each key.
    pub(crate) recent: VecDeque<Refusal>,
    unwritten: Vec<Refusal>,
}

impl Refusals {
    pub(super) fn add(
        &mut self,
        decision: &Decision,
        Description { method, path, ip, keys, .. }: Description,
    ) {
        let shadow = decision.is_allowed();
        let own = keys.into_iter().find(|(key, verdict)| {
            verdict.is_none_or(|verdict| !verdict.is_allowed())
                && (shadow || Some(key.limit()) == decision.limit())
        });
        let (key, verdict) = own.unzip();
        let retry_after = if shadow {
            verdict.flatten().and_then(|verdict| verdict.retry_after())
        } else {
            decision.retry_after()
        };
        let refusal = Refusal {
            time: timestamp(decision.time()),
            limit: key
                .as_ref()
                .map(CounterKey::limit)
                .or(decision.limit().filter(|_| !shadow))
                .map(str::to_owned),
            key: key.as_ref().map(|key| key.shown().to_owned()),
            key_id: key.as_ref().map(CounterKey::id),
            tenant: key.as_ref().and_then(CounterKey::tenant).map(str::to_owned),
            method,
            path,
            ip,
            status: Some(decision.status()),
            retry_after_ms: retry_after.map(crate::text::whole_millis),
            shadow,
            left_out: None,
            counter: key.filter(CounterKey::is_small),
        };
        if self.unwritten.len() < BATCH.0 {
            self.unwritten.push(refusal.clone());
        }
        // One client's flood must not push everyone else off the list.
        self.recent.retain(|old| {
            (&old.limit, &old.key_id, &old.tenant)
                != (&refusal.limit, &refusal.key_id, &refusal.tenant)
                || old.ip != refusal.ip && old.key_id.is_none()
        });
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(refusal);
    }

    pub(super) fn key(&self, limit: &str, id: &str) -> Option<CounterKey> {
        let is_it = |one: &&Refusal| {
            one.limit.as_deref() == Some(limit) && one.key_id.as_deref() == Some(id)
        };
        self.recent.iter().find(is_it)?.counter.clone()
    }
}

/// Writes on a thread of its own. Dropping it writes what is left.
pub(crate) struct RefusalLog {
    stop: mpsc::Sender<()>,
    stopped: mpsc::Receiver<()>,
}

impl RefusalLog {
    pub(crate) fn start(monitor: Arc<Monitor>, out: JsonLines) -> std::io::Result<Self> {
        let ((stop, stopping), (has_stopped, stopped)) = (mpsc::channel(), mpsc::channel());
        let write = move || {
            let (mut accounted_for, mut was_failing, mut seen_before) = (0, false, 0);
            loop {
                let is_last =
                    stopping.recv_timeout(BATCH.1) != Err(mpsc::RecvTimeoutError::Timeout);
                let seen = monitor.all_refusals();
                let mut lines = std::mem::take(&mut monitor.refusals.lock().unwritten);
                let written = accounted_for + lines.len() as u64;
                // One that has only just been counted may yet be sampled, so it is not called left out.
                let left_out = if is_last { seen } else { seen_before }.saturating_sub(written);
                if left_out > 0 && lines.is_empty() {
                    #[expect(clippy::disallowed_methods, reason = "it is no decision")]
                    lines
                        .push(Refusal { time: timestamp(SystemTime::now()), ..Refusal::default() });
                }
                lines
                    .iter_mut()
                    .take(1)
                    .for_each(|first| first.left_out = (left_out > 0).then_some(left_out));
                let result = out.write(&lines);
                match &result {
                    Ok(()) => accounted_for = written + left_out,
                    Err(error) if !was_failing => {
                        tracing::error!("cannot write the refusal log: {error}")
                    }
                    Err(_) => {}
                }
                (was_failing, seen_before) = (result.is_err(), seen);
                if is_last {
                    return drop(has_stopped);
                }
            }
        };
        thread::Builder::new()
            .name("refusal-log".into())
            .spawn(write)
            .map(|_| Self { stop, stopped })
    }
}

impl Drop for RefusalLog {
    /// A reader that has stalled does not keep the server from stopping.
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _: Result<(), _> = self.stopped.recv_timeout(Duration::from_secs(1));
    }
}
