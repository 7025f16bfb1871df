//! nginx's files as a tree of directives, with every `include` in its place.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};

/// Of blocks and includes together.
const MAX_DEPTH: usize = 64;
const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_DIRECTIVES: usize = 2_000_000;
/// What `nginx -T` writes above each file.
const DUMP_MARK: &str = "# configuration file ";

pub(super) struct Directive {
    pub(super) name: String,
    pub(super) arguments: Vec<String>,
    pub(super) block: Vec<Directive>,
    /// `file:line`
    pub(super) place: String,
}

impl Directive {
    pub(super) fn first(&self) -> &str {
        self.arguments.first().map_or("", String::as_str)
    }

    /// The value of `name=value`.
    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.arguments.iter().find_map(|argument| argument.strip_prefix(name)?.strip_prefix('='))
    }

    pub(super) fn error(&self, problem: &str) -> anyhow::Error {
        anyhow!("{}: `{}` {problem}", self.place, self.name.escape_debug())
    }
}

pub(super) fn named<'a>(
    block: &'a [Directive],
    name: &'a str,
) -> impl Iterator<Item = &'a Directive> {
    block.iter().filter(move |directive| directive.name == name)
}

/// Every directive, at any depth.
pub(super) fn all(block: &[Directive]) -> Vec<&Directive> {
    block
        .iter()
        .flat_map(|directive| std::iter::once(directive).chain(all(&directive.block)))
        .collect()
}

struct Reader {
    /// Relative includes start from the first file's folder.
    folder: PathBuf,
    /// The files of an `nginx -T`. If there are any, none is read from the disk.
    dumped: BTreeMap<PathBuf, String>,
    directives: usize,
    missing: Vec<String>,
}

/// nginx reads bytes, so a comment may be in any encoding.
fn read_text(path: &Path) -> anyhow::Result<String> {
    ensure!(
        !path.is_dir(),
        "{} is a folder; give nginx.conf, which includes the rest",
        path.display()
    );
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length as u64 <= MAX_FILE_BYTES, "{} is larger than 64 MiB", path.display());
    ensure!(!bytes.contains(&0), "{} is not plain text; save it as UTF-8", path.display());
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// The directives, and each include that was not found.
pub(super) fn read(path: &Path) -> anyhow::Result<(Vec<Directive>, Vec<String>)> {
    let whole = read_text(path)?;
    let (mut first, mut dumped) = (None, BTreeMap::new());
    for section in format!("\n{whole}").split(&format!("\n{DUMP_MARK}")).skip(1) {
        let (name, text) = section.split_once('\n').unwrap_or((section, ""));
        if let Some(name) = name.trim_end().strip_suffix(':').filter(|name| name.starts_with('/')) {
            first.get_or_insert_with(|| PathBuf::from(name));
            dumped.insert(name.into(), text.to_owned());
        }
    }
    let path = first.as_deref().unwrap_or(path);
    let text = dumped.get(path).unwrap_or(&whole).clone();
    let folder = path.parent().unwrap_or(Path::new("")).to_owned();
    let mut reader = Reader { folder, dumped, directives: 0, missing: Vec::new() };
    let directives = reader.block(&mut Words { path, rest: &text, line: 1 }, 0, false)?;
    Ok((directives, reader.missing))
}

/// A log's format, from its `log_format` directive, from that directive's quoted strings, or as it is.
pub(crate) fn log_format(written: &str) -> anyhow::Result<String> {
    let (written, mut strings) = (written.trim(), Vec::new());
    let is_directive = written.starts_with("log_format");
    if !is_directive && !written.starts_with('\'') {
        return Ok(written.replace("\\t", "\t"));
    }
    let mut words = Words { path: Path::new("--log-format"), rest: written, line: 1 };
    while let Token::Word(word) = words.next()? {
        strings.push(word);
    }
    let strings = strings.into_iter().skip(if is_directive { 2 } else { 0 });
    Ok(strings.filter(|string| !string.starts_with("escape=")).collect())
}

impl Reader {
    fn block(
        &mut self,
        words: &mut Words<'_>,
        depth: usize,
        is_braced: bool,
    ) -> anyhow::Result<Vec<Directive>> {
        ensure!(
            depth < MAX_DEPTH,
            "{}: blocks or includes nest too deep, or go round in a circle",
            words.place()
        );
        let mut block = Vec::new();
        loop {
            words.skip_blanks();
            let (place, mut arguments) = (words.place(), Vec::new());
            let end = loop {
                match words.next()? {
                    Token::Word(word) => arguments.push(word),
                    Token::End(end) => break end,
                }
            };
            match (end, arguments.is_empty()) {
                (Some('}'), true) if is_braced => return Ok(block),
                (None, true) if !is_braced => return Ok(block),
                (None, true) => bail!("{place}: the file ends before a `}}`"),
                (Some(end), true) => bail!("{place}: unexpected `{end}`"),
                (None | Some('}'), false) => bail!("{place}: this directive has no `;`"),
                _ => {}
            }
            self.directives += 1;
            ensure!(
                self.directives <= MAX_DIRECTIVES,
                "{place}: more than {MAX_DIRECTIVES} directives"
            );
            ensure!(
                !arguments[1..].iter().any(|word| matches!(
                    &**word,
                    "limit_req" | "limit_conn" | "limit_req_zone" | "limit_conn_zone"
                )),
                "{place}: this directive runs on into a limit; is a `;` missing?"
            );
            let mut directive =
                Directive { name: arguments.remove(0), arguments, block: Vec::new(), place };
            if end == Some('{') && directive.name.ends_with("_by_lua_block") {
                words
                    .skip_lua()
                    .with_context(|| format!("{}: the Lua has no end", directive.place))?;
            } else if end == Some('{') {
                directive.block = self.block(words, depth + 1, true)?;
            } else if directive.name == "include" {
                self.include(&directive, depth, &mut block)?;
                continue;
            }
            block.push(directive);
        }
    }

