//! The simulation's only source of chance.

use std::time::Duration;

/// SplitMix64. It is written out so that no dependency's update can change what a seed means.
#[derive(Clone)]
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let word = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let word = (word ^ word >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        word ^ word >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    /// A number up to `most`, with every order of magnitude about as likely as any other.
    pub fn skewed(&mut self, most: usize) -> usize {
        let halvings = self.below((most + 1).ilog2() as usize + 1);
        self.below((most >> halvings) + 1)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A time above zero and up to `most`.
    pub fn time(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(1 + self.word() % most.as_nanos() as u64)
    }
}
