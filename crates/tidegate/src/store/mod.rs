//! Where counters live.

pub(crate) mod memory;
