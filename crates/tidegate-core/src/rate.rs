//! Rates as people write them: `100/s`, `10k/month`, `0.5 per second`.

use std::{fmt, num::NonZeroU64, str::FromStr};

use crate::{DAY, MAX_COUNT, MAX_PERIOD, Micros, SECOND, gcd, wide_mul};

/// So many per period, held exactly.
///
/// ```
/// # use tidegate_core::Rate;
/// let rate: Rate = "10k per Month".parse()?;
/// assert_eq!(rate.to_string(), "10000/month");
/// assert!("100".parse::<Rate>().is_err());
/// # Ok::<(), tidegate_core::RateError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// The count is `count / scale`, in lowest terms.
    count: u64,
    scale: NonZeroU64,
    period: NonZeroU64,
    /// The unit the period was written in; `period` is a whole number of them.
    pub(crate) unit: Unit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    const LONGEST_FIRST: [Self; 9] = [
        Self::Year,
        Self::Month,
        Self::Week,
        Self::Day,
        Self::Hour,
        Self::Minute,
        Self::Second,
        Self::Millisecond,
        Self::Microsecond,
    ];

    pub(crate) fn length(self) -> Micros {
        match self {
            Self::Microsecond => 1,
            Self::Millisecond => 1_000,
            Self::Second => SECOND,
            Self::Minute => 60 * SECOND,
            Self::Hour => 3_600 * SECOND,
            Self::Day => DAY,
            Self::Week => 7 * DAY,
            Self::Month => 30 * DAY,
            Self::Year => 365 * DAY,
        }
    }

    /// The first is the one we print.
    fn spellings(self) -> &'static [&'static str] {
        match self {
            Self::Microsecond => &["us", "microsecond", "microseconds"],
            Self::Millisecond => &["ms", "millisecond", "milliseconds"],
            Self::Second => &["s", "sec", "secs", "second", "seconds"],
            Self::Minute => &["min", "m", "mins", "minute", "minutes"],
            Self::Hour => &["h", "hr", "hrs", "hour", "hours"],
            Self::Day => &["day", "d", "days"],
            Self::Week => &["week", "w", "wk", "weeks"],
            Self::Month => &["month", "mo", "months"],
            Self::Year => &["year", "y", "yr", "years"],
        }
    }
}

/// Why some text is not a rate. Each message says what to write.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RateError {
    /// There is a count but no period.
    #[error("a rate needs a unit of time, such as `{0}/s` or `{0}/min`")]
    NoPeriod(String),
    /// The part before the slash is not a count.
    #[error(
        "`{0}` is not a count; write a rate like `100/s`, `0.5/s` or `1000k/month`, with no separators"
    )]
    Count(String),
    /// The part after the slash is not a period.
    #[error("`{0}` is not a period; use ms, s, min, h, day, week, month or year, as in `10/5min`")]
    Period(String),
    /// The count is above [`MAX_COUNT`], or has too many decimals for its size.
    #[error("the count is too large or too precise; it can be at most {MAX_COUNT}")]
    CountRange,
    /// The period is too short or too long.
    #[error("the period must be from 1ms to 10 years")]
    PeriodRange,
}

impl Rate {
    /// Both are capped at their bounds.
    pub(crate) fn new(count: u64, period: Micros) -> Self {
        let period = NonZeroU64::new(period.min(MAX_PERIOD)).unwrap_or(NonZeroU64::MIN);
        Self {
            count: count.min(MAX_COUNT),
            scale: NonZeroU64::MIN,
            period,
            unit: Unit::Microsecond,
        }
    }

    /// This rate divided by another that is not zero, as a fraction. It is exact unless its terms
    /// would be over a million.
    pub fn over(self, other: Self) -> (u64, u64) {
        let ((count, period), (other_count, other_period)) = (self.whole(), other.whole());
        let (times, over) =
            (wide_mul(count, other_period.get()), wide_mul(other_count, period.get()).max(1));
        let common = gcd(times, over);
        let excess = (times.max(over) / common).div_ceil(1_000_000);
        ((times / common / excess) as u64, (over / common / excess).max(1) as u64)
    }

    /// The period. A month is 30 days here, and a year 365.
    pub fn period(self) -> Micros {
        self.period.get()
    }

    /// The count, rounded up.
    pub fn count(self) -> u64 {
        self.count.div_ceil(self.scale.get())
    }

    /// The same rate as a whole count per whole seconds, as HTTP headers need it.
    pub fn per_whole_seconds(self) -> (u64, u64) {
        let (count, period) = self.whole();
        let common = gcd(SECOND.into(), (period.get() % SECOND).into()) as u64;
        (count.saturating_mul(SECOND / common), period.get() / common)
    }

    /// Another count over the same period. It is capped at [`MAX_COUNT`].
    #[must_use]
    pub fn with_count(self, count: u64) -> Self {
        Self { count: count.min(MAX_COUNT), scale: NonZeroU64::MIN, ..self }
    }

    pub(crate) fn is_fractional(self) -> bool {
        self.scale.get() > 1
    }

    /// The same rate with a whole count: `0.5/s` is one per two seconds.
    pub(crate) fn whole(self) -> (u64, NonZeroU64) {
        (self.count, self.period.saturating_mul(self.scale))
    }

    pub(crate) fn with_whole_count(self) -> Self {
        Self { scale: NonZeroU64::MIN, period: self.whole().1, ..self }
    }
}

impl FromStr for Rate {
    type Err = RateError;

