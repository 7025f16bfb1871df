//! Envoy's `RateLimitService`, called through Envoy's own message definitions.

mod drop_in;
mod service;
mod wire;

use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::{
        RateLimitRequest, RateLimitResponse, rate_limit_response::Code,
        rate_limit_service_client::RateLimitServiceClient,
    },
};
use tonic::transport::Channel;

use crate::support::Server;

/// From `key=value key=value`.
fn descriptor(entries: &str) -> RateLimitDescriptor {
    let entries = entries.split(' ').map(|entry| entry.split_once('=').unwrap());
    let entries = entries.map(|(key, value)| Entry { key: key.into(), value: value.into() });
    RateLimitDescriptor { entries: entries.collect(), ..Default::default() }
}

fn request(descriptors: impl IntoIterator<Item = RateLimitDescriptor>) -> RateLimitRequest {
    RateLimitRequest {
        domain: "api".into(),
        descriptors: descriptors.into_iter().collect(),
        hits_addend: 0,
    }
}

async fn channel(server: &Server) -> Channel {
    Channel::from_shared(server.grpc.clone()).unwrap().connect().await.unwrap()
}

#[derive(Clone)]
struct Envoy(RateLimitServiceClient<Channel>);

impl Envoy {
    async fn of(server: &Server) -> Self {
        Self(RateLimitServiceClient::new(channel(server).await))
    }

    async fn send(
        &self,
        request: impl tonic::IntoRequest<RateLimitRequest>,
    ) -> tonic::Result<RateLimitResponse> {
        self.0.clone().should_rate_limit(request).await.map(tonic::Response::into_inner)
    }

    async fn brief(&self, request: impl tonic::IntoRequest<RateLimitRequest>) -> String {
        brief(&self.send(request).await.unwrap())
    }

    /// Descriptors are separated by commas.
    async fn ask(&self, descriptors: &str) -> String {
        self.brief(request(descriptors.split(", ").map(descriptor))).await
    }
}

/// The answer in brief: `over: ok 4, over 0` is the overall code, then each status and what remains.
/// A status with no limit has no number.
fn brief(response: &RateLimitResponse) -> String {
    let word = |code| match code {
        Code::Ok => "ok",
        Code::OverLimit => "over",
        Code::Unknown => "unknown",
    };
    let statuses = response.statuses.iter().map(|status| {
        match (&status.current_limit, status.limit_remaining) {
            (None, 0) => word(status.code()).to_owned(),
            (None, u32::MAX) => "unlimited".to_owned(),
            (_, remaining) => format!("{} {remaining}", word(status.code())),
        }
    });
    format!("{}: {}", word(response.overall_code()), statuses.collect::<Vec<_>>().join(", "))
}
