//! Access logs, as one stream of requests in order of time.
//!
//! file → lines (`input`) → fields (`template`, `json`) → an entry (`gatherer`) → merged and sorted (`order`).

mod entry;
mod fields;
mod format;
mod gatherer;
mod input;
mod json;
mod order;
mod template;
mod time;

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

pub(crate) use entry::Entry;
use fields::Wanted;
use format::Formats;
use input::{Input, Lines};
use order::{Merge, Sorter};

/// How many unreadable lines are shown.
const SHOWN: usize = 5;
/// A file that starts with this many unreadable lines is given up on.
const MAX_UNREADABLE_AT_START: u64 = 1_000;

#[derive(clap::Args)]
pub(crate) struct LogArgs {
    /// Access logs, plain or gzipped, in any order. `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// The nginx log_format of the lines, if they are not common, combined, Envoy's or JSON
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// Take an attribute from a field of the log, such as user=remote_user
    #[arg(long = "field", value_name = "ATTRIBUTE=FIELD", value_parser = crate::text::parse_attribute)]
    fields: Vec<(String, String)>,
}

impl LogArgs {
    pub(crate) fn has_a_policy(&self) -> bool {
        self.logs
            .iter()
            .filter_map(|path| path.extension())
            .any(|end| end == "yaml" || end == "yml")
    }
}

pub(crate) struct Logs<'a> {
    args: &'a LogArgs,
    inputs: Vec<Input>,
}

/// What the logs turned out to hold.
#[derive(Default)]
pub(crate) struct Reading {
    pub(crate) skipped_lines: u64,
    pub(crate) first_skipped: Vec<Skipped>,
    /// Lines that have an address and no well-formed request.
    pub(crate) garbled: u64,
    /// The wanted attributes that some line had.
    pub(crate) seen: BTreeSet<String>,
    pub(crate) has_durations: bool,
    pub(crate) has_statuses: bool,
    pub(crate) has_fractions: bool,
}

#[derive(Serialize)]
pub(crate) struct Skipped {
    pub(crate) file: String,
    pub(crate) line: u64,
    pub(crate) cause: String,
}

impl Reading {
    fn skip(&mut self, file: &str, line: u64, cause: impl FnOnce() -> String) {
        self.skipped_lines += 1;
        if self.first_skipped.len() < SHOWN {
            self.first_skipped.push(Skipped { file: file.to_owned(), line, cause: cause() });
        }
    }
}

/// One file, part way through.
struct Reader<'a> {
    name: &'a str,
    position: u32,
    lines: Lines,
    formats: Formats<'a>,
    read: u64,
    skipped: u64,
    first_failure: Option<(u64, String)>,
}

impl Reader<'_> {
    /// False at the end of the file.
    fn next(&mut self, entry: &mut Entry, reading: &mut Reading) -> anyhow::Result<bool> {
        while self.read > 0 || self.skipped < MAX_UNREADABLE_AT_START {
            let Some((number, line)) = self.lines.next()? else { break };
            match line.map_err(Into::into).and_then(|line| self.formats.parse(line, entry)) {
                Ok(()) => {
                    (entry.file, entry.line) = (self.position, number);
                    self.read += 1;
                    return Ok(true);
                }
                Err(cause) => {
                    self.skipped += 1;
                    self.first_failure.get_or_insert_with(|| (number, cause.to_string()));
                    reading.skip(self.name, number, || cause.to_string());
                }
            }
        }
        // A few lines that happen to fit must not pass for the whole.
        if let Some((line, cause)) =
            self.first_failure.as_ref().filter(|_| self.skipped > self.read)
        {
            bail!(
                "{} is not an access log in a known format: {} of {} lines cannot be read\n  line {line}: {cause}\n  \
                 Common, combined, Envoy's default and JSON lines are read as they are. For another, pass \
                 --log-format with its nginx log_format, or --field for the names in JSON",
                self.name,
                self.skipped,
                self.skipped + self.read
            );
        }
        Ok(false)
    }
}

