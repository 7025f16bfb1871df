//! The error of everything that refuses by returning one.

use std::{fmt, time::Duration};

use crate::Verdict;

/// A limit did not admit the call, and nothing was charged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused {
    retry_after: Option<Duration>,
    limit: Option<Box<str>>,
    /// Why the limit could not even be asked.
    mistake: Option<Box<str>>,
}

impl Refused {
    pub(crate) fn for_at_least(retry_after: Option<Duration>) -> Self {
        Self { retry_after, limit: None, mistake: None }
    }

    #[cfg(feature = "policy")]
    pub(crate) fn by_mistake(mistake: impl fmt::Display) -> Self {
        Self { retry_after: None, limit: None, mistake: Some(mistake.to_string().into()) }
    }

    /// When the same call may pass. `None` if it never can, as when it costs more than the burst.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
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

#[cfg(feature = "policy")]
impl From<&crate::Decision> for Refused {
    fn from(decision: &crate::Decision) -> Self {
        Self {
            limit: decision.limit().map(Into::into),
            ..Self::for_at_least(decision.retry_after())
        }
    }
}

#[cfg(feature = "policy")]
impl From<crate::RequestError> for Refused {
    fn from(error: crate::RequestError) -> Self {
        Self::by_mistake(error)
    }
}

/// 429 with `Retry-After`, so that a handler can pass it on with `?`.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refused {
    fn into_response(self) -> axum::response::Response {
        use http::{StatusCode, header::RETRY_AFTER};
        let status = if self.mistake.is_some() {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::TOO_MANY_REQUESTS
        };
        let mut response = crate::http::error_response(status, &self.to_string());
        let seconds = self.retry_after.map(|wait| crate::clock::micros(wait).div_ceil(1_000_000));
        response.headers_mut().extend(seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
        response.map(Into::into)
    }
}
