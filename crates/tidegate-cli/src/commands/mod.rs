//! One module for each command.

pub(crate) mod admin;
mod admin_args;
pub(crate) mod check;
pub(crate) mod demo;
pub(crate) mod docs;
pub(crate) mod explain;
pub(crate) mod import;
mod redis_args;
pub(crate) mod replay;
pub(crate) mod serve;
pub(crate) mod suggest;
pub(crate) mod test;

use std::path::Path;

use anyhow::Context;
use tidegate::LoadError;

use crate::text::{counted, parse_attribute, spoken};

/// The exit code for a bad file, flag or request.
pub(crate) const BAD_INPUT: u8 = 2;

pub(crate) fn report(error: &anyhow::Error) {
    match error.downcast_ref::<LoadError>() {
        Some(error) => eprintln!("{}", error.report()),
        None => eprintln!("error: {error:#}"),
    }
}

/// A percentage, as a share of one.
fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').or((text == "0").then_some(text));
    let percent = percent.and_then(|percent| percent.trim().parse::<f64>().ok());
    let share =
        percent.filter(|percent| (0.0..=100.0).contains(percent)).map(|percent| percent / 100.0);
    share.ok_or("write a percentage from 0% to 100%, such as 0.5%")
}

/// From a flag, or from the file that another flag names.
fn read_token(given: Option<String>, file: Option<&Path>) -> anyhow::Result<Option<String>> {
    let read = |path: &Path| {
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    Ok(file.map(read).transpose()?.or(given))
}
