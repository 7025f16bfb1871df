//! The policy file as it is written. These comments are what an editor shows, through the schema.

mod flight;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};
use tidegate_core::Algorithm;

pub(crate) use crate::document::TextOr;
use crate::document::{At, Entries, OneOrMany, Scalar};
pub(crate) use flight::{AdaptSpec, AutoSpec, BanSpec, BreakerSpec, CountSpec, ReserveSpec};

/// A Tidegate policy: which requests are limited, by what, and to how much.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Tidegate policy")]
pub struct PolicySpec {
    /// For editors. Tidegate ignores it.
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    /// Addresses or CIDR ranges of the proxies whose `X-Forwarded-For` is trusted. Default: none.
    pub(crate) trusted_proxies: Option<OneOrMany<String>>,
    /// A header, such as a CDN's, that holds the client's address. Read from trusted proxies only.
    pub(crate) client_ip_header: Option<At<String>>,
    /// How many leading bits of an IPv6 address make one key. Default: 64.
    pub(crate) ipv6_prefix: Option<At<Scalar>>,
    /// How to verify the bearer tokens that give `jwt.*` attributes.
    pub(crate) jwt: Option<At<JwtSpec>>,
    /// Attributes of your own, derived from others.
    pub(crate) attributes: Option<Entries<AttributeSpec>>,
    /// Attributes whose values the logs and the dashboard hide. By default that is every header, query parameter and cookie, and any name like `api_key`.
    pub(crate) secret: Option<OneOrMany<String>>,
    /// Attributes whose values the logs and the dashboard show whole.
    pub(crate) public: Option<OneOrMany<String>>,
    /// The sites whose pages may read a refusal of a request that they sent with cookies, such as `https://app.example.com`.
    pub(crate) cors_origins: Option<OneOrMany<String>>,
    /// Attributes that the backend is told, in headers that no client can forge: `account` goes in `X-Tidegate-Account`.
    pub(crate) backend_headers: Option<OneOrMany<String>>,
    /// Requests that are refused with 403. Beats `allow`.
    pub(crate) deny: Option<OneOrMany<MatcherSpec>>,
    /// Requests that skip every limit.
    pub(crate) allow: Option<OneOrMany<MatcherSpec>>,
    /// The Envoy domains whose descriptors may bring a limit of their own. Default: all.
    pub(crate) descriptor_limits: Option<OneOrMany<String>>,
    /// For `serve --kubernetes`: the traffic that each namespace's resources may act on.
    pub(crate) namespaces: Option<At<Entries<OwnershipSpec>>>,
    /// Every limit that matches applies. A request is charged to all of them or to none.
    pub(crate) limits: Option<Vec<At<LimitSpec>>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Ownership")]
pub(crate) struct OwnershipSpec {
    /// Hosts, such as `shop.example.com` or `*.example.com`. The most exact wins, and `*` is all the rest.
    pub(crate) hosts: Option<OneOrMany<String>>,
    /// Envoy domains. A request in one of them is this namespace's, whatever its host.
    pub(crate) domains: Option<OneOrMany<String>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Jwt")]
#[cfg_attr(not(feature = "jwt"), allow(dead_code))]
pub(crate) struct JwtSpec {
    /// The environment variable that holds the HMAC secret.
    pub(crate) secret_env: Option<At<String>>,
    /// The path or URL of a JSON Web Key Set.
    pub(crate) jwks: Option<At<String>>,
    /// If set, a token's `iss` must be this, or one of these.
    pub(crate) issuer: Option<OneOrMany<String>>,
    /// If set, a token's `aud` must include this, or one of these.
    pub(crate) audience: Option<OneOrMany<String>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Attribute")]
pub(crate) struct AttributeSpec {
    /// An attribute, or a list of which the first present is used.
    pub(crate) from: OneOrMany<String>,
    /// Maps the value: inline, or the path of a two-column CSV file.
    pub(crate) table: Option<At<TextOr<Entries<Scalar>>>>,
    /// The value when there is none, or it is not in the table.
    pub(crate) default: Option<Scalar>,
}

/// Attribute names and what each must be. All entries must hold.
pub(crate) type MatcherSpec = Entries<OneOrMany<TextOr<RegexSpec>>>;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Regex")]
pub(crate) struct RegexSpec {
    /// Holds if it matches anywhere in the value. Anchor it with `^` and `$`.
    pub(crate) regex: At<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Limit")]
pub(crate) struct LimitSpec {
    /// Unique. Counters belong to the name and the key.
    pub(crate) name: At<Scalar>,
    /// The name that it had, or `{name, algorithm}`, so that what keys have used outlives that edit.
    pub(crate) formerly: Option<At<TextOr<FormerSpec>>>,
    /// Which requests it applies to: a matcher, or a list of which any may hold. Default: all.
    #[serde(rename = "match", default, deserialize_with = "even_if_blank")]
    pub(crate) selects: Option<OneOrMany<MatcherSpec>>,
    /// Which of those it leaves alone.
    pub(crate) except: Option<OneOrMany<MatcherSpec>>,
    /// An attribute, or a list: one counter for each combination. Default: one shared counter.
    #[serde(default, deserialize_with = "even_if_blank")]
    pub(crate) key: Option<OneOrMany<String>>,
    /// What happens when a key attribute is absent. Default: `address`.
    pub(crate) on_missing: Option<At<OnMissing>>,
    /// So many per period: `100/s`, `10/5min`, `10k/month`. `0/s` refuses everything, and `unlimited` nothing.
    #[schemars(with = "Option<String>")]
    pub(crate) rate: Option<At<Scalar>>,
    /// At most this many requests at once; or `auto` or `{min, max}` to find the backend's capacity.
    pub(crate) concurrency: Option<At<TextOr<AutoSpec>>>,
    /// Refuses requests while the backend keeps failing.
    pub(crate) breaker: Option<At<BreakerSpec>>,
    /// How long a permit lasts unless it is renewed. Default: `60s`.
    pub(crate) hold: Option<At<Scalar>>,
    /// Default: `token_bucket`, or `fixed_window` for a day or more with no bucket setting.
    #[serde(default)]
    #[schemars(schema_with = "algorithm_names")]
    pub(crate) algorithm: Option<At<String>>,
    /// What a token bucket holds. Default: the rate's count.
    pub(crate) burst: Option<At<Scalar>>,
    /// How much cost may wait for a bucket or a permit instead of being refused.
    pub(crate) queue: Option<At<Scalar>>,
    /// How long a request may wait for a bucket or a permit instead of being refused, such as `2s`.
    pub(crate) max_wait: Option<At<Scalar>>,
    /// How many parts a sliding window has. Default: 10.
    pub(crate) slices: Option<At<Scalar>>,
    /// Whose days, weeks, months and years a fixed window follows, such as `Europe/Paris`.
    pub(crate) timezone: Option<At<String>>,
    /// A number, or the attribute that holds one. Default: the request's cost.
    pub(crate) cost: Option<At<Scalar>>,
    /// `errors`, or `{status: [401]}`: the charge is given back if the request ends any other way.
    pub(crate) count: Option<At<TextOr<CountSpec>>>,
    /// The response header that holds the real cost, such as `header.x-tokens-used`.
    pub(crate) settle_from: Option<At<String>>,
    /// Refuses a key for a while once it has been refused often enough.
    pub(crate) ban: Option<At<BanSpec>>,
    /// Keeps the last of the capacity for some requests.
    pub(crate) reserve: Option<At<ReserveSpec>>,
    /// An attribute, or a list, that names the tenant. When the limit runs short, tenants share it by their weights.
    #[serde(default, deserialize_with = "even_if_blank")]
    pub(crate) fair_by: Option<OneOrMany<String>>,
    /// Rises from a third of the rate to all of it over this long after start.
    pub(crate) warm_up: Option<At<Scalar>>,
    /// Lowers the rate while the backend is under pressure.
    pub(crate) adapt: Option<At<AdaptSpec>>,
    /// Other numbers for some requests. The first that matches is used.
    pub(crate) overrides: Option<Vec<At<OverrideSpec>>>,
    /// What a refused client gets instead of the usual answer.
    pub(crate) fallback: Option<FallbackSpec>,
    /// Count and report, but never refuse or delay.
    pub(crate) shadow: Option<bool>,
    /// The limits that do not apply to a request when this one does.
    pub(crate) replaces: Option<OneOrMany<String>>,
    /// Of the limits with this set, a request needs room in only one. Those with room are charged.
    pub(crate) quota_mode: Option<At<bool>>,
    /// Charges refused requests too, even into debt. For costs reported after the work is done.
    pub(crate) charge_refused: Option<At<bool>>,
    /// How a fleet on Redis shares the limit. Default: `exact`.
    pub(crate) sync: Option<At<SyncMode>>,
    /// With `sync: local`, how much more than an equal share each node admits, such as `10%`.
    pub(crate) headroom: Option<At<Scalar>>,
    /// Splits each counter over this many Redis Cluster slots.
    pub(crate) shards: Option<At<Scalar>>,
    /// What happens while Redis cannot be reached. Default: `local`.
    pub(crate) on_store_error: Option<At<OnStoreError>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Formerly")]
pub(crate) struct FormerSpec {
    /// The name that the limit had first.
    pub(crate) name: Option<At<Scalar>>,
    /// The algorithm that it had first. This has no effect on counters in Redis.
    #[serde(default)]
    #[schemars(schema_with = "algorithm_names")]
    pub(crate) algorithm: Option<At<String>>,
}

impl LimitSpec {
    /// The name that its counters belong to.
    pub(crate) fn stored_name(&self) -> &str {
        match self.formerly.as_deref() {
            Some(TextOr::Text(name)) => name,
            Some(TextOr::Map(FormerSpec { name: Some(name), .. })) => name,
            _ => &self.name,
        }
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.rate.as_ref().is_some_and(|rate| rate.trim().eq_ignore_ascii_case("unlimited"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SyncMode {
    /// Redis decides every request.
    #[default]
    Exact,
    /// A node prepays a block in Redis and spends it by itself.
    Lease,
    /// Each node enforces its share, and never calls Redis.
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnStoreError {
    /// Each node enforces its share.
    #[default]
    Local,
    /// The limit does not apply.
    Allow,
    /// Requests are refused with 503.
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnMissing {
    /// A request whose credential was not accepted is counted by its address, unless another limit counts its client. Other requests skip the limit.
    #[default]
    Address,
    /// The limit does not apply.
    Skip,
    /// All such requests share one counter.
    Shared,
    /// The request is refused with 403.
    Deny,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Override")]
pub(crate) struct OverrideSpec {
    /// Which requests get these numbers.
    #[serde(rename = "match")]
    pub(crate) selects: OneOrMany<MatcherSpec>,
    /// Replaces the rate. A window keeps its period.
    pub(crate) rate: Option<At<Scalar>>,
    /// Replaces the burst. A new `rate` without it gets its default burst.
    pub(crate) burst: Option<At<Scalar>>,
    /// Replaces how much cost may wait for a bucket.
    pub(crate) queue: Option<At<Scalar>>,
    /// Replaces the number of requests at once.
    pub(crate) concurrency: Option<At<Scalar>>,
    /// With `fair_by`, how large a share these requests' tenants get beside others. Default: 1.
    pub(crate) weight: Option<At<Scalar>>,
    /// These requests skip the limit.
    pub(crate) unlimited: Option<At<bool>>,
}

impl OverrideSpec {
    pub(crate) fn first_number(&self) -> Option<&At<Scalar>> {
        [&self.rate, &self.burst, &self.queue, &self.concurrency].into_iter().flatten().next()
    }

    pub(crate) fn has_only_weight(&self) -> bool {
        self.weight.is_some()
            && self.first_number().is_none()
            && self.unlimited.as_ref().is_none_or(|flag| !flag.value)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Fallback")]
pub(crate) struct FallbackSpec {
    /// The HTTP status. Gateways read 2xx as "allow", so they get the usual refusal instead.
    pub(crate) status: Option<At<Scalar>>,
    /// Extra response headers.
    pub(crate) headers: Option<Entries<At<Scalar>>>,
    /// The response body. Sent as JSON if it is JSON, otherwise as plain text.
    pub(crate) body: Option<String>,
}

fn algorithm_names(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"enum": Algorithm::ALL.map(Algorithm::name)})
}

/// A blank `match:` or `key:` would silently mean "everyone together", so it must be seen.
fn even_if_blank<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(input).map(Some)
}
