//! One worker's connections to the backend.
//!
//! A general client pools by the URL's host. Ours is whatever the client put in `Host`, so such a
//! pool would let clients open as many connections as they can invent names.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use bytes::Bytes;
use hyper::client::conn::http1;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::bodies::Upload;
use crate::net::{
    CONNECTION_BYTES, Protocols, Reservation, STREAMS_PER_CONNECTION, Sender, TRAFFIC,
};

const MAX_IDLE: usize = 1_024;
/// After this a firewall may have forgotten the connection without telling either end.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);

/// Every stream holds a clone, so the count of clones is the load.
type Multiplexed = Arc<h2::client::SendRequest<Bytes>>;

#[derive(Default)]
pub(super) struct Pool {
    /// Oldest first.
    idle: Mutex<VecDeque<Idle>>,
    shared: Mutex<Vec<Multiplexed>>,
}

struct Idle {
    sender: http1::SendRequest<Upload>,
    since: Instant,
    /// While it is in use, a connection is counted with its client's.
    _memory: Reservation,
}

pub(super) enum Connection {
    Http1(http1::SendRequest<Upload>),
    Http2(Multiplexed),
}

/// A connection that is carrying a response. Dropping it gives the connection back.
pub(super) struct Lease {
    connection: Option<Connection>,
    pool: Arc<Pool>,
}

/// False once the connection has failed, or the backend has sent GOAWAY.
fn takes_streams(connection: &Multiplexed) -> bool {
    let ready = (**connection).clone().poll_ready(&mut Context::from_waker(Waker::noop()));
    !matches!(ready, std::task::Poll::Ready(Err(_)))
}

impl Pool {
    pub(super) fn take(&self, protocols: Protocols) -> Option<Connection> {
        if protocols != Protocols::Http1 {
            let mut shared = self.shared.lock();
            shared.retain(takes_streams);
            let has_room =
                |connection: &&Arc<_>| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION;
            if let Some(connection) = shared.iter().find(has_room) {
                return Some(Connection::Http2(connection.clone()));
            }
        }
        if protocols == Protocols::Http2 {
            return None;
        }
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        while idle.pop_front_if(|oldest| now - oldest.since > MAX_IDLE_TIME).is_some() {}
        let ready = std::iter::from_fn(|| idle.pop_back()).find(|one| one.sender.is_ready())?;
        Some(Connection::Http1(ready.sender))
    }

    pub(super) fn adopt(&self, sender: Sender<Upload>) -> Connection {
        match sender {
            Sender::Http1(sender) => Connection::Http1(sender),
            Sender::Http2(sender) => {
                let (connection, mut shared) = (Arc::new(sender), self.shared.lock());
                shared.retain(|other| Arc::strong_count(other) > 1);
                shared.push(connection.clone());
                Connection::Http2(connection)
            }
        }
    }

    /// Starts no more streams on a connection that has refused one.
    pub(super) fn retire(&self, connection: &Connection) {
        if let Connection::Http2(refusing) = connection {
            self.shared.lock().retain(|other| !Arc::ptr_eq(other, refusing));
        }
    }

    fn put_back(&self, sender: http1::SendRequest<Upload>) {
        let Some(memory) = TRAFFIC.admit(CONNECTION_BYTES) else { return };
        let mut idle = self.idle.lock();
        if idle.len() == MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back(Idle { sender, since: Instant::now(), _memory: memory });
    }
}

impl Lease {
    pub(super) fn new(pool: Arc<Pool>, connection: Connection) -> Self {
        Self { connection: Some(connection), pool }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(Connection::Http1(mut sender)) = self.connection.take() else { return };
        if sender.is_ready() {
            self.pool.put_back(sender);
        } else if !sender.is_closed() {
            // It is either about to finish its exchange or about to close.
            let pool = self.pool.clone();
            tokio::spawn(async move { sender.ready().await.map(|()| pool.put_back(sender)) });
        }
    }
}
