//! Reading YAML or JSON so that every error can point at its line.
//!
//! [`Policy::load`](crate::Policy::load) does all this for a policy file. The pieces are public
//! for tools that embed a [`PolicySpec`](crate::policy::PolicySpec) in a file of their own.

mod located;
mod problem;
mod text_or;
mod watch;
#[cfg(target_os = "linux")]
mod writers;

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_saphyr::{Error as YamlError, NonFiniteFloatPolicy, UserMessageFormatter};

pub use located::{At, Entries, OneOrMany, Scalar};
pub(crate) use problem::closest;
pub use problem::{LoadError, Problem};
pub use text_or::TextOr;
pub use watch::{Change, Watch};

/// The largest policy, test file or JWKS.
pub(crate) const MAX_DOCUMENT_BYTES: u64 = 16 << 20;

/// The text of a file, and where it came from.
#[derive(Debug)]
pub struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    /// Text that is already in memory. `path` names it in errors, and the files it refers to are
    /// looked for beside it.
    pub fn new(path: impl Into<PathBuf>, text: &str) -> Self {
        Self { path: path.into(), text: text.trim_start_matches('\u{feff}').to_owned() }
    }

    /// Reads a UTF-8 file of at most 16 MiB.
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        match read_text(path, MAX_DOCUMENT_BYTES) {
            Ok(text) => Ok(Self::new(path, &text)),
            Err(error) => Err(LoadError::unreadable(path, &error)),
        }
    }

    /// A path written in this document, as seen from the working directory.
    pub fn locate(&self, written: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(written)
    }

    /// Parses the whole document. `example` is shown to whoever left it empty.
    pub fn parse<T: DeserializeOwned>(&self, example: &str) -> Result<T, LoadError> {
        let options = serde_saphyr::options! {
            with_snippet: false,
            // One matcher or table may well be used by every limit. What aliases expand to is bounded in any case.
            budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
            strict_booleans: true,
            non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        };
        let problem = match serde_saphyr::from_str_with_options(&self.text, options) {
            Ok(Some(parsed)) => return Ok(parsed),
            Ok(None) => {
                Problem::new(0..0, "the file is empty").fix(format!("start with `{example}`"))
            }
            Err(error) => self.explain(&error),
        };
        Err(self.error(vec![problem]))
    }

    /// An error that shows each problem on its line of this document.
    pub fn error(&self, problems: Vec<Problem>) -> LoadError {
        LoadError::new(&self.path, &self.text, problems)
    }

    /// The line and column of a byte offset, counted from 1.
    pub fn position(&self, offset: usize) -> (usize, usize) {
        problem::position(&self.text, offset)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    fn explain(&self, error: &YamlError) -> Problem {
        use serde_saphyr::MessageFormatter;
        let span = error.location().map_or(0..0, |at| self.bytes_at(&at));
        match error.original_error() {
            YamlError::SerdeUnknownField { field, expected, .. } => {
                if expected[..] == ["regex"] && closest(field, ["regex"].into_iter()).is_none() {
                    return Problem::new(
                        span,
                        "a value to match is text, a list or `{regex: ...}`",
                    )
                    .fix("write a name with a dot, such as `header.x-api-key: ...`");
                }
                if field == "apiVersion" && expected.contains(&"limits") {
                    return Problem::new(span, "this looks like a Kubernetes resource")
                        .fix("give what is under its `spec`, as a file of its own");
                }
                if field == "domain" && expected.contains(&"limits") {
                    return Problem::new(span, "this looks like a file of envoyproxy/ratelimit")
                        .fix("pass `--from envoy`, or run `tidegate import envoy`");
                }
                Problem::unknown(span, "setting", field, expected)
            }
            YamlError::SerdeUnknownVariant { variant, expected, .. } => {
                Problem::unknown(span, "value", variant, expected)
            }
            YamlError::Unexpected { expected, .. } => {
                let wanted = match *expected {
                    "mapping start" => {
                        "a map, with `name: value` entries such as `{ip: 192.0.2.1}`"
                    }
                    "sequence start" => "a list, with a `- ` before each item",
                    "string scalar" => "a single value; put JSON or other text in quotes",
                    other => other,
                };
                Problem::new(span, "this has the wrong shape").fix(format!("here belongs {wanted}"))
            }
            YamlError::SerdeMissingField { field, .. } => {
                Problem::new(span, format!("`{field}` is missing"))
                    .fix(format!("add `{field}: ...`"))
            }
            // The key may be a secret, and this message goes to logs.
            YamlError::DuplicateMappingKey { .. } => {
                Problem::new(span, "this key appears twice").fix("keep one of the two")
            }
            over @ YamlError::Budget { .. } => {
                Problem::new(span, UserMessageFormatter.format_message(over))
                    .fix("move a long list into a CSV table")
            }
            YamlError::MultipleDocuments { .. } => {
                Problem::new(span, "the file holds more than one YAML document")
                    .fix("remove the `---` between them")
            }
            other => {
                let message = UserMessageFormatter.format_message(other);
                let problem = Problem::new(span.clone(), message);
                match self.syntax_hint(span) {
                    Some(hint) => problem.fix(hint),
                    None => problem,
                }
            }
        }
    }

    /// The parser's own errors have a line and a column, but no offset.
    fn bytes_at(&self, location: &serde_saphyr::Location) -> Range<usize> {
        let earlier_lines =
            self.text.split_inclusive('\n').take(location.line().saturating_sub(1) as usize);
        let line_start: usize = earlier_lines.map(str::len).sum();
        let earlier =
            self.text[line_start..].chars().take(location.column().saturating_sub(1) as usize);
        let start = line_start + earlier.map(char::len_utf8).sum::<usize>();
        start..start + located::bytes_of(location).len()
    }

    /// The ways in which a policy most often trips over YAML itself.
    fn syntax_hint(&self, span: Range<usize>) -> Option<&'static str> {
        let (line, _) = self.position(span.start);
        let line = self.text.lines().nth(line - 1)?;
        if line.trim_start_matches(' ').starts_with('\t') {
            Some("indent with spaces, not tabs")
        } else if line.contains(": *") || line.contains("[*") || line.contains(", *") {
            Some("put a pattern that starts with `*` in quotes")
        } else if line.contains('\u{a0}')
            || line.contains(':') && !line.contains(": ") && !line.ends_with(':')
        {
            Some("put an ordinary space after the colon")
        } else if line.contains("/{") {
            Some("put a path that has `{name}` in quotes")
        } else {
            None
        }
    }
}

pub(crate) fn read_text(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(io::Error::other(format!("it is larger than {} MiB", max_bytes >> 20)));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8; save it as UTF-8"))
}
