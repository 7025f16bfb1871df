//! nginx's `limit_req` and `limit_conn`. A zone becomes a limit, as all that use it share its counters.

mod choice;
mod locations;
mod routes;
mod scope;
mod syntax;
mod variables;

use std::{collections::HashSet, path::Path};

use anyhow::{bail, ensure};
use serde_saphyr::FlowMap;

use crate::draft::{Draft, Fallback, Limit, Value};
use choice::{Choice, Tests};
use routes::{MAX_ROUTES, Route};
use scope::Use;
pub(crate) use syntax::log_format;
use syntax::{Directive, all, named};
use variables::{Part, Variables};

/// What tells one of a zone's limits from another.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Identity {
    key: Vec<Part>,
    is_dry_run: bool,
}

pub(crate) fn translate(path: &Path, port: Option<u16>) -> anyhow::Result<Draft> {
    let (file, missing) = syntax::read(path)?;
    let heading = "Imported from nginx. docs/nginx.md lists the differences.".into();
    let mut draft = Draft { heading, ..Draft::default() };
    missing.into_iter().for_each(|include| draft.drop_rule(include));
    let http = named(&file, "http").next().map_or(&file, |http| &http.block);
    name_what_is_left(&file, &mut draft);
    read_real_ip(http, &mut draft);

    let routes = routes::of_http(http, port, &mut draft)?;
    let is_zone =
        |directive: &&Directive| matches!(&*directive.name, "limit_req_zone" | "limit_conn_zone");
    let mut zones = HashSet::new();
    for directive in http.iter().filter(is_zone) {
        let zone = directive.parameter("zone").and_then(|zone| zone.split(':').next());
        let zone = zone.ok_or_else(|| directive.error("has no zone="))?;
        ensure!(zones.insert(zone), directive.error("names a zone that there is already"));
        translate_zone(directive, zone, &routes, &Variables { http }, &mut draft)?;
    }
    for Use { zone, place, .. } in routes.iter().flat_map(|(_, route)| &route.uses) {
        if !zones.contains(zone) {
            draft.drop_rule(format!(
                "{place}: the zone {zone} is not defined here; import the whole nginx.conf"
            ));
        }
    }
    if zones.is_empty() && draft.dropped.is_empty() {
        bail!("there is no limit_req or limit_conn in {}", path.display());
    }
    if draft.limits.iter().any(|limit| limit.key.iter().any(|part| part == "ip")) {
        draft.settings.ipv6_prefix = Some(128);
        draft.note("nginx counts each IPv6 address. Remove `ipv6_prefix` to count each /64, which is harder to dodge.");
    }
    draft.name_apart();
    Ok(draft)
}

fn name_what_is_left(file: &[Directive], draft: &mut Draft) {
    let in_streams = named(file, "stream").flat_map(|stream| all(&stream.block));
    for Directive { place, .. } in in_streams.filter(|directive| directive.name == "limit_conn") {
        draft.drop_rule(format!("{place}: limit_conn on a TCP or UDP stream"));
    }
    for Directive { name, place, arguments, block } in all(file) {
        match &**name {
            "limit_rate" => draft.drop_rule(format!("{place}: limit_rate, which limits bandwidth")),
            "deny" => {
                draft.note("`allow` and `deny` are not imported. A policy has its own `deny`.")
            }
            "if" if named(block, "return").next().is_some() => draft.note(format!(
                "{place}: what this `if` answers is not limited in nginx, and is here."
            )),
            "error_page" if arguments.iter().any(|status| status == "503" || status == "429") => {
                draft.note(format!(
                    "{place}: `error_page` is not applied to refusals. A `fallback` can do that."
                ))
            }
            "limit_req_status" | "limit_conn_status" if arguments[..] == ["444"] => draft
                .note(format!("{place}: 444 is sent as a status. nginx closes the connection.")),
            "merge_slashes" if arguments[..] == ["off"] => {
                draft.note(format!("{place}: slashes are merged all the same."))
            }
            _ => {}
        }
    }
}

