//! Logs through a policy: the real engine, on the logs' own time.
//!
//! entries → `run` (one for each policy) → `census`, `timeline`, `comparison` → `report` → `terminal`, `html`.

mod caveats;
mod census;
mod comparison;
pub(crate) mod html;
mod leaders;
mod plots;
mod report;
mod run;
pub(crate) mod suggest;
pub(crate) mod terminal;
mod timeline;
mod wording;

use anyhow::Context;
use tidegate::Policy;

use crate::logs::Logs;
use comparison::{Comparison, Side};
pub(crate) use report::Report;
use run::Run;

/// A policy, with what to call it.
pub(crate) struct Candidate {
    pub(crate) name: String,
    pub(crate) policy: Policy,
}

/// `top` is how many clients to name in each list.
pub(crate) fn replay(
    logs: &Logs<'_>,
    new: &Candidate,
    old: Option<&Candidate>,
    top: usize,
) -> anyhow::Result<Report> {
    let policies = || [Some(new), old].into_iter().flatten().map(|candidate| &candidate.policy);
    let names: std::collections::BTreeSet<_> = policies().flat_map(Policy::inputs).collect();
    let names = Vec::from_iter(names);
    let mut awaits_token = names.iter().position(|name| name == "header.authorization");
    let by_start = policies().flat_map(Policy::needs).any(|limit| limit.counts_running);

    let (mut runs, mut comparison) = (Vec::new(), old.map(|_| Comparison::default()));
    let reading = logs.read(&names, by_start, |entry| {
        // A limit that warms up does so from the first request.
        if runs.is_empty() {
            runs = policies()
                .map(|policy| Run::new(policy, &names, entry.time))
                .collect::<Result<_, _>>()?;
        }
        // A log without tokens needs no keys, and so no network.
        if awaits_token.take_if(|at| entry.attribute(*at).is_some()).is_some() {
            policies()
                .filter_map(Policy::remote_keys)
                .try_for_each(crate::server::fetch_keys_once)?;
        }
        let request = entry.request(&names);
        for (run, side) in runs.iter_mut().zip([Side::New, Side::Old]) {
            run.send(entry, &request, &mut |fate| {
                comparison.iter_mut().for_each(|both| both.note(side, &fate))
            });
        }
        Ok(())
    })?;
    for (run, side) in runs.iter_mut().zip([Side::New, Side::Old]) {
        run.finish(&mut |fate| comparison.iter_mut().for_each(|both| both.note(side, &fate)));
    }

    let against = old.zip(comparison).zip(runs.get(1));
    let against = against
        .map(|((old, comparison), run)| comparison.report(&old.name, run.totals.refused, top));
    let run = runs.into_iter().next().context("there are no requests")?;
    Ok(Report { against, ..Report::new(new, logs.names(), run, reading, top) })
}
