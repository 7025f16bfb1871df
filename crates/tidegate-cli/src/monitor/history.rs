//! The last five minutes, second by second, so that the dashboard has a past when it is opened.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use serde::Serialize;
use tidegate::operate::{Distribution, Stats};

use super::Monitor;

const POINTS: usize = 300;
/// In each point. The busiest are kept.
const MAX_LIMITS: usize = 64;
/// In points. So a hot key's count is about that of the last minute.
const HALVE_KEYS_EVERY: u64 = 40;

#[derive(Clone, Serialize)]
pub(crate) struct Point {
    /// Counts from the server's start.
    second: u64,
    /// By status: 200, 429, 403, 503.
    requests: [u64; 4],
    backend_requests: u64,
    backend_errors: u64,
    p95_ms: Option<f64>,
    p99_ms: Option<f64>,
    /// Allowed, refused, and the least share that any key had left.
    limits: BTreeMap<String, (u64, u64, Option<f64>)>,
}

#[derive(Default)]
pub(crate) struct History {
    points: VecDeque<Point>,
    requests: [u64; 4],
    backend: [u64; 6],
    backend_latency: Distribution,
    limits: HashMap<String, (u64, u64)>,
}

impl History {
    /// How many each limit has refused, and allowed, in the last minute.
    pub(crate) fn activity(&self) -> HashMap<String, (u64, u64)> {
        let mut activity = HashMap::<_, (u64, u64)>::new();
        for (name, (allowed, refused, _)) in
            self.points.iter().rev().take(60).flat_map(|point| &point.limits)
        {
            let total = activity.entry(name.clone()).or_default();
            *total = (total.0 + refused, total.1 + allowed);
        }
        activity
    }

    pub(crate) fn after(&self, second: u64) -> Vec<Point> {
        self.points.iter().filter(|point| point.second > second).cloned().collect()
    }
}

fn growth<const N: usize>(before: &mut [u64; N], now: [u64; N]) -> [u64; N] {
    let before = std::mem::replace(before, now);
    std::array::from_fn(|nth| now[nth] - before[nth])
}

impl Monitor {
    /// Call it once a second.
    pub(crate) fn add_point(&self, stats: &Stats) {
        let (mut history, mut keys) = (self.history.lock(), self.keys.lock());
        let second = history.points.back().map_or(1, |last| last.second + 1);
        let totals = stats.limits.iter().map(|limit| {
            (
                limit.name.clone(),
                (limit.allowed + limit.delayed, limit.refused + limit.shadow_refused),
            )
        });
        let before = std::mem::replace(&mut history.limits, totals.collect());
        keys.retain(|name, _| history.limits.contains_key(name));
        let mut limits = Vec::new();
        for (name, (allowed, refused)) in &history.limits {
            let (was_allowed, was_refused) = before.get(name).copied().unwrap_or_default();
            let lowest = keys.get_mut(name).and_then(|keys| keys.lowest.take());
            let new =
                (allowed.saturating_sub(was_allowed), refused.saturating_sub(was_refused), lowest);
            limits.extend((new.0 + new.1 > 0).then(|| (name.clone(), new)));
        }
        for keys in keys.values_mut().filter(|_| second.is_multiple_of(HALVE_KEYS_EVERY)) {
            keys.heaviest.halve();
            keys.most_refused.halve();
        }
        drop(keys);
        limits.sort_by_key(|(_, (allowed, refused, _))| std::cmp::Reverse((*refused, *allowed)));

        let (backend, all) =
            (growth(&mut history.backend, self.backend.read()), self.backend_latency.read());
        let latency = all.since(&std::mem::replace(&mut history.backend_latency, all));
        let millis =
            |share| latency.quantile(share).map(|time: Duration| time.as_micros() as f64 / 1e3);
        let point = Point {
            second,
            requests: growth(&mut history.requests, self.requests.read()),
            backend_requests: backend.iter().sum(),
            backend_errors: backend[4] + backend[5],
            p95_ms: millis(0.95),
            p99_ms: millis(0.99),
            limits: limits.into_iter().take(MAX_LIMITS).collect(),
        };
        if history.points.len() == POINTS {
            history.points.pop_front();
        }
        history.points.push_back(point);
    }
}
