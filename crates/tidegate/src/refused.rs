//! The error of everything that refuses by returning one.

use std::{fmt, time::Duration};

use crate::Verdict;

/// A limit did not admit the call, and nothing was charged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused {
    status: u16,
    retry_after: Option<Duration>,
    limit: Option<Box<str>>,
    /// Why the limit could not even be asked.
    mistake: Option<Box<str>>,
}

impl Refused {
    pub(crate) fn for_at_least(retry_after: Option<Duration>) -> Self {
        Self { status: 429, retry_after, limit: None, mistake: None }
    }

    #[cfg(feature = "policy")]
    pub(crate) fn by_limit(
        status: u16,
        limit: Option<&str>,
        retry_after: Option<Duration>,
    ) -> Self {
        Self { status, retry_after, limit: limit.map(Into::into), mistake: None }
    }

    #[cfg(feature = "policy")]
    pub(crate) fn by_mistake(mistake: impl fmt::Display) -> Self {
        Self {
            status: 500,
            retry_after: None,
            limit: None,
            mistake: Some(mistake.to_string().into()),
        }
    }

    /// When the same call may pass. `None` if it never can, as when it costs more than the burst.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The HTTP status that it amounts to: 429, 503 or 403 as for a policy's decision, or 500 if the limit
    /// could not be checked.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The limit's name, if it is one of a policy's.
    pub fn limit(&self) -> Option<&str> {
        self.limit.as_deref()
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(mistake) = &self.mistake {
            return write!(out, "the rate limit cannot be checked: {mistake}");
        }
        match &self.limit {
            Some(limit) => write!(out, "refused by the limit `{limit}`")?,
            None => out.write_str("refused by a rate limit")?,
        }
        match self.retry_after {
            Some(wait) => write!(
                out,
                "; retry after {:?}",
                Duration::from_millis(wait.as_micros().div_ceil(1_000) as u64)
            ),
            None => out.write_str("; waiting will not help"),
        }
    }
}

impl std::error::Error for Refused {}

impl From<Verdict> for Refused {
    fn from(verdict: Verdict) -> Self {
        Self::for_at_least(verdict.retry_after())
    }
}
