//! Chooses and claims a server's state file.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use sha2::{Digest, Sha256};
use tidegate::{operate::SavedState, policy::LimitRecord};

use super::{
    Service, files,
    label::Label,
    lock::{self, Claim, FolderLock},
    state_folder,
};

/// How many servers of one policy find a file of their own without being told one.
const MAX_SERVERS: u32 = 64;
/// A file is passed over once another server of its policy has run this long without it.
const OUTDATED_AFTER: Duration = Duration::from_secs(600);
/// How many files of other policies the log names.
const MAX_NAMED: usize = 3;

/// A file that this server has claimed and not yet written.
pub(crate) struct StateFile {
    pub(super) claim: Claim,
    pub(super) label: Label,
    /// The file of the running server that this one starts from.
    copies: Option<PathBuf>,
    /// It is held until the first snapshot is written, so that a server that starts meanwhile finds that.
    pub(super) folder_lock: Option<FolderLock>,
}

/// The start of the name of each file that is made for a policy. Release 0.1.0 knew its files by this alone.
fn stem_for(policy: &Path) -> String {
    let digest = Sha256::digest(policy.as_os_str().as_encoded_bytes());
    let stem = policy.file_stem().unwrap_or_default().to_string_lossy();
    digest[..6].iter().fold(format!("{stem}-"), |name, byte| format!("{name}{byte:02x}"))
}

pub(super) fn is_default_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "state")
}

/// A state file in the folder.
struct Candidate {
    path: PathBuf,
    label: Option<Label>,
    saved_at: SystemTime,
}

impl Candidate {
    fn read(path: PathBuf) -> Option<Self> {
        let saved_at = path.metadata().ok().filter(|file| file.is_file())?.modified().ok()?;
        Some(Self { label: Label::read(&path), saved_at, path })
    }

    fn service(&self) -> Option<&Service> {
        self.label.as_ref()?.service.as_ref()
    }

    fn is_named_after(&self, stems: &HashSet<String>) -> bool {
        let stem = self.path.file_stem().unwrap_or_default().to_string_lossy();
        let unnumbered = stem.rsplit_once('-').filter(|(_, nth)| nth.parse::<u32>().is_ok());
        stems.contains(&*stem) || unnumbered.is_some_and(|(stem, _)| stems.contains(stem))
    }

    fn is_outdated_by(&self, other: &Self) -> bool {
        let alone_since =
            lock::running_since(&other.path).unwrap_or(self.saved_at).max(self.saved_at);
        other.saved_at.duration_since(alone_since).is_ok_and(|alone| alone > OUTDATED_AFTER)
    }
}

/// The files of this service's servers, with the one that this server should have first.
fn files_of<'a>(service: &Service, all: &'a [Candidate]) -> Vec<&'a Candidate> {
    let stems = |policies: &[PathBuf]| policies.iter().map(|policy| stem_for(policy)).collect();
    let own_stems = stems(&service.policy);
    let is_own = |file: &&Candidate| match file.service() {
        Some(other) => service.has_policy_of(other),
        // A file that has a label and no service was named with `--state`.
        None => file.label.is_none() && file.is_named_after(&own_stems),
    };
    let mut own: Vec<_> = all.iter().filter(is_own).collect();
    if own.is_empty() {
        // Release 0.1.0 named a file after the release that it ran in, and gave it no label.
        let release_stems = stems(&service.other_releases);
        let earlier =
            all.iter().filter(|file| file.label.is_none() && file.is_named_after(&release_stems));
        own.extend(earlier.max_by_key(|file| file.saved_at));
    }
    let has_address =
        |file: &Candidate| file.service().is_some_and(|other| service.has_address_of(other));
    let is_current = |file: &&Candidate| {
        has_address(file) || !own.iter().any(|other| file.is_outdated_by(other))
    };
    let mut current: Vec<_> = own.iter().copied().filter(is_current).collect();
    current.sort_by_key(|file| (!has_address(file), file.path.as_os_str().len(), &file.path));
    current
}

