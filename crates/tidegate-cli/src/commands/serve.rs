//! `tidegate serve`

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use tidegate::Engine;

use super::{admin_args::AdminArgs, redis_args::RedisCredentialArgs};
use crate::{
    frontends::{
        api::{Access, Api},
        completions::Completions,
        envoy::{Grpc, RateLimitService},
        haproxy::Agent,
        proxy::{Proxy, ProxySettings},
    },
    json_lines::JsonLines,
    kubernetes::KubernetesArgs,
    monitor::{Monitor, RefusalLog},
    net::{Address, OptionalAddress, Origin, ServerTls},
    policy_source::PolicySource,
    server::{
        FleetFile, FleetKeeper, Http, Keeper, Log, Server, ServerArgs, Service, StateFile,
        Transport, parse_timeout,
    },
};

#[derive(clap::Args)]
#[command(mut_arg("path", |path| path.required(false).required_unless_present("kubernetes")))]
pub(crate) struct Args {
    #[command(flatten)]
    policy: Option<PolicySource>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    api: ApiArgs,
    #[command(flatten)]
    proxy: ProxyArgs,
    #[command(flatten)]
    redis: RedisArgs,
    #[command(flatten)]
    admin: AdminArgs,
    /// Where refusals are logged, as JSON lines: a file, stdout, stderr or off
    #[arg(long, env = "TIDEGATE_REFUSAL_LOG", value_name = "FILE", default_value = "stdout")]
    refusal_log: JsonLines,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    kubernetes: KubernetesArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "State")]
struct StateArgs {
    /// The file that keeps counters, bans and overrides over a restart, or `off`. With Redis, it keeps what Redis has yet to be told [default: in ~/.local/state/tidegate]
    #[arg(long, env = "TIDEGATE_STATE", value_name = "FILE")]
    state: Option<PathBuf>,
    /// How often all of it is written. Limits of an hour or longer are also journaled, four times a second
    #[arg(long, env = "TIDEGATE_STATE_INTERVAL", value_name = "TIME", default_value = "5s", value_parser = parse_timeout)]
    state_interval: Duration,
}

