//! The message in which HAProxy asks about a request.

use std::net::{IpAddr, Ipv4Addr};

use http::{HeaderMap, request::Parts};
use spop::{TypedData, decode_varint, frame::Message};

use crate::frontends::gateway::{Reporter, header_map, request_head};

/// Its arguments are named in `deploy/haproxy/tidegate.spoe`.
pub(super) struct Check<'a>(pub(super) &'a Message);

impl Check<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        match self.0.get(name)? {
            TypedData::String(text) => Some(text),
            _ => None,
        }
    }

    /// The token, as the other ports get it.
    pub(super) fn credentials(&self) -> HeaderMap {
        let token = self.text("token").map(|token| (&b"x-tidegate-token"[..], token.as_bytes()));
        header_map(token.into_iter()).unwrap_or_default()
    }

    pub(super) fn reporter(&self) -> Reporter<'_> {
        Reporter { request_id: self.text("request"), timeout: self.text("timeout") }
    }

    /// A client on a Unix socket has no address, and counts as 127.0.0.1.
    pub(super) fn peer(&self) -> IpAddr {
        match self.0.get("peer") {
            Some(TypedData::IPv4(ip)) => (*ip).into(),
            Some(TypedData::IPv6(ip)) => (*ip).into(),
            _ => Ipv4Addr::LOCALHOST.into(),
        }
    }

    /// From the arguments that are named `attribute.NAME`.
    pub(super) fn attributes(&self) -> Vec<(String, String)> {
        let attribute = |(name, _): &(String, TypedData)| {
            Some((name.strip_prefix("attribute.")?.to_owned(), self.text(name)?.to_owned()))
        };
        self.0.args.iter().filter_map(attribute).collect()
    }

    pub(super) fn head(&self) -> Option<Parts> {
        let TypedData::Binary(block) = self.0.get("headers")? else { return None };
        let headers = header_map(header_lines(block)?.into_iter())?;
        request_head(
            self.text("method")?.as_bytes(),
            self.text("target").unwrap_or_default().as_bytes(),
            headers,
        )
    }
}

/// Reads `req.hdrs_bin`: names and values, each after its length, up to an empty name.
fn header_lines(mut block: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let mut next = || {
        let (rest, length) = decode_varint(block).ok()?;
        let text;
        (text, block) = rest.split_at_checked(length.try_into().ok()?)?;
        Some(text)
    };
    let mut lines = Vec::new();
    loop {
        match next()? {
            [] => return Some(lines),
            name => lines.push((name, next()?)),
        }
    }
}
