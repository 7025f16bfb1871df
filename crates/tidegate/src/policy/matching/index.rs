//! Finds the few matchers that could hold, so that a thousand cost about what ten do.
//!
//! Each matcher is filed under one of its entries: by exact text, by a path's leading segments or
//! by address range. One with no such entry is always a candidate.

use std::collections::BTreeMap;

use foldhash::HashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::{Condition, Matcher};
use crate::policy::attributes::{View, address::Networks, value::Value};

/// Up to this many, trying each is quicker than looking them up.
const FEW: usize = 4;

#[derive(Clone, Default)]
pub(crate) struct Index {
    always: Vec<u32>,
    /// By the position of the attribute.
    buckets: Vec<(usize, Bucket)>,
}

#[derive(Clone, Default)]
struct Bucket {
    by_text: HashMap<Box<str>, Vec<u32>>,
    by_leading_segments: HashMap<Box<str>, Vec<u32>>,
    longest_lead: usize,
    by_network: Networks<Vec<u32>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Label<'a> {
    Text(&'a str),
    LeadingSegments(&'a str),
    Network(IpNet),
}

pub(crate) type Candidates = SmallVec<[u32; 16]>;

impl Index {
    /// Each item is a list of matchers of which any may hold. No matchers means every request.
    pub(crate) fn new<'a>(items: impl ExactSizeIterator<Item = &'a [Matcher]> + Clone) -> Self {
        let mut index = Self::default();
        if items.len() <= FEW {
            index.always.extend(0..items.len() as u32);
            return index;
        }

        let mut sharing = HashMap::<_, usize>::default();
        for condition in items.clone().flatten().flat_map(|matcher| &matcher.0) {
            for label in labels(condition).unwrap_or_default() {
                *sharing.entry((condition.read.position, label)).or_default() += 1;
            }
        }
        // `method: GET` may be on every limit, where the path tells them apart.
        let least_shared = |matcher: &'a Matcher| {
            let crowd = |condition: &'a Condition| {
                let crowds = labels(condition)?
                    .into_iter()
                    .map(|label| sharing[&(condition.read.position, label)]);
                Some((crowds.max()?, condition))
            };
            matcher.0.iter().filter_map(crowd).min_by_key(|(crowd, _)| *crowd).map(|(_, best)| best)
        };

        let mut buckets = BTreeMap::<usize, Bucket>::new();
        for (item, matchers) in (0..).zip(items) {
            match matchers.iter().map(least_shared).collect::<Option<Vec<_>>>() {
                Some(conditions) if !conditions.is_empty() => {
                    for condition in conditions {
                        let bucket = buckets.entry(condition.read.position).or_default();
                        labels(condition)
                            .into_iter()
                            .flatten()
                            .for_each(|label| bucket.file(label, item));
                    }
                }
                _ => index.always.push(item),
            }
        }
        index.buckets.extend(buckets);
        index
    }

    /// In order, every item that might hold for one of the views.
    #[inline]
    pub(crate) fn candidates<'a>(
        &'a self,
        views: &[View<'_>],
        found: &'a mut Candidates,
    ) -> &'a [u32] {
        if self.buckets.is_empty() {
            return &self.always;
        }
        found.extend_from_slice(&self.always);
        for (position, bucket) in &self.buckets {
            for present in views.iter().filter_map(|view| view.at(*position)) {
                bucket.look_up(&present.value, found);
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

/// Labels of which one must fit any value that passes, or `None` if there are no such labels.
fn labels(condition: &Condition) -> Option<Vec<Label<'_>>> {
    let Condition { read, test, .. } = condition;
    if read.capture.is_some() || test.any_value || !test.regexes.is_empty() {
        return None;
    }
    let leads = test.patterns.iter().map(|pattern| {
        let lead = pattern.leading_segments();
        (test.is_path && !lead.is_empty()).then_some(Label::LeadingSegments(lead))
    });
    let texts = test.exact.iter().map(|text| Some(Label::Text(text)));
    let networks = test.networks.ranges().map(|network| Some(Label::Network(network)));
    leads.chain(texts).chain(networks).collect()
}

impl Bucket {
    fn file(&mut self, label: Label<'_>, item: u32) {
        match label {
            Label::Text(text) => self.by_text.entry(text.into()).or_default(),
            Label::Network(network) => self.by_network.entry(network),
            Label::LeadingSegments(lead) => {
                self.longest_lead = self.longest_lead.max(lead.len());
                self.by_leading_segments.entry(lead.into()).or_default()
            }
        }
        .push(item);
    }

    fn look_up(&self, value: &Value<'_>, found: &mut Candidates) {
        if let Value::Ip(ip) = value {
            return self.by_network.each_holding(*ip, |items| found.extend_from_slice(items));
        }
        value.find_in_text(|text| {
            found.extend_from_slice(self.by_text.get(text).map_or(&[], |items| items));
            for end in 2..=self.longest_lead.min(text.len()) {
                if text.as_bytes().get(end).is_none_or(|&byte| byte == b'/') {
                    found.extend_from_slice(
                        self.by_leading_segments.get(&text[..end]).map_or(&[], |items| items),
                    );
                }
            }
            None::<()>
        });
    }
}
