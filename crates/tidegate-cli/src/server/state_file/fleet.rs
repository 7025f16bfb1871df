//! The file of a node on Redis. It holds what the node would need if Redis were down or empty at its next start.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::Context;
use sha2::{Digest, Sha256};
use tidegate::Engine;

use super::{
    files,
    lock::{Claim, StopNotice, running_since},
    state_folder,
};
use crate::monitor::Monitor;

/// Well under a second, which is the most of its debts that a crash may cost a node.
const SAVE_EVERY: Duration = Duration::from_millis(400);
/// How often it looks for the file of a node that has stopped since this one started.
const SAVES_PER_SEARCH: u64 = 5;
/// The file's age says how long its node has been gone, so it is written again each minute even if it is the same.
const SAVES_PER_REWRITE: u64 = 150;
const MAX_NODES: u32 = 64;
const EXTENSION: &str = "fleet";

pub(crate) struct FleetFile {
    claim: Claim,
    /// The start of the names of this fleet's files.
    stem: String,
    /// The file that the operator named, if a draining node had it when this one started.
    predecessor: Option<PathBuf>,
    written: Vec<u8>,
}

/// Names a fleet. A password is left out, because it may change.
fn stem_for(url: &str, prefix: &str) -> String {
    let address = url.split('?').next().unwrap_or(url).rsplit(['@']).next().unwrap_or(url);
    let address = address.rsplit("://").next().unwrap_or(address);
    let digest = Sha256::digest(format!("{address} {prefix}"));
    digest[..6].iter().fold("redis-".to_owned(), |name, byte| format!("{name}{byte:02x}")) + "-"
}

fn first_free(folder: &Path, stem: &str) -> anyhow::Result<Claim> {
    let mut paths = (1..=MAX_NODES).map(|nth| folder.join(format!("{stem}{nth}.{EXTENSION}")));
    let claim = paths.find_map(|path| Claim::if_free(&path).transpose()).transpose()?;
    claim.with_context(|| format!("{MAX_NODES} nodes of this fleet are running here already"))
}

impl FleetFile {
    /// While a node that is draining still has the file, this one keeps another beside it.
    pub(crate) fn at(path: &Path) -> anyhow::Result<Self> {
        let stem = format!("{}.next-", path.file_name().unwrap_or_default().to_string_lossy());
        if Claim::if_free(path)?.is_none() && running_since(path).is_none() {
            let (claim, predecessor) =
                (first_free(files::folder_of(path), &stem)?, Some(path.into()));
            return Ok(Self { claim, stem, predecessor, written: Vec::new() });
        }
        let claim = Claim::take(path)?.with_context(|| {
            format!("another server is using {}; give this one its own --state", path.display())
        })?;
        Ok(Self { claim, stem, predecessor: None, written: Vec::new() })
    }

    /// Any node of the fleet can pay another's debts, so this is the first of its files that is free.
    pub(crate) fn for_fleet(url: &str, prefix: &str) -> anyhow::Result<Self> {
        let stem = stem_for(url, prefix);
        let claim = first_free(&state_folder()?, &stem)?;
        Ok(Self { claim, stem, predecessor: None, written: Vec::new() })
    }

    /// Gives the engine what was saved, and from then on saves on a thread of its own.
    pub(crate) fn keep(
        mut self,
        engine: Arc<Engine>,
        monitor: Arc<Monitor>,
    ) -> anyhow::Result<FleetKeeper> {
        tracing::info!("what Redis has yet to be told is kept in {}", self.claim.path.display());
        restore(&engine, &self.claim.path, true)?;
        self.take_over_others(&engine, true)?;
        let stop_notice = self.claim.stop_notice()?;
        let (stop, stopped) = mpsc::channel::<()>();
        let keep = move || {
            let mut has_failed = false;
            for round in 1u64.. {
                if round.is_multiple_of(SAVES_PER_REWRITE) {
                    self.written.clear();
                }
                let mut result = self.save(&engine, false);
                if round.is_multiple_of(SAVES_PER_SEARCH) {
                    result = result.and_then(|()| self.take_over_others(&engine, false));
                }
                monitor.failed_saves.fetch_add(result.is_err().into(), Relaxed);
                if let Err(error) = &result
                    && !has_failed
                {
                    tracing::error!("{error:#}");
                }
                has_failed = result.is_err();
                if stopped.recv_timeout(SAVE_EVERY) != Err(mpsc::RecvTimeoutError::Timeout) {
                    break;
                }
            }
            self.save(&engine, true)
        };
        let thread = thread::Builder::new().name("state-file".into()).spawn(keep)?;
        Ok(FleetKeeper { stop, stop_notice, thread })
    }

    fn save(&mut self, engine: &Engine, is_last: bool) -> anyhow::Result<()> {
        let bytes = engine.save_fleet_state(is_last).context("this node is in no fleet")?;
        if bytes != self.written {
            files::replace(&self.claim.path, |out| out.write_all(&bytes))
                .with_context(|| format!("cannot save {}", self.claim.path.display()))?;
            self.written = bytes;
        }
        Ok(())
    }

    fn others(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = files::list(files::folder_of(&self.claim.path))?;
        paths.retain(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(&self.stem) && name.ends_with(EXTENSION) && *path != self.claim.path
        });
        paths.extend(self.predecessor.clone().filter(|path| path.exists()));
        Ok(paths)
    }

    /// Takes on the debts of this machine's other nodes that have stopped. A node that `is_starting` also learns the
    /// fleet's size and bans from those that run.
    fn take_over_others(&mut self, engine: &Engine, is_starting: bool) -> anyhow::Result<()> {
        for path in self.others()? {
            let claim = Claim::if_free(&path)?;
            if claim.is_some() || is_starting {
                restore(engine, &path, claim.is_some())?;
            }
            if claim.is_some() && path.exists() {
                self.save(engine, false)?;
                fs::remove_file(&path)?;
            }
        }
        Ok(())
    }
}

/// A file that cannot be used is set aside, unless its node is running.
fn restore(engine: &Engine, path: &Path, has_stopped: bool) -> anyhow::Result<()> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let age =
        path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    if let Err(error) = engine.restore_fleet_state(&bytes, age.unwrap_or_default(), has_stopped)
        && has_stopped
    {
        files::set_aside(path, "this node starts without what it saved", &error)?;
    }
    Ok(())
}

pub(crate) struct FleetKeeper {
    stop: mpsc::Sender<()>,
    stop_notice: StopNotice,
    thread: JoinHandle<anyhow::Result<()>>,
}

impl FleetKeeper {
    /// From now on, a new server that names the same file may start beside this one.
    pub(crate) fn announce_stop(&self) {
        self.stop_notice.post();
    }

    /// Saves for the last time.
    pub(crate) fn finish(self) -> anyhow::Result<()> {
        drop(self.stop);
        self.thread.join().unwrap_or_else(|_| Err(anyhow::anyhow!("the last save has failed")))
    }
}
