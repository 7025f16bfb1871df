//! nginx's choice of server, and with it of the limits that a request meets.

use std::{cmp::Reverse, collections::HashMap};

use anyhow::ensure;

use super::{
    choice::{Choice, Tests, regex},
    locations::{of_server, returns},
    scope::{Scope, Use},
    syntax::{Directive, named},
};
use crate::draft::{Draft, Value};

pub(super) const MAX_ROUTES: usize = 20_000;

#[derive(Clone, Default)]
pub(super) struct Route<'a> {
    /// `$server_name`
    pub(super) server: &'a str,
    pub(super) uses: Vec<Use<'a>>,
}

struct Server<'a> {
    directive: &'a Directive,
    names: Vec<String>,
    routes: Choice<Route<'a>>,
    /// It answers everything with `return`, as one that redirects to HTTPS does.
    only_returns: bool,
}

/// The addresses and ports that it listens on. Every address is "".
fn sockets(server: &Directive) -> Vec<(&str, u16)> {
    let sockets = named(&server.block, "listen").map(|listen| {
        let written = listen.first();
        let (address, port) = written.rsplit_once(':').unwrap_or(("", written));
        let (address, port) = port.parse().map_or((written, 80), |port| (address, port));
        (if matches!(address, "*" | "0.0.0.0" | "[::]") { "" } else { address }, port)
    });
    let sockets: Vec<_> = sockets.collect();
    if sockets.is_empty() { vec![("", 80)] } else { sockets }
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
    for directive in named(http, "server").filter(|server| {
        port.is_none_or(|port| sockets(server).iter().any(|(_, own)| *own == port))
    }) {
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
                rivals[..nth].iter().any(|&other| sockets(servers[other].directive).contains(port))
            };
            !sockets(servers[at].directive).iter().all(is_taken)
        };
        let mut heard: Vec<usize> =
            rivals.iter().enumerate().filter(on_own_port).map(|(_, &at)| at).collect();
        heard.sort_by_key(|&at| (!is_limited(&servers[at]), servers[at].only_returns));
        let (winner, losers) = heard.split_first()?;
        for loser in losers.iter().map(|&at| &servers[at]).filter(|loser| !loser.only_returns) {
            let (place, other) = (&loser.directive.place, &servers[*winner].directive.place);

            if is_limited(loser) {
                draft.drop_rule(format!("{place}: its limits for {what}, as only the address or port tells it from {other}. Use --port."));
            } else if is_limited(&servers[*winner]) {
                draft.note(format!("{place}: a policy cannot see the port, so this server gets the limits of {other}."));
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
    // A name that only redirects on one port reaches some other server on the rest.
    let working = || {
        servers
            .iter()
            .filter(|server| !server.only_returns)
            .flat_map(|server| sockets(server.directive))
    };
    names.retain(|name| {
        let holders = || holders[name].iter().map(|&at| &servers[at]);
        holders().any(|server| !server.only_returns)
            || working()
                .all(|socket| holders().any(|server| sockets(server.directive).contains(&socket)))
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