fn read_real_ip(http: &[Directive], draft: &mut Draft) {
    let directives = all(http);
    let each = |name| directives.iter().filter(move |directive| directive.name == name);
    for trusted in each("set_real_ip_from") {
        let (range, proxies) = (trusted.first().to_owned(), &mut draft.settings.trusted_proxies);
        if range.parse::<ipnet::IpNet>().is_err() && range.parse::<std::net::IpAddr>().is_err() {
            draft.drop_rule(format!(
                "{}: set_real_ip_from {range}, which is not an address",
                trusted.place
            ));
        } else if !proxies.contains(&range) {
            proxies.push(range);
        }
    }
    if draft.settings.trusted_proxies.is_empty() {
        return;
    }
    if each("set_real_ip_from").count() > named(http, "set_real_ip_from").count() {
        draft.note(
            "`trusted_proxies` holds for every server, and not only where set_real_ip_from was.",
        );
    }
    match each("real_ip_header").next().map_or("X-Real-IP", |header| header.first()) {
        "proxy_protocol" => {
            draft.settings.trusted_proxies.clear();
            draft.drop_rule(
                "real_ip_header proxy_protocol: Tidegate's proxy does not read that protocol",
            );
        }
        header if !header.eq_ignore_ascii_case("x-forwarded-for") => {
            draft.settings.client_ip_header = Some(header.to_owned())
        }
        _ if each("real_ip_recursive").any(|recursive| recursive.first() == "on") => {}
        _ => draft.note(
            "Trusted proxies in X-Forwarded-For are passed over, as with `real_ip_recursive on`.",
        ),
    }
}

fn rate(directive: &Directive, notes: &mut Vec<String>) -> anyhow::Result<Option<String>> {
    if directive.name == "limit_conn_zone" {
        notes.push(
            "Behind a gateway, this holds only if the gateway reports how requests end.".into(),
        );
        return Ok(None);
    }
    let written = directive.parameter("rate").unwrap_or("1r/s");
    let per_minute = written.strip_suffix("r/m");
    let count = per_minute.or(written.strip_suffix("r/s")).unwrap_or(written).parse::<u32>().ok();
    let count = count
        .filter(|&count| count > 0)
        .ok_or_else(|| directive.error("needs a rate such as 10r/s or 30r/m"))?;
    if per_minute.is_some() && count % 3 != 0 {
        notes.push(format!(
            "nginx rounds {written} down to thousandths of a request a second. This is exact."
        ));
    }
    Ok(Some(format!("{count}/{}", if per_minute.is_some() { "min" } else { "s" })))
}

/// nginx counts a request unless its whole key is empty, where a policy needs every part. So parts that
/// may be absent get a default, and a test says whether any is there.
fn spell_out_absence(cases: Choice<Vec<Part>>, draft: &mut Draft) -> Choice<Vec<Part>> {
    let may_be_absent = |part: &Part| match part {
        Part::Attribute(name) if name.contains('.') => Some(name.clone()),
        _ => None,
    };
    let mut spelt = Vec::new();
    for (tests, mut parts) in cases {
        let optional: Vec<String> = parts.iter().filter_map(may_be_absent).collect();
        if parts.len() > 1 {
            for part in &mut parts {
                if let Some(name) = may_be_absent(part) {
                    *part = Part::Attribute(choice::derive(
                        &mut draft.settings,
                        &name,
                        "or-none",
                        Some("-"),
                    ));
                }
            }
            if optional.len() == parts.len() {
                let present =
                    |name: &String| tests.and(&Tests::one(name, vec![Value::Pattern("*".into())]));
                spelt.extend(optional.iter().map(|name| (present(name), parts.clone())));
                parts.clear();
            }
        }
        spelt.push((tests, parts));
    }
    spelt
}

