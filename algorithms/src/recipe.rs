//! The candidates among which the cost model chooses.

use crate::forms::{Cut, Form};
use crate::hierarchical::Levels;
use crate::team::{Member, Team};
use crate::{Algorithm, Blocks, Buffer, Collective, Order, Request, Round, Schedule, Sizes, Step, Topology};

/// Everything about a schedule that does not depend on the message's size.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Recipe {
    /// One form, run by the whole group.
    Flat(&'static Form),
    /// Forms within and across hosts.
    Hierarchical(Levels),
}

impl Recipe {
    pub fn all(collective: Collective) -> impl Iterator<Item = Self> {
        Form::all(collective).map(Self::Flat).chain(Levels::all(collective).map(Self::Hierarchical))
    }

    pub fn algorithm(&self) -> Algorithm {
        match self {
            Self::Flat(form) => form.algorithm,
            Self::Hierarchical(_) => Algorithm::Hierarchical,
        }
    }

    /// Whether it can keep the promises of `request`. Every collective has a direct form, and those always can.
    pub fn serves(&self, request: &Request) -> bool {
        let algorithm = self.algorithm();
        let fits_sizes = match request.sizes {
            Sizes::Even => true,
            Sizes::Shared { .. } => algorithm != Algorithm::Bruck,
            Sizes::Private => matches!(algorithm, Algorithm::Direct | Algorithm::Pairwise),
        };
        let outermost = match self {
            Self::Flat(form) => form,
            Self::Hierarchical(levels) => levels.across,
        };
        let fits_order = match request.order {
            Order::Any | Order::RoundOnce => true,
            Order::OneMaker | Order::OneMakerRoundOnce => {
                request.collective != Collective::AllReduce || outermost.cut == Cut::Shares
            }
            Order::Serial => algorithm == Algorithm::Direct,
        };
        fits_sizes && fits_order
    }

    /// Whether each level reduces in a single step.
    pub fn rounds_once(&self) -> bool {
        let is_direct = |form: &Form| form.algorithm == Algorithm::Direct;
        match self {
            Self::Flat(form) => is_direct(form),
            Self::Hierarchical(levels) => is_direct(levels.across) && levels.within().all(is_direct),
        }
    }

    pub fn blocks(&self, topology: &Topology) -> usize {
        match self {
            Self::Flat(form) => form.blocks(topology.ranks()),
            Self::Hierarchical(levels) => levels.blocks(topology),
        }
    }

    pub fn rounds(&self, topology: &Topology) -> usize {
        match self {
            Self::Flat(form) => form.load(topology.ranks()).rounds,
            Self::Hierarchical(levels) => levels.rounds(topology),
        }
    }

    pub fn schedule(&self, request: &Request, rank: usize, topology: &Topology) -> Schedule {
        let blocks = self.blocks(topology);
        let mut rounds = Vec::new();
        match self {
            Self::Flat(form) => {
                let ranks =
                    if form.follows_hosts() { topology.hosts.concat() } else { (0..topology.ranks()).collect() };
                let members = ranks.into_iter().map(|rank| Member::new(rank, rank..blocks.min(rank + 1))).collect();
                form.write(&mut Team::new(members, rank, request.root, &mut rounds));
            }
            Self::Hierarchical(levels) => levels.write(rank, request.root, topology, &mut rounds),
        }
        if request.collective == Collective::Barrier {
            rounds.retain_mut(strip_data);
        }
        Schedule { blocks, rounds }
    }
}

impl Algorithm {
    /// Whether this algorithm has a form of `collective`.
    pub fn supports(self, collective: Collective) -> bool {
        Recipe::all(collective).any(|recipe| recipe.algorithm() == self)
    }
}

/// Leaves a round its frames, now empty, and one receive for each. Returns whether anything is left.
fn strip_data(round: &mut Round) -> bool {
    let nothing = || Blocks { buffer: Buffer::Scratch, ranges: Vec::new() };
    for send in &mut round.sends {
        send.blocks = nothing();
    }
    let operands = round.steps.drain(..).flat_map(|step| step.operands);
    let frames = operands.filter(|operand| operand.peer().is_some());
    round.steps = frames.map(|frame| Step { destination: nothing(), operands: vec![frame] }).collect();
    !(round.sends.is_empty() && round.steps.is_empty())
}
