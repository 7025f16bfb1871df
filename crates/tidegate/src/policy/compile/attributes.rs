//! Resolves attribute names to positions, and builds the attributes a policy defines.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;

use super::{Compiler, clients::not_a_network, is_header_name, matcher::Scope};
use crate::{
    document::{At, Entries, Problem, Scalar, closest},
    policy::{
        PolicySpec,
        attributes::{
            Attribute, Capture, Derivation, Read,
            address::parse_network,
            table::{HOW_TO_EMPTY, Table},
            value::Form,
        },
        spec::{AttributeSpec, TextOr},
    },
    request::names::{self, FAMILIES, RESERVED},
};

const MAX_TABLE_BYTES: u64 = 256 << 20;
/// How long a chain of attributes derived from attributes may be.
const MAX_DEPTH: usize = 32;

/// What the names in a policy stand for.
pub(super) struct Names<'a> {
    spec: &'a PolicySpec,
    pub(super) defined: HashMap<&'a str, &'a AttributeSpec>,
    pub(super) positions: HashMap<String, usize>,
    /// The definitions being built, outermost first.
    under_way: Vec<String>,
    /// Captures from any pattern in the policy, for uses that have no pattern of their own.
    pub(super) anywhere: Scope,
    /// Names that nothing derives, so that only a caller can give them.
    pub(super) from_callers: Vec<String>,
}

impl<'a> Names<'a> {
    pub(super) fn new(spec: &'a PolicySpec) -> Self {
        Self {
            spec,
            defined: definitions(spec)
                .map(|(name, definition)| (name.as_str(), definition))
                .collect(),
            positions: HashMap::default(),
            under_way: Vec::new(),
            anywhere: Scope::of_policy(spec),
            from_callers: Vec::new(),
        }
    }

    /// The name that was meant, if this is a built-in or defined one in another letter case.
    pub(super) fn canonical<'n>(&self, written: &'n str) -> Cow<'n, str> {
        let written = written.trim();
        if self.defined.contains_key(written) {
            return written.into();
        }
        let name = names::canonical(written.into());
        let mut defined = definitions(self.spec).map(|(defined, _)| defined.as_str());
        match defined.find(|defined| defined.eq_ignore_ascii_case(&name)) {
            Some(defined) if !RESERVED.contains(&&*name) && !self.is_under_way(defined) => {
                defined.to_owned().into()
            }
            _ => name,
        }
    }

    fn is_under_way(&self, name: &str) -> bool {
        self.under_way.iter().any(|outer| outer == name)
    }
}

fn definitions(spec: &PolicySpec) -> impl Iterator<Item = &(At<String>, AttributeSpec)> {
    spec.attributes.iter().flat_map(|entries| &entries.0)
}

fn family(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').filter(|(family, _)| FAMILIES.contains(family))
}

