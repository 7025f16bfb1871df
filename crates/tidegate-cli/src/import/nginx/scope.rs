//! The limiting directives in force in one block, its own or inherited.

use super::syntax::{Directive, named};
use crate::draft::Amounts;

/// One `limit_req` or `limit_conn`, with the settings that go with it.
#[derive(Clone, PartialEq)]
pub(super) struct Use<'a> {
    pub(super) zone: &'a str,
    pub(super) amounts: Amounts,
    pub(super) status: u16,
    pub(super) is_dry_run: bool,
    pub(super) place: &'a str,
}

#[derive(Clone, Default)]
pub(super) struct Scope<'a> {
    /// For `limit_req`, then `limit_conn`.
    kinds: [Kind<'a>; 2],
}

#[derive(Clone, Default)]
struct Kind<'a> {
    directives: Vec<&'a Directive>,
    status: Option<u16>,
    is_dry_run: bool,
}

impl<'a> Scope<'a> {
    /// A block that has any `limit_req` of its own inherits none, and likewise `limit_conn`.
    pub(super) fn within(&self, block: &'a [Directive]) -> anyhow::Result<Self> {
        let mut scope = self.clone();
        for (kind, name) in scope.kinds.iter_mut().zip(["limit_req", "limit_conn"]) {
            if named(block, name).next().is_some() {
                kind.directives = named(block, name).collect();
            }
            for directive in block {
                match directive.name.strip_prefix(name) {
                    Some("_status") => {
                        let status = directive
                            .first()
                            .parse()
                            .ok()
                            .filter(|status| (400..600).contains(status));
                        kind.status =
                            Some(status.ok_or_else(|| {
                                directive.error("needs a status from 400 to 599")
                            })?);
                    }
                    Some("_dry_run") => {
                        kind.is_dry_run = directive.first().eq_ignore_ascii_case("on")
                    }
                    _ => {}
                }
            }
        }
        Ok(scope)
    }

    pub(super) fn uses(&self) -> anyhow::Result<Vec<Use<'a>>> {
        let each = self
            .kinds
            .iter()
            .flat_map(|kind| kind.directives.iter().map(move |directive| (kind, *directive)));
        each.map(|(kind, directive)| {
            let (zone, amounts) = read(directive)?;
            let status = kind.status.unwrap_or(503);
            Ok(Use { zone, amounts, status, is_dry_run: kind.is_dry_run, place: &directive.place })
        })
        .collect()
    }
}

fn read(directive: &Directive) -> anyhow::Result<(&str, Amounts)> {
    let number = |text: &str| {
        text.parse::<u32>().map(u64::from).map_err(|_| directive.error("has a bad number"))
    };
    if directive.name == "limit_conn" {
        let [zone, most] = &directive.arguments[..] else {
            return Err(directive.error("needs a zone and a number"));
        };
        return Ok((zone, Amounts { concurrency: Some(number(most)?), ..Amounts::default() }));
    }
    let is_known = |word: &String| {
        word == "nodelay"
            || ["zone=", "burst=", "delay="].iter().any(|start| word.starts_with(start))
    };
    if !directive.arguments.iter().all(is_known) {
        return Err(
            directive.error("takes only zone=, burst=, delay= and nodelay; is a `;` missing?")
        );
    }
    let zone = directive.parameter("zone").ok_or_else(|| directive.error("has no zone="))?;
    let burst = directive.parameter("burst").map_or(Ok(0), number)?;
    let at_once = match directive.arguments.iter().any(|word| word == "nodelay") {
        true => burst,
        false => directive.parameter("delay").map_or(Ok(0), number)?.min(burst),
    };
    // nginx counts the excess over one request.
    let queue = Some(burst - at_once).filter(|&queue| queue > 0);
    Ok((zone, Amounts { burst: Some(at_once + 1), queue, concurrency: None }))
}
