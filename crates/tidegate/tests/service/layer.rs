//! The tower layer, around plain services.

use std::{convert::Infallible, net::SocketAddr};

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body_util::BodyExt;
use tidegate::{
    Ending, Engine, ManualClock,
    http::{InFlight, RateLimitLayer, ResponseBody},
};
use tower::{Layer, ServiceExt, service_fn};

use crate::{ready, seconds};

fn on_a_clock(limits: &str) -> (RateLimitLayer, ManualClock) {
    let clock = ManualClock::default();
    let engine = Engine::builder(format!("limits: [{limits}]").parse().unwrap())
        .clock(&clock)
        .build()
        .unwrap();
    (RateLimitLayer::new(engine), clock)
}

/// `/fail` is an error, `/grpc` one in its trailers, `/401` that status, and `/dear` reports a cost of 5. The rest stream two frames.
async fn call(
    layer: &RateLimitLayer,
    request: Request<()>,
) -> Result<Response<ResponseBody<Body>>, &'static str> {
    let service = service_fn(async |request: Request<()>| match request.uri().path() {
        "/fail" => Err("failed"),
        "/grpc" => {
            let internal =
                http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 13.into())]);
            let body = Body::new(Body::from("a").with_trailers(async { Some(Ok(internal)) }));
            Ok(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
        }
        "/401" => Ok(Response::builder().status(401).body(Body::empty()).unwrap()),
        path => {
            let in_flight = request.extensions().get::<InFlight>().filter(|_| path == "/dear");
            in_flight
                .into_iter()
                .for_each(|work| work.ticket().finish(Ending::success().with_cost(5)));
            Ok(Response::new(Body::from_stream(stream::iter(
                ["a", "b"].map(|text| Ok::<_, Infallible>(Bytes::from(text))),
            ))))
        }
    });
    layer.layer(service).oneshot(request).await
}

fn get(path: &str) -> Request<()> {
    Request::get(path).body(()).unwrap()
}

async fn status(layer: &RateLimitLayer, request: Request<()>) -> u16 {
    call(layer, request).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_missing_peer_is_loud_only_if_the_policy_needs_one() {
    let layer = RateLimitLayer::per_ip("1/min").unwrap();
    let response = call(&layer, get("/")).await.unwrap();
    assert_eq!(response.status(), 500);
    let body = response.into_body().collect().await.unwrap().to_bytes();
    assert!(str::from_utf8(&body).unwrap().contains("into_make_service_with_connect_info"));
    assert_eq!(status(&on_a_clock("{name: a, rate: 1/s}").0, get("/")).await, 200);

    let peer: SocketAddr = "192.0.2.1:5".parse().unwrap();
    assert_eq!(status(&layer, Request::get("/").extension(peer).body(()).unwrap()).await, 200);
    assert_eq!(status(&layer.for_peer(peer.ip()), get("/")).await, 429);
    assert_eq!(status(&layer.peer_from(move |_| Some(peer.ip())), get("/")).await, 429);
}

#[tokio::test]
async fn an_extension_gives_an_attribute_that_a_client_cannot() {
    let (layer, _) = on_a_clock("{name: a, key: header.x-user, on_missing: deny, rate: 1/min}");
    let layer = layer.attribute("header.X-User", |id: &u32| *id);
    let user = |id: u32| Request::get("/").extension(id).body(()).unwrap();
    assert_eq!(
        [
            status(&layer, user(1)).await,
            status(&layer, user(1)).await,
            status(&layer, user(2)).await
        ],
        [200, 429, 200]
    );
    assert_eq!(
        status(&layer, Request::get("/").header("x-user", "3").body(()).unwrap()).await,
        403
    );
}

#[tokio::test]
async fn a_permit_is_held_until_the_body_ends_and_the_next_request_then_runs() {
    let (layer, _) = on_a_clock("{name: a, concurrency: 1, queue: 1}");
    let mut body = call(&layer, get("/")).await.unwrap().into_body();
    assert!(
        ready(&mut Box::pin(call(&layer, get("/")))).is_none(),
        "it queues, and leaves when dropped"
    );
    let mut queued = Box::pin(call(&layer, get("/")));
    assert!(ready(&mut queued).is_none());
    assert_eq!(status(&layer, get("/")).await, 503);
    body.frame().await.unwrap().unwrap();
    assert!(ready(&mut queued).is_none());
    while body.frame().await.is_some() {}
    assert_eq!(
        queued.await.unwrap().headers()["ratelimit-policy"],
        "\"a\";q=1;qu=\"concurrent-requests\""
    );
}

#[tokio::test]
async fn a_delay_is_waited_out_on_the_engines_clock() {
    let (layer, clock) = on_a_clock("{name: a, rate: 1/min, max_wait: 1h}");
    assert_eq!(status(&layer, get("/")).await, 200);
    let mut delayed = Box::pin(status(&layer, get("/")));
    assert_eq!(ready(&mut delayed), None);
    clock.advance(seconds(59));
    assert_eq!(ready(&mut delayed), None);
    clock.advance(seconds(1));
    assert_eq!(ready(&mut delayed), Some(200));
}

#[tokio::test]
async fn the_limits_hear_how_requests_end() {
    let (layer, _) = on_a_clock("{name: a, breaker: {min_calls: 2}}");
    for _ in 0..2 {
        assert_eq!(call(&layer, get("/fail")).await.unwrap_err(), "failed");
    }
    assert_eq!(status(&layer, get("/")).await, 503);

    let (layer, _) = on_a_clock("{name: a, breaker: {min_calls: 1}}");
    call(&layer, get("/grpc")).await.unwrap().into_body().collect().await.unwrap();
    assert_eq!(status(&layer, get("/")).await, 503);

    let (layer, _) = on_a_clock("{name: a, rate: 1/h, count: {status: [401]}}");
    for (path, expected) in [("/", 200), ("/", 200), ("/401", 401), ("/", 429)] {
        assert_eq!(status(&layer, get(path)).await, expected);
    }

    let (layer, _) = on_a_clock("{name: a, rate: 9/h, settle_from: header.x-cost}");
    assert_eq!(status(&layer, get("/dear")).await, 200);
    assert_eq!(call(&layer, get("/")).await.unwrap().headers()["x-ratelimit-remaining"], "3");
}

#[tokio::test]
async fn a_file_is_followed_and_a_bad_one_changes_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write =
        |rate: &str| std::fs::write(&file, format!("limits: [{{name: a, rate: {rate}}}]")).unwrap();
    write("1/h");
    let layer = RateLimitLayer::from_file(&file).unwrap();
    assert_eq!(status(&layer, get("/")).await, 200);
    write("broken");
    assert_eq!(status(&layer, get("/")).await, 429);
    let before = layer.engine().policy().version();
    write("2/h");
    tidegate_testkit::wait_until("the reload", || layer.engine().policy().version() != before);
    assert_eq!([status(&layer, get("/")).await, status(&layer, get("/")).await], [200, 429]);
}

