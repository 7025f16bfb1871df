//! Puts changed policies and certificates in force. A bad file leaves the old one there.

use std::{io, sync::Arc};

use tidegate::{Engine, LoadError, Policy, document::Change};
use tokio::task::spawn_blocking;

use super::{jwks, watch::Watch};
use crate::{monitor::Monitor, net::ServerTls, policy_source::PolicySource};

/// Where a policy goes when its file has changed.
pub(super) enum Target {
    Engine(Arc<Engine>),
    /// To be joined with the resources.
    Kubernetes(tokio::sync::watch::Sender<Arc<Policy>>),
}

impl Target {
    fn current(&self) -> Arc<Policy> {
        match self {
            Self::Engine(engine) => engine.policy(),
            Self::Kubernetes(own) => own.borrow().clone(),
        }
    }
}

/// The files are watched from this call on, and not only once the future runs, since a writer is noticed only by
/// the writes that come after that.
pub(super) fn follow_policy(
    target: Target,
    monitor: Arc<Monitor>,
    source: PolicySource,
) -> impl Future<Output = io::Result<()>> {
    let watch = Watch::new(target.current().files());
    async move { reload_on_change(watch?, target, monitor, source).await }
}

async fn reload_on_change(
    mut watch: Watch,
    target: Target,
    monitor: Arc<Monitor>,
    source: PolicySource,
) -> io::Result<()> {
    let mut last_error = None;
    loop {
        let cause = watch.changed().await;
        let loaded = spawn_blocking({
            let source = source.clone();
            move || (source.other_files(), source.load())
        });
        let (other_files, loaded) = loaded.await?;
        let read = match &loaded {
            Ok((policy, _)) => policy.files(),
            Err(error) => {
                error.downcast_ref().map_or(std::slice::from_ref(&source.path), LoadError::files)
            }
        };
        // With SIGHUP the operator says that the files are complete.
        if !watch.files.confirm_read(&[read, &other_files].concat()) && cause.is_some() {
            continue;
        }
        let result = match loaded {
            Ok((policy, warnings)) => {
                let is_news = cause.is_none()
                    || last_error.is_some()
                    || policy.version() != target.current().version();
                if is_news { install(&target, &monitor, policy, &warnings).await } else { Ok(()) }
            }
            Err(error) => Err(format!("{error:#}")),
        };
        let error = result.err().inspect(|_| watch.files.retry());
        let is_news = cause != Some(Change::Possible) || error != last_error;
        monitor.reloaded(error.clone(), is_news);
        if is_news {
            for problem in error.iter().flat_map(|error| error.lines()) {
                tracing::error!("reload failed, and the old policy stays in force: {problem}");
            }
        }
        last_error = error;
    }
}

async fn install(
    target: &Target,
    monitor: &Monitor,
    policy: Policy,
    warnings: &[String],
) -> Result<(), String> {
    let current = target.current();
    policy.check_tables_against(&current).map_err(|error| error.to_string())?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // With a new issuer's keys not yet here, every signed-in user would be anonymous for a moment.
    if let Some(keys) = policy.remote_keys()
        && current.remote_keys().is_none_or(|old| old.url() != keys.url())
    {
        jwks::refresh(keys).await;
    }

    match target {
        Target::Engine(engine) => {
            monitor.put_in_force(engine, policy).map_err(|error| error.to_string())?
        }
        Target::Kubernetes(own) => drop(own.send_replace(policy.into())),
    }
    Ok(())
}

pub(super) async fn follow_certificate(tls: Arc<ServerTls>) -> io::Result<()> {
    let mut watch = Watch::new(&tls.files())?;
    loop {
        let cause = watch.changed().await;
        match tls.reload() {
            Ok(()) if cause == Some(Change::Possible) => {}
            Ok(()) => tracing::info!("certificate reloaded"),
            Err(error) => {
                watch.files.retry();
                tracing::error!("the old certificate stays in force: {error:#}");
            }
        }
    }
}
