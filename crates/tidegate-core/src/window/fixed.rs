//! The fixed window. Hits are stamped with the end of their window, so the calendar is consulted
//! once per key and window.

use jiff::{
    Timestamp, ToSpan,
    civil::{Date, date},
    tz::TimeZone,
};

use super::history::Stamp;
use crate::{Micros, Rate, rate::Unit};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FixedWindow {
    /// Multiples of this length from the Unix epoch.
    Every(Micros),
    /// Runs of local days, one of which begins on `origin`.
    Days { days: i32, origin: Date, zone: TimeZone },
    /// Runs of local months, counted from January 1970.
    Months { months: i32, zone: TimeZone },
}

/// A time zone cannot be hashed, and few windows differ in nothing else.
impl std::hash::Hash for FixedWindow {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Every(period) => period.hash(hasher),
            Self::Days { days: length, .. } | Self::Months { months: length, .. } => {
                length.hash(hasher)
            }
        }
    }
}

impl FixedWindow {
    pub(crate) fn new(rate: Rate, zone: TimeZone) -> Self {
        const EPOCH: Date = date(1970, 1, 1);
        const A_MONDAY: Date = date(1969, 12, 29);
        let multiple = (rate.period() / rate.unit.length()) as i32;
        match rate.unit {
            Unit::Day if zone != TimeZone::UTC => {
                Self::Days { days: multiple, origin: EPOCH, zone }
            }
            Unit::Week => Self::Days { days: 7 * multiple, origin: A_MONDAY, zone },
            Unit::Month => Self::Months { months: multiple, zone },
            Unit::Year => Self::Months { months: 12 * multiple, zone },
            _ => Self::Every(rate.period()),
        }
    }

    pub(super) fn horizon(now: Micros) -> Micros {
        now + 1
    }

    pub(super) fn stamp(&self, newest: Micros, now: Micros) -> Stamp {
        let joins_newest = newest > now;
        Stamp { at: if joins_newest { newest } else { self.end_of(now) }, joins_newest }
    }

    /// The end of the window that holds `now`.
    pub(crate) fn end_of(&self, now: Micros) -> Micros {
        // The calendar reaches far past `MAX_TIME`, so the error cannot happen.
        self.try_end_of(now).unwrap_or(now + 1)
    }

    fn try_end_of(&self, now: Micros) -> Result<Micros, jiff::Error> {
        let zone = match self {
            Self::Every(period) => return Ok((now / period + 1) * period),
            Self::Days { zone, .. } | Self::Months { zone, .. } => zone,
        };
        let mut day = zone.to_datetime(Timestamp::from_microsecond(now as i64)?).date();
        // Where clocks go back across midnight, the next local day may have begun once already.
        loop {
            day = self.next_first_day(day)?;
            let end = zone.to_timestamp(day.into())?.as_microsecond();
            if end > now as i64 {
                return Ok(end as Micros);
            }
        }
    }

    fn next_first_day(&self, day: Date) -> Result<Date, jiff::Error> {
        match *self {
            Self::Every(_) => day.tomorrow(),
            Self::Days { days, origin, .. } => {
                let into_window = day.since(origin)?.get_days().rem_euclid(days);
                day.checked_add((days - into_window).days())
            }
            Self::Months { months, .. } => {
                let month = (i32::from(day.year()) - 1970) * 12 + i32::from(day.month()) - 1;
                day.first_of_month().checked_add((months - month.rem_euclid(months)).months())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW_YORK: &str = "EST5EDT,M3.2.0,M11.1.0";
    /// Clocks go forward at midnight, so one day has no 00:00.
    const HAVANA: &str = "CST5CDT,M3.2.0/0,M11.1.0/1";

    #[test]
    fn windows_end_where_the_local_calendar_turns() {
        for (rate, zone, now, end) in [
            ("1/5min", "UTC0", "2027-01-01T00:07:00Z", "2027-01-01T00:10:00Z"),
            ("1/day", "UTC0", "2027-01-01T00:00:00Z", "2027-01-02T00:00:00Z"),
            ("1/day", NEW_YORK, "2027-03-14T05:00:00Z", "2027-03-15T04:00:00Z"),
            ("1/day", NEW_YORK, "2027-11-07T04:00:00Z", "2027-11-08T05:00:00Z"),
            ("1/day", HAVANA, "2027-03-13T12:00:00Z", "2027-03-14T05:00:00Z"),
            ("1/day", HAVANA, "2027-11-07T05:30:00Z", "2027-11-08T05:00:00Z"),
            ("1/week", "UTC0", "2027-01-03T23:59:59Z", "2027-01-04T00:00:00Z"),
            ("1/week", "UTC0", "2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z"),
            ("1/month", "UTC0", "2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"),
            ("1/month", "CST-8", "2027-12-31T16:00:00Z", "2028-01-31T16:00:00Z"),
            ("1/3month", "UTC0", "2027-05-20T00:00:00Z", "2027-07-01T00:00:00Z"),
            ("1/year", NEW_YORK, "2027-01-01T04:59:59Z", "2027-01-01T05:00:00Z"),
            ("1/month", NEW_YORK, "1970-01-01T00:00:00Z", "1970-01-01T05:00:00Z"),
        ] {
            let micros = |text: &str| text.parse::<Timestamp>().unwrap().as_microsecond() as Micros;
            let window = FixedWindow::new(rate.parse().unwrap(), TimeZone::posix(zone).unwrap());
            assert_eq!(window.end_of(micros(now)), micros(end), "{rate} in {zone} at {now}");
        }
    }
}
