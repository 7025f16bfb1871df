//! A request's attributes for people, with credentials cut short.

use std::net::IpAddr;

use super::{
    Policy,
    attributes::{Attributes, Derivation, Read, View, value::Value},
};
use crate::secrecy;

impl Attributes {
    pub(crate) fn show(&self, position: usize, value: &Value<'_>, hides_secrets: bool) -> String {
        match value {
            Value::Text(text) if hides_secrets => {
                secrecy::shown(text, self.is_secret(position)).into_owned()
            }
            Value::Members(members) if hides_secrets => {
                secrecy::shown(&members.join(", "), self.is_secret(position)).into_owned()
            }
            _ => value.to_string(),
        }
    }

    /// `user=ann, ip=192.0.2.1`. `None` if a part is absent.
    pub(crate) fn show_key(
        &self,
        key: &[Read],
        view: &View<'_>,
        hides_secrets: bool,
    ) -> Option<String> {
        let part = |read: &Read| {
            let shown = match &view.get(read)?.value {
                Value::Ip(IpAddr::V6(ip)) if self.ipv6_prefix < 128 => {
                    ipnet::Ipv6Net::new(*ip, self.ipv6_prefix).ok()?.trunc().to_string()
                }
                value => self.show(read.position, value, hides_secrets),
            };
            Some(format!("{}={shown}", self.name(self.source_of(read, view))))
        };
        Some(key.iter().map(part).collect::<Option<Vec<_>>>()?.join(", "))
    }

    /// Each source in a `from` list has counters of its own, so a key is named after the one it came from.
    fn source_of<'a>(&'a self, read: &'a Read, view: &View<'_>) -> &'a Read {
        match &self.list[read.position].derivation {
            Derivation::Defined { from, table: None, .. }
                if view.get(read).is_some_and(|found| found.origin != 0) =>
            {
                from.iter()
                    .find(|source| view.get(source).is_some())
                    .map_or(read, |source| self.source_of(source, view))
            }
            _ => read,
        }
    }

    pub(crate) fn address(&self, view: &View<'_>) -> Option<IpAddr> {
        let position =
            (0..self.list.len()).find(|&at| view.covers(at) && self.list[at].name == "ip")?;
        if let Value::Ip(ip) = view.at(position)?.value { Some(ip) } else { None }
    }
}

impl Policy {
    /// Cuts short each segment that a pattern captures under a name like `{token}`.
    pub(crate) fn hide_captured_secrets(&self, view: &View<'_>, path: &mut String) {
        let owner = self.attributes.tenancy.as_ref().and_then(|tenancy| view.at(tenancy.position));
        let owner = owner.map(|owner| owner.value.to_string());
        for (_, capture) in
            self.secret_captures.iter().filter(|(whose, _)| whose.is_none() || *whose == owner)
        {
            if let Some(Value::Text(secret)) = &view.captured(capture) {
                let is_it = |segment: &str| {
                    percent_encoding::percent_decode_str(segment)
                        .decode_utf8_lossy()
                        .eq_ignore_ascii_case(secret)
                };
                let segments: Vec<_> = path
                    .split('/')
                    .map(|segment| secrecy::shown(segment, is_it(segment)))
                    .collect();
                *path = segments.join("/");
            }
        }
    }

    /// Some of this policy's own words, such as its `Display`, with the credentials that it matches cut short.
    pub fn without_secrets(&self, words: &str) -> String {
        self.secret_wordings
            .iter()
            .fold(words.to_owned(), |words, (whole, cut)| words.replace(whole, cut))
    }
}
