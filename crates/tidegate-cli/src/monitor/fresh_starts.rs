//! Tells the operator when an edit of the policy has made a limit's usage start fresh.

use std::{
    collections::{HashSet, VecDeque},
    time::SystemTime,
};

use serde::Serialize;
use tidegate::{Engine, policy::LimitRecord};

use crate::json_lines::timestamp;

const MAX_KEPT: usize = 20;
const MAX_ABANDONED: usize = 1_000;

#[derive(Clone, Serialize)]
pub(crate) struct FreshStart {
    time: String,
    limit: String,
    reason: String,
}

#[derive(Default)]
pub(crate) struct FreshStarts {
    /// The limits whose counters the server has.
    pub(crate) known: Vec<LimitRecord>,
    /// The latest limits that edits have left behind. A later edit may come back to their counters.
    abandoned: Vec<LimitRecord>,
    /// The latest, for the dashboard.
    pub(crate) recent: VecDeque<FreshStart>,
}

/// Those of `limits` whose counters none of `others` counts on.
fn missing_from<'a>(limits: &'a [LimitRecord], others: &'a [LimitRecord]) -> Vec<&'a LimitRecord> {
    let counted: HashSet<_> = others.iter().map(LimitRecord::counters).collect();
    limits.iter().filter(|limit| !counted.contains(&limit.counters())).collect()
}

impl FreshStarts {
    /// Compares the policy in force with the last one. While it `is_partial`, Kubernetes resources are yet to
    /// join it, so the limits that it lacks are not forgotten.
    pub(crate) fn note_policy(&mut self, engine: &Engine, is_partial: bool) {
        let mut limits = engine.policy().limit_records(engine.nodes().is_some());
        if limits == self.known {
            return;
        }
        let known = std::mem::take(&mut self.known);
        let dropped = missing_from(&known, &limits);
        for limit in missing_from(&limits, &known) {
            let Some(reason) = limit.why_fresh(&dropped) else { continue };
            if self.abandoned.iter().any(|old| old.counters() == limit.counters()) {
                self.report_return(limit.name());
            } else {
                self.report(limit.name(), reason);
            }
        }
        self.abandoned.splice(..0, dropped.iter().copied().cloned());
        self.abandoned.truncate(MAX_ABANDONED);
        if is_partial {
            let is_absent = |old: &&LimitRecord| limits.iter().all(|new| new.name() != old.name());
            let absent: Vec<_> = dropped.into_iter().filter(is_absent).cloned().collect();
            limits.extend(absent);
        }
        self.known = limits;
    }

    fn report_return(&mut self, limit: &str) {
        tracing::warn!(
            "`{limit}` is back on its counters from before an earlier edit, without what was charged in between"
        );
        self.recent.retain(|earlier| earlier.limit != limit);
    }

    fn report(&mut self, limit: &str, reason: String) {
        tracing::warn!("the counters of `{limit}` start fresh: {reason}");
        self.recent.retain(|earlier| earlier.limit != limit);
        self.recent.truncate(MAX_KEPT - 1);
        #[expect(clippy::disallowed_methods, reason = "it is no decision")]
        let time = timestamp(SystemTime::now());
        self.recent.push_front(FreshStart { time, limit: limit.into(), reason });
    }
}
