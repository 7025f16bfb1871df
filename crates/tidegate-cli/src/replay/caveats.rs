//! What a log cannot say about a policy.

use tidegate::{Policy, operate::LimitStats, policy::Needs};

use crate::{logs::Reading, text::counted};

/// Why the log says nothing about a limit, if it does not; and what else to know of its figures.
pub(super) fn of_limit(
    limit: &Needs,
    stats: &LimitStats,
    reading: &Reading,
) -> (Option<String>, Vec<String>) {
    let is_absent =
        |sources: &[String]| !sources.iter().any(|source| reading.seen.contains(source));
    let absent = limit.inputs.iter().filter(|input| is_absent(&input.sources));
    let mut notes: Vec<_> = absent
        .map(|input| match &input.sources[1..] {
            [] => format!("the log has no {}", input.attribute),
            sources => format!(
                "the log has no {}, which {} comes from",
                sources.join(" or "),
                input.attribute
            ),
        })
        .collect();
    let cause = if limit.counts_running && !reading.has_durations {
        Some("no durations were read from the log; --log-format can place $request_time".into())
    } else if limit.reads_status && !reading.has_statuses {
        Some("the log has no statuses".into())
    } else if stats.allowed + stats.delayed + stats.refused + stats.shadow_refused > 0 {
        None
    } else if !notes.is_empty() {
        Some(std::mem::take(&mut notes).join("; "))
    } else if stats.missing_key > 0 {
        Some("none of the requests that match it has its key".into())
    } else {
        Some("no request matches it".into())
    };
    if cause.is_none() && stats.missing_key > 0 {
        notes.push(format!(
            "it skipped {} for want of its key",
            counted(stats.missing_key as usize, "request")
        ));
    }
    if cause.is_none() && limit.reads_more {
        notes.push(
            "it follows the backend, which a log shows only as it was without this policy".into(),
        );
    }
    (cause, notes)
}

pub(super) fn of_log(policy: &Policy, reading: &Reading, malformed: u64) -> Vec<String> {
    let forwarded = policy.forwarding_header().filter(|header| !reading.seen.contains(*header));
    let notes = [
        (!reading.has_fractions).then(|| {
            "The log has whole seconds, so the requests of one second arrive together. That overstates what a \
             small burst or a concurrency limit refuses."
                .to_owned()
        }),
        forwarded.map(|header| {
            format!("The policy trusts proxies, and the log has no {header}. A line's own address is its client.")
        }),
        (reading.garbled > 0).then(|| {
            format!("{} had no well-formed request, and counted by address alone.", counted(reading.garbled as usize, "line"))
        }),
        (malformed > 0).then(|| {
            format!("{} would get 400, for a cost or an address that is not one.", counted(malformed as usize, "request"))
        }),
    ];
    notes.into_iter().flatten().collect()
}
