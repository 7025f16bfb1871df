//! The limits as a page for the API's own clients.
//!
//! It is published, so a condition is shown only if it is known to be harmless: a route, a tier, or that
//! a caller is identified. Anything else may name a customer, or a way round a limit.

use std::fmt::{self, Write};

use tidegate_core::Algorithm;

use super::{
    Policy,
    attributes::{Derivation, Read, address::parse_address},
    describe::spoken,
    limit::{Cost, Count, Kind, Limit},
    matching::{AnyOf, Condition, Matcher},
    spec::OnMissing,
};
use crate::secrecy;

const ADVICE: &str = include_str!("client_page.md");

impl Policy {
    /// A Markdown page for the API's clients: the limits for each tier, the headers, and how to back off.
    /// It names no key, customer or address, and no limit that is in shadow.
    #[doc(hidden)]
    pub fn client_page(&self, title: &str) -> String {
        let mut page = format!("# {}\n\n", escaped(title));
        // Writing to a `String` cannot fail.
        let _ = self.write_limits(&mut page);
        page + ADVICE
    }

    fn write_limits(&self, page: &mut String) -> fmt::Result {
        let enforced =
            || self.written_limits().iter().filter(|limit| !limit.shadow && !limit.is_unlimited);
        let guards_the_service =
            |limit: &Limit| matches!(limit.kind, Kind::Breaker(_)) || limit.auto_min().is_some();
        let mut sections = String::new();
        let mut has_hidden =
            self.written_limits().iter().any(|limit| !limit.shadow && !limit.replaces.is_empty());
        for limit in enforced().filter(|limit| !guards_the_service(limit)) {
            let (scope, is_whole) = self.shown(&limit.selects);
            has_hidden |= !is_whole;
            if limit.selects.is_empty() || !scope.is_empty() {
                has_hidden |= !self.write_limit(&mut sections, limit, &scope)?;
            }
        }
        page.push_str(match sections.is_empty() {
            true => "This API has no general rate limits.\n",
            false => "A request must fit every limit that applies to it.\n",
        });
        if has_hidden {
            page.push_str(
                "Some clients and requests have terms of their own, which are not listed here.\n",
            );
        }
        if enforced().any(|limit| guards_the_service(limit) || limit.is_scaled()) {
            page.push_str("While the service is under strain, it may refuse requests that are within these limits.\n");
        }
        writeln!(page, "{sections}")
    }

    /// Says whether all of the limit could be shown.
    fn write_limit(
        &self,
        page: &mut String,
        limit: &Limit,
        scope: &str,
    ) -> Result<bool, fmt::Error> {
        writeln!(page, "\n## {}\n", escaped(&limit.name))?;
        let (except, mut is_whole) = self.shown(&limit.except);
        match scope {
            "" => write!(page, "Applies to every request")?,
            scope => write!(page, "Applies when {scope}")?,
        }
        if !except.is_empty() {
            write!(page, ", except when {except}")?;
        }
        let key: Vec<_> = limit.key.iter().map(|read| self.noun(read)).collect();
        let may_lack_key = matches!(limit.on_missing, OnMissing::Address | OnMissing::Skip)
            && limit.key.iter().any(|read| {
                !["ip", "method", "path", "host"].contains(&self.attributes.name(read))
            });
        match key.is_empty() {
            true => write!(page, ". All clients share it.")?,
            false if may_lack_key => write!(
                page,
                ". It is counted for each {}, in requests that give one.",
                key.join(" and ")
            )?,
            false => write!(page, ". It is counted for each {}.", key.join(" and "))?,
        }
        let replaced = limit.replaces.iter().map(|&at| &self.limits[at as usize]);
        for other in replaced.filter(|other| !other.shadow && self.shown(&other.selects).1) {
            write!(page, " It takes the place of {}.", escaped(&other.name))?;
        }
        limit.terms().try_for_each(|sentence| write!(page, " {sentence}"))?;

        let mut tiers = Vec::new();
        for special in &limit.overrides {
            // Better numbers for some host or path are one customer's, or a way round the limit.
            let mut conditions = special.selects.matchers.iter().flat_map(|matcher| &matcher.0);
            let is_a_tier = conditions
                .all(|condition| condition.test.any_value || self.is_tier(&condition.read));
            let is_tighter = special.tier.is_some_and(|tier| {
                limit.tiers[tier].rule.capacity() < limit.tiers[0].rule.capacity()
            });
            let (when, is_all) = if is_a_tier || is_tighter {
                self.shown(&special.selects)
            } else {
                (String::new(), false)
            };
            is_whole &= is_all;
            let allowance = special.tier.map_or("No limit".into(), |tier| limit.promise(tier));
            tiers.extend((!when.is_empty()).then(|| format!("| When {when} | {allowance} |")));
        }
        match tiers.is_empty() {
            true => writeln!(page, "\n\n**{}.**", limit.promise(0))?,
            false => writeln!(
                page,
                "\n\n| Tier | Limit |\n|---|---|\n{}\n| Otherwise | {} |",
                tiers.join("\n"),
                limit.promise(0)
            )?,
        }
        Ok(is_whole)
    }

    /// The matchers that can be shown, in words, and whether that is all of them.
    fn shown(&self, list: &AnyOf) -> (String, bool) {
        let words = |Matcher(conditions): &Matcher| {
            let conditions = conditions.iter().map(|condition| self.shown_condition(condition));
            Some(conditions.collect::<Option<Vec<_>>>()?.join(" and "))
        };
        let shown: Vec<_> = list.matchers.iter().filter_map(words).collect();
        (shown.join(", or "), shown.len() == list.matchers.len())
    }

