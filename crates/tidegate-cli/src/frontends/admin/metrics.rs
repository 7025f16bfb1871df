//! `GET /metrics`, in Prometheus's text format. No label holds a key.

use std::sync::atomic::Ordering::Relaxed;

use tidegate::operate::{LimitStats, RedisStats};

use super::{
    Admin,
    metrics_page::{Labels, Page, label},
};
use crate::{
    monitor::{BACKEND_CLASSES, REPORT_RESULTS, STATUSES},
    server::process_usage,
};

impl Page {
    fn limits(&mut self, limits: &[LimitStats]) {
        fn each<V>(
            limits: &[LimitStats],
            read: fn(&LimitStats) -> Option<V>,
        ) -> impl Iterator<Item = (Labels, V)> {
            limits.iter().filter_map(move |limit| Some((label("limit", &limit.name), read(limit)?)))
        }
        fn split<const N: usize>(
            limits: &[LimitStats],
            by: &'static str,
            read: fn(&LimitStats) -> [(&'static str, u64); N],
        ) -> impl Iterator<Item = (Labels, u64)> {
            let labels = move |limit: &LimitStats, part| {
                [label("limit", &limit.name), label(by, part)].concat()
            };
            limits.iter().flat_map(move |limit| {
                read(limit).map(|(part, count)| (labels(limit, part), count))
            })
        }
        let results = split(limits, "result", |one| {
            [
                ("allowed", one.allowed),
                ("delayed", one.delayed),
                ("refused", one.refused),
                ("shadow_refused", one.shadow_refused),
            ]
        });
        self.family(
            "tidegate_decisions_total",
            "What each limit said. A refusal counts only for those that refused.",
            results,
        );
        let reasons = split(limits, "reason", |one| {
            [("missing_key", one.missing_key), ("no_outcome", one.unheard)]
        });
        self.family(
            "tidegate_skipped_total",
            "Requests that a limit matched and could not count.",
            reasons,
        );
        self.family(
            "tidegate_shadow",
            "1 for a limit that is in shadow.",
            each(limits, |one| Some(one.is_shadow)),
        );
        self.family(
            "tidegate_rate_per_second",
            "The rate in force, before overrides.",
            each(limits, |one| one.rate),
        );
        self.family(
            "tidegate_concurrency_limit",
            "The concurrency in force, before overrides. For a keyed auto, the lowest among its keys.",
            each(limits, |one| one.concurrency),
        );
        self.family(
            "tidegate_in_flight",
            "Requests that hold a permit from this node.",
            each(limits, |one| one.in_flight),
        );
        self.family(
            "tidegate_queue_depth",
            "Requests that wait.",
            each(limits, |one| Some(one.queue?.0)),
        );
        self.histogram(
            "tidegate_queue_wait_seconds",
            "How long delayed requests waited.",
            each(limits, |one| Some(one.queue?.1)),
        );
        self.family(
            "tidegate_breakers_open",
            "A breaker's keys that are open or half-open.",
            each(limits, |one| one.open_breakers),
        );
    }

    fn redis(&mut self, redis: &RedisStats) {
        self.one("tidegate_redis_up", "0 while on_store_error is in force.", redis.error.is_none());
        self.one(
            "tidegate_redis_nodes",
            "The last known number of nodes in the fleet.",
            redis.nodes,
        );
        self.one(
            "tidegate_redis_unsettled_counters",
            "Counters with usage or refunds that Redis has yet to be told of.",
            redis.unsettled,
        );
        self.one(
            "tidegate_redis_errors_total",
            "Connections to Redis that failed or fell silent.",
            redis.errors,
        );
        self.histogram(
            "tidegate_redis_seconds",
            "From each write to Redis until its answer.",
            [(Labels::new(), redis.latency)],
        );
        let deciders =
            [("redis", redis.asked), ("local", redis.local), ("on_store_error", redis.failed)];
        self.family(
            "tidegate_redis_decisions_total",
            "Who made each decision.",
            deciders.map(|(by, count)| (label("decider", by), count)),
        );
    }
}

impl Admin {
    pub(super) fn metrics(&self) -> String {
        let (mut page, monitor, engine) = (Page::default(), &self.monitor, &self.engine);
        let (stats, memory) = (engine.stats(), engine.memory_usage());
        let statuses =
            STATUSES.map(|status| label("status", status)).into_iter().zip(monitor.requests.read());
        page.family(
            "tidegate_requests_total",
            "Requests, by the status of their decision.",
            statuses,
        );
        let latency = [(Labels::new(), monitor.latency.read())];
        page.histogram(
            "tidegate_decision_seconds",
            "The time to decide, apart from any queue.",
            latency,
        );
        page.limits(&stats.limits);
        if self.has_backend {
            let classes = BACKEND_CLASSES
                .map(|class| label("class", class))
                .into_iter()
                .zip(monitor.backend.read());
            page.family(
                "tidegate_backend_responses_total",
                "The proxy's backend's answers.",
                classes,
            );
            let latency = [(Labels::new(), monitor.backend_latency.read())];
            page.histogram(
                "tidegate_backend_seconds",
                "Until the backend began to answer.",
                latency,
            );
        }
        let ends = ["finished", "lapsed"].map(|end| label("end", end));
        page.family(
            "tidegate_tickets_total",
            "Tickets given to callers and gateways, by whether they were finished before their hold had passed.",
            ends.into_iter().zip(engine.tickets().finished_and_lapsed()),
        );
        let results = REPORT_RESULTS.map(|result| label("result", result));
        page.family(
            "tidegate_reports_total",
            "Datagrams in which a gateway says how a request ended.",
            results.into_iter().zip(monitor.reports.read()),
        );
        page.one(
            "tidegate_spoe_malformed_frames_total",
            "Frames on HAProxy's port that could not be read.",
            monitor.malformed_frames.load(Relaxed),
        );
        page.one("tidegate_keys", "Counters held in memory.", memory.keys);
        page.one("tidegate_memory_bytes", "What those take.", memory.bytes);
        page.one(
            "tidegate_evictions_total",
            "Counters in use that were dropped at the memory cap.",
            memory.evictions,
        );
        page.one(
            "tidegate_controls",
            "Operators' bans, overrides and shadows in force.",
            engine.admin().controls().len(),
        );
        page.one(
            "tidegate_state_save_failures_total",
            "Failed writes of the state file.",
            monitor.failed_saves.load(Relaxed),
        );
        page.one(
            "tidegate_log_lines_dropped_total",
            "Lines of the server's log that were dropped, as it was not being read.",
            crate::server::dropped_log_lines(),
        );
        if let Some(redis) = &stats.redis {
            page.redis(redis);
        }

        let version = label("version", format_args!("{:016x}", engine.policy().version()));
        page.family("tidegate_policy_info", "A digest of the policy in force.", [(version, true)]);
        page.one(
            "tidegate_reload_failures_total",
            "Reloads that failed.",
            monitor.failed_reloads.load(Relaxed),
        );
        page.one(
            "tidegate_reload_ok",
            "0 while the policy's file is not the one in force.",
            monitor.reload_error.lock().is_none(),
        );
        let tasks: usize =
            monitor.runtimes.lock().iter().map(|runtime| runtime.metrics().num_alive_tasks()).sum();
        page.one("tidegate_tasks", "One for each connection, and a few for upkeep.", tasks);
        if let Some(resources) = *monitor.resources.lock() {
            let counts = [(true, resources.accepted), (false, resources.rejected)];
            let series = counts.map(|(is_accepted, count)| (label("accepted", is_accepted), count));
            page.family("tidegate_kubernetes_resources", "RateLimitPolicy resources.", series);
            let help = "Tries to list or watch them that failed.";
            page.one("tidegate_kubernetes_errors_total", help, resources.watch_errors);
        }
        page.family(
            "tidegate_build_info",
            "The release.",
            [(label("version", env!("CARGO_PKG_VERSION")), true)],
        );
        let (cpu, resident) = process_usage();
        page.one("process_cpu_seconds_total", "User and system time.", cpu.as_secs_f64());
        page.family(
            "process_resident_memory_bytes",
            "Resident memory.",
            resident.map(|bytes| (Labels::new(), bytes)),
        );
        page.into_text()
    }
}