    fn from_str(text: &str) -> Result<Self, RateError> {
        let text = text.trim().to_lowercase();
        let Some((count, period)) = text.split_once('/').or_else(|| text.split_once(" per "))
        else {
            let digits = text.trim_end_matches(|c: char| c != 'k' && !c.is_ascii_digit());
            parse_decimal_count(digits).ok_or_else(|| RateError::Count(text.clone()))?;
            return Err(RateError::NoPeriod(digits.to_owned()));
        };

        let count = count.trim();
        let number = ["requests", "request", "req", "r"]
            .iter()
            .find_map(|noun| count.strip_suffix(noun))
            .unwrap_or(count);
        let (count, scale) =
            parse_decimal_count(number.trim()).ok_or_else(|| RateError::Count(count.to_owned()))?;
        let (period, unit) = parse_period(period.trim())?;
        if count > MAX_COUNT.into() {
            return Err(RateError::CountRange);
        }
        if scale.saturating_mul(period.get().into()) > MAX_PERIOD.into() {
            return Err(RateError::CountRange);
        }
        let scale = NonZeroU64::new(scale as u64).ok_or(RateError::CountRange)?;
        Ok(Self { count: count as u64, scale, period, unit })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = self.scale.get();
        write!(out, "{}", self.count / scale)?;
        let mut rest = self.count % scale;
        if rest > 0 {
            out.write_str(".")?;
        }
        // The scale divides a power of ten, so this ends.
        while rest > 0 {
            write!(out, "{}", rest * 10 / scale)?;
            rest = rest * 10 % scale;
        }
        let unit = self.unit.spellings()[0];
        match self.period() / self.unit.length() {
            1 => write!(out, "/{unit}"),
            multiple => write!(out, "/{multiple}{unit}"),
        }
    }
}

/// Reads a whole count as a rate writes it: `600`, `1_000` or `2.5k`.
pub fn parse_count(text: &str) -> Option<u64> {
    match parse_decimal_count(&text.trim().to_lowercase())? {
        (count, 1) => count.try_into().ok(),
        _ => None,
    }
}

fn parse_decimal_count(text: &str) -> Option<(u128, u128)> {
    match text.strip_suffix('k') {
        Some(thousands) => parse_decimal(thousands, 1_000),
        None => parse_decimal(text, 1),
    }
}

/// `text × factor` as a fraction in lowest terms.
fn parse_decimal(text: &str, factor: u64) -> Option<(u128, u128)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = format!("{}{fraction}", whole.replace('_', ""));
    // In much of the world `1.000` is a thousand.
    if fraction == "000" || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let numerator = digits.parse::<u128>().ok()?.checked_mul(factor.into())?;
    let denominator = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let common = gcd(numerator, denominator);
    Some((numerator / common, denominator / common))
}

fn parse_period(text: &str) -> Result<(NonZeroU64, Unit), RateError> {
    let unreadable = || RateError::Period(text.to_owned());
    let (multiple, name) = text.split_at(text.find(char::is_alphabetic).ok_or_else(unreadable)?);
    let mut units = Unit::LONGEST_FIRST.into_iter();
    let written = units.find(|unit| unit.spellings().contains(&name)).ok_or_else(unreadable)?;
    let multiple = if multiple.is_empty() { "1" } else { multiple.trim() };
    let (length, scale) = parse_decimal(multiple, written.length()).ok_or_else(unreadable)?;
    if scale != 1 || !(1_000..=MAX_PERIOD.into()).contains(&length) {
        return Err(RateError::PeriodRange);
    }
    let length = NonZeroU64::new(length as u64).ok_or(RateError::PeriodRange)?;
    // `1.5h` is not a whole number of hours, but it is one of minutes.
    let unit = std::iter::once(written)
        .chain(units)
        .find(|unit| length.get().is_multiple_of(unit.length()))
        .unwrap_or(Unit::Microsecond);
    Ok((length, unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_reads_as_the_rate_it_means() {
        for (written, meant) in [
            ("100/s", "100/s"),
            ("60/MIN", "60/min"),
            ("10/5m", "10/5min"),
            ("10/M", "10/min"),
            ("10K/Month", "10000/month"),
            ("1.5k/h", "1500/h"),
            ("0.5/s", "0.5/s"),
            ("0.125/s", "0.125/s"),
            ("100r/s", "100/s"),
            ("100 per second", "100/s"),
            (" 7 requests per 2 hours ", "7/2h"),
            ("1_000 / day", "1000/day"),
            ("3/1.5h", "3/90min"),
            ("0/s", "0/s"),
            ("1000000000000/ms", "1000000000000/ms"),
        ] {
            assert_eq!(written.parse::<Rate>().unwrap().to_string(), meant, "{written}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (written, error) in [
            ("100", RateError::NoPeriod("100".into())),
            ("100rps", RateError::NoPeriod("100".into())),
            ("", RateError::Count(String::new())),
            ("-1/s", RateError::Count("-1".into())),
            ("1,000/s", RateError::Count("1,000".into())),
            ("1.000/s", RateError::Count("1.000".into())),
            ("1m/day", RateError::Count("1m".into())),
            ("5/fortnight", RateError::Period("fortnight".into())),
            ("5/10", RateError::Period("10".into())),
            ("5/0s", RateError::PeriodRange),
            ("5/999us", RateError::PeriodRange),
            ("5/11year", RateError::PeriodRange),
            ("100000000000001/s", RateError::CountRange),
            ("0.001/year", RateError::CountRange),
        ] {
            assert_eq!(written.parse::<Rate>(), Err(error), "{written}");
        }
    }

    #[test]
    fn headers_get_whole_counts_and_whole_seconds() {
        for (rate, whole) in
            [("300/min", (300, 60)), ("0.5/s", (1, 2)), ("5/100ms", (50, 1)), ("1/1.5s", (2, 3))]
        {
            assert_eq!(rate.parse::<Rate>().unwrap().per_whole_seconds(), whole, "{rate}");
        }
    }
}
