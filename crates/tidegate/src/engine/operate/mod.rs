//! For whoever runs an engine: its figures, its keys one by one, overrides and bans, and saving it all.

mod controls;
mod key_ids;
mod keys;
mod naming;
mod observer;
mod parts;
mod saving;
mod stats;
pub(super) mod tally;

pub use controls::{Control, ControlError, Effect};
pub(super) use controls::{Controls, Imposed};
pub(super) use key_ids::KeyIds;
pub use keys::{CounterKey, KeyStanding};
pub(super) use observer::describe;
pub use observer::{Decided, Description, Observer};
pub use parts::LimitPart;
pub use saving::{SavedState, StateError};
pub use stats::{LimitStats, RedisStats, Stats};
