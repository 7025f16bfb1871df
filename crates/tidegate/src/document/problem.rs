//! What is wrong with a file, where, and the likely fix.

use std::{
    fmt, io,
    ops::Range,
    path::{Path, PathBuf},
};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// More than this many problems are only counted.
const MAX_SHOWN: usize = 20;

/// One mistake, at one place in a [`Document`](super::Document).
#[derive(Clone, Debug)]
pub struct Problem {
    span: Range<usize>,
    message: String,
    fix: Option<String>,
}

impl Problem {
    /// A problem with these bytes of the document.
    pub fn new(span: Range<usize>, message: impl fmt::Display) -> Self {
        Self { span, message: message.to_string(), fix: None }
    }

    /// Adds what would most likely put it right.
    #[must_use]
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    pub(crate) fn unknown(span: Range<usize>, what: &str, found: &str, known: &[&str]) -> Self {
        let meant = closest(found, known.iter().copied());
        // A table's line that is indented too little puts an API key here, and this goes to logs.
        let is_word = found.len() <= 20
            && found.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let shown = if meant.is_some() || is_word { format!(" `{found}`") } else { String::new() };
        Self::new(span, format!("unknown {what}{shown}")).fix(match meant {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("use one of: {}", known.join(", ")),
        })
    }

    /// One line, `file:line:column: message (fix)`, that quotes nothing around the problem.
    pub(crate) fn summary(&self, path: &Path, text: &str) -> String {
        let (line, column) = position(text, self.span.start);
        format!("{}:{line}:{column}: {self}", path.display()).replace(char::is_control, " ")
    }

    /// Where in the document it starts, in bytes.
    pub fn offset(&self) -> usize {
        self.span.start
    }

    fn render(&self, path: &Path, text: &str) -> String {
        let span =
            text.floor_char_boundary(self.span.start)..text.floor_char_boundary(self.span.end);
        let snippet = Snippet::source(text)
            .path(path.to_string_lossy())
            .annotation(AnnotationKind::Primary.span(span));
        let fix = self.fix.iter().map(|fix| Level::HELP.message(fix));
        let report = Level::ERROR.primary_title(&self.message).element(snippet).elements(fix);
        Renderer::plain().render(&[report])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)?;
        self.fix.iter().try_for_each(|fix| write!(out, " ({fix})"))
    }
}

/// A file that could not be used.
///
/// `Display` gives one line per problem and is safe to log. [`report`](Self::report) also shows
/// the lines themselves, which may hold API keys.
#[derive(Clone, thiserror::Error)]
#[error("{summary}")]
pub struct LoadError {
    summary: String,
    report: String,
    problems: Vec<Problem>,
    pub(crate) files: Vec<PathBuf>,
}

impl LoadError {
    pub(super) fn new(path: &Path, text: &str, mut problems: Vec<Problem>) -> Self {
        problems.sort_by_key(|problem| problem.span.start);
        problems.dedup_by(|one, other| one.span == other.span && one.message == other.message);
        let left_out = problems.len().saturating_sub(MAX_SHOWN);
        let list = |show: fn(&Problem, &Path, &str) -> String, between: &str| {
            let shown = problems.iter().take(MAX_SHOWN).map(|problem| show(problem, path, text));
            let more = (left_out > 0).then(|| format!("and {left_out} more problems"));
            shown.chain(more).collect::<Vec<_>>().join(between)
        };
        Self {
            summary: list(Problem::summary, "\n"),
            report: list(Problem::render, "\n\n"),
            files: vec![path.to_owned()],
            problems: problems.into_iter().take(MAX_SHOWN).collect(),
        }
    }

    /// The same problems, for a document that was generated and that nobody can look at.
    pub(crate) fn without_positions(self) -> Self {
        if self.problems.is_empty() {
            return self;
        }
        let summary = self.problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n");
        Self { report: summary.clone(), summary, files: Vec::new(), ..self }
    }

    pub(super) fn unreadable(path: &Path, error: &io::Error) -> Self {
        Self::unplaced(format!("cannot read {}: {error}", path.display()), vec![path.to_owned()])
    }

    /// An error that belongs to no line.
    pub(crate) fn unplaced(summary: String, files: Vec<PathBuf>) -> Self {
        Self { report: format!("error: {summary}"), summary, problems: Vec::new(), files }
    }

    /// Every problem under its line of the file, for a terminal.
    pub fn report(&self) -> &str {
        &self.report
    }

    /// The first twenty.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// The files that were read or tried. A change to one of them may put things right.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }
}

/// As `Display`, so that `?` in `main` and `unwrap` print something readable.
impl fmt::Debug for LoadError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.summary)
    }
}

pub(super) fn position(text: &str, offset: usize) -> (usize, usize) {
    let before = &text[..text.floor_char_boundary(offset)];
    let line = before.rsplit('\n').next().unwrap_or_default();
    (before.matches('\n').count() + 1, line.chars().count() + 1)
}

/// The known word that `found` is most likely a slip for.
pub(crate) fn closest<'a>(found: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let found = found.to_lowercase();
    let near = |word: &'a str| {
        let allowed = word.len().div_ceil(4);
        let comparable = found.len().abs_diff(word.len()) <= allowed;
        let distance = comparable.then(|| strsim::osa_distance(&found, &word.to_lowercase()))?;
        (distance <= allowed).then_some((distance, word))
    };
    known.filter_map(near).min().map(|(_, word)| word)
}
