//! Envoy's `RateLimitService`, over gRPC and as JSON, and its external processor.

mod grpc;
mod json;
mod processor;
mod proto;
mod standard_services;
mod tonic_bridge;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};
use smallvec::SmallVec;
use tidegate::{
    Call, CallDecision, Descriptor, DescriptorStatus, Engine, RequestError, decode_text,
    http::error_response,
};
use tokio::time::{Instant, sleep_until};

pub(crate) use grpc::Grpc;
use proto::{
    Code, HeaderValue, RateLimit, RateLimitDescriptor, RateLimitRequest, RateLimitResponse, Unit,
};

/// Shortest first. A month is 30 days to Envoy, and a year 365.
const UNITS: [(Unit, u64); 7] = [
    (Unit::Second, 1),
    (Unit::Minute, 60),
    (Unit::Hour, 3_600),
    (Unit::Day, 86_400),
    (Unit::Week, 7 * 86_400),
    (Unit::Month, 30 * 86_400),
    (Unit::Year, 365 * 86_400),
];

#[derive(Clone)]
pub(crate) struct RateLimitService {
    engine: Arc<Engine>,
    /// Whether Envoy is given the rate-limit headers and the refusal's body to pass on.
    tells_clients: bool,
}

impl RateLimitService {
    pub(crate) fn new(engine: Arc<Engine>, tells_clients: bool) -> Self {
        Self { engine, tells_clients }
    }

    /// Answers by `due`, since Envoy lets a request through when it hears nothing.
    async fn should_rate_limit(
        &self,
        request: &RateLimitRequest,
        due: Option<Instant>,
    ) -> Result<RateLimitResponse, RequestError> {
        let cost = request.hits_addend.max(1).into();
        let descriptors: SmallVec<[_; 2]> =
            request.descriptors.iter().map(|one| descriptor(one, cost)).collect();
        let domain = decode_text(&request.domain);
        let call = Call::new(&domain, &descriptors).waiting_for_turn();
        let time_left = |due: Instant| due.saturating_duration_since(Instant::now());
        let is_due = async {
            match due {
                Some(due) => Box::pin(sleep_until(due)).await,
                None => std::future::pending().await,
            }
        };
        let call = due.map_or(call, |due| call.waiting_at_most(time_left(due)));
        match self.engine.decide_call_by(call, is_due).await {
            Ok(answer) => Ok(self.response(&answer)),
            Err(error @ RequestError::BadCall(_)) => Err(error),
            // A client can bring these about, and on an error Envoy would let it through.
            Err(error) => Ok(self.malformed(&error, descriptors.len())),
        }
    }

    fn response(&self, answer: &CallDecision) -> RateLimitResponse {
        let decision = answer.decision();
        let mut response = RateLimitResponse {
            overall_code: code(decision.is_allowed()),
            statuses: answer.statuses().map(status).collect(),
            ..RateLimitResponse::default()
        };
        if !decision.is_allowed() {
            self.add_refusal(&mut response, || decision.refusal_for_envoy());
        } else if self.tells_clients {
            let headers = decision.headers().map(|(name, value)| HeaderValue {
                key: name.as_str().into(),
                value,
                raw_value: Bytes::new(),
            });
            response.response_headers_to_add = headers.collect();
        }
        response
    }

    fn malformed(&self, error: &RequestError, descriptors: usize) -> RateLimitResponse {
        let mut response = RateLimitResponse {
            overall_code: code(false),
            statuses: vec![status(DescriptorStatus::Denied); descriptors],
            ..RateLimitResponse::default()
        };
        self.add_refusal(&mut response, || {
            error_response(StatusCode::BAD_REQUEST, &error.to_string())
        });
        response
    }

    fn add_refusal(
        &self,
        response: &mut RateLimitResponse,
        refusal: impl FnOnce() -> Response<Bytes>,
    ) {
        if self.tells_clients {
            let (head, body) = refusal().into_parts();
            let headers = head.headers.iter().map(|(name, value)| HeaderValue {
                key: Bytes::copy_from_slice(name.as_ref()),
                value: Bytes::copy_from_slice(value.as_bytes()),
                raw_value: Bytes::new(),
            });
            (response.response_headers_to_add, response.raw_body) = (headers.collect(), body);
        }
    }
}

fn descriptor(sent: &RateLimitDescriptor, cost: u64) -> Descriptor<'_> {
    let entries =
        sent.entries.iter().map(|entry| (decode_text(&entry.key), decode_text(&entry.value)));
    let mut descriptor = Descriptor::new(entries).cost(sent.hits_addend.unwrap_or(cost));
    if let Some(own) = sent.limit {
        // The two enums of units agree on their numbers. The engine turns down a period of zero.
        let known = UNITS.iter().find(|(unit, _)| *unit as i32 == own.unit);
        let period = Duration::from_secs(known.map_or(0, |(_, seconds)| *seconds));
        descriptor = descriptor.limit(own.requests_per_unit, period);
    }
    if sent.is_negative_hits { descriptor.refund() } else { descriptor }
}

fn code(is_allowed: bool) -> i32 {
    (if is_allowed { Code::Ok } else { Code::OverLimit }).into()
}

fn status(status: DescriptorStatus<'_>) -> proto::DescriptorStatus {
    let plain =
        |is_allowed| proto::DescriptorStatus { code: code(is_allowed), ..Default::default() };
    match status {
        DescriptorStatus::Counted { name, rate, verdict } => proto::DescriptorStatus {
            code: code(verdict.is_allowed()),
            current_limit: Some(in_a_unit(name, rate)),
            limit_remaining: verdict.remaining().try_into().unwrap_or(u32::MAX),
            // Envoy reads only the seconds, which must therefore be rounded up.
            duration_until_reset: Some(prost_types::Duration {
                seconds: verdict.reset_after().as_micros().div_ceil(1_000_000) as i64,
                nanos: 0,
            }),
        },
        DescriptorStatus::Unlimited => {
            proto::DescriptorStatus { limit_remaining: u32::MAX, ..plain(true) }
        }
        DescriptorStatus::Denied => plain(false),
        _ => plain(true),
    }
}

/// A rate over another period, such as `10/5min`, is restated in the next longer unit.
fn in_a_unit(name: &str, (count, period): (u64, Duration)) -> RateLimit {
    let period = period.as_secs().max(1);
    let (unit, seconds) =
        UNITS.into_iter().find(|(_, seconds)| *seconds >= period).unwrap_or(UNITS[6]);
    RateLimit {
        requests_per_unit: (count.saturating_mul(seconds) / period).try_into().unwrap_or(u32::MAX),
        unit: unit.into(),
        name: Bytes::copy_from_slice(name.as_bytes()),
    }
}
