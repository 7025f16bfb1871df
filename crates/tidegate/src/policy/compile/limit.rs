//! Builds one limit: its numbers, overrides and fallback.

use jiff::tz::TimeZone;
use tidegate_core::{Algorithm, Quota, Rate, SECOND, State};

use super::{Compiler, flight, is_header_name, matcher::Scope, queue};
use crate::{
    clock::micros,
    document::{At, Document, Problem, Scalar},
    policy::{
        attributes::Read,
        identity::Identity,
        limit::{Cost, Fallback, Kind, Limit, Override, Tier},
        matching::{AnyOf, Index, Matcher},
        spec::{FallbackSpec, LimitSpec, OnMissing, OverrideSpec, TextOr},
    },
};

impl Compiler<'_> {
    pub(super) fn limit(&mut self, spec: &At<LimitSpec>) -> Option<Limit> {
        if !is_name(&spec.name) {
            self.problems.push(
                spec.name
                    .problem("a limit's name is one line of text")
                    .fix("write one like `per-user`"),
            );
        }
        let scope = Scope::of_limit(spec);
        let selects =
            spec.selects.as_ref().map(|list| self.selection(list, &scope)).unwrap_or_default();
        let except =
            spec.except.as_ref().map(|list| self.exception(list, &scope)).unwrap_or_default();
        let key = self.key(spec, &scope);
        let cost = self.cost(spec, &scope);
        let fair_by = self.fair_by(spec, &scope);
        let (reserve, count) = (self.reserve(spec, &scope), self.count(spec));
        let ban = spec.ban.as_ref().and_then(|ban| self.accept(flight::ban(ban)));
        let warm_up = spec.warm_up.as_ref().and_then(|length| self.accept(flight::warm_up(length)));
        let settle_from =
            spec.settle_from.as_ref().and_then(|header| self.accept(flight::settle_from(header)));
        let fallback = spec.fallback.as_ref().and_then(|spec| self.accept(fallback(spec)));

        let own = flight::check_kind(spec).and_then(|()| {
            match (&spec.rate, &spec.concurrency, &spec.breaker) {
                (Some(_), ..) if spec.is_unlimited() => {
                    Ok((Kind::Rate, vec![Tier::of_valid(Quota::tally(0, SECOND))]))
                }
                (Some(rate), ..) => own_tier(spec, rate).map(|tier| (Kind::Rate, vec![tier])),
                (_, Some(written), _) => {
                    self.concurrency(spec, written).map(|(kind, tier)| (kind, vec![tier]))
                }
                (.., breaker) => Ok((
                    flight::breaker(&breaker.as_deref().cloned().unwrap_or_default())?,
                    Vec::new(),
                )),
            }
        });
        let (kind, mut tiers) = self.accept(own)?;
        let adapt = spec
            .adapt
            .as_ref()
            .zip(tiers.first())
            .and_then(|(adapt, own)| self.accept(flight::adapt(adapt, own.quota.rate)));
        let always = || Override {
            selects: AnyOf::new(vec![Matcher(Vec::new())]),
            tier: None,
            weight: None,
        };
        let mut overrides = Vec::from_iter(spec.is_unlimited().then(always));
        for special in spec.overrides.iter().flatten() {
            let selects = self.selection(&special.selects, &scope);
            let weight = self.accept(queue::weight(spec, special)).flatten();
            if special.has_only_weight() {
                overrides.push(Override { selects, tier: Some(0), weight });
                continue;
            }
            let numbers = self.accept(override_tier(special, kind, tiers.first())).flatten();
            overrides.push(Override {
                selects,
                tier: numbers.is_some().then_some(tiers.len()),
                weight,
            });
            tiers.extend(numbers);
        }
        let queue = self.accept(queue::queue(spec, kind, &tiers))?;

        let never_fits = |cost| {
            tiers
                .iter()
                .all(|tier| tier.rule.capacity() > 0 && !tier.rule.fits(&State::default(), 0, cost))
        };
        if let (Cost::Fixed(cost), Some(written)) = (&cost, &spec.cost)
            && !tiers.is_empty()
            && never_fits(*cost)
        {
            self.warnings.push(
                written
                    .problem("this cost never fits, so every request is refused")
                    .fix("raise `burst` or the rate"),
            );
        }
        let numbered = overrides.iter().filter(|special| special.tier.is_some() && tiers.len() > 1);
        let mut conditions =
            numbered.flat_map(|special| &special.selects.matchers).flat_map(|matcher| &matcher.0);
        let client_picks_tier =
            conditions.any(|condition| self.client_can_vary(&condition.read, &key));

        let sharing = self.accept(super::sharing::sharing(spec, kind, &tiers))?;
        let on_missing = spec.on_missing.as_deref().copied().unwrap_or_default();
        let identity = self.identity(spec, &key, kind, &tiers, sharing.shards);
        let former_identity = self.accept(former_identity(spec, &identity, &tiers))?;
        let key_parts = || key.iter().map(|read| self.attributes.of(read));
        Some(Limit {
            counts_rejected_by_address: on_missing == OnMissing::Address
                && key_parts().any(|part| part.may_be_rejected),
            is_per_client: key_parts().any(|part| part.identifies_client),
            preflight: if key.is_empty() { None } else { preflight_tier(kind, &tiers) },
            counts_each_tier: client_picks_tier && tiers.iter().any(|tier| tier.rule.is_bucket()),
            identity: identity.to_bytes(),
            identity_parts: identity,
            former_identity: former_identity.map(|former| (former.clone(), former.to_bytes())),
            name: spec.name.to_string(),
            selects,
            except,
            key,
            on_missing,
            cost,
            tiers,
            override_index: Index::new(overrides.iter().map(|tier| &tier.selects.matchers[..])),
            overrides,
            shadow: spec.shadow.unwrap_or(false),
            fallback,
            sharing,
            kind,
            reserve,
            queue,
            fair_by,
            count,
            settle_from,
            ban,
            warm_up,
            adapt,
            replaces: self.replaces(spec),
            quota_mode: flight::is_set(&spec.quota_mode) && spec.shadow != Some(true),
            charge_refused: flight::is_set(&spec.charge_refused),
            is_unlimited: spec.is_unlimited(),
        })
    }

    fn replaces(&mut self, spec: &LimitSpec) -> Vec<u32> {
        let position = |name: &At<String>| {
            let found = match self.positions.get(name.as_str()) {
                Some(_) if name.value == **spec.name => {
                    Err(name.problem("a limit cannot replace itself").fix("name another limit"))
                }
                Some(&position) => Ok(position),
                None => {
                    let meant = crate::document::closest(name, self.positions.keys().copied());
                    Err(name.problem(format!("there is no limit named `{}`", name.value)).fix(
                        meant.map_or("remove it".to_owned(), |meant| {
                            format!("did you mean `{meant}`?")
                        }),
                    ))
                }
            };
            self.accept(found)
        };
        spec.replaces.iter().flat_map(|names| &names.items).filter_map(position).collect()
    }

    fn key(&mut self, spec: &LimitSpec, scope: &Scope) -> Vec<Read> {
        match (&spec.key, &spec.on_missing) {
            (Some(key), _) if key.items.is_empty() => self.problems.push(
                Problem::new(key.span.clone(), "`key` is empty")
                    .fix("name an attribute such as `ip`, or remove `key` for one shared counter"),
            ),
            (None, Some(on_missing)) => self.problems.push(
                on_missing
                    .problem("`on_missing` is about the key, and there is none")
                    .fix("add `key`, or remove this"),
            ),
            _ => {}
        }
        spec.key.iter().flat_map(|key| &key.items).map(|name| self.read(name, scope)).collect()
    }

    fn cost(&mut self, spec: &LimitSpec, scope: &Scope) -> Cost {
        match &spec.cost {
            None if spec.rate.is_some() => Cost::OfRequest,
            None => Cost::Fixed(1),
            Some(name) if name.starts_with(|first: char| first.is_alphabetic() || first == '_') => {
                Cost::Attribute(
                    self.read(&At { value: name.to_string(), span: name.span.clone() }, scope),
                )
            }
            Some(number) => Cost::Fixed(self.accept(number.count()).unwrap_or(1)),
        }
    }

    fn identity(
        &self,
        spec: &LimitSpec,
        key: &[Read],
        kind: Kind,
        tiers: &[Tier],
        shards: u64,
    ) -> Identity {
        let identity = Identity {
            stored_name: spec.stored_name().into(),
            algorithm: if let Kind::Concurrency(_) = kind { "concurrency" } else { "breaker" }
                .into(),
            period: 0,
            shards,
            key: key.iter().map(|read| self.attributes.name(read).to_string()).collect(),
        };
        match (kind, tiers.first()) {
            (Kind::Rate, Some(Tier { quota, .. })) => {
                identity.under(quota.algorithm(), quota.rate.period())
            }
            _ => identity,
        }
    }
}

