//! Attribute values, and how each kind is normalised.

use std::{borrow::Cow, fmt, net::IpAddr};

use super::{address::parse_address, fields::after_scheme, path};
use crate::key::{self, Parts};

/// An attribute's value. Never empty.
#[derive(Clone, Debug)]
pub(crate) enum Value<'a> {
    Text(Cow<'a, str>),
    Ip(IpAddr),
    /// An OAuth scope. It is one text, and each of its words also matches alone.
    Words(Cow<'a, str>),
    /// A JWT claim that is an array.
    #[cfg_attr(not(feature = "jwt"), allow(dead_code))]
    Members(Vec<String>),
}

impl<'a> Value<'a> {
    pub(crate) fn text(text: impl Into<Cow<'a, str>>) -> Option<Self> {
        Some(text.into()).filter(|text| !text.is_empty()).map(Self::Text)
    }

    pub(crate) fn into_owned(self) -> Value<'static> {
        match self {
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Words(text) => Value::Words(text.into_owned().into()),
            Self::Ip(ip) => Value::Ip(ip),
            Self::Members(members) => Value::Members(members),
        }
    }

    /// Tries the text, or each member in turn.
    #[inline]
    pub(crate) fn find_in_text<T>(&self, mut find: impl FnMut(&str) -> Option<T>) -> Option<T> {
        match self {
            Self::Text(text) => find(text),
            Self::Words(text) => find(text).or_else(|| text.split_whitespace().find_map(find)),
            Self::Ip(ip) => find(&ip.to_string()),
            Self::Members(members) => members.iter().find_map(|member| find(member)),
        }
    }

    #[inline(always)]
    pub(crate) fn write_key(&self, ipv6_prefix: u8, key: &mut Parts) {
        match self {
            Self::Text(text) | Self::Words(text) => key.push(text.as_bytes()),
            Self::Ip(ip) => key::with_address(*ip, ipv6_prefix, |bytes| key.push(bytes)),
            Self::Members(members) => write_members(members, key),
        }
    }
}

#[cold]
fn write_members(members: &[String], key: &mut Parts) {
    // No text is empty, so an empty part marks the start of a list.
    key.push(&[]);
    key.push_number(members.len() as u64);
    members.iter().for_each(|member| key.push(member.as_bytes()));
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) | Self::Words(text) => write!(out, "{}", text.escape_debug()),
            Self::Ip(ip) => ip.fmt(out),
            Self::Members(members) => write!(out, "{members:?}"),
        }
    }
}

/// Which spellings of an attribute count as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Text,
    Ip,
    /// Derived from `ip` and from something else.
    TextOrIp,
    Method,
    Host,
    Path,
    /// The scheme `Bearer` may be in any letter case, with any spaces after it.
    Authorization,
    Words,
}

impl Form {
    pub(crate) fn may_be_ip(self) -> bool {
        matches!(self, Self::Ip | Self::TextOrIp)
    }

    pub(crate) fn ignores_case(self) -> bool {
        matches!(self, Self::Method | Self::Host | Self::Path)
    }

    /// A quick test for text that is its own value.
    #[inline]
    pub(crate) fn leaves_alone(self, text: &str) -> bool {
        match self {
            Self::Text => true,
            Self::Method => !text.bytes().any(|byte| byte.is_ascii_lowercase()),
            _ => false,
        }
    }

    /// `None` if an address is needed and this is not one.
    #[inline]
    pub(crate) fn value(self, text: Cow<'_, str>) -> Option<Value<'_>> {
        match self {
            Self::Ip => parse_address(&text).map(Value::Ip),
            Self::Words => Some(Value::Words(text)),
            _ => Some(Value::Text(self.normalise(text))),
        }
    }

    #[inline]
    pub(crate) fn normalise(self, text: Cow<'_, str>) -> Cow<'_, str> {
        match self {
            Self::Method if text.bytes().any(|byte| byte.is_ascii_lowercase()) => {
                text.to_ascii_uppercase().into()
            }
            Self::Host => {
                fold_case(narrow(text, |host| Some(without_port(host))).unwrap_or_default())
            }
            Self::Path => {
                fold_case(path::normalise(path::split_target(&text).0)).into_owned().into()
            }
            Self::Authorization => match after_scheme(&text, "Bearer") {
                Some(token) if text.strip_prefix("Bearer ") != Some(token) => {
                    format!("Bearer {token}").into()
                }
                _ => text,
            },
            _ => text,
        }
    }
}

fn without_port(host: &str) -> &str {
    let name = match host.split_inclusive(']').next().filter(|_| host.starts_with('[')) {
        Some(bracketed) => bracketed,
        None => host
            .split(':')
            .next()
            .filter(|_| host.parse::<std::net::Ipv6Addr>().is_err())
            .unwrap_or(host),
    };
    name.strip_suffix('.').unwrap_or(name)
}

#[inline]
pub(crate) fn fold_case(text: Cow<'_, str>) -> Cow<'_, str> {
    if !text.is_ascii() {
        // Letter by letter, so that a pattern folds as the text it matches does.
        text.chars().flat_map(char::to_lowercase).collect()
    } else if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        text.to_ascii_lowercase().into()
    } else {
        text
    }
}

/// A part of the text, borrowed if the whole is.
#[inline]
pub(crate) fn narrow<'a>(
    text: Cow<'a, str>,
    part: impl FnOnce(&str) -> Option<&str>,
) -> Option<Cow<'a, str>> {
    match text {
        Cow::Borrowed(text) => part(text).map(Cow::Borrowed),
        Cow::Owned(text) => part(&text).map(|part| part.to_owned().into()),
    }
}
