//! Sockets and TLS, for both ends. Nothing here knows about limits.

mod address;
mod body;
mod budget;
mod early_answer;
mod framing;
mod origin;
mod proxy_protocol;
mod socket;
mod timeouts;
mod tls;

pub(crate) use address::{Address, OptionalAddress, as_tcp};
pub(crate) use body::{HttpError, IncomingBody, SEND_BUFFER_BYTES, STREAM_WINDOW, send_body};
pub(crate) use budget::{BODIES, RESERVE, RETRIES, Reservation, TRAFFIC, admit_traffic};
pub(crate) use framing::{content_length, has_unknown_transfer_coding};
pub(crate) use origin::{ConnectError, Origin, Protocols, STREAMS_PER_CONNECTION, Sender};
pub(crate) use proxy_protocol::read_proxy_header;
pub(crate) use socket::{CONNECTION_BYTES, ClientSocket, MAX_LINGER, SocketWatch, linger};
pub(crate) use timeouts::Timeouts;
pub(crate) use tls::ServerTls;
