//! `tidegate import`

use std::{io::Write, path::PathBuf, process::ExitCode};

use tidegate::{Policy, document::Document};

use crate::import::{envoy, nginx};

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// From envoyproxy/ratelimit
    Envoy {
        /// A file, or a folder of them
        path: PathBuf,
        #[command(flatten)]
        options: envoy::Options,
    },
    /// From nginx's limit_req and limit_conn
    Nginx {
        /// nginx.conf, a file that it includes, or the output of `nginx -T`
        path: PathBuf,
        /// Take only the servers that listen on this port
        #[arg(long)]
        port: Option<u16>,
    },
}

/// Exits with 1 if a rule could not be carried over.
pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let draft = match args {
        Args::Envoy { path, options } => envoy::translate(path, *options)?,
        Args::Nginx { path, port } => nginx::translate(path, *port)?,
    };
    let yaml = draft.to_yaml()?;
    // What is printed is known to load.
    Policy::from_document(&Document::new("the imported policy", &yaml))?;
    out.write_all(yaml.as_bytes())?;
    for note in &draft.notes {
        eprintln!("note: {note}");
    }
    for dropped in &draft.dropped {
        eprintln!("not carried over: {dropped}");
    }
    Ok(if draft.dropped.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
