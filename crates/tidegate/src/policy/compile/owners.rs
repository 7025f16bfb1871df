//! `namespaces`: which hosts and domains are whose.

use super::Compiler;
use crate::{
    document::{At, OneOrMany, Problem},
    policy::{
        PolicySpec,
        attributes::{owners::Owners, value::Form},
    },
};

impl Compiler<'_> {
    pub(super) fn owners(&mut self, spec: &PolicySpec) -> Option<Owners> {
        let mut owners = Owners::default();
        let items = |list: &Option<OneOrMany<String>>| {
            list.iter().flat_map(|list| list.items.clone()).collect::<Vec<_>>()
        };
        for (namespace, owned) in &spec.namespaces.as_ref()?.0 {
            let hosts = items(&owned.hosts).into_iter().map(|host| (true, host));
            for (is_host, written) in
                hosts.chain(items(&owned.domains).into_iter().map(|domain| (false, domain)))
            {
                let Some(name) = self.accept(owned_name(&written, is_host)) else { continue };
                let table = if is_host { &mut owners.by_host } else { &mut owners.by_domain };
                if let Some(other) = table
                    .insert(name, namespace.as_str().into())
                    .filter(|other| **other != *namespace.value)
                {
                    self.problems.push(
                        written
                            .problem(format!("`{other}` owns this already"))
                            .fix("give it to one namespace"),
                    );
                }
            }
        }
        Some(owners)
    }
}

fn owned_name(written: &At<String>, is_host: bool) -> Result<Box<str>, Problem> {
    let name =
        if is_host { Form::Host.normalise(written.trim().into()) } else { written.trim().into() };
    let rest =
        name.strip_prefix('*').filter(|rest| is_host && (rest.is_empty() || rest.starts_with('.')));
    let rest = rest.unwrap_or(&name);
    match name.is_empty() || rest.contains('*') || is_host && written.contains(['/', ',', ' ']) {
        true if is_host => Err(written
            .problem("this is not a host")
            .fix("write `shop.example.com`, `*.example.com` or `*`")),
        true => Err(written.problem("a domain is given by its whole name")),
        false => Ok(rest.into()),
    }
}
