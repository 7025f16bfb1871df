//! `tidegate admin`

mod print;

use std::{io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use http::{Request, Uri, header};
use serde_json::{Map, Value, json};

use super::parse_attribute;
use crate::{
    frontends::admin::token_file,
    net::{Address, Origin},
    server::runtime,
};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tidegate admin status
  tidegate admin status user=alice
  tidegate admin ban ip=203.0.113.7 --for 1h --reason scraping
  tidegate admin override user=alice --limit per-user --rate 5000/min --for 2h")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// The admin port's URL, unix:PATH, or the link in the server's log, which holds its token
    #[arg(
        long,
        global = true,
        env = "TIDEGATE_ADMIN_URL",
        default_value = "http://127.0.0.1:8082",
        hide_env_values = true
    )]
    url: String,
    /// The admin token [default: the one that a server of yours on this machine made]
    #[arg(long, global = true, env = "TIDEGATE_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Trust these PEM authorities for an https:// URL
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Why, for the audit log
    #[arg(long, global = true)]
    reason: Option<String>,
    /// Print the server's answer as it is
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show every limit and its hot keys, or where one key stands
    Status(Key),
    /// Forget what a key has used
    Reset(Key),
    /// Give a key other numbers, for a time
    Override {
        #[command(flatten)]
        key: Key,
        #[command(flatten)]
        numbers: Numbers,
        #[command(flatten)]
        lasts: Lasts,
    },
    /// Refuse a key, for a time
    Ban {
        #[command(flatten)]
        key: Key,
        #[command(flatten)]
        lasts: Lasts,
    },
    /// End a key's ban, whether an operator or the limit gave it
    Unban(Key),
    /// Let a limit count and refuse nobody, for a time
    Shadow {
        /// The limit's name
        limit: String,
        #[command(flatten)]
        lasts: Lasts,
    },
    /// End a key's override or ban early; or with only --limit, that limit's shadow
    Lift(Key),
}

#[derive(clap::Args)]
struct Key {
    /// The key's attributes, or those that it is derived from
    #[arg(value_name = "NAME=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    /// Only this limit [default: each whose key the attributes give]
    #[arg(long)]
    limit: Option<String>,
    /// Instead of attributes: an id from `status` or the refusal log
    #[arg(long, requires = "limit", conflicts_with = "attributes")]
    key_id: Option<String>,
}

#[derive(clap::Args, serde::Serialize)]
#[group(required = true, multiple = true)]
struct Numbers {
    /// Such as 5000/min
    #[arg(long)]
    rate: Option<String>,
    /// What its bucket holds
    #[arg(long)]
    burst: Option<String>,
    /// How many it may have at once
    #[arg(long)]
    concurrency: Option<String>,
    /// It skips the limit
    #[arg(long)]
    unlimited: bool,
}

#[derive(clap::Args)]
struct Lasts {
    /// How long, such as 15m or 2h
    #[arg(long = "for", value_name = "TIME")]
    time: String,
}

impl Key {
    fn order(&self) -> Value {
        let attributes: Map<_, _> =
            self.attributes.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        json!({"attributes": attributes, "limit": self.limit, "key_id": self.key_id})
    }
}

pub(crate) fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let (route, mut order, lasts) = match &args.action {
        Action::Status(Key { attributes, limit: None, .. }) if attributes.is_empty() => {
            ("status", Value::Null, None)
        }
        Action::Status(key) => ("lookup", key.order(), None),
        Action::Reset(key) => ("reset", key.order(), None),
        Action::Override { key, numbers, lasts } => {
            let (mut order, mut to): (_, Map<_, _>) =
                (key.order(), serde_json::from_value(json!(numbers))?);
            to.retain(|_, value| !value.is_null() && *value != false);
            order["to"] = to.into();
            ("override", order, Some(lasts))
        }
        Action::Ban { key, lasts } => ("ban", key.order(), Some(lasts)),
        Action::Unban(key) => ("unban", key.order(), None),
        Action::Shadow { limit, lasts } => ("shadow", json!({"limit": limit}), Some(lasts)),
        Action::Lift(key) => ("lift", key.order(), None),
    };
    if !order.is_null() {
        (order["for"], order["reason"]) =
            (json!(lasts.map(|lasts| &lasts.time)), json!(args.reason));
    }
    let answer = runtime()?.block_on(args.call(route, &order))?;
    match route {
        _ if args.json => writeln!(out, "{answer:#}")?,
        "status" => print::status(&answer, out)?,
        _ => print::outcome(route, &answer, out)?,
    }
    Ok(())
}

impl Args {
    async fn call(&self, route: &str, order: &Value) -> anyhow::Result<Value> {
        let (base, in_link) = self
            .url
            .split_once("#token=")
            .map_or((&*self.url, None), |(base, token)| (base, Some(token)));
        let socket = base.strip_prefix("unix:").map(std::path::absolute).transpose()?;
        let base = if socket.is_some() { "localhost" } else { base };
        let base = if base.contains("://") { base.to_owned() } else { format!("http://{base}") };
        let url: Uri = format!("{}/api/{route}", base.trim_end_matches('/'))
            .parse()
            .context("--url is not a URL")?;
        let own = || {
            let is_here = matches!(url.host()?, "127.0.0.1" | "localhost" | "[::1]");
            let port = url.port_u16().filter(|_| is_here).map(Address::loopback);
            let address = socket.clone().map(Address::Unix).or(port)?;
            std::fs::read_to_string(token_file(&address).ok()?).ok()
        };
        let token = in_link.map(str::to_owned).or(self.token.clone()).or_else(own);

        let request =
            Request::builder().method(if order.is_null() { "GET" } else { "POST" }).uri(url.path());
        let request = token.iter().fold(request, |request, token| {
            request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()))
        });
        let body = if order.is_null() { String::new() } else { order.to_string() };
        let mut origin = Origin::new(&url, self.ca.as_deref(), TIMEOUT)?;
        if let Some(path) = socket {
            origin = origin.on_unix_socket(path);
        }
        let (status, body) =
            origin.exchange(request, body, 256 << 20, TIMEOUT).await.with_context(|| {
                format!(
                    "no answer from {}; say where the server's admin port is with --url",
                    origin.authority
                )
            })?;
        ensure!(
            status != 401,
            "give the admin token, with --token or TIDEGATE_ADMIN_TOKEN, or the link in the server's log as --url"
        );
        let answer: Value =
            serde_json::from_slice(&body).context("that is not Tidegate's admin port")?;
        if !status.is_success() {
            bail!("{}", answer["message"].as_str().unwrap_or(status.as_str()));
        }
        Ok(answer)
    }
}
