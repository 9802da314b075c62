//! An ordered map that finds the nearest key with a large enough weight.
//!
//! `BTreeMap` would have to try the keys one by one. This is a treap in which each node knows the
//! largest weight below it, so every operation takes logarithmic time.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};

type Link<K> = Option<Box<Node<K>>>;

struct Node<K> {
    key: K,
    weight: u64,
    /// The largest weight here or below.
    max: u64,
    /// Never less than a child's. A guest cannot foresee it, and so cannot unbalance the tree.
    priority: u64,
    left: Link<K>,
    right: Link<K>,
}

pub(super) struct MaxTree<K> {
    root: Link<K>,
    priorities: RandomState,
}

impl<K> Default for MaxTree<K> {
    fn default() -> Self {
        Self {
            root: None,
            priorities: RandomState::new(),
        }
    }
}

impl<K: Copy + Ord + Hash> MaxTree<K> {
    /// Adds a key that is not there yet.
    pub(super) fn insert(&mut self, key: K, weight: u64) {
        let node = Box::new(Node {
            key,
            weight,
            max: weight,
            priority: self.priorities.hash_one(key),
            left: None,
            right: None,
        });
        insert(&mut self.root, node);
    }

    pub(super) fn remove(&mut self, key: K) {
        remove(&mut self.root, key);
    }

    /// The largest weight, or 0.
    pub(super) fn max(&self) -> u64 {
        max(&self.root)
    }

    /// The lowest key from `from` up that weighs `at_least`, with its weight.
    pub(super) fn first(&self, from: K, at_least: u64) -> Option<(K, u64)> {
        nearest(&self.root, from, Ordering::Greater, at_least)
    }

    /// The highest key from `from` down that weighs `at_least`, with its weight.
    pub(super) fn last(&self, from: K, at_least: u64) -> Option<(K, u64)> {
        nearest(&self.root, from, Ordering::Less, at_least)
    }
}

fn max<K>(link: &Link<K>) -> u64 {
    link.as_ref().map_or(0, |node| node.max)
}

impl<K> Node<K> {
    fn update(&mut self) {
        self.max = self.weight.max(max(&self.left)).max(max(&self.right));
    }
}

fn nearest<K: Copy + Ord>(
    link: &Link<K>,
    from: K,
    direction: Ordering,
    at_least: u64,
) -> Option<(K, u64)> {
    let node = link.as_ref().filter(|node| node.max >= at_least)?;
    let (near, far) = match direction {
        Ordering::Greater => (&node.left, &node.right),
        _ => (&node.right, &node.left),
    };
    let search = |link| nearest(link, from, direction, at_least);
    if from.cmp(&node.key) == direction {
        return search(far);
    }
    search(near)
        .or((node.weight >= at_least).then_some((node.key, node.weight)))
        .or_else(|| search(far))
}

fn insert<K: Copy + Ord>(link: &mut Link<K>, mut new: Box<Node<K>>) {
    match link {
        Some(node) if node.priority >= new.priority => {
            node.max = node.max.max(new.weight);
            match new.key < node.key {
                true => insert(&mut node.left, new),
                false => insert(&mut node.right, new),
            }
        }
        _ => {
            (new.left, new.right) = split(link.take(), new.key);
            new.update();
            *link = Some(new);
        }
    }
}

fn remove<K: Copy + Ord>(link: &mut Link<K>, key: K) {
    let Some(node) = link else { return };
    match key.cmp(&node.key) {
        Ordering::Less => remove(&mut node.left, key),
        Ordering::Greater => remove(&mut node.right, key),
        Ordering::Equal => {
            *link = join(node.left.take(), node.right.take());
            return;
        }
    }
    node.update();
}

/// The keys below `key`, and the rest.
fn split<K: Copy + Ord>(link: Link<K>, key: K) -> (Link<K>, Link<K>) {
    let Some(mut node) = link else {
        return (None, None);
    };
    let other;
    if node.key < key {
        (node.right, other) = split(node.right.take(), key);
        node.update();
        (Some(node), other)
    } else {
        (other, node.left) = split(node.left.take(), key);
        node.update();
        (other, Some(node))
    }
}

/// Every key of `low` is below every key of `high`.
fn join<K>(low: Link<K>, high: Link<K>) -> Link<K> {
    let mut top = match (low, high) {
        (Some(mut low), Some(high)) if low.priority >= high.priority => {
            low.right = join(low.right.take(), Some(high));
            low
        }
        (low @ Some(_), Some(mut high)) => {
            high.left = join(low, high.left.take());
            high
        }
        (low, high) => return low.or(high),
    };
    top.update();
    Some(top)
}

impl<K: fmt::Debug> fmt::Debug for MaxTree<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list<K: fmt::Debug>(link: &Link<K>, map: &mut fmt::DebugMap<'_, '_>) {
            if let Some(node) = link {
                list(&node.left, map);
                map.entry(&node.key, &node.weight);
                list(&node.right, map);
            }
        }
        let mut map = f.debug_map();
        list(&self.root, &mut map);
        map.finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::MaxTree;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_tree_finds_what_a_scan_finds(steps in vec((0..64u8, 0..16u64, 0..64u8), 0..200)) {
            let (mut tree, mut plain) = (MaxTree::default(), BTreeMap::new());
            for (key, weight, from) in steps {
                if plain.remove(&key).is_some() {
                    tree.remove(key);
                } else {
                    plain.insert(key, weight);
                    tree.insert(key, weight);
                }
                let heavy = |(&key, &found): (&u8, &u64)| (found >= weight).then_some((key, found));
                prop_assert_eq!(tree.first(from, weight), plain.range(from..).find_map(heavy));
                prop_assert_eq!(tree.last(from, weight), plain.range(..=from).rev().find_map(heavy));
                prop_assert_eq!(tree.max(), plain.values().copied().max().unwrap_or(0));
            }
        }
    }
}