impl Compiler<'_> {
    pub(super) fn read(&mut self, written: &At<String>, scope: &Scope) -> Read {
        let name = self.names.canonical(written);
        let position = match self.names.positions.get(&*name) {
            Some(&position) => position,
            None => {
                let (form, derivation) = self.derivation(written, &name);
                let position = self.attributes.add(&name, form, derivation);
                self.names.positions.insert(name.to_string(), position);
                position
            }
        };
        let capture =
            name.strip_prefix("path.").and_then(|segment| self.capture(written, segment, scope));
        Read { position, capture }
    }

    pub(super) fn form_of(&self, read: &Read) -> Form {
        self.attributes.list[read.position].form
    }

    /// Whether a client can change an attribute and still have the same key. What the caller names,
    /// or a token's issuer signs, is not the client's to change.
    pub(super) fn client_can_vary(&self, read: &Read, key: &[Read]) -> bool {
        let mut varies = Vec::new();
        for (position, Attribute { name, derivation, .. }) in
            self.attributes.list[..=read.position].iter().enumerate()
        {
            varies.push(match derivation {
                _ if key.iter().any(|part| part.position == position) => false,
                Derivation::Defined { from, .. } => {
                    from.iter().any(|source| varies[source.position])
                }
                Derivation::Claim(_) => false,
                Derivation::ExactPath | Derivation::Bearer => true,
                _ => RESERVED.contains(&name.as_str()) || family(name).is_some(),
            });
        }
        varies[read.position]
    }

    /// Definitions that nothing reads are checked too, but cost a request nothing.
    pub(super) fn check_unread_attributes(&mut self) -> Vec<Attribute> {
        let (read, from_callers) = (self.attributes.list.len(), self.names.from_callers.len());
        for (name, _) in definitions(self.names.spec) {
            if RESERVED.contains(&name.as_str()) || family(name).is_some() {
                let problem = name.problem(format!("`{}` is a built-in attribute", name.value));
                self.problems.push(problem.fix("give yours another name"));
            }
            self.read(name, &Scope::default());
        }
        self.names.from_callers.truncate(from_callers);
        self.attributes.list.split_off(read)
    }

    fn capture(&mut self, at: &At<String>, segment: &str, scope: &Scope) -> Option<Arc<Capture>> {
        self.attributes.reads_path = true;
        let capture = scope.capture(segment).or_else(|| self.names.anywhere.capture(segment));
        if capture.is_none() {
            let problem = at.problem(format!("no path pattern captures `{{{segment}}}`"));
            self.problems
                .push(problem.fix(format!("match a path like \"/users/{{{segment}}}/*\"")));
        }
        capture
    }

    fn derivation(&mut self, at: &At<String>, name: &str) -> (Form, Derivation) {
        let text = |derivation| (Form::Text, derivation);
        match (name, family(name)) {
            ("ip", _) => (Form::Ip, Derivation::ClientAddress),
            ("method", _) => (Form::Method, Derivation::Nowhere),
            ("host", _) => (Form::Host, Derivation::Nowhere),
            ("path", _) => {
                self.attributes.reads_path = true;
                (Form::Path, Derivation::Path)
            }
            ("header.authorization", _) => (Form::Authorization, Derivation::Nowhere),
            ("", _) | (_, Some((_, ""))) => {
                self.problems.push(
                    at.problem("the attribute has no name")
                        .fix("write one like `ip` or `header.x-api-key`"),
                );
                text(Derivation::Nowhere)
            }
            (_, Some(("header", header))) if !is_header_name(header) => {
                self.problems.push(
                    at.problem(format!("`{header}` is not a header name"))
                        .fix("write one like `header.x-api-key`"),
                );
                text(Derivation::Nowhere)
            }
            (_, Some(("query", field))) => text(Derivation::Query(field.to_owned())),
            (_, Some(("cookie", cookie))) => text(Derivation::Cookie(cookie.to_owned())),
            (_, Some(("jwt", claim))) => {
                if !self.has_jwt {
                    let warning = at.problem(format!(
                        "no token can give `{name}`, as the policy has no `jwt` section"
                    ));
                    self.warnings
                        .push(warning.fix("add `jwt: {secret_env: ...}` or `jwt: {jwks: ...}`"));
                    self.names.from_callers.push(name.to_owned());
                }
                let form = if ["scope", "scp"].contains(&claim) { Form::Words } else { Form::Text };
                (form, Derivation::Claim(claim.to_owned()))
            }
            (_, Some(_)) => text(Derivation::Nowhere),
            (_, None) => match self.names.defined.get(name) {
                Some(definition) => self.defined(at, name, definition),
                None if name == "exact_path" => text(Derivation::ExactPath),
                None if name == "bearer" => text(Derivation::Bearer),
                None => {
                    self.left_to_callers(at, name);
                    text(Derivation::Nowhere)
                }
            },
        }
    }

    /// A caller may name anything, so a likely typo can only be a warning.
    fn left_to_callers(&mut self, at: &At<String>, name: &str) {
        if name.contains([',', ' ']) {
            let problem = at.problem(format!("`{name}` is not one attribute"));
            return self
                .problems
                .push(problem.fix("write several as a list, such as `[user, ip]`"));
        }
        // An input method left on full width, or the end of a sentence that was copied with it.
        let narrow = |letter| match letter {
            '！'..='～' => char::from((u32::from(letter) - 0xFEE0) as u8),
            _ => letter,
        };
        let tidied: String = name.trim_end_matches(['.', ';', ':']).chars().map(narrow).collect();
        let meant = match name.split_once('.') {
            _ if tidied != name && !tidied.is_empty() => Some(tidied),
            Some((family, rest)) => {
                closest(family, FAMILIES.into_iter()).map(|family| format!("{family}.{rest}"))
            }
            None => {
                let others = self
                    .names
                    .defined
                    .keys()
                    .copied()
                    .filter(|other| !self.names.is_under_way(other));
                // Any short name is close to `ip`.
                let plain = RESERVED.into_iter().filter(|plain| *plain != "ip");
                closest(name, plain.chain(others)).filter(|_| name != "cost").map(str::to_owned)
            }
        };
        if let Some(meant) = meant {
            let warning = at.problem(format!("nothing in the policy gives `{name}`"));
            self.warnings.push(warning.fix(format!("did you mean `{meant}`?")));
        }
        self.names.from_callers.push(name.to_owned());
    }

    fn defined(&mut self, at: &At<String>, name: &str, spec: &AttributeSpec) -> (Form, Derivation) {
        if self.names.is_under_way(name) || self.names.under_way.len() == MAX_DEPTH {
            let chain = self.names.under_way.join(" from ");
            let problem = at.problem(format!(
                "attributes go round in a circle, or too deep: {chain} from {name}"
            ));
            self.problems.push(problem.fix("derive one of them from something else"));
            return (Form::Text, Derivation::Nowhere);
        }
        self.names.under_way.push(name.to_owned());
        let from: Vec<Read> =
            spec.from.items.iter().map(|source| self.read(source, &Scope::default())).collect();
        self.names.under_way.pop();

        let forms: Vec<Form> = from.iter().map(|read| self.form_of(read)).collect();
        let source_form = match forms[..] {
            [] => {
                self.problems.push(
                    Problem::new(spec.from.span.clone(), "`from` is empty")
                        .fix("name an attribute"),
                );
                Form::Text
            }
            [first, ref rest @ ..] if rest.iter().all(|form| *form == first) => first,
            _ if forms.iter().any(|form| form.may_be_ip()) => Form::TextOrIp,
            _ => Form::Text,
        };
        let mut headings = vec![name];
        headings.extend(spec.from.items.iter().map(|source| source.as_str()));
        let table = spec.table.as_ref().and_then(|table| {
            let table = self.table(table, source_form, &headings);
            let mut table = self.accept(table)?;
            table.holds_bearer_tokens = forms.contains(&Form::Authorization);
            Some(table)
        });
        let form = match source_form {
            _ if spec.table.is_some() => Form::Text,
            Form::Ip if spec.default.is_some() => Form::TextOrIp,
            form => form,
        };
        let default = spec.default.as_deref().map(|default| form.normalise(default.into()).into());
        (form, Derivation::Defined { from, table: table.map(Arc::new), default })
    }

    fn table(
        &mut self,
        spec: &At<TextOr<Entries<Scalar>>>,
        form: Form,
        headings: &[&str],
    ) -> Result<Table, Problem> {
        match &spec.value {
            TextOr::Retyped => Err(spec
                .problem("this is not a table")
                .fix("write a map, or the path of a CSV file")),
            TextOr::Text(path) => {
                let text = self.read_beside(spec, path, MAX_TABLE_BYTES)?;
                let table = Table::from_csv(&text, form, headings)
                    .map_err(|error| spec.problem(format!("{path}: {error}")))?;
                if table.lacks_rows {
                    let problem = spec.problem(format!("{path} has a header and no rows"));
                    self.warnings.push(problem.fix(HOW_TO_EMPTY));
                }
                Ok(table)
            }
            TextOr::Map(entries) => {
                let mut table = Table::default();
                for (key, value) in &entries.0 {
                    if form == Form::Ip && parse_network(key).is_none() {
                        return Err(not_a_network(key, key));
                    }
                    let conflict = |_| {
                        key.problem("this is another spelling of an earlier key")
                            .fix("keep one of the two")
                    };
                    table.insert(form, key, value).map_err(conflict)?;
                }
                Ok(table)
            }
        }
    }
}
