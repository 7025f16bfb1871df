//! What a response's headers say about coming back. Any that is malformed is ignored.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use http::{HeaderMap, header};
use sfv::{List, ListEntry, Parser};
use tidegate_core::{Micros, SECOND};

use crate::clock::unix_micros;

/// After this long, one request finds out whether a longer wait was really meant.
const LONGEST: Micros = 3_600 * SECOND;

/// Waits count from the response's arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Hints {
    pub(super) retry_after: Option<Micros>,
    pub(super) quota: Option<Quota>,
}

/// The limit that has the least left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Quota {
    pub(super) remaining: u64,
    /// Until more arrives.
    pub(super) more_after: Micros,
    /// The time that the limit allows for each request, if it has said.
    pub(super) interval: Option<Micros>,
    /// The most that it holds, if it has said.
    pub(super) burst: Option<u64>,
    /// Tells it from the host's other limits, as far as the headers do.
    pub(super) identity: u64,
}

impl Hints {
    pub(super) fn read(headers: &HeaderMap, now: Micros) -> Self {
        let text = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
        let number = |name: &str| {
            text(name)?.parse::<f64>().ok().filter(|number| (0.0..1e15).contains(number))
        };
        let date = |name| httpdate::parse_http_date(text(name)?).ok().map(unix_micros);
        if number("age").is_some_and(|age| age > 0.0) {
            return Self::default();
        }
        // Its dates are on its own clock, which it tells only to the second.
        let there = date("date")
            .map_or(now, |date| if (date..date + 2 * SECOND).contains(&now) { now } else { date });
        let retry_after = number(header::RETRY_AFTER.as_str())
            .map(|seconds| (seconds * 1e6) as Micros)
            .or_else(|| Some(date(header::RETRY_AFTER.as_str())?.saturating_sub(there)));

        let burst = number("x-ratelimit-limit").map(|burst| burst as u64);
        let older = |prefix: &str| {
            // Servers write Unix milliseconds, Unix seconds, or seconds from now.
            let more_after = match number(&format!("{prefix}-reset"))? {
                millis if millis > 1e12 => ((millis * 1e3) as Micros).saturating_sub(there),
                seconds if seconds > 1e9 => ((seconds * 1e6) as Micros).saturating_sub(there),
                seconds => (seconds * 1e6) as Micros,
            };
            Some(Quota {
                remaining: number(&format!("{prefix}-remaining"))? as u64,
                more_after,
                interval: None,
                burst,
                identity: burst.unwrap_or(0),
            })
        };

        let standings = items(headers, "ratelimit");
        let quota = match standings.is_empty() {
            true => ["x-ratelimit", "ratelimit", "x-rate-limit"].into_iter().find_map(older),
            false => standard(&standings, &items(headers, "ratelimit-policy"), burst),
        };
        // `Retry-After` has the last word. A reset may only mean when the limit is whole again.
        let bounded = |quota: Quota| Quota {
            more_after: retry_after.unwrap_or(quota.more_after).min(LONGEST),
            ..quota
        };
        Self { retry_after: retry_after.map(|wait| wait.min(LONGEST)), quota: quota.map(bounded) }
    }
}

fn items(headers: &HeaderMap, name: &str) -> Vec<sfv::Item> {
    let lists = headers
        .get_all(name)
        .iter()
        .filter_map(|line| Parser::new(line.as_bytes()).parse::<List>().ok());
    lists
        .flatten()
        .filter_map(|entry| if let ListEntry::Item(item) = entry { Some(item) } else { None })
        .collect()
}

fn parameter(item: &sfv::Item, name: &str) -> Option<u64> {
    i64::from(item.params.get(name)?.as_integer()?).try_into().ok()
}

