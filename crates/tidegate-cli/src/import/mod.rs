//! Other programs' rules, as ordinary policies.

pub(crate) mod envoy;
pub(crate) mod nginx;
