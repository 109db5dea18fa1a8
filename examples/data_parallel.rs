//! Trains a small neural network on four ranks, each of which sees a quarter of the data.
//!
//! ```sh
//! cargo run --example data_parallel                                # the ranks are threads
//! allhands run --ranks 4 -- target/debug/examples/data_parallel    # or processes, under any launcher
//! ```
//!
//! Only two lines of `train` communicate: a broadcast gives all ranks the same start, and an allreduce in each step
//! sums their gradients.

use allhands::{Builder, Group, Op, Result};

const SAMPLES: usize = 128;
const HIDDEN: usize = 8;
const STEPS: usize = 500;
const LEARNING_RATE: f32 = 0.1;

/// For each hidden unit, its input weight, bias and output weight.
type Weights = [[f32; 3]; HIDDEN];

fn main() -> Result<()> {
    match Builder::try_from_env()? {
        Some(launched) => train(&launched.connect()?).map(drop),
        None => allhands::testing::run(4, |world| train(&world).map(drop)).into_iter().collect(),
    }
}

/// Fits a sine wave by gradient descent, and returns the weights, which are the same on every rank.
fn train(world: &Group) -> Result<Weights> {
    let shard: Vec<_> = samples().skip(world.rank()).step_by(world.size()).collect();
    let mut weights = initial_weights(world.rank());
    world.broadcast(weights.as_flattened_mut(), 0)?;

    for step in 1..=STEPS {
        let (loss, mut gradient) = loss_and_gradient(&weights, &shard);
        let mut loss = [loss];
        world.all_reduce_coalesced(&mut [gradient.as_flattened_mut(), &mut loss], Op::Sum)?;
        descend(&mut weights, &gradient);
        if world.rank() == 0 && (step == 1 || step % 100 == 0) {
            println!("step {step:3} on {} ranks: loss {:.5}", world.size(), loss[0]);
        }
    }
    Ok(weights)
}

fn samples() -> impl Iterator<Item = (f32, f32)> {
    (0..SAMPLES).map(|index| 6.0 * index as f32 / SAMPLES as f32 - 3.0).map(|x| (x, x.sin()))
}

/// Scattered values between −1 and 1.
fn initial_weights(seed: usize) -> Weights {
    std::array::from_fn(|unit| std::array::from_fn(|part| (((seed * HIDDEN + unit) * 3 + part).pow(2) as f32).sin()))
}

/// What `shard` adds to the mean squared error over all samples, and to its gradient.
fn loss_and_gradient(weights: &Weights, shard: &[(f32, f32)]) -> (f32, Weights) {
    let (mut loss, mut gradient) = (0.0, Weights::default());
    for &(x, target) in shard {
        let hidden = weights.map(|[input, bias, _]| (input * x + bias).tanh());
        let error = (0..HIDDEN).map(|unit| weights[unit][2] * hidden[unit]).sum::<f32>() - target;
        loss += error * error / SAMPLES as f32;

        let by_output = 2.0 * error / SAMPLES as f32;
        for (unit, [input, bias, output]) in gradient.iter_mut().enumerate() {
            let by_bias = by_output * weights[unit][2] * (1.0 - hidden[unit] * hidden[unit]);
            *input += by_bias * x;
            *bias += by_bias;
            *output += by_output * hidden[unit];
        }
    }
    (loss, gradient)
}

fn descend(weights: &mut Weights, gradient: &Weights) {
    for (weight, slope) in weights.as_flattened_mut().iter_mut().zip(gradient.as_flattened()) {
        *weight -= LEARNING_RATE * slope;
    }
}

#[test]
fn four_ranks_learn_the_same_weights_as_one_process() {
    let (all, mut alone) = (samples().collect::<Vec<_>>(), initial_weights(0));
    let first_loss = loss_and_gradient(&alone, &all).0;
    for _ in 0..STEPS {
        let gradient = loss_and_gradient(&alone, &all).1;
        descend(&mut alone, &gradient);
    }
    assert!(loss_and_gradient(&alone, &all).0 < first_loss / 20.0);

    let ranks = allhands::testing::run(4, |world| train(&world).unwrap());
    assert_eq!(ranks, [ranks[0]; 4]);
    for (together, alone) in ranks[0].as_flattened().iter().zip(alone.as_flattened()) {
        assert!((together - alone).abs() < 1e-4, "{together} differs from {alone}");
    }
}
