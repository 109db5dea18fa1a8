//! Times a pair of ranks, and finds the constants with which the cost model predicts those times.

use std::fmt;
use std::hint::black_box;
use std::time::Instant;

use allhands::{Algorithm, Collective, Group, Op, Transport};
use allhands_algorithms::{CostModel, LinkCost, Request, Topology};
use anyhow::Result;

use crate::survey::{self, Survey};
use crate::timing;

/// The sizes at which swapping whole buffers is compared with reducing half each.
const CROSSOVER_SIZES: [usize; 9] =
    [8 << 10, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20];
/// Differences below this fraction are taken for noise.
const MARGIN: f64 = 0.05;
/// About how long a batch of calls lasts.
const BATCH_SECONDS: f64 = 0.002;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    SharedMemory,
    Loopback,
    Network,
}

pub struct Times {
    /// An allreduce of 8 bytes.
    pub exchange_seconds: f64,
    /// One of a stream of small messages, for which the sender does not wait.
    message_seconds: f64,
    /// An allgather and an allreduce, each of two such blocks.
    block_bytes: usize,
    gather_seconds: f64,
    reduce_seconds: f64,
    exchange_bytes: usize,
}

/// Both ranks call this.
pub fn measure(survey: &Survey, peer: usize, kind: Kind) -> Result<Times> {
    let transport = if kind == Kind::Loopback { Transport::Tcp } else { Transport::Auto };
    let connect = |algorithm: Option<Algorithm>| -> Result<Group> {
        let builder = survey.pair(peer, &format!("{kind} {algorithm:?}"))?;
        Ok(builder.transport(transport).algorithm(algorithm).connect()?)
    };
    let pair = connect(None)?;
    let exchange_seconds = survey::exchange_seconds(&pair)?;
    let message_seconds = timing::median_seconds(&pair, 100, || pair.broadcast(&mut [0u64], 0))?;
    let (block_bytes, gather_seconds) = survey::transfer(&pair)?;
    let reduce_seconds = all_reduce_seconds(&pair, 2 * block_bytes, 1)?;

    let (whole, halves) = (connect(Some(Algorithm::RecursiveDoubling))?, connect(Some(Algorithm::Ring))?);
    let mut exchange_bytes = CROSSOVER_SIZES[0] / 2;
    for bytes in CROSSOVER_SIZES.into_iter().filter(|&bytes| bytes <= block_bytes) {
        let expected_seconds = exchange_seconds + gather_seconds * bytes as f64 / block_bytes as f64;
        let calls = (BATCH_SECONDS / expected_seconds).ceil() as usize;
        if all_reduce_seconds(&whole, bytes, calls)? <= all_reduce_seconds(&halves, bytes, calls)? * (1.0 + MARGIN) {
            exchange_bytes = bytes;
        }
    }
    Ok(Times { exchange_seconds, message_seconds, block_bytes, gather_seconds, reduce_seconds, exchange_bytes })
}

/// How fast this rank copies memory that is not in its caches.
pub fn copy_bytes_per_second() -> f64 {
    let (from, mut to) = (vec![1u8; 32 << 20], vec![2u8; 32 << 20]);
    let copy = |_| {
        let start = Instant::now();
        black_box(&mut to).copy_from_slice(black_box(&from));
        from.len() as f64 / start.elapsed().as_secs_f64()
    };
    (0..5).map(copy).fold(0.0, f64::max)
}

fn all_reduce_seconds(pair: &Group, bytes: usize, calls: usize) -> allhands::Result<f64> {
    let mut values = vec![1f32; bytes / size_of::<f32>()];
    timing::median_seconds(pair, calls, || pair.all_reduce(&mut values, Op::Sum))
}

impl Times {
    pub fn bytes_per_second(&self) -> f64 {
        self.block_bytes as f64 / self.gather_seconds
    }

    pub fn apply(&self, kind: Kind, costs: &mut CostModel) {
        let link = kind.of(costs);
        link.message_seconds = self.message_seconds.min(self.exchange_seconds);
        link.latency_seconds = self.exchange_seconds - link.message_seconds;
        link.exchange_bytes = self.exchange_bytes as u64;

        let predict = |costs: &CostModel, collective| kind.predict(costs, collective, 2 * self.block_bytes);
        solve(self.bytes_per_second(), self.gather_seconds, |rate| {
            kind.of(costs).bytes_per_second = rate;
            predict(costs, Collective::AllGather)
        });
        // Over TCP, a reduction is too small a part of the time to be told from noise.
        if kind == Kind::SharedMemory {
            solve(costs.copy_bytes_per_second, self.reduce_seconds, |rate| {
                costs.reduce_bytes_per_second = rate;
                predict(costs, Collective::AllReduce)
            });
        }
    }
}

/// Bisects for the rate, within a factor of 16 of `guess`, at which `predict` gives `seconds`. The last call of
/// `predict` is with that rate, so what it stores is the result.
fn solve(guess: f64, seconds: f64, mut predict: impl FnMut(f64) -> f64) {
    let (mut low, mut high) = (guess / 16.0, guess * 16.0);
    for _ in 0..20 {
        let middle = (low * high).sqrt();
        *(if predict(middle.round()) > seconds { &mut low } else { &mut high }) = middle;
    }
}

impl Kind {
    fn of(self, costs: &mut CostModel) -> &mut LinkCost {
        match self {
            Self::SharedMemory => &mut costs.shared_memory,
            Self::Loopback => &mut costs.loopback,
            Self::Network => &mut costs.network,
        }
    }

    fn predict(self, costs: &CostModel, collective: Collective, bytes: usize) -> f64 {
        let pair = Topology::new(&[0, usize::from(self == Self::Network)], self == Self::SharedMemory, false);
        costs.choose(&Request::new(collective, bytes as u64), &pair).predicted_seconds()
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::SharedMemory => "shared memory",
            Self::Loopback => "TCP within the host",
            Self::Network => "TCP between hosts",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fitted_model_predicts_what_was_measured() {
        let times = Times {
            exchange_seconds: 40e-6,
            message_seconds: 4e-6,
            block_bytes: 16 << 20,
            gather_seconds: 0.14,
            reduce_seconds: 0.28,
            exchange_bytes: 64 << 10,
        };
        for kind in [Kind::SharedMemory, Kind::Loopback, Kind::Network] {
            let mut costs = CostModel::default();
            times.apply(kind, &mut costs);
            assert!((kind.predict(&costs, Collective::AllGather, 32 << 20) / 0.14 - 1.0).abs() < 0.01, "{kind}");
            assert!((kind.predict(&costs, Collective::AllReduce, 8) / 40e-6 - 1.0).abs() < 0.05, "{kind}");
        }
    }
}
