//! Binding an address, for connections or for datagrams.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixListener};

use crate::net::{Address, as_tcp};

const BACKLOG: i32 = 4_096;
/// The system may grant less. A datagram that finds the buffer full is lost.
const DATAGRAM_BUFFER_BYTES: usize = 4 << 20;

pub(super) enum ListeningSocket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl ListeningSocket {
    /// Returns the address with the port that it got.
    pub(super) fn bind(address: &Address) -> io::Result<(Self, Address)> {
        let (socket, bound) = bind(address, Type::STREAM)?;
        socket.listen(BACKLOG)?;
        let listening = match address {
            Address::Ip(_) => Self::Tcp(TcpListener::from_std(socket.into())?),
            Address::Unix(_) => Self::Unix(UnixListener::from_std(socket.into())?),
        };
        Ok((listening, bound))
    }

    /// A peer on a Unix socket counts as 127.0.0.1.
    pub(super) async fn accept(&self) -> io::Result<(TcpStream, IpAddr)> {
        match self {
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                // This fails if the peer has gone already, which the first read then shows.
                let _ = stream.set_nodelay(true);
                Ok((stream, peer.ip()))
            }
            Self::Unix(listener) => {
                Ok((as_tcp(listener.accept().await?.0)?, Ipv4Addr::LOCALHOST.into()))
            }
        }
    }
}

/// A Unix socket's datagrams are received by the same system call as UDP's, so one type serves for both.
pub(super) fn bind_datagrams(address: &Address) -> io::Result<(UdpSocket, Address)> {
    let (socket, bound) = bind(address, Type::DGRAM)?;
    socket.set_recv_buffer_size(DATAGRAM_BUFFER_BYTES)?;
    Ok((UdpSocket::from_std(socket.into())?, bound))
}

fn bind(address: &Address, kind: Type) -> io::Result<(Socket, Address)> {
    let socket = match address {
        Address::Ip(address) => bind_ip(*address, kind)?,
        Address::Unix(path) => bind_path(path, kind)?,
    };
    socket.set_nonblocking(true)?;
    let bound = socket.local_addr()?.as_socket().map_or_else(|| address.clone(), Address::Ip);
    Ok((socket, bound))
}

/// `[::]` is every address of both families, or of IPv4 alone on a system that has no IPv6.
fn bind_ip(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind_ip((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // For datagrams this would let a second server take the first one's.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// A socket file that an earlier server left behind is replaced.
fn bind_path(path: &Path, kind: Type) -> io::Result<Socket> {
    let (address, new_socket) = (SockAddr::unix(path)?, || Socket::new(Domain::UNIX, kind, None));
    if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
        let probe = new_socket()?;
        probe.set_nonblocking(true)?;
        if probe
            .connect(&address)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
    }
    let socket = new_socket()?;
    socket.bind(&address)?;
    // A gateway runs as another user. As on loopback, any user may connect who can reach the folder.
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
    Ok(socket)
}
