//! The tower layer: an engine in front of any HTTP or gRPC service.

mod body;
mod in_flight;
mod service;

use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::{Arc, Once},
};

use http::{Extensions, request::Parts};

use super::HttpRequest;
use crate::{
    Engine, EngineError, Policy, RequestError,
    policy::Limit,
    request::{Peer, Reporting, Source, names},
};
pub use body::ResponseBody;
pub use in_flight::InFlight;
pub use service::{RateLimit, ResponseFuture};

/// Enforces a policy on a tower service, such as an axum router or a tonic server.
///
/// ```
/// use axum::{Router, routing::get};
/// use tidegate::http::RateLimitLayer;
///
/// let app: Router = Router::new().route("/", get(async || "hello")).layer(RateLimitLayer::per_ip("100/s")?);
/// // Serve it with `app.into_make_service_with_connect_info::<std::net::SocketAddr>()`.
/// # Ok::<(), tidegate::EngineError>(())
/// ```
///
/// It answers a refused request itself, in gRPC's terms if it is a gRPC call. An allowed one waits for its
/// turn, and its response gets the rate-limit headers. Permits are held until the response's body ends, and
/// the limits are told how it went. Clones share their counters.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer {
    shared: Arc<Shared>,
    peer: Option<IpAddr>,
}

type Extract<T> = Arc<dyn Fn(&Parts) -> Option<T> + Send + Sync>;

#[derive(Clone)]
struct Shared {
    engine: Arc<Engine>,
    attributes: Vec<(String, Extract<String>)>,
    peer: Option<Extract<IpAddr>>,
    has_looked_for_gaps: Arc<Once>,
    has_missed_a_peer: Arc<Once>,
}

impl RateLimitLayer {
    /// On an engine of your own, such as one [on Redis](Engine::builder).
    pub fn new(engine: impl Into<Arc<Engine>>) -> Self {
        let shared = Shared {
            engine: engine.into(),
            attributes: Vec::new(),
            peer: None,
            has_looked_for_gaps: Arc::new(Once::new()),
            has_missed_a_peer: Arc::new(Once::new()),
        };
        Self { shared: Arc::new(shared), peer: None }
    }

    /// On a policy file, which is reloaded when it changes.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, EngineError> {
        Engine::from_file(path).map(Self::new)
    }

    /// On a policy that stays as it is, such as one [built in code](Policy::builder).
    pub fn from_policy(policy: Policy) -> Result<Self, EngineError> {
        Engine::new(policy).map(Self::new)
    }

    /// One rate for each client address, such as `"100/s"`.
    pub fn per_ip(rate: impl ToString) -> Result<Self, EngineError> {
        Self::from_policy(Policy::builder().limit(Limit::rate("per-ip", rate).key("ip")).build()?)
    }

    /// Gives the policy an attribute from one of the request's extensions, such as the signed-in user.
    /// Whatever inserts the extension must run first. Without it, the attribute is absent.
    ///
    /// ```
    /// # use tidegate::http::RateLimitLayer;
    /// #[derive(Clone)]
    /// struct User { id: u64 }
    ///
    /// let policy = "limits: [{name: per-user, key: user, rate: 10/s}]".parse()?;
    /// let layer = RateLimitLayer::from_policy(policy)?.attribute("user", |user: &User| user.id);
    /// # Ok::<(), tidegate::EngineError>(())
    /// ```
    pub fn attribute<T: Send + Sync + 'static, V: ToString>(
        self,
        name: &str,
        read: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Self {
        self.attribute_from(name, move |head| head.extensions.get().map(&read))
    }

    /// As [`attribute`](Self::attribute), from any part of the request's head.
    pub fn attribute_from<V: ToString>(
        mut self,
        name: &str,
        read: impl Fn(&Parts) -> Option<V> + Send + Sync + 'static,
    ) -> Self {
        let name = names::canonical(name.into()).into_owned();
        let attributes = &mut Arc::make_mut(&mut self.shared).attributes;
        attributes.retain(|(other, _)| *other != name);
        attributes.push((name, Arc::new(move |head| Some(read(head)?.to_string()))));
        self
    }

    /// The same layer, for one connection of a server that you accept connections for yourself.
    #[inline]
    pub fn for_peer(&self, peer: IpAddr) -> Self {
        Self { shared: self.shared.clone(), peer: Some(peer) }
    }

    /// Finds the address of the connection's other end. By default it is looked for among the extensions,
    /// as a `SocketAddr` or as what axum and tonic put there. If the policy reads `ip` and there is none,
    /// the request gets a 500 that says so.
    pub fn peer_from(
        mut self,
        read: impl Fn(&Parts) -> Option<IpAddr> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.shared).peer = Some(Arc::new(read));
        self
    }

    /// The engine that it runs on.
    #[inline]
    pub fn engine(&self) -> &Arc<Engine> {
        &self.shared.engine
    }

    #[inline]
    fn request<'a>(&'a self, head: &'a Parts) -> Arrived<'a> {
        Arrived { layer: self, http: HttpRequest::new(head, Peer::Unknown, Reporting::Observed) }
    }

    /// A limit on something that no request has would never apply.
    fn warn_of_gaps(&self) {
        let policy = self.engine().policy();
        for name in policy.caller_attributes() {
            if self.shared.attributes.iter().all(|(given, _)| given != name) {
                tracing::warn!(
                    "no HTTP request has `{name}`; derive it under `attributes`, or give it to the layer"
                );
            }
        }
    }

    fn log(&self, error: &RequestError) {
        if *error == RequestError::NoPeer {
            self.shared.has_missed_a_peer.call_once(|| tracing::error!("{error}"));
        }
    }
}

