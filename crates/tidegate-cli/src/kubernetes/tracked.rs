//! One resource: its versions, and the status that it should have.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use serde_json::{Value, json};
use tidegate::policy::{Resource, ResourceReport};
use tokio::time::Instant;

use super::{object::Object, version::Version};

/// Replicas disagree while the server's own policy is changing, and must not overwrite each other without end.
const REWRITE_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Tracked {
    uid: Option<String>,
    resource_version: Option<String>,
    latest: Arc<Version>,
    last_good: Option<Arc<Version>>,
    observed: Value,
    /// Without the time of its condition.
    wanted: Value,
    pub(super) may_write_at: Instant,
}

impl Tracked {
    /// Says whether the policy has to be built again.
    pub(super) fn update(old: Option<Self>, object: Object) -> (Self, bool) {
        let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
        let (uid, generation) = (object.uid(), object.metadata.generation.unwrap_or(0));
        let (resource_version, observed) = (object.resource_version(), object.status);
        let version =
            |generation, spec: &str| Arc::new(Version::new(&namespace, &name, generation, spec));
        let old = old.filter(|old| old.uid == uid);
        let last_good = old.as_ref().and_then(|old| old.last_good.clone());
        // Another replica may have seen a good version that this one missed.
        let is_newer = |kept: &i64| {
            *kept < generation && last_good.as_ref().is_none_or(|own| own.generation < *kept)
        };
        let recorded = observed["generationInForce"]
            .as_i64()
            .filter(is_newer)
            .zip(observed["specInForce"].as_str());
        let recorded = recorded.map(|(kept, spec)| version(kept, spec));
        if let Some(old) =
            old.filter(|old| old.latest.generation == generation && recorded.is_none())
        {
            return (Self { resource_version, observed, ..old }, false);
        }
        let latest = version(generation, object.spec.as_ref().map_or("{}", |spec| spec.get()));
        let (last_good, wanted, may_write_at) =
            (recorded.or(last_good), Value::Null, Instant::now());
        (Self { uid, resource_version, latest, last_good, observed, wanted, may_write_at }, true)
    }

    /// The newest first.
    fn usable(&self) -> impl Iterator<Item = (&Arc<Version>, &Arc<Resource>)> {
        let older = self.last_good.iter().filter(|good| !Arc::ptr_eq(good, &self.latest));
        [&self.latest]
            .into_iter()
            .chain(older)
            .filter_map(|version| Some((version, version.parsed.as_ref().ok()?)))
    }

    pub(super) fn candidates(&self) -> Vec<Arc<Resource>> {
        self.usable().map(|(_, resource)| resource.clone()).collect()
    }

    /// Takes in what came of its candidates. Returns the error, if that is news.
    pub(super) fn conclude(&mut self, report: &ResourceReport) -> Option<String> {
        let in_force = self.usable().nth(report.errors.len()).map(|(version, _)| version.clone());
        let error = match &self.latest.parsed {
            Err(error) => Some(error.clone()),
            Ok(_) => report.errors.first().map(|error| self.latest.in_words(error.problems())),
        };
        let (reason, message) = match (&error, &in_force) {
            (None, _) if report.warnings.is_empty() => ("Accepted", "In force".into()),
            (None, _) => {
                ("Accepted", format!("In force, but {}", self.latest.in_words(&report.warnings)))
            }
            (Some(error), Some(good)) => {
                ("Invalid", format!("{error}. Generation {} stays in force", good.generation))
            }
            (Some(error), None) => ("Invalid", error.clone()),
        };
        self.last_good = in_force.or(self.last_good.take());
        let (generation, status) =
            (self.latest.generation, if error.is_none() { "True" } else { "False" });
        let mut wanted = json!({
            "observedGeneration": generation,
            "limits": report.limits,
            "conditions": [{"type": "Accepted", "status": status, "reason": reason, "message": message, "observedGeneration": generation}],
        });
        if let Some(good) = &self.last_good {
            (wanted["generationInForce"], wanted["specInForce"]) =
                (good.generation.into(), good.text.clone().into());
        }
        if wanted == self.wanted {
            return None;
        }
        (self.wanted, self.may_write_at) = (wanted, Instant::now());
        error.map(|_| message)
    }

    pub(super) fn is_accepted(&self) -> bool {
        self.wanted["conditions"][0]["status"] == "True"
    }

    /// The change to make to it now, if there is one. It applies only to the object as it was last seen.
    pub(super) fn take_patch(&mut self, now: Instant) -> Option<Value> {
        let (had, wanted) =
            (&self.observed["conditions"][0], self.wanted["conditions"][0].as_object()?);
        let is_current = wanted.iter().all(|(name, value)| had[name] == *value)
            && self
                .wanted
                .as_object()?
                .iter()
                .all(|(name, value)| name == "conditions" || self.observed[name] == *value);
        if is_current || now < self.may_write_at {
            return None;
        }
        let since =
            had.get("lastTransitionTime").filter(|_| had["status"] == wanted["status"]).cloned();
        let mut status = self.wanted.clone();
        status["conditions"][0]["lastTransitionTime"] =
            since.unwrap_or_else(|| format!("{:.0}", jiff::Timestamp::now()).into());
        self.may_write_at = now + REWRITE_AFTER;
        Some(json!({"metadata": {"resourceVersion": self.resource_version}, "status": status}))
    }
}
