//! Runs a tonic service on a stream of `h2`.

use std::{future::poll_fn, pin::pin};

use bytes::Bytes;
use futures_util::stream;
use h2::{RecvStream, server::SendResponse};
use http::Response;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tonic::body::Body;

pub(super) fn incoming(body: RecvStream) -> Body {
    let frames = stream::unfold(body, async |mut body| {
        let frame = body.data().await?;
        let _ = body.flow_control().release_capacity(frame.as_ref().map_or(0, Bytes::len));
        Some((frame.map(Frame::data), body))
    });
    Body::new(StreamBody::new(frames))
}

/// Sends a response to its end, or drops it when the caller resets the stream.
pub(super) async fn send(response: Response<Body>, mut reply: SendResponse<Bytes>) {
    let (head, body) = response.into_parts();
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
