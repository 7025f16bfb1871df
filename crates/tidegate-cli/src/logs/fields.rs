//! What the fields of nginx, Envoy, Caddy and Traefik mean.

use std::cell::Cell;

use smallvec::SmallVec;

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
pub(super) const NAMES: [(Part, &str); 12] = [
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
    pub(super) by_start: bool,
    pub(super) method: Option<usize>,
    pub(super) path: Option<usize>,
    pub(super) host: Option<usize>,
}

/// What to do with a field.
#[derive(Clone, Default)]
pub(super) struct Meaning {
    /// With its rank among that part's names.
    pub(super) part: Option<(Part, u8)>,
    /// Positions among the wanted names.
    pub(super) attributes: SmallVec<[usize; 1]>,
    /// For a duration, if its name says: how many microseconds one is.
    pub(super) unit: Option<f64>,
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
