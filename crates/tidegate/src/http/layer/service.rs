//! One request's way through the layer: decide, wait, call, and report.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tower::Service;

use super::{InFlight, RateLimitLayer, ResponseBody};
use crate::{Decision, Ending, Pending, admission::Options, http::BackendHeaders};

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) layer: RateLimitLayer,
    pub(super) inner: S,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    Out: Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        let arrived = self.layer.request(&head);
        let mut pending =
            match self.layer.engine().start(&arrived, Options::of(&arrived).waiting_for_turn()) {
                Ok(pending) => pending,
                Err(error) => {
                    self.layer.log(&error);
                    let rejection = arrived.http.rejection(&self.layer.engine().policy(), &error);
                    return ResponseFuture { stage: Stage::answered(rejection) };
                }
            };
        if let Some(decision) = pending.take_if_ready() {
            self.layer.engine().observe_from(&arrived, &decision);
            return ResponseFuture { stage: self.proceed(decision, head, body) };
        }
        // It is this service that was made ready, so it goes with the request, and a clone stays.
        let spare = self.clone();
        let service = std::mem::replace(self, spare);
        let waiting = Waiting { service, head, body, pending };
        ResponseFuture { stage: Stage::Waiting { waiting: Some(Box::new(waiting)) } }
    }
}

impl<S> RateLimit<S> {
    #[inline]
    fn proceed<In>(&mut self, mut decision: Decision, mut head: Parts, body: In) -> Stage<S, In>
    where
        S: Service<Request<In>>,
    {
        if !decision.is_allowed() {
            return Stage::answered(self.layer.request(&head).http.refusal(&decision));
        }
        let for_backend = BackendHeaders::of(
            decision.policy(),
            &self.layer.request(&head),
            decision.summary.began,
        );
        for_backend.write(&mut head.headers);
        let in_flight = decision.take_ticket().map(InFlight::new);
        if let Some(in_flight) = &in_flight {
            head.extensions.insert(in_flight.clone());
        }
        Stage::Running {
            future: self.inner.call(Request::from_parts(head, body)),
            decision,
            in_flight,
        }
    }
}

struct Waiting<S, In> {
    service: RateLimit<S>,
    head: Parts,
    body: In,
    pending: Pending,
}

pin_project! {
    #[project = StageProjection]
    enum Stage<S, In> where S: Service<Request<In>> {
        Waiting { waiting: Option<Box<Waiting<S, In>>> },
        Running { #[pin] future: S::Future, decision: Decision, in_flight: Option<InFlight> },
        Answered { response: Option<Response<Bytes>> },
    }
}

impl<S: Service<Request<In>>, In> Stage<S, In> {
    fn answered(response: Response<Bytes>) -> Self {
        Self::Answered { response: Some(response) }
    }
}

pin_project! {
    /// The response of a [`RateLimit`]. Dropping it gives up the request's place in a queue, and its permits.
    pub struct ResponseFuture<S, In> where S: Service<Request<In>> {
        #[pin]
        stage: Stage<S, In>,
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
    Out: Body<Data = Bytes>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut stage = self.project().stage;
        loop {
            match stage.as_mut().project() {
                StageProjection::Running { future, decision, in_flight } => {
                    let (result, in_flight) = (ready!(future.poll(context)), in_flight.take());
                    let fail = |_: &_| {
                        in_flight.iter().for_each(|work| work.ticket().finish(Ending::error()))
                    };
                    let mut response = result.inspect_err(fail)?;
                    in_flight.iter().for_each(|work| work.answered(&response));
                    decision.write_headers(response.headers_mut());
                    return Poll::Ready(
                        Ok(response.map(|body| ResponseBody::new(body, in_flight))),
                    );
                }
                StageProjection::Answered { response } => {
                    return response
                        .take()
                        .map_or(Poll::Pending, |own| Poll::Ready(Ok(own.map(Into::into))));
                }
                StageProjection::Waiting { waiting } => {
                    let Some(pending) = waiting.as_mut().map(|waiting| &mut waiting.pending) else {
                        return Poll::Pending;
                    };
                    let decision = ready!(Pin::new(pending).poll(context));
                    if let Some(Waiting { mut service, head, body, .. }) =
                        waiting.take().map(|waiting| *waiting)
                    {
                        service
                            .layer
                            .engine()
                            .observe_from(&service.layer.request(&head), &decision);
                        stage.set(service.proceed(decision, head, body));
                    }
                }
            }
        }
    }
}

impl<S: Service<Request<In>>, In> fmt::Debug for ResponseFuture<S, In> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
