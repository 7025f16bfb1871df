//! The PROXY protocol, versions 1 and 2, with which a TCP balancer names its client.

use std::{io, net::IpAddr};

use proxy_header::{Error, ParseConfig, ProxyHeader};

use super::ClientSocket;

/// Takes the header off the start of a connection. It names no client if the balancer speaks for
/// itself, as in a health check.
pub(crate) async fn read_proxy_header(socket: &mut ClientSocket) -> io::Result<Option<IpAddr>> {
    let config = ParseConfig { include_tlvs: false, ..ParseConfig::default() };
    let parse = |bytes: &[u8]| match ProxyHeader::parse(bytes, config) {
        Ok((header, length)) => {
            Some(Ok((header.proxied_address().map(|both| both.source.ip()), length)))
        }
        Err(Error::BufferTooShort) => None,
        Err(error) => Some(Err(io::Error::new(io::ErrorKind::InvalidData, error))),
    };
    let (client, length) = socket.peek(parse).await??;
    socket.skip(length);
    Ok(client.map(|ip| ip.to_canonical()))
}
