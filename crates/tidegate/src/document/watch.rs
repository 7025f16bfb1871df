//! Notices that files have changed.
//!
//! It polls what each path leads to. Unlike file system events, that sees an in-place write, a
//! rename, Kubernetes' swap of a symbolic link and a network file system all in the same way.

use std::{
    fs::Metadata,
    path::PathBuf,
    time::{Duration, SystemTime},
};

#[cfg(target_os = "linux")]
use super::writers::Writers;

/// Other systems do not say who has a file open.
#[cfg(not(target_os = "linux"))]
#[derive(Debug, Default)]
struct Writers {}

#[cfg(not(target_os = "linux"))]
impl Writers {
    fn follow(&mut self, _: &[PathBuf]) {}

    fn is_working(&self) -> bool {
        false
    }

    fn unfinished(&mut self) -> Option<&std::path::Path> {
        None
    }
}

/// Files that are replaced faster than they are polled are read after this many polls.
const MAX_POLLS_BEHIND: u32 = 5;
/// The log says what a reload is waiting for after this many polls.
const POLLS_UNTIL_NOTICE: u32 = 20;

/// Enough of a file's metadata to change whenever its content does.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stamp {
    /// The device, the inode and the time of creation, as a new file often gets the inode of a deleted one.
    file: ([u64; 2], Option<SystemTime>),
    length: u64,
    changed: [u64; 2],
}

#[cfg(unix)]
fn stamp(file: Metadata) -> Stamp {
    use std::os::unix::fs::MetadataExt;
    Stamp {
        file: ([file.dev(), file.ino()], file.created().ok()),
        length: file.len(),
        changed: [file.ctime() as u64, file.ctime_nsec() as u64],
    }
}

#[cfg(not(unix))]
fn stamp(file: Metadata) -> Stamp {
    Stamp {
        file: ([0, 0], file.created().ok()),
        length: file.len(),
        changed: [0, file.modified().map_or(0, crate::clock::unix_micros)],
    }
}

/// A stamp is `None` while its file is missing.
fn stamps(files: &[PathBuf]) -> Vec<Option<Stamp>> {
    files.iter().map(|path| path.metadata().ok().map(stamp)).collect()
}

/// Whether each file is as it was, or has changed in a way that `is_harmless`.
fn are_same_or(
    before: &[Option<Stamp>],
    after: &[Option<Stamp>],
    is_harmless: impl Fn(Stamp, Stamp) -> bool,
) -> bool {
    before.iter().zip(after).all(|(before, after)| {
        before == after || before.zip(*after).is_some_and(|(old, new)| is_harmless(old, new))
    })
}

fn is_replaced(old: Stamp, new: Stamp) -> bool {
    old.file != new.file
}

/// Some files, and how they stood when last looked at.
#[derive(Debug, Default)]
pub struct Watch {
    files: Vec<PathBuf>,
    writers: Writers,
    previous: Vec<Option<Stamp>>,
    /// As of the last report. `None` for files that were read before they were being watched.
    reported: Option<Vec<Option<Stamp>>>,
    /// For how many polls there has been a change to report.
    polls_behind: u32,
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
        let mut watch = Self::default();
        watch.follow(files);
        watch
    }

    /// Watches these files from now on.
    pub fn follow(&mut self, files: &[PathBuf]) {
        if self.files != files {
            self.writers.follow(files);
            (self.files, self.previous, self.reported) = (files.to_vec(), Vec::new(), None);
            self.polls_until_retry = 0;
        }
    }

    /// Follows the files that were just read, and says whether they were complete. If one was being written
    /// meanwhile, what was read must be dropped, and a change is reported when the writer has finished.
    pub fn confirm_read(&mut self, files: &[PathBuf]) -> bool {
        let is_undisturbed = are_same_or(&self.previous, &stamps(&self.files), is_replaced);
        self.follow(files);
        let is_complete = is_undisturbed && self.writers.unfinished().is_none();
        if !is_complete {
            self.reported = Some(Vec::new());
        }
        is_complete
    }

    /// The files could not be used. That may pass by itself, as a lack of file descriptors does, so a change is
    /// reported as possible in five seconds.
    pub fn retry(&mut self) {
        self.polls_until_retry = 50;
    }

    /// Reports a change once no writer has the file open and it has stood for a whole poll, so that a file is
    /// not read half written. One that keeps being renamed into place, or written afresh, need not stand for ever.
    pub fn poll(&mut self) -> Option<Change> {
        if self.polls_until_retry == 1 {
            self.reported = None;
        }
        self.polls_until_retry = self.polls_until_retry.saturating_sub(1);
        let before = std::mem::replace(&mut self.previous, stamps(&self.files));
        let has_stood = before == self.previous;
        if !has_stood {
            self.writers.follow(&self.files);
        }
        let unfinished = self.writers.unfinished();
        if self.reported.as_ref() == Some(&self.previous) {
            self.polls_behind = 0;
            return None;
        }
        self.polls_behind = self.polls_behind.saturating_add(1);
        if let Some(file) = unfinished {
            if self.polls_behind == POLLS_UNTIL_NOTICE {
                tracing::warn!("{} is reloaded once its writer has closed it", file.display());
            }
            return None;
        }
        // A file that grows may be being put together by one program after another, each of which closes it.
        let knows_writers = self.writers.is_working();
        let is_whole = |old: Stamp, new: Stamp| {
            is_replaced(old, new) || knows_writers && new.length <= old.length
        };
        let is_overdue = self.polls_behind >= MAX_POLLS_BEHIND
            && before.len() == self.files.len()
            && are_same_or(&before, &self.previous, is_whole);
        if !has_stood && !is_overdue {
            return None;
        }
        self.polls_behind = 0;
        let earlier = self.reported.replace(self.previous.clone());
        Some(if earlier.is_some() { Change::Certain } else { Change::Possible })
    }
}
