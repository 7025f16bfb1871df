//! What a frontend knows of a request.

use std::{borrow::Cow, net::IpAddr};

/// What a frontend knows of a request.
pub(crate) trait Source {
    /// Every value given under `name`, in order. `path` comes with its query.
    fn values<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = Cow<'a, str>>;

    fn peer(&self) -> Option<Peer>;

    fn cost(&self) -> u64;

    /// A browser sends a CORS preflight without credentials, and on the page's behalf.
    fn is_preflight(&self) -> bool {
        false
    }

    fn reporting(&self) -> Reporting;

    /// Whether the caller wants a ticket, to give the real cost with.
    fn settles(&self) -> bool {
        false
    }

    /// The one limit that the caller asks for by name, whatever its `match`.
    fn only(&self) -> Option<&str> {
        None
    }
}

/// How the limits will learn that a request has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "http"), allow(dead_code))]
pub(crate) enum Reporting {
    /// A gateway asked, and it never says.
    Never,
    /// The frontend runs the request itself.
    Observed,
    /// The caller gets a ticket, which it may hand out and never finish.
    ByTicket,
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
