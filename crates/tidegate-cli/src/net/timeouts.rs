//! Closes a connection on which nothing moves in either direction, or whose client has stopped reading.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep},
};

/// The timeout is watched in this many steps, so that traffic never has to touch the timer.
const STEPS: u32 = 8;

/// Being below HTTP, it also covers an upgraded connection.
pub(crate) struct Timeouts<S> {
    stream: S,
    timer: Pin<Box<Sleep>>,
    step: Duration,
    quiet_steps: u32,
    send_timeout: Duration,
    /// It runs while a write is blocked.
    send_timer: Option<Pin<Box<Sleep>>>,
}

impl<S> Timeouts<S> {
    pub(crate) fn new(stream: S, idle_timeout: Duration, send_timeout: Duration) -> Self {
        let step = idle_timeout / STEPS;
        Self {
            stream,
            timer: Box::pin(sleep(step)),
            step,
            quiet_steps: 0,
            send_timeout,
            send_timer: None,
        }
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

impl<S: AsyncRead + Unpin> AsyncRead for Timeouts<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.watch(context, result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Timeouts<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.stream).poll_write(context, bytes);
        if result.is_ready() {
            self.send_timer = None;
        } else {
            let timeout = self.send_timeout;
            let timer = self.send_timer.get_or_insert_with(|| Box::pin(sleep(timeout)));
            if timer.as_mut().poll(context).is_ready() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        self.watch(context, result)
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
    const SEND_TIMEOUT: Duration = Duration::from_secs(30);

    #[tokio::test(start_paused = true)]
    async fn traffic_one_way_keeps_it_open_and_silence_closes_it() {
        let (near, _far) = duplex(100);
        let (mut reader, mut writer) = tokio::io::split(Timeouts::new(near, TIMEOUT, SEND_TIMEOUT));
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
        let ((near, _far), start) = (duplex(1), Instant::now());
        let error =
            Timeouts::new(near, TIMEOUT, SEND_TIMEOUT).write_all(b"too much").await.unwrap_err();
        assert_eq!((error.kind(), start.elapsed()), (io::ErrorKind::TimedOut, SEND_TIMEOUT));
    }
}
