//! A starting policy from real traffic, in three readings of the logs: for the busiest routes, for the clients'
//! peaks under limits too high to matter, and for what the chosen limits would really touch.

use std::{cmp::Reverse, fmt::Write};

use tidegate::{Policy, Rate, document::Document, policy::normal_path};

use super::{
    Candidate, Report,
    leaders::Leaders,
    plots::round_up,
    replay, report,
    wording::{number, percent, plain, so_many},
};
use crate::{
    draft::{Draft, Limit, Matcher, Value},
    logs::Logs,
};

/// A route with a smaller share of the requests gets no limit of its own.
const MIN_ROUTE_SHARE: f64 = 0.02;
/// A quiet day is no reason to refuse a person who clicks quickly.
const MIN_A_MINUTE: u64 = 10;
/// A route's limit leaves at least this share of the route's own clients alone.
const MIN_FIT: f64 = 0.9;
const UNREACHABLE: u64 = 1_000_000_000;

pub(crate) struct Wishes {
    pub(crate) key: String,
    /// The share of clients whose peak should fit.
    pub(crate) fits: f64,
    pub(crate) routes: usize,
    pub(crate) trusted_proxies: Vec<String>,
    pub(crate) fleet: Option<Fleet>,
}

pub(crate) struct Fleet {
    pub(crate) capacity: Rate,
    pub(crate) instances: u64,
    pub(crate) headroom: f64,
}

/// Returns the policy, and its replay.
pub(crate) fn suggest(logs: &Logs<'_>, wishes: &Wishes) -> anyhow::Result<(String, Report)> {
    let keyed = |name: String, selects| Limit {
        name,
        selects,
        key: vec![wishes.key.clone()],
        rate: Some(format!("{UNREACHABLE}/min")),
        shadow: true,
        ..Limit::default()
    };
    let mut draft = Draft::default();
    draft.settings.trusted_proxies.clone_from(&wishes.trusted_proxies);
    draft.limits.push(keyed(
        format!("per-{}", wishes.key.rsplit('.').next().unwrap_or_default()),
        Vec::new(),
    ));
    for (method, path) in busiest_routes(logs, wishes.routes)? {
        let words = format!("{method} {path}").to_lowercase();
        let words =
            words.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
        let name = words.chain((path == "/").then_some("root")).collect::<Vec<_>>().join("-");
        let conditions = [("method", method), ("path", path)]
            .map(|(name, value)| (name.into(), vec![Value::Pattern(value)]));
        draft.limits.push(keyed(name, vec![Matcher(conditions.into())]));
    }
    let total = Limit {
        name: "total".into(),
        rate: Some(format!("{UNREACHABLE}/s")),
        shadow: true,
        ..Limit::default()
    };
    draft.limits.push(total);
    draft.name_apart();

    let observed = try_out(logs, &draft)?;
    if let Some(cause) = &observed.limits[0].not_exercised {
        anyhow::bail!(
            "there is nothing to count by {}: {cause}. Choose another with --key, or name its field with --field",
            wishes.key
        );
    }
    let outliers = (1.0 - wishes.fits) * observed.limits[0].clients.unwrap_or(0) as f64;
    let (mut overall, mut left_out) = (u64::MAX, Vec::new());
    for (mut limit, seen) in std::mem::take(&mut draft.limits).into_iter().zip(&observed.limits) {
        if limit.key.is_empty() {
            choose_total(&mut limit, seen, wishes.fleet.as_ref());
        } else if limit.selects.is_empty() {
            overall = choose_rate(&mut limit, seen, wishes.fits);
        } else {
            // A route may have so few clients that one in a hundred of them is nobody.
            let fits = (1.0 - outliers / seen.clients.unwrap_or(0).max(1) as f64)
                .max(MIN_FIT)
                .min(wishes.fits);
            if choose_rate(&mut limit, seen, fits) >= overall {
                let requests = so_many(seen.requests, "request");
                left_out.push(format!("{} had {requests}, and its clients' peaks call for nothing tighter than the first limit.", limit.name));
                continue;
            }
        }
        draft.limits.push(limit);
    }

    let tried = try_out(logs, &draft)?;
    for (limit, result) in draft.limits.iter_mut().zip(&tried.limits) {
        limit.notes.push(claim(result));
    }
    draft.heading = format!("A starting policy, from {}.", tried.scope());
    draft.note("Every limit is in shadow: it counts and reports, and refuses nobody. Take out `shadow: true` to enforce one.");
    let touched = tried.counts.shadow_refused;
    let share = percent(touched, tried.counts.requests);
    draft.note(format!(
        "Together they would touch {} ({share}). `tidegate replay` shows whose.",
        so_many(touched, "request")
    ));
    left_out.iter().for_each(|route| draft.note(route));
    if let Some(client) = sole_client(&observed.limits[0]) {
        draft.note(format!(
            "Nearly all the traffic is from {}. If that is your load balancer, pass --trusted-proxy, and log X-Forwarded-For.",
            plain(client)
        ));
    }
    Ok((draft.to_yaml()?, tried))
}

fn try_out(logs: &Logs<'_>, draft: &Draft) -> anyhow::Result<Report> {
    let name = "the suggested policy".to_owned();
    let policy = Policy::from_document(&Document::new(&name, &draft.to_yaml()?))?;
    replay(logs, &Candidate { name, policy }, None, 1)
}

fn sole_client(limit: &report::Limit) -> Option<&str> {
    let top = limit.highest_peaks.first().filter(|top| top.client.starts_with("ip="))?;
    (10 * u64::from(top.requests?) > 9 * limit.requests).then_some(&top.client)
}

