//! `serve --kubernetes`: watches `RateLimitPolicy` resources, joins them to the server's own policy, and reports on each.

mod definition;
mod object;
mod tracked;
mod version;

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use futures_util::{StreamExt, stream::FuturesUnordered};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher::{self, Event},
};
use serde_json::Value;
use tidegate::{Engine, Policy};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::monitor::{Monitor, Resources};
pub(crate) use definition::definition;
use object::{Object, PLURAL};
use tracked::Tracked;

/// After a failure. It is short, so that a change made during an outage is soon in force.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long a connection that has gone silent can go unnoticed, near enough.
const WATCH_SECONDS: u32 = 30;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_WRITES: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub(crate) struct KubernetesArgs {
    /// Also enforce RateLimitPolicy resources. POLICY is then optional
    #[arg(long, env = "TIDEGATE_KUBERNETES", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) kubernetes: bool,
    /// The namespace to watch [default: the pod's own, or kubectl's]
    #[arg(long, env = "TIDEGATE_NAMESPACE", value_name = "NAME", requires = "kubernetes")]
    namespace: Option<String>,
    /// Watch every namespace. Each acts on the traffic that `namespaces` in POLICY gives it
    #[arg(long, env = "TIDEGATE_ALL_NAMESPACES", requires = "kubernetes", conflicts_with = "namespace", value_parser = clap::builder::BoolishValueParser::new())]
    all_namespaces: bool,
    /// Watch only the resources that have these labels, such as gateway=public
    #[arg(long, env = "TIDEGATE_SELECTOR", value_name = "LABELS", requires = "kubernetes")]
    selector: Option<String>,
}

pub(crate) struct Cluster {
    client: Client,

    /// `None` for all.
    namespace: Option<String>,
    selector: String,
    /// Until the resources are first in force.
    awaited: Arc<AtomicBool>,
}

/// A namespace and a name.
type Key = (String, String);

impl KubernetesArgs {
    /// Reads the credentials, and does not yet connect.
    pub(crate) async fn cluster(&self, awaited: Arc<AtomicBool>) -> anyhow::Result<Cluster> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let client = Client::try_default()
            .await
            .context("--kubernetes needs a pod's service account, or a kubeconfig")?;
        let namespace = self.namespace.as_deref().unwrap_or(client.default_namespace()).to_owned();
        awaited.store(true, Relaxed);
        Ok(Cluster {
            awaited,
            client,
            namespace: (!self.all_namespaces).then_some(namespace),
            selector: self.selector.clone().unwrap_or_default(),
        })
    }
}

#[derive(Default)]
struct Known {
    resources: BTreeMap<Key, Tracked>,
    /// A listing that is under way. Until it is whole, the old resources stay.
    listing: Vec<Object>,
    has_listed: bool,
    is_stale: bool,
}

impl Known {
    fn take_in(&mut self, event: Event<Object>) {
        let key = |object: &Object| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => self.listing.clear(),
            Event::InitApply(object) => self.listing.push(object),
            Event::InitDone => {
                let mut old = std::mem::take(&mut self.resources);
                let update =
                    |object| (key(&object), Tracked::update(old.remove(&key(&object)), object).0);
                self.resources = self.listing.drain(..).map(update).collect();
                (self.has_listed, self.is_stale) = (true, true);
            }
            Event::Apply(object) => {
                let key = key(&object);
                let (tracked, is_news) = Tracked::update(self.resources.remove(&key), object);
                self.resources.insert(key, tracked);
                self.is_stale |= is_news;
            }
            Event::Delete(object) => {
                self.is_stale |= self.resources.remove(&key(&object)).is_some()
            }
        }
    }
}

