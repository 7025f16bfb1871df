//! A log of JSON lines, on a standard stream or in a file.

use std::{
    convert::Infallible,
    fs::OpenOptions,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    time::SystemTime,
};

use anyhow::Context;
use serde::Serialize;

#[derive(Clone)]
pub(crate) enum JsonLines {
    Off,
    Stdout,
    Stderr,
    File(PathBuf),
}

impl std::str::FromStr for JsonLines {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "off" => Self::Off,
            "stdout" | "-" => Self::Stdout,
            "stderr" => Self::Stderr,
            path => Self::File(path.into()),
        })
    }
}

impl JsonLines {
    /// Fails now, and not at the first line, if its file cannot be written.
    pub(crate) fn checked(self, flag: &str) -> anyhow::Result<Self> {
        if let Self::File(_) = self {
            self.append(b"").with_context(|| format!("cannot write to the file of {flag}"))?;
        }
        Ok(self)
    }

    pub(crate) fn write(&self, lines: &[impl Serialize]) -> io::Result<()> {
        let mut text = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut text, line)?;
            text.push(b'\n');
        }
        if text.is_empty() { Ok(()) } else { self.append(&text) }
    }

    /// A file is opened each time, so that it can be rotated by renaming it.
    fn append(&self, text: &[u8]) -> io::Result<()> {
        match self {
            Self::Off => Ok(()),
            Self::Stdout => io::stdout().write_all(text),
            Self::Stderr => io::stderr().write_all(text),
            Self::File(path) => {
                OpenOptions::new().append(true).create(true).mode(0o640).open(path)?.write_all(text)
            }
        }
    }
}

pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}
