//! The engine on Redis, beside the usual token-bucket script.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use redis::{Script, aio::MultiplexedConnection};
use tidegate::{Engine, RedisSettings, Request};
use tidegate_testkit::{Flavour, Redis};

use crate::measure::{Keys, medians};

const IN_FLIGHT: u64 = 64;
const KEYS: u64 = 10_000;
const ROUND: Duration = Duration::from_millis(400);

/// A bucket as a hash of tokens and a time: read, refill, write, expire.
const USUAL_SCRIPT: &str = "
local rate, burst, now = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local stored = redis.call('HMGET', KEYS[1], 'tokens', 'time')
local tokens = math.min(burst, (tonumber(stored[1]) or burst) + (now - (tonumber(stored[2]) or now)) * rate)
local allowed = tokens >= 1 and 1 or 0
redis.call('HMSET', KEYS[1], 'tokens', tokens - allowed, 'time', now)
redis.call('EXPIRE', KEYS[1], 3600)
return allowed";

struct Usage {
    decisions: f64,
    seconds: f64,
    calls: f64,
    redis_micros: f64,
}

impl Usage {
    fn micros_each(&self) -> f64 {
        self.redis_micros / self.decisions
    }
}

/// Keeps `clients` decisions in flight for a while. Each must say that its answer was right.
fn drive(
    redis: &Redis,
    clients: u64,
    keys: u64,
    length: Duration,
    decide: impl AsyncFn(u64, &str) -> bool,
) -> Usage {
    let counters =
        || (redis.script_calls(), redis.info("used_cpu_sys:") + redis.info("used_cpu_user:"));
    let (before, start) = (counters(), Instant::now());
    let client = async |nth| {
        let (mut keys, mut decisions) = (Keys::new(keys, nth + before.0), 0u32);
        while start.elapsed() < length {
            assert!(decide(nth, keys.next()).await, "wrong answer");
            decisions += 1;
            // A decision made locally never waits, and would starve the other clients.
            if decisions.is_multiple_of(16) {
                tokio::task::yield_now().await;
            }
        }
        decisions
    };
    let decisions: u32 = runtime().block_on(join_all((0..clients).map(client))).into_iter().sum();
    let (seconds, after) = (start.elapsed().as_secs_f64(), counters());
    Usage {
        decisions: decisions.into(),
        seconds,
        calls: (after.0 - before.0) as f64,
        redis_micros: (after.1 - before.1) * 1e6,
    }
}

fn runtime() -> &'static tokio::runtime::Runtime {
    static RUNTIME: std::sync::OnceLock<tokio::runtime::Runtime> = std::sync::OnceLock::new();
    RUNTIME.get_or_init(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime")
    })
}

fn engine(redis: &Redis, settings: &str) -> Engine {
    let policy =
        format!("limits: [{{name: l, key: user, {settings}}}]").parse().expect("a valid policy");
    let url: RedisSettings = redis.url().parse().expect("a URL");
    Engine::builder(policy).redis(url.timeout(Duration::from_secs(10))).build().expect("a Redis")
}

/// `expected` is whether it should be allowed, if that is known.
async fn check(engine: &Engine, user: &str, expected: Option<bool>) -> bool {
    let decision = engine.submit(&Request::new().with("user", user)).expect("well formed").await;
    !decision.store_failed() && expected.is_none_or(|expected| decision.is_allowed() == expected)
}

fn beside_the_usual_script(flavour: Flavour) {
    let redis = Redis::start_with(flavour, "");
    let client = redis::Client::open(redis.url()).expect("a URL");
    let connect =
        |_| runtime().block_on(client.get_multiplexed_async_connection()).expect("a connection");
    let connections: Vec<MultiplexedConnection> = (0..IN_FLIGHT).map(connect).collect();
    let (script, epoch) = (Script::new(USUAL_SCRIPT), Instant::now());
    let usual = async |connection: u64, key: &str| {
        let mut invocation = script.key(key);
        invocation.arg(0.01).arg(100_000_000).arg(epoch.elapsed().as_millis() as u64);
        invocation
            .invoke_async(&mut connections[connection as usize].clone())
            .await
            .unwrap_or(false)
    };
    let ours = engine(&redis, "rate: 1/min, burst: 100000000");
    let [alone, pipelined, ours] = medians([
        &mut || drive(&redis, IN_FLIGHT, KEYS, ROUND, usual).micros_each(),
        &mut || {
            drive(&redis, IN_FLIGHT, KEYS, ROUND, async |_, key| usual(0, key).await).micros_each()
        },
        &mut || {
            drive(&redis, IN_FLIGHT, KEYS, ROUND, async |_, key| {
                check(&ours, key, Some(true)).await
            })
            .micros_each()
        },
    ]);
    println!(
        "{:>10} {ours:>9.2} {alone:>12.2} ({:.2}x) {pipelined:>10.2} ({:.2}x)",
        format!("{flavour:?}"),
        alone / ours,
        pipelined / ours
    );
}

pub(crate) fn run() {
    println!(
        "Redis's CPU per decision in us, {IN_FLIGHT} in flight over {KEYS} keys, beside the usual script"
    );
    println!("            tidegate  unpipelined (ratio)  pipelined (ratio)");
    [Flavour::Redis7, Flavour::Redis8, Flavour::Valkey]
        .into_iter()
        .for_each(beside_the_usual_script);

    println!(
        "\nOne node on Redis 7                    decisions/s  calls/s  decisions/call  Redis us each"
    );
    let roomy = "rate: 100000000/h";
    for (name, settings, clients, keys, expected) in [
        ("a lone caller", roomy, 1, KEYS, Some(true)),
        ("token bucket", roomy, IN_FLIGHT, KEYS, Some(true)),
        ("token bucket, every key new", "rate: 100/s", IN_FLIGHT, 1 << 32, Some(true)),
        ("fixed window", &format!("{roomy}, algorithm: fixed_window"), IN_FLIGHT, KEYS, Some(true)),
        (
            "sliding window",
            &format!("{roomy}, algorithm: sliding_window"),
            IN_FLIGHT,
            KEYS,
            Some(true),
        ),
        ("sliding log", &format!("{roomy}, algorithm: sliding_log"), IN_FLIGHT, KEYS, Some(true)),
        ("a hot key", roomy, IN_FLIGHT, 1, Some(true)),
        ("a hot key, leased", &format!("{roomy}, sync: lease"), IN_FLIGHT, 1, Some(true)),
        ("a hot key, leased, over its 10k/s", "rate: 10k/s, sync: lease", IN_FLIGHT, 1, None),
        ("a flood on an exhausted key", "rate: 1/year", IN_FLIGHT, 1, Some(false)),
    ] {
        let redis = Redis::start();
        let engine = engine(&redis, settings);
        drive(&redis, clients, keys, ROUND, async |_, key| check(&engine, key, None).await);
        let usage = drive(&redis, clients, keys, 8 * ROUND, async |_, key| {
            check(&engine, key, expected).await
        });
        let Usage { decisions, seconds, calls, .. } = usage;
        println!(
            "{name:<38} {:>11.0} {:>8.1} {:>15.1} {:>14.3}",
            decisions / seconds,
            calls / seconds,
            decisions / calls,
            usage.micros_each()
        );
    }
}
