//! `tidegate docs`

use std::io::Write;

use crate::policy_source::PolicySource;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    policy: PolicySource,
    /// The page's heading
    #[arg(long, default_value = "Rate limits")]
    title: String,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let (policy, _) = args.policy.load()?;
    Ok(out.write_all(policy.client_page(&args.title).as_bytes())?)
}
