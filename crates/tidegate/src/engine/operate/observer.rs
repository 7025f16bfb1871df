//! A look at each decision beside its request.

use std::time::Duration;

use super::CounterKey;
use crate::{
    Decision, Engine, Request, Verdict,
    engine::{
        Loaded,
        plan::{Denial, Keying},
    },
    policy::attributes::{Source, path},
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
    pub fn describe(&self, request: &Request<'_>) -> Description {
        let mut description = Description::default();
        describe(request, self, |_| true, &mut description);
        description
    }
}

impl Engine {
    /// Shows the [observer](crate::EngineBuilder::observer), if there is one, a decision on this request.
    #[inline]
    pub fn observe(&self, request: &Request<'_>, decision: &Decision) {
        self.observe_from(request, decision);
    }

    #[inline]
    pub(crate) fn observe_from(&self, source: &impl Source, decision: &Decision) {
        self.show(decision, &|description| describe(source, decision, |_| true, description));
    }

    #[inline]
    pub(in crate::engine) fn show(&self, decision: &Decision, describe: &dyn Fn(&mut Description)) {
        if let Some(observer) = &self.observer {
            let took = self
                .stores
                .clock
                .now()
                .saturating_sub(decision.began)
                .saturating_sub(decision.waited);
            observer.decided(&Decided {
                decision,
                took: Duration::from_micros(took),
                second: decision.began / tidegate_core::SECOND,
                describe,
            });
        }
    }
}

/// `is_own` says whether a limit and descriptor are the ones that this source reached.
pub(in crate::engine) fn describe(
    source: &impl Source,
    decision: &Decision,
    is_own: impl Fn((u32, u16)) -> bool,
    description: &mut Description,
) {
    let loaded: &Loaded = &decision.loaded;
    let shown = |text: &str| secrecy::shown(text, false).into_owned();
    let (mut path, mut ip) =
        (source.values("path").next().map(|target| path::split_target(&target).0.to_owned()), None);
    let _ = loaded.with_views(source, decision.began, |views| {
        let said = decision.applied.iter().chain(decision.shadowed.iter().flatten());
        let said = said.filter(|applied| is_own((applied.limit, applied.descriptor)));
        let banned = match decision.denial {
            Some(Denial::Banned { limit, .. }) => Some((limit, None)),
            _ => None,
        };
        for (limit, verdict) in
            said.map(|applied| (applied.limit, Some(Verdict(applied.outcome)))).chain(banned)
        {
            let by_address = || {
                let is_counted = loaded.policy.limits[limit as usize].counts_rejected_by_address;
                let address = loaded.policy.attributes.client_address(source);
                is_counted.then(|| loaded.key_of(limit, &views[0], Keying::ByAddress(address)))?
            };
            let key = views
                .iter()
                .find_map(|view| loaded.key_of(limit, view, Keying::Own))
                .or_else(by_address)
                .filter(|key| description.keys.iter().all(|(other, _)| other != key));
            description.keys.extend(key.map(|key| (key, verdict)));
        }
        ip = loaded.policy.attributes.address(&views[0]).map(|ip| ip.to_string());
        if let Some(path) = &mut path {
            loaded.policy.hide_captured_secrets(&views[0], path);
        }
    });
    description.method =
        description.method.take().or(source.values("method").next().as_deref().map(shown));
    let is_path_secret = loaded.policy.attributes.hides("path");
    let path = path.map(|path| secrecy::shown(&path, is_path_secret).into_owned());
    description.path = description.path.take().or(path);
    description.ip = description.ip.take().or(ip);
}
