//! nginx's choice of server and location, and the limits that each has.

use std::{cmp::Reverse, collections::HashMap};

use anyhow::ensure;

use super::{
    choice::{Choice, Tests, regex},
    scope::{Scope, Use},
    syntax::{Directive, all, named},
};
use crate::draft::{Draft, Value};

pub(super) const MAX_ROUTES: usize = 20_000;

#[derive(Clone, Default)]
pub(super) struct Route<'a> {
    /// `$server_name`
    pub(super) server: &'a str,
    pub(super) uses: Vec<Use<'a>>,
}

struct Location<'a> {
    kind: Kind,
    path: &'a str,
    uses: Vec<Use<'a>>,
    nested: Vec<Location<'a>>,
}

enum Kind {
    Exact,
    Prefix { stops_regexes: bool },
    Regex(Value),
}

struct Server<'a> {
    directive: &'a Directive,
    names: Vec<String>,
    routes: Choice<Route<'a>>,
    /// It answers everything with `return`, as one that redirects to HTTPS does.
    only_returns: bool,
}

/// `return` runs before any limit does.
fn returns(block: &[Directive]) -> bool {
    named(block, "return").next().is_some()
}

fn has_limits(block: &[Directive]) -> bool {
    all(block).iter().any(|directive| matches!(&*directive.name, "limit_req" | "limit_conn"))
}

fn ports(server: &Directive) -> Vec<u16> {
    let port = |listen: &Directive| listen.first().rsplit(':').next()?.parse().ok();
    let ports: Vec<u16> =
        named(&server.block, "listen").map(|listen| port(listen).unwrap_or(80)).collect();
    if ports.is_empty() { vec![80] } else { ports }
}

/// Where every request ends up. A file with no `server` is taken as the inside of one.
pub(super) fn of_http<'a>(
    http: &'a [Directive],
    port: Option<u16>,
    draft: &mut Draft,
) -> anyhow::Result<Choice<Route<'a>>> {
    let scope = Scope::default().within(http)?;
    if named(http, "server").next().is_none() {
        return of_server(http, "", &scope, draft);
    }
    let mut servers = Vec::new();
    for directive in
        named(http, "server").filter(|server| port.is_none_or(|port| ports(server).contains(&port)))
    {
        let names = || named(&directive.block, "server_name").flat_map(|names| &names.arguments);
        let first = names().next().map_or("", |name| name.trim_start_matches('.'));
        let only_returns = returns(&directive.block);
        let routes = match only_returns {
            true => vec![Default::default()],
            false => of_server(&directive.block, first, &scope.within(&directive.block)?, draft)?,
        };
        let folded =
            |name: &String| if name.starts_with('~') { name.clone() } else { name.to_lowercase() };
        servers.push(Server {
            directive,
            names: names().map(folded).collect(),
            routes,
            only_returns,
        });
    }
    ensure!(!servers.is_empty(), "no server listens on port {}", port.unwrap_or(80));

    let mut choice = Vec::new();
    for (host, server) in by_host(&servers, draft) {
        choice.extend(server.routes.iter().map(|(path, route)| (host.and(path), route.clone())));
        ensure!(
            choice.len() <= MAX_ROUTES,
            "more than {MAX_ROUTES} locations; import one --port at a time"
        );
    }
    Ok(choice)
}

