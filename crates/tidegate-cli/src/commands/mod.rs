//! One module for each command.

pub(crate) mod check;
pub(crate) mod demo;
pub(crate) mod explain;
pub(crate) mod import;
mod redis_args;
pub(crate) mod serve;
pub(crate) mod test;

use std::time::Duration;

use tidegate::LoadError;

/// The exit code for a bad file, flag or request.
pub(crate) const BAD_INPUT: u8 = 2;

pub(crate) fn report(error: &anyhow::Error) {
    match error.downcast_ref::<LoadError>() {
        Some(error) => eprintln!("{}", error.report()),
        None => eprintln!("error: {error:#}"),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A wait in the units that a file would use.
fn spoken(wait: Duration) -> String {
    let millis = crate::doors::whole_millis(wait);
    match millis {
        0 => "0ms".to_owned(),
        _ if millis.is_multiple_of(3_600_000) => format!("{}h", millis / 3_600_000),
        _ if millis.is_multiple_of(1_000) => format!("{}s", millis / 1_000),
        _ => format!("{millis}ms"),
    }
}
