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

#[cfg(feature = "policy")]
impl From<&crate::Decision> for Refused {
    fn from(decision: &crate::Decision) -> Self {
        Self {
            status: decision.status(),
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

/// Its status with `Retry-After`, so that a handler can pass it on with `?`.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refused {
    fn into_response(self) -> axum::response::Response {
        use http::{StatusCode, header::RETRY_AFTER};
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        let mut response = crate::http::error_response(status, &self.to_string());
        let seconds = self.retry_after.map(|wait| crate::clock::micros(wait).div_ceil(1_000_000));
        response.headers_mut().extend(seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
        response.map(Into::into)
    }
}

/// `RESOURCE_EXHAUSTED` and the like, with the wait in `grpc-retry-pushback-ms`.
#[cfg(feature = "tonic")]
impl From<Refused> for tonic::Status {
    fn from(refused: Refused) -> Self {
        let mut response = http::Response::default();
        crate::http::into_grpc(
            refused.status,
            &refused.to_string(),
            refused.retry_after,
            &mut response,
        );
        response.headers_mut().remove(http::header::CONTENT_TYPE);
        Self::from_header_map(response.headers())
            .unwrap_or_else(|| Self::resource_exhausted(refused.to_string()))
    }
}
