//! The running process: workers, ports, upkeep and shutdown. What a port answers is up to its frontend.

mod connection;
mod datagrams;
mod http;
mod jwks;
mod listener;
mod log;
mod machine;
mod memory;
mod reload;
mod sockets;
mod state_file;
mod upkeep;
mod watch;
mod workers;

use std::{
    num::NonZeroUsize,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::Context;
use tidegate::Engine;
use tokio::{
    runtime::Runtime,
    signal::unix::{Signal, SignalKind, signal},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    kubernetes::KubernetesArgs,
    monitor::Monitor,
    net::{Address, OptionalAddress, ServerTls},
    policy_source::PolicySource,
};
use connection::Port;
pub(crate) use connection::{
    Caller, Connection, Protocol, Stream, Transport, accept_http2, stream_bytes,
};
use connection::{HEAD_TIMEOUT, MAX_HEAD_BYTES};
pub(crate) use datagrams::Datagrams;
pub(crate) use http::{Frontend, Http, Interim, RequestBody};
pub(crate) use jwks::fetch_keys_once;
use listener::Listener;
pub(crate) use log::{Log, dropped_log_lines};
pub(crate) use machine::process_usage;
use memory::MemoryArgs;
use reload::Target;
use sockets::ListeningSocket;
pub(crate) use state_file::{
    FleetFile, FleetKeeper, JournalFile, Keeper, Service, StateFile, create_private, state_folder,
};
use workers::Workers;
pub(crate) use workers::runtime;

#[derive(clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct ServerArgs {
    /// Worker threads [default: one for each core]
    #[arg(long, env = "TIDEGATE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(crate) memory: MemoryArgs,
    /// The most connections to each port. More are turned away
    #[arg(long, env = "TIDEGATE_MAX_CONNECTIONS", value_name = "N", default_value = "50000")]
    max_connections: NonZeroUsize,
    /// Close a client's connection after this long with nothing sent either way
    #[arg(long, env = "TIDEGATE_IDLE_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = parse_timeout)]
    idle_timeout: Duration,
    /// Give up on a client that takes no more of its response for this long
    #[arg(long, env = "TIDEGATE_SEND_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = parse_timeout)]
    send_timeout: Duration,
    /// After SIGTERM, how long requests under way get to finish
    #[arg(long, env = "TIDEGATE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "25s", value_parser = parse_timeout)]
    drain_timeout: Duration,
}

pub(crate) fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(366 * 86_400);
    let timeout = humantime::parse_duration(&text.to_lowercase())
        .ok()
        .filter(|timeout| allowed.contains(timeout));
    timeout.ok_or("write a time from 1ms to 1year, such as 500ms or 30s")
}

/// Whether the server is starting or stopping, and the work it has to wait for when it stops.
#[derive(Clone, Default)]
pub(crate) struct Lifecycle {
    pub(crate) draining: CancellationToken,
    pub(crate) work: TaskTracker,
    pub(crate) awaits_resources: Arc<AtomicBool>,
}

