//! `tidegate test`: the real engine, on a virtual clock.

mod file;
mod player;
mod run;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use tidegate::{RedisSettings, document::Document};

use super::{BAD_INPUT, redis_args::RedisCredentialArgs, report};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every expectation holds, 1 if one fails, and 2 on a bad file."
)]
pub(crate) struct Args {
    /// Test files: YAML lists of timelines
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Run them on this Redis, under a prefix of their own that is deleted afterwards. TIDEGATE_REDIS is not read
    #[arg(long, value_name = "URL", help_heading = "Redis")]
    redis: Option<String>,
    #[command(flatten)]
    redis_credentials: RedisCredentialArgs,
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let (mut tally, mut bad_file) = (Tally::default(), false);
    let redis =
        args.redis.as_deref().map(|url| args.redis_credentials.settings(url)).transpose()?;
    for path in &args.files {
        if let Err(error) = run_file(path, redis.as_ref(), &mut tally, out) {
            report(&error);
            bad_file = true;
        }
    }
    writeln!(out, "\n{} passed, {} failed", tally.passed, tally.failed)?;
    Ok(ExitCode::from(if bad_file { BAD_INPUT } else { u8::from(tally.failed > 0) }))
}

fn run_file(
    path: &Path,
    redis: Option<&RedisSettings>,
    tally: &mut Tally,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    let document = Document::read(path)?;
    for timeline in file::read(&document)? {
        let name = timeline.name.escape_debug().to_string().replace("\\'", "'");
        let failures = run::run(timeline, redis)?;
        writeln!(out, "{} {name}", if failures.is_empty() { "ok  " } else { "FAIL" })?;
        for failure in &failures {
            let (line, column) = document.position(failure.offset);
            writeln!(out, "       {}:{line}:{column}: {}", path.display(), failure.message)?;
        }
        *if failures.is_empty() { &mut tally.passed } else { &mut tally.failed } += 1;
    }
    Ok(())
}
