//! A setting that is either a word or a map.

use std::{borrow::Cow, fmt, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::Scalar;

/// Text, or a map that reads as `T`.
#[derive(Clone, Debug)]
pub enum TextOr<T> {
    /// Text.
    Text(String),
    /// Something YAML took for a number or a boolean. Its spelling is in the document.
    Retyped,
    /// A map.
    Map(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(TextOrVisitor(PhantomData))
    }
}

struct TextOrVisitor<T>(PhantomData<T>);

macro_rules! retyped {
    ($($visit:ident $type:ty),+) => {$(
        fn $visit<E: de::Error>(self, _: $type) -> Result<TextOr<T>, E> {
            Ok(TextOr::Retyped)
        }
    )+};
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
    type Value = TextOr<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text or a map")
    }

    retyped!(visit_bool bool, visit_f64 f64);
    retyped!(visit_u64 u64, visit_i64 i64, visit_u128 u128, visit_i128 i128);

    fn visit_str<E: de::Error>(self, text: &str) -> Result<TextOr<T>, E> {
        Ok(TextOr::Text(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<TextOr<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(TextOr::Map)
    }
}

impl<T: JsonSchema> JsonSchema for TextOr<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("TextOr{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [generator.subschema_for::<Scalar>(), generator.subschema_for::<T>()]})
    }
}
