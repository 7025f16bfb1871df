//! From what a door knows of a request to the attributes a policy reads.
//!
//! Names are resolved to positions when the policy is compiled, and only attributes that something
//! reads are extracted.

pub(crate) mod address;
#[cfg(feature = "jwt")]
pub(crate) mod jwt;
pub(crate) mod owners;
pub(crate) mod path;
mod resolve;
pub(crate) mod table;
pub(crate) mod value;

use std::{borrow::Cow, net::IpAddr, ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::matching::{AnyOf, Pattern};
use address::Trust;
use table::Table;
use value::{Form, Value};

/// What a door knows of a request.
pub(crate) trait Source {
    /// Every value given under `name`, in order. `path` comes with its query.
    fn values<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = Cow<'a, str>>;

    fn peer(&self) -> Option<Peer>;

    fn cost(&self) -> u64;

    /// A browser sends a CORS preflight without credentials, and on the page's behalf.
    fn is_preflight(&self) -> bool {
        false
    }

    /// Whether the door will say how the request ends.
    fn hears_end(&self) -> bool;

    /// Whether the caller wants a ticket, to give the real cost with.
    fn settles(&self) -> bool {
        false
    }

    /// The one limit that the caller asks for by name, whatever its `match`.
    fn only(&self) -> Option<&str> {
        None
    }
}

/// The other end of the connection a request came in on.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "http"), allow(dead_code))]
pub(crate) enum Peer {
    /// It sent the request.
    Client(IpAddr),
    /// It asks about a request, and names its own peer last in `X-Forwarded-For`.
    Gateway(IpAddr),
    /// It sent the request, and the server did not say who it is.
    #[cfg_attr(not(feature = "tower"), allow(dead_code))]
    Unknown,
}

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
}

#[derive(Clone)]
pub(crate) struct Attribute {
    pub(crate) name: String,
    pub(crate) form: Form,
    pub(crate) derivation: Derivation,
    pub(crate) is_secret: bool,
}

/// Where a value comes from when the door gives none under the attribute's own name.
#[derive(Clone)]
pub(crate) enum Derivation {
    Nowhere,
    Path,
    ExactPath,
    ClientAddress,
    Query(String),
    Cookie(String),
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
}

pub(crate) type Views<'a> = SmallVec<[View<'a>; 1]>;

/// Built where it stays, since pushing a view copies all its room.
#[inline]
pub(crate) fn one_view<'a>() -> Views<'a> {
    Views::from_buf([View::default()])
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
    /// Returns its position. A table's answer is an identity, and any other derived value is as secret as what it
    /// may come from.
    pub(crate) fn add(&mut self, name: &str, form: Form, derivation: Derivation) -> usize {
        let is_secret = match &derivation {
            Derivation::Defined { table: Some(_), .. } => false,
            Derivation::Defined { from, .. }
                if from.iter().any(|source| self.is_secret(source.position)) =>
            {
                true
            }
            _ => crate::secrecy::is_secret_name(name),
        };
        self.list.push(Attribute { name: name.to_owned(), form, derivation, is_secret });
        self.list.len() - 1
    }

    pub(crate) fn is_secret(&self, position: usize) -> bool {
        self.list[position].is_secret
    }

    pub(crate) fn name(&self, read: &Read) -> &str {
        &self.list[read.position].name
    }
}
