//! Takes on what a server that has stopped counted after this one started from its state.
//!
//! Each usage is added once. The base, which says what the two had in common, is deleted before anything is
//! added. So a merge that a crash interrupts is repeated without it, and then only takes the greater usage.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use tidegate::{Engine, operate::SavedState};

use super::{
    files::{self, DRAINING},
    label::Label,
    lock::Claim,
    search::is_default_name,
};

/// The states in the folder that have the same seed as the one at `path`, and may be merged into it.
pub(super) fn relatives(path: &Path, label: &Label) -> std::io::Result<Vec<PathBuf>> {
    let is_default = label.service.is_some();
    let may_merge = |other: &PathBuf| match files::split_numbered(other, DRAINING) {
        // What a server counted while it drained goes to whoever has its file now.
        Some((of, _)) => of == path || is_default && !of.exists(),
        None if is_default && other != path && is_default_name(other) => {
            let other = Label::read_or_infer(other);
            other.service.is_some() || label.copied_from == Some(other.id)
        }
        None => false,
    };
    let mut others = files::list(files::folder_of(path))?;
    let seed = files::seed_of(path);
    others.retain(|other| {
        seed.is_some() && other != path && files::seed_of(other) == seed && may_merge(other)
    });
    Ok(others)
}

/// Merges the state of `stopped` into the engine, whose own state is at `path`.
pub(super) fn merge(
    engine: &Engine,
    path: &Path,
    label: &Label,
    stopped: &Claim,
) -> anyhow::Result<()> {
    let other = &stopped.path;
    let Some(theirs) = files::read_or_set_aside(other, "a stopped server's counters are lost")?
    else {
        return Ok(());
    };
    if files::split_numbered(other, DRAINING).is_some() {
        if files::remove(&files::base_of(other))? {
            engine.merge_journal(theirs);
        } else {
            engine.merge_state(theirs, || None);
        }
    } else {
        let base = take_base(path, label, other)?;
        engine.merge_state(theirs, || {
            let mut bytes = Vec::new();
            base?.read_to_end(&mut bytes).ok()?;
            SavedState::new(bytes).ok()
        });
    }
    tracing::info!("took on what a server that has stopped counted in {}", other.display());
    Ok(())
}

/// Opens and deletes the snapshot that the two states went on from, if one started as a copy of the other.
fn take_base(path: &Path, label: &Label, other: &Path) -> std::io::Result<Option<File>> {
    let theirs = Label::read_or_infer(other);
    let copy = if label.copied_from.as_ref() == Some(&theirs.id) {
        Some(path)
    } else {
        (theirs.copied_from.as_ref() == Some(&label.id)).then_some(other)
    };
    if let Some(base) = copy.map(files::base_of).filter(|base| base.exists()) {
        let file = File::open(&base)?;
        files::remove(&base)?;
        return Ok(Some(file));
    }
    // After this merge, two servers may have more in common than their base says.
    let all = relatives(path, label)?.into_iter().filter(|other| is_default_name(other));
    for state in all.chain([path.to_owned()]) {
        files::remove(&files::base_of(&state))?;
    }
    Ok(None)
}
