//! What one counter says about one request.

use crate::Micros;

/// When a request that did not fit would fit. Ordered from the shortest wait to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retry {
    /// After this long and not a microsecond before, if nothing else is charged meanwhile.
    After(Micros),
    /// The cost is more than the rule ever admits at once.
    Never,
}

/// A counter's answer. Waits are counted from the time of the decision, and round up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// `None` if the request fitted.
    pub retry: Option<Retry>,
    /// How much more could pass now without waiting.
    pub remaining: u64,
    /// How long until a bucket's debt is paid: what an admitted request has to wait.
    pub delay: Micros,
    /// How long until `remaining` grows; zero if the counter is whole.
    pub more_after: Micros,
    /// How long until the counter is whole again.
    pub reset_after: Micros,
}
