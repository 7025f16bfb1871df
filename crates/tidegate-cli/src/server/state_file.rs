//! Keeps counters, bans and overrides over a restart, when there is no Redis to keep them.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, BufWriter},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, bail};
use sha2::{Digest, Sha256};
use tidegate::{Engine, operate::SavedState};

use crate::monitor::Monitor;

/// How many servers of one policy find a file of their own without being told one.
const MAX_SERVERS: u32 = 64;
/// A large state is saved less often, so that saving takes at most one part in so many of a core.
const DUTY: u32 = 50;

/// `$XDG_STATE_HOME/tidegate`, which only its owner can enter.
pub(crate) fn state_folder() -> anyhow::Result<PathBuf> {
    let base =
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let folder = base.context("there is no home folder")?.join("tidegate");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}

pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Not the time that has passed, which a slow disk would stretch.
fn thread_cpu() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID)
        .map(Into::into)
        .unwrap_or_default()
}

/// A file that no other server has.
pub(crate) struct StateFile {
    path: PathBuf,
    /// On a file beside it, as the state itself is replaced with each save. That file is empty until
    /// its server begins to stop.
    lock: File,
}

impl StateFile {
    /// `None` if another server has it, and is not about to let go.
    fn claim(path: PathBuf) -> anyhow::Result<Option<Self>> {
        // Two names for one file must meet at one lock.
        let path = fs::canonicalize(&path).unwrap_or(path);
        if path.exists() && !path.is_file() {
            bail!("{} is not a file", path.display());
        }
        let lock = OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path.with_added_extension("lock"));
        let lock = lock.with_context(|| format!("cannot write beside {}", path.display()))?;
        // Not a blocking lock: another new server may get the file first, and keep it.
        let mut has_waited = false;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if lock.metadata()?.len() == 0 => return Ok(None),
                Err(TryLockError::WouldBlock) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::info!(
                            "waiting for the server that is stopping to save {}",
                            path.display()
                        );
                    }
                    thread::sleep(Duration::from_millis(20));
                }
                Err(error) => {
                    return Err(error).with_context(|| format!("cannot lock {}", path.display()));
                }
            }
        }
        lock.set_len(0)?;
        Ok(Some(Self { path, lock }))
    }

    pub(crate) fn at(path: &Path) -> anyhow::Result<Self> {
        Self::claim(path.to_owned())?.with_context(|| {
            format!("another server is using {}; give this one its own --state", path.display())
        })
    }

    /// Named after the policy's path. Further servers of the same policy get further files.
    pub(crate) fn for_policy(policy: &Path) -> anyhow::Result<Self> {
        // Not the file that a link leads to, which Kubernetes changes with every update.
        let (folder, policy): (_, PathBuf) =
            (state_folder()?, std::path::absolute(policy)?.components().collect());
        let digest = Sha256::digest(policy.as_os_str().as_encoded_bytes());
        let stem = policy.file_stem().unwrap_or_default().to_string_lossy();
        let name =
            digest[..6].iter().fold(format!("{stem}-"), |name, byte| format!("{name}{byte:02x}"));
        for nth in 1..=MAX_SERVERS {
            let suffix = if nth == 1 { String::new() } else { format!("-{nth}") };
            if let Some(file) = Self::claim(folder.join(format!("{name}{suffix}.state")))? {
                if nth > 1 {
                    tracing::warn!(
                        "another server of this policy is running, and this one does not share its counters or bans; for that, use --redis"
                    );
                }
                return Ok(file);
            }
        }
        bail!("{MAX_SERVERS} servers of this policy are running already")
    }

    /// One that cannot be used is set aside under a name that nothing else has.
    pub(crate) fn read(&self) -> anyhow::Result<Option<SavedState>> {
        let path = self.path.display();
        tracing::info!("counters are kept in {path}");
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {path}"))?,
        };
        let error = match SavedState::new(bytes) {
            Ok(saved) => return Ok(Some(saved)),
            Err(error) => error,
        };
        let mut names = (1..).map(|nth| self.path.with_added_extension(format!("damaged-{nth}")));
        let aside = names.find(|name| !name.exists()).unwrap_or_default();
        fs::rename(&self.path, &aside)
            .with_context(|| format!("cannot use {path}, as {error}, nor set it aside"))?;
        tracing::error!(
            "counters start fresh: cannot use {path}, as {error}. It is now {}",
            aside.display()
        );
        Ok(None)
    }

    fn write(&self, engine: &Engine) -> io::Result<()> {
        let draft = self.path.with_added_extension("new");
        let mut out = BufWriter::new(create_private(&draft)?);
        engine.save_state(&mut out)?;
        out.into_inner()?.sync_all()?;
        fs::rename(&draft, &self.path)?;
        File::open(std::path::absolute(&self.path)?.parent().unwrap_or(Path::new("/")))?.sync_all()
    }

    /// Saves on a thread of its own, at intervals and when asked.
    pub(crate) fn keep(
        self,
        engine: Arc<Engine>,
        monitor: Arc<Monitor>,
        every: Duration,
    ) -> io::Result<Keeper> {
        let ((ask, asked), lock) = (mpsc::channel(), self.lock.try_clone()?);
        let keep = move || {
            let (mut pause, mut was_empty) = (every, false);
            loop {
                // One save answers all who have asked so far.
                let word =
                    asked.recv_timeout(pause).map(|first| asked.try_iter().fold(first, Word::max));
                // With no counters and no news there is nothing to save. With counters, a ticket may have settled.
                let is_empty = engine.memory_usage().keys == 0;
                if word != Err(mpsc::RecvTimeoutError::Timeout) || !(is_empty && was_empty) {
                    let start = thread_cpu();
                    let result = self.write(&engine).inspect_err(|error| {
                        tracing::error!("cannot save {}: {error}", self.path.display())
                    });
                    monitor.failed_saves.fetch_add(result.is_err().into(), Relaxed);
                    was_empty = is_empty && result.is_ok();
                    pause = every.max(thread_cpu().saturating_sub(start) * DUTY);
                }
                if word == Ok(Word::Stop) {
                    return;
                }
            }
        };
        Ok(Keeper {
            ask,
            lock,
            thread: Some(thread::Builder::new().name("state-file".into()).spawn(keep)?),
        })
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Word {
    SaveNow,
    Stop,
}

/// Dropping it saves for the last time.
pub(crate) struct Keeper {
    pub(crate) ask: mpsc::Sender<Word>,
    lock: File,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    /// From now on, a new server waits for this file rather than start without it.
    pub(crate) fn announce_stop(&self) {
        if let Err(error) = self.lock.set_len(1) {
            tracing::warn!("cannot mark the state file as about to be free: {error}");
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.ask.send(Word::Stop);
        self.thread.take().map(JoinHandle::join);
    }
}
