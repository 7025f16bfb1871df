//! From the attributes that an operator gives to the keys that are meant, and no others.

use tidegate_core::Micros;

use super::{Admin, ControlError};
use crate::{
    Request,
    plan::{CounterKey, Keying, key_of},
    policy::attributes::{Attributes, Derivation, Read, View, Views},
    request::Source,
    snapshot::Snapshot,
};

/// How well some attributes name a key, from best to worst.
#[derive(PartialEq, PartialOrd, Eq, Ord)]
enum Naming {
    Exact,
    /// Others may have the same row.
    ThroughTable,
    /// It is the key of everyone who lacks one.
    ByDefault,
}

fn naming(read: &Read, attributes: &Attributes, view: &View<'_>, given: &Request<'_>) -> Naming {
    let attribute = &attributes.list[read.position];
    let Derivation::Defined { from, table, .. } = &attribute.derivation else {
        return Naming::Exact;
    };
    if given.values(&attribute.name).next().is_some() {
        return Naming::Exact;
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

/// Each source in a `from` list has its own counter for a value, and the attribute's own name reaches only the
/// first's. These are the same attributes, once with each of the other sources in that name's place.
fn by_other_sources<'a>(
    read: &Read,
    attributes: &'a Attributes,
    given: &'a Request<'_>,
) -> Vec<Request<'a>> {
    let attribute = &attributes.list[read.position];
    let Derivation::Defined { from, table: None, .. } = &attribute.derivation else {
        return Vec::new();
    };
    let renamed = |source| {
        let rename = |name| if name == attribute.name { attributes.name(source) } else { name };
        given.attributes().map(|(name, value)| (rename(name), value)).collect()
    };
    let is_given = given.attributes().any(|(name, _)| name == attribute.name);
    from.iter().skip(1).filter(|_| is_given).map(renamed).collect()
}

/// Whether it ends as a key that is shown cut short does, in `…` and the start of its id.
fn is_masked(value: &str) -> bool {
    let id = value.rsplit_once('…').and_then(|(_, after)| after.get(..4));
    id.is_some_and(|id| id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// The counter of the rejected credentials from the `ip` that is given.
fn key_by_address(
    snapshot: &Snapshot,
    position: u32,
    given: &Request<'_>,
    now: Micros,
) -> Option<CounterKey> {
    let (limit, attributes) =
        (&snapshot.policy.limits[position as usize], &snapshot.policy.attributes);
    if !limit.counts_rejected_by_address {
        return None;
    }
    let keying = Keying::ByAddress(Some(attributes.client_address(given)?));
    let (given, mut views) = (given.clone().only(&limit.name), Views::default());
    attributes.resolve(&given, now, &mut views).ok()?;
    for read in limit.key.iter().filter(|read| attributes.of(read).may_be_rejected) {
        views[0].reject(read);
    }
    key_of(snapshot, position, &views[0], keying)
}

/// The key that the attributes give in one limit, and how well they name it.
fn named_key(
    snapshot: &Snapshot,
    position: u32,
    given: &Request<'_>,
    now: Micros,
) -> Result<Option<(CounterKey, Naming)>, ControlError> {
    let (limit, attributes) =
        (&snapshot.policy.limits[position as usize], &snapshot.policy.attributes);
    let (request, mut views) =
        (Request::from_iter(given.attributes()).only(&limit.name), Views::default());
    attributes
        .resolve(&request, now, &mut views)
        .map_err(|error| ControlError::Invalid(error.to_string()))?;
    let Some(key) = key_of(snapshot, position, &views[0], Keying::Own) else { return Ok(None) };
    if key.bytes.is_empty() {
        // The counter that requests share is meant only if the limit was named, and no attribute was.
        let is_meant = given.only.is_some() && given.attributes().next().is_none();
        return Ok(is_meant.then_some((key, Naming::Exact)));
    }
    let worst = limit.key.iter().map(|read| naming(read, attributes, &views[0], given)).max();
    Ok(Some((key, worst.unwrap_or(Naming::Exact))))
}

impl Admin<'_> {
    /// The keys that these attributes name, whether or not each limit's `match` holds. With
    /// [`only`](Request::only), that limit's, and otherwise those of every limit that has a key.
    ///
    /// Naming one client must not reach a class of them. So a key that comes from a `default` is left out, and
    /// without `only`, so is one that comes from a table. If that leaves none, the error says what to name.
    pub fn keys_of(self, request: &Request<'_>) -> Result<Vec<CounterKey>, ControlError> {
        if let Some((name, _)) = request.attributes().find(|(_, value)| is_masked(value)) {
            return Err(ControlError::Invalid(format!(
                "that `{name}` is a hidden value, cut short; give all of it, or --limit and --key-id"
            )));
        }
        let (snapshot, now) = (self.0.node.snapshot.load_full(), self.0.node.clock().now());
        let policy = &snapshot.policy;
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
        let worst_allowed =
            if request.only.is_some() { Naming::ThroughTable } else { Naming::Exact };
        let (mut keys, mut advice) = (Vec::new(), None);
        for &position in &positions {
            let limit = &policy.limits[position as usize];
            let Some((key, naming)) = named_key(&snapshot, position, request, now)? else {
                continue;
            };
            if naming > worst_allowed {
                let (limit, shown) = (key.limit(), key.shown());
                advice.get_or_insert(format!(
                    "in `{limit}` that is {shown}, which others may share; if you mean them all, name that"
                ));
                continue;
            }
            keys.push(key);
            let others = limit
                .key
                .iter()
                .flat_map(|read| by_other_sources(read, &policy.attributes, request));
            // A value that a source cannot have, such as a name for `ip`, has no counter there.
            for key in others.flat_map(|other| self.keys_of(&other.only(&limit.name))).flatten() {
                if !keys.contains(&key) {
                    keys.push(key);
                }
            }
        }
        if keys.is_empty() {
            keys.extend(
                positions.iter().filter_map(|&at| key_by_address(&snapshot, at, request, now)),
            );
        }
        match advice {
            Some(advice) if keys.is_empty() => Err(ControlError::Invalid(advice)),
            _ => Ok(keys),
        }
    }
}
