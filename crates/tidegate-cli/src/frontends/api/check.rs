//! `POST /v1/check`: attributes in, a decision out.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use futures_util::future::join_all;
use http::Response;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;
use tidegate::{Decision, Engine, Request, Verdict};

use super::json;
use crate::text::whole_millis;

const MAX_BATCH: usize = 10_000;
const MAX_ATTRIBUTES: usize = 256;
/// In bytes, for a decision of one limit.
const ROOM_FOR_ONE: usize = 300;

pub(super) async fn answer(engine: &Engine, body: &[u8]) -> Result<Response<Bytes>, String> {
    if body.iter().find(|byte| byte.is_ascii_graphic()) != Some(&b'[') {
        let asked: Asked<'_> = json::parse(body)?;
        let pending =
            if asked.is_peek { engine.peek(&asked.request) } else { engine.submit(&asked.request) };
        let decision = pending.map_err(|error| error.to_string())?.await;
        asked.observe(engine, &decision);
        let decided = with_ticket(engine, decision).await;
        let mut response = json::respond(decided.0.status(), &Answer::from(&decided));
        decided.0.write_headers(response.headers_mut());
        return Ok(response);
    }

    let Batch(requests) = json::parse(body)?;
    let pending = engine
        .submit_each(requests.iter().map(|asked| (&asked.request, asked.is_peek)))
        .map_err(|(index, error)| format!("At index {index}: {error}"))?;
    // Until a ticket is issued, a caller that hangs up releases it.
    let decisions = all(engine, pending.into_iter()).await;
    for (asked, decision) in requests.iter().zip(&decisions) {
        asked.observe(engine, decision);
    }
    let decided =
        all(engine, decisions.into_iter().map(|decision| with_ticket(engine, decision))).await;
    Ok(json::respond_within(
        ROOM_FOR_ONE * decided.len(),
        200,
        &decided.iter().map(Answer::from).collect::<Vec<_>>(),
    ))
}

/// Without Redis nothing here has to wait, and taking turns would cost more than deciding.
async fn all<T>(
    engine: &Engine,
    futures: impl ExactSizeIterator<Item: Future<Output = T>>,
) -> Vec<T> {
    if engine.nodes().is_some() {
        return join_all(futures).await;
    }
    let mut results = Vec::with_capacity(futures.len());
    for future in futures {
        results.push(future.await);
    }
    results
}

/// The decision, and its ticket if it has one.
async fn with_ticket(engine: &Engine, mut decision: Decision) -> (Decision, Option<String>) {
    let ticket = match decision.take_ticket() {
        Some(ticket) => Some(Box::pin(engine.tickets().issue(ticket)).await),
        None => None,
    };
    (decision, ticket)
}

struct Batch<'a>(Vec<Asked<'a>>);

impl<'de> Deserialize<'de> for Batch<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Batch(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Batch<'de> {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an array of requests")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(asked) = items.next_element()? {
            if self.0.len() == MAX_BATCH {
                return Err(Error::custom(format_args!(
                    "an array can hold at most {MAX_BATCH} requests"
                )));
            }
            self.0.push(asked);
        }
        Ok(self)
    }
}

/// `{"attributes": {...}, "cost": 1}`, borrowed from the body.
pub(in crate::frontends) struct Asked<'a> {
    pub(in crate::frontends) request: Request<'a>,
    is_peek: bool,
}

impl Asked<'_> {
    /// A peek is in no metric and no log.
    fn observe(&self, engine: &Engine, decision: &Decision) {
        if !self.is_peek {
            engine.observe(&self.request, decision);
        }
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Field {
    Attributes,
    Cost,
    Settle,
    Peek,
}

impl<'de> Deserialize<'de> for Asked<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(AskedVisitor)
    }
}

struct AskedVisitor;

