//! Plays one timeline, and compares what happened with what was expected.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    time::{Duration, SystemTime},
};

use anyhow::bail;

use tidegate::{Decision, Engine, ManualClock, RedisSettings, RequestError};

use super::file::{Action, Expectation, Requests, Step, Timeline, Wait};
use crate::{commands::spoken, doors::whole_millis};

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
            format!("tidegate-test-{:016x}", RandomState::new().hash_one(std::process::id()));
        engine = engine.redis(redis.clone().prefix(prefix).timeout(REDIS_TIMEOUT).always_ask());
    }
    let engine = engine.build()?;
    if let Some(trouble) = engine.redis_trouble() {
        bail!(trouble);
    }
    let failures = play(&engine, &clock, start, steps);
    let deleted = engine.delete_redis_keys();
    failures.and_then(|failures| Ok(deleted.map(|()| failures)?))
}

fn play(
    engine: &Engine,
    clock: &ManualClock,
    start: SystemTime,
    steps: Vec<Step>,
) -> anyhow::Result<Vec<Failure>> {
    let mut failures = Vec::new();
    for (number, step) in (1..).zip(steps) {
        if let Some(time) = step.at.and_then(|at| start.checked_add(at)) {
            clock.advance_to(time);
        }
        let requests = match step.action {
            Action::Reload(policy) => {
                engine.reload(*policy)?;
                continue;
            }
            Action::Send(requests) => requests,
        };

        let (allowed, last) = send(engine, clock, &requests)?;
        let expects_status =
            requests.expectations.iter().any(|one| matches!(one.value, Expectation::Status(_)));
        if let (Err(error), false) = (&last, expects_status) {
            failures
                .push(Failure { offset: step.offset, message: format!("step {number}: {error}") });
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

/// How many were allowed, and the last decision.
fn send(
    engine: &Engine,
    clock: &ManualClock,
    requests: &Requests,
) -> anyhow::Result<(u64, Result<Decision, RequestError>)> {
    let mut allowed = 0;
    for nth in 1.. {
        let answer = engine.check(&requests.request);
        if answer.as_ref().is_ok_and(Decision::store_failed) {
            break;
        }
        allowed += u64::from(answer.as_ref().is_ok_and(Decision::is_allowed));
        if nth == requests.times {
            return Ok((allowed, answer));
        }
        clock.advance(requests.every);
    }
    bail!(engine.redis_trouble().unwrap_or_else(|| "a call to Redis failed".to_owned()))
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
        Expectation::Delay(_) => {
            Expectation::Delay(last.map(Decision::delay).map_or(0, whole_millis))
        }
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
