//! Work on the counters that must not stop half way.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use super::Node;

/// A future that is finished in the background if it is dropped. By then it must wait only for the fleet.
pub(crate) struct Uncancellable<T: 'static> {
    /// `None` once it has finished.
    work: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    node: Arc<Node>,
}

impl<T> Uncancellable<T> {
    pub(crate) fn new(node: Arc<Node>, work: impl Future<Output = T> + Send + 'static) -> Self {
        Self { work: Some(Box::pin(work)), node }
    }
}

impl<T> Future for Uncancellable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // It is taken out meanwhile, so that after a panic `drop` does not poll it again.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let progress = work.as_mut().poll(context);
        if progress.is_pending() {
            self.work = Some(work);
        }
        progress
    }
}

impl<T> Drop for Uncancellable<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.node.store.detach(Box::pin(async { drop(work.await) }));
        }
    }
}
