//! Where a socket is: at an IP address and a port, or at a path.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    os::fd::OwnedFd,
    path::PathBuf,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use tokio::net::{TcpStream, UnixStream};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Address {
    Ip(SocketAddr),
    /// The path is absolute.
    Unix(PathBuf),
}

impl Address {
    pub(crate) fn loopback(port: u16) -> Self {
        Self::Ip((Ipv4Addr::LOCALHOST, port).into())
    }

    /// Whether other machines may reach it.
    pub(crate) fn is_exposed(&self) -> bool {
        matches!(self, Self::Ip(address) if !address.ip().to_canonical().is_loopback())
    }

    /// False for port 0, which stands for any.
    pub(crate) fn is_fixed(&self) -> bool {
        !matches!(self, Self::Ip(address) if address.port() == 0)
    }

    pub(crate) fn with_scheme(&self, scheme: &str) -> String {
        match self {
            Self::Ip(address) => format!("{scheme}://{address}"),
            Self::Unix(_) => self.to_string(),
        }
    }
}

/// `host:port`, `:port` for every interface, a bare port for loopback, or `unix:PATH`.
impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) = text.strip_prefix("unix:") {
            return std::path::absolute(path)
                .map(Self::Unix)
                .map_err(|_| "write a path after `unix:`");
        }
        let bare = |ip: Ipv4Addr, port: &str| Some(SocketAddr::from((ip, port.parse().ok()?)));
        bare(Ipv4Addr::LOCALHOST, text)
            .or_else(|| bare(Ipv4Addr::UNSPECIFIED, text.strip_prefix(':')?))
            .or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6))
            .map(Self::Ip)
            .ok_or("write an address and a port, such as 127.0.0.1:8080, or unix:PATH")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(out),
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
        }
    }
}

/// An address to listen on, or `off`.
#[derive(Clone)]
pub(crate) struct OptionalAddress(pub(crate) Option<Address>);

impl OptionalAddress {
    pub(crate) fn is_exposed(&self) -> bool {
        self.0.as_ref().is_some_and(Address::is_exposed)
    }
}

impl FromStr for OptionalAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = (!text.eq_ignore_ascii_case("off")).then(|| text.parse());
        address.transpose().map(Self)
    }
}

/// Both kinds of stream are read, written and shut down by the same system calls, so one type serves for both. Only
/// TCP's own options and addresses fail on the result.
pub(crate) fn as_tcp(stream: UnixStream) -> io::Result<TcpStream> {
    TcpStream::from_std(OwnedFd::from(stream.into_std()?).into())
}
