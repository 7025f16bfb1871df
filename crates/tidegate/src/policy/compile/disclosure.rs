//! The settings that say who may see what: `secret`, `public`, `cors_origins` and `backend_headers`.

use super::{Compiler, matcher::Scope};
use crate::policy::{
    PolicySpec,
    attributes::{Read, Secrecy},
    matching::Pattern,
};

/// Tidegate and the gateways tell each other things in the headers of these names.
const TAKEN_HEADERS: [&str; 6] = ["request", "settle", "status", "ticket", "timeout", "token"];

impl Compiler<'_> {
    /// This runs before any attribute is read, because each is marked as it is added.
    pub(super) fn secrecy(&mut self, spec: &PolicySpec) {
        for (list, secrecy) in [(&spec.secret, Secrecy::Secret), (&spec.public, Secrecy::Public)] {
            for written in list.iter().flat_map(|list| &list.items) {
                let name = self.names.canonical(written).into_owned();
                let earlier = self.attributes.declared.insert(name, secrecy);
                if earlier.is_some_and(|earlier| earlier != secrecy) {
                    let problem = written.problem("this attribute is both `secret` and `public`");
                    self.problems.push(problem.fix("keep it in one of the two lists"));
                }
            }
        }
    }

    /// Each header's name in lower case, with its attribute.
    pub(super) fn backend_headers(&mut self, spec: &PolicySpec) -> Vec<(String, Read)> {
        let mut headers = Vec::<(String, Read)>::new();
        for written in spec.backend_headers.iter().flat_map(|list| &list.items) {
            let name = written.trim().to_ascii_lowercase();
            let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
            let header = format!("x-tidegate-{name}");
            if TAKEN_HEADERS.contains(&&*name) || headers.iter().any(|(other, _)| *other == header)
            {
                let problem = written.problem(format!("the header `{header}` is in use already"));
                self.problems
                    .push(problem.fix("derive an attribute of another name from this one"));
            }
            headers.push((header, self.read(written, &Scope::default())));
        }
        headers
    }

    pub(super) fn cors_origins(&mut self, spec: &PolicySpec) -> Vec<Pattern> {
        let mut patterns = Vec::new();
        for written in spec.cors_origins.iter().flat_map(|list| &list.items) {
            let origin = written.trim().trim_end_matches('/').to_ascii_lowercase();
            let (scheme, host) = origin.split_once("://").unwrap_or_default();
            // A `*` anywhere but before a dot would cover other people's sites.
            let fixed_part = host.strip_prefix("*.").unwrap_or(host);
            if fixed_part.is_empty() || fixed_part.contains(['*', '/']) || scheme.contains('*') {
                let fix = "write one like `https://app.example.com` or `https://*.example.com`";
                self.problems.push(written.problem("this is not an origin").fix(fix));
            }
            patterns.push(Pattern::text(&origin));
        }
        patterns
    }
}
