//! Appends an engine's changes to a file beside its snapshot.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use tidegate::{Engine, operate::Journal};

use super::{
    create_private,
    files::{self, JOURNAL},
};

pub(crate) struct JournalFile(Mutex<Appender>);

struct Appender {
    changes: Journal,
    snapshot: PathBuf,
    number: u64,
    /// It is made with its first block.
    file: Option<Arc<File>>,
    /// The file before it, until that is on the disk.
    previous: Option<Arc<File>>,
    /// The next block goes here, over whatever a failed write has left.
    length: u64,
    /// A block that could not be written is tried again, since the engine does not give it twice.
    unwritten: Vec<u8>,
}

impl Appender {
    fn path(&self) -> PathBuf {
        files::numbered(&self.snapshot, JOURNAL, self.number)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_block()?;
        self.unwritten = self.changes.next_block()?;
        self.write_block()
    }

    fn write_block(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let file = match self.file.clone() {
            Some(file) => file,
            None => {
                let (file, header) = (create_private(&self.path())?, Journal::header());
                file.write_all_at(&header, 0)?;
                self.length = header.len() as u64;
                self.file.insert(Arc::new(file)).clone()
            }
        };
        file.write_all_at(&self.unwritten, self.length)?;
        self.length += std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }
}

impl JournalFile {
    /// It comes after the journals that `snapshot` has already, whose ends may be torn.
    pub(super) fn start(snapshot: &Path, engine: &Engine) -> io::Result<Self> {
        Ok(Self(Mutex::new(Appender {
            number: files::journals(snapshot)?.last().map_or(1, |last| last.saturating_add(1)),
            changes: Journal::new(engine),
            snapshot: snapshot.to_owned(),
            file: None,
            previous: None,
            length: 0,
            unwritten: Vec::new(),
        })))
    }

    /// The number of the file that is being written, and its length.
    pub(super) fn position(&self) -> (u64, u64) {
        let appender = self.0.lock();
        (appender.number, appender.length)
    }

    /// Once this has returned, the changes so far outlive the process.
    pub(super) fn flush(&self) -> io::Result<()> {
        self.0.lock().flush()
    }

    /// Once this has returned, the changes so far are on the disk. A slow disk holds up no [`flush`](Self::flush).
    pub(crate) fn commit(&self) -> io::Result<()> {
        let (previous, file, snapshot) = {
            let mut appender = self.0.lock();
            appender.flush()?;
            (appender.previous.clone(), appender.file.clone(), appender.snapshot.clone())
        };
        // A journal is of no use without its snapshot, and writes to a deleted one still succeed.
        snapshot.metadata()?;
        for file in previous.iter().chain(&file) {
            file.sync_data()?;
        }
        if let Some(file) = &self.0.lock().file
            && file.metadata()?.nlink() == 0
        {
            return Err(io::Error::other("its journal has been deleted"));
        }
        files::sync_folder_of(&snapshot)
    }

    /// Goes on in a new file, so that the next snapshot covers all of the present one.
    pub(super) fn rotate(&self) -> io::Result<()> {
        let mut appender = self.0.lock();
        let flushed = appender.flush();
        (appender.previous, appender.length) = (appender.file.take(), 0);
        appender.number = appender.number.saturating_add(1);
        drop(appender);
        flushed.and_then(|()| self.commit())?;
        self.0.lock().previous = None;
        Ok(())
    }

    /// From now on it belongs to another snapshot, with all that it holds so far.
    pub(super) fn move_to(&self, snapshot: &Path) -> io::Result<()> {
        let mut appender = self.0.lock();
        if appender.file.is_some() {
            fs::rename(appender.path(), files::numbered(snapshot, JOURNAL, appender.number))?;
        }
        appender.snapshot = snapshot.to_owned();
        Ok(())
    }
}
