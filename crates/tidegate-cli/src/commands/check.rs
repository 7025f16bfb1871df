//! `tidegate check`

use std::{io::Write, path::PathBuf};

use tidegate::Policy;

use super::counted;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The policy file, YAML or JSON
    policy: PathBuf,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let policy = Policy::load(&args.policy)?;
    write!(out, "{policy}")?;
    if !policy.caller_attributes().is_empty() {
        let names = policy.caller_attributes().join(", ");
        writeln!(out, "Only the JSON API and the library can give: {names}.")?;
        writeln!(out, "For the proxy or a gateway, derive them under `attributes`.\n")?;
    }
    for warning in policy.warnings() {
        eprintln!("warning: {warning}");
    }
    let limits = counted(policy.limit_names().len(), "limit");
    Ok(writeln!(out, "{} is valid: {limits}.", args.policy.display())?)
}