impl<'de> Visitor<'de> for AskedVisitor {
    type Value = Asked<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(r#"a request like {"attributes": {"user": "alice"}, "cost": 1}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Asked<'de>, A::Error> {
        let (mut request, mut cost) = (None, None);
        let (mut settles, mut is_peek) = (false, false);
        while let Some(field) = fields.next_key()? {
            match field {
                Field::Attributes if request.is_some() => {
                    return Err(Error::duplicate_field("attributes"));
                }
                Field::Cost if cost.is_some() => return Err(Error::duplicate_field("cost")),
                Field::Attributes => {
                    request = fields.next_value::<Option<Attributes<'de>>>()?.map(|given| given.0)
                }
                Field::Settle => settles = fields.next_value()?,
                Field::Peek => is_peek = fields.next_value()?,
                Field::Cost => cost = fields.next_value::<Option<&RawValue>>()?,
            }
        }
        let cost = cost.map_or(Some(1), |written| tidegate::parse_cost(written.get()));
        let cost = cost.ok_or_else(|| Error::custom("`cost` must be a whole number, 0 or more"))?;
        let request = request.unwrap_or_default().cost(cost);
        Ok(Asked { request: if settles { request.settle() } else { request }, is_peek })
    }
}

pub(in crate::frontends) struct Attributes<'a>(pub(in crate::frontends) Request<'a>);

/// Borrowed unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Attributes<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(AttributesVisitor)
    }
}

struct AttributesVisitor;

impl<'de> Visitor<'de> for AttributesVisitor {
    type Value = Attributes<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(r#"`attributes` to be an object like {"user": "alice"}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Attributes<'de>, A::Error> {
        let mut request = Request::new();
        for _ in 0..=MAX_ATTRIBUTES {
            let Some((Text(name), value)) = entries.next_entry::<_, &RawValue>()? else {
                return Ok(Attributes(request));
            };
            // A number counts as it was written, so that a 20-digit id is not rounded.
            let written = value.get();
            match written.as_bytes() {
                b"null" => {}
                [b'{' | b'[', ..] => {
                    return Err(Error::custom(format_args!(
                        "attribute `{name}` must be text, a number or a boolean"
                    )));
                }
                [b'"', ..] if written.contains('\\') => {
                    request.push(
                        name,
                        serde_json::from_str::<String>(written).map_err(Error::custom)?,
                    );
                }
                _ => request.push(name, written.trim_matches('"')),
            }
        }
        Err(Error::custom(format_args!("a request can have at most {MAX_ATTRIBUTES} attributes")))
    }
}

#[derive(Serialize)]
struct Answer<'a> {
    allowed: bool,
    status: u16,
    limit: Option<&'a str>,
    remaining: Option<u64>,
    retry_after_ms: Option<u64>,
    reset_ms: Option<u64>,
    delay_ms: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    would_queue: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    ticket: Option<&'a str>,
    #[serde(serialize_with = "each_limit")]
    limits: &'a Decision,
}

#[derive(Serialize)]
struct LimitAnswer<'a> {
    name: &'a str,
    allowed: bool,
    capacity: u64,
    remaining: u64,
    retry_after_ms: Option<u64>,
    reset_ms: u64,
}

impl<'a> From<&'a (Decision, Option<String>)> for Answer<'a> {
    fn from((decision, ticket): &'a (Decision, Option<String>)) -> Self {
        Self {
            ticket: ticket.as_deref(),
            allowed: decision.is_allowed(),
            status: decision.status(),
            limit: decision.limit(),
            remaining: decision.remaining(),
            retry_after_ms: decision.retry_after().map(whole_millis),
            reset_ms: decision.verdict().map(|verdict| whole_millis(verdict.reset_after())),
            delay_ms: whole_millis(decision.delay()),
            would_queue: decision.would_queue(),
            limits: decision,
        }
    }
}

fn each_limit<S: Serializer>(decision: &&Decision, output: S) -> Result<S::Ok, S::Error> {
    output.collect_seq(decision.limits().map(|(name, verdict): (_, Verdict)| LimitAnswer {
        name,
        allowed: verdict.is_allowed(),
        capacity: verdict.capacity(),
        remaining: verdict.remaining(),
        retry_after_ms: verdict.retry_after().map(whole_millis),
        reset_ms: whole_millis(verdict.reset_after()),
    }))
}
