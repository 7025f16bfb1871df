//! Plays one timeline, and compares what happened with what was expected.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    time::{Duration, SystemTime},
};

use anyhow::bail;

use tidegate::{Decision, Engine, ManualClock, RedisSettings};

use super::{
    file::{Action, Expectation, Step, Timeline, Wait},
    player::{Player, Tally},
};
use crate::{text::spoken, text::whole_millis};

pub(super) struct Failure {
    /// Where in the test file.
    pub(super) offset: usize,
    pub(super) message: String,
}

/// Nobody is waiting on a test, and a timeout would only make it wrong.
const REDIS_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn run(
    timeline: Timeline,
    redis: Option<&RedisSettings>,
) -> anyhow::Result<Vec<Failure>> {
    let Timeline { policy, start, steps, .. } = timeline;
    let clock = ManualClock::new(start);
    let mut engine = Engine::builder(policy).clock(&clock);
    if let Some(redis) = redis {
        let prefix =
            format!("tidegate:test-{:016x}", RandomState::new().hash_one(std::process::id()));
        engine = engine.redis(redis.clone().prefix(prefix).timeout(REDIS_TIMEOUT).always_ask());
    }
    let engine = engine.build()?;
    if let Some(trouble) = engine.store_error() {
        bail!(trouble);
    }
    let mut player = Player::new(engine, clock);
    let failures = play(&mut player, start, steps);
    let deleted = player.engine().delete_redis_keys().map_err(anyhow::Error::msg);
    failures.and_then(|failures| deleted.map(|()| failures))
}

fn play(player: &mut Player, start: SystemTime, steps: Vec<Step>) -> anyhow::Result<Vec<Failure>> {
    let mut sent = Vec::new();
    for (number, step) in (1..).zip(steps) {
        player.advance_to(step.at.and_then(|at| start.checked_add(at)))?;
        match step.action {
            Action::Reload(policy) => player.engine().reload(*policy)?,
            Action::Send(requests) => {
                player.send(number, &requests)?;
                sent.push((number, step.offset, requests));
            }
        }
    }

    // A request that queues may be decided by what later steps do, so all are judged at the end.
    let (mut tallies, mut failures) = (player.finish()?, Vec::new());
    for (number, offset, requests) in sent {
        let Some(Tally { allowed, last: Some(last) }) = tallies.remove(&number) else {
            bail!("step {number} was never decided")
        };
        let expects_status =
            requests.expectations.iter().any(|one| matches!(one.value, Expectation::Status(_)));
        if let (Err(error), false) = (&last, expects_status) {
            failures.push(Failure { offset, message: format!("step {number}: {error}") });
        }
        for expected in &requests.expectations {
            let actual = observe(expected, allowed, last.as_ref().ok());
            if actual != expected.value {
                let message = format!("step {number}: expected {}, got {actual}", expected.value);
                failures.push(Failure { offset: expected.span.start, message });
            }
        }
    }
    Ok(failures)
}

/// What would have been right to expect. A malformed request has no decision.
fn observe(expected: &Expectation, allowed: u64, last: Option<&Decision>) -> Expectation {
    match expected {
        Expectation::Allowed(_) => Expectation::Allowed(allowed),
        Expectation::Limit(_) => {
            Expectation::Limit(last.and_then(Decision::limit).map(str::to_owned))
        }
        Expectation::Status(_) => Expectation::Status(last.map_or(400, Decision::status).into()),
        Expectation::Remaining(_) => Expectation::Remaining(last.and_then(Decision::remaining)),
        Expectation::Delay(_) => Expectation::Delay(
            last.map_or(0, |last| whole_millis(last.delay().saturating_add(last.waited()))),
        ),
        Expectation::RetryAfter(_) => {
            Expectation::RetryAfter(match last.and_then(Decision::retry_after) {
                Some(wait) => Wait::Millis(whole_millis(wait)),
                None if last.is_some_and(Decision::is_allowed) => Wait::NotRefused,
                None => Wait::Never,
            })
        }
    }
}

impl fmt::Display for Expectation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wait = |millis: &u64| spoken(Duration::from_millis(*millis));
        match self {
            Self::Allowed(count) => write!(out, "allowed: {count}"),
            Self::Limit(Some(name)) => write!(out, "limit: {name}"),
            Self::Status(status) => write!(out, "status: {status}"),
            Self::Remaining(Some(count)) => write!(out, "remaining: {count}"),
            Self::Limit(None) | Self::Remaining(None) => out.write_str("no limit that applies"),
            Self::Delay(millis) => write!(out, "delay: {}", wait(millis)),
            Self::RetryAfter(Wait::Millis(millis)) => write!(out, "retry_after: {}", wait(millis)),
            Self::RetryAfter(Wait::Never) => out.write_str("retry_after: never"),
            Self::RetryAfter(Wait::NotRefused) => out.write_str("an allowed request"),
        }
    }
}
