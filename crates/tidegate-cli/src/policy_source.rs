//! Where a command's policy comes from: a policy file, or another program's rules as they are.

use std::path::PathBuf;

use tidegate::{Policy, document::Document};

use crate::import::envoy;

// The group is what lets `serve` tell whether there is one.
#[derive(Clone, clap::Args)]
#[group(args = ["path"])]
pub(crate) struct PolicySource {
    /// The policy file, YAML or JSON
    #[arg(env = "TIDEGATE_POLICY", value_name = "POLICY")]
    pub(crate) path: PathBuf,
    /// POLICY is an envoyproxy/ratelimit file or folder
    #[arg(long, env = "TIDEGATE_FROM", value_name = "FORMAT")]
    from: Option<Format>,
    #[command(flatten)]
    envoy: envoy::Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Envoy,
}

impl From<PathBuf> for PolicySource {
    fn from(path: PathBuf) -> Self {
        Self { path, from: None, envoy: envoy::Options::default() }
    }
}

impl PolicySource {
    /// The policy, and what to tell its user of it.
    pub(crate) fn load(&self) -> anyhow::Result<(Policy, Vec<String>)> {
        let Some(Format::Envoy) = self.from else {
            let policy = Policy::load(&self.path)?;
            let warnings = policy.warnings().to_vec();
            return Ok((policy, warnings));
        };
        let draft = envoy::translate(&self.path, self.envoy)?;
        let policy = Policy::from_document(&Document::new(&self.path, &draft.to_yaml()?))?;
        Ok((policy, draft.dropped))
    }

    /// What to watch besides the files that the policy itself names.
    pub(crate) fn other_files(&self) -> Vec<PathBuf> {
        self.from
            .map(|Format::Envoy| envoy::paths(&self.path).unwrap_or_default())
            .unwrap_or_default()
    }
}
