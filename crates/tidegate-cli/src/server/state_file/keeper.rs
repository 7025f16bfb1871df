//! Keeps the state file up to date while the server runs, and hands it over when the server stops.

use std::{
    io,
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use tidegate::Engine;

use super::{
    JournalFile, StateFile,
    files::{self, DRAINING},
    label::Label,
    lock::{Claim, FolderLock, StopNotice},
    merge::Relatives,
};
use crate::{log_throttle::LogThrottle, monitor::Monitor};

/// A crash loses at most this much, and the time that one block takes to write.
const FLUSH_EVERY: Duration = Duration::from_millis(250);
/// How often the journal is put on the disk, and the folder is searched for servers that have stopped.
const UPKEEP_EVERY: Duration = Duration::from_millis(500);
/// After a failure, the next snapshot waits no longer than this for `--state-interval`.
const RETRY_EVERY: Duration = Duration::from_secs(2);
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);
/// A large state is saved less often, so that saving takes at most one part in so many of a core.
const DUTY: u32 = 50;
/// A journal that is larger than both this and the snapshot brings the next snapshot forward.
const MAX_JOURNAL_BYTES: u64 = 16 << 20;
/// How many servers of one file can be draining at once.
const MAX_DRAINING: u64 = 64;

/// The CPU time of this thread. The time that has passed would not do, since a slow disk stretches it.
fn thread_cpu() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID)
        .map(Into::into)
        .unwrap_or_default()
}

/// Writes the snapshots, and all else that may take long.
struct Saver {
    claim: Claim,
    label: Label,
    engine: Arc<Engine>,
    monitor: Arc<Monitor>,
    journal: Arc<JournalFile>,
    every: Duration,
    /// It is `None` while journals from before a crash are waiting for a snapshot to cover them.
    saved_at: Option<Instant>,
    /// The pause after the last snapshot that keeps to [`DUTY`].
    rest: Duration,
    /// Something has gone wrong since the last snapshot. Nothing is merged until the next one.
    is_failing: bool,
    /// No new journal is begun while snapshots fail, since nothing would delete the old ones.
    has_snapshot_failed: bool,
    /// The last snapshot had no counters.
    was_empty: bool,
    /// The journal's position when it was last put on the disk.
    committed: (u64, u64),
    complaints: LogThrottle,
}

impl Saver {
    fn save(&mut self) -> io::Result<()> {
        let (start, is_empty) = (thread_cpu(), self.engine.memory_usage().keys == 0);
        if !self.has_snapshot_failed {
            // A snapshot mends whatever is wrong with the journal, so such an error does not stop it.
            let _ = self.journal.rotate();
        }
        let written = files::write(&self.claim.path, &self.engine, self.journal.position().0);
        self.has_snapshot_failed = written.is_err();
        self.is_failing = written.is_err();
        self.was_empty = is_empty && written.is_ok();
        self.saved_at = Some(Instant::now());
        self.rest = thread_cpu().saturating_sub(start) * DUTY;
        written
    }

    fn is_save_due(&self) -> bool {
        let (_, journal_bytes) = self.journal.position();
        if !self.is_failing && journal_bytes > MAX_JOURNAL_BYTES {
            let snapshot_bytes = self.claim.path.metadata().map_or(0, |file| file.len());
            if journal_bytes > snapshot_bytes {
                return true;
            }
        }
        let has_nothing =
            || self.was_empty && journal_bytes == 0 && self.engine.memory_usage().keys == 0;
        let every = if self.is_failing { self.every.min(RETRY_EVERY) } else { self.every };
        self.saved_at.is_none_or(|at| at.elapsed() >= every.max(self.rest)) && !has_nothing()
    }

    fn update_label(&mut self) -> io::Result<()> {
        let limits = match &self.monitor.fresh_starts.lock().known {
            known if *known == self.label.limits => return Ok(()),
            known => known.clone(),
        };
        let earlier = std::mem::replace(&mut self.label.limits, limits);
        self.label.write(&self.claim.path).inspect_err(|_| self.label.limits = earlier)
    }

    /// The caller holds the folder's lock, if the file is a default one.
    fn merge_stopped(&mut self) -> anyhow::Result<()> {
        while let Some(stopped) = Relatives::find(&self.claim.path, &self.label)?.claim_stopped()? {
            stopped.merge(&self.engine, &self.claim.path)?;
            self.save()?;
            stopped.remove(&self.claim.path, &mut self.label)?;
        }
        Ok(())
    }

    /// Nothing may be charged before this, since a copy's first snapshot is also its base.
    fn begin(&mut self, is_copy: bool) -> anyhow::Result<()> {
        let path = self.claim.path.clone();
        self.label.limits = self.monitor.fresh_starts.lock().known.clone();
        self.label.write(&path)?;
        if !path.exists() {
            files::remove(&files::base_of(&path))?;
            self.save()?;
        }
        if is_copy {
            files::keep_as(&path, &files::base_of(&path))?;
        }
        self.merge_stopped()
    }

    fn upkeep(&mut self) -> anyhow::Result<()> {
        if self.is_save_due() {
            self.save()?;
        }
        if self.is_failing {
            return Ok(());
        }
        let position = self.journal.position();
        if std::mem::replace(&mut self.committed, position) != position {
            self.journal.commit()?;
        }
        self.update_label()?;
        if Relatives::find(&self.claim.path, &self.label)?.is_empty() {
            return Ok(());
        }
        if self.label.service.is_none() {
            return self.merge_stopped();
        }
        match FolderLock::if_free(files::folder_of(&self.claim.path))? {
            Some(_alone) => self.merge_stopped(),
            None => Ok(()),
        }
    }

