//! Builds matchers, with their values normalised as the requests' will be.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use regex_automata::{meta::Regex, util::syntax};

use super::{Compiler, clients::not_a_network};
use crate::{
    document::{At, OneOrMany, Problem},
    policy::{
        PolicySpec,
        attributes::{Attributes, Capture, Derivation, Read, address::parse_network, value::Form},
        matching::{AnyOf, Condition, Matcher, Pattern, Test, list_some},
        spec::{LimitSpec, MatcherSpec, RegexSpec, TextOr},
    },
};

/// For each NAME, the path patterns near a use of `path.NAME`, nearest first.
#[derive(Default)]
pub(super) struct Scope(BTreeMap<String, Arc<Capture>>);

/// Folding the case of a wide class takes milliseconds, so a resource pays for each byte of source as for this many
/// of memory.
const BYTES_PER_SOURCE_BYTE: usize = 2 << 10;

impl Scope {
    pub(super) fn of_limit(limit: &LimitSpec) -> Self {
        Self::of(limit.selects.iter().flat_map(|list| &list.items))
    }

    pub(super) fn of_policy(spec: &PolicySpec) -> Self {
        let in_limits = spec.limits.iter().flatten().flat_map(|limit| {
            let overrides = limit.overrides.iter().flatten().map(|tier| &tier.selects);
            limit.selects.iter().chain(&limit.except).chain(overrides)
        });
        Self::of(in_limits.chain(&spec.deny).chain(&spec.allow).flat_map(|list| &list.items))
    }

    fn of<'a>(matchers: impl Iterator<Item = &'a At<MatcherSpec>>) -> Self {
        let paths = matchers
            .flat_map(|matcher| &matcher.0)
            .filter(|(name, _)| name.trim().eq_ignore_ascii_case("path"));
        let capturing =
            paths.flat_map(|(_, values)| &values.items).filter_map(|value| match &value.value {
                TextOr::Text(pattern) if pattern.contains('{') => Pattern::path(pattern).ok(),
                _ => None,
            });
        let mut by_name = BTreeMap::<String, Vec<_>>::new();
        for pattern in capturing.map(Arc::new) {
            for name in pattern.captured_names().collect::<BTreeSet<_>>() {
                by_name.entry(name.to_owned()).or_default().push(pattern.clone());
            }
        }
        Self(
            by_name
                .into_iter()
                .map(|(name, patterns)| (name.clone(), Arc::new(Capture { name, patterns })))
                .collect(),
        )
    }

    /// One for each pattern, as a path may match several.
    pub(super) fn secret_captures(
        &self,
        attributes: &Attributes,
        namespace: Option<&str>,
    ) -> Vec<(Option<String>, Capture)> {
        let secret =
            self.0.values().filter(|capture| attributes.hides(&format!("path.{}", capture.name)));
        let each = secret.flat_map(|capture| {
            capture.patterns.iter().map(|pattern| Capture {
                name: capture.name.clone(),
                patterns: vec![pattern.clone()],
            })
        });
        each.map(|capture| (namespace.map(str::to_owned), capture)).collect()
    }

    pub(super) fn capture(&self, name: &str) -> Option<Arc<Capture>> {
        self.0.get(name).cloned()
    }
}

