//! nginx's choice of location within one server.

use std::cmp::Reverse;

use anyhow::ensure;

use super::{
    choice::{Choice, Tests, regex},
    routes::{MAX_ROUTES, Route},
    scope::{Scope, Use},
    syntax::{Directive, all, named},
};
use crate::draft::{Draft, Value};

struct Location<'a> {
    kind: Kind,
    path: &'a str,
    uses: Vec<Use<'a>>,
    nested: Vec<Location<'a>>,
    block: &'a [Directive],
}

enum Kind {
    Exact,
    Prefix { stops_regexes: bool },
    Regex(Value),
}

/// Whether every request is answered, or sent elsewhere, before any limit is checked.
pub(super) fn returns(block: &[Directive]) -> bool {
    for directive in block {
        let flag = directive.arguments.get(2).map(String::as_str);
        match (&*directive.name, flag) {
            ("return", _) => return true,
            ("rewrite", Some("redirect" | "permanent"))
                if matches!(directive.first(), "^" | "^(.*)$" | "^/(.*)$") =>
            {
                return true;
            }
            ("break", _) | ("rewrite", Some("break" | "last")) => return false,
            _ => {}
        }
    }
    false
}

/// Names the limits that nginx applies only after it has moved a request to another location.
fn name_moves(
    block: &[Directive],
    own: &[Use<'_>],
    level: &[Location<'_>],
    reach: &dyn Fn(&str) -> Vec<String>,
    draft: &mut Draft,
) {
    let zones = |uses: &[Use<'_>]| uses.iter().map(|one| one.zone.to_owned()).collect::<Vec<_>>();
    let in_ifs = named(block, "if").flat_map(|condition| &condition.block);
    for directive @ Directive { name, arguments, place, .. } in block.iter().chain(in_ifs) {
        // nginx checks once, in the first location that has a limit. A rewrite comes before that.
        let (from, target) = match (&**name, &arguments[..]) {
            ("rewrite", [_, target]) => (zones(own), target.clone()),
            ("rewrite", [_, target, flag]) if flag == "last" => (zones(own), target.clone()),
            ("try_files", [.., target]) if own.is_empty() && !target.starts_with('=') => {
                (Vec::new(), target.clone())
            }
            ("error_page", [.., target]) if own.is_empty() && target.starts_with('@') => {
                (Vec::new(), target.clone())
            }
            ("index", _) if reach("/").is_empty() => {
                (Vec::new(), format!("/{}", directive.first().trim_start_matches('/')))
            }
            _ => continue,
        };
        let missed: Vec<String> = reach(target.split(['?', '$']).next().unwrap_or_default())
            .into_iter()
            .filter(|zone| !from.contains(zone))
            .collect();
        if !missed.is_empty() {
            draft.drop_rule(format!(
                "{place}: the zone {} for requests that `{name}` sends to {target}",
                missed.join(", ")
            ));
        } else if name == "rewrite" && !own.is_empty() {
            draft.note(format!("{place}: `rewrite` is not followed. The path that the client sent picks the location."));
        }
    }
    for location in level {
        name_moves(location.block, &location.uses, &location.nested, reach, draft);
    }
}

pub(super) fn of_server<'a>(
    block: &'a [Directive],
    server: &'a str,
    scope: &Scope<'a>,
    draft: &mut Draft,
) -> anyhow::Result<Choice<Route<'a>>> {
    let (locations, own) = (locations(block, scope, draft)?, scope.uses()?);
    let mut choice = Vec::new();
    choose(&locations, &Tests::default(), &own, &[], &mut choice)?;
    let reach = |target: &str| {
        let uses = match named(block, "location")
            .find(|location| location.first() == target && target.starts_with('@'))
        {
            Some(location) if returns(&location.block) => Vec::new(),
            Some(location) => {
                scope.within(&location.block).and_then(|scope| scope.uses()).unwrap_or_default()
            }
            None => choice
                .iter()
                .find(|(tests, _)| tests.hold_for(target))
                .map_or(Vec::new(), |(_, uses)| uses.to_vec()),
        };
        uses.iter().map(|one| one.zone.to_owned()).collect()
    };
    name_moves(block, &own, &locations, &reach, draft);
    if choice.iter().all(|(_, uses)| **uses == own) {
        choice = vec![(Tests::default(), &own)];
    }
    Ok(choice
        .into_iter()
        .map(|(tests, uses)| (tests, Route { server, uses: uses.to_vec() }))
        .collect())
}

fn locations<'a>(
    block: &'a [Directive],
    outer: &Scope<'a>,
    draft: &mut Draft,
) -> anyhow::Result<Vec<Location<'a>>> {
    let mut found = Vec::new();
    for directive @ Directive { block, place, .. } in named(block, "location") {
        let (modifier, path) = match &directive.arguments[..] {
            [modifier, path] => (&**modifier, &**path),
            [joined] => {
                let modifier = ["=", "^~", "~*", "~"]
                    .into_iter()
                    .find(|modifier| joined.starts_with(modifier));
                joined.split_at(modifier.map_or(0, str::len))
            }
            _ => return Err(directive.error("needs a path")),
        };
        let scope = outer.within(block)?;
        let is_internal = path.starts_with('@') || named(block, "internal").next().is_some();
        let has_limits =
            all(block).iter().any(|one| matches!(&*one.name, "limit_req" | "limit_conn"));
        if is_internal && has_limits {
            draft.drop_rule(format!(
                "{place}: the limits of {path}, which only nginx itself can reach"
            ));
        }
        let kind = match modifier {
            _ if path.starts_with('@') => continue,
            "=" => Kind::Exact,
            "" | "^~" => Kind::Prefix { stops_regexes: modifier == "^~" },
            "~" | "~*" => match regex(path, modifier == "~*") {
                Some(regex) => Kind::Regex(regex),
                None => {
                    let words =
                        format!("{place}: the location {path}, as only PCRE reads that expression");
                    if has_limits || !scope.uses()?.is_empty() && !returns(block) {
                        draft.drop_rule(words)
                    } else {
                        draft.note(format!("Left out: {words}."))
                    }
                    continue;
                }
            },
            _ => return Err(directive.error("has an unknown modifier")),
        };
        let mut uses = scope.uses()?;
        if returns(block) && block.iter().any(|own| uses.iter().any(|one| one.place == own.place)) {
            draft.note(format!(
                "{place}: `return` answers before any limit is checked, so {path} has none."
            ));
        }
        uses.retain(|_| !returns(block) && !is_internal);
        found.push(Location { kind, path, uses, block, nested: locations(block, &scope, draft)? });
    }
    Ok(found)
}

