//! Notices that files have changed.
//!
//! It polls what each path leads to. Unlike file system events, that sees an in-place write, a
//! rename, Kubernetes' swap of a symbolic link and a network file system all in the same way.

use std::{fs::Metadata, path::PathBuf, time::Duration};

/// Enough of a file's metadata to change whenever its content does. `None` while it is missing.
type Stamp = Option<[u64; 5]>;

#[cfg(unix)]
fn stamp(file: Metadata) -> [u64; 5] {
    use std::os::unix::fs::MetadataExt;
    [file.dev(), file.ino(), file.len(), file.ctime() as u64, file.ctime_nsec() as u64]
}

#[cfg(not(unix))]
fn stamp(file: Metadata) -> [u64; 5] {
    [0, 0, file.len(), 0, file.modified().map_or(0, crate::clock::unix_micros)]
}

/// Some files, and how they stood when last looked at.
#[derive(Debug, Default)]
pub struct Watch {
    files: Vec<PathBuf>,
    previous: Vec<Stamp>,
    /// As of the last report. `None` for files that were read before they were being watched.
    reported: Option<Vec<Stamp>>,
    polls_until_retry: u32,
}

/// Why the files should be read again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// They were read before they were being watched.
    Possible,
    /// One has changed.
    Certain,
}

impl Watch {
    /// How often to [`poll`](Self::poll).
    pub const EVERY: Duration = Duration::from_millis(100);

    /// Watches these files.
    pub fn new(files: &[PathBuf]) -> Self {
        Self { files: files.to_vec(), ..Self::default() }
    }

    /// Watches these files from now on.
    pub fn follow(&mut self, files: &[PathBuf]) {
        if self.files != files {
            *self = Self::new(files);
        }
    }

    /// The files could not be used. That may pass by itself, as a lack of file descriptors does, so a change is
    /// reported as possible in five seconds.
    pub fn retry(&mut self) {
        self.polls_until_retry = 50;
    }

    /// Reports a change once it has stood for a whole poll, so that a file is not read half written.
    pub fn poll(&mut self) -> Option<Change> {
        if self.polls_until_retry == 1 {
            self.reported = None;
        }
        self.polls_until_retry = self.polls_until_retry.saturating_sub(1);
        let stamps: Vec<Stamp> =
            self.files.iter().map(|path| path.metadata().ok().map(stamp)).collect();
        let has_stood = std::mem::replace(&mut self.previous, stamps.clone()) == stamps;
        (has_stood && self.reported.as_ref() != Some(&stamps))
            .then(|| self.reported.replace(stamps).map_or(Change::Possible, |_| Change::Certain))
    }
}
