//! Puts entries in order of time: across files, and within a file as far as a buffer reaches.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BinaryHeap, VecDeque},
};

use super::Entry;

/// How far back a line can be moved: so many lines, or so many bytes of the fields that are read.
const REACH: (usize, usize) = (100_000, 64 << 20);
/// A line that is no later than this, in microseconds, past the reach is replayed where it stands.
const TOLERATED: u64 = 1_000_000;
const FAR_AHEAD: u64 = 600_000_000;

/// Takes from the file that is furthest behind. A line goes by the time of the one before it if that is earlier, so
/// that one stamped far ahead does not hold its file back.
pub(super) struct Merge {
    heads: Vec<Entry>,
    reached: Vec<u64>,
    by_time: BinaryHeap<Reverse<(u64, usize)>>,
    /// The files whose next line has not been read.
    unread: Vec<usize>,
}

impl Merge {
    pub(super) fn new(files: usize) -> Self {
        Self {
            heads: vec![Entry::default(); files],
            reached: vec![0; files],
            by_time: BinaryHeap::new(),
            unread: (0..files).rev().collect(),
        }
    }

    /// `read` puts a file's next entry in the place that it is given, or says that there is none.
    #[inline]
    pub(super) fn next(
        &mut self,
        entry: &mut Entry,
        mut read: impl FnMut(usize, &mut Entry) -> anyhow::Result<bool>,
    ) -> anyhow::Result<bool> {
        if self.heads.len() == 1 {
            return read(0, entry);
        }
        while let Some(file) = self.unread.pop() {
            if read(file, &mut self.heads[file])? {
                let time = self.heads[file].time;
                self.by_time.push(Reverse((
                    time.min(std::mem::replace(&mut self.reached[file], time)),
                    file,
                )));
            }
        }
        let Some(Reverse((_, file))) = self.by_time.pop() else { return Ok(false) };
        std::mem::swap(entry, &mut self.heads[file]);
        self.unread.push(file);
        Ok(true)
    }
}

/// Most lines are in order already, and only pass through a queue.
#[derive(Default)]
pub(super) struct Sorter {
    in_order: VecDeque<Entry>,
    late: BinaryHeap<Reverse<ByTime>>,
    bytes: usize,
    /// The time of the latest entry that has left.
    reached: u64,
}

impl Sorter {
    /// In seconds, if the entry is too late to be put right.
    #[inline]
    pub(super) fn lateness(&self, entry: &Entry) -> Option<u64> {
        let late = self.reached.saturating_sub(entry.time);
        (late > TOLERATED).then_some(late / 1_000_000)
    }

    /// Takes the entry in. If that fills the buffer, the earliest takes its place, and it says so.
    #[inline]
    pub(super) fn exchange(&mut self, entry: &mut Entry) -> bool {
        self.bytes += entry.bytes();
        // One that is far ahead would make all that follow it late.
        while let Some(early) = self.in_order.pop_back_if(|last| last.time > entry.time + FAR_AHEAD)
        {
            self.late.push(Reverse(ByTime(early)));
        }
        match self.in_order.back() {
            Some(last) if entry.time < last.time => {
                self.late.push(Reverse(ByTime(std::mem::take(entry))))
            }
            _ => self.in_order.push_back(std::mem::take(entry)),
        }
        let is_full = self.in_order.len() + self.late.len() > REACH.0 || self.bytes > REACH.1;
        is_full.then(|| self.pop()).flatten().map(|earliest| *entry = earliest).is_some()
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Entry> {
        let mut earliest = match (self.in_order.front(), self.late.peek()) {
            (Some(first), Some(Reverse(ByTime(late)))) if place(first) < place(late) => {
                self.in_order.pop_front()
            }
            (_, Some(_)) => self.late.pop().map(|Reverse(ByTime(late))| late),
            (_, None) => self.in_order.pop_front(),
        }?;
        self.bytes -= earliest.bytes();
        self.reached = self.reached.max(earliest.time);
        earliest.time = self.reached;
        Some(earliest)
    }
}

/// Entries of one moment keep the order of their lines.
fn place(entry: &Entry) -> (u64, u32, u64) {
    (entry.time, entry.file, entry.line)
}

struct ByTime(Entry);

impl Ord for ByTime {
    fn cmp(&self, other: &Self) -> Ordering {
        place(&self.0).cmp(&place(&other.0))
    }
}

impl PartialOrd for ByTime {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByTime {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ByTime {}
