//! Small values, as people type and read them.

use std::time::Duration;

/// Rounded up, so that waiting this long is enough.
pub(crate) fn whole_millis(wait: Duration) -> u64 {
    wait.as_micros().div_ceil(1_000).try_into().unwrap_or(u64::MAX)
}

pub(crate) fn parse_attribute(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').ok_or("write an attribute as NAME=VALUE, such as ip=192.0.2.1")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A wait in the units that a file would use.
pub(crate) fn spoken(wait: Duration) -> String {
    let millis = whole_millis(wait);
    match millis {
        0 => "0ms".to_owned(),
        _ if millis.is_multiple_of(3_600_000) => format!("{}h", millis / 3_600_000),
        _ if millis.is_multiple_of(1_000) => format!("{}s", millis / 1_000),
        _ => format!("{millis}ms"),
    }
}
