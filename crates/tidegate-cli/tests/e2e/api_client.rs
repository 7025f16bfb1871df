//! The library's client for the JSON API, against the real server.

use std::time::Duration;

use nix::sys::signal::Signal;
use tidegate::{
    Ending, Request,
    client::{Client, ClientError, WhenDown},
};

use crate::support::{Server, client, eventually};

fn client_of(server: &Server) -> Client {
    Client::with_http(&server.api, client().build().unwrap())
        .unwrap()
        .timeout(Duration::from_secs(20))
}

#[tokio::test]
async fn a_dropped_ticket_frees_its_permit_and_keeps_its_count() {
    let policy =
        "limits: [{name: one, concurrency: 1}, {name: failures, rate: 2/h, count: errors}]";
    let server = Server::serving(policy, "--token sesame").await;
    let (limits, request) = (client_of(&server), Request::new());
    assert!(matches!(limits.check(&request).await, Err(ClientError::Rejected { status: 401, .. })));
    let limits = limits.token("sesame");

    let mut first = limits.check(&request).await.unwrap();
    let refused = limits.check(&request).await.unwrap();
    assert_eq!(
        (refused.status(), refused.limit(), refused.server_failed()),
        (503, Some("one"), false)
    );
    let ticket = first.take_ticket().unwrap();
    ticket.renew().await.unwrap();
    ticket.finish(Ending::success()).await.unwrap();
    for _ in 0..2 {
        eventually("the permit", async || limits.check(&request).await.unwrap().is_allowed()).await;
    }
    assert_eq!(limits.check(&request).await.unwrap().limit(), Some("failures"));
}

#[tokio::test]
async fn a_queue_is_waited_for_but_a_silent_server_is_not() {
    let server =
        Server::serving("limits: [{name: one, concurrency: 1, max_wait: 1500ms}]", "").await;
    let (hasty, request) = (|| client_of(&server).timeout(Duration::from_secs(1)), Request::new());
    let _holder = client_of(&server).check(&request).await.unwrap();
    let queued = hasty().check(&request).await.unwrap();
    assert_eq!((queued.is_allowed(), queued.server_failed()), (false, false));

    server.signal(Signal::SIGSTOP);
    let (open, closed) = (hasty(), hasty().when_down(WhenDown::Deny));
    let (allowed, denied) = tokio::join!(open.check(&request), closed.check(&request));
    let (allowed, denied) = (allowed.unwrap(), denied.unwrap());
    assert_eq!(
        [(allowed.status(), allowed.server_failed()), (denied.status(), denied.server_failed())],
        [(200, true), (503, true)]
    );
    assert!(
        futures_util::FutureExt::now_or_never(open.check(&request)).is_some(),
        "the next does not wait"
    );
    server.signal(Signal::SIGCONT);
    eventually("recovery", async || !open.check(&request).await.unwrap().server_failed()).await;
}