#[test]
fn a_policy_in_code_is_checked_as_a_file_is() {
    use tidegate::{Policy, policy::Limit};
    let login = || {
        Limit::rate("login", "5/min")
            .key("ip")
            .key("user")
            .matching("path", "/login")
            .matching("method", "POST")
    };
    let built = Policy::builder()
        .allow("path", "/health")
        .limit(login().burst(2).set("max_wait", "1s"))
        .build();
    let written = "{allow: {path: /health}, limits: [{name: login, rate: 5/min, key: [ip, user], burst: 2, max_wait: 1s,
        match: {method: POST, path: /login}}]}";
    assert_eq!(built.unwrap().to_string(), written.parse::<Policy>().unwrap().to_string());
    let typo = Policy::builder().limit(login().set("brust", 2)).build().unwrap_err();
    assert!(typo.to_string().contains("did you mean `burst`"), "{typo}");
}

#[tokio::test]
async fn inside_a_nested_router_the_path_is_the_one_that_the_client_sent() {
    let (layer, _) =
        on_a_clock("{name: l, match: {path: /api/export/*}, key: query.id, rate: 1/h}");
    let exports =
        axum::Router::new().route("/export/all", axum::routing::get(async || "")).layer(layer);
    let app = axum::Router::new().nest("/api", exports);
    for expected in [200, 429] {
        let request = get("/api/export/all?id=1").map(|()| Body::empty());
        assert_eq!(app.clone().oneshot(request).await.unwrap().status(), expected);
    }
}

#[tokio::test]
async fn a_body_that_is_cut_off_is_a_failure_for_a_breaker_and_its_probe() {
    let (layer, clock) =
        on_a_clock("{name: l, breaker: {errors: 100%, min_calls: 3, open_for: 5s}}");
    let cutting = service_fn(async |_: Request<()>| {
        let frames = stream::iter([Ok(Bytes::from("a")), Err("cut off")]);
        Ok::<_, Infallible>(Response::new(Body::from_stream(frames)))
    });
    let status = async || {
        let (head, body) = layer.layer(cutting).oneshot(get("/")).await.unwrap().into_parts();
        assert_eq!(body.collect().await.is_err(), head.status == 200);
        head.status.as_u16()
    };
    assert_eq!(
        [status().await, status().await, status().await, status().await],
        [200, 200, 200, 503]
    );
    clock.advance(seconds(5));
    assert_eq!([status().await, status().await], [200, 503]);
}