fn is_name(text: &str) -> bool {
    !text.trim().is_empty() && !text.contains(char::is_control)
}

/// Checks `formerly`. If that names an algorithm, this is the identity that the limit had under it.
fn former_identity(
    spec: &LimitSpec,
    identity: &Identity,
    tiers: &[Tier],
) -> Result<Option<Identity>, Problem> {
    let Some(formerly) = &spec.formerly else { return Ok(None) };
    if matches!(formerly.value, TextOr::Retyped) || !is_name(spec.stored_name()) {
        return Err(formerly
            .problem("this is not a limit's name")
            .fix("write the name that the limit had, in quotes if it is a number"));
    }
    let TextOr::Map(former) = &formerly.value else { return Ok(None) };
    let Some(written) = &former.algorithm else { return Ok(None) };
    let Some(own) = tiers.first().filter(|_| spec.rate.is_some() && !spec.is_unlimited()) else {
        return Err(written.problem("only a rate has an algorithm").fix("remove it"));
    };
    Ok(Some(identity.clone().under(algorithm(written)?, own.quota.rate.period())))
}

fn rate(written: &At<Scalar>) -> Result<Rate, Problem> {
    written.parse().map_err(|error| written.problem(error))
}

fn count(written: &Option<At<Scalar>>) -> Result<Option<u64>, Problem> {
    written.as_ref().map(At::count).transpose()
}

