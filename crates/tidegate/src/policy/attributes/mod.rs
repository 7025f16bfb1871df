//! From what a frontend knows of a request to the attributes a policy reads.
//!
//! Names are resolved to positions when the policy is compiled, and only attributes that something
//! reads are extracted.

pub(crate) mod address;
pub(crate) mod fields;
#[cfg(feature = "jwt")]
pub(crate) mod jwt;
pub(crate) mod owners;
pub(crate) mod path;
mod proxies;
mod resolve;
pub(crate) mod table;
pub(crate) mod value;

use std::{borrow::Cow, net::IpAddr, ops::Range, sync::Arc};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::matching::{AnyOf, Pattern};
use crate::request::{Peer, Source};
use proxies::Trust;
#[cfg(feature = "jwt")]
pub(crate) use resolve::lines_with_tokens;
use table::Table;
use value::{Form, Value};

/// Every attribute that a policy reads. Each comes after those it is derived from.
#[derive(Clone, Default)]
pub(crate) struct Attributes {
    pub(crate) list: Vec<Attribute>,
    pub(crate) trust: Trust,
    pub(crate) ipv6_prefix: u8,
    /// Whether anything reads the path, which then may have several readings.
    pub(crate) reads_path: bool,
    #[cfg(feature = "jwt")]
    pub(crate) verifier: Option<Arc<jwt::Verifier>>,
    pub(crate) tenancy: Option<owners::Tenancy>,
    /// The policy's `secret` and `public`, by the attribute's name.
    pub(crate) declared: HashMap<String, Secrecy>,
}

#[derive(Clone)]
pub(crate) struct Attribute {
    pub(crate) name: String,
    pub(crate) form: Form,
    pub(crate) derivation: Derivation,
    pub(crate) secrecy: Secrecy,
    /// A client presents it to say who it is. This decides limits, so `secret` and `public` leave it alone.
    pub(crate) is_credential: bool,
    /// It comes from a credential that has to be verified or found in a table first.
    pub(crate) may_be_rejected: bool,
    /// It is the client's address, or comes from a credential that was accepted. A client cannot invent one.
    pub(crate) identifies_client: bool,
}

/// How much of an attribute's values the logs and the dashboard may show.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Secrecy {
    Secret,
    Public,
    /// A value is shown unless it looks like a generated credential.
    Unknown,
}

/// Where a value comes from when the frontend gives none under the attribute's own name.
#[derive(Clone)]
pub(crate) enum Derivation {
    Nowhere,
    Path,
    ExactPath,
    ClientAddress,
    Query(String),
    Cookie(String),
    Bearer,
    #[cfg_attr(not(feature = "jwt"), allow(dead_code))]
    Claim(String),
    Defined {
        from: Vec<Read>,
        table: Option<Arc<Table>>,
        default: Option<Box<str>>,
    },
    /// The namespace whose traffic it is. No caller can give this, or the next.
    Owner,
    /// Present when one of these holds.
    Holds(Arc<AnyOf>),
}

/// A use of an attribute.
#[derive(Clone, Debug)]
pub(crate) struct Read {
    pub(crate) position: usize,
    /// For `path.NAME`. Which pattern captures it depends on where it is used, so it is worked out
    /// there and not for every request.
    pub(crate) capture: Option<Arc<Capture>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Capture {
    pub(crate) name: String,
    pub(crate) patterns: Vec<Arc<Pattern>>,
}

/// One reading of a request.
///
/// Nearly every request has one. A path with dot segments or an encoded slash has more, and so has
/// a request that repeats a header, parameter or cookie, since a backend may take the first or the
/// last.
#[derive(Default)]
pub(crate) struct View<'a> {
    values: SmallVec<[Option<Found<'a>>; 6]>,
    path: Option<PathReading<'a>>,
    /// The positions of other namespaces' attributes, which `values` leaves out.
    gap: Range<usize>,
    /// The positions of the attributes that are absent because a credential was not accepted.
    rejected: Vec<usize>,
}

/// Every reading of a request. A `SmallVec` would copy all of a view's room to make its first.
#[derive(Default)]
pub(crate) struct Views<'a> {
    only: View<'a>,
    /// Empty unless there is more than one.
    several: Vec<View<'a>>,
}

impl<'a> Views<'a> {
    #[inline]
    fn last_mut(&mut self) -> &mut View<'a> {
        self.several.last_mut().unwrap_or(&mut self.only)
    }

    #[cold]
    fn add(&mut self) {
        if self.several.is_empty() {
            self.several.push(std::mem::take(&mut self.only));
        }
        self.several.push(View::default());
    }
}

impl<'a> std::ops::Deref for Views<'a> {
    type Target = [View<'a>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        if self.several.is_empty() { std::slice::from_ref(&self.only) } else { &self.several }
    }
}

impl std::ops::DerefMut for Views<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        if self.several.is_empty() {
            std::slice::from_mut(&mut self.only)
        } else {
            &mut self.several
        }
    }
}

struct PathReading<'a> {
    as_cased: Cow<'a, str>,
    folded: Cow<'a, str>,
}

