//! What tells the servers of one service from the others on a machine.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::net::Address;

/// No more of a folder than this is searched for links or releases.
const MAX_ENTRIES: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub(crate) struct Service {
    /// The names of the policy, of which the first is the one that was given.
    #[serde(serialize_with = "as_text")]
    pub(super) policy: Vec<PathBuf>,
    /// Only those with a fixed port.
    addresses: Vec<Address>,
    /// Where the same policy is in each folder beside the one that a link leads to.
    #[serde(skip)]
    pub(super) other_releases: Vec<PathBuf>,
}

fn as_text<S: serde::Serializer>(paths: &[PathBuf], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

/// Without `.` and spare slashes.
fn tidied(path: &Path) -> PathBuf {
    path.components().collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = std::fs::DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES)
}

/// A link in the last place is not followed. Kubernetes changes it with every update, and two services may each
/// link to one file.
fn in_real_folder(policy: &Path) -> Option<PathBuf> {
    Some(policy.parent()?.canonicalize().ok()?.join(policy.file_name()?))
}

impl Service {
    pub(crate) fn new(
        policy: &Path,
        addresses: impl IntoIterator<Item = Address>,
    ) -> io::Result<Self> {
        let given = tidied(&std::path::absolute(policy)?);
        let real = in_real_folder(&given).unwrap_or_else(|| given.clone());
        let mut service = Self {
            policy: vec![given],
            addresses: addresses.into_iter().filter(Address::is_fixed).collect(),
            other_releases: Vec::new(),
        };
        service.add_name(real.clone());
        // The working directory is known only with its links resolved, but a shell remembers them.
        let by_shell = std::env::var_os("PWD").map(|folder| Path::new(&folder).join(policy));
        if let Some(name) = by_shell
            && name.is_absolute()
            && in_real_folder(&name).as_ref() == Some(&real)
        {
            service.add_name(tidied(&name));
        }
        service.add_links_to(&real);
        Ok(service)
    }

    fn add_name(&mut self, name: PathBuf) {
        if !self.policy.contains(&name) {
            self.policy.push(name);
        }
    }

    /// Finds links such as `current`, which lead to a folder that holds the policy and will lead to the next release.
    fn add_links_to(&mut self, real: &Path) {
        for entry in real.ancestors().skip(1).flat_map(entries) {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink())
                && let Ok(release) = entry.path().canonicalize()
                && let Ok(within) = real.strip_prefix(&release)
                && let Some(releases) = release.parent()
                && release.is_dir()
            {
                let policy_in = |folder: PathBuf| tidied(&folder.join(within));
                self.add_name(policy_in(entry.path()));
                self.other_releases.extend(entries(releases).map(|other| policy_in(other.path())));
            }
        }
    }

    /// Whether the two policies have had a name in common, or one of `other`'s names now leads to this one.
    pub(super) fn has_policy_of(&self, other: &Self) -> bool {
        let is_ours = |name: &PathBuf| {
            self.policy.iter().any(|own| own.to_string_lossy() == name.to_string_lossy())
        };
        other
            .policy
            .iter()
            .any(|name| is_ours(name) || in_real_folder(name).is_some_and(|real| is_ours(&real)))
    }

    pub(super) fn has_address_of(&self, other: &Self) -> bool {
        self.addresses.iter().any(|address| other.addresses.contains(address))
    }
}
