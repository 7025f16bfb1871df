//! What a replay found. `--json` prints this as it is, and the other forms are drawn from it.

use std::{cmp::Reverse, fmt};

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::{
    Candidate, caveats,
    census::{Client, Named},
    run::{Run, Tally},
    timeline::{Counts, Timeline},
};
use crate::logs::{Reading, Skipped};

#[derive(Serialize)]
pub(crate) struct Report {
    pub(super) policy: String,
    pub(super) logs: Vec<String>,
    pub(super) from: Time,
    pub(super) to: Time,
    #[serde(flatten)]
    pub(super) counts: Counts,
    pub(super) allowed: u64,
    pub(super) skipped_lines: u64,
    pub(super) first_skipped: Vec<Skipped>,
    pub(super) notes: Vec<String>,
    pub(super) limits: Vec<Limit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) against: Option<Against>,
    pub(super) step_seconds: u64,
    pub(super) timeline: Vec<Step>,
}

#[derive(Serialize)]
pub(super) struct Limit {
    pub(super) name: String,
    pub(super) admits: String,
    /// Its figures are what it would have done.
    pub(super) shadow: bool,
    pub(super) not_exercised: Option<String>,
    pub(super) notes: Vec<String>,
    pub(super) requests: u64,
    pub(super) refused: u64,
    pub(super) delayed: u64,
    pub(super) longest_delay_ms: u64,
    pub(super) first: Option<Time>,
    pub(super) last: Option<Time>,
    /// `None` for a limit without a key.
    pub(super) clients: Option<u64>,
    pub(super) clients_refused: u64,
    pub(super) clients_delayed: u64,
    pub(super) clients_are_estimated: bool,
    pub(super) top_clients: Vec<ListedClient>,
    pub(super) highest_peaks: Vec<ListedClient>,
    pub(super) peaks: Vec<Peak>,
    pub(super) timeline: Vec<Step>,
}

#[derive(Serialize)]
pub(super) struct ListedClient {
    pub(super) client: String,
    pub(super) requests: Option<u32>,
    pub(super) refused: u64,
    pub(super) delayed: u64,
    pub(super) peak: Option<u32>,
    pub(super) allowance: Option<u32>,
    pub(super) first: Option<Time>,
    pub(super) last: Option<Time>,
}

/// So many clients asked for `peak` in their busiest period, where their rate gives `allowance`.
#[derive(Serialize)]
pub(super) struct Peak {
    pub(super) peak: u32,
    pub(super) allowance: u32,
    pub(super) clients: u64,
}

#[derive(Serialize)]
pub(super) struct Step {
    pub(super) time: Time,
    #[serde(flatten)]
    pub(super) counts: Counts,
}

#[derive(Serialize)]
pub(super) struct Against {
    pub(super) policy: String,
    pub(super) refused: u64,
    pub(super) newly_refused: Change,
    pub(super) no_longer_refused: Change,
    pub(super) clients_are_estimated: bool,
}

#[derive(Serialize)]
pub(super) struct Change {
    pub(super) requests: u64,
    /// Those that the other policy never refuses.
    pub(super) clients: u64,
    /// By how much their refusals change.
    pub(super) top_clients: Vec<ChangedClient>,
}

#[derive(Serialize)]
pub(super) struct ChangedClient {
    pub(super) client: String,
    pub(super) refused_before: u64,
    pub(super) refused_after: u64,
}

/// Microseconds from the Unix epoch.
#[derive(Clone, Copy)]
pub(super) struct Time(pub(super) u64);

impl Time {
    pub(super) fn stamp(self) -> Timestamp {
        Timestamp::from_microsecond(self.0 as i64).unwrap_or_default()
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&self.stamp())
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stamp().strftime("%Y-%m-%d %H:%M:%S").fmt(out)
    }
}

