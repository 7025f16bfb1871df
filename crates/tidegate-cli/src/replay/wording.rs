//! The sentences and tables that the terminal and the page have in common.

use std::time::Duration;

use indicatif::HumanCount;

use super::report::{Against, Change, Limit, ListedClient, Report, Time};
use crate::text::spoken;

/// Its first column is text, and the rest figures.
pub(super) struct Table {
    pub(super) headings: Vec<&'static str>,
    pub(super) rows: Vec<Vec<String>>,
}

impl Table {
    /// Without the columns that have nothing in them.
    fn new<const N: usize>(headings: [&'static str; N], rows: Vec<[String; N]>) -> Self {
        let used = || (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty()));
        let cells = |row: &[String; N]| used().map(|column| plain(&row[column])).collect();
        Self {
            headings: used().map(|column| headings[column]).collect(),
            rows: rows.iter().map(cells).collect(),
        }
    }
}

/// Text from a log, with nothing in it that moves the cursor or turns the writing round.
pub(super) fn plain(text: &str) -> String {
    let shown = |letter: char| match letter {
        '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            letter.escape_unicode().to_string()
        }
        _ if letter.is_control() => letter.escape_debug().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(shown).collect()
}

pub(super) fn number(count: u64) -> String {
    HumanCount(count).to_string()
}

pub(super) fn so_many(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        0.0 => "0%".into(),
        100.0 => "100%".into(),
        ..0.01 => "under 0.01%".into(),
        share @ ..1.0 => format!("{share:.2}%"),
        share if share > 99.9 && part < whole => "over 99.9%".into(),
        share => format!("{share:.1}%"),
    }
}

pub(super) fn duration(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

impl Report {
    pub(super) fn scope(&self) -> String {
        let logs = match &self.logs[..] {
            [one] => plain(one),
            several => so_many(several.len() as u64, "log"),
        };
        format!(
            "{} in {logs}, from {} to {} UTC",
            so_many(self.counts.requests, "request"),
            self.from,
            self.to
        )
    }

    pub(crate) fn skipped(&self) -> Option<(String, Vec<String>)> {
        let lines = self
            .first_skipped
            .iter()
            .map(|one| plain(&format!("{}:{}: {}", one.file, one.line, one.cause)));
        let heading = format!("{} could not be read", so_many(self.skipped_lines, "line"));
        (self.skipped_lines > 0).then(|| (heading, lines.collect()))
    }
}

impl Limit {
    /// What it did, a sentence at a time.
    pub(super) fn findings(&self, step_seconds: u64) -> Vec<String> {
        let about = if self.clients_are_estimated { "about " } else { "" };
        let harm = |verb: &str, requests, clients| {
            let clients = match self.clients {
                Some(all) => format!(
                    "{} of {} ({})",
                    number(clients),
                    so_many(all, "client"),
                    percent(clients, all)
                ),
                None => so_many(clients, "client"),
            };
            let (share, all) =
                (percent(requests, self.requests), so_many(self.requests, "request"));
            (requests > 0).then(|| {
                format!(
                    "Would {verb} {} of {all} ({share}), from {about}{clients}.",
                    number(requests)
                )
            })
        };
        let worst = self
            .timeline
            .iter()
            .rev()
            .max_by_key(|step| step.counts.refused)
            .filter(|step| step.counts.refused > 0);
        let when = self.first.zip(self.last).map(|(first, last)| {
            let worst = worst.map(|step| {
                format!(
                    "; most in the {} from {}, {}",
                    duration(step_seconds),
                    step.time,
                    number(step.counts.refused)
                )
            });
            format!("First at {first} and last at {last}{}.", worst.unwrap_or_default())
        });
        let untouched = when
            .is_none()
            .then(|| format!("Would refuse none of {}.", so_many(self.requests, "request")));
        let highest =
            self.highest_peaks.first().and_then(|top| Some((top, top.peak?, top.allowance?)));
        let findings = [
            harm("refuse", self.refused, self.clients_refused),
            harm("delay", self.delayed, self.clients_delayed),
            (self.delayed > 0).then(|| {
                format!(
                    "The longest delay is {}.",
                    spoken(Duration::from_millis(self.longest_delay_ms))
                )
            }),
            when,
            untouched,
            highest.map(|(top, peak, allowance)| {
                let (peak, allowance) = (number(peak.into()), number(allowance.into()));
                format!(
                    "The highest peak in one period is {peak}, against {allowance}: {}.",
                    plain(&top.client)
                )
            }),
        ];
        findings.into_iter().flatten().collect()
    }

    pub(super) fn table(&self) -> Table {
        let unless_zero = |count, all| if all > 0 { number(count) } else { String::new() };
        let time = |time: Option<Time>| {
            time.map(|time| time.stamp().strftime("%b %d %H:%M:%S").to_string()).unwrap_or_default()
        };
        let optional =
            |count: Option<u32>| count.map(|count| number(count.into())).unwrap_or_default();
        let row = |one: &ListedClient| {
            let (refused, delayed) =
                (unless_zero(one.refused, self.refused), unless_zero(one.delayed, self.delayed));
            [
                one.client.clone(),
                optional(one.requests),
                refused,
                delayed,
                optional(one.peak),
                time(one.first),
                time(one.last),
            ]
        };
        Table::new(
            ["Client", "Requests", "Refused", "Delayed", "Peak", "First", "Last"],
            self.top_clients.iter().map(row).collect(),
        )
    }
}

impl Against {
    pub(super) fn changes(&self) -> [(String, Table); 2] {
        let least = if self.clients_are_estimated { "roughly " } else { "" };
        let change = |what: &str, whose: &str, change: &Change| {
            let rows = change.top_clients.iter().map(|one| {
                [one.client.clone(), number(one.refused_before), number(one.refused_after)]
            });
            let (requests, clients) =
                (so_many(change.requests, "request"), so_many(change.clients, "client"));
            let table = Table::new(["Client", "Refused before", "Refused now"], rows.collect());
            (format!("{what}: {requests}, and {least}{clients} {whose}."), table)
        };
        [
            change("Newly refused", "never refused before", &self.newly_refused),
            change("No longer refused", "now never refused", &self.no_longer_refused),
        ]
    }
}
