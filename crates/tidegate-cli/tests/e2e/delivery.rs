//! Every answer reaches its client as HTTP says it should, and no client or log reader can hold the server up.

use std::{future::poll_fn, process::Stdio};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tidegate_testkit::free_port;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::{
    Backend, Folder, Server, Wire, client, eventually, soon, start_nginx, status,
};

const OPEN: &str = "limits: []";
const ONE_AT_A_TIME: &str = "limits: [{name: l, concurrency: 1}]";
const GET: &str = "GET / HTTP/1.1\nhost: a\n\n";

pub(crate) async fn http2(url: &str) -> h2::client::SendRequest<Bytes> {
    let stream = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn get(sender: &mut h2::client::SendRequest<Bytes>) -> h2::client::ResponseFuture {
    sender.send_request(Request::get("http://a/").body(()).unwrap(), true).unwrap().0
}

/// A backend that reads a request's head, writes these bytes, and closes.
async fn scripted(answer: impl Into<Bytes>) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), answer.into());
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let answer = answer.clone();
            tokio::spawn(async move {
                stream.read(&mut [0; 4_096]).await.and(stream.write_all(&answer).await)
            });
        }
    });
    url
}

/// A backend on HTTP/2 that sends early hints, and then a head of 20 KiB.
async fn hinting_over_http2() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("h2c://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((_, mut reply))) = connection.accept().await {
                    let hints = Response::builder().status(103).header("link", "</a.css>");
                    reply.send_informational(hints.body(()).unwrap()).unwrap();
                    let last = Response::builder().header("x-large", "a".repeat(20 << 10));
                    reply.send_response(last.body(()).unwrap(), true).unwrap();
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn uploads_that_queue_on_one_http2_connection_all_pass() {
    let backend = Backend::start().await;
    let server =
        Server::proxying("limits: [{name: l, concurrency: 5, queue: 100}]", &backend.url, "").await;
    let client = client().http2_prior_knowledge().build().unwrap();
    for size in [100 << 10, 600 << 10] {
        let uploads = (0..50).map(|_| status(client.post(&server.proxy).body(vec![b'a'; size])));
        assert_eq!(join_all(uploads).await, [200; 50]);
    }
}

#[tokio::test]
async fn no_request_is_lost_to_a_goaway_in_nginx() {
    let (folder, port, app) = (Folder::with(&[]), free_port(), Backend::start().await);
    let config = format!(
        "server {{ listen 127.0.0.1:{port} http2; keepalive_requests 25; client_body_buffer_size 1m;
            location / {{ proxy_pass {}; }} }}",
        app.url
    );
    let _nginx = start_nginx(&folder, "", &config, port);
    let server = Server::proxying(OPEN, &format!("h2c://127.0.0.1:{port}"), "").await;
    let post = async |nth: usize| {
        for round in 0..25 {
            let body = format!("{nth}.{round};").repeat(if round % 8 == 0 { 20_000 } else { 1 });
            let response =
                server.client.post(&server.proxy).body(body.clone()).send().await.unwrap();
            assert_eq!(response.status(), 200);
            assert!(response.json::<Value>().await.unwrap()["body"] == body);
        }
    };
    join_all((0..16).map(post)).await;
    assert_eq!(app.requests(), 16 * 25, "none was processed twice");
}

#[tokio::test]
async fn head_over_http2_gets_headers_only() {
    let server = Server::proxying("limits: [{name: l, rate: 0/s}]", "http://127.0.0.1:1", "").await;
    for (url, expected) in [(&server.api, 200), (&server.proxy, 429), (&server.admin, 404)] {
        let request = Request::head("http://a/healthz").body(()).unwrap();
        let response = http2(url).await.send_request(request, true).unwrap().0.await.unwrap();
        assert!(response.status() == expected && response.body().is_end_stream(), "{response:?}");
        assert!(
            response.headers()["content-length"] != "0" && response.headers().contains_key("date")
        );
    }
}

#[tokio::test]
async fn over_http2_an_admitted_upload_is_told_to_continue() {
    let backend = Backend::start().await;
    let server = Server::proxying("limits: [{name: l, rate: 1/h}]", &backend.url, "").await;
    let mut sender = http2(&server.proxy).await;
    for (interim, last) in [(Some(100), 200), (None, 429)] {
        let request = Request::post("http://a/").header("expect", "100-continue").body(()).unwrap();
        let (mut response, mut body) = sender.send_request(request, false).unwrap();
        let first =
            soon("an answer", poll_fn(|context| response.poll_informational(context))).await;
        assert_eq!(first.map(|first| first.unwrap().status().as_u16()), interim);
        let _ = body.send_data("a".into(), true);
        assert_eq!(response.await.unwrap().status(), last);
    }
}

