//! The algorithms that treat all members of a team alike, one file for each family.
//!
//! A new form is a file with a function that writes one member's rounds through a `Team`, a function that gives the
//! busiest member's `Load`, and a `Form` that joins them. List it in `FORMS`, and name a new family in `names.rs`. Read
//! from `team.input`, keep partial results in `Scratch`, and write only final values to `team.output`.

mod bruck;
pub(crate) mod direct;
mod dissemination;
mod form;
pub(crate) mod halving_doubling;
mod pairwise;
mod recursive_doubling;
pub(crate) mod ring;
pub(crate) mod tree;

pub(crate) use self::form::{Cut, Form};
use crate::Collective;

/// Every form. Of two that cost the same, the earlier is chosen.
const FORMS: &[&Form] = &[
    &direct::ALL_REDUCE_WHOLE,
    &direct::ALL_REDUCE,
    &direct::BROADCAST,
    &direct::REDUCE_WHOLE,
    &direct::REDUCE,
    &direct::ALL_GATHER,
    &direct::REDUCE_SCATTER,
    &direct::GATHER,
    &direct::SCATTER,
    &direct::ALL_TO_ALL,
    &direct::SCAN,
    &direct::BARRIER,
    &ring::ALL_REDUCE,
    &ring::BROADCAST,
    &ring::REDUCE,
    &ring::ALL_GATHER,
    &ring::REDUCE_SCATTER,
    &ring::SCAN,
    &halving_doubling::ALL_REDUCE,
    &halving_doubling::REDUCE,
    &halving_doubling::ALL_GATHER,
    &halving_doubling::REDUCE_SCATTER,
    &recursive_doubling::ALL_REDUCE,
    &recursive_doubling::SCAN,
    &dissemination::BARRIER,
    &tree::ALL_REDUCE,
    &tree::BROADCAST,
    &tree::REDUCE,
    &tree::GATHER,
    &tree::SCATTER,
    &tree::BARRIER,
    &pairwise::ALL_TO_ALL,
    &bruck::ALL_TO_ALL,
];

impl Form {
    pub fn all(collective: Collective) -> impl Iterator<Item = &'static Self> {
        FORMS.iter().copied().filter(move |form| form.collective == collective)
    }
}
