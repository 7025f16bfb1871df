//! Lines of JSON. A field within another is named with dots, and each member of an array is a value.

use std::fmt;

use foldhash::HashMap;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::{
    Entry,
    fields::Meaning,
    gatherer::{Cause, Gatherer},
};

/// Clients choose the names of headers, so there is no end to them.
const MAX_REMEMBERED: usize = 4_096;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Json {
    meanings: HashMap<String, Meaning>,
    name: String,
}

impl Json {
    pub(super) fn parse(
        &mut self,
        line: &[u8],
        gatherer: &mut Gatherer<'_>,
        entry: &mut Entry,
    ) -> Result<(), Cause> {
        self.name.clear();
        let mut walk = Walk { json: self, gatherer, entry, failure: Ok(()) };
        // Servers pass on whatever bytes a client sent.
        let line = tidegate::decode_text(line);
        let walked = (&mut walk).deserialize(&mut serde_json::Deserializer::from_str(&line));
        walked.map_err(|error| format!("it stops being JSON at column {}", error.column()))?;
        walk.failure
    }
}

struct Walk<'a, 'w> {
    json: &'a mut Json,
    gatherer: &'a mut Gatherer<'w>,
    entry: &'a mut Entry,
    failure: Result<(), Cause>,
}

impl Walk<'_, '_> {
    fn value<E>(&mut self, text: impl FnOnce(&mut dyn FnMut(&str))) -> Result<(), E> {
        let (Json { meanings, name }, wanted) = (&mut *self.json, self.gatherer.wanted);
        let meaning = match meanings.get(name) {
            Some(meaning) => meaning,
            None if name.len() > MAX_NAME_BYTES => return Ok(()),
            None => {
                if meanings.len() >= MAX_REMEMBERED {
                    meanings.clear();
                }
                meanings.entry(name.clone()).or_insert(wanted.meaning(name))
            }
        };
        if !meaning.is_nothing() && self.failure.is_ok() {
            text(&mut |text| {
                self.failure = self.gatherer.take(meaning, text.as_bytes(), self.entry)
            });
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Walk<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Walk<'_, '_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        #[derive(serde::Deserialize)]
        struct Name<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);

        let outer = self.json.name.len();
        while let Some(Name(name)) = map.next_key()? {
            self.json.name.push_str(if outer > 0 { "." } else { "" });
            self.json.name.push_str(&name);
            map.next_value_seed(&mut *self)?;
            self.json.name.truncate(outer);
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut members: S) -> Result<(), S::Error> {
        while members.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.value(|take| take(text))
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.value(|take| take(&number.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.value(|take| take(&number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.value(|take| take(&number.to_string()))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<(), E> {
        self.value(|take| take(if flag { "true" } else { "false" }))
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
