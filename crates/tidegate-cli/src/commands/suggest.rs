//! `tidegate suggest`

use std::io::Write;

use tidegate::Rate;

use super::parse_percent;
use crate::{
    logs::{LogArgs, Logs},
    replay::suggest::{Fleet, Wishes, suggest},
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate suggest access.log access.log.*.gz > policy.yaml")]
pub(crate) struct Args {
    #[command(flatten)]
    logs: LogArgs,
    /// The attribute that tells clients apart, such as header.x-api-key
    #[arg(long, default_value = "ip", value_name = "ATTRIBUTE")]
    key: String,
    /// The share of clients whose busiest minute should fit
    #[arg(long, default_value = "99%", value_name = "PERCENT", value_parser = parse_percent)]
    fit: f64,
    /// How many of the busiest routes may get a limit of their own
    #[arg(long, default_value_t = 5)]
    routes: usize,
    /// A proxy, or a range of them, whose X-Forwarded-For is trusted
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    trusted_proxy: Vec<String>,
    /// What the backend can take in all, such as 1000/s
    #[arg(long, value_name = "RATE")]
    capacity: Option<Rate>,
    /// How many instances share that capacity
    #[arg(long, default_value_t = 1, requires = "capacity", value_parser = clap::value_parser!(u64).range(1..))]
    instances: u64,
    /// How much more than an equal share each instance admits
    #[arg(long, default_value = "20%", requires = "instances", value_name = "PERCENT", value_parser = parse_percent)]
    headroom: f64,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let wishes = Wishes {
        key: args.key.clone(),
        fits: args.fit,
        routes: args.routes,
        trusted_proxies: args.trusted_proxy.clone(),
        fleet: args.capacity.map(|capacity| Fleet {
            capacity,
            instances: args.instances,
            headroom: args.headroom,
        }),
    };
    let (policy, report) = suggest(&Logs::open(&args.logs, true)?, &wishes)?;
    if let Some((heading, lines)) = report.skipped() {
        eprintln!("warning: {heading}\n  {}", lines.join("\n  "));
    }
    Ok(out.write_all(policy.as_bytes())?)
}
