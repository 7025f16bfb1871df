//! Where counters live.

pub(crate) mod memory;
#[cfg(feature = "redis")]
pub(crate) mod redis;
