//! The ways in which logs write a time.

use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::TimeZone};

/// The year 2200, where the engine's clock ends.
const LAST: u64 = 7_258_118_400_000_000;

/// Remembers the last time that it read, which is very often the next too.
#[derive(Clone, Default)]
pub(super) struct Times {
    text: Vec<u8>,
    time: Option<u64>,
}

impl Times {
    /// Microseconds from the Unix epoch.
    #[inline]
    pub(super) fn read(&mut self, text: &[u8]) -> Option<u64> {
        if self.text != text {
            text.clone_into(&mut self.text);
            self.time = str::from_utf8(text).ok().and_then(parse).filter(|time| *time < LAST);
        }
        self.time
    }
}

fn parse(text: &str) -> Option<u64> {
    let time = match text.as_bytes() {
        [_, _, b'/', ..] => {
            strtime::parse("%d/%b/%Y:%H:%M:%S%.f %z", text).and_then(|time| time.to_timestamp())
        }
        [_, _, _, _, b'-', ..] => {
            text.parse().or_else(|_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?))
        }
        [_, _, _, _, b'/', ..] => DateTime::strptime("%Y/%m/%d %H:%M:%S%.f", text)
            .and_then(|time| TimeZone::UTC.to_timestamp(time)),
        _ => return since_epoch(text),
    };
    time.ok().map(Timestamp::as_microsecond)?.try_into().ok()
}

/// Seconds, milliseconds, microseconds or nanoseconds: only one of them gives a year from 2001 to 2200.
fn since_epoch(text: &str) -> Option<u64> {
    let number: f64 = text.parse().ok()?;
    let micros = [1e6, 1e3, 1.0, 1e-3].into_iter().map(|scale| (number * scale).round() as u64);
    micros.into_iter().find(|micros| (1_000_000_000_000_000..LAST).contains(micros))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_moment_reads_the_same_however_it_is_written() {
        for text in [
            "15/Jan/2027:09:00:00.25 +0100",
            "2027-01-15T08:00:00.250Z",
            "2027-01-15 03:00:00.25-05:00",
            "2027-01-15T08:00:00.25",
            "2027/01/15 08:00:00.250",
            "1800000000.25",
            "1.80000000025e9",
            "1800000000250",
            "1800000000250000000",
        ] {
            assert_eq!(parse(text), Some(1_800_000_000_250_000), "{text}");
        }
        for text in ["", "200", "NaN", "31/Feb/2027:00:00:00 +0000", "1969-01-01T00:00:00Z"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
