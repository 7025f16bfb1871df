//! What is done by the clock: reclaiming memory, the dashboard's history, and a few words in the log.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tidegate::Engine;

use crate::monitor::Monitor;

pub(super) async fn run(engine: Arc<Engine>, monitor: Arc<Monitor>) {
    let (mut said_unheard, mut shadow_refusals) = (HashSet::new(), HashMap::new());
    // For each limit, in how many checks in a row its `adapt` has had no signal.
    let mut without_signal = HashMap::<String, u32>::new();
    let mut tenths = tokio::time::interval(Duration::from_millis(100));
    tenths.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    for second in 1u64.. {
        for _ in 0..10 {
            tenths.tick().await;
            engine.reclaim();
        }
        // Growing tables leave behind more than they hold, and the allocator would keep it for as long as it is idle.
        mimalloc::collect(true);
        let stats = engine.stats();
        monitor.add_point(&stats);
        let [finished, lapsed] = engine.tickets().finished_and_lapsed();
        if second.is_multiple_of(60) && finished == 0 && lapsed > 0 {
            tracing::warn!(
                "{lapsed} tickets have lapsed, and none has been finished. If a gateway took them, its reports do not arrive"
            );
        }
        for limit in stats.limits.iter().filter(|_| second.is_multiple_of(5)) {
            let name = &limit.name;
            if limit.unheard > 0 && said_unheard.insert(name.clone()) {
                tracing::warn!(
                    "`{name}` cannot be enforced on requests from a gateway that does not report how they end, or what they cost. Use the files under deploy/"
                );
            }
            let checks = without_signal.entry(name.clone()).or_default();
            *checks = if limit.lacks_signal { checks.saturating_add(1) } else { 0 };
            // The first check may come while the first requests are still running.
            if *checks == 2 {
                tracing::warn!(
                    "`{name}` stays at its full rate, as its `adapt` has no signal to read. Have the backend post to /v1/signals, or report how requests end"
                );
            }
            let before = shadow_refusals.insert(name.clone(), limit.shadow_refused).unwrap_or(0);
            if let count @ 1.. = limit.shadow_refused.saturating_sub(before) {
                tracing::info!(
                    "shadow limit `{name}` would have refused {count} requests in the last 5s"
                );
            }
        }
    }
}