/// Sets a limit's rate from its clients' peaks, and returns the count.
fn choose_rate(limit: &mut Limit, seen: &report::Limit, fits: f64) -> u64 {
    let clients: u64 = seen.peaks.iter().map(|peak| peak.clients).sum();
    let peak_at = |share: f64| {
        let mut so_far = 0;
        let reaches = |peak: &&report::Peak| {
            so_far += peak.clients;
            so_far as f64 >= share * clients as f64
        };
        seen.peaks.iter().find(reaches).map_or(0, |peak| u64::from(peak.peak))
    };
    let highest =
        seen.highest_peaks.first().and_then(|top| top.peak).map_or(0, u64::from).max(peak_at(1.0));
    let count = round_up((peak_at(fits) + peak_at(fits) / 5).max(MIN_A_MINUTE));
    limit.rate = Some(format!("{count}/min"));
    limit.notes.push(format!(
        "In their busiest minute, half of the clients sent at most {}, {}% at most {}, and one sent {}.",
        number(peak_at(0.5)),
        (fits * 1e3).round() / 1e1,
        number(peak_at(fits)),
        number(highest)
    ));
    count
}

fn choose_total(limit: &mut Limit, seen: &report::Limit, fleet: Option<&Fleet>) {
    let peak = seen.peaks.last().map_or(0, |peak| u64::from(peak.peak));
    let busiest = format!("The busiest second had {}.", so_many(peak, "request"));
    let Some(&Fleet { capacity, instances, headroom }) = fleet else {
        limit.rate = Some(format!("{}/s", round_up((2 * peak).max(10))));
        return limit.notes.push(format!(
            "{busiest} This leaves room for twice that; --capacity sets what the backend can take."
        ));
    };
    limit.rate = Some(capacity.to_string());
    limit.notes.push(busiest);
    if instances > 1 {
        let extra = format!("{}%", (headroom * 1e4).round() / 1e2);
        let (count, seconds) = capacity.per_whole_seconds();
        let each = count as f64 * (capacity.period() as f64 / 1e6) / seconds as f64
            * (1.0 + headroom)
            / instances as f64;
        let unit = capacity
            .to_string()
            .split_once('/')
            .map(|(_, unit)| unit.to_owned())
            .unwrap_or_default();
        let each = format!("{}/{unit}", (each * 1e3).round() / 1e3);
        limit.notes.extend([
            format!("Each of {instances} instances takes {each}: {capacity} ÷ {instances}, and {extra} of headroom for uneven balancing."),
            format!("On Redis they count each other and work that out. Without it, write `rate: {each}` and drop `sync` and `headroom`."),
        ]);
        (limit.sync, limit.headroom) = (Some("local"), Some(extra));
    }
}

fn claim(result: &report::Limit) -> String {
    let (refused, all) = (result.refused, result.requests);
    let mut claim = format!(
        "Would touch {} of {} ({})",
        number(refused),
        so_many(all, "request"),
        percent(refused, all)
    );
    if let Some(clients) = result.clients {
        let (about, touched) =
            (if result.clients_are_estimated { "about " } else { "" }, result.clients_refused);
        let _ = write!(
            claim,
            " and {about}{} of {} ({})",
            number(touched),
            so_many(clients, "client"),
            percent(touched, clients)
        );
    }
    claim + "."
}

fn busiest_routes(logs: &Logs<'_>, most: usize) -> anyhow::Result<Vec<(String, String)>> {
    let (mut routes, mut requests, mut route) = (Leaders::<u64>::default(), 0u64, String::new());
    logs.read(&["method".into(), "path".into()], false, |entry| {
        requests += 1;
        if let Some((method, target)) = entry.attribute(0).zip(entry.attribute(1))
            && write_route(method, target, &mut route).is_some()
        {
            routes.update(&route, |count| *count += 1);
        }
        Ok(())
    })?;

    let mut busy: Vec<_> = routes
        .kept
        .iter()
        .filter(|(_, count)| **count as f64 >= MIN_ROUTE_SHARE * requests as f64)
        .collect();
    busy.sort_unstable_by_key(|(route, count)| (Reverse(**count), *route));
    let routes = busy.iter().filter_map(|(route, _)| route.split_once(' ')).take(most);
    Ok(routes.map(|(method, path)| (method.to_owned(), path.to_owned())).collect())
}

/// `GET /users/{id}`. `None` for a static file, and for a path that is nothing but ids.
fn write_route(method: &str, target: &str, route: &mut String) -> Option<()> {
    const STATIC: [&str; 11] =
        ["css", "js", "png", "jpg", "jpeg", "gif", "svg", "webp", "ico", "woff2", "map"];
    let path = Some(target).filter(|target| target.starts_with('/')).map(normal_path)?;
    let is_static = path.rsplit_once('.').is_some_and(|(_, extension)| STATIC.contains(&extension));
    if is_static || !method.bytes().all(|byte| byte.is_ascii_uppercase()) {
        return None;
    }
    method.clone_into(route);
    route.push(' ');
    let mut ids = 0;
    for segment in path.split('/').skip(1) {
        let digits = segment.bytes().filter(u8::is_ascii_digit).count();
        let is_name =
            segment.chars().all(|letter| letter.is_alphanumeric() || "-_.~".contains(letter))
                && (digits <= 2 && digits < segment.len() || segment.is_empty())
                && tidegate::operate::shown(segment, false) == segment;
        ids += usize::from(!is_name);
        match (is_name, ids) {
            (true, _) => write!(route, "/{segment}"),
            (false, 1) => write!(route, "/{{id}}"),
            (false, nth) => write!(route, "/{{id{nth}}}"),
        }
        .ok()?;
    }
    (ids < path.matches('/').count()).then_some(())
}
