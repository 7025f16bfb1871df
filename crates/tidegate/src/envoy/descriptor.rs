//! One descriptor of a call, and its attributes.

use std::{borrow::Cow, time::Duration};

use smallvec::SmallVec;

use crate::{
    policy::attributes::address::parse_address,
    request::{Peer, Reporting, Source, names},
};

/// One request within a [`Call`](super::Call): an ordered list of keys and values.
///
/// Its attributes are its entries by key; `domain`; `descriptor`, the keys joined by commas; and
/// `entry.1`, `entry.2` and so on, the values by position. `remote_address` is the peer, from which
/// `ip` comes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Descriptor<'a> {
    pub(super) entries: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    pub(super) cost: u64,
    pub(super) is_refund: bool,
    pub(super) limit: Option<(u32, Duration)>,
}

impl<'a> Descriptor<'a> {
    /// With a cost of 1.
    #[inline]
    pub fn new<T: Into<Cow<'a, str>>>(entries: impl IntoIterator<Item = (T, T)>) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self { entries, cost: 1, is_refund: false, limit: None }
    }

    /// Sets the cost, as [`Request::cost`](crate::Request::cost) does.
    #[inline]
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Gives the cost back instead of charging it. No counter goes below zero.
    pub fn refund(self) -> Self {
        Self { is_refund: true, ..self }
    }

    /// Counts it against `count` in each fixed `period`, in place of the policy's limits. The period is
    /// a second, a minute, an hour, or 1, 30 or 365 days.
    pub fn limit(self, count: u32, period: Duration) -> Self {
        Self { limit: Some((count, period)), ..self }
    }
}

pub(super) struct InDomain<'a> {
    pub(super) domain: &'a str,
    pub(super) descriptor: &'a Descriptor<'a>,
}

impl InDomain<'_> {
    #[inline]
    fn built_in(&self, name: &str) -> Option<Cow<'_, str>> {
        let entries = &self.descriptor.entries;
        Some(match (name, &entries[..]) {
            ("domain", _) => self.domain.into(),
            ("descriptor", [(only, _)]) => (&**only).into(),
            ("descriptor", _) => {
                entries.iter().map(|(key, _)| &**key).collect::<SmallVec<[_; 8]>>().join(",").into()
            }
            _ => {
                let position =
                    name.strip_prefix("entry.")?.parse::<usize>().ok()?.checked_sub(1)?;
                entries.get(position).map_or("", |(_, value)| value).into()
            }
        })
    }
}

impl Source for InDomain<'_> {
    #[inline]
    fn values<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = Cow<'a, str>> {
        let built_in = self.built_in(name);
        let entries = if built_in.is_some() { &[] } else { &self.descriptor.entries[..] };
        let named = entries.iter().filter(move |(key, _)| {
            key.len() == name.len() && (*key == name || names::canonical((**key).into()) == name)
        });
        built_in.into_iter().chain(named.map(|(_, value)| Cow::Borrowed(&**value)))
    }

    fn peer(&self) -> Option<Peer> {
        parse_address(&self.values("remote_address").next_back()?).map(Peer::Client)
    }

    fn cost(&self) -> u64 {
        self.descriptor.cost
    }

    fn reporting(&self) -> Reporting {
        Reporting::Never
    }
}
