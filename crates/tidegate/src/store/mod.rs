//! Where counters are kept: in this process, or shared by a fleet.

#[cfg(feature = "policy")]
mod charge;
#[cfg(feature = "policy")]
pub(crate) mod fleet;
pub(crate) mod memory;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "policy")]
mod stores;

#[cfg(feature = "policy")]
pub(crate) use {
    charge::{Access, Answer, Basis, Charge, Charged, CounterRule, Holdback, Location, StoreKey},
    stores::Store,
};
