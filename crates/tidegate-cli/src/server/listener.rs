//! Admits as many of a port's connections as there is room for.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};

use super::{Lifecycle, Protocol, connection::Port, sockets::ListeningSocket};
use crate::{
    log_throttle::LogThrottle,
    net::{CONNECTION_BYTES, ClientSocket, Reservation, TRAFFIC, admit_traffic, linger},
};

const COMPLAIN_EVERY: Duration = Duration::from_secs(10);
/// A port may have this many connections while others have used up the memory, so that a flood at the
/// proxy leaves room for health checks and operators.
const ALWAYS_ADMITTED: usize = 16;
/// Such a connection cannot grow later, so it gets enough for a page of metrics at once.
const ALWAYS_ADMITTED_BYTES: usize = 256 << 10;
/// How many connections can be told at once that they are turned away. More are just closed.
const MAX_TURNING_AWAY: usize = 1_024;

pub(super) struct Listener<P> {
    pub(super) socket: ListeningSocket,
    /// Each worker, with its share of the port.
    pub(super) workers: Vec<(Handle, Arc<Port<P>>)>,
    pub(super) max_connections: usize,
    pub(super) lifecycle: Lifecycle,
}

impl<P: Protocol> Listener<P> {
    /// Deals connections to the workers in turn, until the server drains.
    pub(super) async fn accept(self) {
        let places = Arc::new(Semaphore::new(self.max_connections));
        let (turning_away, complaints) =
            (Arc::new(Semaphore::new(MAX_TURNING_AWAY)), LogThrottle::default());
        for (worker, port) in self.workers.iter().cycle() {
            // What is already in the backlog is served, not reset.
            let accepted = tokio::select! {
                biased;
                accepted = self.socket.accept() => accepted,
                () = self.lifecycle.draining.cancelled() => return,
            };
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(_) if self.lifecycle.draining.is_cancelled() => return,
                // Most likely out of file descriptors, which passes as connections close.
                Err(error) => {
                    if complaints.is_due(COMPLAIN_EVERY) {
                        tracing::error!("cannot accept a connection: {error}");
                    }
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                }
            };
            match self.admit(&places) {
                Ok((place, memory)) => {
                    let (port, stream) = (port.clone(), stream.into_std());
                    let serving = async move {
                        let stream = TcpStream::from_std(stream?)?;
                        port.serve(ClientSocket::new(stream, place, memory), peer).await
                    };
                    self.lifecycle.work.spawn_on(serving, worker);
                }
                Err(why) => {
                    if complaints.is_due(COMPLAIN_EVERY) {
                        tracing::error!("{} turns connections away: {why}", P::NAME);
                    }
                    // Behind TLS the client cannot be told why.
                    if let Ok(turn) = turning_away.clone().try_acquire_owned()
                        && port.transport.tls.is_none()
                    {
                        tokio::spawn(turn_away(stream, P::WHEN_FULL, turn));
                    }
                }
            }
        }
    }

    fn admit(
        &self,
        places: &Arc<Semaphore>,
    ) -> Result<(OwnedSemaphorePermit, Reservation), String> {
        let open = self.max_connections - places.available_permits();
        let Ok(place) = places.clone().try_acquire_owned() else {
            return Err(format!("it has {open} connections; see --max-connections"));
        };
        match admit_traffic(CONNECTION_BYTES, P::MAY_USE_RESERVE) {
            Some(memory) => Ok((place, memory)),
            None if open < ALWAYS_ADMITTED => Ok((place, TRAFFIC.overdraw(ALWAYS_ADMITTED_BYTES))),
            None => {
                Err(format!("it has {open}, and there is no memory for more; see --memory-limit"))
            }
        }
    }
}

async fn turn_away(mut stream: TcpStream, answer: &'static str, _turn: OwnedSemaphorePermit) {
    if stream.write_all(answer.as_bytes()).await.is_ok() {
        linger(&stream).await;
    }
}
