//! Making a row of choices again and again, so that every two values come to meet.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

/// The number of a choice in its row, and the index of the value that was chosen.
type Choice = (usize, usize);

/// Each choice takes the value that has least often met those chosen before it in its row.
#[derive(Default)]
pub(super) struct Pairing {
    meetings: BTreeMap<(Choice, Choice), u32>,
    row: Vec<Choice>,
}

impl Pairing {
    pub(super) fn start_row(&mut self) {
        self.row.clear();
    }

    pub(super) fn choose<T: Copy>(&mut self, values: &[T]) -> T {
        self.choose_if(values, |_| true)
    }

    /// Makes a choice that is no choice, for the later ones to be paired with.
    pub(super) fn fix<T: Copy + PartialEq>(&mut self, values: &[T], value: T) -> T {
        self.choose_if(values, |other| other == value)
    }

    /// `is_allowed` must allow at least one of `values`.
    pub(super) fn choose_if<T: Copy>(&mut self, values: &[T], is_allowed: impl Fn(T) -> bool) -> T {
        let number = self.row.len();
        // A first meeting is worth more than any number of later ones.
        let familiarity = |&index: &usize| {
            let meetings = self
                .row
                .iter()
                .filter_map(|&earlier| self.meetings.get(&(earlier, (number, index))));
            (meetings.clone().count(), meetings.sum::<u32>())
        };
        let allowed = (0..values.len()).filter(|&index| is_allowed(values[index]));
        let index = allowed.min_by_key(familiarity).unwrap_or(0);
        for &earlier in &self.row {
            *self.meetings.entry((earlier, (number, index))).or_default() += 1;
        }
        self.row.push((number, index));
        values[index]
    }
}
