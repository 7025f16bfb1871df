//! A look at each decision beside its request.

use std::time::Duration;

use super::Engine;
use crate::{
    Decision, Request, Verdict,
    plan::{CounterKey, Denial, Keying, Plan, Standing, key_of},
    policy::attributes::{View, path},
    request::Source,
    secrecy,
};

/// Is shown every decision of the layer and of calls, and any that is passed to [`Engine::observe`].
pub trait Observer: Send + Sync + 'static {
    /// It runs in the request's path. Counting is cheap; [describing](Decided::describe) is for a sample.
    fn decided(&self, decided: &Decided<'_>);
}

/// A decision that has just been made.
pub struct Decided<'a> {
    /// The decision.
    pub decision: &'a Decision,
    /// How long it took to make, apart from any wait in a queue.
    pub took: Duration,
    /// The Unix second in which it was asked for.
    pub second: u64,
    describe: &'a dyn Fn(&mut Description),
}

/// Who made a request, with no credential in it whole.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Description {
    /// The method, if it has one.
    pub method: Option<String>,
    /// The path, without its query.
    pub path: Option<String>,
    /// The client's address, if the policy reads it.
    pub ip: Option<String>,
    /// Its key in each limit that applied, and what that limit said. A ban gives no verdict.
    pub keys: Vec<(CounterKey, Option<Verdict>)>,
}

impl Decided<'_> {
    /// Reads the request again. It takes about a microsecond.
    pub fn describe(&self) -> Description {
        let mut description = Description::default();
        (self.describe)(&mut description);
        description
    }
}

impl Decision {
    /// Who made the request that this answers. It takes about a microsecond.
    #[doc(hidden)]
    pub fn describe(&self, request: &Request<'_>) -> Description {
        let mut description = Description::default();
        describe(request, self, |_| true, &mut description);
        description
    }
}

impl Engine {
    /// Shows the [observer](crate::EngineBuilder::observer), if there is one, a decision on this request.
    #[inline]
    #[doc(hidden)]
    pub fn observe(&self, request: &Request<'_>, decision: &Decision) {
        self.observe_from(request, decision);
    }

    #[inline]
    pub(crate) fn observe_from(&self, source: &impl Source, decision: &Decision) {
        self.show(decision, &|description| describe(source, decision, |_| true, description));
    }

    #[inline]
    pub(crate) fn show(&self, decision: &Decision, describe: &dyn Fn(&mut Description)) {
        if let Some(observer) = &self.observer {
            let took = self
                .node
                .clock()
                .now()
                .saturating_sub(decision.summary.began)
                .saturating_sub(decision.summary.waited);
            observer.decided(&Decided {
                decision,
                took: Duration::from_micros(took),
                second: decision.summary.began / tidegate_core::SECOND,
                describe,
            });
        }
    }
}

/// `is_own` says whether a limit and descriptor are the ones that this source reached.
pub(crate) fn describe(
    source: &impl Source,
    decision: &Decision,
    is_own: impl Fn((u32, u16)) -> bool,
    description: &mut Description,
) {
    let policy = decision.policy();
    let results =
        decision.results.all().iter().filter(|result| is_own((result.limit, result.descriptor)));
    let mut verdicts: Vec<_> =
        results.map(|result| (result.limit, Some(Verdict(result.outcome)))).collect();
    if let Some(Denial::Banned { limit, .. }) = decision.summary.denial {
        verdicts.push((limit, None));
    }

    let mut path =
        source.values("path").next().map(|target| path::split_target(&target).0.to_owned());
    let mut ip = None;
    // The request was planned once already, so this does not fail.
    let _ = Plan::trace(&decision.snapshot, source, decision.summary.began, |views, plan| {
        for (limit, verdict) in verdicts {
            if let Some(key) = traced_key(source, decision, views, plan, limit)
                && description.keys.iter().all(|(other, _)| *other != key)
            {
                description.keys.push((key, verdict));
            }
        }
        ip = policy.attributes.address(&views[0]).map(|ip| ip.to_string());
        if let Some(path) = &mut path {
            policy.hide_captured_secrets(&views[0], path);
        }
    });

    // In an Envoy call, the first descriptor that has each of these gives it.
    if description.method.is_none() {
        description.method = source
            .values("method")
            .next()
            .map(|method| secrecy::shown(&method, false).into_owned());
    }
    if description.path.is_none() {
        description.path =
            path.map(|path| secrecy::shown(&path, policy.attributes.hides("path")).into_owned());
    }
    description.ip = description.ip.take().or(ip);
}

fn traced_key(
    source: &impl Source,
    decision: &Decision,
    views: &[View<'_>],
    plan: &Plan<'_>,
    limit: u32,
) -> Option<CounterKey> {
    let note = plan.notes.iter().find(|note| note.limit == limit);
    let keying = note.map_or(Keying::Own, |note| note.keying);
    let key = views.iter().find_map(|view| key_of(&decision.snapshot, limit, view, keying));
    if key.is_none() && matches!(note?.standing, Standing::Preflight) {
        let ip = decision.policy().attributes.client_address(source)?;
        return Some(CounterKey::of_preflights(&decision.snapshot, limit, ip));
    }
    key
}
