//! What the fields of nginx, Envoy, Caddy and Traefik mean, and how they make up an entry.

use std::{borrow::Cow, cell::Cell};

use smallvec::SmallVec;
use tidegate::parse_address;

use super::{Entry, time::Times};

/// Why a line cannot be read. It quotes nothing from the line, which may hold a credential.
pub(super) type Cause = Cow<'static, str>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// When the request came.
    Started,
    /// When its line was written.
    Logged,
    Peer,
    Forwarded,
    RequestLine,
    Method,
    Target,
    Query,
    Host,
    Status,
    Duration,
    /// Caddy writes a request that fails twice, once as an error.
    Logger,
}

/// The names of each part, in lower case and the most telling first.
const NAMES: [(Part, &str); 12] = [
    (Part::Started, "start_time startutc startlocal"),
    (Part::Logged, "msec ts time_iso8601 time_local time timestamp @timestamp datetime date"),
    (
        Part::Peer,
        "request.client_ip request.remote_ip request.remote_addr remote_addr clientaddr clienthost \
         downstream_remote_address remote_ip client_ip clientip ip",
    ),
    (Part::Forwarded, "http_x_forwarded_for x_forwarded_for"),
    (Part::RequestLine, "request"),
    (Part::Method, "request_method request.method requestmethod method"),
    (Part::Target, "request_uri request.uri requestpath path url uri document_uri"),
    (Part::Query, "args query_string query"),
    (Part::Host, "host http_host request.host requesthost authority vhost server_name"),
    (Part::Status, "status downstreamstatus response_code status_code"),
    (Part::Duration, "request_time duration_ms duration"),
    (Part::Logger, "logger"),
];

/// The attributes that are read, and the fields that the user has named for some.
pub(super) struct Wanted<'a> {
    names: &'a [String],
    renamed: &'a [(String, String)],
    /// For each of those, whether some format or line has had it.
    are_known: Vec<Cell<bool>>,
    by_start: bool,
    method: Option<usize>,
    path: Option<usize>,
    host: Option<usize>,
}

/// What to do with a field.
#[derive(Clone, Default)]
pub(super) struct Meaning {
    /// With its rank among that part's names.
    pub(super) part: Option<(Part, u8)>,
    /// Positions among the wanted names.
    attributes: SmallVec<[usize; 1]>,
    /// For a duration, if its name says: how many microseconds one is.
    unit: Option<f64>,
}

impl Meaning {
    pub(super) fn gives_attributes(&self) -> bool {
        !self.attributes.is_empty()
    }

    pub(super) fn is_nothing(&self) -> bool {
        self.part.is_none() && self.attributes.is_empty()
    }
}

impl<'a> Wanted<'a> {
    pub(super) fn new(
        names: &'a [String],
        renamed: &'a [(String, String)],
        by_start: bool,
    ) -> Self {
        let position = |name: &str| names.iter().position(|wanted| wanted == name);
        Self {
            names,
            renamed,
            are_known: vec![Cell::new(false); renamed.len()],
            by_start,
            method: position("method"),
            path: position("path"),
            host: position("host"),
        }
    }

    pub(super) fn unknown_field(&self) -> Option<&str> {
        self.renamed
            .iter()
            .zip(&self.are_known)
            .find(|(_, is_known)| !is_known.get())
            .map(|((_, field), _)| &**field)
    }

    pub(super) fn meaning(&self, field: &str) -> Meaning {
        let name = field.to_lowercase();
        let is_renamed = |(_, from): &&(String, String)| {
            from.trim_start_matches('$').eq_ignore_ascii_case(field)
        };
        self.renamed
            .iter()
            .zip(&self.are_known)
            .filter(|(one, _)| is_renamed(one))
            .for_each(|(_, is_known)| is_known.set(true));
        let renamed = || self.renamed.iter().filter(is_renamed).map(|(attribute, _)| attribute);
        let part_of = |name: &str| {
            let rank = |names: &str| names.split(' ').position(|known| known == name);
            NAMES.iter().find_map(|(part, names)| Some((*part, 1 + rank(names)? as u8)))
        };
        let chosen = renamed().find_map(|attribute| part_of(attribute)).map(|(part, _)| (part, 0));
        let own = attribute_of(&name);
        let gives = |wanted: &String| match self
            .renamed
            .iter()
            .any(|(attribute, _)| same(attribute, wanted))
        {
            _ if ["ip", "method", "path", "host"].contains(&wanted.as_str()) => false,
            true => renamed().any(|attribute| same(attribute, wanted)),
            false => same(&own, wanted) || same(&name, wanted),
        };
        let unit = match field {
            "request_time" => Some(1e6),
            "duration_ms" => Some(1e3),
            // Traefik's.
            "Duration" => Some(1e-3),
            _ => None,
        };
        let attributes =
            (0..).zip(self.names).filter(|(_, wanted)| gives(wanted)).map(|(at, _)| at);
        Meaning { part: chosen.or(part_of(&name)), attributes: attributes.collect(), unit }
    }
}

/// Logs change the case of a header's name, and its dashes.
fn same(one: &str, other: &str) -> bool {
    let plain = |name: &str| name.to_lowercase().replace('-', "_");
    plain(one) == plain(other)
}

fn attribute_of(field: &str) -> String {
    const FAMILIES: [(&str, &str); 6] = [
        ("http_", "header."),
        ("request.headers.", "header."),
        ("headers.", "header."),
        ("request_", "header."),
        ("arg_", "query."),
        ("cookie_", "cookie."),
    ];
    let in_family = FAMILIES
        .iter()
        .find_map(|(prefix, family)| Some(format!("{family}{}", field.strip_prefix(prefix)?)));
    in_family.unwrap_or_else(|| format!("header.{field}"))
}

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
        let text = || String::from_utf8_lossy(value);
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
                    .for_each(|at| entry.replace(at, &String::from_utf8_lossy(value)));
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
