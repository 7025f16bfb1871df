//! Envoy's messages, generated from `proto/`.

#[allow(clippy::all, dead_code, unreachable_pub, reason = "generated")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/envoy.rs"));
}

pub(super) use generated::envoy::{
    config::core::v3::{HeaderMap, HeaderValue, HeaderValueOption},
    extensions::common::ratelimit::v3::RateLimitDescriptor,
    service::ext_proc::v3 as ext_proc,
    service::ratelimit::v3::{
        RateLimitRequest, RateLimitResponse,
        rate_limit_response::{Code, DescriptorStatus, RateLimit, rate_limit::Unit},
    },
};

pub(super) const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
pub(super) const METHOD: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
pub(super) const PROCESSOR: &str = "envoy.service.ext_proc.v3.ExternalProcessor";
pub(super) const PROCESS: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";
pub(super) const FILE_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/envoy.bin"));