/// Claims the first of the policy's names that has no state.
fn claim_unused(folder: &Path, service: &Service) -> anyhow::Result<Claim> {
    let stem = stem_for(service.policy.first().context("the policy has no path")?);
    for nth in 1..=MAX_SERVERS {
        let suffix = if nth == 1 { String::new() } else { format!("-{nth}") };
        let path = folder.join(format!("{stem}{suffix}.state"));
        if !path.exists()
            && let Some(claim) = Claim::take(&path)?
        {
            return Ok(claim);
        }
    }
    bail!("there are {MAX_SERVERS} state files of this policy already")
}

fn report_fresh_start(mut others: Vec<Candidate>) {
    others.sort_by_key(|file| std::cmp::Reverse(file.saved_at));
    let describe = |file: &Candidate| match file.service().and_then(|other| other.policy.first()) {
        Some(policy) => format!("{} (of {})", file.path.display(), policy.display()),
        None => file.path.display().to_string(),
    };
    let latest: Vec<_> = others.iter().take(MAX_NAMED).map(describe).collect();
    if !latest.is_empty() {
        tracing::warn!(
            "counters start fresh, as no state file is of this policy. To go on from another, name it with --state. The latest: {}",
            latest.join(", ")
        );
    }
}

impl StateFile {
    /// The file that the operator named.
    pub(crate) fn at(path: &Path) -> anyhow::Result<Self> {
        let claim = Claim::take(path)?.with_context(|| {
            format!("another server is using {}; give this one its own --state", path.display())
        })?;
        let label = Label { service: None, ..Label::read_or_infer(&claim.path) };
        Ok(Self { claim, label, copies: None, folder_lock: None })
    }

    /// The file of a server of the same service that has stopped. If they all run, it is a new one, which starts
    /// as a copy of one of theirs.
    pub(crate) fn for_service(service: Service) -> anyhow::Result<Self> {
        let folder = state_folder()?;
        let folder_lock = FolderLock::wait(&folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        let names = files::list(&folder)?.into_iter().filter(|path| is_default_name(path));
        let all: Vec<_> = names.filter_map(Candidate::read).collect();
        let own = files_of(&service, &all);
        let stopped =
            own.iter().find_map(|file| Claim::take(&file.path).transpose()).transpose()?;
        let (claim, mut label, copies) = match (stopped, own.first()) {
            (Some(claim), _) => {
                let label = Label::read_or_infer(&claim.path);
                (claim, label, None)
            }
            (None, Some(running)) => {
                let Label { id, limits, .. } = Label::read_or_infer(&running.path);
                let mut label = Label::new();
                (label.copied_from, label.limits) = (Some(id), limits);
                (claim_unused(&folder, &service)?, label, Some(running.path.clone()))
            }
            (None, None) => {
                report_fresh_start(all);
                (claim_unused(&folder, &service)?, Label::new(), None)
            }
        };
        label.service = Some(service);
        Ok(Self { claim, label, copies, folder_lock: Some(folder_lock) })
    }

    /// Whether it starts from the state of a server that is running.
    pub(super) fn is_copy(&self) -> bool {
        self.copies.is_some()
    }

    /// The limits that the state was counted under.
    pub(crate) fn limits(&self) -> &[LimitRecord] {
        &self.label.limits
    }

    /// The state to start from.
    pub(crate) fn read(&self) -> anyhow::Result<Option<SavedState>> {
        tracing::info!("counters are kept in {}", self.claim.path.display());
        let Some(running) = &self.copies else {
            return files::read_or_set_aside(&self.claim.path, "counters start fresh");
        };
        let shown = running.display();
        tracing::warn!(
            "another server of this policy is running, and this one starts from a copy of {shown}. They count apart until one stops. To share counters use --redis, and for an unrelated service, --state"
        );
        let report = |error| {
            tracing::error!("counters start fresh: cannot use {shown}: {error:#}");
            None
        };
        Ok(files::read(running).unwrap_or_else(report))
    }
}
