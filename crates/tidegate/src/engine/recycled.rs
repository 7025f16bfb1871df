//! Lists that every decision needs, kept from one decision to the next.
//!
//! Held inline, they would make a decision several hundred bytes to copy at each return and await.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
    thread::LocalKey,
};

use super::{decision::Applied, plan::Planned, stores::Answer};

/// What a thread keeps of each kind: so many lists, of at most so many items.
const MOST_KEPT: (usize, usize) = (256, 16);

pub(crate) trait Item: Sized + 'static {
    fn spares() -> &'static LocalKey<RefCell<Vec<Vec<Self>>>>;
}

macro_rules! items {
    ($($item:ty),+) => {$(
        impl Item for $item {
            #[inline]
            fn spares() -> &'static LocalKey<RefCell<Vec<Vec<Self>>>> {
                thread_local!(static SPARES: RefCell<Vec<Vec<$item>>> = const { RefCell::new(Vec::new()) });
                &SPARES
            }
        }
    )+};
}

items!(Applied, Planned, Option<Answer>);

/// A `Vec` that goes back to its thread's spares when it is dropped.
pub(crate) struct Recycled<T: Item>(Vec<T>);

impl<T: Item> Default for Recycled<T> {
    #[inline]
    fn default() -> Self {
        Self(
            T::spares()
                .try_with(|spares| spares.borrow_mut().pop())
                .ok()
                .flatten()
                .unwrap_or_default(),
        )
    }
}

impl<T: Item> Drop for Recycled<T> {
    #[inline]
    fn drop(&mut self) {
        let mut list = std::mem::take(&mut self.0);
        list.clear();
        if (1..=MOST_KEPT.1).contains(&list.capacity()) {
            let _ = T::spares().try_with(|spares| {
                let mut spares = spares.borrow_mut();
                if spares.len() < MOST_KEPT.0 {
                    spares.push(list);
                }
            });
        }
    }
}

impl<T: Item> FromIterator<T> for Recycled<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        list.extend(items);
        list
    }
}

impl<T: Item> Deref for Recycled<T> {
    type Target = Vec<T>;

    #[inline]
    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T: Item> DerefMut for Recycled<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<'a, T: Item> IntoIterator for &'a Recycled<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
