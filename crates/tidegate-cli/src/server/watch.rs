//! Notices that files have changed.
//!
//! It polls what each path leads to. Unlike file system events, that sees an in-place write, a
//! rename, Kubernetes' swap of a symbolic link and a network file system all in the same way.

use std::{io, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};

const POLL_EVERY: Duration = Duration::from_millis(100);

/// Device, inode, length and the time of the last change. `None` while the file is missing.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

pub(super) struct Watch {
    files: Vec<PathBuf>,
    /// As of the last report. `None` for files that were read before they were being watched.
    reported: Option<Vec<Stamp>>,
    hangup: Signal,
}

#[derive(PartialEq, Eq)]
pub(super) enum Cause {
    /// The files may or may not have changed since they were read.
    NewlyWatched,
    Change,
    Hangup,
}

impl Watch {
    pub(super) fn new(files: Vec<PathBuf>) -> io::Result<Self> {
        Ok(Self { files, reported: None, hangup: signal(SignalKind::hangup())? })
    }

    pub(super) fn follow(&mut self, files: &[PathBuf]) {
        if self.files != files {
            self.files = files.to_vec();
            self.reported = None;
        }
    }

    fn stamps(&self) -> Vec<Stamp> {
        let stamp = |file: std::fs::Metadata| {
            (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec())
        };
        self.files.iter().map(|path| path.metadata().ok().map(stamp)).collect()
    }

    /// Waits for SIGHUP, or for a change that has then stood for a whole poll, so that a file is
    /// not read half written.
    pub(super) async fn changed(&mut self) -> Cause {
        let mut previous = self.stamps();
        loop {
            let hung_up = tokio::time::timeout(POLL_EVERY, self.hangup.recv()).await.is_ok();
            let stamps = self.stamps();
            if hung_up || stamps == previous && self.reported.as_ref() != Some(&stamps) {
                return match self.reported.replace(stamps) {
                    _ if hung_up => Cause::Hangup,
                    Some(_) => Cause::Change,
                    None => Cause::NewlyWatched,
                };
            }
            previous = stamps;
        }
    }
}
