//! An engine's figures, as of one moment. No part of them grows with the number of keys.

use tidegate_core::Micros;

use crate::{
    Engine,
    meter::{Distribution, Timings},
    policy::limit::Kind,
    snapshot::BoundLimit,
    store::fleet::Fleet,
    tally::Metric,
};

/// What an engine has done since it started, on this node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// In the order of the file, and then `descriptor` if any descriptor has brought its own limit.
    pub limits: Vec<LimitStats>,
    /// `None` without Redis.
    pub redis: Option<RedisStats>,
}

/// One limit's figures. A refused request counts only for the limits that refused it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct LimitStats {
    pub name: String,
    pub is_shadow: bool,
    /// Without a wait.
    pub allowed: u64,
    pub delayed: u64,
    pub refused: u64,
    pub shadow_refused: u64,
    /// Requests that it skipped, as a part of its key was absent.
    pub missing_key: u64,
    /// Requests that it skipped or could not settle, as their gateway does not report how they complete.
    pub unheard: u64,
    /// It has `adapt` and has had requests, but none of the signals that it names can be read.
    pub lacks_signal: bool,
    /// For a concurrency limit.
    pub in_flight: Option<u64>,
    /// For a limit that has a queue: how many wait now, and how long those that waited did.
    pub queue: Option<(u64, Distribution)>,
    /// For a rate: what is in force for a key with no override, each second.
    pub rate: Option<f64>,
    /// For a concurrency limit: what is in force. For `auto` with a key, the lowest among its keys.
    pub concurrency: Option<u64>,
    /// For a breaker: how many of its keys are open or half-open.
    pub open_breakers: Option<u64>,
}

/// This node's dealings with Redis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RedisStats {
    /// Why it cannot be used, if it cannot.
    pub error: Option<String>,
    /// The last known number of nodes.
    pub nodes: u64,
    /// Of each write to it, until its answer.
    pub latency: Distribution,
    /// Connections that failed or fell silent.
    pub errors: u64,
    /// Decisions that it made.
    pub asked: u64,
    /// Decisions that needed no call, thanks to a lease, `sync: local` or a key known to be exhausted.
    pub local: u64,
    /// Decisions that `on_store_error` made.
    pub failed: u64,
    /// Counters with usage or refunds that it has yet to be told of.
    pub unsettled: u64,
}

impl LimitStats {
    /// Whether any request has come its way.
    pub fn has_matched(&self) -> bool {
        self.allowed + self.delayed + self.refused + self.shadow_refused > 0
    }
}

impl Engine {
    /// Its figures. Reading them does not hold up requests.
    pub fn stats(&self) -> Stats {
        let (snapshot, now) = (self.node.snapshot.load(), self.node.clock().now());
        let (written, of_descriptors) =
            snapshot.limits.split_at(snapshot.policy.written_limits().len());
        let mut limits: Vec<_> = written.iter().map(|limit| limit_stats(limit, now)).collect();
        if let Some(stats) = of_descriptors.first().map(|limit| limit_stats(limit, now))
            && stats.has_matched()
            && snapshot.named(&stats.name).is_none()
        {
            limits.push(LimitStats { rate: None, ..stats });
        }
        Stats { limits, redis: self.node.store.fleet.as_deref().map(redis_stats) }
    }
}

fn redis_stats(fleet: &Fleet) -> RedisStats {
    let health = fleet.shared.health();
    let [asked, local, failed] = fleet.decisions.read();
    let (error, latency, errors) = (health.error, health.latency, health.failed_connections);
    RedisStats {
        error,
        nodes: fleet.shared.nodes(),
        latency,
        errors,
        asked,
        local,
        failed,
        unsettled: fleet.unsettled() as u64,
    }
}

fn limit_stats(bound: &BoundLimit, now: Micros) -> LimitStats {
    let (limit, tally, controllers) =
        (&bound.state.spec, &bound.state.tally, &bound.state.controllers);
    let events = tally.events.read();
    let count = |event: Metric| events[event as usize];
    let mut stats = LimitStats {
        name: limit.name.clone(),
        is_shadow: bound.state.is_shadow(now),
        allowed: count(Metric::Allowed),
        delayed: count(Metric::Delayed),
        refused: count(Metric::Refused),
        shadow_refused: count(Metric::ShadowRefused),
        missing_key: count(Metric::MissingKey),
        unheard: count(Metric::Unreported),
        ..LimitStats::default()
    };
    stats.lacks_signal = stats.has_matched() && controllers.lacks_signal(limit, now);
    let has_a_queue = limit.may_delay() || limit.queue.is_some();
    match limit.kind {
        Kind::Rate if limit.is_unlimited => {}
        Kind::Rate => {
            let (count, seconds) = limit.tiers[0].quota.rate.per_whole_seconds();
            let (times, over) =
                controllers.scale(limit, now).map_or((1, 1), |scale| scale.fraction(limit));
            stats.rate = Some(count as f64 / seconds as f64 * times as f64 / over as f64);
        }
        Kind::Concurrency(concurrency) => {
            let most = limit.tiers[0].rule.capacity();
            stats.in_flight = Some(count(Metric::Started).saturating_sub(count(Metric::Ended)));
            stats.concurrency = Some(
                concurrency.auto_min.map_or(most, |min| controllers.lowest_auto(min, most, now)),
            );
        }
        Kind::Breaker(_) => stats.open_breakers = Some(controllers.open_breakers()),
    }
    stats.queue = has_a_queue.then(|| {
        let in_queue = count(Metric::Queued).saturating_sub(count(Metric::Unqueued));
        (
            in_queue + tally.turns_to_come(None, now) as u64,
            tally.waits.get().map(Timings::read).unwrap_or_default(),
        )
    });
    stats
}
