//! Takes on what a server that has stopped counted after it and this one went on from the same state.
//!
//! Copies form a tree, and each copy keeps a base, which is what it has in common with its original. A state
//! is merged into a neighbour in that tree, which takes its place there, so each usage is added once.
//!
//! The base is deleted before anything is added. So a merge that a crash interrupts is repeated without it,
//! and then only takes the greater usage.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use tidegate::{Engine, operate::SavedState};

use super::{
    files::{self, DRAINING},
    label::Label,
    lock::Claim,
    search::is_default_name,
};

#[derive(Clone, Copy, PartialEq)]
enum Relation {
    /// It is what a server counted while it drained.
    Draining,
    /// This server's state is a copy of it.
    Original,
    /// It is a copy of this server's state.
    Copy,
    /// Nothing but the seed says that it is related.
    Unknown,
    /// It is in the same tree, and a neighbour of its own will merge it.
    Distant,
}

/// Another state with the same seed.
struct Relative {
    path: PathBuf,
    label: Label,
    relation: Relation,
}

/// The other states in the folder that went on from the same one as a server's own.
pub(super) struct Relatives(Vec<Relative>);

impl Relatives {
    /// `path` and `own` are the server's own state and its label.
    pub(super) fn find(path: &Path, own: &Label) -> io::Result<Self> {
        let (is_default, seed) = (own.service.is_some(), files::seed_of(path));
        let mut found = Vec::new();
        for other in files::list(files::folder_of(path))? {
            let drained = files::split_numbered(&other, DRAINING);
            let has_right_name = match &drained {
                // What a server counted while it drained goes to whoever has its file now.
                Some((of, _)) => of == path || is_default && !of.exists(),
                None => is_default && other != path && is_default_name(&other),
            };
            // A file is opened only once its name is right, since the folder may hold anything.
            if !has_right_name || seed.is_none() || files::seed_of(&other) != seed {
                continue;
            }
            let label = Label::read_or_infer(&other);
            let relation = if drained.is_some() {
                Relation::Draining
            } else if Label::is_reserved(&other) {
                continue;
            } else if own.is_copy_of(&label) {
                Relation::Original
            } else if label.service.is_none() {
                // Release 0.1.0 wrote it, and nothing says which service it belongs to.
                continue;
            } else if label.is_copy_of(own) {
                Relation::Copy
            } else {
                Relation::Unknown
            };
            found.push(Relative { path: other, label, relation });
        }
        let mut relatives = Self(found);
        relatives.mark_distant();
        Ok(relatives)
    }

    fn mark_distant(&mut self) {
        let joins_tree = |all: &[Relative], one: &Relative| {
            let mut in_tree = all.iter().filter(|other| other.relation != Relation::Unknown);
            one.relation == Relation::Unknown
                && in_tree.any(|other| {
                    one.label.is_copy_of(&other.label) || other.label.is_copy_of(&one.label)
                })
        };
        while let Some(at) = self.0.iter().position(|one| joins_tree(&self.0, one)) {
            self.0[at].relation = Relation::Distant;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Claims one whose server has stopped, and that is for this server to merge.
    pub(super) fn claim_stopped(mut self) -> anyhow::Result<Option<Stopped>> {
        for at in 0..self.0.len() {
            if self.0[at].relation != Relation::Distant
                && let Some(_claim) = Claim::if_free(&self.0[at].path)?
            {
                return Ok(Some(Stopped { state: self.0.swap_remove(at), others: self.0, _claim }));
            }
        }
        Ok(None)
    }
}

/// The state of a server that has stopped.
pub(super) struct Stopped {
    state: Relative,
    others: Vec<Relative>,
    _claim: Claim,
}

impl Stopped {
    /// Merges it into the engine, whose own state is at `path`.
    pub(super) fn merge(&self, engine: &Engine, path: &Path) -> anyhow::Result<()> {
        let other = &self.state.path;
        let Some(theirs) = files::read_or_set_aside(other, "a stopped server's counters are lost")?
        else {
            return Ok(());
        };
        match self.take_base(path)? {
            Some(_) if self.state.relation == Relation::Draining => engine.merge_journal(theirs),
            base => engine.merge_state(theirs, || {
                let mut bytes = Vec::new();
                base?.read_to_end(&mut bytes).ok()?;
                SavedState::new(bytes).ok()
            }),
        }
        tracing::info!("took on what a server that has stopped counted in {}", other.display());
        Ok(())
    }

    /// Opens and deletes the snapshot that the two states went on from.
    fn take_base(&self, path: &Path) -> io::Result<Option<File>> {
        let relation = self.state.relation;
        let base =
            files::base_of(if relation == Relation::Original { path } else { &self.state.path });
        if relation != Relation::Unknown && base.exists() {
            let file = File::open(&base)?;
            files::remove(&base)?;
            return Ok(Some(file));
        }
        // After this merge, two servers may have more in common than their base says.
        let copies = self.others.iter().filter(|other| other.relation != Relation::Draining);
        for state in copies.map(|other| &*other.path).chain([path, &self.state.path]) {
            files::remove(&files::base_of(state))?;
        }
        Ok(None)
    }

    /// Deletes it, once the merged state is saved at `path`. That state takes its place in the tree.
    pub(super) fn remove(self, path: &Path, own: &mut Label) -> io::Result<()> {
        let Relative { path: other, label, relation } = self.state;
        files::remove(&other)?;
        if relation == Relation::Original {
            own.copied_from = label.copied_from;
            if files::base_of(&other).exists() {
                fs::rename(files::base_of(&other), files::base_of(path))?;
            }
        }
        own.merged.extend(label.merged.into_iter().chain([label.id]));
        let has_copy =
            |id: &String| self.others.iter().any(|one| one.label.copied_from.as_ref() == Some(id));
        own.merged.retain(has_copy);
        own.write(path)?;
        files::remove_all(&other)
    }
}
