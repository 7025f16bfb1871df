//! A [`Refused`] as the response of an axum or tonic handler.

use crate::Refused;

/// Its status with `Retry-After`, so that a handler can pass it on with `?`.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refused {
    fn into_response(self) -> axum::response::Response {
        use http::{StatusCode, header::RETRY_AFTER};
        let status = StatusCode::from_u16(self.status()).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        let mut response = super::error_response(status, &self.to_string());
        let seconds = self.retry_after().map(|wait| crate::clock::micros(wait).div_ceil(1_000_000));
        response.headers_mut().extend(seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
        response.map(Into::into)
    }
}

/// `RESOURCE_EXHAUSTED` and the like, with the wait in `grpc-retry-pushback-ms`.
#[cfg(feature = "tonic")]
impl From<Refused> for tonic::Status {
    fn from(refused: Refused) -> Self {
        let mut response = http::Response::default();
        super::into_grpc(
            refused.status(),
            &refused.to_string(),
            refused.retry_after(),
            &mut response,
        );
        response.headers_mut().remove(http::header::CONTENT_TYPE);
        Self::from_header_map(response.headers())
            .unwrap_or_else(|| Self::resource_exhausted(refused.to_string()))
    }
}
