//! `GET /api/status`: all that the dashboard shows.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate::operate::{Control, ControlError, CounterKey, LimitStats};

use super::Admin;
use crate::{json_lines::timestamp, text::whole_millis};

/// Each key that is listed is looked up, perhaps in Redis. So only so many keys of so many limits are.
const LISTED: (usize, usize) = (5, 24);

pub(super) fn control_json(control: &Control) -> Value {
    let mut written = json!(control);
    written["id"] = control.id().into();
    written["until"] = timestamp(UNIX_EPOCH + Duration::from_micros(control.until)).into();
    written
}

impl Admin {
    pub(super) async fn key_json(&self, key: &CounterKey) -> Result<Value, ControlError> {
        let standing = self.engine.admin().look_up(key).await?;
        Ok(json!({
            "limit": key.limit(),
            "key": key.shown(),
            "key_id": key.id(),
            "allowance": standing.allowance,
            "capacity": standing.capacity,
            "remaining": standing.capacity.map(|capacity| capacity.saturating_sub(standing.used)),
            "reset_ms": whole_millis(standing.reset_after),
            "banned_ms": standing.banned_for.map(whole_millis),
        }))
    }

    /// While Redis is down, a key is listed without where it stands.
    async fn hot_json(&self, top: Vec<(CounterKey, u64)>) -> Vec<Value> {
        let one = async |(key, count): (CounterKey, u64)| {
            let unknown = |_| json!({"limit": key.limit(), "key": key.shown(), "key_id": key.id()});
            let mut written = self.key_json(&key).await.unwrap_or_else(unknown);
            written["count"] = count.into();
            written
        };
        join_all(top.into_iter().take(LISTED.0).map(one)).await
    }

    async fn limit_json(&self, limit: &LimitStats, lists_keys: bool) -> Value {
        let lists = self
            .monitor
            .keys
            .lock()
            .get(&limit.name)
            .filter(|_| lists_keys)
            .map(|keys| (keys.heaviest.top(), keys.most_refused.top()));
        let (heaviest, most_refused) = lists.unwrap_or_default();
        // A request that another limit refuses is in no count of this one's.
        let has_matched = limit.has_matched() || !heaviest.is_empty();
        let (heaviest, most_refused) =
            tokio::join!(self.hot_json(heaviest), self.hot_json(most_refused));
        let policy = self.engine.policy();
        json!({
            "name": limit.name,
            "summary": policy.summary_of(&limit.name),
            "shadow": limit.is_shadow,
            "has_matched": has_matched,
            "allowed": limit.allowed + limit.delayed,
            "refused": limit.refused + limit.shadow_refused,
            "missing_key": limit.missing_key,
            "unheard": limit.unheard,
            "lacks_signal": limit.lacks_signal,
            "rate": limit.rate,
            "concurrency": limit.concurrency,
            "in_flight": limit.in_flight,
            "waiting": limit.queue.map(|(waiting, _)| waiting),
            "open_breakers": limit.open_breakers,
            "heaviest": heaviest,
            "most_refused": most_refused,
        })
    }

    /// `after` is the last second of history that the caller has.
    pub(super) async fn status(&self, after: u64) -> Value {
        let (mut stats, policy, memory) =
            (self.engine.stats(), self.engine.policy(), self.engine.memory_usage());
        let activity = self.monitor.history.lock().activity();
        let mut busiest: Vec<_> = stats.limits.iter().map(|limit| limit.name.clone()).collect();
        busiest.sort_by_key(|name| std::cmp::Reverse(activity.get(name)));
        busiest.truncate(LISTED.1);
        let limits = join_all(
            stats.limits.iter().map(|limit| self.limit_json(limit, busiest.contains(&limit.name))),
        )
        .await;
        let redis = stats.redis.take().map(|redis| {
            json!({
                "trouble": redis.error,
                "nodes": redis.nodes,
                "errors": redis.errors,
                "p99_ms": redis.latency.quantile(0.99).map(|time| time.as_micros() as f64 / 1e3),
                "local_share": redis.local as f64 / (redis.asked + redis.local + redis.failed).max(1) as f64,
            })
        });
        let version = format!("{:016x}", policy.version());
        let history = self.monitor.history.lock().after(after);
        let refusals = self.monitor.refusals.lock().recent.clone();
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "policy": {
                "file": policy.files().first().map(|file| file.to_string_lossy()),
                "version": version,
                "description": (after == 0).then(|| policy.without_secrets(&policy.to_string())),
                "reload_error": *self.monitor.reload_error.lock(),
                "failed_reloads": self.monitor.failed_reloads.load(Relaxed),
            },
            "memory": {"keys": memory.keys, "bytes": memory.bytes, "evictions": memory.evictions},
            "failed_saves": self.monitor.failed_saves.load(Relaxed),
            "fresh_starts": self.monitor.fresh_starts.lock().recent,
            "redis": redis,
            "has_backend": self.has_backend,
            "limits": limits,
            "controls": self.engine.admin().controls().iter().map(control_json).collect::<Value>(),
            "refusals": refusals,
            "audit": self.audit.recent(),
            "history": history,
        })
    }
}
