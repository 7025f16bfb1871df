//! gRPC health and reflection. They are seldom called, and go through tonic.

use std::{sync::Arc, time::Duration};

use futures_util::stream::{self, BoxStream, StreamExt};
use http::{Request, Response};
use tidegate::Engine;
use tonic::{Status, body::Body, codegen::Service};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};

use super::proto::{FILE_DESCRIPTORS, PROCESSOR, SERVICE};
use crate::{frontends::readiness_error, server::Lifecycle};

/// A question is one name, and anybody may ask.
const MAX_QUESTION_BYTES: usize = 1 << 10;

#[derive(Clone)]
pub(super) struct StandardServices {
    engine: Arc<Engine>,
    lifecycle: Lifecycle,
}

impl StandardServices {
    pub(super) fn new(engine: &Arc<Engine>, lifecycle: &Lifecycle) -> Self {
        Self { engine: engine.clone(), lifecycle: lifecycle.clone() }
    }

    pub(super) async fn route(&self, request: Request<Body>) -> Response<Body> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(FILE_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let Ok(response) = match request.uri().path().split('/').nth(1) {
            Some("grpc.health.v1.Health") => {
                HealthServer::new(self.clone())
                    .max_decoding_message_size(MAX_QUESTION_BYTES)
                    .call(request)
                    .await
            }
            Some("grpc.reflection.v1.ServerReflection")
                if let Ok(service) = reflection().build_v1() =>
            {
                service.max_decoding_message_size(MAX_QUESTION_BYTES).call(request).await
            }
            Some("grpc.reflection.v1alpha.ServerReflection")
                if let Ok(service) = reflection().build_v1alpha() =>
            {
                service.max_decoding_message_size(MAX_QUESTION_BYTES).call(request).await
            }
            _ => Ok(Status::unimplemented(format!("this port serves {SERVICE} and {PROCESSOR}"))
                .into_http()),
        };
        response
    }

    fn health(&self, service: &str) -> ServingStatus {
        // The last is the name that envoyproxy/ratelimit answers to.
        if !["", SERVICE, PROCESSOR, "ratelimit"].contains(&service) {
            ServingStatus::ServiceUnknown
        } else if readiness_error(&self.engine, &self.lifecycle).is_some() {
            ServingStatus::NotServing
        } else {
            ServingStatus::Serving
        }
    }
}

#[tonic::async_trait]
impl Health for StandardServices {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        match self.health(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no such service")),
            status => Ok(HealthCheckResponse { status: status.into() }.into()),
        }
    }

    /// It ends with the drain, which would otherwise wait for it.
    async fn watch(
        &self,
        request: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        let start = (self.clone(), request.into_inner().service, None);
        let changes = stream::unfold(start, async |(services, name, told)| {
            loop {
                let is_draining = services.lifecycle.draining.is_cancelled();
                let status = services.health(&name);
                if told != Some(status) {
                    let news = Ok(HealthCheckResponse { status: status.into() });
                    return Some((news, (services, name, Some(status))));
                }
                if is_draining {
                    return None;
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Ok(changes.boxed().into())
    }
}