impl<S> tower::Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    #[inline]
    fn layer(&self, inner: S) -> RateLimit<S> {
        self.shared.has_looked_for_gaps.call_once(|| self.warn_of_gaps());
        RateLimit { layer: self.clone(), inner }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("RateLimitLayer").field(self.engine()).finish()
    }
}

fn usual_peer(extensions: &Extensions) -> Option<SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::ConnectInfo(peer)) = extensions.get() {
        return Some(*peer);
    }
    #[cfg(feature = "tonic")]
    if let Some(connection) = extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return connection.remote_addr();
    }
    extensions.get().copied()
}

/// The target as the client sent it. Inside `Router::nest`, axum has cut the prefix off the request's own.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
fn original_target(head: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = head.extensions.get() {
        return uri.path_and_query().map(|target| target.as_str());
    }
    None
}

/// A request with what the layer adds to it. Nothing is worked out unless the policy reads it.
struct Arrived<'a> {
    layer: &'a RateLimitLayer,
    http: HttpRequest<'a>,
}

impl Source for Arrived<'_> {
    #[inline]
    fn values<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = Cow<'a, str>> {
        let extra = self.layer.shared.attributes.iter().find(|(given, _)| given == name);
        let own = match extra {
            Some((_, read)) => read(self.http.head).map(Cow::Owned),
            None if name == "path" => original_target(self.http.head).map(Cow::Borrowed),
            None => None,
        };
        // A client must not be able to stand in for an extension that is absent.
        let is_replaced = extra.is_some() || own.is_some();
        own.into_iter().chain(self.http.values(if is_replaced { "" } else { name }))
    }

    fn peer(&self) -> Option<Peer> {
        let found = self.layer.peer.or_else(|| match &self.layer.shared.peer {
            Some(read) => read(self.http.head),
            None => usual_peer(&self.http.head.extensions).map(|peer| peer.ip()),
        });
        Some(found.map_or(Peer::Unknown, Peer::Client))
    }

    fn cost(&self) -> u64 {
        1
    }

    fn is_preflight(&self) -> bool {
        self.http.is_preflight()
    }

    fn reporting(&self) -> Reporting {
        Reporting::Observed
    }
}
