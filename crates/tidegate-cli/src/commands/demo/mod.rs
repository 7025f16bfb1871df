//! `tidegate demo`

mod backend;
mod traffic;

use std::{io::Write, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tidegate::{Engine, Policy, document::Document};

use super::admin_args::AdminArgs;
use crate::{
    frontends::{
        api::{Access, Api},
        proxy::{Proxy, ProxySettings},
    },
    monitor::Monitor,
    net::{Address, Origin},
    server::{Http, Log, Server, ServerArgs},
};

const POLICY: &str = include_str!("../../../helloworld.yaml");

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A policy to use instead of the built-in one. Reloaded when it changes
    policy: Option<PathBuf>,
    /// Where clients reach the protected API
    #[arg(long, env = "TIDEGATE_PROXY", value_name = "ADDRESS", default_value = "127.0.0.1:8000", value_parser = parse_ip_address)]
    proxy: SocketAddr,
    /// Where to serve the JSON API, on loopback
    #[arg(long, env = "TIDEGATE_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = parse_ip_address)]
    listen: SocketAddr,
    /// Send the API made-up traffic, to watch on the dashboard
    #[arg(long)]
    traffic: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    admin: AdminArgs,
}

pub(crate) fn run(args: Args, out: &mut impl Write) -> anyhow::Result<()> {
    anyhow::ensure!(
        args.listen.ip().is_loopback(),
        "the demo has no token, so --listen must be a loopback address"
    );
    let _log = Log::start()?;
    let policy = match &args.policy {
        Some(path) => Policy::load(path)?,
        None => Policy::from_document(&Document::new("helloworld.yaml", POLICY))?,
    };
    policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let monitor = Arc::<Monitor>::default();
    let engine = Arc::new(
        args.server.memory.share_out(Engine::builder(policy)).observer(monitor.clone()).build()?,
    );
    let mut server = Server::start(&args.server, engine.clone(), monitor.clone())?;
    monitor.fresh_starts.lock().note_policy(&engine, false);
    let lifecycle = server.lifecycle();

    let hello = backend::HelloWorld::new();
    let backend = server
        .open("the demo's backend", &Address::loopback(0), None, || Http::new(hello.clone()))?;
    let timeout = Duration::from_secs(30);
    let upstream = Origin::of_upstream(&format!("http://{backend}"), None, timeout)?;
    let settings =
        Arc::new(ProxySettings { upstream, host: None, answer_timeout: timeout, monitor });
    let proxy = server.open("--proxy", &Address::Ip(args.proxy), None, || {
        Http::new(Proxy::new(engine.clone(), settings.clone(), lifecycle.clone()))
    })?;
    let api = server.open("--listen", &Address::Ip(args.listen), None, || {
        Http::new(Api::new(engine.clone(), Access::default(), lifecycle.clone()))
    })?;

    let (link, _token) = args.admin.open(&mut server, None, true, None)?;
    if args.traffic
        && let Address::Ip(proxy) = proxy
    {
        traffic::start(proxy)?;
    }

    write!(
        out,
        "\nA HelloWorld API is at http://{proxy}/hello, behind this policy:\n\n{}",
        engine.policy()
    )?;
    writeln!(
        out,
        r#"Try these in another terminal. Ctrl-C stops the demo.

  # One request, with its rate-limit headers
  curl -i http://{proxy}/hello

  # Without a key, the 61st request in a minute is refused
  for i in $(seq 61); do curl -s -o /dev/null -w '%{{http_code}}\n' http://{proxy}/hello; done | uniq -c
  curl -i http://{proxy}/hello

  # Bob is registered and Alice is important. An invented key gains nothing
  curl -i -H 'X-API-Key: k-bob' http://{proxy}/hello
  curl -i -H 'X-API-Key: k-alice' http://{proxy}/hello
  curl -i -H 'X-API-Key: k-invented' http://{proxy}/hello

  # Slow the API down, and watch the total in RateLimit-Policy fall from 1000 to 500 a second.
  # Requests over the total get "Hello (cached)". It comes back within 20 seconds of /slow/0
  curl -X POST http://{backend}/slow/800
  curl -i --no-progress-meter --parallel -H 'X-API-Key: k-alice' 'http://{proxy}/hello?[1-400]' | grep -i ratelimit-policy | uniq
  curl -X POST http://{backend}/slow/0
  curl --no-progress-meter --parallel -H 'X-API-Key: k-alice' 'http://{proxy}/hello?[1-2000]' | grep -o cached | uniq -c

  # With --traffic, Carol floods /reports and most of hers are refused. Alice's come as quickly as ever
  for i in 1 2 3; do curl -s -o /dev/null -w '%{{http_code}} in %{{time_total}} s\n' -H 'X-API-Key: k-alice' http://{proxy}/reports; done

  # Ask for a decision, with no proxy in the way
  curl -d '{{"attributes": {{"user": "bob"}}, "cost": 10}}' http://{api}/v1/check
"#
    )?;
    if let Some(link) = link {
        let hint = if args.traffic {
            ""
        } else {
            "\nRun `tidegate demo --traffic` to fill it with made-up clients."
        };
        writeln!(out, "Watch it all on the dashboard: {link}{hint}")?;
    }
    server.run(args.policy.map(Into::into), None, None);
    Ok(())
}

fn parse_ip_address(text: &str) -> Result<SocketAddr, &'static str> {
    match text.parse()? {
        Address::Ip(address) => Ok(address),
        Address::Unix(_) => Err("the demo is for a browser and curl, so it needs a port"),
    }
}