/// Exact names, then the longest leading wildcard, the longest trailing one, regular expressions, and
/// the default server.
fn by_host<'s, 'a>(servers: &'s [Server<'a>], draft: &mut Draft) -> Choice<&'s Server<'a>> {
    let is_limited =
        |server: &Server<'_>| server.routes.iter().any(|(_, route)| !route.uses.is_empty());
    // A policy cannot see the port. Of servers on several, the one that has limits stands for all.
    let settle = |what: &str, rivals: &[usize], draft: &mut Draft| {
        let on_own_port = |&(nth, &at): &(usize, &usize)| {
            let is_taken = |port| {
                rivals[..nth].iter().any(|&other| ports(servers[other].directive).contains(port))
            };
            !ports(servers[at].directive).iter().all(is_taken)
        };
        let mut heard: Vec<usize> =
            rivals.iter().enumerate().filter(on_own_port).map(|(_, &at)| at).collect();
        heard.sort_by_key(|&at| (!is_limited(&servers[at]), servers[at].only_returns));
        let (winner, losers) = heard.split_first()?;
        for loser in losers.iter().map(|&at| &servers[at]).filter(|loser| !loser.only_returns) {
            let (place, other) = (&loser.directive.place, &servers[*winner].directive.place);
            let words = format!(
                "{place}: this server, for {what}: only the port tells it from {other}. Use --port."
            );
            if is_limited(loser) {
                draft.drop_rule(words);
            } else if is_limited(&servers[*winner]) {
                draft.note(format!("The other's limits hold for {words}"));
            }
        }
        Some(*winner)
    };

    let (mut names, mut holders) = (Vec::new(), HashMap::<String, Vec<usize>>::new());
    for (at, server) in servers.iter().enumerate() {
        for name in server.names.iter().filter(|name| !matches!(name.as_str(), "" | "_")) {
            let both = name.strip_prefix('.').map(|bare| vec![bare.to_owned(), format!("*{name}")]);
            for name in both.unwrap_or(vec![name.clone()]) {
                names.extend((!holders.contains_key(&name)).then(|| name.clone()));
                holders.entry(name).or_default().push(at);
            }
        }
    }
    names.sort_by_key(|name| match name {
        _ if name.starts_with('~') => (3, Reverse(0)),
        _ if name.starts_with('*') => (1, Reverse(name.len())),
        _ if name.ends_with('*') => (2, Reverse(name.len())),
        _ => (0, Reverse(0)),
    });
    let mut hosts = Vec::<(Vec<Value>, usize)>::new();
    for name in &names {
        let Some(at) = settle(name, &holders[name], draft) else { continue };
        let value = match name.strip_prefix('~') {
            Some(written) => regex(written, false),
            None => {
                (!name.contains(['/', ',', ' ', '^', '$'])).then(|| Value::Pattern(name.clone()))
            }
        };
        match (value, hosts.last_mut()) {
            (None, _) => {
                draft.drop_rule(format!("{}: the server name {name}", servers[at].directive.place))
            }
            (Some(value), Some((values, last))) if *last == at => values.push(value),
            (Some(value), _) => hosts.push((vec![value], at)),
        }
    }

    let is_marked = |server: &Server<'_>| {
        let mut words =
            named(&server.directive.block, "listen").flat_map(|listen| &listen.arguments);
        words.any(|word| word == "default_server" || word == "default")
    };
    let mut defaults: Vec<usize> = (0..servers.len()).collect();
    defaults.sort_by_key(|&at| !is_marked(&servers[at]));
    let default = settle("hosts that no server names", &defaults, draft).unwrap_or(0);
    // The default server's own names need a test only to get ahead of a wildcard.
    let is_wild = |name: &String| name.contains(['*', '~']) && holders[name] != [default];
    if !names.iter().any(is_wild) {
        hosts.retain(|(_, at)| *at != default);
    }
    let named = hosts.into_iter().map(|(values, at)| (Tests::one("host", values), &servers[at]));
    named.chain([(Tests::default(), &servers[default])]).collect()
}

fn of_server<'a>(
    block: &'a [Directive],
    server: &'a str,
    scope: &Scope<'a>,
    draft: &mut Draft,
) -> anyhow::Result<Choice<Route<'a>>> {
    let (locations, own) = (locations(block, scope, draft)?, scope.uses()?);
    let mut choice = Vec::new();
    choose(&locations, &Tests::default(), &own, &[], &mut choice)?;
    if choice.iter().any(|(_, uses)| **uses != own) {
        let moves = |one: &&Directive| match &*one.name {
            "rewrite" => !matches!(
                one.arguments.last().map(String::as_str),
                Some("break" | "redirect" | "permanent")
            ),
            "try_files" => one.arguments.last().is_some_and(|last| !last.starts_with('=')),
            _ => false,
        };
        for Directive { name, place, .. } in all(block).into_iter().filter(moves) {
            draft.note(format!("{place}: `{name}` is not followed. The path that the client sent picks the location."));
        }
    } else {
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
                let modifier =
                    ["=", "~*", "~"].into_iter().find(|modifier| joined.starts_with(modifier));
                joined.split_at(modifier.map_or(0, str::len))
            }
            _ => return Err(directive.error("needs a path")),
        };
        let scope = outer.within(block)?;
        let is_internal = path.starts_with('@') || named(block, "internal").next().is_some();
        if is_internal && has_limits(block) {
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
                    if has_limits(block) {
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
        found.push(Location { kind, path, uses, nested: locations(block, &scope, draft)? });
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