impl StateArgs {
    /// Claims the file that was named with `at`, or else the `default` one. `loss` says what goes without a file.
    fn claim<T>(
        &self,
        policy: &Path,
        at: fn(&Path) -> anyhow::Result<T>,
        default: impl FnOnce() -> anyhow::Result<T>,
        loss: &str,
    ) -> anyhow::Result<Option<T>> {
        let Some(path) = &self.state else {
            // A read-only container has no use for a file that nobody asked for.
            let warn = |error| tracing::warn!("{loss}: {error:#}. Choose a file with --state");
            return Ok(default().map_err(warn).ok());
        };
        if path == Path::new("off") {
            return Ok(None);
        }
        if path
            .canonicalize()
            .is_ok_and(|path| policy.canonicalize().is_ok_and(|policy| path == policy))
        {
            bail!("--state names the policy itself");
        }
        at(path).map(Some)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Redis")]
struct RedisArgs {
    /// Share counters through redis://, rediss://, redis+cluster://, redis+sentinel:// or unix:PATH [default: in memory]
    #[arg(long, env = "TIDEGATE_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
    /// How long Redis may stay silent before on_store_error takes over
    #[arg(long, env = "TIDEGATE_REDIS_TIMEOUT", value_name = "TIME", default_value = "100ms", value_parser = parse_timeout)]
    redis_timeout: Duration,
    /// Starts every key, and so keeps fleets apart on one Redis
    #[arg(long, env = "TIDEGATE_REDIS_PREFIX", value_name = "PREFIX", default_value = "tidegate")]
    redis_prefix: String,
    #[command(flatten)]
    credentials: RedisCredentialArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Decision API")]
struct ApiArgs {
    /// Where to serve /v1/*, /healthz and /readyz. Off loopback it needs --token, --tls-client-ca or --trust-network
    #[arg(long, env = "TIDEGATE_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    listen: Address,
    /// Where to serve Envoy's ext_proc and RateLimitService, or `off`. It has the same guards and TLS as --listen [default: 127.0.0.1:8081]
    #[arg(long, env = "TIDEGATE_GRPC", value_name = "ADDRESS")]
    grpc: Option<OptionalAddress>,
    /// Where to serve HAProxy's SPOE, or `off`. It has the same guards and TLS as --listen [default: 127.0.0.1:8083]
    #[arg(long, env = "TIDEGATE_SPOE", value_name = "ADDRESS")]
    spoe: Option<OptionalAddress>,
    /// Where gateways report how requests end, in datagrams, or `off` [default: the address of --listen, over UDP]
    #[arg(long, env = "TIDEGATE_REPORTS", value_name = "ADDRESS")]
    reports: Option<OptionalAddress>,
    /// Give Envoy only the statuses, and no headers or body for its clients
    #[arg(long, env = "TIDEGATE_GRPC_BARE", value_parser = clap::builder::BoolishValueParser::new())]
    grpc_bare: bool,
    /// Callers must send this in X-Tidegate-Token, or as a bearer token. Prefer the variable or a file: flags show in `ps`
    #[arg(long, env = "TIDEGATE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Read the token from a file
    #[arg(long, env = "TIDEGATE_TOKEN_FILE", value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, env = "TIDEGATE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM key of --tls-cert
    #[arg(long, env = "TIDEGATE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Callers must show a certificate signed by one of these PEM authorities
    #[arg(long, env = "TIDEGATE_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// Let anyone who can reach the port spend anyone's quota
    #[arg(long, env = "TIDEGATE_TRUST_NETWORK", value_parser = clap::builder::BoolishValueParser::new())]
    trust_network: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reverse proxy")]
struct ProxyArgs {
    /// Where clients reach the proxy
    #[arg(long, env = "TIDEGATE_PROXY", value_name = "ADDRESS", requires = "upstream")]
    proxy: Option<Address>,
    /// The backend: http://, https://, h2c:// for HTTP/2 without TLS, or unix:PATH
    #[arg(long, env = "TIDEGATE_UPSTREAM", value_name = "URL", requires = "proxy")]
    upstream: Option<String>,
    /// Send the backend this Host instead of the client's
    #[arg(long, env = "TIDEGATE_UPSTREAM_HOST", value_name = "HOST", requires = "upstream")]
    upstream_host: Option<http::HeaderValue>,
    /// Trust these PEM authorities for an https:// backend, instead of the system's
    #[arg(long, env = "TIDEGATE_UPSTREAM_CA", value_name = "FILE", requires = "upstream")]
    upstream_ca: Option<PathBuf>,
    /// How long the backend may take to accept a connection
    #[arg(long, env = "TIDEGATE_CONNECT_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = parse_timeout)]
    connect_timeout: Duration,
    /// How long the backend may take to start answering, after the last byte of the request
    #[arg(long, env = "TIDEGATE_UPSTREAM_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = parse_timeout)]
    upstream_timeout: Duration,
    /// Each connection to the proxy starts with a PROXY header, version 1 or 2, from one of the policy's trusted_proxies
    #[arg(long, env = "TIDEGATE_PROXY_PROTOCOL", requires = "proxy", value_parser = clap::builder::BoolishValueParser::new())]
    proxy_protocol: bool,
    /// Serve the proxy over TLS with this PEM certificate chain
    #[arg(long, env = "TIDEGATE_PROXY_TLS_CERT", value_name = "FILE", requires_all = ["proxy", "proxy_tls_key"])]
    proxy_tls_cert: Option<PathBuf>,
    /// The PEM key of --proxy-tls-cert
    #[arg(long, env = "TIDEGATE_PROXY_TLS_KEY", value_name = "FILE", requires = "proxy_tls_cert")]
    proxy_tls_key: Option<PathBuf>,
}

impl ApiArgs {
    fn access(&self) -> anyhow::Result<Access> {
        let token = super::read_token(self.token.clone(), self.token_file.as_deref())?;
        let access = Access::new(token.as_deref(), self.tls_client_ca.is_some())?;
        let optional = [&self.grpc, &self.spoe].into_iter().flatten().flat_map(|port| &port.0);
        if let Some(exposed) =
            [&self.listen].into_iter().chain(optional).find(|port| port.is_exposed())
            && access.is_open()
            && !self.trust_network
        {
            bail!(
                "anyone who can reach {exposed} could spend anyone's quota. Set a token (TIDEGATE_TOKEN or \
                 --token-file), require client certificates (--tls-client-ca), or pass \
                 --trust-network if only your own services can reach it"
            );
        }
        Ok(access)
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { policy, server: settings, api, proxy, redis, admin, refusal_log, state, kubernetes } =
        args;
    let _log = Log::start()?;
    let access = api.access()?;
    let (first, warnings) = match &policy {
        Some(source) => source.load()?,
        None => ("limits: []".parse()?, Vec::new()),
    };
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if proxy.proxy_protocol && first.forwarding_header().is_none() {
        bail!(
            "--proxy-protocol takes connections only from `trusted_proxies`, and the policy lists none"
        );
    }
    let monitor = Arc::<Monitor>::default();
    let _refusal_log = RefusalLog::start(monitor.clone(), refusal_log.checked("--refusal-log")?)?;
    let mut engine = settings.memory.share_out(Engine::builder(first)).observer(monitor.clone());
    let named_after = policy.as_ref().map_or(Path::new("/kubernetes"), |source| &source.path);
    let (mut state_file, mut fleet_file) = (None, None);
    if let Some(url) = &redis.redis {
        let default = || FleetFile::for_fleet(url, &redis.redis_prefix);
        let loss = "a restart while Redis is down will forget what this node admitted meanwhile";
        fleet_file = state.claim(named_after, FleetFile::at, default, loss)?;
    } else {
        let addresses = proxy.proxy.iter().chain([&api.listen]).cloned();
        let default = || StateFile::for_service(Service::new(named_after, addresses)?);
        state_file = state.claim(
            named_after,
            StateFile::at,
            default,
            "a restart will forget the counters",
        )?;
    }
    if let Some(file) = &state_file
        && let Some(saved) = file.read()?
    {
        engine = engine.restore(saved);
        monitor.fresh_starts.lock().known = file.limits().to_vec();
    }
    if let Some(url) = &redis.redis {
        engine = engine.redis(
            redis
                .credentials
                .settings(url)?
                .prefix(redis.redis_prefix)
                .timeout(redis.redis_timeout),
        );
    }
    let engine = Arc::new(engine.build()?);
    monitor.fresh_starts.lock().note_policy(&engine, kubernetes.kubernetes);
    let mut server = Server::start(&settings, engine.clone(), monitor.clone())?;
    let keep = |file| Keeper::start(file, engine.clone(), monitor.clone(), state.state_interval);
    let mut keeper = state_file.map(keep).transpose()?;
    let fleet_keeper =
        fleet_file.map(|file| file.keep(engine.clone(), monitor.clone())).transpose()?;
    if kubernetes.kubernetes {
        server.follow_kubernetes(&kubernetes)?;
    }

    let tls = ServerTls::from_flags(api.tls_cert, api.tls_key, api.tls_client_ca)?;
    let lifecycle = server.lifecycle();
    let listen = server.open("--listen", &api.listen, tls.clone(), || {
        Http::new(Api::new(engine.clone(), access.clone(), lifecycle.clone()))
    })?;

    let has_backend = proxy.proxy.is_some();
    if let Some((address, upstream)) = proxy.proxy.zip(proxy.upstream) {
        let settings = Arc::new(ProxySettings {
            upstream: Origin::of_upstream(
                &upstream,
                proxy.upstream_ca.as_deref(),
                proxy.connect_timeout,
            )
            .context("--upstream")?,
            host: proxy.upstream_host,
            answer_timeout: proxy.upstream_timeout,
            monitor: monitor.clone(),
        });
        let tls = ServerTls::from_flags(proxy.proxy_tls_cert, proxy.proxy_tls_key, None)?;
        let proxy_protocol = proxy.proxy_protocol.then(|| engine.clone());
        server.open("--proxy", &address, Transport { proxy_protocol, tls }, || {
            Http::new(Proxy::new(engine.clone(), settings.clone(), lifecycle.clone()))
        })?;
    }
    let idle_timeout = server.idle_timeout();
    // Last, so that a port that was asked for wins over their defaults.
    server.open_optional("--grpc", (api.grpc, Address::loopback(8081)), tls.clone(), || {
        Grpc::new(
            RateLimitService::new(engine.clone(), !api.grpc_bare),
            access.clone(),
            &lifecycle,
            idle_timeout,
        )
    })?;
    server.open_optional("--spoe", (api.spoe, Address::loopback(8083)), tls.clone(), || {
        Agent::new(engine.clone(), access.clone(), monitor.clone())
    })?;
    let beside_listen = match listen {
        // Linux may queue only ten datagrams on a Unix socket, and loses the rest of a burst.
        Address::Unix(_) => Address::loopback(8080),
        address => address,
    };
    let completions = Completions::new(engine.clone(), monitor.clone())?;
    server.open_datagrams(
        (Completions::NAME, "--reports"),
        (api.reports, beside_listen),
        move |datagrams| completions.clone().serve(datagrams),
    )?;
    let (link, _token) = admin.open(
        &mut server,
        tls,
        has_backend,
        keeper.as_ref().map(|keeper| keeper.journal.clone()),
    )?;
    link.iter().for_each(|link| tracing::info!("the dashboard is at {link}"));
    server.run(policy, keeper.as_ref(), fleet_keeper.as_ref());
    // This is not the code for bad input, after which a supervisor would not start the server again.
    if let Some(Err(error)) =
        keeper.as_mut().map(Keeper::finish).or(fleet_keeper.map(FleetKeeper::finish))
    {
        tracing::error!("{error:#}");
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}
