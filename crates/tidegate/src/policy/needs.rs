//! What a limit has to be told of a request, for whoever has only a record of it.

use std::collections::BTreeSet;

use super::{
    Policy,
    attributes::{Attributes, Derivation, Read},
    limit::{Cost, Kind, Limit},
    matching::AnyOf,
};

/// What one limit reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// The limit's name.
    pub name: String,
    /// It only counts.
    pub is_shadow: bool,
    /// It has a counter for each key, and not one for everyone.
    pub is_keyed: bool,
    /// It counts the requests that are running at once.
    pub counts_running: bool,
    /// It acts on the status that requests end with.
    pub reads_status: bool,
    /// It acts on something else from after the request was admitted: its real cost, or the backend's state.
    pub reads_more: bool,
    /// The attributes in its key, conditions and cost.
    pub inputs: Vec<Input>,
}

/// An attribute, and where it can come from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub attribute: String,
    /// A request has it only if it gives one of these. Its own name is the first, and what it is in the end
    /// derived from comes later.
    pub sources: Vec<String>,
}

impl Policy {
    /// For each limit, in the order of the file.
    #[doc(hidden)]
    pub fn needs(&self) -> Vec<Needs> {
        let needs = |limit: &Limit| {
            let positions: BTreeSet<_> = limit.reads().map(|read| read.position).collect();
            let input = |position: usize| Input {
                attribute: self.attributes.list[position].name.clone(),
                sources: self.attributes.sources(position),
            };
            Needs {
                name: limit.name.clone(),
                is_shadow: limit.shadow,
                is_keyed: !limit.key.is_empty(),
                counts_running: matches!(limit.kind, Kind::Concurrency(_)),
                reads_status: limit.count.is_some() || matches!(limit.kind, Kind::Breaker(_)),
                reads_more: limit.settle_from.is_some()
                    || limit.adapt.is_some()
                    || limit.auto_min().is_some(),
                inputs: positions.into_iter().map(input).collect(),
            }
        };
        self.written_limits().iter().map(|limit| needs(limit)).collect()
    }

    /// Every name under which a request can give the policy something that it reads.
    #[doc(hidden)]
    pub fn inputs(&self) -> BTreeSet<String> {
        let own =
            self.attributes.list.iter().flat_map(|one| [Some(&*one.name), one.within()]).flatten();
        own.chain(self.forwarding_header()).map(str::to_owned).collect()
    }
}

impl super::attributes::Attribute {
    /// The attribute that this one is a part of.
    fn within(&self) -> Option<&'static str> {
        match self.derivation {
            Derivation::ExactPath | Derivation::Query(_) => Some("path"),
            Derivation::Cookie(_) => Some("header.cookie"),
            Derivation::Bearer | Derivation::Claim(_) => Some("header.authorization"),
            _ => self.name.starts_with("path.").then_some("path"),
        }
    }
}

impl Attributes {
    fn sources(&self, position: usize) -> Vec<String> {
        let (mut positions, mut names, mut next) = (vec![position], Vec::new(), 0);
        while let Some(attribute) = positions.get(next).map(|&at| &self.list[at]) {
            names.extend(
                [Some(&*attribute.name), attribute.within()]
                    .into_iter()
                    .flatten()
                    .map(str::to_owned),
            );
            if let Derivation::Defined { from, .. } = &attribute.derivation {
                for read in from {
                    positions
                        .extend((!positions.contains(&read.position)).then_some(read.position));
                }
            }
            next += 1;
        }
        names
    }
}

impl Limit {
    fn reads(&self) -> impl Iterator<Item = &Read> {
        let overrides = self.overrides.iter().map(|special| &special.selects);
        let lists = [&self.selects, &self.except].into_iter().chain(overrides);
        let lists = lists.chain(self.reserve.iter().map(|reserve| &reserve.selects));
        let conditions =
            lists.flat_map(|list: &AnyOf| &list.matchers).flat_map(|matcher| &matcher.0);
        let cost = if let Cost::Attribute(read) = &self.cost { Some(read) } else { None };
        self.key
            .iter()
            .chain(conditions.map(|condition| &condition.read))
            .chain(cost)
            .chain(&self.fair_by)
    }
}
