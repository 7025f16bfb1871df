//! `POST /json`: the same call in protobuf's JSON form, as envoyproxy/ratelimit serves it.

use std::sync::LazyLock;

use bytes::Bytes;
use http::Response;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};

use super::{
    RateLimitService,
    proto::{Code, FILE_DESCRIPTORS},
};
use crate::frontends::api::json;

fn message(name: &str) -> Result<MessageDescriptor, String> {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(FILE_DESCRIPTORS).unwrap_or_default());
    let found = POOL.get_message_by_name(&format!("envoy.service.ratelimit.v3.{name}"));
    found.ok_or_else(|| format!("{name} is not built in"))
}

impl RateLimitService {
    pub(crate) async fn answer_json(&self, body: &[u8]) -> Result<Response<Bytes>, String> {
        let request = DynamicMessage::deserialize(
            message("RateLimitRequest")?,
            json::parse::<serde_json::Value>(body)?,
        );
        let request = request.map_err(|error| error.to_string())?;
        let request = request.transcode_to().map_err(|error| error.to_string())?;
        let response =
            self.should_rate_limit(&request, None).await.map_err(|error| error.to_string())?;
        let mut written = DynamicMessage::new(message("RateLimitResponse")?);
        written.transcode_from(&response).map_err(|error| error.to_string())?;
        Ok(json::respond(if response.overall_code() == Code::Ok { 200 } else { 429 }, &written))
    }
}
