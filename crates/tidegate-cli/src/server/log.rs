//! The server's log. It is written on a thread of its own, so a reader that stalls holds up nothing else.

use std::{
    io::{self, Write},
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

const MAX_WAITING_LINES: usize = 1_024;
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

static DROPPED: AtomicU64 = AtomicU64::new(0);

pub(crate) fn dropped_log_lines() -> u64 {
    DROPPED.load(Relaxed)
}

enum Message {
    Line(Vec<u8>),
    /// It is dropped, and so wakes its sender, once every line before it has been written.
    Flush(mpsc::Sender<()>),
}

#[derive(Clone)]
struct Queue(SyncSender<Message>);

/// The formatter hands over each line in one call.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Message::Line(line.to_vec())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it gives the last lines a moment to be written.
///
/// `tracing-appender` would do the same, but its guard prints to standard output when it gives up, and
/// that may be the very pipe that has stalled.
pub(crate) struct Log(Queue);

impl Log {
    pub(crate) fn start() -> io::Result<Self> {
        let (sender, messages) = mpsc::sync_channel(MAX_WAITING_LINES);
        thread::Builder::new().name("log".into()).spawn(move || write_lines(messages))?;
        let queue = Queue(sender);
        let log = Self(queue.clone());
        tracing_subscriber::fmt().with_writer(move || queue.clone()).with_target(false).init();
        Ok(log)
    }
}

fn write_lines(messages: mpsc::Receiver<Message>) {
    let mut reported = 0;
    for message in messages {
        let line = match message {
            Message::Line(line) => line,
            Message::Flush(done) => {
                drop(done);
                continue;
            }
        };
        if io::stderr().write_all(&line).is_err() {
            DROPPED.fetch_add(1, Relaxed);
            continue;
        }
        let dropped = dropped_log_lines();
        if dropped > reported {
            tracing::warn!(
                "{} lines of this log were dropped, as it was not being read",
                dropped - reported
            );
            reported = dropped;
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::channel();
        if self.0.0.try_send(Message::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(LAST_WRITE_TIMEOUT);
        }
    }
}
