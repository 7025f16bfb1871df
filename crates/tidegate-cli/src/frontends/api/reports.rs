//! `/v1/finish`, `/v1/renew` and `/v1/signals`: how requests end, and how the backend is doing.

use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use tidegate::{Ending, Engine, Signals, TicketError, http::error_response};

use super::json::{parse, respond};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Finish<'a> {
    ticket: String,
    outcome: Option<Outcome>,
    status: Option<u16>,
    #[serde(borrow)]
    cost: Option<&'a RawValue>,
}

/// How a request ended, as a caller or a test file writes it.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Success,
    Error,
    Ignore,
    Unknown,
}

/// With neither an outcome nor a status, it went well.
pub(crate) fn ending(
    outcome: Option<Outcome>,
    status: Option<u16>,
    cost: Option<u64>,
) -> Result<Ending, &'static str> {
    if status.is_some_and(|status| !(100..600).contains(&status)) {
        return Err("the status must be from 100 to 599");
    }
    let ending = match outcome {
        Some(Outcome::Success) => Ending::success(),
        Some(Outcome::Error) => Ending::error(),
        Some(Outcome::Ignore) => Ending::ignore(),
        Some(Outcome::Unknown) => Ending::unknown(),
        None => status.map_or(Ending::success(), Ending::status),
    };
    let ending = status.map_or(ending, |status| ending.with_status(status));
    Ok(cost.map_or(ending, |cost| ending.with_cost(cost)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Renew {
    ticket: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Readings {
    latency_ms: Option<f64>,
    errors: Option<f64>,
    queue: Option<u64>,
    cpu: Option<f64>,
    memory: Option<f64>,
}

pub(super) async fn finish(engine: &Engine, body: &[u8]) -> Result<Response<Bytes>, String> {
    let Finish { ticket, outcome, status, cost } = parse(body)?;
    let cost = cost.map(|cost| {
        tidegate::parse_cost(cost.get()).ok_or("`cost` must be a whole number, 0 or more")
    });
    let ending = ending(outcome, status, cost.transpose()?)?;
    Ok(respond_to(engine.tickets().finish(&ticket, ending).await))
}

pub(super) async fn renew(engine: &Engine, body: &[u8]) -> Result<Response<Bytes>, String> {
    let Renew { ticket } = parse(body)?;
    Ok(respond_to(engine.tickets().renew(&ticket).await))
}

fn respond_to(result: Result<(), TicketError>) -> Response<Bytes> {
    match result {
        Ok(()) => respond(200, &json!({"ok": true})),
        Err(error @ TicketError::Unknown) => {
            error_response(StatusCode::NOT_FOUND, &error.to_string())
        }
        Err(error) => error_response(StatusCode::SERVICE_UNAVAILABLE, &error.to_string()),
    }
}

pub(super) fn signals(engine: &Engine, body: &[u8]) -> Result<Response<Bytes>, String> {
    let Readings { latency_ms, errors, queue, cpu, memory } = parse(body)?;
    for (name, share) in [("errors", errors), ("cpu", cpu), ("memory", memory)] {
        if share.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            return Err(format!("`{name}` is a share from 0 to 1, such as 0.2 for 20%"));
        }
    }
    let latency = latency_ms.map(|millis| {
        Duration::try_from_secs_f64(millis / 1e3).map_err(|_| "`latency_ms` is out of range")
    });
    engine.report(Signals { latency: latency.transpose()?, errors, queue, cpu, memory });
    Ok(respond(200, &json!({"ok": true})))
}
