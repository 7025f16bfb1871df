//! Whose traffic a request is.

use std::{ops::Range, sync::Arc};

use foldhash::HashMap;

/// The namespace that each host and Envoy domain has been given to.
#[derive(Default)]
pub(crate) struct Owners {
    /// `*.example.com` is kept as `.example.com`, and `*` as the empty text.
    pub(crate) by_host: HashMap<Box<str>, Box<str>>,
    pub(crate) by_domain: HashMap<Box<str>, Box<str>>,
}

/// No host's name is longer.
const MAX_HOST_BYTES: usize = 253;

impl Owners {
    /// A gateway's configuration sets the domain, and a client the host. So the domain comes first.
    pub(crate) fn find(&self, domain: Option<&str>, host: Option<&str>) -> Option<&str> {
        let host = host.unwrap_or_default();
        let parents = host
            .match_indices('.')
            .map(|(at, _)| &host[at..])
            .filter(|end| end.len() <= MAX_HOST_BYTES);
        let by_host = || {
            [host].into_iter().chain(parents).chain([""]).find_map(|name| self.by_host.get(name))
        };
        domain.and_then(|domain| self.by_domain.get(domain)).or_else(by_host).map(|owner| &**owner)
    }

    pub(crate) fn has_any(&self, namespace: &str) -> bool {
        self.by_host.values().chain(self.by_domain.values()).any(|owner| **owner == *namespace)
    }
}

/// Each namespace has attributes of its own, which are worked out for its traffic alone.
#[derive(Clone)]
pub(crate) struct Tenancy {
    pub(crate) owners: Arc<Owners>,
    /// Of the attribute that holds the owner's name. Those before it are everyone's.
    pub(crate) position: usize,
    pub(crate) attributes: HashMap<Box<str>, Range<usize>>,
}
