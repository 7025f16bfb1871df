//! A client's TCP connection: what it costs in memory, and how it is closed.

use std::{
    io,
    net::Shutdown,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};

use super::Reservation;

/// What a connection takes while its messages are small, with the request that it waits for or runs.
pub(crate) const CONNECTION_BYTES: usize = 48 << 10;
/// A message passes through a buffer on each side of the proxy, and buffers grow by doubling.
const COPIES: usize = 3;
/// No read buffer grows past this.
const MAX_BUFFERED_BYTES: usize = 64 << 10;

/// How long a client may go on sending after it has been answered.
pub(crate) const MAX_LINGER: Duration = Duration::from_secs(30);
/// Lingering ends sooner if the client sends nothing for this long.
const QUIET_LINGER: Duration = Duration::from_secs(2);

pub(crate) struct ClientSocket {
    /// It is taken only when the socket is dropped.
    open: Option<Open>,
    /// Bytes that have been looked at, and are yet to be read.
    peeked: BytesMut,
    read_since_write: usize,
    longest_read: usize,
    longest_write: usize,
    has_seen_end: bool,
}

struct Open {
    reader: OwnedReadHalf,
    writer: Arc<OwnedWriteHalf>,
    memory: Reservation,
    /// Its place among the port's connections. An upgrade keeps it, as it keeps the socket.
    _place: OwnedSemaphorePermit,
}

impl ClientSocket {
    pub(crate) fn new(stream: TcpStream, place: OwnedSemaphorePermit, memory: Reservation) -> Self {
        let (reader, writer) = stream.into_split();
        Self {
            open: Some(Open { reader, writer: Arc::new(writer), memory, _place: place }),
            peeked: BytesMut::new(),
            read_since_write: 0,
            longest_read: 0,
            longest_write: 0,
            has_seen_end: false,
        }
    }

    fn open(&mut self) -> io::Result<&mut Open> {
        self.open.as_mut().ok_or(io::ErrorKind::NotConnected.into())
    }

    pub(crate) fn watch(&mut self) -> io::Result<SocketWatch> {
        Ok(SocketWatch(self.open()?.writer.clone()))
    }

    /// Waits until `parse` has enough of the first bytes to give an answer. The bytes stay unread.
    pub(crate) async fn peek<T>(&mut self, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<T> {
        let Some(open) = &mut self.open else { return Err(io::ErrorKind::NotConnected.into()) };
        loop {
            if let Some(answer) = parse(&self.peeked) {
                return Ok(answer);
            }
            self.peeked.reserve(1_024);
            if open.reader.read_buf(&mut self.peeked).await? == 0 {
                self.has_seen_end = true;
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Drops the first bytes that [`peek`](Self::peek) saw.
    pub(crate) fn skip(&mut self, bytes: usize) {
        self.peeked.advance(bytes);
    }

    /// Buffers keep the size of the largest message that has passed through them.
    #[inline]
    fn account(&mut self) -> io::Result<()> {
        const ALREADY_COUNTED: usize = 4 << 10;
        let buffered = (self.longest_read + self.longest_write).saturating_sub(ALREADY_COUNTED);
        if self.open()?.memory.grow_to(CONNECTION_BYTES + COPIES * buffered) {
            Ok(())
        } else {
            Err(io::ErrorKind::OutOfMemory.into())
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        if self.peeked.is_empty() {
            ready!(Pin::new(&mut self.open()?.reader).poll_read(context, buffer))?;
        } else {
            let length = self.peeked.len().min(room);
            buffer.put_slice(&self.peeked.split_to(length));
        }
        let length = room - buffer.remaining();
        self.has_seen_end |= length == 0 && room > 0;
        self.read_since_write = (self.read_since_write + length).min(MAX_BUFFERED_BYTES);
        self.longest_read = self.longest_read.max(self.read_since_write);
        Poll::Ready(self.account())
    }
}

/// It offers no vectored writes. With them, `h2` gives each frame of over 256 bytes a system call of
/// its own, and a refusal with its headers is longer than that.
impl AsyncWrite for ClientSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        (self.read_since_write, self.longest_write) = (0, self.longest_write.max(bytes.len()));
        self.account()?;
        let stream: &TcpStream = (*self.open()?.writer).as_ref();
        loop {
            ready!(stream.poll_write_ready(context))?;
            match stream.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(SockRef::from(self.open()?.reader.as_ref()).shutdown(Shutdown::Write))
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        if let Some(open) = self.open.take()
            && !self.has_seen_end
        {
            tokio::spawn(async move {
                linger(open.reader.as_ref()).await;
                drop(open);
            });
        }
    }
}

/// Closes our side, and discards what the client still sends. Closing a socket with data unread
/// resets it, and that can erase our answer before the client reads it (RFC 9112, section 9.6).
pub(crate) async fn linger(stream: &TcpStream) {
    let discarding = async {
        SockRef::from(stream).shutdown(Shutdown::Write)?;
        while timeout(QUIET_LINGER, stream.readable()).await.is_ok() {
            match stream.try_read(&mut [0; 16 << 10]) {
                Ok(0) => break,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => break,
                _ => tokio::task::yield_now().await,
            }
        }
        io::Result::Ok(())
    };
    let _ = timeout(MAX_LINGER, discarding).await;
}

/// Sees a client close its connection, without reading from it.
pub(crate) struct SocketWatch(Arc<OwnedWriteHalf>);

impl SocketWatch {
    /// Waits until the client will send no more. It may still be reading.
    pub(crate) async fn stopped_sending(&self) {
        const PAUSE_WHILE_UNREAD: Duration = Duration::from_millis(250);
        while let Ok(ready) = self.0.ready(Interest::READABLE).await
            && !ready.is_read_closed()
        {
            // A socket with unread data is always ready, so there is nothing to wait on but time.
            if ready.is_readable() {
                sleep(PAUSE_WHILE_UNREAD).await;
            }
        }
    }

    pub(crate) fn has_stopped_sending(&self) -> bool {
        let ready = self.0.ready(Interest::READABLE).now_or_never();
        matches!(ready, Some(Ok(ready)) if ready.is_read_closed())
    }

    /// Waits until the connection is reset, as it is when we write to a client that has closed it.
    pub(crate) async fn was_reset(&self) {
        let _ = self.0.ready(Interest::ERROR).await;
    }
}
