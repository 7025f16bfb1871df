//! A policy in plain words.

use std::{fmt, time::Duration};

use tidegate_core::{Algorithm, Micros};

use super::{
    Policy,
    attributes::Derivation,
    limit::{Ban, Concurrency, Cost, Count, Kind, Limit, Sharing, Tier},
    matching::list_some,
    spec::{OnMissing, OnStoreError, SyncMode},
};

impl fmt::Display for Policy {
    /// Says what each limit admits, in the order of the file.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for attribute in &self.attributes.list {
            if let Derivation::Defined { from, table: Some(table), .. } = &attribute.derivation {
                let sources: Vec<&str> =
                    from.iter().map(|read| self.attributes.name(read)).collect();
                let header = if table.has_header { ", below a header row" } else { "" };
                let (sources, keys) = (sources.join(" or "), table.values().len());
                writeln!(
                    out,
                    "{}\n  Looks up {sources} in a table of {keys}{header}.\n",
                    attribute.name
                )?;
            }
        }
        if let Some(owners) = &self.owners {
            let (hosts, domains) = (owners.by_host.len(), owners.by_domain.len());
            writeln!(
                out,
                "namespaces\n  With --kubernetes, resources act on their own namespace's traffic. Hosts given: {hosts}. Domains: {domains}.\n"
            )?;
        }
        if !self.deny.is_empty() {
            writeln!(out, "deny\n  Refused with 403 when {}.\n", self.deny)?;
        }
        if !self.allow.is_empty() {
            writeln!(out, "allow\n  No limit applies when {}.\n", self.allow)?;
        }
        for limit in self.written_limits() {
            writeln!(out, "{}", limit.name)?;
            for sentence in self.sentences(limit) {
                writeln!(out, "  {sentence}.")?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

impl Policy {
    /// What a limit admits, in one sentence.
    #[doc(hidden)]
    pub fn summary_of(&self, limit: &str) -> Option<String> {
        Some(self.summary(&self.limits[*self.position_of(limit).ok()? as usize]) + ".")
    }

    /// Each different `key` of its limits, such as `user and path`.
    #[doc(hidden)]
    pub fn key_names(&self) -> Vec<String> {
        let keys = self.written_limits().iter().filter(|limit| !limit.key.is_empty());
        let keys: std::collections::BTreeSet<_> =
            keys.map(|limit| self.key(limit).join(" and ")).collect();
        keys.into_iter().collect()
    }

    fn key(&self, limit: &Limit) -> Vec<&str> {
        limit.key.iter().map(|read| self.attributes.name(read)).collect()
    }

    fn summary(&self, limit: &Limit) -> String {
        let key = self.key(limit);
        let who = match key[..] {
            [] => "All requests together get".to_owned(),
            [one] => format!("Each {one} gets"),
            _ => format!("Each combination of {} gets", key.join(" and ")),
        };
        if limit.is_unlimited {
            "Unlimited".to_owned()
        } else {
            format!("{who} {}", limit.own_allowance())
        }
    }

    fn sentences(&self, limit: &Limit) -> Vec<String> {
        let (mut sentences, key) = (vec![self.summary(limit)], self.key(limit));
        if !limit.selects.is_empty() {
            sentences.push(format!("Applies when {}", limit.selects));
        }
        if !limit.except.is_empty() {
            sentences.push(format!("Does not apply when {}", limit.except));
        }
        if !limit.replaces.is_empty() {
            let names = limit.replaces.iter().map(|&at| self.limits[at as usize].name.clone());
            sentences.push(format!("Takes the place of {}", list_some(names, " and ")));
        }
        if limit.is_unlimited {
            return sentences;
        }
        if limit.is_fair() {
            let names: Vec<_> =
                limit.fair_by.iter().map(|read| self.attributes.name(read)).collect();
            sentences.push(format!(
                "When that runs short, each {} gets a fair share of it",
                names.join(" and ")
            ));
        }
        sentences.extend(limit.overrides.iter().map(|special| match special.tier {
            Some(0) => format!("When {}: {}", special.selects, weight(special.weight)),
            Some(tier) if special.weight.is_some() => {
                format!(
                    "When {}: {}, with {}",
                    special.selects,
                    limit.allowance(&limit.tiers[tier]),
                    weight(special.weight)
                )
            }
            Some(tier) => {
                format!("When {}: {}", special.selects, limit.allowance(&limit.tiers[tier]))
            }
            None => format!("When {}: unlimited", special.selects),
        }));
        if !key.is_empty() {
            let fate = match limit.on_missing {
                OnMissing::Address if limit.counts_rejected_by_address => {
                    "skip this limit, but one whose credential is rejected is counted by its address unless another limit counts its client"
                }
                OnMissing::Address | OnMissing::Skip => "skip this limit",
                OnMissing::Shared => "share one counter",
                OnMissing::Deny => "are refused with 403",
            };
            sentences.push(format!("Requests with no {} {fate}", key.join(" or no ")));
        }
        match &limit.cost {
            Cost::OfRequest => {}
            Cost::Fixed(1) if !matches!(limit.kind, Kind::Rate) => {}
            Cost::Fixed(cost) => sentences.push(format!("Each request costs {cost}")),
            Cost::Attribute(read) => {
                sentences.push(format!("Each request costs its {}", self.attributes.name(read)))
            }
        }
        sentences.extend(limit.about_work_in_flight());
        let Sharing { sync, headroom, shards, on_store_error } = limit.sharing;
        sentences.extend(match sync {
            SyncMode::Exact => None,
            SyncMode::Local if limit.tiers.is_empty() || limit.auto_min().is_some() => None,
            SyncMode::Lease => {
                Some("On Redis, each node prepays blocks and spends them by itself".to_owned())
            }
            SyncMode::Local => Some(format!(
                "Each node enforces {}% of that, divided by the number of nodes",
                100.0 + headroom as f64 / 1e4
            )),
        });
        if shards > 1 {
            sentences.push(format!("On Redis, each counter is split into {shards} shards"));
        }
        sentences.extend(match on_store_error {
            OnStoreError::Local => None,
            _ if limit.shadow => None,
            OnStoreError::Allow => Some("While Redis is down it does not apply".to_owned()),
            OnStoreError::Deny => Some("While Redis is down it refuses with 503".to_owned()),
        });
        if limit.shadow {
            sentences.push("In shadow: it counts and reports, but refuses nobody".to_owned());
        } else if let Some(fallback) = &limit.fallback {
            let status =
                fallback.status.map(|status| format!(", with status {status}")).unwrap_or_default();
            sentences.push(format!("A refused client gets the fallback{status}"));
        }
        sentences
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (quota, capacity) = (&self.quota, self.rule.capacity());
        let rate = quota.rate;
        if capacity == 0 {
            return out.write_str("nothing: every request is refused");
        }
        match quota.algorithm() {
            Algorithm::TokenBucket => write!(out, "{capacity} at once, refilled at {rate}")?,
            Algorithm::LeakyBucket => write!(out, "{rate}, evenly spaced")?,
            Algorithm::FixedWindow => {
                let zone =
                    quota.timezone.as_ref().and_then(|zone| zone.iana_name()).unwrap_or("UTC");
                write!(out, "{rate}, in fixed windows on the {zone} clock")?;
            }
            Algorithm::SlidingLog => write!(out, "{rate}, counted exactly over a sliding period")?,
            Algorithm::SlidingWindow => {
                write!(out, "{rate}, over a sliding period of {} slices", quota.slices())?
            }
        }
        out.write_str(&waiting(quota.queue, quota.max_wait()))
    }
}

pub(super) fn spoken(time: Micros) -> impl fmt::Display {
    humantime::format_duration(Duration::from_micros(time))
}

fn percent(millionths: u64) -> String {
    format!("{}%", millionths as f64 / 1e4)
}

pub(crate) fn weight(thousandths: Option<u32>) -> String {
    format!("a weight of {}", thousandths.map_or(1.0, |weight| f64::from(weight) / 1e3))
}

fn waiting(queue: Option<u64>, max_wait: Option<Micros>) -> String {
    match (queue, max_wait.map(spoken)) {
        (None, None) => String::new(),
        (Some(queue), None) => format!("; {queue} more may wait"),
        (None, Some(longest)) => format!("; more may wait up to {longest}"),
        (Some(queue), Some(longest)) => format!("; {queue} more may wait up to {longest}"),
    }
}

fn breaker_allowance(breaker: tidegate_core::control::BreakerSettings) -> String {
    let slow =
        breaker.slow.map(|slow| format!(" or take over {}", spoken(slow))).unwrap_or_default();
    let (open_for, share, window) =
        (spoken(breaker.open_for), percent(breaker.errors), spoken(breaker.window));
    format!(
        "nothing for {open_for} once {share} of at least {} calls in {window} fail{slow}",
        breaker.min_calls
    )
}

impl Limit {
    /// What it admits where no override holds.
    fn own_allowance(&self) -> String {
        match (self.kind, self.tiers.first()) {
            (Kind::Breaker(breaker), _) => breaker_allowance(breaker),
            (_, tier) => tier.map(|tier| self.allowance(tier)).unwrap_or_default(),
        }
    }

    /// What one of its tiers admits.
    pub(crate) fn allowance(&self, tier: &Tier) -> String {
        let waiting =
            self.queue.map(|queue| waiting(queue.size, Some(queue.max_wait))).unwrap_or_default();
        match self.kind {
            Kind::Rate => format!("{tier}{waiting}"),
            Kind::Concurrency(Concurrency { auto_min, .. }) => {
                let most = tier.rule.capacity();
                match auto_min {
                    Some(min) => format!(
                        "as many in flight as the backend can take, from {min} to {most}{waiting}"
                    ),
                    None => format!("{most} in flight at once{waiting}"),
                }
            }
            Kind::Breaker(breaker) => breaker_allowance(breaker),
        }
    }

    fn about_work_in_flight(&self) -> impl Iterator<Item = String> {
        let adapt = self.adapt.as_ref().map(|adapt| {
            let over = adapt.thresholds;
            let signals = [
                over.latency.map(|most| format!("p95 latency is over {}", spoken(most))),
                over.errors.map(|most| format!("errors are over {}", percent(most))),
                over.queue.map(|most| format!("over {most} are in flight")),
                over.cpu.map(|most| format!("CPU is over {}", percent(most))),
                over.memory.map(|most| format!("memory is over {}", percent(most))),
            ];
            let floor = percent(adapt.floor.0 * 10_000 / adapt.floor.1 * 100);
            format!(
                "Falls to {floor} of that while {}",
                signals.into_iter().flatten().collect::<Vec<_>>().join(", or ")
            )
        });
        let sentences = [
            self.reserve.as_ref().map(|reserve| {
                format!("The last {} is kept for when {}", percent(reserve.share), reserve.selects)
            }),
            self.count.as_ref().map(|count| match count {
                Count::Errors => "Only requests that fail stay charged".to_owned(),
                Count::Statuses(statuses) => {
                    format!("Only requests answered with {statuses:?} stay charged")
                }
            }),
            self.settle_from
                .as_ref()
                .map(|header| format!("The charge is corrected to the response's {header}")),
            self.ban.as_ref().map(|Ban { duration, strikes }| {
                let (within, lasts) =
                    (spoken(strikes.quota.rate.period()), spoken(duration.quota.rate.period()));
                format!(
                    "{} refusals within {within} bring a ban for {lasts}",
                    strikes.rule.capacity() + 1
                )
            }),
            self.quota_mode
                .then(|| "Refuses only if every limit in quota mode is used up".to_owned()),
            self.charge_refused
                .then(|| "Is charged for refused requests too, even into debt".to_owned()),
            self.warm_up.map(|length| {
                format!("Starts at a third of that, and rises to all of it in {}", spoken(length))
            }),
            adapt,
            self.needs_completion().then(|| {
                "Behind a gateway, it applies only if that reports how requests end".to_owned()
            }),
        ];
        sentences.into_iter().flatten()
    }
}
