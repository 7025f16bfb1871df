//! Knows which files a program has written to and not yet closed, from inotify.

use std::{
    collections::HashMap,
    ffi::OsString,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// A file that stays open is taken to be complete after this long without a write.
const MAX_PAUSE: Duration = Duration::from_secs(300);

/// A watch on a folder with a name in that folder, or a watch on a file with an empty name.
type Source = (i32, OsString);

#[derive(Debug)]
pub(super) struct Writers {
    /// It is `None` if the system had no instance to spare.
    inotify: Option<OwnedFd>,
    sources: Vec<(Source, PathBuf)>,
    /// It covers whole folders, since a policy may come to name a table that is still being written.
    last_writes: HashMap<Source, Instant>,
}

impl Default for Writers {
    fn default() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        if let Err(error) = inotify {
            tracing::warn!(
                "a file may be reloaded while its writer pauses, as inotify cannot be used: {error}"
            );
        }
        Self { inotify: inotify.ok(), sources: Vec::new(), last_writes: HashMap::new() }
    }
}

impl Writers {
    pub(super) fn is_working(&self) -> bool {
        self.inotify.is_some()
    }

    /// Watches what these paths lead to now.
    pub(super) fn follow(&mut self, files: &[PathBuf]) {
        let Some(inotify) = &self.inotify else { return };
        let events = WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::MOVE
            | WatchFlags::DELETE
            | WatchFlags::EXCL_UNLINK;
        let earlier = std::mem::take(&mut self.sources);
        for file in files {
            let Ok(real) = file.canonicalize().or_else(|_| std::path::absolute(file)) else {
                continue;
            };
            // The folder reports on a file that is made anew. Only the file reports on one that is mounted alone.
            let in_folder = real.parent().zip(real.file_name());
            for (path, name) in in_folder.into_iter().chain([(&*real, "".as_ref())]) {
                if let Ok(watch) = inotify::add_watch(inotify, path, events) {
                    self.sources.push(((watch, name.to_owned()), file.clone()));
                }
            }
        }
        for ((watch, _), _) in earlier {
            if self.sources.iter().all(|((kept, _), _)| *kept != watch) {
                // The watch is gone already if its file was deleted.
                let _ = inotify::remove_watch(inotify, watch);
            }
        }
    }

    /// One of the files that is being written, if any is.
    pub(super) fn unfinished(&mut self) -> Option<&Path> {
        let mut buffer = [MaybeUninit::uninit(); 4_096];
        let mut events = inotify::Reader::new(self.inotify.as_ref()?, &mut buffer);
        while let Ok(event) = events.next() {
            let name = event.file_name().map(|name| name.to_bytes().to_vec()).unwrap_or_default();
            let source = (event.wd(), OsString::from_vec(name));
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.last_writes.clear();
            } else if event.events().contains(ReadFlags::MODIFY) {
                self.last_writes.insert(source, Instant::now());
            } else {
                self.last_writes.remove(&source);
            }
        }
        self.last_writes.retain(|_, last| last.elapsed() < MAX_PAUSE);
        let open = self.sources.iter().find(|(source, _)| self.last_writes.contains_key(source));
        open.map(|(_, file)| &**file)
    }
}
