//! A limit, checked and ready to apply.

use tidegate_core::{Quota, Rule};

use super::{
    attributes::Read,
    matching::{AnyOf, Index},
    spec::{OnMissing, OnStoreError, SyncMode},
};

pub(crate) struct Limit {
    pub(crate) name: String,
    /// Empty: every request.
    pub(crate) selects: AnyOf,
    pub(crate) except: AnyOf,
    pub(crate) key: Vec<Read>,
    pub(crate) on_missing: OnMissing,
    pub(crate) cost: Cost,
    /// The limit's own numbers, then those of each override that has some.
    pub(crate) tiers: Vec<Tier>,
    pub(crate) overrides: Vec<Override>,
    pub(crate) override_index: Index,
    /// A key's bucket is capped at the burst of each tier it moves to, and refills at that tier's
    /// rate. A client that can pick its tier, by path or header, could refill its bucket by going
    /// there and back. So such a limit also charges a counter that belongs to the tier alone.
    pub(crate) counts_each_tier: bool,
    pub(crate) shadow: bool,
    pub(crate) fallback: Option<Fallback>,
    pub(crate) sharing: Sharing,
    /// Everything that gives a counter its meaning. While it stays the same, so do the counters.
    /// Keys in Redis are named after it, so its bytes are stored data.
    pub(crate) identity: Vec<u8>,
}

/// How a fleet shares the limit.
pub(crate) struct Sharing {
    pub(crate) sync: SyncMode,
    /// In millionths.
    pub(crate) headroom: u64,
    pub(crate) shards: u64,
    pub(crate) on_store_error: OnStoreError,
}

pub(crate) enum Cost {
    OfRequest,
    Fixed(u64),
    Attribute(Read),
}

pub(crate) struct Tier {
    pub(crate) quota: Quota,
    pub(crate) rule: Rule,
}

pub(crate) struct Override {
    pub(crate) selects: AnyOf,
    /// A position in [`Limit::tiers`], or `None` for unlimited.
    pub(crate) tier: Option<usize>,
}

#[cfg_attr(not(feature = "http"), allow(dead_code))]
pub(crate) struct Fallback {
    pub(crate) status: Option<u16>,
    pub(crate) headers: Vec<(String, String)>,
    /// With its media type.
    pub(crate) body: Option<(std::sync::Arc<[u8]>, &'static str)>,
}
