//! One version of a resource's `spec`, with problems placed by field, as its author has never seen our text.

use std::{collections::HashMap, sync::Arc};

use serde_json::value::RawValue;
use tidegate::{
    document::{Document, Problem},
    policy::Resource,
};

/// It is kept twice in one object, which etcd holds to 1.5 MiB.
const MAX_BYTES: usize = 256 << 10;
const MAX_MESSAGE_BYTES: usize = 1_000;

pub(super) struct Version {
    pub(super) generation: i64,
    /// JSON.
    pub(super) text: String,
    pub(super) parsed: Result<Arc<Resource>, String>,
}

impl Version {
    pub(super) fn new(namespace: &str, name: &str, generation: i64, spec: &str) -> Self {
        let too_large =
            Err("spec: it is larger than 256 KiB; split it into several resources".into());
        let mut version = Self { generation, text: String::new(), parsed: too_large };
        if spec.len() <= MAX_BYTES {
            version.text = spec.to_owned();
            let parsed = Resource::new(namespace, name, Document::new("spec", spec));
            version.parsed =
                parsed.map(Arc::new).map_err(|error| version.in_words(error.problems()));
        }
        version
    }

    pub(super) fn in_words(&self, problems: &[Problem]) -> String {
        let placed = |problem: &Problem| format!("{}: {problem}", self.field_at(problem.offset()));
        let mut words = problems
            .iter()
            .map(placed)
            .collect::<Vec<_>>()
            .join("; ")
            .replace(char::is_control, " ");
        words.truncate(words.floor_char_boundary(MAX_MESSAGE_BYTES));
        words
    }

    /// `spec.limits[0].rate`. It stops at a table, whose names may be API keys.
    fn field_at(&self, offset: usize) -> String {
        const DEEPEST: usize = 6;
        let start_of = |part: &str| part.as_ptr().addr() - self.text.as_ptr().addr();
        let ends_after = |part: &&RawValue| start_of(part.get()) + part.get().len() > offset;
        let (mut path, mut within) = ("spec".to_owned(), &*self.text);
        for _ in 0..DEEPEST {
            if offset <= start_of(within) || path.ends_with(".table") {
                break;
            }
            let fields =
                serde_json::from_str::<HashMap<String, &RawValue>>(within).into_iter().flatten();
            let items =
                serde_json::from_str::<Vec<&RawValue>>(within).into_iter().flatten().enumerate();
            let steps = fields.map(|(name, field)| (format!(".{name:.64}"), field));
            let steps = steps.chain(items.map(|(nth, item)| (format!("[{nth}]"), item)));
            let Some((step, part)) = steps
                .filter(|(_, part)| ends_after(part))
                .min_by_key(|(_, part)| start_of(part.get()))
            else {
                break;
            };
            path += &step;
            within = part.get();
        }
        path
    }
}
