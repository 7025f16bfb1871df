//! The settings that say how a fleet shares a limit.

use tidegate_core::Algorithm;

use crate::{
    document::Problem,
    policy::{
        limit::{Concurrency, Kind, Sharing, Tier},
        spec::{LimitSpec, SyncMode},
    },
};

/// One for each hash tag. More would spread no further, and a refusal may have to try them all.
const MAX_SHARDS: u64 = 32;

pub(super) fn sharing(spec: &LimitSpec, kind: Kind, tiers: &[Tier]) -> Result<Sharing, Problem> {
    let sync = match kind {
        Kind::Breaker(_) | Kind::Concurrency(Concurrency { auto_min: Some(_), .. }) => {
            SyncMode::Local
        }
        _ => spec.sync.as_deref().copied().unwrap_or_default(),
    };
    if let (Some(written), Some(Tier { quota, .. })) =
        (spec.sync.as_ref().filter(|_| sync == SyncMode::Lease), tiers.first())
    {
        if !matches!(quota.algorithm(), Algorithm::TokenBucket | Algorithm::FixedWindow) {
            let what = if spec.rate.is_some() { quota.algorithm().name() } else { "permit" };
            let problem = written.problem(format!("a {what} cannot be leased"));
            return Err(problem.fix("use a token_bucket or fixed_window, or `sync: exact`"));
        }
        if quota.queue.or(quota.max_wait).is_some() {
            let problem = written
                .problem("a lease is paid in advance, so it cannot go into debt for a queue");
            return Err(problem.fix("remove `queue` and `max_wait`, or use `sync: exact`"));
        }
    }
    if let Some(headroom) = spec.headroom.as_ref().filter(|_| sync != SyncMode::Local) {
        return Err(headroom
            .problem("`headroom` is added to a node's own share")
            .fix("set `sync: local`, or remove it"));
    }
    let about_redis = spec
        .shards
        .as_ref()
        .map(|at| at.span.clone())
        .or(spec.on_store_error.as_ref().map(|at| at.span.clone()));
    if let Some(span) = about_redis.filter(|_| sync == SyncMode::Local) {
        return Err(Problem::new(span, "with `sync: local` this limit never calls Redis")
            .fix("remove this setting"));
    }

    let shards = spec.shards.as_ref().map(|written| {
        let smallest =
            tiers.iter().map(|tier| tier.rule.capacity()).filter(|&capacity| capacity > 0).min();
        let most = smallest.unwrap_or(MAX_SHARDS).min(MAX_SHARDS);
        Some(written.count()?).filter(|shards| (1..=most).contains(shards)).ok_or_else(|| {
            written.problem("`shards` is out of range").fix(format!(
                "use a number from 1 to {most}; each shard needs some of the burst or count"
            ))
        })
    });
    Ok(Sharing {
        sync,
        headroom: spec.headroom.as_ref().map_or(Ok(0), |written| written.millionths(10))?,
        shards: shards.unwrap_or(Ok(1))?,
        on_store_error: spec.on_store_error.as_deref().copied().unwrap_or_default(),
    })
}
