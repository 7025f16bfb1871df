//! A request's attributes for people, with credentials cut short.

use std::{borrow::Cow, net::IpAddr};

use super::{
    Policy,
    attributes::{
        Attribute, Attributes, Derivation, Read, Secrecy, View, fields::percent_decode,
        value::Value,
    },
};
use crate::secrecy;

impl Attribute {
    /// One of its values, as the logs and the dashboard may show it.
    pub(crate) fn shown<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.secrecy {
            Secrecy::Public => secrecy::shortened(text),
            secrecy => secrecy::shown(text, secrecy == Secrecy::Secret),
        }
    }
}

impl Attributes {
    pub(crate) fn show(&self, position: usize, value: &Value<'_>, hides_secrets: bool) -> String {
        let attribute = &self.list[position];
        match value {
            Value::Text(text) | Value::Words(text) if hides_secrets => attribute.shown(text).into(),
            Value::Members(members) if hides_secrets => attribute.shown(&members.join(", ")).into(),
            Value::Ip(ip) if hides_secrets => attribute.shown(&ip.to_string()).into(),
            _ => value.to_string(),
        }
    }

    /// `user=ann, ip=192.0.2.1`. A part that is absent is left out.
    pub(crate) fn show_key(&self, key: &[Read], view: &View<'_>, hides_secrets: bool) -> String {
        let part = |read: &Read| {
            let source = self.source_of(read, view);
            let shown = match &view.get(read)?.value {
                Value::Ip(ip) => self.show_address(*ip),
                value => self.show(read.position, value, hides_secrets),
            };
            Some(format!("{}={shown}", self.name(source)))
        };
        key.iter().filter_map(part).collect::<Vec<_>>().join(", ")
    }

    /// An address as it is counted, which for IPv6 is by its prefix.
    pub(crate) fn show_address(&self, ip: IpAddr) -> String {
        if self.hides("ip") {
            return secrecy::shown("", true).into();
        }
        match ipnet::IpNet::new(ip, self.ipv6_prefix) {
            Ok(network) if ip.is_ipv6() && self.ipv6_prefix < 128 => network.trunc().to_string(),
            _ => ip.to_string(),
        }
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

    /// The client's address, if the policy reads it and does not hide it.
    pub(crate) fn address(&self, view: &View<'_>) -> Option<IpAddr> {
        let position =
            (0..self.list.len()).find(|&at| view.covers(at) && self.list[at].name == "ip")?;
        match view.at(position)?.value {
            Value::Ip(ip) if !self.hides("ip") => Some(ip),
            _ => None,
        }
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
                let is_it = |segment: &str| percent_decode(segment).eq_ignore_ascii_case(secret);
                let segments: Vec<_> = path
                    .split('/')
                    .map(|segment| secrecy::shown(segment, is_it(segment)))
                    .collect();
                *path = segments.join("/");
            }
        }
    }

    /// Some of this policy's own words, such as its `Display`, with the credentials that it matches cut short.
    #[doc(hidden)]
    pub fn without_secrets(&self, words: &str) -> String {
        self.secret_wordings
            .iter()
            .fold(words.to_owned(), |words, (whole, cut)| words.replace(whole, cut))
    }
}
