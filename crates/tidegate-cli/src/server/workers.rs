//! One single-threaded runtime for each core. A connection stays on one worker, so a request never
//! wakes another thread.

use std::{io, num::NonZeroUsize, sync::Arc, thread, time::Duration};

use tokio::{
    net::TcpListener,
    runtime::{Builder, Handle, Runtime},
    sync::Semaphore,
};

use super::{Lifecycle, Protocol, connection::Port};
use crate::doors::Seldom;

pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub(super) struct Workers(pub(super) Vec<Handle>);

impl Workers {
    pub(super) fn start(threads: NonZeroUsize) -> io::Result<Self> {
        let start = |number| {
            let runtime = runtime()?;
            let handle = runtime.handle().clone();
            let thread = thread::Builder::new().name(format!("worker-{number}"));
            thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        (0..threads.get()).map(start).collect::<io::Result<_>>().map(Self)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Deals connections to the workers in turn, until the server drains.
    pub(super) async fn accept<P: Protocol>(
        self: Arc<Self>,
        listener: TcpListener,
        ports: Vec<Arc<Port<P>>>,
        most: usize,
        lifecycle: Lifecycle,
    ) {
        const COMPLAIN_EVERY: Duration = Duration::from_secs(10);
        let (room, complaints) =
            (Arc::new(Semaphore::new(most.min(Semaphore::MAX_PERMITS))), Seldom::default());
        for (worker, port) in self.0.iter().zip(&ports).cycle() {
            // What is already in the backlog is served, not reset.
            let accepted = tokio::select! {
                biased;
                accepted = listener.accept() => accepted,
                () = lifecycle.draining.cancelled() => return,
            };
            match accepted.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                Ok((stream, peer)) if let Ok(place) = room.clone().try_acquire_owned() => {
                    let serving = port.clone().serve(stream, peer.ip(), place);
                    lifecycle.work.spawn_on(serving, worker);
                }
                Ok((stream, _)) => {
                    port.turn_away(stream);
                    if complaints.is_due(COMPLAIN_EVERY) {
                        tracing::error!(
                            "{} has {most} connections, and turns more away; see --max-connections",
                            P::NAME
                        );
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) if lifecycle.draining.is_cancelled() => return,
                // Most likely out of file descriptors, which passes as connections close.
                Err(error) => {
                    if complaints.is_due(COMPLAIN_EVERY) {
                        tracing::error!("cannot accept a connection: {error}");
                    }
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }
}