#[tokio::test]
async fn early_hints_and_a_large_head_cross_between_any_versions() {
    let many_cookies = format!("set-cookie: a={}\r\n", "a".repeat(100)).repeat(200);
    let answer = format!(
        "HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n\r\nHTTP/1.1 200 OK\r\n{many_cookies}connection: close\r\n\r\n"
    );
    for backend in [scripted(answer).await, hinting_over_http2().await] {
        let server = Server::proxying(OPEN, &backend, "").await;
        let answer = Wire::send(&server.proxy, GET).await.read_until("200 OK").await;
        assert!(
            answer.starts_with("HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n\r\nHTTP/1.1 200 OK"),
            "{answer}"
        );
        let answer = Wire::send(&server.proxy, "GET / HTTP/1.0\n\n").await.read_until("\r\n").await;
        assert!(answer.starts_with("HTTP/1.0 200 OK"), "{answer}");

        let mut response = get(&mut http2(&server.proxy).await);
        let hints = poll_fn(|context| response.poll_informational(context)).await.unwrap().unwrap();
        assert_eq!(hints.headers()["link"], "</a.css>");
        assert_eq!(response.await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_client_that_stops_sending_is_answered_and_one_that_leaves_is_forgotten() {
    let backend = Backend::start().await;
    let server = Server::proxying(ONE_AT_A_TIME, &backend.url, "").await;
    let held = "POST /held HTTP/1.1\nhost: a\ncontent-length: 2\n\nhi";
    let mut wire = Wire::send(&server.proxy, held).await;
    wire.stop_sending().await;
    backend.has_received(1).await;
    assert_eq!(status(server.through_proxy("/")).await, 503);
    backend.release(1);
    let answer = wire.read_until("the end").await;
    assert!(
        answer.starts_with("HTTP/1.1 200 OK\r\n") && answer.contains(r#""body":"hi""#),
        "{answer}"
    );

    let wire = Wire::send(&server.proxy, held).await;
    backend.has_received(2).await;
    drop(wire);
    eventually("the permit", async || status(server.through_proxy("/")).await == 200).await;
}

#[tokio::test]
async fn a_transfer_coding_that_we_cannot_decode_is_never_passed_on_as_plain() {
    let coded = "transfer-encoding: gzip, chunked\n\n2\nzz\n0\n\n";
    let backend = scripted(format!("HTTP/1.1 200 OK\n{coded}").replace('\n', "\r\n")).await;
    let server = Server::proxying(OPEN, &backend, "").await;
    let mut wire = Wire::send(&server.proxy, &format!("POST / HTTP/1.1\nhost: a\n{coded}")).await;
    assert!(wire.read_until("\r\n").await.starts_with("HTTP/1.1 501"));
    assert_eq!(status(server.through_proxy("/")).await, 502);
    assert_eq!(status(server.client.head(&server.proxy)).await, 200, "it has no body");
    let twice = format!("POST / HTTP/1.1\nhost: a\n{}", coded.replace("gzip", "chunked"));
    let answer = Wire::send(&server.proxy, &twice).await.read_until("\r\n").await;
    assert!(answer.starts_with("HTTP/1.1 501"), "{answer}");
}

#[tokio::test]
async fn a_backend_that_refuses_an_upload_without_reading_it_is_heard() {
    let backend = scripted("HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n").await;
    let server = Server::proxying(OPEN, &backend, "").await;
    for _ in 0..20 {
        assert_eq!(status(server.client.post(&server.proxy).body(vec![b'a'; 8 << 20])).await, 413);
    }
}

#[tokio::test]
async fn an_early_answer_to_http_10_ends_while_the_upload_is_unfinished() {
    let server = Server::proxying("limits: [{name: l, rate: 0/s}]", "http://127.0.0.1:1", "").await;
    let unfinished = "POST / HTTP/1.0\ncontent-length: 100\n\nhi";
    let answer = Wire::send(&server.proxy, unfinished).await.read_until("the end").await;
    assert!(answer.starts_with("HTTP/1.0 429"), "{answer}");
}

#[tokio::test]
async fn an_http2_backend_that_answers_first_still_gets_the_whole_upload() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server =
        Server::proxying(OPEN, &format!("h2c://{}", listener.local_addr().unwrap()), "").await;
    let mut wire =
        Wire::send(&server.proxy, "POST / HTTP/1.1\nhost: a\ncontent-length: 4\n\nab").await;
    let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
    let (request, mut reply) = connection.accept().await.unwrap().unwrap();
    tokio::spawn(async move { connection.accept().await });
    reply.send_response(Response::new(()), true).unwrap();
    assert!(wire.read_until("\r\n").await.starts_with("HTTP/1.1 200"));

    wire.try_write(b"cd").await;
    let (mut body, mut received) = (request.into_body(), Vec::new());
    while let Some(data) = soon("the upload", body.data()).await {
        received.extend(data.unwrap());
    }
    assert_eq!(received, b"abcd");
}

#[tokio::test]
async fn a_backend_that_cuts_off_every_body_opens_the_breaker() {
    let backend = scripted("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\ncut").await;
    let server = Server::proxying(
        "limits: [{name: l, breaker: {min_calls: 3, open_for: 1h}}]",
        &backend,
        "",
    )
    .await;
    for _ in 0..3 {
        assert!(
            !Wire::send(&server.proxy, GET).await.read_until("the end").await.contains(" 503 ")
        );
    }
    assert_eq!(status(server.through_proxy("/")).await, 503);
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_permit() {
    let answer = format!(
        "HTTP/1.1 200 OK\r\ncontent-length: {0}\r\n\r\n{1}",
        64 << 20,
        "a".repeat(64 << 20)
    );
    let backend = scripted(answer).await;
    let policy =
        "limits: [{name: l, concurrency: 1}, {name: fuse, breaker: {min_calls: 1, open_for: 1h}}]";
    let server = Server::proxying(policy, &backend, "--send-timeout 300ms").await;
    let is_free = async || server.metrics().await.contains("in_flight{limit=\"l\"} 0");

    let mut wire = Wire::send(&server.proxy, GET).await;
    assert!(wire.read_until("\r\n").await.starts_with("HTTP/1.1 200"));
    eventually("the permit", is_free).await;

    let unread = get(&mut http2(&server.proxy).await).await.unwrap();
    assert_eq!(unread.status(), 200);
    eventually("the permit", is_free).await;
    assert_eq!(status(server.through_proxy("/")).await, 200, "the backend was not blamed");
}

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_nothing() {
    let [api, admin] = [(); 2].map(|()| free_port());
    let folder = Folder::with(&[("policy.yaml", "limits: [{name: l, key: user, rate: 1/h}]")]);
    let (_unread, mut log) = std::io::pipe().unwrap();
    // The pipe is full before the server starts, so its first line already has to wait.
    let capacity = nix::fcntl::fcntl(&log, nix::fcntl::FcntlArg::F_SETPIPE_SZ(4_096)).unwrap();
    std::io::Write::write_all(&mut log, &vec![b'\n'; capacity as usize]).unwrap();
    let token = "0123456789abcdef";
    let flags = format!(
        "TIDEGATE_ADMIN_TOKEN={token} serve policy.yaml --grpc off --spoe off --listen {api} --admin {admin}"
    );
    let mut command = folder.command(&flags);
    let mut server =
        command.stdout(Stdio::from(log.try_clone().unwrap())).stderr(log).spawn().unwrap();
    let pid = nix::unistd::Pid::from_raw(server.id().unwrap() as i32);

    let (client, ann) = (client().build().unwrap(), json!({"attributes": {"user": "ann"}}));
    let check = || client.post(format!("http://127.0.0.1:{api}/v1/check")).json(&ann);
    eventually("a refusal", async || {
        check().send().await.is_ok_and(|answer| answer.status() == 429)
    })
    .await;
    let reset =
        client.post(format!("http://127.0.0.1:{admin}/api/reset")).bearer_auth(token).json(&ann);
    assert_eq!((status(reset).await, status(check()).await), (200, 200));

    eventually("dropped lines", async || {
        for _ in 0..50 {
            nix::sys::signal::kill(pid, Signal::SIGHUP).unwrap();
            status(check()).await;
        }
        let metrics = client.get(format!("http://127.0.0.1:{admin}/metrics")).send().await.unwrap();
        !metrics.text().await.unwrap().contains("tidegate_log_lines_dropped_total 0")
    })
    .await;
    nix::sys::signal::kill(pid, Signal::SIGTERM).unwrap();
    assert!(soon("the exit", server.wait()).await.unwrap().success());
}
