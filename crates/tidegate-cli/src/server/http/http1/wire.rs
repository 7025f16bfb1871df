//! What has to be written on an HTTP/1 connection ahead of hyper's response.
//!
//! hyper's server sends no interim responses. Nor can it tell a client that has only stopped sending
//! from one that has gone, as TCP shows both as the end of the stream. Only a write tells them apart,
//! because a client that has gone resets the connection. Every response begins with `H`, so that byte
//! is sent early, and left out when the response follows.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, BytesMut};
use http::Response;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{net::SocketWatch, server::http::Interim};

/// Once a response has begun there is no byte to send early. A client that then stops sending is
/// taken to have gone when the response pauses for this long.
const PAUSE_AFTER_CLOSE: Duration = Duration::from_millis(500);

/// What the connection's [`Wire`] and its current request know of each other.
#[derive(Default)]
pub(super) struct Exchange {
    pub(super) interim: Interim,
    /// A request is waiting, and no part of its final response exists yet.
    is_waiting: AtomicBool,
    wants_probe: AtomicBool,
    stopped_before_response: AtomicBool,
    has_written: AtomicBool,
    is_write_blocked: AtomicBool,
}

impl Exchange {
    pub(super) fn begin_waiting(&self, waker: &Waker, takes_interim: bool) {
        self.is_waiting.store(true, Relaxed);
        if takes_interim {
            self.interim.open(waker);
        }
    }

    /// False while interim responses have yet to go.
    pub(super) fn end_waiting(&self) -> bool {
        let is_done = self.interim.close();
        self.is_waiting.store(!is_done, Relaxed);
        is_done
    }

    /// While a body is unread, the end of the stream is noticed late, perhaps after the response began.
    pub(super) fn stopped_before_response(&self) {
        self.stopped_before_response.store(true, Relaxed);
    }

    /// Ends when the client has gone, so that its request gives up its place and its permits.
    pub(super) async fn client_left(&self, socket: &SocketWatch) {
        socket.stopped_sending().await;
        let response_paused = async {
            while !self.is_waiting.load(Relaxed) && !self.stopped_before_response.load(Relaxed) {
                self.has_written.store(false, Relaxed);
                tokio::time::sleep(PAUSE_AFTER_CLOSE).await;
                let is_busy = [&self.has_written, &self.is_write_blocked, &self.is_waiting];
                if !is_busy.iter().any(|flag| flag.load(Relaxed)) {
                    return;
                }
            }
            self.wants_probe.store(true, Relaxed);
            // This has the connection polled again, and so flushed.
            tokio::task::yield_now().await;
            std::future::pending().await
        };
        tokio::select! {
            () = socket.was_reset() => {}
            () = response_paused => {}
        }
    }
}

pub(super) struct Wire<S> {
    stream: S,
    exchange: Arc<Exchange>,
    /// Bytes of our own that the stream has not taken yet.
    ahead: BytesMut,
    has_sent_first_byte: bool,
}

impl<S: AsyncWrite + Unpin> Wire<S> {
    pub(super) fn new(stream: S, exchange: Arc<Exchange>) -> Self {
        Self { stream, exchange, ahead: BytesMut::new(), has_sent_first_byte: false }
    }

    fn queue(&mut self, interim: &Response<()>) {
        let status_line = format!("HTTP/1.1 {}\r\n", interim.status());
        let already_sent = usize::from(std::mem::take(&mut self.has_sent_first_byte));
        self.ahead.put_slice(&status_line.as_bytes()[already_sent..]);
        for (name, value) in interim.headers() {
            self.ahead.put_slice(&[name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
        }
        self.ahead.put_slice(b"\r\n");
    }

    #[inline]
    fn poll_write_ahead(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.ahead.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.ahead))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.ahead.advance(written),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Wire<S> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Wire<S> {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_write_ahead(context))?;
        if !bytes.is_empty() && std::mem::take(&mut self.has_sent_first_byte) {
            return Poll::Ready(Ok(1));
        }
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.exchange.has_written.store(true, Relaxed);
        self.exchange.is_write_blocked.store(written.is_pending(), Relaxed);
        written
    }

    /// hyper flushes only when it has nothing left to write, so while a request waits this is between
    /// two messages.
    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write_ahead(context))?;
        if self.exchange.is_waiting.load(Relaxed) {
            while let Some(interim) = self.exchange.interim.take() {
                self.queue(&interim);
                context.waker().wake_by_ref();
            }
            if self.exchange.wants_probe.load(Relaxed) && !self.has_sent_first_byte {
                self.ahead.put_u8(b'H');
                self.has_sent_first_byte = true;
            }
            ready!(self.poll_write_ahead(context))?;
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
