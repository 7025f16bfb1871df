//! The rate-limit headers. The `RateLimit` fields are still a draft, and are spelt only here.

use bytes::{BufMut, Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tidegate_core::{Micros, Retry, SECOND};

use crate::{
    Decision,
    clock::micros,
    engine::decision::Applied,
    policy::limit::{Kind, Limit, Tier},
};

const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STANDING: HeaderName = HeaderName::from_static("ratelimit");

/// What a page on another origin needs leave to read.
pub(super) const EXPOSED: HeaderValue = HeaderValue::from_static(
    "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset",
);

/// The largest integer that a structured field can hold.
const LARGEST: u64 = 999_999_999_999_999;

/// The parts of one limit's headers that never change.
pub(crate) struct Labels {
    /// A structured-field string. It can hold only ASCII, so the rest is percent-encoded.
    name: String,
    /// One for each tier.
    policies: Vec<String>,
}

impl Labels {
    pub(crate) fn new(limit: &Limit) -> Self {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');
        let name = format!("\"{}\"", utf8_percent_encode(&limit.name, ESCAPED));
        let policies = limit.tiers.iter().map(|tier| match limit.kind {
            Kind::Rate => rate_policy(&name, tier, (1, 1)),
            _ => format!("{name};q={};qu=\"concurrent-requests\"", tier.rule.capacity()),
        });
        Self { policies: policies.collect(), name }
    }
}

fn rate_policy(name: &str, tier: &Tier, (times, over): (u64, u64)) -> String {
    let (count, seconds) = tier.quota.rate.per_whole_seconds();
    let in_force = (u128::from(count) * u128::from(times) / u128::from(over)) as u64;
    format!("{name};q={};w={seconds}", in_force.clamp(count.min(1), LARGEST))
}

/// Writes header values one after another into a single allocation.
struct Values(BytesMut);

impl Values {
    fn text(&mut self, text: &str) -> &mut Self {
        self.0.put_slice(text.as_bytes());
        self
    }

    fn number(&mut self, number: u64) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    fn finish(&mut self) -> HeaderValue {
        let written: Bytes = self.0.split().freeze();
        // Only visible ASCII is ever written.
        HeaderValue::from_maybe_shared(written).unwrap_or(HeaderValue::from_static(""))
    }
}

pub(super) fn whole_seconds(time: Micros) -> u64 {
    time.div_ceil(SECOND)
}

impl Decision {
    /// Adds `X-RateLimit-*`, `RateLimit` and `RateLimit-Policy`, and `Retry-After` on a refusal that
    /// time will lift. Adds nothing if no limit applied.
    ///
    /// Limits that a backend has already reported in `headers` are never loosened: its lists are
    /// added to, and its `X-RateLimit-*` stay if they leave less remaining.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        // A breaker has no amounts to report.
        let has_amounts = |applied: &&Applied| !self.limit_of(applied).tiers.is_empty();
        let Some(deciding) = self.deciding().filter(has_amounts) else {
            return headers.extend(
                self.retry_after()
                    .map(|wait| (header::RETRY_AFTER, whole_seconds(micros(wait)).into())),
            );
        };
        let (outcome, labels) = (&deciding.outcome, &self.loaded.labels);
        let remaining = outcome.remaining();
        let mut values = Values(BytesMut::with_capacity(256));
        headers.reserve(8);

        let theirs =
            headers.get(REMAINING).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        if theirs.is_none_or(|theirs| remaining <= theirs) {
            let reset = whole_seconds(self.now.saturating_add(outcome.reset_after()));
            headers.insert(LIMIT, values.number(outcome.capacity()).finish());
            headers.insert(REMAINING, values.number(remaining).finish());
            headers.insert(RESET, values.number(reset).finish());
        }

        let mut more_after = outcome.more_after();
        if let Some(Retry::After(wait)) = outcome.retry() {
            headers.insert(header::RETRY_AFTER, values.number(whole_seconds(wait)).finish());
            // A place in a queue comes free before a token does.
            more_after = more_after.min(wait);
        }

        for (nth, applied) in self.applied.iter().filter(has_amounts).enumerate() {
            let (limit, label, tier) =
                (self.limit_of(applied), &labels[applied.limit as usize], applied.tier as usize);
            values.text(if nth > 0 { ", " } else { "" });
            match applied.moved {
                Some(moved) => values.text(&rate_policy(
                    &label.name,
                    &limit.tiers[tier],
                    moved.fraction(limit),
                )),
                None if limit.auto_min().is_some() => values
                    .text(&label.name)
                    .text(";q=")
                    .number(applied.outcome.capacity())
                    .text(";qu=\"concurrent-requests\""),
                None => values.text(&label.policies[tier]),
            };
        }
        headers.append(POLICY, values.finish());
        values.text(&labels[deciding.limit as usize].name).text(";r=").number(remaining);
        headers.append(STANDING, values.text(";t=").number(whole_seconds(more_after)).finish());

        if headers.contains_key(header::ACCESS_CONTROL_ALLOW_ORIGIN) {
            headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        }
    }
}