impl<'a> Logs<'a> {
    /// With `rereads`, what comes through a pipe is first kept in a temporary file.
    pub(crate) fn open(args: &'a LogArgs, rereads: bool) -> anyhow::Result<Self> {
        let mut named = BTreeSet::new();
        for path in &args.logs {
            let whole = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            // A log that is being rotated may stand beside its own compressed copy.
            let is_new = named.insert(if whole.extension().is_some_and(|end| end == "gz") {
                whole.with_extension("")
            } else {
                whole
            });
            ensure!(is_new, "{} is given twice, which would double its traffic", path.display());
        }
        let inputs = args.logs.iter().map(|path| Input::open(path, rereads));
        Ok(Self { args, inputs: inputs.collect::<Result<_, _>>()? })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.inputs.iter().map(|input| input.name.clone()).collect()
    }

    /// Shows `visit` every request, with those of its attributes that are in `names`. With `by_start`, a
    /// request that was stamped when it ended is moved back by how long it took.
    pub(crate) fn read(
        &self,
        names: &[String],
        by_start: bool,
        mut visit: impl FnMut(&Entry) -> anyhow::Result<()>,
    ) -> anyhow::Result<Reading> {
        let wanted = Wanted::new(names, &self.args.fields, by_start);
        let formats = Formats::new(self.args.log_format.as_deref(), &wanted)?;
        let progress = Progress::over(&self.inputs)?;
        let reader = |(position, input): (u32, &'_ Input)| {
            let (lines, formats) = (input.lines(&progress.0)?, formats.clone());
            let name = &*self.inputs[position as usize].name;
            anyhow::Ok(Reader {
                name,
                position,
                lines,
                formats,
                read: 0,
                skipped: 0,
                first_failure: None,
            })
        };
        let mut readers = (0..).zip(&self.inputs).map(reader).collect::<Result<Vec<_>, _>>()?;

        let mut reading = Reading::default();
        let (mut seen, mut has_peers) = (vec![false; names.len()], false);
        let (mut merge, mut sorter) = (Merge::new(readers.len()), Sorter::default());
        let (mut spare, mut any) = (Entry::default(), false);
        while merge.next(&mut spare, |file, entry| readers[file].next(entry, &mut reading))? {
            spare.attributes().for_each(|(at, _)| seen[at] = true);
            (any, has_peers) = (true, has_peers || spare.peer.is_some());
            reading.garbled += u64::from(spare.is_garbled);
            reading.has_durations |= spare.takes.is_some();
            reading.has_statuses |= spare.status.is_some();
            reading.has_fractions |= spare.has_fraction;
            match sorter.lateness(&spare) {
                Some(late) => reading.skip(&self.inputs[spare.file as usize].name, spare.line, || {
                    format!("it is {late} s out of order, too far to put right; give each log as a file of its own")
                }),
                None => {
                    if sorter.exchange(&mut spare) {
                        visit(&spare)?;
                    }
                }
            }
        }
        ensure!(any, "there are no requests in {}", self.names().join(", "));
        if let Some(field) = wanted.unknown_field() {
            bail!("--field: the log has no field named {field}");
        }
        while let Some(entry) = sorter.pop() {
            visit(&entry)?;
        }
        let is_seen = |(name, is_seen): &(&String, bool)| *is_seen || *name == "ip" && has_peers;
        reading.seen =
            names.iter().zip(seen).filter(is_seen).map(|(name, _)| name.clone()).collect();
        Ok(reading)
    }
}

/// On standard error, if that is a terminal. It is gone when the run ends, in whatever way.
struct Progress(ProgressBar);

impl Progress {
    fn over(inputs: &[Input]) -> anyhow::Result<Self> {
        let (bar, style) = match inputs.iter().map(|input| input.length).sum() {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
        };
        Ok(Self(bar.with_style(ProgressStyle::with_template(style)?)))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