    fn shown_condition(&self, Condition { read, test, values, .. }: &Condition) -> Option<String> {
        let (name, noun) = (self.attributes.name(read), self.noun(read));
        if test.any_value {
            return self.is_identity(read).then(|| format!("the request gives its {noun}"));
        }
        let is_route = ["method", "path", "exact_path", "host"].contains(&name);
        let is_harmless = |value: &String| {
            value.split(' ').all(|word| secrecy::shown(word, false) == word)
                && value.split('/').all(|part| parse_address(part).is_none())
                && (is_route || !value.contains('@'))
        };
        let words = |value: &String| match value.strip_prefix("matched by ") {
            Some(regex) => format!("matched by {}", code(regex)),
            None => code(value),
        };
        ((is_route || self.is_tier(read)) && values.iter().all(is_harmless)).then(|| {
            format!("the {noun} is {}", values.iter().map(words).collect::<Vec<_>>().join(" or "))
        })
    }

    /// Whether some limit counts by it, or by something that is derived from it.
    fn is_identity(&self, read: &Read) -> bool {
        let is_it = |other: &Read| other.position == read.position;
        let comes_from_it = |key: &Read| matches!(&self.attributes.list[key.position].derivation, Derivation::Defined { from, .. } if from.iter().any(is_it));
        let enforced = self.written_limits().iter().filter(|limit| !limit.shadow);
        enforced.flat_map(|limit| &limit.key).any(|key| is_it(key) || comes_from_it(key))
    }

    fn is_tier(&self, read: &Read) -> bool {
        const TIERS: [&str; 9] = [
            "tier",
            "plan",
            "level",
            "class",
            "role",
            "package",
            "subscription",
            "edition",
            "model",
        ];
        let attribute = &self.attributes.list[read.position];
        let name = attribute.name.to_ascii_lowercase();
        let mut words = name.split(|letter: char| !letter.is_alphanumeric());
        let is_sent =
            ["header.", "query.", "cookie."].iter().any(|family| name.starts_with(family));
        // Without a table it has its source's values, whatever it is called.
        let has_own_values = match &attribute.derivation {
            Derivation::Defined { from, table: None, .. } => {
                matches!(&from[..], [source] if self.is_tier(source))
            }
            _ => true,
        };
        words.next_back().is_some_and(|word| TIERS.contains(&word)) && !is_sent && has_own_values
    }

    fn noun(&self, read: &Read) -> String {
        match self.attributes.name(read) {
            "ip" | "remote_address" => "IP address".into(),
            "exact_path" => "path".into(),
            "jwt.sub" => "signed-in user".into(),
            name if name.starts_with("cookie.") => "session".into(),
            "bearer" => "credential".into(),
            name if name.contains('.') && self.attributes.hides(name) => "credential".into(),
            name @ ("method" | "path" | "host") => name.into(),
            name => code(name.rsplit('.').next().unwrap_or(name)),
        }
    }
}

impl Limit {
    /// What one of its tiers gets.
    fn promise(&self, tier: usize) -> String {
        let (quota, most) = (&self.tiers[tier].quota, self.tiers[tier].rule.capacity());
        let rate = quota.rate;
        match (self.kind, quota.algorithm()) {
            _ if most == 0 => "Not available".into(),
            (Kind::Concurrency(_), _) => format!("{most} in progress at once"),
            (_, Algorithm::TokenBucket) => format!("{rate}, and up to {most} at once"),
            (_, Algorithm::LeakyBucket) => format!("{rate}, evenly spaced"),
            (_, Algorithm::FixedWindow) => {
                let zone =
                    quota.timezone.as_ref().and_then(|zone| zone.iana_name()).unwrap_or("UTC");
                format!("{rate}, renewed in full at the start of each period ({zone})")
            }
            _ => format!("{rate}, over a sliding period"),
        }
    }

    fn terms(&self) -> impl Iterator<Item = String> {
        let waits = self.may_delay() || self.queue.is_some();
        let terms = [
            match self.cost {
                Cost::Fixed(0 | 1) | Cost::OfRequest if self.settle_from.is_none() => None,
                Cost::Fixed(cost) if self.settle_from.is_none() => {
                    Some(format!("Each request counts as {cost}."))
                }
                _ => Some("Requests count by their size, not one each.".into()),
            },
            self.count.as_ref().map(|count| match count {
                Count::Errors => "Only requests that fail count.".into(),
                Count::Statuses(statuses) => {
                    let statuses: Vec<_> = statuses.iter().map(u16::to_string).collect();
                    format!("Only requests that are answered with {} count.", statuses.join(" or "))
                }
            }),
            waits.then(|| "A request just over the limit is delayed instead of refused.".into()),
            self.fallback
                .as_ref()
                .and_then(|fallback| fallback.status)
                .map(|status| format!("Over it, the answer has status {status}.")),
            self.charge_refused.then(|| "Refused requests count too.".into()),
            self.quota_mode
                .then(|| "Once it is used up, another quota may still admit the request.".into()),
            self.ban.as_ref().map(|ban| {
                let lasts = spoken(ban.duration.quota.rate.period());
                format!("A client that keeps sending after it is refused is blocked for {lasts}.")
            }),
        ];
        terms.into_iter().flatten()
    }
}

fn code(text: &str) -> String {
    format!("`{}`", text.replace(['`', '\n', '\r'], " ").replace('|', "\\|"))
}

fn escaped(text: &str) -> String {
    let escape = |letter: char| {
        let is_markup = "\\`*_[]<>|#&!~".contains(letter);
        is_markup.then_some('\\').into_iter().chain([if letter.is_control() {
            ' '
        } else {
            letter
        }])
    };
    text.chars().flat_map(escape).collect()
}
