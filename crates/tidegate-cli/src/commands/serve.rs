//! `tidegate serve`

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use tidegate::Engine;

use super::redis_args::RedisTlsArgs;
use crate::{
    doors::{
        api::{Access, Api},
        envoy::{Grpc, RateLimitService},
        proxy::{Proxy, ProxySettings},
    },
    net::{OptionalAddress, Origin, ServerTls, parse_listen_address},
    policy_source::PolicySource,
    server::{Http, Server, ServerArgs, parse_timeout, start_log},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    policy: PolicySource,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    api: ApiArgs,
    #[command(flatten)]
    proxy: ProxyArgs,
    #[command(flatten)]
    redis: RedisArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Redis")]
struct RedisArgs {
    /// Share counters through redis://, rediss://, redis+cluster:// or redis+sentinel:// [default: in memory]
    #[arg(long, env = "TIDEGATE_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
    /// How long Redis may stay silent before on_store_error takes over
    #[arg(long, env = "TIDEGATE_REDIS_TIMEOUT", value_name = "TIME", default_value = "100ms", value_parser = parse_timeout)]
    redis_timeout: Duration,
    /// Starts every key, and so keeps fleets apart on one Redis
    #[arg(long, env = "TIDEGATE_REDIS_PREFIX", value_name = "PREFIX", default_value = "tidegate")]
    redis_prefix: String,
    #[command(flatten)]
    tls: RedisTlsArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Decision API")]
struct ApiArgs {
    /// Where to serve /v1/*, /healthz and /readyz. Off loopback it needs --token, --tls-client-ca or --trust-network
    #[arg(long, env = "TIDEGATE_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = parse_listen_address)]
    listen: SocketAddr,
    /// Where to serve Envoy's RateLimitService, or `off`. It has the same guards and TLS as --listen [default: 127.0.0.1:8081]
    #[arg(long, env = "TIDEGATE_GRPC", value_name = "ADDRESS")]
    grpc: Option<OptionalAddress>,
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
    #[arg(long, env = "TIDEGATE_PROXY", value_name = "ADDRESS", requires = "upstream", value_parser = parse_listen_address)]
    proxy: Option<SocketAddr>,
    /// The backend: http://, https://, or h2c:// for HTTP/2 without TLS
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
    /// Serve the proxy over TLS with this PEM certificate chain
    #[arg(long, env = "TIDEGATE_PROXY_TLS_CERT", value_name = "FILE", requires_all = ["proxy", "proxy_tls_key"])]
    proxy_tls_cert: Option<PathBuf>,
    /// The PEM key of --proxy-tls-cert
    #[arg(long, env = "TIDEGATE_PROXY_TLS_KEY", value_name = "FILE", requires = "proxy_tls_cert")]
    proxy_tls_key: Option<PathBuf>,
}

impl ApiArgs {
    fn access(&self) -> anyhow::Result<Access> {
        let from_file = self.token_file.as_ref().map(|path| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        });
        let token = from_file.transpose()?.or_else(|| self.token.clone());
        let access = Access::new(token.as_deref(), self.tls_client_ca.is_some())?;
        let mut ports =
            [Some(self.listen), self.grpc.and_then(|grpc| grpc.0)].into_iter().flatten();
        if let Some(exposed) = ports.find(|port| !port.ip().to_canonical().is_loopback())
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

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let Args { policy, server: settings, api, proxy, redis } = args;
    start_log();
    let access = api.access()?;
    let (first, warnings) = policy.load()?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut engine = Engine::builder(first).max_memory(settings.max_memory);
    if let Some(url) = &redis.redis {
        engine = engine.redis(
            redis.tls.settings(url)?.prefix(redis.redis_prefix).timeout(redis.redis_timeout),
        );
    }
    let engine = Arc::new(engine.build()?);
    let mut server = Server::start(&settings, engine.clone())?;

    let tls = ServerTls::from_flags(api.tls_cert, api.tls_key, api.tls_client_ca)?;
    let lifecycle = server.lifecycle();
    server.open("--listen", api.listen, tls.clone(), || {
        Http::new(Api::new(engine.clone(), access.clone(), lifecycle.clone()))
    })?;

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
        });
        let tls = ServerTls::from_flags(proxy.proxy_tls_cert, proxy.proxy_tls_key, None)?;
        server.open("--proxy", address, tls, || {
            Http::new(Proxy::new(engine.clone(), settings.clone(), lifecycle.clone()))
        })?;
    }
    // Last, so that a port that was asked for wins over this one's default.
    server.open_optional("--grpc", (api.grpc, (Ipv4Addr::LOCALHOST, 8081).into()), tls, || {
        Grpc::new(RateLimitService::new(engine.clone(), !api.grpc_bare), access.clone(), &lifecycle)
    })?;
    server.run(Some(policy));
    Ok(())
}
