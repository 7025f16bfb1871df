//! The rate-limit headers. The `RateLimit` fields are still a draft, and are spelt only here.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use smallvec::SmallVec;
use tidegate_core::{Micros, Retry, SECOND};

use crate::{
    Decision,
    clock::micros,
    decision::LimitResult,
    snapshot::{Binding, Role},
};

static RETRY_AFTER: HeaderName = header::RETRY_AFTER;
static LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
static POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static STANDING: HeaderName = HeaderName::from_static("ratelimit");

/// What a page on another origin needs leave to read.
pub(super) const EXPOSED: HeaderValue = HeaderValue::from_static(
    "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset",
);

/// The largest integer that a structured field can hold.
const LARGEST: u64 = 999_999_999_999_999;

/// The parts of a binding's headers that never change: the limit's name, and its entry in `RateLimit-Policy`.
#[inline]
fn labels(binding: &Binding) -> &[String; 2] {
    binding.header_labels.get_or_init(|| {
        // A structured field's string can hold only ASCII, so the rest is percent-encoded.
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');
        let limit = &binding.limit.spec;
        let name = format!("\"{}\"", utf8_percent_encode(&limit.name, ESCAPED));
        if binding.holds_permits() {
            let policy =
                format!("{name};q={};qu=\"concurrent-requests\"", binding.tier.rule.capacity());
            return [name, policy];
        }
        let (times, over) =
            if let Role::Throttle(scale) = binding.role { scale.fraction(limit) } else { (1, 1) };
        let (count, seconds) = binding.tier.quota.rate.per_whole_seconds();
        let in_force = (u128::from(count) * u128::from(times) / u128::from(over)) as u64;
        let policy = format!("{name};q={};w={seconds}", in_force.clamp(count.min(1), LARGEST));
        [name, policy]
    })
}

/// The values are written one after another, and then share that one allocation.
struct HeaderText {
    text: Vec<u8>,
    /// Each header, and where its value ends.
    ends: SmallVec<[(&'static HeaderName, usize); 6]>,
}

impl HeaderText {
    #[inline]
    fn text(&mut self, text: &str) -> &mut Self {
        self.text.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    fn number(&mut self, number: u64) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    #[inline]
    fn finish(&mut self, name: &'static HeaderName) {
        self.ends.push((name, self.text.len()));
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
        let Some(remaining) = self.remaining().or(self.retry_after().map(|_| 0)) else { return };
        let theirs =
            headers.get(&REMAINING).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let keeps_theirs = theirs.is_some_and(|theirs| theirs < remaining);
        headers.reserve(6);
        for (name, value) in self.headers() {
            // Only visible ASCII is ever written.
            let Ok(value) = HeaderValue::from_maybe_shared(value) else { continue };
            if std::ptr::eq(name, &POLICY) || std::ptr::eq(name, &STANDING) {
                headers.append(name, value);
            } else if !keeps_theirs || std::ptr::eq(name, &RETRY_AFTER) {
                headers.insert(name, value);
            }
        }
        if headers.contains_key(header::ACCESS_CONTROL_ALLOW_ORIGIN) {
            headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        }
    }

    /// Each of those headers, for a response that is not a `HeaderMap`.
    #[inline]
    pub fn headers(&self) -> impl ExactSizeIterator<Item = (&'static HeaderName, Bytes)> + use<> {
        let mut lines = HeaderText { text: Vec::with_capacity(192), ends: SmallVec::new() };
        self.write_lines(&mut lines);
        let (text, mut start) = (Bytes::from(lines.text), 0);
        lines
            .ends
            .into_iter()
            .map(move |(name, end)| (name, text.slice(std::mem::replace(&mut start, end)..end)))
    }

    fn write_lines(&self, value: &mut HeaderText) {
        if let Some(wait) = self.retry_after() {
            value.number(whole_seconds(micros(wait))).finish(&RETRY_AFTER);
        }
        // A breaker has no amounts to report.
        let has_amounts = |result: &&LimitResult| self.binding_of(result).role != Role::Breaker;
        let Some(deciding) = self.deciding().filter(has_amounts) else { return };
        let outcome = &deciding.outcome;
        let remaining = outcome.remaining();
        value.number(outcome.capacity()).finish(&LIMIT);
        value.number(remaining).finish(&REMAINING);
        value
            .number(whole_seconds(self.summary.decided.saturating_add(outcome.reset_after())))
            .finish(&RESET);

        let (start, results) = (value.text.len(), self.results.enforced());
        for (nth, result) in results.iter().enumerate().filter(|(_, result)| has_amounts(result)) {
            // Several descriptors may have reached one limit.
            if result.descriptor > 0
                && results[..nth].iter().any(|earlier| earlier.limit == result.limit)
            {
                continue;
            }
            let binding = self.binding_of(result);
            let [name, policy] = labels(binding);
            value.text(if value.text.len() == start { "" } else { ", " });
            if binding.limit.spec.auto_min().is_some() {
                value
                    .text(name)
                    .text(";q=")
                    .number(result.outcome.capacity())
                    .text(";qu=\"concurrent-requests\"");
            } else if binding.limit.is_descriptors_own {
                let period = whole_seconds(binding.tier.quota.rate.period());
                value
                    .text(name)
                    .text(";q=")
                    .number(result.outcome.capacity())
                    .text(";w=")
                    .number(period);
            } else {
                value.text(policy);
            }
        }
        value.finish(&POLICY);

        let more_after = match outcome.retry() {
            // A place in a queue comes free before a token does.
            Some(Retry::After(wait)) => outcome.more_after().min(wait),
            _ => outcome.more_after(),
        };
        value.text(&labels(self.binding_of(deciding))[0]).text(";r=").number(remaining);
        value.text(";t=").number(whole_seconds(more_after)).finish(&STANDING);
    }
}
