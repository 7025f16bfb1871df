//! An engine's figures, as of one moment. No part of them grows with the number of keys.

use super::tally::Event;
use crate::{
    Engine,
    engine::{Loaded, plan::Role, stores::Stores},
    meter::{Distribution, Timings},
    policy::limit::Kind,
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
    /// Requests that it skipped, as their door cannot say how they end.
    pub unheard: u64,
    /// For a concurrency limit.
    pub in_flight: Option<u64>,
    /// For a limit that has a queue: how many wait now, and how long those that waited did.
    pub queue: Option<(u64, Distribution)>,
    /// For a rate: what is in force for a key with no override, each second.
    pub rate: Option<f64>,
    /// For a concurrency limit: what is in force. `auto` gives it only if it has no key.
    pub concurrency: Option<u64>,
    /// For a breaker: how many of its keys are open or half-open.
    pub open_breakers: Option<u64>,
}

/// This node's dealings with Redis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RedisStats {
    /// Why it cannot be used, if it cannot.
    pub trouble: Option<String>,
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
        let (loaded, _) = self.stores.current();
        let written = loaded.policy.written_limits().len();
        let mut limits: Vec<_> =
            (0..=written).map(|position| limit_stats(&self.stores, &loaded, position)).collect();
        let is_unique = loaded.policy.position_of(&limits[written].name).is_err();
        limits[written].rate = None;
        limits.pop_if(|descriptors| !descriptors.has_matched() || !is_unique);
        #[cfg(feature = "redis")]
        let redis = self.stores.redis.as_ref().map(|redis| {
            let [errors, asked, local, failed] = redis.meters().events.read();
            let latency = redis.meters().latency.read();
            RedisStats {
                trouble: redis.trouble(),
                nodes: redis.nodes(),
                latency,
                errors,
                asked,
                local,
                failed,
            }
        });
        #[cfg(not(feature = "redis"))]
        let redis = None;
        Stats { limits, redis }
    }
}

fn limit_stats(stores: &Stores, loaded: &Loaded, position: usize) -> LimitStats {
    let (limit, counters, now) =
        (&loaded.policy.limits[position], &loaded.counters[position], stores.clock.now());
    let (tally, events) = (&counters.tally, counters.tally.events.read());
    let count = |event: Event| events[event as usize];
    let mut stats = LimitStats {
        name: limit.name.clone(),
        is_shadow: limit.shadow,
        allowed: count(Event::Allowed),
        delayed: count(Event::Delayed),
        refused: count(Event::Refused),
        shadow_refused: count(Event::ShadowRefused),
        missing_key: count(Event::MissingKey),
        unheard: count(Event::Unheard),
        ..LimitStats::default()
    };
    let mut has_a_queue = limit.may_delay();
    match limit.kind {
        Kind::Rate if limit.is_unlimited => {}
        Kind::Rate => {
            let (count, seconds) = limit.tiers[0].quota.rate.per_whole_seconds();
            let (times, over) = counters
                .live
                .moved(limit, &stores.reports, now)
                .map_or((1, 1), |moved| moved.fraction(limit));
            stats.rate = Some(count as f64 / seconds as f64 * times as f64 / over as f64);
        }
        Kind::Concurrency(concurrency) => {
            let most = limit.tiers[0].rule.capacity();
            has_a_queue = concurrency.max_wait.is_some();
            stats.in_flight = Some(count(Event::Started).saturating_sub(count(Event::Ended)));
            stats.concurrency = match concurrency.auto_min {
                None => Some(most),
                Some(min) => limit.key.is_empty().then(|| {
                    let shared = loaded.planned(position as u32, 0, Role::Own, &[], 0);
                    counters.live.with_auto(shared.key, now, |auto| auto.limit(min, most))
                }),
            };
        }
        Kind::Breaker(_) => stats.open_breakers = Some(counters.live.open_breakers(None)),
    }
    stats.queue = has_a_queue.then(|| {
        let in_line = count(Event::Queued).saturating_sub(count(Event::Unqueued));
        (
            in_line + tally.turns_to_come(None, now) as u64,
            tally.waits.get().map(Timings::read).unwrap_or_default(),
        )
    });
    stats
}