impl Report {
    pub(super) fn new(
        candidate: &Candidate,
        logs: Vec<String>,
        run: Run<'_>,
        reading: Reading,
        top: usize,
    ) -> Self {
        let (policy, stats, step_seconds) =
            (&candidate.policy, run.engine().stats().limits, run.timeline.seconds());
        let mut tallies = run.tallies.into_iter();
        let mut limits = Vec::new();
        for ((needs, stats), tally) in run.needs.iter().zip(&stats).zip(&mut tallies) {
            let (not_exercised, notes) = caveats::of_limit(needs, stats, &reading);
            let admits = policy.summary_of(&needs.name).unwrap_or_default();
            let limit = Limit::new(&needs.name, admits, needs.is_keyed, tally, step_seconds, top);
            limits.push(Limit { shadow: needs.is_shadow, not_exercised, notes, ..limit });
        }
        let denied = tallies.filter(|deny| deny.counts.refused > 0);
        limits.extend(denied.map(|deny| {
            Limit::new("deny", "Refused with 403.".into(), false, deny, step_seconds, top)
        }));
        Self {
            policy: candidate.name.clone(),
            logs,
            from: Time(run.span.0),
            to: Time(run.span.1),
            counts: run.totals,
            allowed: run.totals.requests - run.totals.refused,
            notes: caveats::of_log(policy, &reading, run.malformed),
            skipped_lines: reading.skipped_lines,
            first_skipped: reading.first_skipped,
            limits,
            against: None,
            step_seconds,
            timeline: steps(run.timeline, step_seconds),
        }
    }

    /// Whether the log put any limit that is enforced to the test.
    pub(crate) fn tries_anything(&self) -> bool {
        self.limits.iter().any(|limit| limit.not_exercised.is_none() && !limit.shadow)
    }

    /// Of all requests: those refused, and those newly refused.
    pub(crate) fn shares(&self) -> (f64, f64) {
        let newly = self.against.as_ref().map_or(0, |against| against.newly_refused.requests);
        let share = |count| count as f64 / self.counts.requests as f64;
        (share(self.counts.refused), share(newly))
    }
}

impl Limit {
    fn new(
        name: &str,
        admits: String,
        is_keyed: bool,
        tally: Tally,
        step_seconds: u64,
        top: usize,
    ) -> Self {
        let censuses = [&tally.keys, &tally.addresses];
        let count = |holds: fn((u64, u64)) -> bool| {
            censuses.iter().map(|census| census.count_harmed(holds)).sum()
        };
        let mut named: Vec<_> = censuses.iter().flat_map(|census| census.named()).collect();
        named.sort_unstable_by_key(|(client, named)| (Reverse(client.harm()), &named.name));
        let harmed = named.iter().take_while(|(client, _)| client.harm() != (0, 0));
        let top_clients = harmed.take(top).map(ListedClient::new).collect();
        named.retain(|(client, _)| client.peak > 0);
        named.sort_by(|(one, _), (other, _)| {
            load(other.peak, other.allowed).total_cmp(&load(one.peak, one.allowed))
        });
        let peak = |((peak, allowance), clients)| Peak { peak, allowance, clients };
        Self {
            name: name.to_owned(),
            admits,
            shadow: false,
            not_exercised: None,
            notes: Vec::new(),
            requests: tally.counts.requests,
            refused: tally.counts.refused,
            delayed: tally.counts.delayed,
            longest_delay_ms: crate::text::whole_millis(tally.longest_wait),
            first: tally.harmed_between.map(|(first, _)| Time(first)),
            last: tally.harmed_between.map(|(_, last)| Time(last)),
            clients: is_keyed.then(|| tally.keys.count() + tally.addresses.count()),
            clients_refused: count(|(refused, _)| refused > 0),
            clients_delayed: count(|(_, delayed)| delayed > 0),
            clients_are_estimated: censuses.iter().any(|census| census.is_estimate()),
            top_clients,
            highest_peaks: named.iter().take(top).map(ListedClient::new).collect(),
            peaks: tally.keys.peaks().into_iter().map(peak).collect(),
            timeline: steps(tally.timeline, step_seconds),
        }
    }
}

impl ListedClient {
    fn new((client, named): &(&Client, &Named)) -> Self {
        let has_peak = client.peak > 0;
        Self {
            client: named.name.to_string(),
            requests: (client.requests > 0).then_some(client.requests),
            refused: named.refused,
            delayed: named.delayed,
            peak: has_peak.then_some(client.peak),
            allowance: has_peak.then_some(client.allowed),
            first: named.harmed_between.map(|(first, _)| Time(first)),
            last: named.harmed_between.map(|(_, last)| Time(last)),
        }
    }
}

/// A peak as a multiple of its allowance.
pub(super) fn load(peak: u32, allowance: u32) -> f64 {
    f64::from(peak) / f64::from(allowance.max(1))
}

fn steps(timeline: Timeline, seconds: u64) -> Vec<Step> {
    timeline.in_steps_of(seconds).map(|(time, counts)| Step { time: Time(time), counts }).collect()
}
