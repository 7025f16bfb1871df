//! From a line's fields to an entry.

use std::borrow::Cow;

use tidegate::parse_address;

use super::{
    Entry,
    fields::{Meaning, NAMES, Part, Wanted},
    time::Times,
};

/// Why a line cannot be read. It quotes nothing from the line, which may hold a credential.
pub(super) type Cause = Cow<'static, str>;

/// Gathers one line's fields.
#[derive(Clone)]
pub(super) struct Gatherer<'a> {
    pub(super) wanted: &'a Wanted<'a>,
    times: Times,
    /// Of the field that each part was taken from.
    ranks: [u8; NAMES.len()],
    query: String,
    duration: Option<(f64, Option<f64>)>,
    last_forwarded: Option<std::net::IpAddr>,
}

const UNSEEN: u8 = u8::MAX;

impl<'a> Gatherer<'a> {
    pub(super) fn new(wanted: &'a Wanted<'a>) -> Self {
        let ranks = [UNSEEN; NAMES.len()];
        Self {
            wanted,
            times: Times::default(),
            ranks,
            query: String::new(),
            duration: None,
            last_forwarded: None,
        }
    }

    #[inline]
    pub(super) fn begin(&mut self, entry: &mut Entry) {
        (self.ranks, self.duration, self.last_forwarded) = ([UNSEEN; NAMES.len()], None, None);
        self.query.clear();
        entry.clear();
    }

    fn has(&self, part: Part) -> bool {
        self.ranks[part as usize] != UNSEEN
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        meaning: &Meaning,
        value: &[u8],
        entry: &mut Entry,
    ) -> Result<(), Cause> {
        // How logs say that there is no value, or that they will not tell.
        if matches!(value, b"" | b"-" | b"REDACTED") {
            entry.is_garbled |= matches!(meaning.part, Some((Part::RequestLine, _)));
            return Ok(());
        }
        let text = || tidegate::decode_text(value);
        meaning.attributes.iter().for_each(|&attribute| entry.push(attribute, &text()));
        let Some((part, rank)) =
            meaning.part.filter(|(part, rank)| *rank < self.ranks[*part as usize])
        else {
            return Ok(());
        };
        self.ranks[part as usize] = rank;
        let mut set = |attribute: Option<usize>| {
            attribute.into_iter().for_each(|at| entry.replace(at, &text()))
        };
        match part {
            Part::Logged if self.has(Part::Started) => {}
            Part::Started | Part::Logged => {
                entry.time = self.times.read(value).ok_or("its time cannot be read")?;
                entry.has_fraction = !entry.time.is_multiple_of(1_000_000);
            }
            Part::Peer if value.starts_with(b"unix:") => {}
            Part::Peer => {
                let text = text();
                entry.peer = Some(
                    parse_address(text.rsplit(',').next().unwrap_or_default())
                        .ok_or("its client is not an IP address")?,
                )
            }
            Part::Forwarded if self.has(Part::Peer) => {}
            Part::Forwarded => {
                self.last_forwarded = text().rsplit(',').next().and_then(parse_address)
            }
            Part::RequestLine => self.take_request_line(value, entry),
            Part::Method => set(self.wanted.method),
            Part::Target => set(self.wanted.path),
            Part::Host => set(self.wanted.host),
            Part::Query => self.query.replace_range(.., &text()),
            Part::Status => {
                let digits = Some(value)
                    .filter(|value| value.len() <= 3 && value.iter().all(u8::is_ascii_digit));
                let digits = digits.ok_or("its status is not a number")?;
                let status =
                    digits.iter().fold(0, |status, digit| 10 * status + u16::from(digit - b'0'));
                entry.status = (status >= 100).then_some(status);
            }
            Part::Duration => {
                self.duration = text().parse().ok().map(|amount| (amount, meaning.unit))
            }
            Part::Logger if value.starts_with(b"http.log.error") => {
                return Err("it is from the error log".into());
            }
            Part::Logger => {}
        }
        Ok(())
    }

    /// What is not a request, such as a TLS handshake on a plain port, still counts for its address.
    #[inline]
    fn take_request_line(&mut self, line: &[u8], entry: &mut Entry) {
        let (method, rest) =
            line.split_at(line.iter().take_while(|byte| byte.is_ascii_uppercase()).count());
        let rest = rest.strip_prefix(b" ").filter(|_| !method.is_empty());
        let Some(rest) = rest else { return entry.is_garbled = true };
        let target = match memchr::memrchr(b' ', rest) {
            Some(space) if rest[space..].starts_with(b" HTTP/") => &rest[..space],
            _ => rest,
        };
        for (part, attribute, value) in
            [(Part::Method, self.wanted.method, method), (Part::Target, self.wanted.path, target)]
        {
            // It is the request as it was sent, before any rewriting.
            if self.ranks[part as usize] > 0 {
                self.ranks[part as usize] = 1;
                attribute
                    .into_iter()
                    .for_each(|at| entry.replace(at, &tidegate::decode_text(value)));
            }
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, entry: &mut Entry) -> Result<(), Cause> {
        if !self.has(Part::Started) && !self.has(Part::Logged) {
            return Err("it has no time".into());
        }
        // Envoy's default format has no address but the one that it added to this header.
        entry.peer = entry.peer.or(self.last_forwarded);
        if entry.peer.is_none() && !self.has(Part::Target) && entry.attributes().next().is_none() {
            return Err("it has neither a client nor a path".into());
        }
        if let Some(at) = self.wanted.path.filter(|_| !self.query.is_empty())
            && let Some(path) = entry.attribute(at).filter(|path| !path.contains('?'))
        {
            let target = format!("{path}?{}", self.query);
            entry.replace(at, &target);
        }
        if let Some((amount, unit)) = self.duration {
            // Envoy, which says when a request started, counts milliseconds, and Caddy seconds.
            let takes = (amount * unit.unwrap_or(if self.has(Part::Started) { 1e3 } else { 1e6 }))
                .round() as u32;
            entry.takes = Some(takes);
            if self.wanted.by_start && !self.has(Part::Started) {
                entry.time = entry.time.saturating_sub(takes.into());
            }
        }
        Ok(())
    }
}
