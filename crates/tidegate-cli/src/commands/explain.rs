//! `tidegate explain`

use std::io::Write;

use tidegate::{Engine, Request};

use super::spoken;
use crate::policy_source::PolicySource;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tidegate explain policy.yaml ip=192.0.2.1 path=/search header.x-api-key=k-alice"
)]
pub(crate) struct Args {
    #[command(flatten)]
    policy: PolicySource,
    /// The request's attributes
    #[arg(value_name = "NAME=VALUE", value_parser = super::parse_attribute)]
    attributes: Vec<(String, String)>,
    /// The request's cost
    #[arg(long, default_value_t = 1)]
    cost: u64,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let (policy, _) = args.policy.load()?;
    let may_hold_token = |(name, value): &(String, String)| {
        let name = name.to_ascii_lowercase();
        ["header.authorization", "bearer", "query.access_token"].contains(&&*name)
            || value.contains("access_token=")
    };
    if let Some(keys) = policy.remote_keys()
        && args.attributes.iter().any(may_hold_token)
    {
        crate::server::fetch_keys_once(keys)?;
    }
    let engine = Engine::new(policy)?;
    let request = args.attributes.iter().map(|(name, value)| (name, value));
    let request = Request::from_iter(request).cost(args.cost);
    let explanation = engine.explain(&request)?;

    let names = explanation.attributes.iter().map(|(name, _)| name);
    let names = names.chain(explanation.limits.iter().map(|limit| &limit.name));
    let width = names.map(|name| name.chars().count()).max().unwrap_or(0);
    writeln!(out, "Attributes the policy reads")?;
    for (name, values) in &explanation.attributes {
        let value = if values.is_empty() { "(absent)".to_owned() } else { values.join("  or  ") };
        writeln!(out, "  {name:width$}  {value}")?;
    }

    if !explanation.ignored.is_empty() {
        writeln!(out, "\nGiven, to no effect\n  {}", explanation.ignored.join("\n  "))?;
    }

    if let Some(settled) = &explanation.settled {
        writeln!(out, "\nEvery limit is skipped, as {settled}")?;
    } else {
        for (heading, applies) in [("Limits that apply", true), ("Limits that do not", false)] {
            let limits = explanation.limits.iter().filter(|limit| limit.applies == applies);
            for (nth, limit) in limits.enumerate() {
                if nth == 0 {
                    writeln!(out, "\n{heading}")?;
                }
                writeln!(out, "  {:width$}  {}", limit.name, limit.reason)?;
            }
        }
    }

    let decision = engine.check(&request)?;
    write!(out, "\nWith nothing used yet: ")?;
    match (decision.is_allowed(), decision.limit().zip(decision.remaining())) {
        (true, None) => write!(out, "allowed")?,
        (true, Some((limit, remaining))) => write!(out, "allowed, leaving {remaining} of {limit}")?,
        (false, _) => write!(
            out,
            "refused with {} by {}",
            decision.status(),
            decision.limit().unwrap_or("`deny`")
        )?,
    }
    if !decision.delay().is_zero() {
        write!(out, ", after a wait of {}", spoken(decision.delay()))?;
    }
    Ok(writeln!(out, ".")?)
}