pub(crate) struct Server {
    /// Accepts connections and does the upkeep. Requests run on the workers.
    runtime: Runtime,
    workers: Workers,
    lifecycle: Lifecycle,
    engine: Arc<Engine>,
    monitor: Arc<Monitor>,
    certificates: Vec<Arc<ServerTls>>,
    /// Set if the policy from the file is only a part of what is in force.
    own_policy: Option<tokio::sync::watch::Sender<Arc<tidegate::Policy>>>,
    signals: Signals,
    max_connections: usize,
    idle_timeout: Duration,
    send_timeout: Duration,
    drain_timeout: Duration,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    async fn stop(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

impl Server {
    pub(crate) fn start(
        args: &ServerArgs,
        engine: Arc<Engine>,
        monitor: Arc<Monitor>,
    ) -> anyhow::Result<Self> {
        // The usual soft limit of 1,024 open files is a few hundred proxied clients.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }

        let runtime = workers::runtime()?;
        // Handlers go in before any port opens, since a signal without one ends the process.
        let signals = runtime.block_on(async {
            drop(signal(SignalKind::hangup())?);
            anyhow::Ok(Signals {
                terminate: signal(SignalKind::terminate())?,
                interrupt: signal(SignalKind::interrupt())?,
            })
        })?;
        let threads = args.threads.map_or_else(std::thread::available_parallelism, Ok)?;
        let workers = Workers::start(threads).context("cannot start the worker threads")?;
        monitor.runtimes.lock().extend(workers.0.iter().chain([runtime.handle()]).cloned());
        Ok(Self {
            runtime,
            workers,
            lifecycle: Lifecycle::default(),
            engine,
            monitor,
            certificates: Vec::new(),
            own_policy: None,
            signals,
            max_connections: args.max_connections.get().min(tokio::sync::Semaphore::MAX_PERMITS),
            idle_timeout: args.idle_timeout,
            send_timeout: args.send_timeout,
            drain_timeout: args.drain_timeout,
        })
    }

    pub(crate) fn engine(&self) -> Arc<Engine> {
        self.engine.clone()
    }

    pub(crate) fn monitor(&self) -> Arc<Monitor> {
        self.monitor.clone()
    }

    pub(crate) fn lifecycle(&self) -> Lifecycle {
        self.lifecycle.clone()
    }

    /// From when the server runs, joins the cluster's resources to its policy.
    pub(crate) fn follow_kubernetes(&mut self, args: &KubernetesArgs) -> anyhow::Result<()> {
        let cluster =
            self.runtime.block_on(args.cluster(self.lifecycle.awaits_resources.clone()))?;
        let own = self
            .own_policy
            .insert(tokio::sync::watch::Sender::new(self.engine.policy()))
            .subscribe();
        self.monitor.resources(|_| {});
        self.runtime.spawn(cluster.follow(self.engine(), self.monitor(), own));
        Ok(())
    }

    /// Binds a port, with a frontend of its own for each worker. It answers once the server runs.
    pub(crate) fn open<P: Protocol>(
        &mut self,
        flag: &str,
        address: &Address,
        transport: impl Into<Transport>,
        frontend: impl Fn() -> P,
    ) -> anyhow::Result<Address> {
        let transport: Transport = transport.into();
        let _in_runtime = self.runtime.enter();
        let (socket, address) =
            ListeningSocket::bind(address).with_context(|| cannot_listen(address, flag))?;
        let scheme = format!("{}{}", P::SCHEME, if transport.tls.is_some() { "s" } else { "" });
        tracing::info!("{} is on {}", P::NAME, address.with_scheme(&scheme));

        let timeouts = (self.idle_timeout, self.send_timeout);
        let port = || Arc::new(Port::new(frontend(), transport.clone(), timeouts, &self.lifecycle));
        let listener = Listener {
            socket,
            workers: self.workers.0.iter().map(|worker| (worker.clone(), port())).collect(),
            max_connections: self.max_connections,
            lifecycle: self.lifecycle(),
        };
        self.lifecycle.work.spawn(listener.accept());
        let is_new = |tls: &_| !self.certificates.iter().any(|known| Arc::ptr_eq(known, tls));
        self.certificates.extend(transport.tls.filter(is_new));
        Ok(address)
    }

    /// As [`open`](Self::open), for a port that is on unless it is turned off.
    pub(crate) fn open_optional<P: Protocol>(
        &mut self,
        flag: &str,
        (given, default): (Option<OptionalAddress>, Address),
        tls: Option<Arc<ServerTls>>,
        frontend: impl Fn() -> P,
    ) -> anyhow::Result<Option<Address>> {
        open_unless_off(P::NAME, given, &default, |address| self.open(flag, address, tls, frontend))
    }

    /// Binds a socket for datagrams, and gives it to `serve` on a thread of its own, since datagrams are lost while
    /// their reader is busy. The server before this one may keep the address while it drains, so that is waited for.
    pub(crate) fn open_datagrams<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        (name, flag): (&'static str, &str),
        (given, default): (Option<OptionalAddress>, Address),
        serve: impl Fn(Datagrams) -> F + Send + Sync + 'static,
    ) -> anyhow::Result<()> {
        let open = |address: &Address| {
            let thread = workers::start_thread("datagrams".into())?;
            let _in_runtime = thread.enter();
            let (work, draining) = (&self.lifecycle.work, self.lifecycle.draining.clone());
            match Datagrams::bind(name, address, &draining) {
                Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                    tracing::warn!(
                        "{name} will open when {address} is free; {flag} chooses another"
                    );
                    work.spawn(datagrams::serve_when_free(name, address.clone(), draining, serve));
                }
                bound => {
                    drop(work.spawn(serve(bound.with_context(|| cannot_listen(address, flag))?)))
                }
            }
            Ok(address.clone())
        };
        open_unless_off(name, given, &default, open).map(drop)
    }

    pub(crate) fn idle_timeout(&self) -> Duration {
        self.idle_timeout
    }

    /// Serves until SIGTERM or SIGINT, then drains.
    pub(crate) fn run(
        mut self,
        policy: Option<PolicySource>,
        keeper: Option<&Keeper>,
        fleet_keeper: Option<&FleetKeeper>,
    ) {
        let Lifecycle { draining, work, .. } = self.lifecycle;
        self.runtime.block_on(async {
            if let Some(source) = policy {
                let target = self.own_policy.clone().map_or(Target::Engine(self.engine.clone()), Target::Kubernetes);
                tokio::spawn(reload::follow_policy(target, self.monitor.clone(), source));
            }
            for tls in self.certificates {
                tokio::spawn(reload::follow_certificate(tls));
            }
            tokio::spawn(machine::report_every_second(self.engine.clone()));
            tokio::spawn(jwks::keep_fresh(self.engine.clone()));
            let limits = self.engine.policy().limit_names().len();
            tracing::info!(limits, threads = self.workers.len(), nodes = self.engine.nodes(), "serving");
            tokio::spawn(upkeep::run(self.engine.clone(), self.monitor.clone()));

            self.signals.stop().await;
            keeper.inspect(|keeper| keeper.announce_stop());
            fleet_keeper.inspect(|keeper| keeper.announce_stop());
            tracing::info!("draining");
            draining.cancel();
            work.close();
            // The ports close first, since the server that gets the file will want them.
            tokio::task::yield_now().await;
            keeper.inspect(|keeper| keeper.hand_over());
            tokio::select! {
                () = work.wait() => tracing::info!("stopped"),
                () = tokio::time::sleep(self.drain_timeout) => {
                    tracing::warn!("stopped at the drain timeout, cutting {} connections", work.len());
                }
                () = self.signals.stop() => tracing::warn!("stopped at once, on a second signal"),
            }
        });
        self.engine.leave_fleet();
        self.runtime.shutdown_background();
    }
}

fn cannot_listen(address: &Address, flag: &str) -> String {
    format!("cannot listen on {address}; choose another with {flag}")
}

/// A second server on one machine goes without a default port, rather than fail over one that nobody asked for.
fn open_unless_off(
    name: &str,
    given: Option<OptionalAddress>,
    default: &Address,
    open: impl FnOnce(&Address) -> anyhow::Result<Address>,
) -> anyhow::Result<Option<Address>> {
    match given {
        Some(OptionalAddress(address)) => address.as_ref().map(open).transpose(),
        None => Ok(open(default).map_err(|error| tracing::warn!("{name} is off: {error:#}")).ok()),
    }
}
