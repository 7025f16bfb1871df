//! One request, as a log tells it.

use std::{net::IpAddr, time::Duration};

use smallvec::SmallVec;
use tidegate::{Ending, Request};

use crate::simulation::Work;

/// Entries are used again and again, so that reading a line allocates nothing.
#[derive(Clone, Default)]
pub(crate) struct Entry {
    /// Microseconds from the Unix epoch.
    pub(crate) time: u64,
    pub(crate) peer: Option<IpAddr>,
    /// In microseconds.
    pub(super) takes: Option<u32>,
    pub(super) status: Option<u16>,
    pub(super) has_fraction: bool,
    pub(super) is_garbled: bool,
    pub(super) file: u32,
    pub(super) line: u64,
    text: String,
    /// Each attribute's position among the wanted names, and where in `text` its value starts and ends.
    values: SmallVec<[[u32; 3]; 3]>,
}

impl Entry {
    pub(super) fn clear(&mut self) {
        // One long line must not stay with an entry for good.
        const USUAL: usize = 512;
        (self.peer, self.takes, self.status) = (None, None, None);
        (self.has_fraction, self.is_garbled) = (false, false);
        self.text.clear();
        self.text.shrink_to(USUAL);
        self.values.clear();
    }

    #[inline]
    pub(super) fn push(&mut self, attribute: usize, value: &str) {
        let start = self.text.len() as u32;
        self.text.push_str(value);
        self.values.push([attribute as u32, start, self.text.len() as u32]);
    }

    #[inline]
    pub(super) fn replace(&mut self, attribute: usize, value: &str) {
        self.values.retain(|[other, ..]| *other as usize != attribute);
        self.push(attribute, value);
    }

    #[inline]
    pub(super) fn attributes(&self) -> impl Iterator<Item = (usize, &str)> {
        self.values
            .iter()
            .map(|&[at, start, end]| (at as usize, &self.text[start as usize..end as usize]))
    }

    /// By its position among the names that the logs were read for.
    pub(crate) fn attribute(&self, position: usize) -> Option<&str> {
        self.attributes().find(|(at, _)| *at == position).map(|(_, value)| value)
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }

    #[inline]
    pub(crate) fn request<'a>(&'a self, names: &'a [String]) -> Request<'a> {
        let mut request = Request::new();
        self.attributes().for_each(|(at, value)| request.push(&*names[at], value));
        match self.peer {
            Some(peer) => request.peer(peer),
            None => request,
        }
    }

    pub(crate) fn work(&self) -> Work {
        Work {
            takes: Duration::from_micros(self.takes.unwrap_or(0).into()),
            ending: self.status.map_or(Ending::ignore(), Ending::status),
        }
    }
}
