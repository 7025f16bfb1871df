//! The attributes that a policy's `backend_headers` passes on.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tidegate_core::Micros;

use super::HttpRequest;
use crate::{
    Engine, Policy,
    policy::attributes::{Views, value::Value},
    request::Source,
};

/// Each header that the policy names, with its value for one request unless the attribute is absent.
#[derive(Debug, Default)]
pub struct BackendHeaders(Vec<(HeaderName, Option<HeaderValue>)>);

fn header_value(value: &Value<'_>) -> Option<HeaderValue> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let text = match value {
        Value::Text(text) | Value::Words(text) => text.to_string(),
        Value::Ip(ip) => ip.to_string(),
        Value::Members(members) => members.join(", "),
    };
    utf8_percent_encode(&text, ESCAPED).to_string().try_into().ok()
}

/// Many frameworks read `_` in a header's name as `-`.
fn reads_as(sent: &HeaderName, ours: &HeaderName) -> bool {
    let sent = sent.as_str().bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
    sent.eq(ours.as_str().bytes())
}

impl BackendHeaders {
    #[inline]
    pub(super) fn of(policy: &Policy, source: &impl Source, now: Micros) -> Self {
        if policy.backend_headers.is_empty() {
            return Self::default();
        }
        let mut views = Views::default();
        let is_readable = policy.attributes.resolve(source, now, &mut views).is_ok();
        let headers = policy.backend_headers.iter().filter_map(|(name, read)| {
            let found = views[0].get(read).filter(|_| is_readable);
            Some((name.parse().ok()?, found.and_then(|found| header_value(&found.value))))
        });
        Self(headers.collect())
    }

    /// The headers that have a value.
    pub fn present(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.0.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }

    /// Those of a request's own headers that a backend would take for ours, and that say something else.
    pub fn forged_in<'a>(&'a self, sent: &'a HeaderMap) -> impl Iterator<Item = &'a HeaderName> {
        self.0.iter().flat_map(move |(ours, value)| {
            let forged = sent
                .iter()
                .filter(|(name, sent)| reads_as(name, ours) && Some(*sent) != value.as_ref());
            forged.map(|(name, _)| name)
        })
    }

    /// Puts them in place of any that the client sent.
    #[inline]
    pub fn write(&self, headers: &mut HeaderMap) {
        if self.0.is_empty() {
            return;
        }
        for name in self.forged_in(headers).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for (name, value) in self.present() {
            headers.insert(name, value.clone());
        }
    }
}

impl Engine {
    /// What the backend is to be told of this request.
    #[doc(hidden)]
    pub fn backend_headers(&self, request: &HttpRequest<'_>) -> BackendHeaders {
        BackendHeaders::of(&self.node.snapshot.load().policy, request, self.node.clock().now())
    }
}