    fn include(
        &mut self,
        directive: &Directive,
        depth: usize,
        block: &mut Vec<Directive>,
    ) -> anyhow::Result<()> {
        let written = directive.first();
        let folder = glob::Pattern::escape(&self.folder.to_string_lossy());
        let pattern = Path::new(&folder).join(written).to_string_lossy().into_owned();
        let options = glob::MatchOptions {
            case_sensitive: true,
            require_literal_separator: true,
            require_literal_leading_dot: true,
        };
        let bad_pattern = |_| directive.error("has a bad pattern");
        let paths: Vec<PathBuf> = if self.dumped.is_empty() {
            glob::glob_with(&pattern, options).map_err(bad_pattern)?.collect::<Result<_, _>>()?
        } else {
            let pattern = glob::Pattern::new(&pattern).map_err(bad_pattern)?;
            self.dumped
                .keys()
                .filter(|path| pattern.matches_path_with(path, options))
                .cloned()
                .collect()
        };
        // An empty folder is usual. One that is not there means that the file was copied without it.
        let has_empty_folder = written.contains(['*', '?', '['])
            && (!self.dumped.is_empty()
                || self.folder.join(written).parent().is_some_and(Path::is_dir));
        let holds_no_limits =
            ["mime.types", "_params", "fastcgi.conf"].iter().any(|end| written.ends_with(end))
                || written.contains("modules");
        if paths.is_empty() && !has_empty_folder && !holds_no_limits {
            self.missing
                .push(format!("{}: whatever is in {written}, which is not there", directive.place));
        }
        for path in &paths {
            let text = match self.dumped.get(path) {
                Some(text) => text.clone(),
                None => read_text(path)?,
            };
            block.extend(self.block(
                &mut Words { path, rest: &text, line: 1 },
                depth + 1,
                false,
            )?);
        }
        Ok(())
    }
}

enum Token {
    Word(String),
    /// `;`, `{`, `}`, or the end of the file.
    End(Option<char>),
}

struct Words<'a> {
    path: &'a Path,
    rest: &'a str,
    line: usize,
}

impl Words<'_> {
    fn place(&self) -> String {
        format!("{}:{}", self.path.display(), self.line)
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn take(&mut self) -> Option<char> {
        let letter = self.peek()?;
        self.rest = &self.rest[letter.len_utf8()..];
        self.line += usize::from(letter == '\n');
        Some(letter)
    }

    fn skip_past(&mut self, end: &str) {
        while !self.rest.starts_with(end) && self.take().is_some() {}
        for _ in end.chars() {
            self.take();
        }
    }

    fn skip_blanks(&mut self) {
        loop {
            match self.peek() {
                Some('#') => self.skip_past("\n"),
                Some(letter) if letter.is_whitespace() => drop(self.take()),
                _ => return,
            }
        }
    }

    fn next(&mut self) -> anyhow::Result<Token> {
        self.skip_blanks();
        let (line, mut word) = (self.line, String::new());
        let quote = match self.peek() {
            None | Some(';' | '{' | '}') => return Ok(Token::End(self.take())),
            Some('"' | '\'') => self.take(),
            _ => None,
        };
        loop {
            let ends_a_bare_word = |letter: char| {
                letter.is_whitespace() || letter == ';' || letter == '{' && !word.ends_with('$')
            };
            if quote.is_none() && self.peek().is_none_or(ends_a_bare_word) {
                return Ok(Token::Word(word));
            }
            match self.take() {
                None => bail!("{}:{line}: this quote is never closed", self.path.display()),
                letter if letter == quote => return Ok(Token::Word(word)),
                Some('\\') => match self.take() {
                    Some(same @ ('"' | '\'' | '\\')) => word.push(same),
                    Some('t') => word.push('\t'),
                    Some('r') => word.push('\r'),
                    Some('n') => word.push('\n'),
                    other => word.extend(std::iter::once('\\').chain(other)),
                },
                Some(letter) => word.push(letter),
            }
        }
    }

    /// To the brace that closes the block. Those in Lua's strings and comments do not count.
    fn skip_lua(&mut self) -> Option<()> {
        let mut open = 1;
        while open > 0 {
            let after_dashes = self.rest.strip_prefix("--").unwrap_or(self.rest);
            let level = after_dashes.strip_prefix('[').and_then(|rest| {
                let signs = rest.trim_start_matches('=');
                signs.starts_with('[').then(|| rest.len() - signs.len())
            });
            if let Some(level) = level {
                self.skip_past(&format!("]{}]", "=".repeat(level)));
            } else if self.rest.starts_with("--") {
                self.skip_past("\n");
            } else {
                match self.take()? {
                    '{' => open += 1,
                    '}' => open -= 1,
                    quote @ ('"' | '\'') => loop {
                        match self.take()? {
                            '\\' => drop(self.take()),
                            letter if letter == quote => break,
                            _ => {}
                        }
                    },
                    _ => {}
                }
            }
        }
        Some(())
    }
}
