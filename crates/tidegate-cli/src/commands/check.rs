//! `tidegate check`

use std::io::Write;

use super::counted;
use crate::policy_source::PolicySource;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    policy: PolicySource,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let (policy, warnings) = args.policy.load()?;
    // This runs in CI, whose logs many people can read.
    write!(out, "{}", policy.without_secrets(&policy.to_string()))?;
    if !policy.caller_attributes().is_empty() {
        let names = policy.caller_attributes().join(", ");
        writeln!(out, "Only the JSON API, the library and Envoy's descriptors can give: {names}.")?;
        writeln!(out, "For the proxy or forward-auth, derive them under `attributes`.\n")?;
    }
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
    let limits = counted(policy.limit_names().len(), "limit");
    Ok(writeln!(out, "{} is valid: {limits}.", args.policy.path.display())?)
}
