//! gRPC health and reflection. They are seldom called, and go through tonic.

use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use h2::{RecvStream, server::SendResponse};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tidegate::Engine;
use tonic::{Status, body::Body, codegen::Service};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};

use super::proto::{FILE_DESCRIPTORS, SERVICE};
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

    pub(super) async fn answer(
        &self,
        request: Request<RecvStream>,
        mut reply: SendResponse<Bytes>,
    ) {
        let (head, body) = self.route(request.map(incoming)).await.into_parts();
        let is_whole = head.headers.contains_key("grpc-status");
        let Ok(mut stream) = reply.send_response(Response::from_parts(head, ()), is_whole) else {
            return;
        };
        let mut body = pin!(body);
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                _ = poll_fn(|context| stream.poll_reset(context)) => return,
            };
            let Some(Ok(frame)) = frame else { return };
            match frame.into_data() {
                Ok(data) => {
                    // A caller that asks and never reads must not fill our memory.
                    stream.reserve_capacity(1);
                    if stream.capacity() == 0 {
                        poll_fn(|context| stream.poll_capacity(context)).await;
                    }
                    if stream.send_data(data, false).is_err() {
                        return;
                    }
                }
                Err(last) => {
                    return drop(stream.send_trailers(last.into_trailers().unwrap_or_default()));
                }
            }
        }
    }

    async fn route(&self, request: Request<Body>) -> Response<Body> {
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
            _ => Ok(Status::unimplemented(format!("this port serves {SERVICE}")).into_http()),
        };
        response
    }

    fn health(&self, service: &str) -> ServingStatus {
        // The last is the name that envoyproxy/ratelimit answers to.
        if !["", SERVICE, "ratelimit"].contains(&service) {
            ServingStatus::ServiceUnknown
        } else if readiness_error(&self.engine, &self.lifecycle).is_some() {
            ServingStatus::NotServing
        } else {
            ServingStatus::Serving
        }
    }
}

fn incoming(body: RecvStream) -> Body {
    let frames = stream::unfold(body, async |mut body| {
        let frame = body.data().await?;
        let _ = body.flow_control().release_capacity(frame.as_ref().map_or(0, Bytes::len));
        Some((frame.map(Frame::data), body))
    });
    Body::new(StreamBody::new(frames))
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
