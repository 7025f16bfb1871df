//! Waits for files to change, or for SIGHUP.

use std::{io, path::PathBuf};

use tidegate::document::{self, Change};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub(super) struct Watch {
    pub(super) files: document::Watch,
    hangup: Signal,
}

impl Watch {
    pub(super) fn new(files: &[PathBuf]) -> io::Result<Self> {
        Ok(Self { files: document::Watch::new(files), hangup: signal(SignalKind::hangup())? })
    }

    /// `None` for SIGHUP.
    pub(super) async fn changed(&mut self) -> Option<Change> {
        while tokio::time::timeout(document::Watch::EVERY, self.hangup.recv()).await.is_err() {
            if let Some(change) = self.files.poll() {
                return Some(change);
            }
        }
        None
    }
}
