//! Fits a line while three of four ranks crash in turn and new ones take their places.
//!
//! ```sh
//! cargo build --release --bins --example elastic
//! target/release/allhands run --ranks 4 --restarts 3 -- target/release/examples/elastic
//! ```

use std::time::Duration;

use allhands::{Elastic, Group, Op, Result};

const RANKS: usize = 4;
const STEPS: u32 = 200;
/// At each multiple of this step, training waits until it has all its ranks again.
const MUSTER_STEPS: u32 = 50;
const SAMPLES: usize = 1024;
const LEARNING_RATE: f64 = 0.05;

/// What every rank holds a copy of.
#[derive(Debug, Default)]
struct Model {
    /// How many steps have been taken.
    step: u32,
    /// The slope and the intercept.
    weights: [f64; 2],
}

fn main() -> Result<()> {
    let mut job = Elastic::from_env()?;
    let crash_step = [20, 70, 120].get(job.group().rank()).copied().filter(|_| job.epoch() == 0);
    let mut model = Model::default();
    while let Err(error) = train(&mut job, &mut model, crash_step) {
        if !error.is_recoverable() {
            return Err(error);
        }
        println!("{error}");
        job.recover()?;
    }

    let mut undisturbed = Model::default();
    (0..STEPS).for_each(|_| undisturbed.update(gradient(undisturbed.weights, 0..SAMPLES)));
    println!("step {}: loss {:.6e}, undisturbed {:.6e}", model.step, loss(model.weights), loss(undisturbed.weights));
    Ok(())
}

/// Takes the remaining steps. A call that fails leaves its buffer unspecified, so none is given the model itself.
fn train(job: &mut Elastic, model: &mut Model, crash_step: Option<u32>) -> Result<()> {
    *model = latest(job.group(), model)?;
    while model.step < STEPS {
        let group = job.group();
        if crash_step == Some(model.step) {
            std::process::abort();
        } else if group.size() < RANKS && model.step.is_multiple_of(MUSTER_STEPS) {
            std::thread::sleep(Duration::from_millis(10));
        } else {
            let mut gradient = gradient(model.weights, (group.rank()..SAMPLES).step_by(group.size()));
            group.all_reduce(&mut gradient, Op::Sum)?;
            model.update(gradient);
        }
        if job.admit()? {
            *model = latest(job.group(), model)?;
        }
    }
    // No rank leaves while another may still need its model.
    job.group().barrier()
}

/// The model of the rank that got furthest. Newcomers have none, and the call that met a death may have succeeded on
/// some ranks only.
fn latest(group: &Group, model: &Model) -> Result<Model> {
    let mut steps = vec![0; group.size()];
    group.all_gather(&[model.step], &mut steps)?;
    let furthest = (0..group.size()).max_by_key(|&rank| steps[rank]).expect("a group has a rank");
    let mut weights = model.weights;
    group.broadcast(&mut weights, furthest)?;
    Ok(Model { step: steps[furthest], weights })
}

impl Model {
    fn update(&mut self, gradient: [f64; 2]) {
        self.weights = [0, 1].map(|index| self.weights[index] - LEARNING_RATE * gradient[index]);
        self.step += 1;
    }
}

/// A sample's x, and by how much the line misses its y. The samples lie on y = 3x - 1.
fn miss([slope, intercept]: [f64; 2], sample: usize) -> (f64, f64) {
    let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
    (x, slope * x + intercept - (3.0 * x - 1.0))
}

fn loss(weights: [f64; 2]) -> f64 {
    (0..SAMPLES).map(|sample| miss(weights, sample).1.powi(2)).sum::<f64>() / SAMPLES as f64
}

/// These samples' share of the loss's gradient.
fn gradient(weights: [f64; 2], samples: impl Iterator<Item = usize>) -> [f64; 2] {
    let misses = samples.map(|sample| miss(weights, sample));
    misses.fold([0.0; 2], |sum, (x, miss)| [sum[0] + miss * x, sum[1] + miss]).map(|sum| 2.0 * sum / SAMPLES as f64)
}
