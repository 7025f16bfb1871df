//! Who may ask for decisions. Whoever can, can spend anyone's quota.

use std::sync::Arc;

use anyhow::ensure;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use subtle::ConstantTimeEq;
use tidegate::http::error_response;

use crate::{log_throttle::LogThrottle, server::Caller};

/// What a caller must show. With both a token and certificates set, it must show both.
#[derive(Clone, Default)]
pub(crate) struct Access {
    token: Option<Arc<str>>,
    needs_certificate: bool,
    complaints: Arc<LogThrottle>,
}

impl Access {
    pub(crate) fn new(token: Option<&str>, needs_certificate: bool) -> anyhow::Result<Self> {
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim());
        let fits_a_header =
            |token: &str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            token.is_none_or(fits_a_header),
            "the token must be one word of visible ASCII, and not empty"
        );
        Ok(Self { token: token.map(Arc::from), needs_certificate, complaints: Arc::default() })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.token.is_none() && !self.needs_certificate
    }

    /// What the caller has failed to show.
    pub(crate) fn lack(&self, headers: &HeaderMap, caller: Caller) -> Option<&'static str> {
        let lack = if self.needs_certificate && !caller.has_certificate {
            Some("Connect with a client certificate.")
        } else if self.token.as_ref().is_some_and(|token| !carries(headers, token)) {
            Some("Send the server's token in X-Tidegate-Token, or as a bearer token.")
        } else {
            None
        };
        // A gateway may take this for an outage, and let everything through without a word.
        if lack.is_some() && self.complaints.is_due(std::time::Duration::from_secs(60)) {
            tracing::warn!(
                "turned away a call from {}, which lacks the token or certificate",
                caller.ip
            );
        }
        lack
    }

    pub(crate) fn refusal(&self, headers: &HeaderMap, caller: Caller) -> Option<Response<Bytes>> {
        let mut response = error_response(StatusCode::UNAUTHORIZED, self.lack(headers, caller)?);
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        Some(response)
    }
}

/// At forward-auth `Authorization` is the client's own, which is why there is a second header.
fn carries(headers: &HeaderMap, token: &str) -> bool {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, credentials) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(credentials)
    });
    let own = headers.get("x-tidegate-token").map(HeaderValue::as_bytes);
    own.into_iter().chain(bearer).any(|shown| shown.ct_eq(token.as_bytes()).into())
}
