//! `tidegate replay`

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};

use super::parse_percent;
use crate::{
    logs::{LogArgs, Logs},
    policy_source::PolicySource,
    replay::{Candidate, html, replay, terminal},
};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tidegate replay new.yaml access.log access.log.*.gz --against old.yaml --html report.html"
)]
pub(crate) struct Args {
    /// The policy to try
    #[arg(value_name = "POLICY")]
    policy: PathBuf,
    #[command(flatten)]
    logs: LogArgs,
    /// Also say who is newly refused, and who no longer, compared with this policy
    #[arg(long, value_name = "OLD")]
    against: Option<PathBuf>,
    /// Exit with 1 if more than this share of the requests is refused, such as 0.5%
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    max_refused: Option<f64>,
    /// Exit with 1 if more than this share is refused that OLD allows
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, requires = "against")]
    max_newly_refused: Option<f64>,
    /// Print JSON instead of the summary
    #[arg(long)]
    json: bool,
    /// Write a page with plots to this file; with no file, print it instead of the summary
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    html: Option<PathBuf>,
    /// How many clients to name in each list
    #[arg(long, default_value_t = 10)]
    top: usize,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let page = args.html.as_deref().filter(|path| *path != "-");
    let prints_page = args.html.is_some() && page.is_none();
    ensure!(!(prints_page && args.json), "with --json, --html needs a file");
    page.into_iter().try_for_each(check_is_no_input)?;
    ensure!(!args.logs.has_a_policy(), "the policy comes first, and then the logs");
    let (new, old) = (load(&args.policy)?, args.against.as_deref().map(load).transpose()?);
    let report = replay(&Logs::open(&args.logs, false)?, &new, old.as_ref(), args.top)?;

    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else if prints_page {
        writeln!(out, "{}", html::page(&report))?;
    } else {
        terminal::print(&report, out)?;
    }
    if let Some(path) = page {
        fs::write(path, html::page(&report))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }

    let is_a_gate = args.max_refused.or(args.max_newly_refused).is_some();
    ensure!(
        !is_a_gate || report.tries_anything(),
        "the log exercises no limit that is out of shadow, so its share of refusals says nothing"
    );
    let (refused, newly_refused) = report.shares();
    let mut code = ExitCode::SUCCESS;
    for (what, share, most) in [
        ("refused", refused, args.max_refused),
        ("newly refused", newly_refused, args.max_newly_refused),
    ] {
        if let Some(most) = most.filter(|most| share > most * (1.0 + 1e-12)) {
            eprintln!(
                "{:.4}% of the requests are {what}, which is over {}%",
                100.0 * share,
                (1e8 * most).round() / 1e6
            );
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

fn load(path: &Path) -> anyhow::Result<Candidate> {
    let (policy, warnings) = PolicySource::from(path.to_owned()).load()?;
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(Candidate { name: path.display().to_string(), policy })
}

/// `--html *.log` would take the first log for the place to write to.
fn check_is_no_input(page: &Path) -> anyhow::Result<()> {
    let is_page = page
        .extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("html") || end.eq_ignore_ascii_case("htm"));
    let has_content = page.metadata().is_ok_and(|facts| facts.is_file() && facts.len() > 0);
    ensure!(
        is_page || !has_content,
        "--html would overwrite {}; give it a name that ends in .html",
        page.display()
    );
    Ok(())
}