fn algorithm(written: &At<String>) -> Result<Algorithm, Problem> {
    let known = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name() == written.value);
    known.ok_or_else(|| {
        Problem::unknown(
            written.span.clone(),
            "algorithm",
            written,
            &Algorithm::ALL.map(Algorithm::name),
        )
    })
}

fn timezone(written: &At<String>) -> Result<TimeZone, Problem> {
    TimeZone::get(written).map_err(|_| {
        let names: Vec<_> = jiff::tz::db().available().collect();
        let meant = crate::document::closest(
            written,
            names.iter().map(|name| name.as_str()).filter(|name| name.contains('/')),
        );
        written.problem(format!("unknown time zone `{}`", written.value)).fix(match meant {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "use an IANA name such as `America/New_York`".to_owned(),
        })
    })
}

fn own_tier(spec: &LimitSpec, written_rate: &At<Scalar>) -> Result<Tier, Problem> {
    let mut quota = Quota::new(rate(written_rate)?);
    quota.algorithm = spec.algorithm.as_ref().map(algorithm).transpose()?;
    quota.burst = count(&spec.burst)?;
    // With `fair_by`, requests wait on the node, because the bucket would book their turns in order of arrival.
    if spec.fair_by.is_none() {
        quota.queue = count(&spec.queue)?;
        quota.max_wait = spec.max_wait.as_ref().map(At::duration).transpose()?.map(micros);
    }
    quota.slices = count(&spec.slices)?;
    quota.timezone = spec.timezone.as_ref().map(timezone).transpose()?;

    let rule = quota.rule().map_err(|error| {
        let span = |written: &Option<At<Scalar>>| written.as_ref().map(|at| at.span.clone());
        let span = match error.setting {
            "burst" => span(&spec.burst),
            "queue" => span(&spec.queue),
            "max_wait" => span(&spec.max_wait),
            "slices" => span(&spec.slices),
            "timezone" => spec.timezone.as_ref().map(|at| at.span.clone()),
            _ => None,
        };
        Problem::new(span.unwrap_or(written_rate.span.clone()), error.problem).fix(error.fix)
    })?;
    Ok(Tier { quota, rule })
}

/// A bucket of five times the limit. A preflight has no credentials to show its client's tier, so the most
/// generous one counts. For a concurrency limit, each permit stands for one request a second.
fn preflight_tier(kind: Kind, tiers: &[Tier]) -> Option<Tier> {
    const MULTIPLE: u64 = 5;
    let Tier { quota, rule } = tiers.iter().max_by(|a, b| a.compare_generosity(b))?;
    let burst = rule.most_at_once().saturating_mul(MULTIPLE);
    let rate = match kind {
        Kind::Rate => quota.rate.with_count(quota.rate.count().saturating_mul(MULTIPLE)),
        _ => Quota::tally(burst, SECOND).rate,
    };
    let mut quota = Quota::new(rate);
    quota.algorithm = Some(Algorithm::TokenBucket);
    quota.burst = (burst > 0).then_some(burst);
    // A limit too large to multiply bounds nothing in any case.
    Some(Tier { rule: quota.rule().ok()?, quota })
}

