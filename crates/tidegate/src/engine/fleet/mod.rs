//! Charging with Redis: all or nothing across Redis, leases and this node's own counters.

mod attempt;
mod remote;

pub(super) use attempt::Attempt;
pub(super) use remote::Remote;
