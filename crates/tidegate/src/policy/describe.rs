//! A policy in plain words.

use std::{fmt, time::Duration};

use tidegate_core::Algorithm;

use super::{
    Policy,
    attributes::Derivation,
    limit::{Cost, Limit, Sharing, Tier},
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
        if !self.deny.is_empty() {
            writeln!(out, "deny\n  Refused with 403 when {}.\n", self.deny)?;
        }
        if !self.allow.is_empty() {
            writeln!(out, "allow\n  No limit applies when {}.\n", self.allow)?;
        }
        for limit in &self.limits {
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
    fn sentences(&self, limit: &Limit) -> Vec<String> {
        let key: Vec<&str> = limit.key.iter().map(|read| self.attributes.name(read)).collect();
        let who = match key[..] {
            [] => "All requests together get".to_owned(),
            [one] => format!("Each {one} gets"),
            _ => format!("Each combination of {} gets", key.join(" and ")),
        };
        let mut sentences = vec![format!("{who} {}", limit.tiers[0])];
        if !limit.selects.is_empty() {
            sentences.push(format!("Applies when {}", limit.selects));
        }
        if !limit.except.is_empty() {
            sentences.push(format!("Does not apply when {}", limit.except));
        }
        sentences.extend(limit.overrides.iter().map(|special| match special.tier {
            Some(tier) => format!("When {}: {}", special.selects, limit.tiers[tier]),
            None => format!("When {}: unlimited", special.selects),
        }));
        if !key.is_empty() {
            let fate = match limit.on_missing {
                OnMissing::Skip => "skip this limit",
                OnMissing::Shared => "share one counter",
                OnMissing::Deny => "are refused with 403",
            };
            sentences.push(format!("Requests with no {} {fate}", key.join(" or no ")));
        }
        match &limit.cost {
            Cost::OfRequest => {}
            Cost::Fixed(cost) => sentences.push(format!("Each request costs {cost}")),
            Cost::Attribute(read) => {
                sentences.push(format!("Each request costs its {}", self.attributes.name(read)))
            }
        }
        let Sharing { sync, headroom, shards, on_store_error } = limit.sharing;
        sentences.extend(match sync {
            SyncMode::Exact => None,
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
        let longest =
            quota.max_wait().map(|wait| humantime::format_duration(Duration::from_micros(wait)));
        match (quota.queue, longest) {
            (None, None) => Ok(()),
            (Some(queue), None) => write!(out, "; {queue} more may wait"),
            (None, Some(longest)) => write!(out, "; more may wait up to {longest}"),
            (Some(queue), Some(longest)) => write!(out, "; {queue} more may wait up to {longest}"),
        }
    }
}
