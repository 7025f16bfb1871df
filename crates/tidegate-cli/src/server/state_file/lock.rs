//! Makes a file this server's alone, whatever is written to it.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};

fn lock_path(path: &Path) -> PathBuf {
    path.with_added_extension("lock")
}

fn open(lock: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(lock)
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// A path that no other server has.
pub(super) struct Claim {
    pub(super) path: PathBuf,
    /// The lock is on a file beside it, as the state itself is replaced with each save. That file is empty until
    /// its server begins to stop.
    lock: File,
}

impl Claim {
    fn unlocked(path: &Path) -> anyhow::Result<Self> {
        // Two names for one file must meet at one lock.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        if path.exists() && !path.is_file() {
            bail!("{} is not a file", path.display());
        }
        let lock = open(&lock_path(&path))
            .with_context(|| format!("cannot write beside {}", path.display()))?;
        Ok(Self { path, lock })
    }

    fn try_lock(&self) -> anyhow::Result<bool> {
        try_lock(&self.lock).with_context(|| format!("cannot lock {}", self.path.display()))
    }

    /// `None` if another server has it.
    pub(super) fn if_free(path: &Path) -> anyhow::Result<Option<Self>> {
        let claim = Self::unlocked(path)?;
        Ok(claim.try_lock()?.then_some(claim))
    }

    /// `None` if another server has it, and is not about to let go.
    pub(super) fn take(path: &Path) -> anyhow::Result<Option<Self>> {
        let (claim, mut has_waited) = (Self::unlocked(path)?, false);
        // A blocking lock would not do, since another new server may get the file first and keep it.
        while !claim.try_lock()? {
            if claim.lock.metadata()?.len() == 0 {
                return Ok(None);
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!(
                    "waiting for the server that is stopping to save {}",
                    path.display()
                );
            }
            thread::sleep(Duration::from_millis(20));
        }
        claim.lock.set_len(0)?;
        Ok(Some(claim))
    }

    pub(super) fn stop_notice(&self) -> io::Result<StopNotice> {
        open(&lock_path(&self.path)).map(StopNotice)
    }
}

/// When the server of a file started, unless it has stopped in good order since.
pub(super) fn running_since(path: &Path) -> Option<SystemTime> {
    lock_path(path).metadata().ok().filter(|lock| lock.len() == 0)?.modified().ok()
}

/// It does not hold the lock, so it can outlive the claim.
pub(super) struct StopNotice(File);

impl StopNotice {
    /// From now on, a new server waits for the file rather than start without it.
    pub(super) fn post(&self) {
        if let Err(error) = self.0.set_len(1) {
            tracing::warn!("cannot mark the state file as about to be free: {error}");
        }
    }
}

/// While a server holds this, no other one chooses, reads or merges the files in the state folder.
pub(super) struct FolderLock {
    _file: File,
}

impl FolderLock {
    const NAME: &str = "folder.lock";

    pub(super) fn wait(folder: &Path) -> io::Result<Self> {
        let file = open(&folder.join(Self::NAME))?;
        file.lock()?;
        Ok(Self { _file: file })
    }

    pub(super) fn if_free(folder: &Path) -> io::Result<Option<Self>> {
        let file = open(&folder.join(Self::NAME))?;
        Ok(try_lock(&file)?.then_some(Self { _file: file }))
    }
}
