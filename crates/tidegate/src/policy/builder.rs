//! A policy written in code. It goes through the same checks as a file.

use serde_json::{Map, Value, json};

use super::Policy;
use crate::{Algorithm, LoadError, document::Document};

/// The parts of a [`Policy`], as a file would give them.
///
/// ```
/// use tidegate::{Policy, policy::Limit};
///
/// let policy = Policy::builder()
///     .trust_proxy("10.0.0.0/8")
///     .limit(Limit::rate("login", "5/min").key("ip").matching("path", "/login"))
///     .limit(Limit::concurrency("total", 200).set("queue", 100))
///     .build()?;
/// # Ok::<(), tidegate::LoadError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PolicyBuilder(Map<String, Value>);

/// One limit of a [`PolicyBuilder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Limit(Map<String, Value>);

fn push(settings: &mut Map<String, Value>, name: &str, item: Value) {
    match settings.entry(name).or_insert(json!([])) {
        Value::Array(items) => items.push(item),
        single => *single = json!([single.take(), item]),
    }
}

impl PolicyBuilder {
    /// Adds a limit.
    pub fn limit(mut self, limit: Limit) -> Self {
        push(&mut self.0, "limits", limit.0.into());
        self
    }

    /// Trusts the `X-Forwarded-For` of an address or a CIDR range.
    pub fn trust_proxy(mut self, range: &str) -> Self {
        push(&mut self.0, "trusted_proxies", range.into());
        self
    }

    /// Lets requests whose attribute matches the pattern skip every limit.
    pub fn allow(mut self, attribute: &str, pattern: &str) -> Self {
        push(&mut self.0, "allow", json!({attribute: pattern}));
        self
    }

    /// Any other setting, as a JSON policy would have it.
    pub fn set(mut self, setting: &str, value: impl Into<Value>) -> Self {
        self.0.insert(setting.into(), value.into());
        self
    }

    /// Fails as loading the same file would.
    pub fn build(self) -> Result<Policy, LoadError> {
        Policy::from_document(&Document::new("policy", &format!("{:#}", Value::from(self.0))))
            .map_err(LoadError::without_positions)
    }
}

impl Limit {
    /// So many per period, such as `"100/s"` or a [`Rate`](crate::Rate).
    pub fn rate(name: &str, rate: impl ToString) -> Self {
        Self(Map::new()).set("name", name).set("rate", rate.to_string())
    }

    /// At most so many at once.
    pub fn concurrency(name: &str, most: u64) -> Self {
        Self(Map::new()).set("name", name).set("concurrency", most)
    }

    /// Counts each value of the attribute apart. Call it again for a key of several parts.
    pub fn key(mut self, attribute: &str) -> Self {
        push(&mut self.0, "key", attribute.into());
        self
    }

    /// Applies it only where the attribute matches the pattern. Every attribute given must match, and
    /// a second pattern for one replaces the first.
    pub fn matching(mut self, attribute: &str, pattern: &str) -> Self {
        let selects = self.0.entry("match").or_insert(json!({}));
        let matchers = match selects {
            Value::Array(matchers) => &mut matchers[..],
            single => std::slice::from_mut(single),
        };
        for matcher in matchers.iter_mut().filter_map(Value::as_object_mut) {
            matcher.insert(attribute.into(), pattern.into());
        }
        self
    }

    /// Leaves alone requests whose attribute matches the pattern. Of several calls, any may hold.
    pub fn except(mut self, attribute: &str, pattern: &str) -> Self {
        push(&mut self.0, "except", json!({attribute: pattern}));
        self
    }

    /// What a token bucket holds.
    pub fn burst(self, burst: u64) -> Self {
        self.set("burst", burst)
    }

    /// How the rate is enforced.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.set("algorithm", algorithm.name())
    }

    /// Any other setting, as a JSON policy would have it: `.set("max_wait", "2s")`.
    pub fn set(mut self, setting: &str, value: impl Into<Value>) -> Self {
        self.0.insert(setting.into(), value.into());
        self
    }
}
