//! Checks a [`PolicySpec`] and turns it into a [`Policy`], gathering every problem on the way.

mod attributes;
mod clients;
mod disclosure;
mod flight;
mod limit;
mod matcher;
mod owners;
mod queue;
pub(super) mod resources;
mod sharing;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::PathBuf,
};

use foldhash::HashMap;

use super::{
    Policy, PolicySpec,
    attributes::Attributes,
    limit::Limit,
    matching::{AnyOf, Index},
    spec::LimitSpec,
};
use crate::document::{At, Document, LoadError, OneOrMany, Problem, read_text};
use attributes::Names;
use matcher::Scope;

/// A few characters of a regular expression can stand for megabytes.
const MAX_REGEX_BYTES: usize = 256 << 20;

struct Compiler<'a> {
    document: &'a Document,
    attributes: Attributes,
    names: Names<'a>,
    /// Of the limits, by name.
    positions: HashMap<&'a str, u32>,
    problems: Vec<Problem>,
    warnings: Vec<Problem>,
    secret_wordings: Vec<(String, String)>,
    files: Vec<PathBuf>,
    /// Of all the text that was read.
    digest: DefaultHasher,
    has_jwt: bool,
    regex_bytes_left: usize,
    /// Set for a resource, whose author is not trusted with the server's files or its time.
    compiled: Option<&'a resources::Regexes>,
}

pub(super) fn compile(spec: &PolicySpec, document: &Document) -> Result<Policy, LoadError> {
    let mut compiler = Compiler::new(spec, document, Attributes::default());
    compiler.clients(spec);
    compiler.secrecy(spec);
    let cors_origins = compiler.cors_origins(spec);
    let backend_headers = compiler.backend_headers(spec);
    let deny = compiler.gate(spec.deny.as_ref());
    let allow = compiler.gate(spec.allow.as_ref());
    let owners = compiler.owners(spec);
    let mut limits = compiler.limits(spec);
    let index = Index::new(limits.iter().map(|limit| &limit.selects.matchers[..]));
    limits.extend(compiler.descriptor_limits()?);
    let unread = compiler.check_unread_attributes();

    let Compiler {
        mut secret_wordings,
        positions,
        attributes,
        names,
        problems,
        warnings,
        files,
        digest,
        ..
    } = compiler;
    if !problems.is_empty() {
        let mut error = document.error(problems);
        error.files = files;
        return Err(error);
    }
    tidy_wordings(&mut secret_wordings);
    let summary = |warning: &Problem| warning.summary(document.path(), document.text());
    Ok(Policy {
        index,
        positions: positions.into_iter().map(|(name, at)| (name.to_owned(), at)).collect(),
        descriptor_limits: spec
            .descriptor_limits
            .as_ref()
            .map(|domains| domains.items.iter().map(|domain| domain.value.clone()).collect()),
        secret_captures: names.anywhere.secret_captures(&attributes, None),
        attributes: attributes.into(),
        cors_origins,
        backend_headers,
        deny: deny.into(),
        allow: allow.into(),
        secret_wordings,
        limits: limits.into_iter().map(Into::into).collect(),
        owners: owners.map(Into::into),
        unread: unread.into(),
        caller_attributes: names.from_callers,
        warnings: warnings.iter().take(20).map(summary).collect(),
        files,
        version: digest.finish(),
    })
}

fn tidy_wordings(secret_wordings: &mut Vec<(String, String)>) {
    // One may be the start of another.
    secret_wordings.sort_by_key(|(whole, _)| std::cmp::Reverse(whole.len()));
    secret_wordings.dedup();
}

impl<'a> Compiler<'a> {
    fn new(spec: &'a PolicySpec, document: &'a Document, attributes: Attributes) -> Self {
        let mut compiler = Self {
            document,
            attributes,
            names: Names::new(spec),
            positions: HashMap::default(),
            problems: Vec::new(),
            warnings: Vec::new(),
            secret_wordings: Vec::new(),
            files: vec![document.path().to_owned()],
            digest: DefaultHasher::new(),
            has_jwt: spec.jwt.is_some(),
            regex_bytes_left: MAX_REGEX_BYTES,
            compiled: None,
        };
        document.text().hash(&mut compiler.digest);
        if spec.limits.is_none() && spec.deny.is_none() && spec.namespaces.is_none() {
            let problem = Problem::new(0..0, "the policy has no `limits`");
            compiler
                .problems
                .push(problem.fix("add some, or write `limits: []` to allow everything"));
        }
        compiler
    }

    fn limits(&mut self, spec: &'a PolicySpec) -> Vec<Limit> {
        let specs = spec.limits.as_deref().unwrap_or_default();
        for (position, name) in (0..).zip(specs.iter().map(|limit| &limit.name)) {
            if self.positions.insert(name, position).is_some() {
                let problem =
                    name.problem(format!("there is already a limit named `{}`", &***name));
                self.problems
                    .push(problem.fix("give each limit its own name; counters belong to it"));
            }
        }
        let mut by_stored_name = HashMap::default();
        for limit in specs {
            if let Some(other) = by_stored_name.insert(limit.stored_name(), limit)
                && let Some(formerly) = limit.formerly.as_ref().or(other.formerly.as_ref())
            {
                let problem = formerly.problem(format!(
                    "`{}` and `{}` would share the counters of `{}`",
                    &**other.name,
                    &**limit.name,
                    limit.stored_name()
                ));
                self.problems.push(problem.fix("only one limit can have or have had a name"));
            }
        }
        specs.iter().filter_map(|limit| self.limit(limit)).collect()
    }

    /// The value, or `None` with the problem noted.
    fn accept<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.problems.push(problem)).ok()
    }

    /// The counters for descriptors that bring their own limit. Each holds as much as any of them can
    /// ask for, and a charge is cut down to its descriptor's number.
    fn descriptor_limits(&mut self) -> Result<Vec<Limit>, LoadError> {
        let written = Policy::DESCRIPTOR_PERIODS.map(|seconds| {
            format!(
                "- {{name: descriptor, algorithm: fixed_window, rate: {}/{seconds}s}}\n",
                u32::MAX
            )
        });
        let specs: Vec<At<LimitSpec>> = Document::new("built-in", &written.concat()).parse("")?;
        let apart_from_any_written =
            |limit: Limit| Limit { identity: [&[0], &*limit.identity].concat().into(), ..limit };
        Ok(specs.iter().filter_map(|spec| self.limit(spec)).map(apart_from_any_written).collect())
    }

    fn gate(&mut self, spec: Option<&OneOrMany<super::spec::MatcherSpec>>) -> AnyOf {
        spec.map(|spec| self.exception(spec, &Scope::default())).unwrap_or_default()
    }

    /// Reads a file that the policy names, and remembers that it depends on it.
    fn read_beside<T>(
        &mut self,
        at: &At<T>,
        written: &str,
        max_bytes: u64,
    ) -> Result<String, Problem> {
        if self.compiled.is_some() {
            return Err(at
                .problem("a resource cannot name a file")
                .fix("write the table out as a map"));
        }
        let path = self.document.locate(written);
        let text = read_text(&path, max_bytes).map_err(|error| {
            at.problem(format!("cannot read {}: {error}", path.display()))
                .fix("a relative path starts from the policy's own folder")
        });
        self.files.push(path);
        text.inspect(|text| text.hash(&mut self.digest))
    }
}

fn is_header_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    !name.is_empty() && name.bytes().all(allowed)
}
