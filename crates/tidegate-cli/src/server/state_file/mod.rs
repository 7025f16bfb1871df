//! Keeps counters, bans and overrides over a restart, a crash and a deploy.
//!
//! | Module | Job |
//! |---|---|
//! | `lock` | Makes a file this server's alone |
//! | `search`, `service` | Choose the file, if the operator named none |
//! | `label` | Says beside a file who wrote it |
//! | `files`, `journal` | Read and write the snapshot and the journal |
//! | `merge` | Takes on what a server that has stopped counted |
//! | `keeper` | Decides when each of those happens |
//! | `fleet` | Keeps the much smaller file of a node on Redis |

mod files;
mod fleet;
mod journal;
mod keeper;
mod label;
mod lock;
mod merge;
mod search;
mod service;

use std::{
    fs::{DirBuilder, File, OpenOptions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;

pub(crate) use fleet::{FleetFile, FleetKeeper};
pub(crate) use journal::JournalFile;
pub(crate) use keeper::Keeper;
pub(crate) use search::StateFile;
pub(crate) use service::Service;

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
