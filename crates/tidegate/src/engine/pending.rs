//! A decision that may still be on its way.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use super::Decision;

/// A decision that may have to come from Redis. Await it on any runtime, or [`wait`](Self::wait).
///
/// In memory it is ready at once. Dropping it cancels nothing: the request is still charged to all
/// its limits or to none.
#[must_use = "a request that is not allowed should not go ahead"]
pub struct Pending(Progress);

#[expect(clippy::large_enum_variant, reason = "a decision in memory allocates nothing")]
enum Progress {
    Ready(Decision),
    #[cfg(feature = "redis")]
    Asking(super::fleet::Asking),
    Taken,
}

impl Pending {
    pub(super) fn ready(decision: Decision) -> Self {
        Self(Progress::Ready(decision))
    }

    #[cfg(feature = "redis")]
    pub(super) fn asking(asking: super::fleet::Asking) -> Self {
        Self(Progress::Asking(asking))
    }

    /// Blocks this thread until the decision is made.
    pub fn wait(self) -> Decision {
        match self.0 {
            Progress::Ready(decision) => decision,
            progress => pollster::block_on(Self(progress)),
        }
    }
}

impl Future for Pending {
    type Output = Decision;

    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        #[cfg(feature = "redis")]
        if let Progress::Asking(asking) = &mut self.0 {
            return Pin::new(asking).poll(context);
        }
        match std::mem::replace(&mut self.0, Progress::Taken) {
            Progress::Ready(decision) => Poll::Ready(decision),
            _ => Poll::Pending,
        }
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Pending").finish_non_exhaustive()
    }
}