#[derive(Clone)]
pub(crate) struct Found<'a> {
    pub(crate) value: Value<'a>,
    /// Tells apart the sources in a `from` list, so that an API key spelt like an address does not
    /// share that address's counter. Zero for the first source, and for a value given by name.
    pub(crate) origin: u64,
}

impl<'a> From<Value<'a>> for Found<'a> {
    fn from(value: Value<'a>) -> Self {
        Self { value, origin: 0 }
    }
}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn at(&self, position: usize) -> Option<&Found<'_>> {
        self.slot(position)?.as_ref()
    }

    #[inline(always)]
    fn push_text(&mut self, text: &'a str) {
        self.values.push(Some(Value::Text(Cow::Borrowed(text)).into()));
    }

    pub(crate) fn has_rejected_credential(&self) -> bool {
        !self.rejected.is_empty()
    }

    pub(crate) fn is_rejected(&self, read: &Read) -> bool {
        self.rejected.contains(&read.position)
    }

    /// Treats an attribute as if its credential had been rejected.
    pub(crate) fn reject(&mut self, read: &Read) {
        self.rejected.push(read.position);
    }

    /// Notes that the attribute which is being worked out lacks an accepted credential.
    fn reject_next(&mut self) {
        self.rejected.push(self.values.len() + self.gap.len());
    }

    /// Whether the attribute was worked out for this request.
    pub(crate) fn covers(&self, position: usize) -> bool {
        self.slot(position).is_some()
    }

    #[inline]
    fn slot(&self, position: usize) -> Option<&Option<Found<'a>>> {
        match position.checked_sub(self.gap.end) {
            Some(past) => self.values.get(self.gap.start + past),
            None => self.values.get(position).filter(|_| position < self.gap.start),
        }
    }

    #[inline]
    pub(crate) fn get(&self, read: &Read) -> Option<Cow<'_, Found<'_>>> {
        match (self.at(read.position), &read.capture) {
            (None, Some(capture)) => self.captured(capture).map(|value| Cow::Owned(value.into())),
            (found, _) => found.map(Cow::Borrowed),
        }
    }

    /// As [`get`](Self::get), without handing anything back through memory.
    #[inline(always)]
    pub(crate) fn with<T>(&self, read: &Read, look: impl FnOnce(&Found<'_>) -> T) -> Option<T> {
        let captured;
        Some(look(match self.at(read.position) {
            Some(found) => found,
            None => {
                captured = self.captured(read.capture.as_ref()?)?.into();
                &captured
            }
        }))
    }

    pub(crate) fn captured(&self, capture: &Capture) -> Option<Value<'_>> {
        let path = self.path.as_ref()?;
        let mut patterns = capture.patterns.iter();
        let segment = patterns.find_map(|pattern| pattern.capture(&path.folded, &capture.name))?;
        Value::text(path.as_cased.split('/').nth(segment)?)
    }
}

impl Attributes {
    /// Returns its position.
    pub(crate) fn add(&mut self, name: &str, form: Form, derivation: Derivation) -> usize {
        let is_credential = crate::secrecy::is_secret_name(name);
        let is_claim = matches!(derivation, Derivation::Claim(_));
        let mut attribute = Attribute {
            name: name.to_owned(),
            form,
            secrecy: if is_credential { Secrecy::Secret } else { Secrecy::Unknown },
            is_credential,
            may_be_rejected: is_claim || matches!(derivation, Derivation::Bearer),
            identifies_client: is_claim || ["ip", "remote_address"].contains(&name),
            derivation,
        };
        if let Derivation::Defined { from, table, default } = &attribute.derivation {
            let sources = || from.iter().map(|source| &self.list[source.position]);
            let checks_credentials = table.is_some() && sources().any(|one| one.is_credential);
            attribute.may_be_rejected = default.is_none()
                && (checks_credentials || sources().any(|one| one.may_be_rejected));
            attribute.identifies_client =
                checks_credentials || sources().all(|one| one.identifies_client);
            if table.is_some() {
                // A table's answer is an identity, whatever was looked up.
                (attribute.secrecy, attribute.is_credential) = (Secrecy::Unknown, false);
            } else {
                attribute.is_credential |= sources().any(|one| one.is_credential);
                if sources().any(|one| one.secrecy == Secrecy::Secret) {
                    attribute.secrecy = Secrecy::Secret;
                }
            }
        }
        attribute.secrecy = self.declared.get(name).copied().unwrap_or(attribute.secrecy);
        self.list.push(attribute);
        self.list.len() - 1
    }

    /// Whether an attribute of this name is hidden, even if the policy does not read it.
    pub(crate) fn hides(&self, name: &str) -> bool {
        match self.declared.get(name) {
            Some(secrecy) => *secrecy == Secrecy::Secret,
            None => crate::secrecy::is_secret_name(name),
        }
    }

    pub(crate) fn of(&self, read: &Read) -> &Attribute {
        &self.list[read.position]
    }

    /// The client's address, whether or not the policy reads `ip`.
    pub(crate) fn client_address(&self, source: &impl Source) -> Option<IpAddr> {
        match source.values("ip").next() {
            Some(given) => address::parse_address(&given),
            None => self.trust.client(source).ok()?,
        }
    }

    pub(crate) fn name(&self, read: &Read) -> &str {
        &self.list[read.position].name
    }
}
