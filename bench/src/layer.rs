//! What the tower layer adds to a request, beside tower-governor with its headers on.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    pin::pin,
    task::{Context, Poll, Waker},
};

use axum::{body::Body, extract::ConnectInfo};
use hyper::{Request, Response};
use tidegate::{Policy, http::RateLimitLayer, policy::Limit};
use tower::{Layer, Service, service_fn};
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};

use crate::measure::{Keys, medians, nanos_per_call};

const CALLS: u64 = 1_000_000;

fn is_served<B>(
    service: &mut impl Service<Request<Body>, Response = Response<B>>,
    key: u64,
) -> bool {
    let peer = SocketAddr::from((Ipv4Addr::from_bits(key as u32), 40_000));
    let mut request = Request::new(Body::empty());
    request.extensions_mut().insert(ConnectInfo(peer));
    let answer = pin!(service.call(request)).poll(&mut Context::from_waker(Waker::noop()));
    matches!(std::hint::black_box(&answer), Poll::Ready(Ok(response)) if response.status() == 200)
}

/// Every key has been seen once before the clock starts.
fn timed<B>(
    mut service: impl Service<Request<Body>, Response = Response<B>>,
    count: u64,
) -> impl FnMut() -> f64 {
    assert!((0..count).all(|key| is_served(&mut service, key)));
    let mut keys = Keys::new(count, 1);
    move || nanos_per_call(CALLS, || is_served(&mut service, keys.next_number()))
}

pub(crate) fn run() {
    println!("The tower layer: ns added to a request, with one limit for each address");
    // As most handlers' responses do, it has a header already.
    let app = service_fn(|_: Request<Body>| {
        let mut response = Response::new(Body::empty());
        response.headers_mut().insert(
            hyper::header::CONTENT_TYPE,
            hyper::header::HeaderValue::from_static("text/plain"),
        );
        std::future::ready(Ok::<_, Infallible>(response))
    });
    for count in [1, 10_000, 1_000_000] {
        let limit = Limit::rate("per-ip", "1/h").burst(100_000_000).key("ip");
        let ours =
            RateLimitLayer::from_policy(Policy::builder().limit(limit).build().expect("a policy"));
        let config = GovernorConfigBuilder::default()
            .per_second(60)
            .burst_size(100_000_000)
            .use_headers()
            .finish();
        let [bare, ours, theirs] = medians([
            &mut timed(app, count),
            &mut timed(ours.expect("a layer").layer(app), count),
            &mut timed(GovernorLayer::new(config.expect("a quota")).layer(app), count),
        ]);
        let (ours, theirs) = (ours - bare, theirs - bare);
        println!(
            "{count:>9} keys   Tidegate {ours:.0}, with five headers   tower-governor {theirs:.0}, with two ({:.2}x)",
            theirs / ours
        );
    }
}
