//! Closes a connection on which nothing moves in either direction.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::OwnedSemaphorePermit,
    time::{Instant, Sleep, sleep},
};

/// The timeout is watched in this many steps, so that traffic never has to touch the timer.
const STEPS: u32 = 8;

/// Being below HTTP, it also covers a client that stops reading, and an upgraded connection.
pub(crate) struct IdleTimeout<S> {
    stream: S,
    timer: Pin<Box<Sleep>>,
    step: Duration,
    quiet_steps: u32,
    _place: Option<OwnedSemaphorePermit>,
}

impl<S> IdleTimeout<S> {
    pub(crate) fn new(stream: S, timeout: Duration) -> Self {
        let step = timeout / STEPS;
        Self { stream, timer: Box::pin(sleep(step)), step, quiet_steps: 0, _place: None }
    }

    /// Keeps its place among a port's connections for as long as it is open, which an upgrade takes past HTTP.
    pub(crate) fn holding(self, place: OwnedSemaphorePermit) -> Self {
        Self { _place: Some(place), ..self }
    }

    fn watch<T>(
        &mut self,
        context: &mut Context<'_>,
        result: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if result.is_ready() {
            self.quiet_steps = 0;
            return result;
        }
        while self.quiet_steps <= STEPS {
            ready!(self.timer.as_mut().poll(context));
            self.timer.as_mut().reset(Instant::now() + self.step);
            self.quiet_steps += 1;
        }
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for IdleTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.watch(context, result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for IdleTimeout<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut self.stream);
        let result = match slices {
            // `send` is a shorter way through the kernel than `writev`.
            [only] => stream.poll_write(context, only),
            _ => stream.poll_write_vectored(context, slices),
        };
        self.watch(context, result)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(80);

    #[tokio::test(start_paused = true)]
    async fn traffic_one_way_keeps_it_open_and_silence_closes_it() {
        let (near, _far) = duplex(100);
        let (mut reader, mut writer) = tokio::io::split(IdleTimeout::new(near, TIMEOUT));
        let start = Instant::now();
        let writing = async {
            for _ in 0..5 {
                sleep(TIMEOUT - Duration::from_secs(1)).await;
                writer.write_all(b"x").await.unwrap();
            }
            start.elapsed()
        };
        let (read, wrote_until) = tokio::join!(reader.read_u8(), writing);
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!((TIMEOUT..=TIMEOUT + TIMEOUT / STEPS).contains(&(start.elapsed() - wrote_until)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_stops_reading_is_dropped() {
        let (near, _far) = duplex(1);
        let error = IdleTimeout::new(near, TIMEOUT).write_all(b"too much").await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}
