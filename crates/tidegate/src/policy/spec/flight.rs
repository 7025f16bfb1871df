//! The settings about work in flight, as they are written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::MatcherSpec;
use crate::document::{At, OneOrMany, Scalar};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "AutoConcurrency")]
pub(crate) struct AutoSpec {
    /// The limit never goes below this. Default: 1.
    pub(crate) min: Option<At<Scalar>>,
    /// The limit never goes above this. Default: 10000.
    pub(crate) max: Option<At<Scalar>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Breaker")]
pub(crate) struct BreakerSpec {
    /// It opens when this share of calls fail or are slow. Default: `50%`.
    pub(crate) errors: Option<At<Scalar>>,
    /// A call that takes longer counts as failed.
    pub(crate) slow: Option<At<Scalar>>,
    /// It does not open on fewer calls. Default: 20.
    pub(crate) min_calls: Option<At<Scalar>>,
    /// How far back calls count. Default: `10s`.
    pub(crate) window: Option<At<Scalar>>,
    /// How long it refuses before it lets a probe through. Default: `5s`.
    pub(crate) open_for: Option<At<Scalar>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Count")]
pub(crate) struct CountSpec {
    /// The response statuses that stay charged.
    pub(crate) status: OneOrMany<u16>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Ban")]
pub(crate) struct BanSpec {
    /// This many refusals bring a ban.
    pub(crate) after: At<Scalar>,
    /// If they come within this long.
    pub(crate) within: At<Scalar>,
    /// How long the ban lasts.
    #[serde(rename = "for")]
    pub(crate) lasts: At<Scalar>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Reserve")]
pub(crate) struct ReserveSpec {
    /// The requests that it is kept for.
    #[serde(rename = "match")]
    pub(crate) selects: OneOrMany<MatcherSpec>,
    /// How much is kept, such as `20%`.
    pub(crate) share: At<Scalar>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Adapt")]
pub(crate) struct AdaptSpec {
    /// The lowest that the rate goes.
    pub(crate) floor: At<Scalar>,
    /// Lower it while the 95th percentile is over this.
    pub(crate) latency: Option<At<Scalar>>,
    /// Lower it while more than this share of requests fail.
    pub(crate) errors: Option<At<Scalar>>,
    /// Lower it while more than this many are in flight or waiting.
    pub(crate) queue: Option<At<Scalar>>,
    /// Lower it while more than this share of the CPU is in use.
    pub(crate) cpu: Option<At<Scalar>>,
    /// Lower it while more than this share of memory is in use.
    pub(crate) memory: Option<At<Scalar>>,
}
