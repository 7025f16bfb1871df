//! From the attributes that an operator gives to the keys that are meant, and no others.

use super::{ControlError, CounterKey};
use crate::{
    Engine, Request,
    policy::attributes::{Attributes, Derivation, Read, Source, View},
};

/// How well some attributes name a key, from best to worst.
#[derive(PartialEq, PartialOrd, Eq, Ord)]
enum Naming {
    Exact,
    /// Others may have the same row.
    ThroughTable,
    /// Each of these sources has a counter of its own for the value.
    OneOf(Vec<String>),
    /// It is the key of everyone who lacks one.
    ByDefault,
}

fn naming(read: &Read, attributes: &Attributes, view: &View<'_>, given: &Request<'_>) -> Naming {
    let attribute = &attributes.list[read.position];
    let Derivation::Defined { from, table, .. } = &attribute.derivation else {
        return Naming::Exact;
    };
    if given.values(&attribute.name).next().is_some() {
        return match (table, from.len()) {
            (None, 2..) => {
                Naming::OneOf(from.iter().map(|read| attributes.name(read).to_owned()).collect())
            }
            _ => Naming::Exact,
        };
    }
    let Some((source, found)) = from.iter().find_map(|read| Some((read, view.get(read)?))) else {
        return Naming::ByDefault;
    };
    let own = match table {
        None => Naming::Exact,
        Some(table) if table.get(&found.value).is_some() => Naming::ThroughTable,
        Some(_) => Naming::ByDefault,
    };
    own.max(naming(source, attributes, view, given))
}

impl Engine {
    /// The keys that these attributes name, whether or not each limit's `match` holds. With
    /// [`only`](Request::only), that limit's, and otherwise those of every limit that has a key.
    ///
    /// Naming one client must not reach a class of them. So a key that comes from a `default` is left out, and
    /// without `only`, so is one that comes from a table. If that leaves none, the error says what to name.
    pub fn keys_of(&self, request: &Request<'_>) -> Result<Vec<CounterKey>, ControlError> {
        let (loaded, now) = self.stores.current();
        let policy = &loaded.policy;
        let positions = match request.only {
            Some(name) => vec![
                *policy.position_of(name).map_err(|_| ControlError::UnknownLimit(name.into()))?,
            ],
            None => (0..)
                .zip(policy.written_limits())
                .filter(|(_, limit)| !limit.key.is_empty())
                .map(|(position, _)| position)
                .collect(),
        };
        // Requests that lack the key are meant only if no attribute was given at all.
        let is_bare = request.only.is_some() && request.attributes().next().is_none();
        let (mut keys, mut advice) = (Vec::new(), None);
        let look = loaded.with_views(request, now, |views| {
            for position in positions {
                let key = loaded.key_of(position, &views[0]);
                let Some(key) = key.filter(|key| is_bare || !key.bytes.is_empty()) else { continue };
                let parts = policy.limits[position as usize].key.iter().filter(|_| !key.bytes.is_empty());
                let worst = parts.map(|read| naming(read, &policy.attributes, &views[0], request)).max();
                let (limit, shown) = (key.limit(), key.shown());
                match worst.unwrap_or(Naming::Exact) {
                    Naming::Exact => keys.push(key),
                    Naming::ThroughTable if request.only.is_some() => keys.push(key),
                    Naming::OneOf(sources) => {
                        advice = Some(format!("in `{limit}` each source has its own counter, so name one: {}", sources.join(", ")));
                    }
                    Naming::ThroughTable | Naming::ByDefault => {
                        advice.get_or_insert(format!("in `{limit}` that is {shown}, which others may share; if you mean them all, name that"));
                    }
                }
            }
        });
        look.map_err(|error| ControlError::Invalid(error.to_string()))?;
        match advice {
            Some(advice) if keys.is_empty() => Err(ControlError::Invalid(advice)),
            _ => Ok(keys),
        }
    }
}
