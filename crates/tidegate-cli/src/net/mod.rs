//! Sockets and TLS, for both ends. Nothing here knows about limits.

mod body;
mod budget;
mod early_answer;
mod framing;
mod origin;
mod proxy_protocol;
mod socket;
mod timeouts;
mod tls;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

pub(crate) use body::{HttpError, IncomingBody, SEND_BUFFER_BYTES, STREAM_WINDOW, send_body};
pub(crate) use budget::{BODIES, RESERVE, RETRIES, Reservation, TRAFFIC, admit_traffic};
pub(crate) use framing::{content_length, has_unknown_transfer_coding};
pub(crate) use origin::{ConnectError, Origin, Protocols, STREAMS_PER_CONNECTION, Sender};
pub(crate) use proxy_protocol::read_proxy_header;
pub(crate) use socket::{CONNECTION_BYTES, ClientSocket, MAX_LINGER, SocketWatch, linger};
pub(crate) use timeouts::Timeouts;
pub(crate) use tls::ServerTls;

/// `host:port`, `:port` for every interface, or a bare port for loopback.
pub(crate) fn parse_listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = |ip: Ipv4Addr, port: &str| Some(SocketAddr::from((ip, port.parse().ok()?)));
    bare(Ipv4Addr::LOCALHOST, text)
        .or_else(|| bare(Ipv4Addr::UNSPECIFIED, text.strip_prefix(':')?))
        .or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6))
        .ok_or("write an address and a port, such as 127.0.0.1:8080")
}

/// An address to listen on, or `off`.
#[derive(Clone, Copy)]
pub(crate) struct OptionalAddress(pub(crate) Option<SocketAddr>);

impl std::str::FromStr for OptionalAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = (!text.eq_ignore_ascii_case("off")).then(|| parse_listen_address(text));
        address.transpose().map(Self)
    }
}
