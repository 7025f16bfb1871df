//! What the server has seen: counts of everything, and a sample of who.

mod fresh_starts;
mod history;
mod hot_keys;
mod refusals;
mod sampler;

use std::{
    cell::Cell,
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use http::StatusCode;
use parking_lot::Mutex;
use tidegate::{
    Engine, EngineError, Policy,
    operate::{CounterKey, Counts, Decided, Observer, Timings},
};

use fresh_starts::FreshStarts;
pub(crate) use history::History;
pub(crate) use hot_keys::HotKeys;
pub(crate) use refusals::{RefusalLog, Refusals};
use sampler::Sampler;

pub(crate) const STATUSES: [u16; 4] = [200, 429, 403, 503];
pub(crate) const BACKEND_CLASSES: [&str; 6] = ["1xx", "2xx", "3xx", "4xx", "5xx", "failed"];

/// What became of a datagram that came to the port for reports.
#[derive(Clone, Copy)]
pub(crate) enum ReportResult {
    Accepted,
    UnknownTicket,
    Malformed,
    /// Redis stayed down, or too many came at once.
    Dropped,
}

pub(crate) const REPORT_RESULTS: [&str; 4] = ["accepted", "unknown_ticket", "malformed", "dropped"];

#[derive(Default)]
pub(crate) struct Monitor {
    /// By [`STATUSES`].
    pub(crate) requests: Counts<4>,
    /// Allowed, though a limit in shadow would have refused them.
    shadow_refusals: Counts<1>,
    pub(crate) latency: Timings,
    /// By [`BACKEND_CLASSES`].
    pub(crate) backend: Counts<6>,
    pub(crate) backend_latency: Timings,
    /// By [`REPORT_RESULTS`].
    pub(crate) reports: Counts<4>,
    /// From HAProxy.
    pub(crate) malformed_frames: AtomicU64,
    pub(crate) failed_reloads: AtomicU64,
    /// Until a reload works again.
    pub(crate) reload_error: Mutex<Option<String>>,
    pub(crate) failed_saves: AtomicU64,
    pub(crate) fresh_starts: Mutex<FreshStarts>,
    pub(crate) runtimes: Mutex<Vec<tokio::runtime::Handle>>,
    /// With `--kubernetes`.
    pub(crate) resources: Mutex<Option<Resources>>,
    /// By the limit's name. Only sampled requests take this lock.
    pub(crate) keys: Mutex<HashMap<String, LimitKeys>>,
    pub(crate) refusals: Mutex<Refusals>,
    pub(crate) history: Mutex<History>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Resources {
    pub(crate) accepted: usize,
    pub(crate) rejected: usize,
    pub(crate) watch_errors: u64,
}

#[derive(Default)]
pub(crate) struct LimitKeys {
    pub(crate) heaviest: HotKeys,
    pub(crate) most_refused: HotKeys,
    /// The least share of its capacity that any key had left, since the last point in the history.
    lowest: Option<f64>,
}

impl Monitor {
    pub(crate) fn resources(&self, change: impl FnOnce(&mut Resources)) {
        change(self.resources.lock().get_or_insert_default());
    }

    /// Reloads the engine, and records what that does to its counters.
    pub(crate) fn put_in_force(&self, engine: &Engine, policy: Policy) -> Result<(), EngineError> {
        let (limits, version) = (policy.limit_names().len(), policy.version());
        engine.reload(policy)?;
        self.fresh_starts.lock().note_policy(engine, false);
        tracing::info!(limits, version = %format_args!("{version:016x}"), "policy reloaded");
        Ok(())
    }

    pub(crate) fn reloaded(&self, error: Option<String>, is_news: bool) {
        self.failed_reloads.fetch_add((error.is_some() && is_news).into(), Relaxed);
        *self.reload_error.lock() = error;
    }

    /// `outcome` is its status, or the one that its failure gives the client.
    pub(crate) fn heard_backend(&self, outcome: Result<StatusCode, StatusCode>, latency: Duration) {
        let class = match outcome {
            Ok(status) => usize::from(status.as_u16() / 100).clamp(1, 5) - 1,
            Err(status) if status.is_server_error() => 5,
            // The client cut its own upload short.
            Err(_) => return,
        };
        self.backend.add(class, 1);
        self.backend_latency.record(latency);
    }

    /// A key that is on some list now.
    pub(crate) fn recent_key(&self, limit: &str, id: &str) -> Option<CounterKey> {
        let keys = self.keys.lock();
        let hot = keys
            .get(limit)
            .into_iter()
            .flat_map(|keys| keys.heaviest.top().into_iter().chain(keys.most_refused.top()));
        hot.map(|(key, _)| key)
            .find(|key| key.id() == id)
            .or_else(|| self.refusals.lock().key(limit, id))
    }

    fn all_refusals(&self) -> u64 {
        self.requests.read()[1..].iter().sum::<u64>() + self.shadow_refusals.read()[0]
    }

    /// Each weight is how many requests this one stands for, or 0.
    #[cold]
    fn take_sample(&self, decided: &Decided<'_>, of_all: u64, of_refused: u64) {
        let description = decided.describe();
        let mut limits = self.keys.lock();
        for (key, verdict) in &description.keys {
            let keys = limits.entry(key.limit().to_owned()).or_default();
            let left = verdict.map_or(0.0, |verdict| {
                verdict.remaining() as f64 / verdict.capacity().max(1) as f64
            });
            keys.lowest = Some(keys.lowest.map_or(left, |lowest| lowest.min(left)));
            keys.heaviest.add(key, of_all);
            if verdict.is_none_or(|verdict| !verdict.is_allowed()) {
                keys.most_refused.add(key, of_refused);
            }
        }
        drop(limits);
        if of_refused > 0 {
            self.refusals.lock().add(decided.decision, description);
        }
    }
}

impl Observer for Monitor {
    fn decided(&self, decided: &Decided<'_>) {
        thread_local!(static SAMPLERS: [Cell<Sampler>; 2] = const { [const { Cell::new(Sampler::NEW) }; 2] });
        let (decision, status) = (decided.decision, decided.decision.status());
        self.requests.add(STATUSES.iter().position(|known| *known == status).unwrap_or(0), 1);
        self.latency.record(decided.took);
        let is_only_in_shadow = status == 200 && decision.is_refused_in_shadow();
        if is_only_in_shadow {
            self.shadow_refusals.add(0, 1);
        }
        // Refusals are sampled apart, so that a rare one is not lost among the allowed.
        let (of_all, of_refused) = SAMPLERS.with(|[all, refused]| {
            let weigh = |sampler: &Cell<Sampler>| {
                let mut own = sampler.get();
                let weight = own.weigh(decided.second);
                sampler.set(own);
                weight
            };
            (weigh(all), if status != 200 || is_only_in_shadow { weigh(refused) } else { 0 })
        });
        if of_all + of_refused > 0 {
            self.take_sample(decided, of_all, of_refused);
        }
    }
}
