//! How a request completed.

use serde::{Deserialize, Serialize};

use crate::policy::limit::Count;

/// How a request completed. Its JSON is stored data, in the messages between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Ending {
    /// `None` if it says nothing about the backend.
    pub(crate) failed: Option<bool>,
    pub(crate) status: Option<u16>,
    pub(crate) cost: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_unknown: bool,
}

impl Ending {
    /// It went well.
    pub fn success() -> Self {
        Self { failed: Some(false), ..Self::default() }
    }

    /// The backend failed or timed out.
    pub fn error() -> Self {
        Self { failed: Some(true), ..Self::default() }
    }

    /// It says nothing about the backend, as when it was cancelled before it began.
    pub fn ignore() -> Self {
        Self::default()
    }

    /// Nobody knows how it went. As `ignore`, but a limit with `count` keeps its charge.
    pub fn unknown() -> Self {
        Self { is_unknown: true, ..Self::default() }
    }

    /// It was answered with this HTTP status. A 5xx is an error.
    pub fn status(status: u16) -> Self {
        Self { failed: Some(status >= 500), status: Some(status), ..Self::default() }
    }

    /// Adds the status, for `count`, and leaves the outcome as it is.
    pub fn with_status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Corrects the charge to the real cost, up or down, in every rate whose `cost` is not a number.
    pub fn with_cost(self, cost: u64) -> Self {
        Self { cost: Some(cost), ..self }
    }

    pub(super) fn is_counted_by(self, count: &Count) -> bool {
        match (count, self.status) {
            (Count::Statuses(counted), Some(status)) => counted.contains(&status),
            // An error with no status may well have been one of them.
            _ => self.failed == Some(true) || self.is_unknown,
        }
    }
}