fn translate_zone(
    directive: &Directive,
    zone: &str,
    routes: &Choice<Route<'_>>,
    variables: &Variables<'_>,
    draft: &mut Draft,
) -> anyhow::Result<()> {
    let mut model = Limit { notes: vec![format!("From {}.", directive.place)], ..Limit::default() };
    model.rate = rate(directive, &mut model.notes)?;
    if routes.iter().flat_map(|(_, route)| &route.uses).all(|one| one.zone != zone) {
        draft.note(format!("{}: no request reaches the zone {zone}.", directive.place));
        return Ok(());
    }
    let cases = match variables.expand(directive.first(), 0) {
        Ok(cases) if cases.len() * routes.len() <= 10 * MAX_ROUTES => {
            spell_out_absence(cases, draft)
        }
        failed => {
            let cause = failed.err().unwrap_or("too many cases".into());
            draft.drop_rule(format!("{}: the zone {zone}: its key needs {cause}", directive.place));
            return Ok(());
        }
    };
    let reads =
        |part: &str| cases.iter().any(|(_, key)| key.contains(&Part::Attribute(part.into())));
    if reads("header.x-forwarded-for") {
        model.notes.push(
            "A client can write X-Forwarded-For. `key: ip` with `trusted_proxies` is safe.".into(),
        );
    }
    if cases.iter().flat_map(|(_, key)| key).any(|part| matches!(part, Part::Attribute(name) if name.starts_with("query") || name.starts_with("cookie"))) {
        model.notes.push("nginx ignores case in the name of a parameter or cookie. A policy does not.".into());
    }
    if all(variables.http).iter().any(|one| {
        matches!(&*one.name, "map" | "limit_req_zone" | "limit_conn_zone")
            && one.first().contains("request_uri")
    }) {
        draft.note("$request_uri is read as the path, without its query.");
    }

    let mut choice: Choice<Option<(Identity, &Use<'_>)>> = Vec::new();
    for (tests, key) in &cases {
        if key.is_empty() {
            choice.push((tests.clone(), None));
            continue;
        }
        for (more, Route { server, uses }) in routes {
            let in_this_server = |part: &Part| match part {
                Part::ServerName => (!server.is_empty()).then(|| Part::Text((*server).to_owned())),
                other => Some(other.clone()),
            };
            let key: Vec<Part> = key.iter().filter_map(in_this_server).collect();
            let used = uses.iter().find(|one| one.zone == zone).filter(|_| !key.is_empty());
            choice.push((
                tests.and(more),
                used.map(|one| (Identity { key, is_dry_run: one.is_dry_run }, one)),
            ));
        }
    }

    let mut seen = HashSet::new();
    let firsts = choice
        .iter()
        .filter_map(|(_, used)| used.as_ref())
        .filter(|(identity, _)| seen.insert(identity));
    let firsts: Vec<_> = firsts.collect();
    for (identity, first) in &firsts {
        let own: Vec<_> = choice
            .iter()
            .map(|(tests, used)| {
                (tests, used.as_ref().filter(|(other, _)| other == identity).map(|(_, one)| *one))
            })
            .collect();
        let mut limit =
            Limit { name: zone.to_owned(), shadow: identity.is_dry_run, ..model.clone() };
        for part in &identity.key {
            match part {
                Part::Attribute(name) => limit.key.push(name.clone()),
                Part::Text(text) if firsts.len() > 1 && text.contains(char::is_alphanumeric) => {
                    limit.name += &format!(" {text}")
                }
                _ => {}
            }
        }
        let usual_status = if limit.rate.is_none() && limit.key.is_empty() { 503 } else { 429 };
        limit.fallback =
            (first.status != usual_status).then_some(FlowMap(Fallback { status: first.status }));
        let uses = || own.iter().filter_map(|(_, one)| *one);
        let differences = [
            (
                uses().any(|one| one.status != first.status),
                "Its locations refuse with several statuses. This is the first.",
            ),
            (
                limit.rate.is_some() && uses().any(|one| one.amounts != first.amounts),
                "What a key has used counts only up to the burst of the location it moves to. nginx carries it all.",
            ),
            (
                firsts.iter().any(|(other, _)| {
                    other.key == identity.key && other.is_dry_run != identity.is_dry_run
                }),
                "The zone's dry run has counters of its own here.",
            ),
        ];
        limit.notes.extend(
            differences.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned()),
        );
        let amounts: Vec<_> =
            own.iter().map(|(tests, one)| (*tests, one.map(|one| one.amounts))).collect();
        choice::express(&amounts, &mut limit, &mut draft.settings);
        draft.limits.push(limit);
    }
    Ok(())
}
