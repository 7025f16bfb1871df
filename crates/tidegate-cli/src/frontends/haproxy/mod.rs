//! An agent for HAProxy's Stream Processing Offload Engine. It answers each check with variables, which HAProxy's
//! rules turn into a response or into headers.

mod check;

use std::{
    io,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, SinkExt, StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, Response, StatusCode};
use spop::{
    FramePayload, FrameType, SUPPORTED_VERSION, SpopCodec, SpopFrame, TypedData, VarScope,
    frames::{Ack, AgentDisconnect, AgentHello, FrameCapabilities},
};
use tidegate::{
    Engine,
    http::{HttpRequest, error_response},
};
use tokio_util::codec::{Decoder, Framed};

use super::{
    api::Access,
    gateway::{self, NO_TICKET, TICKET},
};
use crate::{
    monitor::Monitor,
    net::admit_traffic,
    server::{Caller, Connection, Protocol, Stream, stream_bytes},
};
use check::Check;

const MAX_FRAME_BYTES: u32 = 64 << 10;

pub(crate) struct Agent {
    engine: Arc<Engine>,
    access: Access,
    monitor: Arc<Monitor>,
}

impl Protocol for Agent {
    const NAME: &'static str = "HAProxy's agent";
    const SCHEME: &'static str = "spop";

    async fn speak(
        self: &Arc<Self>,
        Connection { stream, caller, .. }: Connection<impl Stream>,
        draining: impl Future<Output = ()> + Send,
    ) {
        let frames = Framed::new(stream, SpopCodec::new(MAX_FRAME_BYTES));
        // After a frame that cannot be read there is no finding the next one, so the connection ends.
        if let Err(error) = self.converse(frames, caller, draining).await
            && error.kind() == io::ErrorKind::InvalidData
        {
            self.monitor.malformed_frames.fetch_add(1, Relaxed);
        }
    }
}

impl Agent {
    pub(crate) fn new(engine: Arc<Engine>, access: Access, monitor: Arc<Monitor>) -> Self {
        Self { engine, access, monitor }
    }

    async fn converse(
        &self,
        mut frames: Framed<impl Stream, SpopCodec>,
        caller: Caller,
        draining: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let Some(hello) = frames.next().await.transpose()? else { return Ok(()) };
        let max_frame_size = max_frame_size(&*hello).ok_or(io::ErrorKind::InvalidData)?;
        let capabilities = vec![FrameCapabilities::Pipelining];
        frames
            .send(AgentHello { version: SUPPORTED_VERSION, max_frame_size, capabilities }.into())
            .await?;

        let (mut checks, mut draining) = (FuturesUnordered::new(), pin!(draining));
        loop {
            tokio::select! {
                biased;
                Some(ack) = checks.next() => {
                    frames.feed(Box::new(ack)).await?;
                    // The answers that are ready leave in one write.
                    while let Some(Some(ack)) = checks.next().now_or_never() {
                        frames.feed(Box::new(ack)).await?;
                    }
                    frames.flush().await?;
                }
                frame = frames.next() => match frame.transpose()? {
                    Some(frame) if *frame.frame_type() == FrameType::Notify => {
                        checks.push(self.answer(frame, caller, max_frame_size));
                    }
                    Some(_) => break,
                    None => return Ok(()),
                },
                () = &mut draining => {
                    while let Some(ack) = checks.next().await {
                        frames.send(Box::new(ack)).await?;
                    }
                    break;
                }
            }
        }
        frames.send(AgentDisconnect { status_code: 0, message: String::new() }.into()).await
    }

    async fn answer(&self, frame: Box<dyn SpopFrame>, caller: Caller, max_frame_size: u32) -> Ack {
        let ack = Ack::new(frame.metadata().stream_id, frame.metadata().frame_id);
        let message = match frame.payload() {
            FramePayload::ListOfMessages([message, ..]) => message.clone(),
            _ => return ack,
        };
        drop(frame);
        let mut ack = match self.decide(Check(&message), caller).await {
            Ok(headers) => with_headers(ack, &headers),
            Err(refusal) => {
                let ack = ack.set_var(
                    VarScope::Transaction,
                    "status",
                    u32::from(refusal.status().as_u16()),
                );
                let ack = ack.set_var(VarScope::Transaction, "x_tidegate_ticket", NO_TICKET);
                let body = &*String::from_utf8_lossy(refusal.body());
                with_headers(ack, refusal.headers()).set_var(VarScope::Transaction, "body", body)
            }
        };
        // HAProxy would take a frame that is too large for our failure. The status or the ticket comes first, and stays.
        while ack.serialize().is_ok_and(|frame| frame.len() > max_frame_size as usize)
            && ack.actions.pop().is_some()
        {}
        ack
    }

    /// The headers for a request that may pass, or the response for one that may not.
    async fn decide(&self, check: Check<'_>, caller: Caller) -> Result<HeaderMap, Response<Bytes>> {
        if let Some(refusal) = self.access.refusal(&check.credentials(), caller) {
            return Err(refusal);
        }
        let head = check.head().ok_or_else(gateway::unreadable_request)?;
        let _memory = admit_traffic(stream_bytes(&head.headers), Self::MAY_USE_RESERVE)
            .ok_or_else(|| {
                error_response(StatusCode::SERVICE_UNAVAILABLE, "Too many requests are waiting.")
            })?;
        let attributes = check.attributes();
        let request = HttpRequest::from_client(&head, check.peer()).with_attributes(&attributes);
        let gateway::Admitted { decision, ticket } =
            gateway::admit_with_ticket(&self.engine, request, check.reporter()).await?;
        let mut headers = HeaderMap::new();
        if let Ok(ticket) = ticket.as_deref().unwrap_or(NO_TICKET).parse() {
            headers.insert(TICKET, ticket);
        }
        self.engine.backend_headers(&request).write(&mut headers);
        if let Some(decision) = decision {
            decision.write_headers(&mut headers);
        }
        Ok(headers)
    }
}

/// `None` unless the frame is HAProxy's greeting.
fn max_frame_size(hello: &dyn SpopFrame) -> Option<u32> {
    let FramePayload::KVList(settings) = hello.payload() else { return None };
    let TypedData::UInt32(theirs) = settings.get("max-frame-size")? else { return None };
    Some(MAX_FRAME_BYTES.min(*theirs))
}

/// A variable's name cannot have a dash.
fn with_headers(ack: Ack, headers: &HeaderMap) -> Ack {
    headers.iter().fold(ack, |ack, (name, value)| {
        let value = String::from_utf8_lossy(value.as_bytes());
        ack.set_var(VarScope::Transaction, &name.as_str().replace('-', "_"), &*value)
    })
}

/// The fuzzer's way in. It returns how many requests can be read from these frames.
pub(crate) fn count_checks(bytes: &[u8]) -> usize {
    let (mut codec, mut bytes, mut count) =
        (SpopCodec::new(MAX_FRAME_BYTES), BytesMut::from(bytes), 0);
    while let Ok(Some(frame)) = codec.decode(&mut bytes) {
        if let FramePayload::ListOfMessages(messages) = frame.payload() {
            count += messages.iter().filter_map(|message| Check(message).head()).count();
        }
    }
    count
}
