//! Who the client is, behind proxies and CDNs.

use std::{
    cell::Cell,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    Peer, Source,
    address::{Networks, parse_address},
};
use crate::RequestError;

/// Whose word on the client's address is taken.
#[derive(Clone, Default)]
pub(crate) struct Trust {
    pub(crate) proxies: Networks,
    /// As an attribute name: `header.cf-connecting-ip`.
    pub(crate) client_ip_header: Option<String>,
    unlisted_proxy: Arc<UnlistedProxy>,
}

const X_FORWARDED_FOR: &str = "header.x-forwarded-for";
const FORWARDED: &str = "header.forwarded";
const CLOUDFRONT: &str = "header.cloudfront-viewer-address";

impl Trust {
    pub(crate) fn trusts(&self, ip: IpAddr) -> bool {
        self.proxies.find(ip.to_canonical()).is_some()
    }

    /// The attribute in which trusted proxies pass on their client's address.
    pub(crate) fn header(&self) -> &str {
        self.client_ip_header.as_deref().unwrap_or(X_FORWARDED_FOR)
    }

    pub(crate) fn client(&self, source: &impl Source) -> Result<Option<IpAddr>, RequestError> {
        let mut client = match source.peer() {
            None => return Ok(None),
            Some(Peer::Unknown) => return Err(RequestError::NoPeer),
            Some(Peer::Client(ip)) => ip.to_canonical(),
            Some(Peer::Gateway(gateway)) => {
                gateways_peer(source)?.unwrap_or(gateway.to_canonical())
            }
        };
        if self.trusts(client) {
            // An entry that is no address ends the walk at the hop that wrote it. Leaving `ip`
            // absent instead would let the request skip every limit keyed on it.
            each_hop_backwards(source, self.header(), |hop| {
                client = hop.unwrap_or(client);
                hop.is_some() && self.trusts(client)
            });
        }
        if self.unlisted_proxy.wants_a_sample() {
            self.unlisted_proxy.note(client, self.client_behind(source, client));
        }
        Ok(Some(client))
    }

    /// If `client` says that it passes the request on for someone else, the address that it names.
    pub(crate) fn client_behind(&self, source: &impl Source, client: IpAddr) -> Option<IpAddr> {
        for header in [X_FORWARDED_FOR, FORWARDED, "header.x-real-ip"] {
            let mut first = None;
            each_hop_backwards(source, header, |hop| {
                first = hop;
                true
            });
            if first.is_some_and(|first| first != client && !self.trusts(first)) {
                return first;
            }
        }
        None
    }
}

/// A gateway that asks about a request names its own peer last in `X-Forwarded-For`.
fn gateways_peer(source: &impl Source) -> Result<Option<IpAddr>, RequestError> {
    let mut peer = Ok(None);
    each_hop_backwards(source, X_FORWARDED_FOR, |hop| {
        peer = hop.map(Some).ok_or_else(|| RequestError::NotAnAddress("X-Forwarded-For".into()));
        false
    });
    peer
}

/// Visits a header's entries from the right, until `visit` returns false. An entry that is not an
/// address is `None`.
fn each_hop_backwards(
    source: &impl Source,
    header: &str,
    mut visit: impl FnMut(Option<IpAddr>) -> bool,
) {
    for line in source.values(header).rev() {
        for entry in split_backwards(&line, ',').filter(|entry| !entry.trim().is_empty()) {
            let address = match header {
                FORWARDED => forwarded_for(entry),
                // It always ends in a port, even after an IPv6 address with no brackets.
                CLOUDFRONT => entry.rsplit_once(':').map(|(address, _)| address),
                _ => Some(entry),
            };
            if !visit(address.and_then(parse_address)) {
                return;
            }
        }
    }
}

/// Splits outside quotes. Going from the right, a quote that a client left open cannot swallow the
/// entries that proxies added after it.
fn split_backwards(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    text.rsplit(move |letter| {
        is_quoted ^= letter == '"';
        letter == separator && !is_quoted
    })
}

/// The `for` parameter of one entry of RFC 7239's `Forwarded`.
fn forwarded_for(entry: &str) -> Option<&str> {
    let mut parameters = split_backwards(entry, ';').filter_map(|pair| pair.split_once('='));
    let (_, node) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("for"))?;
    let node = node.trim().trim_matches('"');
    // A proxy may hide the port, as in `192.0.2.1:_a1`.
    node.split(":_").next()
}

/// Notices a balancer that is missing from `trusted_proxies`, which puts all its clients on one counter.
///
/// Any client can send a forwarding header, so one is no evidence. It takes several different
/// clients, in requests that outnumber those which come directly.
#[derive(Default)]
struct UnlistedProxy {
    evidence: AtomicU32,
    last_client: Mutex<Option<IpAddr>>,
}

impl UnlistedProxy {
    const ENOUGH: u32 = 5;

    /// Each thread looks at its first requests, and then at a sample.
    #[inline]
    fn wants_a_sample(&self) -> bool {
        thread_local!(static SEEN: Cell<u64> = const { Cell::new(0) });
        let seen = SEEN.replace(SEEN.get() + 1);
        (seen < 1_000 || seen.is_multiple_of(61)) && self.evidence.load(Relaxed) < Self::ENOUGH
    }

    #[cold]
    fn note(&self, peer: IpAddr, client: Option<IpAddr>) {
        if client.is_none() {
            let _ = self.evidence.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
            return;
        }
        let is_new = std::mem::replace(&mut *self.last_client.lock(), client) != client;
        if is_new && self.evidence.fetch_add(1, Relaxed) + 1 == Self::ENOUGH {
            tracing::warn!(
                "requests from {peer} name many different clients, and all are counted as {peer}. If it is \
                 your balancer or CDN, list it in `trusted_proxies`, and name its header in \
                 `client_ip_header` unless that is X-Forwarded-For. If you do not know the address, \
                 it is a client that forges the header, and must not be trusted"
            );
        }
    }
}
