//! A request's key in one limit: as bytes for the stores, and as text for people.

use std::{net::IpAddr, sync::Arc};

use crate::{
    Policy,
    key::{Parts, digest},
    policy::{
        attributes::{Read, View, value::Value},
        limit::Limit,
        matching::Candidates,
        spec::OnMissing,
    },
    queues::Tenant,
    snapshot::{BoundLimit, KeyIds, Snapshot},
};

/// Whoever samples keys does not keep a longer one.
const MAX_KEPT_BYTES: usize = 4 << 10;

/// How a limit finds a request's counter.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keying {
    Own,
    Preflight,
    /// The address stands in for each part of the key whose credential was rejected. Requests with
    /// no known address share a counter.
    ByAddress(Option<IpAddr>),
}

/// Fails with the position of the first absent part.
#[inline(always)]
pub(super) fn write_key(
    policy: &Policy,
    limit: &Limit,
    view: &View<'_>,
    keying: Keying,
    key: &mut Parts,
) -> Result<(), usize> {
    for (part, read) in limit.key.iter().enumerate() {
        if write_part(policy, view, read, key) {
            continue;
        }
        match keying {
            Keying::ByAddress(address) if view.is_rejected(read) => {
                write_address(policy, address, key)
            }
            _ => return Err(part),
        }
    }
    Ok(())
}

/// False if the attribute is absent.
#[inline(always)]
fn write_part(policy: &Policy, view: &View<'_>, read: &Read, key: &mut Parts) -> bool {
    let written = view.with(
        read,
        #[inline(always)]
        |found| {
            key.push_number(found.origin);
            found.value.write_key(policy.attributes.ipv6_prefix, key);
        },
    );
    written.is_some()
}

/// Requests that lack the attribute are one tenant together.
#[inline(never)]
pub(super) fn tenant_of(
    policy: &Policy,
    limit: &BoundLimit,
    view: &View<'_>,
    by_override: Option<usize>,
) -> Tenant {
    let (spec, mut name) = (&limit.state.spec, Parts::default());
    for read in &spec.fair_by {
        if !write_part(policy, view, read, &mut name) {
            name.push_number(u64::MAX);
        }
    }
    let weight =
        by_override.and_then(|at| spec.overrides[at].weight).unwrap_or(Tenant::USUAL_WEIGHT);
    Tenant { id: limit.fingerprint(&name.0).short(), weight }
}

#[cold]
pub(super) fn write_address(policy: &Policy, address: Option<IpAddr>, key: &mut Parts) {
    // This stands where a part's origin does, and is no attribute's origin.
    key.push_number(u64::MAX);
    match address {
        Some(ip) => Value::Ip(ip).write_key(policy.attributes.ipv6_prefix, key),
        None => key.push(&[]),
    }
}

#[inline(always)]
pub(super) fn first_override(limit: &Limit, view: &View<'_>) -> Option<usize> {
    if limit.overrides.is_empty() { None } else { search_overrides(limit, view) }
}

#[inline(never)]
fn search_overrides(limit: &Limit, view: &View<'_>) -> Option<usize> {
    let mut found = Candidates::new();
    let candidates = limit.override_index.candidates(std::slice::from_ref(view), &mut found).iter();
    candidates.map(|&at| at as usize).find(|&at| limit.overrides[at].selects.find(view).is_some())
}

/// One key of one limit. `Debug` and [`shown`](Self::shown) give away no credential.
#[derive(Clone)]
pub struct CounterKey {
    pub(crate) limit: Arc<Limit>,
    pub(crate) bytes: Box<[u8]>,
    /// The position of the policy's override that it fell under.
    pub(crate) by_override: Option<usize>,
    shown: String,
    tenant: Option<String>,
    ids: Arc<KeyIds>,
}

impl CounterKey {
    /// The limit's name.
    pub fn limit(&self) -> &str {
        &self.limit.name
    }

    /// For people: `user=ann`. Empty for a shared counter.
    pub fn shown(&self) -> &str {
        &self.shown
    }

    /// For a limit with `fair_by`, whose request it was found from: `account=acme`.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// Names it on every node, without its text. Nobody can work the key out from it.
    pub fn id(&self) -> String {
        self.ids.of(self.digest())
    }

    /// What the stores know it by. A guess at the key can be checked against this, so it is never shown.
    pub(crate) fn digest(&self) -> u128 {
        u128::from_be_bytes(digest(&self.bytes))
    }

    /// Whether what it has used is requests in flight, which a reset would lose count of.
    pub fn holds_permits(&self) -> bool {
        self.limit.concurrency().is_some()
    }

    /// Whether it is small enough to keep many of.
    #[doc(hidden)]
    pub fn is_small(&self) -> bool {
        self.bytes.len() <= MAX_KEPT_BYTES
    }

    /// The key of the preflights that lack a limit's own key.
    pub(crate) fn of_preflights(snapshot: &Snapshot, position: u32, ip: IpAddr) -> Self {
        let mut key = Parts::default();
        write_address(&snapshot.policy, Some(ip), &mut key);
        Self {
            limit: snapshot.limit(position).state.spec.clone(),
            bytes: key.0[..].into(),
            by_override: None,
            shown: format!("preflights from ip={}", snapshot.policy.attributes.show_address(ip)),
            tenant: None,
            ids: snapshot.key_ids.clone(),
        }
    }
}

impl PartialEq for CounterKey {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.limit.identity == other.limit.identity
    }
}

impl std::fmt::Debug for CounterKey {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("CounterKey").field(&self.limit.name).field(&self.shown).finish()
    }
}

/// `None` if a part of the key is absent, and the limit does not count such requests.
pub(crate) fn key_of(
    snapshot: &Snapshot,
    position: u32,
    view: &View<'_>,
    keying: Keying,
) -> Option<CounterKey> {
    let limit = snapshot.policy.written_limits().get(position as usize)?;
    let mut key = Parts::default();
    let shown = match write_key(&snapshot.policy, limit, view, keying, &mut key) {
        Ok(()) => show_key(&snapshot.policy, limit, view, keying, true),
        Err(_) if limit.on_missing == OnMissing::Shared => {
            key.0.clear();
            String::new()
        }
        Err(_) => return None,
    };
    let mut key = CounterKey {
        limit: limit.clone(),
        bytes: key.0[..].into(),
        by_override: first_override(limit, view),
        shown,
        tenant: limit
            .is_fair()
            .then(|| snapshot.policy.attributes.show_key(&limit.fair_by, view, true)),
        ids: snapshot.key_ids.clone(),
    };
    // The start of the id tells apart keys that are cut short alike.
    if let Some(cut) = key.shown.rfind('…') {
        key.shown.insert_str(cut + '…'.len_utf8(), &key.id()[..4]);
    }
    Some(key)
}

pub(crate) fn show_key(
    policy: &Policy,
    limit: &Limit,
    view: &View<'_>,
    keying: Keying,
    hides_secrets: bool,
) -> String {
    let present = policy.attributes.show_key(&limit.key, view, hides_secrets);
    if !limit.key.iter().any(|read| view.is_rejected(read)) {
        return present;
    }
    let stand_in = match keying {
        Keying::ByAddress(Some(ip)) => {
            format!("ip={} with a rejected credential", policy.attributes.show_address(ip))
        }
        _ => "all rejected credentials".to_owned(),
    };
    if present.is_empty() { stand_in } else { format!("{present}, {stand_in}") }
}
