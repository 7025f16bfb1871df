//! What an operator does to a running engine: looking at keys, resetting them, and laying controls over the policy.

mod controls;
mod explain;
mod keys;
mod naming;

use crate::{Engine, store::fleet::Unavailable};
pub use explain::{Explanation, LimitExplanation};
pub use keys::KeyUsage;

/// An operator's actions on an [`Engine`]. On Redis they reach the whole fleet.
#[derive(Clone, Copy, Debug)]
pub struct Admin<'a>(&'a Engine);

impl Engine {
    /// Looks up, resets, bans and overrides keys.
    pub fn admin(&self) -> Admin<'_> {
        Admin(self)
    }
}

/// An operator's action had no effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// The policy has no such limit, or no longer counts it in the same way.
    #[error("the policy has no limit named `{0}`")]
    UnknownLimit(String),
    /// The text says what is wrong with the action.
    #[error("{0}")]
    Invalid(String),
    /// It is safe to try again.
    #[error("Redis cannot be reached")]
    StoreFailed,
}

impl From<Unavailable> for ControlError {
    fn from(Unavailable: Unavailable) -> Self {
        Self::StoreFailed
    }
}