/// Lists, for requests that pass `within`, the locations of one level in the order that nginx tries them:
/// an exact one; what is nested in the longest prefix; regular expressions, this level's and then the
/// `outer` levels'; that prefix; and last `own`, the enclosing block.
fn choose<'l, 'a>(
    level: &'l [Location<'a>],
    within: &Tests,
    own: &'l [Use<'a>],
    outer: &[&'l Location<'a>],
    choice: &mut Choice<&'l [Use<'a>]>,
) -> anyhow::Result<()> {
    ensure!(choice.len() <= MAX_ROUTES, "more than {MAX_ROUTES} ways to reach a location");
    let test = |value| Tests::one("exact_path", vec![value]);
    let of_prefix = |location: &Location<'_>| match location.path {
        "/" | "" => within.clone(),
        path if path.contains('*') => {
            test(Value::Regex { regex: format!("^{}", regex::escape(path)) })
        }
        path => test(Value::Pattern(format!("{path}*"))),
    };
    let exact = level
        .iter()
        .filter(|location| matches!(location.kind, Kind::Exact) && !location.path.is_empty());
    choice.extend(exact.map(|location| (test(Value::exactly(location.path)), &location.uses[..])));

    let regexes = level.iter().filter(|location| matches!(location.kind, Kind::Regex(_)));
    let regexes: Vec<_> = regexes.chain(outer.iter().copied()).collect();
    let mut prefixes: Vec<_> =
        level.iter().filter(|location| matches!(location.kind, Kind::Prefix { .. })).collect();
    prefixes.sort_by_key(|location| Reverse(location.path.len()));
    let stops_regexes =
        |location: &Location<'_>| matches!(location.kind, Kind::Prefix { stops_regexes: true });
    let special: Vec<_> = prefixes
        .iter()
        .filter(|one| stops_regexes(one) || !one.nested.is_empty())
        .copied()
        .collect();
    // Plain prefixes can share one list of regular expressions, unless a special one would take their requests.
    let (apart, plain): (Vec<_>, Vec<_>) = prefixes
        .into_iter()
        .partition(|one| special.iter().any(|special| one.path.starts_with(special.path)));
    for location in apart {
        let regexes = if stops_regexes(location) { outer } else { &regexes };
        choose(&location.nested, &of_prefix(location), &location.uses, regexes, choice)?;
        if matches!(location.path, "/" | "") {
            return Ok(());
        }
    }
    for location in regexes {
        choose_in_regex(location, within, choice);
    }
    for location in plain {
        choice.push((of_prefix(location), &location.uses));
        if matches!(location.path, "/" | "") {
            return Ok(());
        }
    }
    choice.push((within.clone(), own));
    Ok(())
}

/// nginx looks only for further regular expressions inside one.
fn choose_in_regex<'l, 'a>(
    location: &'l Location<'a>,
    within: &Tests,
    choice: &mut Choice<&'l [Use<'a>]>,
) {
    if let Kind::Regex(regex) = &location.kind {
        let tests = within.and(&Tests::one("exact_path", vec![regex.clone()]));
        location.nested.iter().for_each(|nested| choose_in_regex(nested, &tests, choice));
        choice.push((tests, &location.uses));
    }
}
