//! A request described by its caller.

pub(crate) mod names;
mod source;

use std::{borrow::Cow, net::IpAddr};

pub(crate) use source::{Peer, Reporting, Source};

/// Named text attributes, and a cost.
///
/// Any name will do, and one given here wins over one the policy would derive. `ip`, `path`,
/// `method` and `host` are normalised as they are for HTTP. An empty value counts as absent.
///
/// ```
/// let request = tidegate::Request::new().with("user", "alice").with("path", "/search").cost(3);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request<'a> {
    /// Not a `SmallVec`, which has to be copied whole at each step of a chain of calls.
    first: [Option<Attribute<'a>>; 4],
    rest: Vec<Attribute<'a>>,
    pub(crate) cost: u64,
    pub(crate) settles: bool,
    pub(crate) only: Option<&'a str>,
    peer: Option<IpAddr>,
}

type Attribute<'a> = (Cow<'a, str>, Cow<'a, str>);

/// A request that cannot be decided. Nothing was charged; over HTTP it is a 400.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The named attribute should hold an address.
    #[error("`{0}` is not an IP address")]
    NotAnAddress(String),
    /// The named attribute is a limit's `cost`.
    #[error("`{0}` is used as a cost, and is not a whole number")]
    NotACost(String),
    /// It carries more tokens than are worth verifying.
    #[error("the request has more than four bearer tokens")]
    TooManyTokens,
    /// A gateway asked about a request without saying which.
    #[error("the X-Forwarded-Uri header is missing; the gateway must set it")]
    MissingUri,
    /// A [`Call`](crate::Call) that Envoy would never make. This says how.
    #[error("{0}")]
    BadCall(&'static str),
    /// It asked for [one limit](Request::only) that the policy does not have.
    #[error("the policy has no limit named `{0}`")]
    UnknownLimit(String),
    /// The policy reads `ip`, and the server did not supply the peer's address. This is the server's
    /// fault, and over HTTP a 500.
    #[error(
        "the rate limit policy needs the client's address, and the server does not supply it. With axum, \
         serve `into_make_service_with_connect_info::<SocketAddr>()` and turn on tidegate's `axum` feature; \
         with tonic, its `tonic` feature; otherwise call `RateLimitLayer::for_peer` or `peer_from`"
    )]
    NoPeer,
}

impl Default for Request<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            first: Default::default(),
            rest: Vec::new(),
            cost: 1,
            settles: false,
            only: None,
            peer: None,
        }
    }
}

impl<'a> Request<'a> {
    /// No attributes, and a cost of 1.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an attribute.
    #[inline(always)]
    pub fn with(mut self, name: impl Into<Cow<'a, str>>, value: impl Into<Cow<'a, str>>) -> Self {
        self.push(name, value);
        self
    }

    /// Adds an attribute in place.
    #[inline(always)]
    pub fn push(&mut self, name: impl Into<Cow<'a, str>>, value: impl Into<Cow<'a, str>>) {
        let attribute = (names::canonical(name.into()), value.into());
        match &mut self.first {
            [free @ None, ..] | [_, free @ None, ..] | [.., free @ None, _] | [.., free @ None] => {
                *free = Some(attribute)
            }
            _ => {
                let mut rest = std::mem::take(&mut self.rest);
                rest.push(attribute);
                self.rest = rest;
            }
        }
    }

    /// The names and values, in the order given.
    #[inline]
    pub fn attributes(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.first
            .iter()
            .filter_map(Option::as_ref)
            .chain(&self.rest)
            .map(|(name, value)| (&**name, &**value))
    }

    /// Sets the cost. A cost of 0 charges nothing, and is refused when a cost of 1 would be.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// Says where it came from. `ip` is then found as it is for HTTP, from `trusted_proxies` and
    /// `header.x-forwarded-for`.
    #[inline]
    pub fn peer(mut self, peer: IpAddr) -> Self {
        self.peer = Some(peer);
        self
    }

    /// Applies only the limit of that name, whether or not its `match` holds. `deny`, `allow` and the
    /// limit's `except` still count.
    pub fn only(mut self, limit: &'a str) -> Self {
        self.only = Some(limit);
        self
    }

    /// Asks for a [ticket](crate::Decision::ticket) even if no limit needs one, so that the cost can be
    /// corrected when it is known.
    pub fn settle(mut self) -> Self {
        self.settles = true;
        self
    }
}

impl<'a, N: Into<Cow<'a, str>>, V: Into<Cow<'a, str>>> FromIterator<(N, V)> for Request<'a> {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(attributes: I) -> Self {
        let mut request = Self::new();
        attributes.into_iter().for_each(|(name, value)| request.push(name, value));
        request
    }
}

impl Source for Request<'_> {
    #[inline]
    fn values<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = Cow<'a, str>> {
        let named = self.attributes().filter(
            #[inline(always)]
            move |(given, _)| is_same_name(given, name),
        );
        named.map(|(_, value)| Cow::Borrowed(value))
    }

    fn peer(&self) -> Option<Peer> {
        self.peer.map(Peer::Client)
    }

    fn cost(&self) -> u64 {
        self.cost
    }

    fn reporting(&self) -> Reporting {
        Reporting::ByTicket
    }

    fn settles(&self) -> bool {
        self.settles
    }

    fn only(&self) -> Option<&str> {
        self.only
    }
}

/// Names are short, and most differ at once, so this loop is quicker than the call that `==` makes.
#[inline(always)]
fn is_same_name(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.bytes().zip(other.bytes()).all(|(one, other)| one == other)
}

/// Reads a cost: a whole number such as `12` or `12.0`. One too large to hold becomes the largest,
/// which no limit admits.
pub fn parse_cost(text: &str) -> Option<u64> {
    let (digits, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
    let is_whole = !digits.is_empty()
        && digits.bytes().all(|byte| byte.is_ascii_digit())
        && fraction.bytes().all(|byte| byte == b'0');
    is_whole.then(|| digits.parse().unwrap_or(u64::MAX))
}
