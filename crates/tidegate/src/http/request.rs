//! An HTTP request as a source of attributes.

use std::{borrow::Cow, net::IpAddr, time::Duration};

use http::{HeaderName, HeaderValue, header, request::Parts};

use crate::{
    Decision, Engine, Pending, RequestError,
    admission::Options,
    clock::micros,
    policy::attributes::fields::decode_text,
    request::{Peer, Reporting, Source},
};

static FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
static FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

/// The head of an HTTP request, and who sent it.
#[derive(Clone, Copy, Debug)]
pub struct HttpRequest<'a> {
    pub(super) head: &'a Parts,
    peer: Peer,
    reporting: Reporting,
    /// Attributes from the gateway's own configuration.
    given: &'a [(String, String)],
}

impl<'a> HttpRequest<'a> {
    #[inline]
    pub(super) fn new(head: &'a Parts, peer: Peer, reporting: Reporting) -> Self {
        Self { head, peer, reporting, given: &[] }
    }

    /// A request that `peer` sent for itself or, if it is a trusted proxy, passed on.
    pub fn from_client(head: &'a Parts, peer: IpAddr) -> Self {
        Self::new(head, Peer::Client(peer), Reporting::Observed)
    }

    /// A forward-auth call: the gateway at `peer` describes a client's request in
    /// `X-Forwarded-Method`, `-Host`, `-Uri` and `-For`, and passes on its other headers.
    pub fn from_gateway(head: &'a Parts, peer: IpAddr) -> Self {
        Self::new(head, Peer::Gateway(peer), Reporting::Never)
    }

    /// Its gateway takes a ticket as text, and reports with that how the request ends.
    #[doc(hidden)]
    pub fn reported_by_ticket(self) -> Self {
        Self { reporting: Reporting::ByTicket, ..self }
    }

    /// Adds attributes that no HTTP request has, such as `domain`.
    #[doc(hidden)]
    pub fn with_attributes(self, given: &'a [(String, String)]) -> Self {
        Self { given, ..self }
    }

    pub(super) fn is_from_gateway(&self) -> bool {
        matches!(self.peer, Peer::Gateway(_))
    }

    /// Whether it is a gRPC call, which is told of a refusal in gRPC's own terms.
    pub fn is_grpc(&self) -> bool {
        let media_type = self.head.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
        self.head.version == http::Version::HTTP_2
            && matches!(
                media_type.and_then(|media_type| media_type.strip_prefix(b"application/grpc")),
                Some([] | [b'+' | b';', ..])
            )
    }
}

impl Engine {
    /// As [`check`](Self::check), for an HTTP request at a cost of 1.
    pub fn check_http(&self, request: &HttpRequest<'_>) -> Result<Decision, RequestError> {
        self.submit_http(request).map(Pending::wait)
    }

    /// As [`submit`](Self::submit), for an HTTP request at a cost of 1.
    pub fn submit_http(&self, request: &HttpRequest<'_>) -> Result<Pending, RequestError> {
        self.start_http(request, Options::of(request))
    }

    /// As [`submit_http`](Self::submit_http), for a gateway. It waits out any delay, or refuses a request that would
    /// wait past the `timeout`, and shows the observer the decision.
    #[doc(hidden)]
    pub async fn admit_for_gateway(
        &self,
        request: &HttpRequest<'_>,
        timeout: Option<Duration>,
    ) -> Result<Decision, RequestError> {
        let (timeout, options) = (timeout.map(micros), Options::of(request).waiting_for_turn());
        let decision =
            self.start_http(request, Options { is_gateway: true, timeout, ..options })?.await;
        self.observe_from(request, &decision);
        Ok(decision)
    }

    fn start_http(
        &self,
        request: &HttpRequest<'_>,
        options: Options,
    ) -> Result<Pending, RequestError> {
        if request.is_from_gateway() && request.values("path").all(|uri| uri.is_empty()) {
            return Err(RequestError::MissingUri);
        }
        self.start(request, options)
    }
}

impl Source for HttpRequest<'_> {
    #[inline]
    fn values<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = Cow<'a, str>> {
        let Parts { method, uri, headers, .. } = self.head;
        let lines = |name: &HeaderName| Some(headers.get_all(name));
        let (single, lines) = match (name, self.is_from_gateway()) {
            ("method", true) if headers.contains_key(&FORWARDED_METHOD) => {
                (None, lines(&FORWARDED_METHOD))
            }
            ("host", true) if headers.contains_key(&FORWARDED_HOST) => {
                (None, lines(&FORWARDED_HOST))
            }
            ("path", true) => (None, lines(&FORWARDED_URI)),
            ("method", _) => (Some(method.as_str()), None),
            ("host", _) => {
                uri.host().map_or_else(|| (None, lines(&header::HOST)), |host| (Some(host), None))
            }
            ("path", _) => (Some(uri.path_and_query().map_or("/", |target| target.as_str())), None),
            _ if let Some(name) = name.strip_prefix("header.") => {
                (None, Some(headers.get_all(name)))
            }
            _ => (
                self.given.iter().find(|(given, _)| given == name).map(|(_, value)| &**value),
                None,
            ),
        };
        let lines = lines.into_iter().flatten().map(|line| decode_text(line.as_bytes()));
        single.map(Cow::Borrowed).into_iter().chain(lines)
    }

    fn peer(&self) -> Option<Peer> {
        Some(self.peer)
    }

    fn cost(&self) -> u64 {
        1
    }

    fn reporting(&self) -> Reporting {
        self.reporting
    }

    fn is_preflight(&self) -> bool {
        let headers = &self.head.headers;
        // A browser's preflight has none of these, and a request that has them is after real work.
        let carries_something = || {
            let names =
                [header::AUTHORIZATION, header::COOKIE, header::TRANSFER_ENCODING, header::UPGRADE];
            names.iter().any(|name| headers.contains_key(name))
                || headers.keys().any(|name| name.as_str().ends_with("key"))
                || headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0")
        };
        headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
            && headers.contains_key(header::ORIGIN)
            && self.values("method").all(|method| method == "OPTIONS")
            && !carries_something()
    }
}