impl Compiler<'_> {
    fn any_of(&mut self, spec: &OneOrMany<MatcherSpec>, scope: &Scope) -> AnyOf {
        AnyOf::new(spec.items.iter().map(|matcher| self.matcher(matcher, scope)).collect())
    }

    /// For `allow`, `deny` and `except`, where `{}` looks like nothing and would mean everything.
    pub(super) fn exception(&mut self, spec: &OneOrMany<MatcherSpec>, scope: &Scope) -> AnyOf {
        for empty in spec.items.iter().filter(|matcher| matcher.0.is_empty()) {
            self.problems.push(
                empty
                    .problem("`{}` holds for every request")
                    .fix("remove it, or say what to match"),
            );
        }
        self.any_of(spec, scope)
    }

    /// For `match`, where having no matcher at all would be read as "every request".
    pub(super) fn selection(&mut self, spec: &OneOrMany<MatcherSpec>, scope: &Scope) -> AnyOf {
        if spec.items.is_empty() {
            let problem = Problem::new(spec.span.clone(), "`match` is empty");
            self.problems.push(problem.fix("say what to match, such as `{path: /login}`"));
        }
        self.any_of(spec, scope)
    }

    fn matcher(&mut self, spec: &At<MatcherSpec>, outer: &Scope) -> Matcher {
        let own = Scope::of([spec].into_iter());
        let condition = |(name, values): &(At<String>, OneOrMany<TextOr<RegexSpec>>)| {
            let captures_itself = self
                .names
                .canonical(name)
                .strip_prefix("path.")
                .and_then(|segment| own.capture(segment))
                .is_some();
            let read = self.read(name, if captures_itself { &own } else { outer });
            let form = self.form_of(&read);
            if values.items.is_empty() {
                let problem =
                    name.problem(format!("`{}` has nothing to be matched against", name.value));
                self.problems.push(problem.fix("give a value, or \"*\" for any value"));
            }
            let mut test = Test { is_path: form == Form::Path, ..Test::default() };
            let mut words = Vec::new();
            for value in &values.items {
                let added = self.add_to_test(&mut test, form, value);
                words.extend(self.accept(added));
            }
            self.check_is_in_table(&read, &test, name);
            let cut = words.iter().map(|word| match word.as_str() {
                "present" => word.clone(),
                _ => self.attributes.of(&read).shown(word).into_owned(),
            });
            let cut = format!("{} is {}", name.value, list_some(cut, " or "));
            let wording = format!("{} is {}", name.value, list_some(words.iter().cloned(), " or "));
            self.secret_wordings.extend((cut != wording).then(|| (wording.clone(), cut)));
            Condition { read, test, wording, values: words.into() }
        };
        Matcher(spec.0.iter().map(condition).collect())
    }

    /// A table may lack a value for now, so only a near miss is worth a warning.
    fn check_is_in_table(&mut self, read: &Read, test: &Test, at: &At<String>) {
        let Derivation::Defined { table: Some(table), default, .. } =
            &self.attributes.list[read.position].derivation
        else {
            return;
        };
        let values = || table.values().take(1_000).chain(default.as_deref());
        for wanted in
            test.exact.iter().take(10).filter(|wanted| values().all(|value| value != &***wanted))
        {
            if let Some(meant) = values().find(|value| value.eq_ignore_ascii_case(wanted)) {
                let warning =
                    at.problem(format!("the table of `{}` never gives `{wanted}`", at.value));
                self.warnings.push(warning.fix(format!("did you mean `{meant}`?")));
            }
        }
    }

    fn regex(&mut self, written: &At<String>, form: Form) -> Result<Regex, Problem> {
        let too_large = || {
            let fix =
                "a repeated `\\w` or `\\d` covers every script; write `[A-Za-z0-9_]` or `[0-9]`";
            written.problem("the regular expressions take too much memory").fix(fix)
        };
        let for_source =
            if self.compiled.is_some() { written.len() * BYTES_PER_SOURCE_BYTE } else { 0 };
        self.regex_bytes_left = self.regex_bytes_left.saturating_sub(for_source);
        if self.regex_bytes_left == 0 {
            return Err(too_large());
        }
        let source = (written.value.clone(), form.ignores_case());
        let known = self.compiled.and_then(|compiled| compiled.lock().get(&source).cloned());
        // A decoded `%0A` must not get a path past `.*`.
        let syntax =
            syntax::Config::new().case_insensitive(form.ignores_case()).dot_matches_new_line(true);
        let built = known
            .map_or_else(|| Regex::builder().syntax(syntax).build(written).map_err(Box::new), Ok)
            .map_err(|error| {
                let Some(error) = error.syntax_error().map(ToString::to_string) else {
                    self.regex_bytes_left = 0;
                    return too_large();
                };
                let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                written.problem(format!("this is not a regular expression: {cause}"))
            })?;
        self.regex_bytes_left = self.regex_bytes_left.saturating_sub(built.memory_usage());
        self.compiled
            .iter()
            .for_each(|compiled| drop(compiled.lock().insert(source.clone(), built.clone())));
        Ok(built)
    }

    /// Returns the value in words.
    fn add_to_test(
        &mut self,
        test: &mut Test,
        form: Form,
        value: &At<TextOr<RegexSpec>>,
    ) -> Result<String, Problem> {
        let text = match &value.value {
            TextOr::Text(text) => text,
            // On its way here `0123` has become 83, and `no` false.
            TextOr::Retyped if self.compiled.is_some() => {
                return Err(value
                    .problem("Kubernetes changes a value that looks like a number or a boolean")
                    .fix("put it in quotes"));
            }
            TextOr::Retyped => self.document.text().get(value.span.clone()).unwrap_or_default(),
            TextOr::Map(RegexSpec { regex }) => {
                test.regexes.push(self.regex(regex, form)?);
                return Ok(format!("matched by /{}/", regex.value));
            }
        };

        match form {
            _ if text.is_empty() => {
                let problem =
                    value.problem("an empty value counts as absent, so this never matches");
                return Err(problem.fix("to pick requests without it, use `except` with \"*\""));
            }
            _ if text == "*" => {
                test.any_value = true;
                return Ok("present".to_owned());
            }
            _ if form.ignores_case() && (text.starts_with('^') || text.contains("/.*")) => {
                return Err(value
                    .problem("this looks like a regular expression")
                    .fix(format!("write `{{regex: '{text}'}}`, or use a plain `*`")));
            }
            Form::Path if text.contains("/:") => {
                return Err(value
                    .problem("`:name` would match only itself")
                    .fix("write a segment as `{name}`, or a real colon as `%3A`"));
            }
            Form::Method if text.contains([',', '|', ' ']) => {
                return Err(value
                    .problem("this is not one method")
                    .fix("write several as a list, such as `[GET, POST]`"));
            }
            Form::Host if text.contains(['/', ',', ' ']) => {
                return Err(value
                    .problem("this is not a host")
                    .fix("write the name alone, such as `api.example.com`"));
            }
            Form::Path if text.contains('?') => {
                return Err(value
                    .problem("`path` has no query in it")
                    .fix("match `query.NAME` as well"));
            }
            Form::Path if !text.starts_with(['/', '*']) => {
                return Err(value
                    .problem("a path starts with a slash")
                    .fix(format!("write `/{text}`")));
            }
            Form::Path if text.contains(['*', '{', '}']) => {
                test.patterns.push(Pattern::path(text).map_err(|cause| value.problem(cause))?);
            }
            _ if text.contains('*') => {
                test.patterns.push(Pattern::text(&form.normalise(text.into())))
            }
            _ => {
                match parse_network(text).filter(|_| form.may_be_ip()) {
                    Some(network) => *test.networks.entry(network) = (),
                    None if form == Form::Ip => return Err(not_a_network(value, text)),
                    None => {}
                }
                if form != Form::Ip {
                    test.exact.insert(form.normalise(text.into()).into());
                }
                if form.may_be_ip() && text.contains('/') {
                    return Ok(format!("in {text}"));
                }
            }
        }
        Ok(text.to_owned())
    }
}