    fn report(&mut self, result: anyhow::Result<()>) {
        let Err(error) = result else { return };
        (self.is_failing, self.was_empty) = (true, false);
        self.monitor.failed_saves.fetch_add(1, Relaxed);
        if self.complaints.is_due(COMPLAIN_EVERY) {
            tracing::error!("cannot save {}: {error:#}", self.claim.path.display());
        }
    }

    fn save_all(&mut self) -> io::Result<()> {
        self.save()?;
        self.update_label()
    }

    /// Saves, and lets go of the file. What changes later goes to a journal under another name, which the next
    /// server merges when this one has ended.
    fn hand_over(&mut self) -> anyhow::Result<()> {
        self.save_all()?;
        let path = &self.claim.path;
        let names = (1..=MAX_DRAINING).map(|nth| files::numbered(path, DRAINING, nth));
        let free =
            names.filter(|name| !name.exists()).find_map(|name| Claim::if_free(&name).transpose());
        let Some(draining) = free.transpose()? else {
            bail!("{MAX_DRAINING} servers are draining already");
        };
        files::remove_all(&draining.path)?;
        files::keep_as(path, &files::base_of(&draining.path))?;
        files::keep_as(path, &draining.path)?;
        self.journal.move_to(&draining.path)?;
        self.claim = draining;
        Ok(())
    }

    /// A message means that the server has begun to drain, and the end of the channel that it has finished.
    fn run(mut self, draining: &mpsc::Receiver<()>) -> anyhow::Result<()> {
        let mut woken = Err(RecvTimeoutError::Timeout);
        while woken == Err(RecvTimeoutError::Timeout) {
            let result = self.upkeep();
            self.report(result);
            woken = draining.recv_timeout(UPKEEP_EVERY.min(self.every));
        }
        let mut is_handed_over = false;
        if woken.is_ok() {
            let result = self.hand_over();
            is_handed_over = result.is_ok();
            self.report(result);
            while draining.recv().is_ok() {}
        }
        let last = if is_handed_over { self.end_draining() } else { self.save_all() };
        last.with_context(|| format!("the last save of {} failed", self.claim.path.display()))
    }

    fn end_draining(&self) -> io::Result<()> {
        self.journal.commit()?;
        if let (_, 0) = self.journal.position() {
            files::remove_all(&self.claim.path)?;
        }
        Ok(())
    }
}

/// It has a thread of its own, so that no snapshot holds it up. It ends with the channel.
fn flush_often(journal: &JournalFile, monitor: &Monitor, running: &mpsc::Receiver<()>) {
    let complaints = LogThrottle::default();
    while running.recv_timeout(FLUSH_EVERY) == Err(RecvTimeoutError::Timeout) {
        if let Err(error) = journal.flush() {
            monitor.failed_saves.fetch_add(1, Relaxed);
            if complaints.is_due(COMPLAIN_EVERY) {
                tracing::error!("cannot write the state file's journal: {error}");
            }
        }
    }
}

pub(crate) struct Keeper {
    pub(crate) journal: Arc<JournalFile>,
    stop_notice: StopNotice,
    saver: Option<(mpsc::Sender<()>, JoinHandle<anyhow::Result<()>>)>,
    _flushing: mpsc::Sender<()>,
}

impl Keeper {
    /// Call it before the engine decides anything.
    pub(crate) fn start(
        file: StateFile,
        engine: Arc<Engine>,
        monitor: Arc<Monitor>,
        every: Duration,
    ) -> io::Result<Self> {
        let is_copy = file.is_copy();
        let StateFile { claim, label, folder_lock, .. } = file;
        let has_old_journals = !files::journals(&claim.path)?.is_empty();
        let journal = Arc::new(JournalFile::start(&claim.path, &engine)?);
        let stop_notice = claim.stop_notice()?;
        let mut saver = Saver {
            claim,
            label,
            engine,
            monitor: monitor.clone(),
            journal: journal.clone(),
            every,
            saved_at: (!has_old_journals).then(Instant::now),
            rest: Duration::ZERO,
            is_failing: false,
            has_snapshot_failed: false,
            was_empty: false,
            committed: journal.position(),
            complaints: LogThrottle::default(),
        };
        let begun = saver.begin(is_copy);
        saver.report(begun);
        drop(folder_lock);

        let ((drain, draining), (_flushing, running)) = (mpsc::channel(), mpsc::channel());
        let flushed = journal.clone();
        let flush = move || flush_often(&flushed, &monitor, &running);
        thread::Builder::new().name("state-journal".into()).spawn(flush)?;
        let thread = thread::Builder::new().name("state-file".into());
        let saver = Some((drain, thread.spawn(move || saver.run(&draining))?));
        Ok(Self { journal, stop_notice, saver, _flushing })
    }

    /// From now on, a new server waits for this file rather than start without it.
    pub(crate) fn announce_stop(&self) {
        self.stop_notice.post();
    }

    /// Saves and lets go of the file, so that a new server can start while this one drains.
    pub(crate) fn hand_over(&self) {
        if let Some((drain, _)) = &self.saver {
            // If the thread has gone, `finish` says so.
            let _ = drain.send(());
        }
    }

    /// Saves for the last time.
    pub(crate) fn finish(&mut self) -> anyhow::Result<()> {
        let Some((drain, thread)) = self.saver.take() else { return Ok(()) };
        drop(drain);
        thread.join().map_err(|_| anyhow!("the thread that saves the state has failed"))?
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            tracing::error!("{error:#}");
        }
    }
}
