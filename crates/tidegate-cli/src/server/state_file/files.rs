//! The files that hold one server's state. `path` is always that of the snapshot, and the others are beside it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read},
    path::{Path, PathBuf},
};

use anyhow::Context;
use tidegate::{
    Engine,
    operate::{SavedState, StateError},
};

use super::create_private;

/// Followed by a number, it names the changes since the snapshot.
pub(super) const JOURNAL: &str = "journal";
/// Followed by a number, it names the state of a server that has let go of this file and is still finishing requests.
pub(super) const DRAINING: &str = "draining";

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

pub(super) fn numbered(path: &Path, kind: &str, number: u64) -> PathBuf {
    path.with_added_extension(format!("{kind}-{number}"))
}

/// The path and the number that [`numbered`] made this name from.
pub(super) fn split_numbered(file: &Path, kind: &str) -> Option<(PathBuf, u64)> {
    let number = file.extension()?.to_str()?.strip_prefix(kind)?.strip_prefix('-')?.parse().ok()?;
    Some((file.with_extension(""), number))
}

/// The snapshot that this state started as a copy of, while another server went on from it too.
pub(super) fn base_of(path: &Path) -> PathBuf {
    path.with_added_extension("base")
}

pub(super) fn label_of(path: &Path) -> PathBuf {
    path.with_added_extension("label")
}

/// Where a file is written before it is renamed into place.
fn draft_of(file: &Path) -> PathBuf {
    file.with_added_extension("new")
}

pub(super) fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}

/// The numbers of the journals, in order.
pub(super) fn journals(path: &Path) -> io::Result<Vec<u64>> {
    let all = list(folder_of(path))?.into_iter().filter_map(|file| split_numbered(&file, JOURNAL));
    let mut numbers: Vec<_> = all.filter(|(of, _)| of == path).map(|(_, number)| number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn seed_of(path: &Path) -> Option<[u8; 32]> {
    SavedState::read_seed(File::open(path).ok()?)
}

/// The snapshot with its journals. Their server may be running.
pub(super) fn read(path: &Path) -> anyhow::Result<Option<SavedState>> {
    // The journals are opened first, since a new snapshot deletes those that it covers.
    let mut opened = Vec::new();
    for number in journals(path)? {
        opened.extend(if_found(File::open(numbered(path, JOURNAL, number)))?);
    }
    let Some(bytes) = if_found(fs::read(path))? else { return Ok(None) };
    let mut saved = SavedState::new(bytes)?;
    for mut journal in opened {
        let mut bytes = Vec::new();
        journal.read_to_end(&mut bytes)?;
        saved.add_journal(&bytes)?;
    }
    Ok(Some(saved))
}

/// As [`read`], for a state that this server has claimed. One that cannot be used is set aside under a name
/// that nothing else has, and the log says that with `consequence`.
pub(super) fn read_or_set_aside(
    path: &Path,
    consequence: &str,
) -> anyhow::Result<Option<SavedState>> {
    let shown = path.display();
    let error = match read(path).map_err(anyhow::Error::downcast::<StateError>) {
        Ok(saved) => return Ok(saved),
        Err(Ok(error)) => error,
        Err(Err(error)) => return Err(error.context(format!("cannot read {shown}"))),
    };
    set_aside(path, consequence, &error).map(|()| None)
}

/// Gives a file that cannot be used, and its journals, a name that nothing else has.
pub(super) fn set_aside(path: &Path, consequence: &str, error: &StateError) -> anyhow::Result<()> {
    let shown = path.display();
    let mut names = (1..).map(|nth| numbered(path, "damaged", nth));
    let aside = names.find(|name| !name.exists()).unwrap_or_default();
    let rename = || {
        for number in journals(path)? {
            fs::rename(numbered(path, JOURNAL, number), numbered(&aside, JOURNAL, number))?;
        }
        fs::rename(path, &aside)
    };
    rename().with_context(|| format!("cannot use {shown}, as {error}, nor set it aside"))?;
    tracing::error!("{consequence}: cannot use {shown}, as {error}. It is now {}", aside.display());
    Ok(())
}

pub(super) fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

/// Writes a new file and renames it, so that a crash leaves the old one or the new one.
pub(super) fn replace(
    file: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let draft = draft_of(file);
    let mut out = BufWriter::new(create_private(&draft)?);
    let written = write(&mut out).and_then(|()| out.into_inner()?.sync_all());
    if written.is_err() {
        // On a full disk, the journal needs the room.
        remove(&draft)?;
        return written;
    }
    fs::rename(&draft, file)?;
    sync_folder_of(file)
}

/// Writes the snapshot, and deletes the journals before number `current`, which it covers.
pub(super) fn write(path: &Path, engine: &Engine, current: u64) -> io::Result<()> {
    replace(path, |out| engine.save_state(out))?;
    remove_journals_before(path, current)
}

fn remove_journals_before(path: &Path, current: u64) -> io::Result<()> {
    for number in journals(path)?.into_iter().filter(|number| *number < current) {
        remove(&numbered(path, JOURNAL, number))?;
    }
    Ok(())
}

/// Keeps the present snapshot under a second name. A snapshot is never changed in place, so a link will do.
pub(super) fn keep_as(path: &Path, name: &Path) -> io::Result<()> {
    remove(name)?;
    fs::hard_link(path, name)
        .or_else(|_| replace(name, |out| io::copy(&mut File::open(path)?, out).map(drop)))
}

/// Says whether the file was there.
pub(super) fn remove(file: &Path) -> io::Result<bool> {
    Ok(if_found(fs::remove_file(file))?.is_some())
}

/// Deletes a state, with any draft that a crash has left. The lock's file stays, since two
/// servers could otherwise hold two locks of one name.
pub(super) fn remove_all(path: &Path) -> io::Result<()> {
    for file in [path, &base_of(path), &label_of(path)] {
        remove(file)?;
        remove(&draft_of(file))?;
    }
    remove_journals_before(path, u64::MAX)
}
