//! What a Rust service uses: the layer, the attribute, waiting, and the polite client.

#![allow(clippy::unwrap_used)]

mod attribute;
mod layer;
mod polite;
mod waiting;

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

/// Polls once.
fn ready<T>(future: &mut (impl Future<Output = T> + Unpin)) -> Option<T> {
    match Pin::new(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
