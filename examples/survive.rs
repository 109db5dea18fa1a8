//! Fits a line, and goes on when the last rank crashes half-way.
//!
//! ```sh
//! cargo build --release --bins --example survive
//! target/release/allhands run --ranks 4 --keep-going -- target/release/examples/survive
//! ```

use allhands::{ErrorKind, Group, Op, Result};

/// How long training lasts.
pub const STEPS: u32 = 200;
const SAMPLES: usize = 1024;
const LEARNING_RATE: f64 = 0.05;

/// What every rank holds a copy of.
#[derive(Debug, Default)]
pub struct Model {
    /// How many steps have been taken.
    pub step: u32,
    /// The slope and the intercept.
    pub weights: [f64; 2],
}

fn main() -> Result<()> {
    let world = Group::from_env()?;
    let model = train(&world, |step| {
        if step == STEPS / 2 && world.rank() == world.size() - 1 {
            std::process::abort();
        }
    })?;
    println!("{model:.3?}");
    Ok(())
}

/// Trains with whichever ranks of `world` stay alive, as long as they are most of it.
pub fn train(world: &Group, before_step: impl Fn(u32)) -> Result<Model> {
    let mut model = Model::default();
    let mut group = Ok(world.clone());
    loop {
        // Forming a group can fail like any call, if another rank dies meanwhile.
        let Err(error) = group.and_then(|group| finish(&group, &mut model, &before_step)) else { return Ok(model) };
        let survivors = world.survivors();
        // A host that is cut off sees everyone else die, and must not train on by itself.
        let is_majority = 2 * survivors.len() > world.size();
        if !(is_majority && matches!(error.kind(), ErrorKind::Died | ErrorKind::Left | ErrorKind::Panicked)) {
            return Err(error);
        }
        println!("{error}; going on with ranks {survivors:?}");
        group = world.subgroup(&survivors);
    }
}

/// Takes the remaining steps. A call that fails leaves its buffer unspecified, so none is given the model itself.
fn finish(group: &Group, model: &mut Model, before_step: impl Fn(u32)) -> Result<()> {
    *model = latest(group, model)?;
    while model.step < STEPS {
        before_step(model.step);
        let mut gradient = gradient(model.weights, (group.rank()..SAMPLES).step_by(group.size()));
        group.all_reduce(&mut gradient, Op::Sum)?;
        model.weights = [0, 1].map(|index| model.weights[index] - LEARNING_RATE * gradient[index]);
        model.step += 1;
    }
    // No rank leaves while another may still need its model.
    group.barrier()
}

/// The model of the rank that got furthest. The call that met a death may have succeeded on some ranks only.
fn latest(group: &Group, model: &Model) -> Result<Model> {
    let mut steps = vec![0; group.size()];
    group.all_gather(&[model.step], &mut steps)?;
    let furthest = (0..group.size()).max_by_key(|&rank| steps[rank]).expect("a group has a rank");
    let mut weights = model.weights;
    group.broadcast(&mut weights, furthest)?;
    Ok(Model { step: steps[furthest], weights })
}

/// These samples' share of the gradient of the mean squared error. They lie on y = 3x - 1.
fn gradient([slope, intercept]: [f64; 2], samples: impl Iterator<Item = usize>) -> [f64; 2] {
    samples.fold([0.0; 2], |sum, sample| {
        let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
        let miss = 2.0 * (slope * x + intercept - (3.0 * x - 1.0)) / SAMPLES as f64;
        [sum[0] + miss * x, sum[1] + miss]
    })
}