impl Cluster {
    fn api(&self, namespace: Option<&str>) -> Api<Object> {
        match namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// `own` is the server's own policy.
    pub(crate) async fn follow(
        self,
        engine: Arc<Engine>,
        monitor: Arc<Monitor>,
        mut own: watch::Receiver<Arc<Policy>>,
    ) {
        tracing::info!(
            "watching {PLURAL} in {}",
            self.namespace.as_deref().unwrap_or("all namespaces")
        );
        let settings = watcher::Config::default().timeout(WATCH_SECONDS).labels(&self.selector);
        let mut events = pin!(
            watcher::watcher(self.api(self.namespace.as_deref()), settings)
                .then(async |event| {
                    // The watcher tries again as soon as it is asked for more.
                    if event.is_err() {
                        sleep(RETRY_AFTER).await;
                    }
                    event
                })
                .ready_chunks(1_000)
        );
        let (mut known, mut writes) = (Known::default(), FuturesUnordered::new());
        let (mut last_trouble, mut last_write_error) = (None, None);
        loop {
            tokio::select! {
                Some(batch) = events.next() => for event in batch {
                    let trouble = event.map(|event| known.take_in(event)).err().map(|error| explained(&error));

                    if let Some(trouble) = trouble.as_ref().filter(|_| trouble != last_trouble) {
                        tracing::error!("cannot watch {PLURAL}, and those known stay in force: {trouble}");
                    }
                    monitor.resources(|resources| resources.watch_errors += u64::from(trouble.is_some()));
                    last_trouble = trouble;
                },
                Ok(()) = own.changed() => known.is_stale = true,
                Some((key, written)) = writes.next() => if let Err(error) = written {
                    known.resources.get_mut(&key).into_iter().for_each(|one| one.may_write_at = Instant::now() + RETRY_AFTER);
                    if let Some(error) = error && last_write_error.as_ref() != Some(&error) {
                        tracing::error!("cannot write a resource's status: {}", last_write_error.insert(error));
                    }
                },
                () = sleep(RETRY_AFTER) => {}
            }
            let now = Instant::now();

            if known.has_listed && std::mem::take(&mut known.is_stale) {
                let own = own.borrow_and_update().clone();
                if let Err(error) = self.install(own, &mut known, &engine, &monitor).await {
                    tracing::error!("the old policy stays in force: {error:#}");
                }
            }
            let patches = known
                .resources
                .iter_mut()
                .filter_map(|(key, one)| Some((key.clone(), one.take_patch(now)?)));
            writes.extend(
                patches
                    .take(MAX_WRITES - writes.len())
                    .map(|(key, patch)| self.write_status(key, patch)),
            );
        }
    }

    async fn install(
        &self,
        own: Arc<Policy>,
        known: &mut Known,
        engine: &Arc<Engine>,
        monitor: &Arc<Monitor>,
    ) -> anyhow::Result<()> {
        let candidates: Vec<_> = known.resources.values().map(Tracked::candidates).collect();
        let (namespace, engine, told) = (self.namespace.clone(), engine.clone(), monitor.clone());
        let reports = tokio::task::spawn_blocking(move || {
            let (policy, reports) = own.with_resources(&candidates, namespace.as_deref());
            told.put_in_force(&engine, policy).map(|()| reports)
        });
        for (((namespace, name), tracked), report) in
            known.resources.iter_mut().zip(reports.await??)
        {
            if let Some(error) = tracked.conclude(&report) {
                tracing::error!("{namespace}/{name} is not accepted: {error}");
            }
        }
        let accepted = known.resources.values().filter(|tracked| tracked.is_accepted()).count();
        let rejected = known.resources.len() - accepted;
        monitor.resources(|resources| *resources = Resources { accepted, rejected, ..*resources });
        self.awaited.store(false, Relaxed);
        Ok(())
    }

    /// Fails without a word if the resource has changed or gone meanwhile.
    async fn write_status(&self, key: Key, patch: Value) -> (Key, Result<(), Option<String>>) {
        let (api, options, patch) =
            (self.api(Some(&key.0)), PatchParams::default(), Patch::Merge(patch));
        let written = match timeout(WRITE_TIMEOUT, api.patch_status(&key.1, &options, &patch)).await
        {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(kube::Error::Api(status))) => {
                Err((![404, 409].contains(&status.code)).then(|| status.message.clone()))
            }
            Ok(Err(error)) => Err(Some(error.to_string())),
            Err(_) => Err(Some("the API server did not answer".into())),
        };
        (key, written)
    }
}

fn explained(error: &watcher::Error) -> String {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
            "the cluster does not know them; run `tidegate schema --crd | kubectl apply -f -`"
                .into()
        }
        _ => error.to_string(),
    }
}
