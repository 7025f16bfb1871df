//! Says beside a state file who wrote it. Its JSON is stored data.

use std::{io, path::Path};

use serde::{Deserialize, Serialize};
use tidegate::policy::LimitRecord;

use super::{Service, files};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    pub(super) format: u32,
    /// It tells this state from an earlier one that had the same name.
    pub(super) id: String,
    /// The id of the state that this one started as a copy of.
    pub(super) copied_from: Option<String>,
    /// The ids of the states that were merged into this one, for as long as a copy of one is left.
    pub(super) merged: Vec<String>,
    /// It is `None` for a file that was named with `--state`, and in a label that was inferred.
    pub(super) service: Option<Service>,
    pub(super) limits: Vec<LimitRecord>,
}

impl Label {
    pub(super) fn new() -> Self {
        Self::with_id(format!("{:016x}", fastrand::u64(..)))
    }

    fn with_id(id: String) -> Self {
        Self {
            format: FORMAT,
            id,
            copied_from: None,
            merged: Vec::new(),
            service: None,
            limits: Vec::new(),
        }
    }

    /// `None` for a state that release 0.1.0 wrote, or whose label cannot be used.
    pub(super) fn read(path: &Path) -> Option<Self> {
        let label: Self =
            serde_json::from_slice(&std::fs::read(files::label_of(path)).ok()?).ok()?;
        (label.format == FORMAT).then_some(label)
    }

    /// A state that has no label is known by its name.
    pub(super) fn read_or_infer(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default();
        Self::read(path).unwrap_or_else(|| Self::with_id(name.to_string_lossy().into()))
    }

    /// Whether the file was named with `--state`. No other server may then choose, copy or merge it.
    pub(super) fn is_reserved(path: &Path) -> bool {
        Self::read(path).is_some_and(|label| label.service.is_none())
    }

    /// Whether this state started as a copy of `other`, or of one that `other` has merged.
    pub(super) fn is_copy_of(&self, other: &Self) -> bool {
        self.copied_from.as_ref().is_some_and(|id| *id == other.id || other.merged.contains(id))
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        files::replace(&files::label_of(path), |out| Ok(serde_json::to_writer(out, self)?))
    }
}
