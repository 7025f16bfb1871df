//! Containers that remember where in the file their contents stand.

use std::{
    borrow::Cow,
    fmt,
    marker::PhantomData,
    ops::{Deref, Range},
};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{
        self, IntoDeserializer, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_saphyr::{Location, Spanned};

use super::Problem;

/// A value and its place in the document.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(transparent, inline)]
pub struct At<T> {
    /// The value.
    pub value: T,
    /// Its bytes. For an alias, those of the anchored value.
    #[schemars(skip)]
    pub span: Range<usize>,
}

impl<T> At<T> {
    /// A problem with this value.
    pub fn problem(&self, message: impl fmt::Display) -> Problem {
        Problem::new(self.span.clone(), message)
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(input)?;
        Ok(Self { value, span: bytes_of(&defined) })
    }
}

pub(super) fn bytes_of(location: &Location) -> Range<usize> {
    let start = location.span().byte_offset().unwrap_or(0) as usize;
    start..start + location.span().byte_len().unwrap_or(0) as usize
}

/// A single value as it was typed: `007`, `1.10` and `no` stay that text.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Scalar(String);

impl Deref for Scalar {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl JsonSchema for Scalar {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Scalar".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "number", "boolean"]})
    }
}

impl At<Scalar> {
    /// The value as a length of time, such as `500ms` or `1h30m`.
    pub fn duration(&self) -> Result<std::time::Duration, Problem> {
        // Lower case makes `M` a minute, as it is in a rate.
        humantime::parse_duration(&self.to_lowercase()).map_err(|_| {
            self.problem(format!("`{}` is not a length of time", &***self))
                .fix("write a number and a unit, such as `500ms`, `30s` or `1h30m`")
        })
    }

    /// The value as a share, such as `20%` or `0.2`, in millionths. It can be `most` wholes.
    pub fn millionths(&self, most: u32) -> Result<u64, Problem> {
        let share = match self.strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().map(|percent: f64| percent / 100.0),
            // A bare 20 is more likely a forgotten sign than twenty times.
            None => self.parse().ok().filter(|share| *share < 1.0),
        };
        let share = share.filter(|share| (0.0..=most.into()).contains(share)).ok_or_else(|| {
            self.problem(format!("`{}` is not a share", &***self))
                .fix(format!("write a percentage up to {most}00%, such as `20%`"))
        })?;
        Ok((share * 1e6).round() as u64)
    }

    /// The value as a whole number, such as `600` or `10k`.
    pub fn count(&self) -> Result<u64, Problem> {
        tidegate_core::parse_count(self).ok_or_else(|| {
            self.problem(format!("`{}` is not a whole number", &***self))
                .fix("write digits, such as `600` or `10k`")
        })
    }
}

/// A map that keeps its order, and the places of its keys.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(with = "std::collections::BTreeMap<String, V>", inline)]
pub struct Entries<V>(pub Vec<(At<String>, V)>);

impl<V> Default for Entries<V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Entries<V> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Collect<V>(PhantomData<V>);

        impl<'de, V: Deserialize<'de>> Visitor<'de> for Collect<V> {
            type Value = Entries<V>;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a map, such as {name: value}")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Entries<V>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Entries)
            }
        }

        input.deserialize_map(Collect(PhantomData))
    }
}

/// One item, or a list of them.
///
/// `#[serde(untagged)]` would read the same, but loses places and words its errors badly.
#[derive(Clone, Debug)]
pub struct OneOrMany<T> {
    /// The items.
    pub items: Vec<At<T>>,
    /// The bytes of the item, or of the start of the list.
    pub span: Range<usize>,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let At { value, span } = At::<Shape<T>>::deserialize(input)?;
        let items = match value {
            Shape::One(value) => vec![At { value, span: span.clone() }],
            Shape::Many(items) => items,
        };
        Ok(Self { items, span })
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("OneOrMany{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({"anyOf": [item, {"type": "array", "items": item}]})
    }
}

enum Shape<T> {
    One(T),
    Many(Vec<At<T>>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Shape<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ShapeVisitor(PhantomData))
    }
}

struct ShapeVisitor<T>(PhantomData<T>);

macro_rules! one_scalar {
    ($($visit:ident $type:ty),+) => {$(
        fn $visit<E: de::Error>(self, value: $type) -> Result<Shape<T>, E> {
            T::deserialize(value.into_deserializer()).map(Shape::One)
        }
    )+};
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for ShapeVisitor<T> {
    type Value = Shape<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a value or a list")
    }

    one_scalar!(visit_str &str, visit_bool bool, visit_f64 f64);
    one_scalar!(visit_u64 u64, visit_i64 i64, visit_u128 u128, visit_i128 i128);

    fn visit_unit<E: de::Error>(self) -> Result<Shape<T>, E> {
        Ok(Shape::Many(Vec::new()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Shape<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(Shape::One)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Shape<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Shape::Many)
    }
}
