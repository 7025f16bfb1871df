//! A socket for datagrams, which a draining server shares with the one that takes its place.
//!
//! Only one process can have the address, and both have requests that are yet to be reported. So the new server
//! introduces a spare socket to the old one, which copies every datagram there until it gives the address up.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use tokio::net::UdpSocket;
use tokio_util::sync::CancellationToken;

use super::sockets::bind_datagrams;
use crate::net::Address;

const INTRODUCTION: &[u8] = b"tidegate is waiting for this address";
/// Datagrams are lost while nobody has the address, so it is tried often.
const TRY_EVERY: Duration = Duration::from_millis(5);

pub(crate) struct Datagrams {
    socket: UdpSocket,
    /// `None` for a Unix socket.
    own_address: Option<SocketAddr>,
    successor: Option<SocketAddr>,
    pub(crate) draining: CancellationToken,
}

impl Datagrams {
    fn new(socket: UdpSocket, draining: &CancellationToken) -> Self {
        let own_address = socket.local_addr().ok();
        Self { socket, own_address, successor: None, draining: draining.clone() }
    }

    pub(super) fn bind(
        name: &str,
        address: &Address,
        draining: &CancellationToken,
    ) -> io::Result<Self> {
        let (socket, address) = bind_datagrams(address)?;
        tracing::info!("{name} is on {}", address.with_scheme("udp"));
        Ok(Self::new(socket, draining))
    }

    async fn bind_when_free(name: &str, address: &Address, draining: &CancellationToken) -> Self {
        loop {
            if let Ok(datagrams) = Self::bind(name, address, draining) {
                return datagrams;
            }
            tokio::time::sleep(TRY_EVERY).await;
        }
    }

    /// A spare socket, which gets copies from the server that has the address. `None` for a Unix socket.
    async fn copies_from(address: &Address, draining: &CancellationToken) -> Option<Self> {
        let Address::Ip(mut address) = *address else { return None };
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let (socket, _) = bind_datagrams(&Address::Ip((address.ip(), 0).into())).ok()?;
        socket.connect(address).await.ok()?;
        socket.send(INTRODUCTION).await.ok()?;
        Some(Self::new(socket, draining))
    }

    /// Returns the length of the next datagram.
    pub(crate) async fn receive(&mut self, buffer: &mut [u8]) -> usize {
        loop {
            let Ok((length, sender)) = self.read(buffer).await else { continue };
            if &buffer[..length] == INTRODUCTION {
                self.successor = sender.filter(|sender| self.is_on_this_machine(sender));
                continue;
            }
            if let Some(successor) = self.successor.filter(|_| self.draining.is_cancelled()) {
                // A copy that cannot be sent is lost, as any datagram may be.
                let _ = self.socket.send_to(&buffer[..length], successor).await;
            }
            return length;
        }
    }

    /// A sender on a Unix socket has no IP address.
    async fn read(&self, buffer: &mut [u8]) -> io::Result<(usize, Option<SocketAddr>)> {
        if self.own_address.is_none() {
            return Ok((self.socket.recv(buffer).await?, None));
        }
        let (length, sender) = self.socket.recv_from(buffer).await?;
        Ok((length, Some(sender)))
    }

    fn is_on_this_machine(&self, sender: &SocketAddr) -> bool {
        sender.ip().to_canonical().is_loopback()
            || self.own_address.is_some_and(|own| own.ip() == sender.ip())
    }
}

/// Serves the copies that the server before this one sends, and the address itself once that has given it up.
pub(super) async fn serve_when_free<F: Future<Output = ()>>(
    name: &str,
    address: Address,
    draining: CancellationToken,
    serve: impl Fn(Datagrams) -> F,
) {
    let copies = async {
        if let Some(copies) = Datagrams::copies_from(&address, &draining).await {
            serve(copies).await;
        }
    };
    let own = async {
        let when_free = Datagrams::bind_when_free(name, &address, &draining);
        if let Some(own) = draining.run_until_cancelled(when_free).await {
            serve(own).await;
        }
    };
    tokio::join!(copies, own);
}
