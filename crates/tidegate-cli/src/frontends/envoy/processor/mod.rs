//! Envoy's `ext_proc`. Each request has a stream of its own, which lasts until its response ends or its client leaves.

mod messages;

use std::{future::ready, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use tidegate::{
    Decision, Engine,
    http::{HttpRequest, InFlight},
};
use tokio::{sync::mpsc, time::Instant};
use tonic::{Status, Streaming, body::Body};
use tonic_prost::ProstCodec;

use super::proto::ext_proc::{
    BodyResponse, ProcessingRequest, ProcessingResponse, TrailersResponse,
    processing_request::Request as Message, processing_response::Response as Reply,
};
use crate::{frontends::gateway, server::Caller};

/// Envoy gives up on an answer after 200 ms unless it is told otherwise. So a request that has waited this long asks for
/// more time, and a server that has hung is still passed over quickly.
const ASK_FOR_TIME_AFTER: Duration = Duration::from_millis(50);
/// Envoy grants no more than its `max_message_timeout`, which is this in the files under `deploy/`.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) async fn call(
    engine: &Arc<Engine>,
    request: Request<Body>,
    caller: Caller,
) -> Response<Body> {
    let mut attributes = given_attributes(request.headers());
    let service = tower::service_fn(|request: tonic::Request<Streaming<ProcessingRequest>>| {
        let (replies, mut to_send) = mpsc::channel(2);
        let exchange = Exchange { engine: engine.clone(), messages: request.into_inner(), replies };
        // Reading the replies drives the exchange, so it is dropped with them when Envoy resets the stream.
        let running = exchange.run(std::mem::take(&mut attributes), caller).into_stream();
        let failure = running.filter_map(|result| ready(result.err().map(Err)));
        let replies = stream::poll_fn(move |context| to_send.poll_recv(context)).map(Ok);
        ready(Ok::<_, Status>(tonic::Response::new(stream::select(failure, replies).boxed())))
    });
    tonic::server::Grpc::new(ProstCodec::default()).streaming(service, request).await
}

/// From the call's metadata `x-tidegate-attribute-NAME`, which only Envoy's configuration can set.
fn given_attributes(metadata: &HeaderMap) -> Vec<(String, String)> {
    let given = metadata.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix("x-tidegate-attribute-")?.to_owned(),
            value.to_str().ok()?.to_owned(),
        ))
    });
    given.collect()
}

struct Exchange {
    engine: Arc<Engine>,
    messages: Streaming<ProcessingRequest>,
    replies: mpsc::Sender<ProcessingResponse>,
}

impl Exchange {
    async fn run(
        mut self,
        attributes: Vec<(String, String)>,
        caller: Caller,
    ) -> Result<(), Status> {
        let Some(first) = self.messages.message().await? else { return Ok(()) };
        let Some(Message::RequestHeaders(sent)) = &first.request else {
            // An earlier filter has answered the request itself.
            return Ok(());
        };
        let Some(head) = messages::request(&sent.headers) else {
            return self.refuse(gateway::unreadable_request()).await;
        };
        let peer = messages::peer(&first.attributes, &head).unwrap_or(caller.ip);
        let request = HttpRequest::from_client(&head, peer).with_attributes(&attributes);
        let mut decision = match self.admit(&request).await? {
            Ok(decision) => decision,
            Err(refusal) => return self.refuse(refusal).await,
        };
        let in_flight = decision.take_ticket().map(InFlight::new);
        // Envoy does not say when an upload ends, and a slow client must not pass for a slow backend.
        let upload_began = (!sent.end_of_stream).then(Instant::now);
        if let Some(in_flight) = in_flight.as_ref().filter(|_| upload_began.is_some()) {
            in_flight.ticket().waits_for_client(true);
        }
        let for_backend = self.engine.backend_headers(&request);
        self.reply(Reply::RequestHeaders(messages::pass_request(&for_backend, &head.headers)))
            .await?;
        drop((first, head));
        self.follow(decision, in_flight, upload_began).await
    }

    /// Fails if the client leaves meanwhile.
    async fn admit(
        &mut self,
        request: &HttpRequest<'_>,
    ) -> Result<Result<Decision, Response<Bytes>>, Status> {
        let engine = self.engine.clone();
        let timeout = LONGEST_WAIT - Duration::from_secs(1);
        let mut admitting = pin!(gateway::admit(&engine, request, Some(timeout)));
        let mut is_waiting = pin!(async { tokio::time::sleep(ASK_FOR_TIME_AFTER).await }.fuse());
        loop {
            tokio::select! {
                biased;
                admitted = &mut admitting => return Ok(admitted),
                _ = self.messages.message() => return Err(Status::cancelled("the request ended while it waited")),
                () = &mut is_waiting => {
                    let override_message_timeout = LONGEST_WAIT.try_into().ok();
                    self.send(ProcessingResponse { override_message_timeout, response: None }).await?;
                }
            }
        }
    }

    /// Follows an admitted request for as long as a limit needs to.
    async fn follow(
        &mut self,
        decision: Decision,
        mut in_flight: Option<InFlight>,
        upload_began: Option<Instant>,
    ) -> Result<(), Status> {
        while let Some(message) = self.messages.message().await? {
            let (reply, is_last) = match message.request {
                Some(Message::RequestBody(_)) => (Reply::RequestBody(BodyResponse {}), false),
                Some(Message::RequestTrailers(_)) => {
                    (Reply::RequestTrailers(TrailersResponse {}), false)
                }
                Some(Message::ResponseHeaders(sent)) => {
                    let response = messages::response(&sent.headers);
                    if let Some(in_flight) = &in_flight {
                        if let Some(began) = upload_began {
                            let latency = messages::backend_latency(&response);
                            in_flight.ticket().upload_ended(latency.unwrap_or(began.elapsed()));
                        }
                        in_flight.answered(&response);
                    }
                    let mut headers = response.headers().clone();
                    decision.write_headers(&mut headers);
                    let reply = Reply::ResponseHeaders(messages::pass_response(
                        response.headers(),
                        &headers,
                    ));
                    (reply, sent.end_of_stream || in_flight.is_none())
                }
                Some(Message::ResponseBody(part)) => {
                    (Reply::ResponseBody(BodyResponse {}), part.end_of_stream)
                }
                Some(Message::ResponseTrailers(sent)) => {
                    if let Some((in_flight, trailers)) =
                        in_flight.as_ref().zip(messages::headers(&sent.trailers))
                    {
                        in_flight.ended_with(&trailers);
                    }
                    (Reply::ResponseTrailers(TrailersResponse {}), true)
                }
                _ => continue,
            };
            if is_last {
                // The permits go first, so that the client's next request finds them free.
                drop(in_flight.take());
                return self.reply(reply).await;
            }
            self.reply(reply).await?;
        }
        Ok(())
    }

    async fn refuse(&mut self, refusal: Response<Bytes>) -> Result<(), Status> {
        self.reply(Reply::ImmediateResponse(messages::refuse(refusal))).await
    }

    async fn reply(&mut self, reply: Reply) -> Result<(), Status> {
        self.send(ProcessingResponse { response: Some(reply), override_message_timeout: None })
            .await
    }

    async fn send(&mut self, response: ProcessingResponse) -> Result<(), Status> {
        self.replies
            .send(response)
            .await
            .map_err(|_| Status::cancelled("Envoy has closed the stream"))
    }
}
