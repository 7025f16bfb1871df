//! Reads a test file into timelines that are ready to run.

use std::time::{Duration, SystemTime};

use serde::Deserialize;
use tidegate::{
    Ending, LoadError, Policy, Request,
    document::{At, Document, Entries, Problem, Scalar, TextOr},
    policy::PolicySpec,
};

use crate::frontends::api::{Outcome, ending};

/// 2027-01-01T00:00:00Z
const DEFAULT_START: Duration = Duration::from_secs(1_798_761_600);
const MAX_TIMES: u64 = 100_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TimelineSpec {
    name: At<String>,
    policy: At<TextOr<PolicySpec>>,
    start: Option<At<String>>,
    steps: Vec<At<StepSpec>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepSpec {
    at: Option<At<Scalar>>,
    reload: Option<At<TextOr<PolicySpec>>>,
    request: Option<Entries<Option<Scalar>>>,
    cost: Option<At<Scalar>>,
    times: Option<At<Scalar>>,
    every: Option<At<Scalar>>,
    takes: Option<At<Scalar>>,
    outcome: Option<Outcome>,
    response_status: Option<At<u16>>,
    final_cost: Option<At<Scalar>>,
    expect: Option<ExpectSpec>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExpectSpec {
    allowed: Option<At<Scalar>>,
    limit: Option<At<Scalar>>,
    status: Option<At<Scalar>>,
    remaining: Option<At<Scalar>>,
    delay: Option<At<Scalar>>,
    retry_after: Option<At<Scalar>>,
}

pub(super) struct Timeline {
    pub(super) name: String,
    pub(super) policy: Policy,
    pub(super) start: SystemTime,
    pub(super) steps: Vec<Step>,
}

pub(super) struct Step {
    pub(super) offset: usize,
    pub(super) at: Option<Duration>,
    pub(super) action: Action,
}

pub(super) enum Action {
    Reload(Box<Policy>),
    Send(Box<Requests>),
}

pub(super) struct Requests {
    pub(super) request: Request<'static>,
    pub(super) times: u64,
    pub(super) every: Duration,
    pub(super) takes: Duration,
    pub(super) ending: Ending,
    pub(super) expectations: Vec<At<Expectation>>,
}

/// Something to hold of a step. Waits are in whole milliseconds, rounded up.
#[derive(PartialEq)]
pub(super) enum Expectation {
    Allowed(u64),
    Limit(Option<String>),
    Status(u64),
    Remaining(Option<u64>),
    Delay(u64),
    RetryAfter(Wait),
}

#[derive(PartialEq)]
pub(super) enum Wait {
    Millis(u64),
    Never,
    NotRefused,
}

/// A mistake in the test file itself, or in a policy that it names.
enum Mistake {
    Here(Problem),
    InPolicy(LoadError),
}

impl From<Problem> for Mistake {
    fn from(problem: Problem) -> Self {
        Self::Here(problem)
    }
}

pub(super) fn read(document: &Document) -> Result<Vec<Timeline>, LoadError> {
    let specs: Vec<TimelineSpec> = document.parse("- {name: ..., policy: ..., steps: [...]}")?;
    if specs.is_empty() {
        return Err(document.error(vec![Problem::new(0..0, "the file has no tests")]));
    }
    let timelines = specs.into_iter().map(|spec| timeline(spec, document));
    timelines.collect::<Result<_, _>>().map_err(|mistake| match mistake {
        Mistake::Here(problem) => document.error(vec![problem]),
        Mistake::InPolicy(error) => error,
    })
}

fn timeline(spec: TimelineSpec, document: &Document) -> Result<Timeline, Mistake> {
    if spec.steps.is_empty() {
        return Err(spec.name.problem("this test has no steps").into());
    }
    Ok(Timeline {
        name: spec.name.value,
        policy: policy(&spec.policy, document)?,
        start: spec.start.as_ref().map_or(Ok(SystemTime::UNIX_EPOCH + DEFAULT_START), start)?,
        steps: spec.steps.into_iter().map(|spec| step(spec, document)).collect::<Result<_, _>>()?,
    })
}

fn start(written: &At<String>) -> Result<SystemTime, Problem> {
    let year = |time: &jiff::Timestamp| tidegate::TimeZone::UTC.to_datetime(*time).year();
    let time = written.parse().ok().filter(|time| (1970..2200).contains(&year(time)));
    time.map(|time| SystemTime::UNIX_EPOCH + time.as_duration().unsigned_abs()).ok_or_else(|| {
        written
            .problem("this is not a time from 1970 to 2199")
            .fix("write one like `2027-01-01T00:00:00Z`")
    })
}

fn policy(spec: &At<TextOr<PolicySpec>>, document: &Document) -> Result<Policy, Mistake> {
    match &spec.value {
        TextOr::Text(path) => Policy::load(document.locate(path)).map_err(Mistake::InPolicy),
        TextOr::Map(inline) => Policy::compile(inline, document).map_err(Mistake::InPolicy),
        TextOr::Retyped => {
            Err(spec.problem("this is not a policy").fix("write one here, or its path").into())
        }
    }
}

fn step(At { value: spec, span }: At<StepSpec>, document: &Document) -> Result<Step, Mistake> {
    let numbers = [&spec.cost, &spec.times, &spec.every, &spec.takes, &spec.final_cost];
    let sends = numbers.iter().any(|given| given.is_some())
        || spec.outcome.is_some()
        || spec.response_status.is_some()
        || spec.expect.is_some();
    let action = match (&spec.reload, spec.request) {
        (Some(reload), None) if !sends => Action::Reload(Box::new(policy(reload, document)?)),
        (None, Some(attributes)) => {
            let given = attributes
                .0
                .into_iter()
                .filter_map(|(name, value)| Some((name.value, value?.to_string())));
            let cost = spec.cost.as_ref().map_or(Ok(1), At::count)?;
            let request = Request::from_iter(given).cost(cost);
            let final_cost = spec.final_cost.as_ref().map(At::count).transpose()?;
            let ending = ending(spec.outcome, spec.response_status.as_deref().copied(), final_cost);
            Action::Send(Box::new(Requests {
                request: if final_cost.is_some() { request.settle() } else { request },
                takes: spec.takes.as_ref().map_or(Ok(Duration::ZERO), At::duration)?,
                ending: ending.map_err(|cause| Problem::new(span.clone(), cause))?,
                times: spec.times.as_ref().map_or(Ok(1), times)?,
                every: spec.every.as_ref().map_or(Ok(Duration::ZERO), At::duration)?,
                expectations: expectations(spec.expect.unwrap_or_default())?,
            }))
        }
        _ => {
            let problem = Problem::new(span, "a step is either a `reload` or a `request`");
            return Err(problem.fix("use `request: {}` for a request with no attributes").into());
        }
    };
    Ok(Step { offset: span.start, at: spec.at.as_ref().map(At::duration).transpose()?, action })
}

fn times(written: &At<Scalar>) -> Result<u64, Problem> {
    Some(written.count()?).filter(|times| (1..=MAX_TIMES).contains(times)).ok_or_else(|| {
        written
            .problem("`times` is out of range")
            .fix(format!("use a number from 1 to {MAX_TIMES}"))
    })
}

fn expectations(spec: ExpectSpec) -> Result<Vec<At<Expectation>>, Problem> {
    type Read = fn(&At<Scalar>) -> Result<Expectation, Problem>;
    fn millis(written: &At<Scalar>) -> Result<u64, Problem> {
        written.duration().map(crate::text::whole_millis)
    }
    let readers: [(_, Read); _] = [
        (spec.allowed, |count| count.count().map(Expectation::Allowed)),
        (spec.status, |status| status.count().map(Expectation::Status)),
        (spec.limit, |name| Ok(Expectation::Limit(Some(name.to_string())))),
        (spec.remaining, |count| Ok(Expectation::Remaining(Some(count.count()?)))),
        (spec.delay, |wait| millis(wait).map(Expectation::Delay)),
        (spec.retry_after, |wait| {
            let never = wait.eq_ignore_ascii_case("never");
            Ok(Expectation::RetryAfter(if never {
                Wait::Never
            } else {
                Wait::Millis(millis(wait)?)
            }))
        }),
    ];
    let given = readers.into_iter().filter_map(|(written, read)| Some((written?, read)));
    given.map(|(written, read)| Ok(At { value: read(&written)?, span: written.span })).collect()
}
