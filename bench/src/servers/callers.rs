//! One call through each frontend, with its answer checked.

use std::{io::Write, sync::Arc};

use bytes::Bytes;
use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::{RateLimitRequest, RateLimitResponse, rate_limit_response::Code},
};
use prost::Message;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, rustls::ClientConfig};

use crate::measure::Keys;

const STREAMS_PER_CONNECTION: usize = 16;
const PATH: &str = "/api/route-0/items";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Frontend {
    Check,
    /// `/v1/check`, with this many requests in an array.
    Array(u64),
    Auth,
    Proxy,
    Grpc,
    LimitadorCheck,
}

/// Where to send calls, and what to expect.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) frontend: Frontend,
    pub(super) port: u16,
    /// `None` while either answer will do.
    pub(super) allows: Option<bool>,
    pub(super) tls: Option<Arc<ClientConfig>>,
    /// One for each key.
    pub(super) tokens: Arc<[String]>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// It has one call in flight at a time.
pub(super) struct Caller {
    target: Target,
    line: Line,
}

enum Line {
    Http(Box<dyn Stream>, Vec<u8>),
    Grpc(h2::client::SendRequest<Bytes>),
}

impl Target {
    pub(super) fn new(frontend: Frontend, port: u16) -> Self {
        Self { frontend, port, allows: Some(true), tls: None, tokens: Arc::default() }
    }

    pub(super) fn decisions_per_call(&self) -> u64 {
        if let Frontend::Array(length) = self.frontend { length } else { 1 }
    }

    async fn socket(&self) -> TcpStream {
        let socket = TcpStream::connect(("127.0.0.1", self.port)).await.expect("a connection");
        socket.set_nodelay(true).expect("a socket");
        socket
    }

    pub(super) async fn callers(&self, count: usize) -> Vec<Caller> {
        let mut callers: Vec<Caller> = Vec::new();
        while callers.len() < count {
            let line = match (self.frontend, callers.last().map(|last| &last.line), &self.tls) {
                (_, Some(Line::Grpc(shared)), _)
                    if !callers.len().is_multiple_of(STREAMS_PER_CONNECTION) =>
                {
                    Line::Grpc(shared.clone())
                }
                (Frontend::Grpc, ..) => {
                    let (sender, driver) =
                        h2::client::handshake(self.socket().await).await.expect("HTTP/2");
                    tokio::spawn(driver);
                    Line::Grpc(sender)
                }
                (.., Some(tls)) => {
                    let secured = TlsConnector::from(tls.clone())
                        .connect("localhost".try_into().expect("a name"), self.socket().await);
                    Line::Http(Box::new(secured.await.expect("TLS")), Vec::new())
                }
                (.., None) => Line::Http(Box::new(self.socket().await), Vec::new()),
            };
            callers.push(Caller { target: self.clone(), line });
        }
        callers
    }

    fn write_request(&self, keys: &mut Keys, out: &mut Vec<u8>) -> std::io::Result<()> {
        let mut check =
            || format!(r#"{{"attributes":{{"user":"{}","path":"{PATH}"}}}}"#, keys.next());
        let (route, body) = match self.frontend {
            Frontend::Check => ("/v1/check", check()),
            Frontend::Array(length) => (
                "/v1/check",
                format!("[{}]", (0..length).map(|_| check()).collect::<Vec<_>>().join(",")),
            ),
            Frontend::LimitadorCheck => (
                "/check_and_report",
                format!(
                    r#"{{"namespace":"api","delta":1,"values":{{"user":"{}","path":"{PATH}"}}}}"#,
                    keys.next()
                ),
            ),
            frontend => {
                match frontend {
                    Frontend::Auth => write!(
                        out,
                        "GET /v1/auth HTTP/1.1\r\nx-forwarded-uri: {PATH}\r\nx-forwarded-for: 192.0.2.1\r\n"
                    ),
                    _ => write!(out, "GET {PATH} HTTP/1.1\r\n"),
                }?;
                let number = keys.next_number();
                return match self.tokens.get(number as usize) {
                    Some(token) => {
                        write!(out, "host: api\r\nauthorization: Bearer {token}\r\n\r\n")
                    }
                    None => write!(out, "host: api\r\nx-user: {}\r\n\r\n", keys.nth(number)),
                };
            }
        };
        let length = body.len();
        write!(
            out,
            "POST {route} HTTP/1.1\r\nhost: api\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}"
        )
    }
}

impl Caller {
    pub(super) async fn call(&mut self, keys: &std::cell::RefCell<Keys>) {
        let is_allowed = match &mut self.line {
            Line::Grpc(sender) => {
                let message = message(keys.borrow_mut().next());
                ask_over_grpc(sender.clone(), message).await.expect("an answer") == Code::Ok
            }
            Line::Http(stream, buffer) => {
                buffer.clear();
                self.target.write_request(&mut keys.borrow_mut(), buffer).expect("memory");
                stream.write_all(buffer).await.expect("a connection");
                buffer.clear();
                loop {
                    assert!(
                        stream.read_buf(buffer).await.expect("an answer") > 0,
                        "the server hung up"
                    );
                    if let Some(is_allowed) = read_response(buffer, &self.target) {
                        break is_allowed;
                    }
                }
            }
        };
        assert!(self.target.allows.is_none_or(|allows| allows == is_allowed), "a wrong answer");
    }
}

/// Whether it allows, once it is whole.
fn read_response(bytes: &[u8], target: &Target) -> Option<bool> {
    let mut headers = [httparse::EMPTY_HEADER; 20];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = response.parse(bytes).expect("HTTP") else {
        return None;
    };
    let header =
        |name: &str| response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    let length = header("content-length")
        .and_then(|header| str::from_utf8(header.value).ok()?.parse::<usize>().ok());
    let body = bytes.get(head..head + length.expect("a length"))?;
    assert!(matches!(response.code, Some(200 | 429)), "{}", bytes.escape_ascii());
    if let Frontend::Array(length) = target.frontend {
        return Some(memchr::memmem::find_iter(body, br#""status":200"#).count() as u64 == length);
    }
    assert!(
        target.frontend == Frontend::LimitadorCheck || header("ratelimit").is_some(),
        "no limit applied"
    );
    Some(response.code == Some(200))
}

fn message(user: &str) -> Bytes {
    let entries = vec![Entry { key: "user".into(), value: user.into() }];
    let descriptors = vec![RateLimitDescriptor { entries, ..Default::default() }];
    let request = RateLimitRequest { domain: "api".into(), descriptors, hits_addend: 1 };
    [&[0][..], &(request.encoded_len() as u32).to_be_bytes(), &request.encode_to_vec()]
        .concat()
        .into()
}

/// With the headers that Envoy sends.
async fn ask_over_grpc(
    sender: h2::client::SendRequest<Bytes>,
    message: Bytes,
) -> Result<Code, h2::Error> {
    let head = hyper::Request::post(
        "http://limiter/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit",
    )
    .header("te", "trailers")
    .header("grpc-timeout", "250m")
    .header("content-type", "application/grpc")
    .header("x-envoy-internal", "true")
    .header("x-envoy-expected-rq-timeout-ms", "250");
    let (response, mut body) =
        sender.ready().await?.send_request(head.body(()).expect("a request"), false)?;
    body.send_data(message, true)?;
    let (mut body, mut answer) = (response.await?.into_body(), Vec::new());
    while let Some(frame) = body.data().await.transpose()? {
        body.flow_control().release_capacity(frame.len())?;
        answer.extend_from_slice(&frame);
    }
    Ok(RateLimitResponse::decode(&answer[5..]).expect("a response").overall_code())
}
