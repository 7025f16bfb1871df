//! A file or a pipe, plain or gzipped, as lines.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read, Seek},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Context, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

/// A longer line is skipped.
const MAX_LINE_BYTES: usize = 256 << 10;
const BUFFER: usize = 64 << 10;

/// How files that cannot be read begin, and what to do about each.
const OTHER_KINDS: [(&[u8], &str); 6] = [
    (b"\x28\xB5\x2F\xFD", "compressed with zstd; pipe it through `zstdcat`"),
    (b"\xFD7zXZ", "compressed with xz; pipe it through `xzcat`"),
    (b"BZh", "compressed with bzip2; pipe it through `bzcat`"),
    (b"PK\x03\x04", "a zip archive; unpack it"),
    (b"\xFF\xFE", "UTF-16; save it as UTF-8"),
    (b"\xFE\xFF", "UTF-16; save it as UTF-8"),
];

pub(super) struct Input {
    pub(super) name: String,
    file: File,
    /// `None` for a pipe.
    pub(super) length: Option<u64>,
}

impl Input {
    pub(super) fn open(path: &Path, rereads: bool) -> anyhow::Result<Self> {
        let (name, file) = match path == "-" {
            true => {
                ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
            }
            false => (path.display().to_string(), File::open(path)),
        };
        let mut file = file.with_context(|| format!("cannot read {name}"))?;
        ensure!(!file.metadata()?.is_dir(), "{name} is a folder; name the logs in it");
        ensure!(!file.is_terminal(), "{name} is a terminal; pipe a log into it, or name a file");
        if rereads && !file.metadata()?.is_file() {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file, &mut copy)
                .with_context(|| format!("cannot keep a copy of {name}"))?;
            file = copy;
        }
        let length =
            Some(file.metadata()?).filter(|facts| facts.is_file()).map(|facts| facts.len());
        Ok(Self { name, file, length })
    }

    pub(super) fn lines(&self, progress: &ProgressBar) -> anyhow::Result<Lines> {
        let mut file = self.file.try_clone()?;
        if self.length.is_some() {
            file.rewind()?;
        }
        let mut reader = BufReader::new(progress.wrap_read(file));
        let start = reader.fill_buf().with_context(|| format!("cannot read {}", self.name))?;
        if let Some((_, kind)) = OTHER_KINDS.iter().find(|(magic, _)| start.starts_with(magic)) {
            bail!("{} is {kind}", self.name);
        }
        Ok(match start.starts_with(b"\x1F\x8B") {
            true => Lines::new(&self.name, Box::new(MultiGzDecoder::new(reader))),
            false => Lines::new(&self.name, Box::new(reader)),
        })
    }
}

/// Lines are lent from the buffer that they were read into.
pub(super) struct Lines {
    name: String,
    reader: Box<dyn Read>,
    buffer: Vec<u8>,
    start: usize,
    number: u64,
    follows_return: bool,
}

/// A line with its number, or why it cannot be had.
type Line<'a> = (u64, Result<&'a [u8], &'static str>);

impl Lines {
    pub(super) fn new(name: &str, reader: Box<dyn Read>) -> Self {
        Self {
            name: name.to_owned(),
            reader,
            buffer: Vec::new(),
            start: 0,
            number: 0,
            follows_return: false,
        }
    }

    /// The next that is not blank.
    #[inline]
    pub(super) fn next(&mut self) -> anyhow::Result<Option<Line<'_>>> {
        let mut is_too_long = false;
        let line = loop {
            let Some(length) = memchr::memchr2(b'\n', b'\r', &self.buffer[self.start..]) else {
                if self.buffer.len() - self.start > MAX_LINE_BYTES {
                    (self.start, is_too_long) = (self.buffer.len() - 1, true);
                }
                if !self.read_more()? {
                    return Ok(None);
                }
                continue;
            };
            let line = self.start..self.start + length;
            let ends_with_return = self.buffer[line.end] == b'\r';
            let is_half_an_end = line.is_empty() && self.follows_return && !ends_with_return;
            self.number += u64::from(!is_half_an_end);
            (self.start, self.follows_return) = (line.end + 1, ends_with_return);
            if is_too_long || length > MAX_LINE_BYTES {
                return Ok(Some((self.number, Err("it is longer than 256 KiB"))));
            }
            if !tidied(&self.buffer[line.clone()]).is_empty() {
                break line;
            }
        };
        Ok(Some((self.number, Ok(tidied(&self.buffer[line])))))
    }

    fn read_more(&mut self) -> anyhow::Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let read = self.reader.by_ref().take(BUFFER as u64).read_to_end(&mut self.buffer);
        let read = read.with_context(|| {
            format!("{} is damaged or cut short after line {}", self.name, self.number)
        })?;
        if read == 0 && !self.buffer.is_empty() {
            self.buffer.push(b'\n');
        }
        Ok(!self.buffer.is_empty())
    }
}

/// Files that were joined may each have brought a byte order mark.
#[inline]
fn tidied(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}