impl Limit {
    /// The tier for an operator's override, which is checked as one in the file is. `None` for unlimited.
    pub(crate) fn tier_for(
        &self,
        numbers: &serde_json::Map<String, serde_json::Value>,
    ) -> Result<Option<Tier>, String> {
        let mut written = numbers.clone();
        written.insert("match".into(), serde_json::json!({}));
        let document = Document::new("override", &serde_json::Value::from(written).to_string());
        let tier = document.parse::<At<OverrideSpec>>("").and_then(|spec| {
            if let Some(written) =
                spec.weight.as_ref().or(spec.queue.as_ref().filter(|_| self.is_fair()))
            {
                let problem =
                    written.problem("only the policy can set this").fix("edit the policy");
                return Err(document.error(vec![problem]));
            }
            let own =
                self.tiers.first().filter(|_| !self.is_unlimited && self.auto_min().is_none());
            let kind = if own.is_some() { self.kind } else { Kind::Rate };
            override_tier(&spec, kind, own).map_err(|problem| document.error(vec![problem]))
        });
        tier.map_err(|error| error.without_positions().to_string())
    }
}

/// `None` for unlimited.
fn override_tier(
    spec: &At<OverrideSpec>,
    kind: Kind,
    own: Option<&Tier>,
) -> Result<Option<Tier>, Problem> {
    let unlimited = spec.unlimited.as_ref().filter(|unlimited| unlimited.value);
    let changed = match (unlimited, spec.first_number()) {
        (Some(_), None) => return Ok(None),
        (None, Some(changed)) => changed,
        (Some(unlimited), Some(_)) => {
            return Err(unlimited
                .problem("`unlimited` leaves no use for a number")
                .fix("keep one or the other"));
        }
        (None, None) => {
            return Err(spec.problem("this override changes nothing").fix(
                "add `rate`, `burst`, `queue`, `concurrency`, `weight` or `unlimited: true`",
            ));
        }
    };

    let own = match (kind, own, &spec.concurrency) {
        (Kind::Rate, Some(own), None) => own,
        (Kind::Concurrency(own), _, Some(most)) if std::ptr::eq(most, changed) => {
            return flight::permits(most, own.hold).map(Some);
        }
        _ => {
            return Err(changed
                .problem("an override cannot change what kind of limit this is")
                .fix("add a second limit"));
        }
    };
    let mut quota = own.quota.clone();
    quota.algorithm = Some(own.quota.algorithm());
    quota.burst = count(&spec.burst)?.or(quota.burst.filter(|_| spec.rate.is_none()));
    quota.queue = count(&spec.queue)?.or(quota.queue);
    if let Some(written) = &spec.rate {
        quota.rate = rate(written)?;
    }
    // Zero is zero per any period.
    if quota.rate.count() == 0 {
        quota.rate = own.quota.rate.with_count(0);
    }
    let keeps_period = || {
        changed.problem(format!("a {} keeps its period in an override", own.quota.algorithm())).fix(
            format!("write it per the same period as {}, or add a second limit", own.quota.rate),
        )
    };
    if !own.quota.algorithm().is_bucket() && quota.rate.period() != own.quota.rate.period() {
        return Err(keeps_period());
    }
    let rule = quota.rule().map_err(|error| {
        let at = spec.burst.as_ref().filter(|_| error.setting == "burst").unwrap_or(changed);
        at.problem(error.problem).fix(error.fix)
    })?;
    if !rule.has_same_span(&own.rule) {
        return Err(keeps_period());
    }
    Ok(Some(Tier { quota, rule }))
}

fn fallback(spec: &FallbackSpec) -> Result<Fallback, Problem> {
    let status = spec.status.as_ref().map(|written| {
        let status = written.parse().ok().filter(|status| (200..600).contains(status));
        status.ok_or_else(|| {
            written.problem("this is not a final HTTP status").fix("use a number from 200 to 599")
        })
    });
    let header = |(name, value): &(At<String>, At<Scalar>)| {
        let lower = name.to_ascii_lowercase();
        if !is_header_name(name) {
            Err(name.problem("this is not a header name").fix("write one like `Cache-Control`"))
        } else if ["connection", "content-length", "transfer-encoding", "upgrade"]
            .contains(&&*lower)
        {
            Err(name.problem(format!("`{}` is the server's to set", name.value)).fix("remove it"))
        } else if value.contains(char::is_control) {
            Err(value.problem("a header's value is one line of text").fix("remove the line break"))
        } else {
            Ok((lower, value.to_string()))
        }
    };
    let body = spec.body.as_ref().map(|body| {
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(body).is_ok();
        (
            body.as_bytes().into(),
            if is_json { "application/json" } else { "text/plain; charset=utf-8" },
        )
    });
    Ok(Fallback {
        status: status.transpose()?,
        headers: spec
            .headers
            .iter()
            .flat_map(|headers| &headers.0)
            .map(header)
            .collect::<Result<_, _>>()?,
        body,
    })
}
