//! The `tidegate` command. To limit requests in your own program, use the `tidegate` crate instead.

mod commands;
mod draft;
mod frontends;
mod import;
mod json_lines;
mod kubernetes;
mod log_throttle;
mod logs;
mod monitor;
mod net;
mod policy_source;
mod replay;
mod server;
mod simulation;
mod text;

use std::{ffi::OsString, io, process::ExitCode};

use clap::{CommandFactory, Parser};
use commands::{check, demo, explain, serve, test};

/// Rate limiting and overload protection from one policy file.
#[derive(Parser)]
#[command(name = "tidegate", version, after_help = "New here? Run `tidegate demo`.")]
enum Command {
    /// Enforce a policy: the JSON API, forward-auth, Envoy, HAProxy and, with --upstream, a reverse proxy
    Serve(Box<serve::Args>),
    /// Run a small API behind the proxy, and show what to try
    Demo(Box<demo::Args>),
    /// Validate a policy, and say in plain words what each limit admits
    Check(check::Args),
    /// Run timelines of requests against policies, on a virtual clock
    Test(test::Args),
    /// Say which limits apply to a request, and why the others do not
    Explain(explain::Args),
    /// Run access logs through a policy, and report who would have been refused
    Replay(Box<commands::replay::Args>),
    /// Print a starting policy, in shadow, from the traffic in access logs
    Suggest(commands::suggest::Args),
    /// Print the limits as a Markdown page for the API's own clients
    Docs(commands::docs::Args),
    /// Look at a running server or fleet, and reset, override or ban a key
    Admin(Box<commands::admin::Args>),
    /// Print a policy that does what the rules of envoyproxy/ratelimit or nginx do
    #[command(subcommand)]
    Import(commands::import::Args),
    /// Print the JSON Schema of a policy file, for editors
    Schema {
        /// Print the RateLimitPolicy resource's definition instead, for `kubectl apply`
        #[arg(long)]
        crd: bool,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self, out: &mut impl io::Write) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(args) => return serve::run(*args),
            Self::Demo(args) => demo::run(*args, out)?,
            Self::Check(args) => check::run(&args, out)?,
            Self::Test(args) => return test::run(&args, out),
            Self::Explain(args) => explain::run(&args, out)?,
            Self::Replay(args) => return commands::replay::run(&args, out),
            Self::Suggest(args) => commands::suggest::run(&args, out)?,
            Self::Docs(args) => commands::docs::run(&args, out)?,
            Self::Admin(args) => commands::admin::run(&args, out)?,
            Self::Import(args) => return commands::import::run(&args, out),
            Self::Schema { crd: true } => write!(out, "{}", kubernetes::definition()?)?,
            Self::Schema { crd: false } => writeln!(out, "{}", tidegate::Policy::json_schema())?,
            Self::Completions { shell } => {
                // The generator panics if it cannot write, as when the pipe is closed.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "tidegate", &mut script);
                out.write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Does what these arguments say. The first is the program's name.
pub fn run(
    arguments: impl IntoIterator<Item: Into<OsString> + Clone>,
    out: &mut impl io::Write,
) -> ExitCode {
    Command::parse_from(arguments).run(out).unwrap_or_else(|error| {
        let reader_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
        if !error.downcast_ref().is_some_and(reader_left) {
            commands::report(&error);
        }
        ExitCode::from(commands::BAD_INPUT)
    })
}

/// Reads bytes as a gateway's datagram and as HAProxy's frames. It is public so that it can be fuzzed.
#[doc(hidden)]
pub fn read_as_gateway_input(bytes: &[u8]) -> (bool, usize) {
    (frontends::completions::Line::parse(bytes).is_some(), frontends::haproxy::count_checks(bytes))
}
