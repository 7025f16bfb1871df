//! The settings about who waits on a node, and in what order: `queue`, `max_wait`, `fair_by` and `weight`.

use tidegate_core::{Algorithm, MAX_COUNT, Micros, SECOND};

use super::{
    Compiler,
    flight::{is_set, number, optional, time},
    matcher::Scope,
};
use crate::{
    document::Problem,
    policy::{
        attributes::Read,
        limit::{Kind, QueueSettings, Tier},
        spec::{LimitSpec, OverrideSpec},
    },
};

const DEFAULT_MAX_WAIT: Micros = 5 * SECOND;

impl Compiler<'_> {
    pub(super) fn fair_by(&mut self, spec: &LimitSpec, scope: &Scope) -> Vec<Read> {
        let Some(names) = &spec.fair_by else { return Vec::new() };
        let is_in_key =
            |name: &str| spec.key.iter().flat_map(|key| &key.items).any(|part| part.value == name);
        if names.items.is_empty() {
            let problem = Problem::new(names.span.clone(), "`fair_by` is empty");
            self.problems.push(
                problem.fix("name the attribute that tells tenants apart, such as `account`"),
            );
        } else if names.items.iter().all(|name| is_in_key(name)) {
            let problem = Problem::new(
                names.span.clone(),
                "each tenant has a counter of its own, so there is nothing to share",
            );
            self.problems
                .push(problem.fix("take this attribute out of `key`, or remove `fair_by`"));
        }
        names.items.iter().map(|name| self.read(name, scope)).collect()
    }
}

/// `None` if no request waits on the node for this limit.
pub(super) fn queue(
    spec: &LimitSpec,
    kind: Kind,
    tiers: &[Tier],
) -> Result<Option<QueueSettings>, Problem> {
    if spec.fair_by.is_none() && !matches!(kind, Kind::Concurrency(_)) {
        return Ok(None);
    }
    let least = u64::from(spec.fair_by.is_some());
    let size = optional(&spec.queue, |queue| number(queue, least, MAX_COUNT))?;
    let max_wait = optional(&spec.max_wait, time)?;
    let is_implied = size.is_none() && max_wait.is_none();
    let queue = QueueSettings { size, max_wait: max_wait.unwrap_or(DEFAULT_MAX_WAIT), is_implied };
    let Some(fair_by) = &spec.fair_by else { return Ok((!is_implied).then_some(queue)) };

    let problem = |what: &str, fix: &str| Err(Problem::new(fair_by.span.clone(), what).fix(fix));
    if spec.ban.is_some() {
        return problem(
            "tenants share a counter, so one tenant's flood would get them all banned",
            "put `ban` on a limit that is keyed on the tenant",
        );
    }
    match (kind, tiers.first()) {
        (Kind::Concurrency(_), _) => Ok(Some(queue)),
        (Kind::Rate, Some(Tier { quota, rule })) if !spec.is_unlimited() => {
            if is_set(&spec.quota_mode) || is_set(&spec.charge_refused) {
                problem(
                    "`fair_by` does not go with `quota_mode` or `charge_refused`",
                    "remove one of them",
                )
            } else if quota.algorithm() == Algorithm::LeakyBucket {
                problem(
                    "a leaky bucket gives out its turns in order of arrival",
                    "remove `algorithm`, and write `burst: 1`",
                )
            } else if !rule.is_bucket() && quota.rate.period() > queue.max_wait {
                problem(
                    "a flood would use up this window long before others could wait for the next",
                    "write `algorithm: token_bucket`",
                )
            } else if (1..quota.rate.period().div_ceil(queue.max_wait))
                .contains(&quota.rate.count())
            {
                problem(
                    "tokens come further apart than a request may wait, so tenants cannot take turns",
                    "raise `max_wait`, or give each tenant a limit of its own",
                )
            } else {
                Ok(Some(queue))
            }
        }
        _ => problem(
            "`fair_by` shares a rate or a concurrency, and this limit has neither",
            "remove it",
        ),
    }
}

/// In thousandths.
pub(super) fn weight(limit: &LimitSpec, spec: &OverrideSpec) -> Result<Option<u32>, Problem> {
    if let Some(queue) = spec.queue.as_ref().filter(|_| limit.fair_by.is_some()) {
        return Err(queue
            .problem("with `fair_by`, all tenants share one queue")
            .fix("write `queue` on the limit itself"));
    }
    optional(&spec.weight, |written| {
        if limit.fair_by.is_none() {
            return Err(written
                .problem("`weight` is a tenant's share, and this limit has no tenants")
                .fix("add `fair_by` to the limit"));
        }
        if is_set(&spec.unlimited) {
            return Err(written
                .problem("`unlimited` leaves no use for a weight")
                .fix("keep one or the other"));
        }
        match written.trim().parse::<f64>() {
            Ok(weight) if (0.01..=1_000.0).contains(&weight) => Ok((weight * 1e3).round() as u32),
            _ => Err(written.problem("this is not a weight").fix("use a number from 0.01 to 1000")),
        }
    })
}