/// From `RateLimit` and `RateLimit-Policy`.
fn standard(standings: &[sfv::Item], policies: &[sfv::Item], burst: Option<u64>) -> Option<Quota> {
    let quota = |standing: &sfv::Item| {
        let policy = policies.iter().find(|policy| policy.bare_item == standing.bare_item);
        let remaining = parameter(standing, "r")?;
        // A permit comes free when a request ends, and not at a time.
        let unit = policy.and_then(|policy| policy.params.get("qu")?.as_string());
        if unit.is_some_and(|unit| unit.as_str() == "concurrent-requests") {
            return None;
        }
        let rate =
            policy.and_then(|policy| Some((parameter(policy, "q")?, parameter(policy, "w")?)));
        let interval =
            rate.and_then(|(count, seconds)| seconds.saturating_mul(SECOND).checked_div(count));
        let mut more_after = parameter(standing, "t").unwrap_or(1).saturating_mul(SECOND);
        // A burst below the count is a bucket. `t` is in whole seconds, in which a small one would overflow.
        if let (Some(burst), Some((count, _)), Some(interval)) = (burst, rate, interval)
            && burst < count
        {
            more_after = more_after.min(interval.saturating_mul(burst.div_ceil(2)));
        }
        let name = standing.bare_item.as_string().map(|name| name.as_str());
        let identity = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
        Some(Quota { remaining, more_after, interval, burst, identity })
    };
    standings
        .iter()
        .filter_map(quota)
        .min_by_key(|quota| (quota.remaining, Micros::MAX - quota.more_after))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fri, 15 Jan 2027 08:00:00 GMT
    const NOW: Micros = 1_800_000_000 * SECOND;

    fn read(lines: &str) -> Hints {
        let lines = lines.lines().map(|line| line.split_once(": ").unwrap());
        Hints::read(
            &lines.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect(),
            NOW,
        )
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_on_the_servers_clock() {
        for (lines, seconds) in [
            ("retry-after: 30", Some(30)),
            ("retry-after: Fri, 15 Jan 2027 08:00:07 GMT", Some(7)),
            (
                "retry-after: Fri, 15 Jan 2027 09:00:07 GMT\ndate: Fri, 15 Jan 2027 09:00:00 GMT",
                Some(7),
            ),
            ("retry-after: Fri, 15 Jan 2027 07:00:00 GMT", Some(0)),
            ("retry-after: -1", None),
            ("retry-after: inf", None),
            ("retry-after: 99999999", Some(3_600)),
            ("retry-after: soon", None),
            ("retry-after: 30\nage: 5", None),
        ] {
            assert_eq!(read(lines).retry_after, seconds.map(|seconds| seconds * SECOND), "{lines}");
        }
    }

    #[test]
    fn a_quota_is_read_from_each_family_of_headers() {
        for (lines, expected) in [
            ("ratelimit: \"a\";r=5;t=9, \"b\";r=2;t=3", Some((2, 3_000))),
            ("ratelimit: \"a\";r=0;t=9\nratelimit: \"b\";r=0;t=3", Some((0, 9_000))),
            (
                "ratelimit: \"a\";r=0;t=1\nratelimit-policy: \"a\";q=100;w=1\nx-ratelimit-limit: 10",
                Some((0, 50)),
            ),
            ("x-ratelimit-remaining: 4\nx-ratelimit-reset: 1800000060", Some((4, 60_000))),
            ("x-ratelimit-remaining: 4\nx-ratelimit-reset: 1800000000250", Some((4, 250))),
            ("ratelimit-remaining: 4\nratelimit-reset: 1.5", Some((4, 1_500))),
            ("x-ratelimit-remaining: 0\nx-ratelimit-reset: 3000\nretry-after: 1", Some((0, 1_000))),
            (
                "ratelimit: \"a\";r=0;t=1\nratelimit-policy: \"a\";q=9;qu=\"concurrent-requests\"",
                None,
            ),
            ("ratelimit: a;;\nx-ratelimit-remaining: 4", None),
        ] {
            let found = read(lines).quota.map(|quota| (quota.remaining, quota.more_after / 1_000));
            assert_eq!(found, expected, "{lines}");
        }
    }
}
