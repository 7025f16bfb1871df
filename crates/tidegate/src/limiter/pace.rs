//! A limiter on the items of a stream.

use std::borrow::Borrow;

use futures_util::{Stream, StreamExt, stream::unfold};

use super::Limiter;

/// Slows a stream to a [`Limiter`]'s rate. No item is lost, and their order is kept.
///
/// ```
/// use futures_util::{StreamExt, stream};
/// use tidegate::{Limiter, Pace};
///
/// # pollster::block_on(async {
/// let bandwidth = Limiter::new("1000k/s".parse()?);
/// let mut chunks = stream::iter(["first", "second"]).paced_by(&bandwidth, |chunk| chunk.len() as u64);
/// while let Some(chunk) = chunks.next().await {
///     println!("{chunk}");
/// }
/// # Ok::<(), tidegate::RateError>(()) }).unwrap();
/// ```
///
/// The limiter may be owned, borrowed or in an `Arc`. Streams that share one share its rate, under the key `()`.
pub trait Pace: Stream + Sized {
    /// Each item costs 1.
    fn paced(self, limiter: impl Borrow<Limiter>) -> impl Stream<Item = Self::Item> + Unpin {
        self.paced_by(limiter, |_| 1)
    }

    /// Each item has its own cost, which may be more than the burst.
    fn paced_by(
        self,
        limiter: impl Borrow<Limiter>,
        cost: impl FnMut(&Self::Item) -> u64,
    ) -> impl Stream<Item = Self::Item> + Unpin {
        Box::pin(
            unfold((Box::pin(self), limiter, cost), |(mut items, limiter, mut cost)| async move {
                let item = items.next().await?;
                let shared: &Limiter = limiter.borrow();
                shared.wait_however_long(shared.fingerprint(()), cost(&item), false).await;
                Some((item, (items, limiter, cost)))
            })
            .fuse(),
        )
    }
}

impl<S: Stream> Pace for S {}
