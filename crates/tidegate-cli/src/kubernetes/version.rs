//! One version of a resource's `spec`, with problems placed by field, as its author has never seen our text.

use std::sync::Arc;

use serde_json::Value;
use tidegate::{
    document::{Document, Problem},
    policy::Resource,
};

/// It is kept twice in one object, which etcd holds to 1.5 MiB.
const MOST_BYTES: usize = 256 << 10;
const LONGEST_MESSAGE: usize = 1_000;

pub(super) struct Version {
    pub(super) generation: i64,
    /// JSON.
    pub(super) text: String,
    /// Where each field starts in the text, in order.
    fields: Vec<(usize, String)>,
    pub(super) parsed: Result<Arc<Resource>, String>,
}

impl Version {
    pub(super) fn new(namespace: &str, name: &str, generation: i64, spec: &Value) -> Self {
        let too_large =
            Err("spec: it is larger than 256 KiB; split it into several resources".into());
        let mut version =
            Self { generation, text: String::new(), fields: Vec::new(), parsed: too_large };
        if spec.to_string().len() <= MOST_BYTES {
            version.write(spec, "spec", 0);
            let parsed = Resource::new(namespace, name, Document::new("spec", &version.text));
            version.parsed =
                parsed.map(Arc::new).map_err(|error| version.in_words(error.problems()));
        }
        version
    }

    /// Deeper fields are the author's own names, and may be API keys.
    fn write(&mut self, value: &Value, path: &str, depth: usize) {
        let is_named = depth < 6 && path.len() < 200 && !path.ends_with(".table");
        self.fields.push((self.text.len(), path.to_owned()));
        match value {
            Value::Object(fields) => {
                self.text.push('{');
                for (nth, (name, field)) in fields.iter().enumerate() {
                    let path = if is_named { format!("{path}.{name}") } else { path.to_owned() };
                    self.text += if nth > 0 { ", " } else { "" };
                    self.fields.push((self.text.len(), path.clone()));
                    self.text += &format!("{}: ", Value::from(&**name));
                    self.write(field, &path, depth + 1);
                }
                self.text.push('}');
            }
            Value::Array(items) => {
                self.text.push('[');
                for (nth, item) in items.iter().enumerate() {
                    self.text += if nth > 0 { ", " } else { "" };
                    self.write(
                        item,
                        &if is_named { format!("{path}[{nth}]") } else { path.to_owned() },
                        depth + 1,
                    );
                }
                self.text.push(']');
            }
            plain => self.text += &plain.to_string(),
        }
    }

    pub(super) fn in_words(&self, problems: &[Problem]) -> String {
        let placed = |problem: &Problem| {
            let before = &self.fields
                [..self.fields.partition_point(|(start, _)| *start <= problem.offset())];
            format!("{}: {problem}", before.last().map_or("spec", |(_, path)| path))
        };
        let mut words = problems
            .iter()
            .map(placed)
            .collect::<Vec<_>>()
            .join("; ")
            .replace(char::is_control, " ");
        words.truncate(words.floor_char_boundary(LONGEST_MESSAGE));
        words
    }
}
