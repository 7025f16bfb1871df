//! What the code from `#[rate_limit]` calls. Only [`set_engine`] is for people.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use arc_swap::ArcSwapOption;

use crate::{
    Ending, Engine, Key, Limiter, Refused, Request, Ticket, admission::Options, key::Parts,
};

static ENGINE: ArcSwapOption<Engine> = ArcSwapOption::const_empty();

/// Sets the engine in whose policy every `#[rate_limit(limit = "NAME")]` of this process finds its limit.
///
/// ```no_run
/// tidegate::set_engine(tidegate::Engine::from_file("policy.yaml")?);
/// # Ok::<(), tidegate::EngineError>(())
/// ```
pub fn set_engine(engine: impl Into<Arc<Engine>>) {
    ENGINE.store(Some(engine.into()));
}

#[derive(Clone, Copy)]
pub enum MaxWait {
    None,
    AtMost(Duration),
    /// The call is never refused.
    Endless,
}

pub fn limiter(rate: &str, burst: Option<u64>) -> Limiter {
    let builder = rate.parse().ok().map(Limiter::builder);
    let built = builder.and_then(|builder| {
        burst.into_iter().fold(builder, |one, burst| one.burst(burst)).build().ok()
    });
    built.expect("the attribute checked these when it was compiled")
}

/// One that is no cost, being below zero, counts as the default.
pub fn cost(cost: impl TryInto<u64>) -> u64 {
    cost.try_into().unwrap_or(1)
}

#[derive(Default)]
pub struct OwnKey(Parts);

impl OwnKey {
    #[inline]
    pub fn and(mut self, part: impl Key) -> Self {
        part.with_bytes(|bytes| self.0.push(bytes));
        self
    }
}

/// For a sync function. It sets up to block only if there is something to wait for.
#[inline]
pub fn finish<T>(waiting: impl Future<Output = T>) -> T {
    let mut waiting = pin!(waiting);
    match waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(done) => done,
        Poll::Pending => pollster::block_on(waiting),
    }
}

#[inline]
pub fn admit_own(
    limiter: &Limiter,
    key: OwnKey,
    cost: u64,
    max_wait: MaxWait,
) -> impl Future<Output = Result<Admitted, Refused>> + Send {
    let key = limiter.fingerprint(&key.0.0[..]);
    async move {
        match max_wait {
            MaxWait::None => limiter.wait_for(key).cost(cost).timeout(Duration::ZERO).await?,
            MaxWait::AtMost(timeout) => limiter.wait_for(key).cost(cost).timeout(timeout).await?,
            MaxWait::Endless => limiter.wait_however_long(key, cost, true).await,
        }
        Ok(Admitted(None))
    }
}

/// `key` gives the limit's key attributes in order. `default` serves while there is no such limit.
pub async fn admit_named<const PARTS: usize>(
    name: &str,
    default: Option<&Limiter>,
    key: [String; PARTS],
    cost: u64,
    max_wait: MaxWait,
) -> Result<Admitted, Refused> {
    loop {
        let engine = ENGINE.load_full();
        let policy = engine.as_ref().map(|engine| engine.policy());
        let limit = policy
            .as_ref()
            .and_then(|policy| Some(&policy.limits[*policy.position_of(name).ok()? as usize]));
        let (Some(engine), Some(policy), Some(limit)) = (&engine, &policy, limit) else {
            return match default {
                Some(limiter) => {
                    admit_own(
                        limiter,
                        key.iter().fold(OwnKey::default(), OwnKey::and),
                        cost,
                        max_wait,
                    )
                    .await
                }
                None if engine.is_none() => {
                    Err(Refused::by_mistake("call `tidegate::set_engine` first"))
                }
                None => Err(crate::RequestError::UnknownLimit(name.to_owned()).into()),
            };
        };
        let names = limit.key.iter().map(|part| policy.attributes.name(part));
        // An empty value would count as absent, and skip the limit.
        let values = key.iter().map(|part| if part.is_empty() { "(empty)" } else { part });
        let request = Request::from_iter(names.zip(values)).cost(cost).only(name);
        let decided = match max_wait {
            // The limit would otherwise be skipped, or lump all callers together.
            _ if limit.key.len() > key.len() => Err(Refused::by_mistake(format_args!(
                "the key of `{name}` has {} parts, and the function gives {}",
                limit.key.len(),
                key.len()
            ))),
            MaxWait::None => {
                match engine.start(&request, Options::of(&request).waiting_for_turn())?.await {
                    decision if decision.is_allowed() => Ok(decision),
                    decision => Err((&decision).into()),
                }
            }
            MaxWait::AtMost(timeout) => engine.wait(&request, timeout).await,
            MaxWait::Endless => engine.wait(&request, Duration::MAX).await,
        };
        match (decided, max_wait) {
            (Err(refused), MaxWait::Endless) => {
                tracing::warn!("a call waits for the policy to change: {refused}");
                engine
                    .node
                    .clock()
                    .sleep_until(engine.node.clock().now() + tidegate_core::SECOND)
                    .await;
            }
            (decided, _) => return decided.map(|mut decision| Admitted(decision.take_ticket())),
        }
    }
}

/// Holds the call's permits.
pub struct Admitted(Option<Ticket>);

impl Admitted {
    pub fn ended(self, failed: bool) {
        self.0.iter().for_each(|ticket| {
            ticket.finish(if failed { Ending::error() } else { Ending::success() })
        });
    }
}

/// Makes the compiler treat a function's body as a closure that is called once.
pub fn call_once<T, F: FnOnce() -> T>(body: F) -> T {
    body()
}

/// `Returned(&value).failed()` finds this method for a `Result`, and [`NeverFails`]'s for anything else.
pub struct Returned<'a, T>(pub &'a T);

impl<T, E> Returned<'_, Result<T, E>> {
    pub fn failed(&self) -> bool {
        self.0.is_err()
    }
}

pub trait NeverFails {
    fn failed(&self) -> bool {
        false
    }
}

impl<T> NeverFails for Returned<'_, T> {}

#[diagnostic::on_unimplemented(
    message = "`#[rate_limit]` cannot return a refusal as `{Self}`",
    label = "this must be a `Result` whose error is `From<tidegate::Refused>`",
    note = "or add `wait`, or `fallback = other_function`, to the attribute"
)]
pub trait CanRefuse {
    fn refusing(refused: Refused) -> Self;
}

impl<T, E: From<Refused>> CanRefuse for Result<T, E> {
    fn refusing(refused: Refused) -> Self {
        Err(refused.into())
    }
}
