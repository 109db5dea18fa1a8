//! Random collective calls, and what each must give.

use std::ops::Range;

use allhands_transport::Run;

use super::random::Random;
use crate::buffer::{View, Writable};
use crate::collective::{Call, Caller};
use crate::{Collective, Op, Reduction};

/// One call, as all ranks make it. Its elements are `u32`.
#[derive(Clone, Debug)]
pub struct Order {
    pub collective: Collective,
    root: usize,
    /// Without one, a function that is not commutative.
    op: Option<Op>,
    /// How many elements each rank has for each rank.
    counts: Vec<Vec<usize>>,
    is_uneven: bool,
    is_in_place: bool,
    /// Seeds the inputs.
    salt: u64,
}

/// A rank's call, with the memory that it refers to.
pub struct Prepared {
    pub call: Call,
    input: Regions,
    output: Option<Regions>,
    /// Where the result lies in the output or, without one, in the input.
    result: Range<usize>,
}

/// A buffer in several allocations.
struct Regions(Vec<Vec<u32>>);

impl Order {
    pub fn new(size: usize, random: &mut Random) -> Self {
        use Collective::*;
        let collective = random.pick(Collective::ALL);
        let is_uneven = !collective.is_sliced() && random.one_in(2);
        let most = if collective.is_sliced() { 160 } else { 160 / size };
        let count = if collective == Barrier { 0 } else { random.skewed(most) };
        let drawn: Vec<_> = (0..size * size).map(|_| if is_uneven { random.skewed(most) } else { count }).collect();
        let between = |from: usize, to: usize| match collective {
            AllGather | Gather => drawn[from],
            ReduceScatter | Scatter => drawn[to],
            _ => drawn[from * size + to],
        };
        let op = random.pick(&[Some(Op::Sum), Some(Op::Avg), Some(Op::Max), None]);
        Self {
            collective,
            root: random.below(size),
            op: op.filter(|&op| (collective, op) != (Scan, Op::Avg)),
            counts: (0..size).map(|from| (0..size).map(|to| between(from, to)).collect()).collect(),
            is_uneven,
            is_in_place: collective != AllToAll && random.one_in(2),
            salt: random.word(),
        }
    }

    /// A call that no rank may mistake for this one, though it often differs in a single argument.
    pub fn distorted(&self, caller: Caller, random: &mut Random) -> Self {
        let mut other = self.clone();
        if self.collective != Collective::Barrier && random.one_in(3) {
            other.counts.iter_mut().flatten().for_each(|count| *count += 1);
            return other;
        }
        let signature = |order: &Self| order.prepare(caller, &mut Random(0)).call.signature;
        while signature(&other) == signature(self) {
            let fresh = Self::new(caller.size, random);
            match random.below(3) {
                0 => other.root = fresh.root,
                1 => other.op = fresh.op.filter(|&op| op != Op::Avg),
                _ => other = fresh,
            }
        }
        other
    }

    pub fn prepare(&self, caller: Caller, random: &mut Random) -> Prepared {
        use Collective::*;
        let Self { collective, root, .. } = *self;
        let (rank, sent) = (caller.rank, &self.counts[caller.rank]);
        let received: Vec<_> = self.counts.iter().map(|counts| counts[rank]).collect();
        let (given, expected) = (self.input(rank), self.expected(rank).len());

        // In place, the smaller buffer is this rank's block of the larger.
        let (input_at, output_at) = match collective {
            _ if !self.is_in_place && collective != Broadcast => (0, None),
            AllGather | Gather if expected > 0 => (block(&received, rank).start, Some(0)),
            ReduceScatter => (0, Some(block(sent, rank).start)),
            Scatter if rank == root => (0, Some(block(sent, rank).start)),
            Scatter => (0, None),
            _ => (0, Some(0)),
        };
        let (source, result) = (input_at..input_at + given.len(), output_at.unwrap_or(0));
        let result = result..result + expected;
        let mut contents = vec![u32::MAX; source.end.max(if output_at.is_some() { result.end } else { 0 })];
        contents[source.clone()].copy_from_slice(&given);
        let mut input = Regions::new(contents, random);
        let mut output = output_at.is_none().then(|| Regions::new(vec![u32::MAX; expected], random));
        let whole = input.view();
        let (from, to) = (part(&whole, &source), part(&output.as_mut().map_or(whole, Regions::view), &result));

        let reduction = self.op.map_or_else(|| Reduction::ordered(compose_all), Reduction::from);
        let [sent, received] = [sent, &received].map(|counts| self.is_uneven.then_some(&counts[..]));
        let call = match collective {
            AllReduce | Scan => caller.all_reduce_or_scan(collective, from, to, reduction),
            Broadcast => caller.broadcast(to, root),
            Reduce => caller.reduce(from, to, reduction, root),
            AllGather => caller.all_gather_or_reduce_scatter(from, to, received, None),
            ReduceScatter => caller.all_gather_or_reduce_scatter(from, to, sent, Some(reduction)),
            Gather => caller.gather_or_scatter(collective, from, to, received, root),
            Scatter => caller.gather_or_scatter(collective, to, from, sent, root),
            AllToAll => caller.all_to_all(from, to, sent.zip(received).map(Into::into)),
            _ => Ok(caller.barrier()),
        };
        Prepared { call: call.expect("the arguments are valid"), input, output, result }
    }

    /// The output of `rank`, worked out serially.
    pub fn expected(&self, rank: usize) -> Vec<u32> {
        use Collective::*;
        let ranks = 0..self.counts.len();
        let share = |from: usize| self.input(from)[block(&self.counts[from], rank)].to_vec();
        match self.collective {
            Reduce | Gather if rank != self.root => Vec::new(),
            AllReduce | Reduce => self.reduce(ranks.map(|from| self.input(from))),
            Scan => self.reduce((0..=rank).map(|from| self.input(from))),
            Broadcast => self.input(self.root),
            AllGather | Gather => ranks.flat_map(|from| self.input(from)).collect(),
            ReduceScatter => self.reduce(ranks.map(share)),
            Scatter => share(self.root),
            AllToAll => ranks.flat_map(share).collect(),
            _ => Vec::new(),
        }
    }

    /// The barrier in which a group forms.
    pub fn forming(size: usize) -> Self {
        let (collective, counts) = (Collective::Barrier, vec![vec![0; size]; size]);
        Self { collective, root: 0, op: None, counts, is_uneven: false, is_in_place: false, salt: 0 }
    }

    fn input(&self, rank: usize) -> Vec<u32> {
        use Collective::*;
        let count = match self.collective {
            Scatter if rank != self.root => 0,
            ReduceScatter | Scatter | AllToAll => self.counts[rank].iter().sum(),
            _ => self.counts[rank][0],
        };
        let mut random = Random(self.salt ^ rank as u64);
        (0..count).map(|_| random.word() as u32).collect()
    }

    fn reduce(&self, inputs: impl Iterator<Item = Vec<u32>>) -> Vec<u32> {
        let combine = match self.op {
            Some(Op::Max) => u32::max,
            Some(_) => u32::wrapping_add,
            None => compose,
        };
        let divisor = if self.op == Some(Op::Avg) { self.counts.len() as u32 } else { 1 };
        let total = inputs.reduce(|left, right| left.into_iter().zip(right).map(|(a, b)| combine(a, b)).collect());
        total.into_iter().flatten().map(|value| value / divisor).collect()
    }
}

impl Prepared {
    pub fn result(&self) -> Vec<u32> {
        self.output.as_ref().unwrap_or(&self.input).0.concat()[self.result.clone()].to_vec()
    }
}

impl Regions {
    fn new(mut contents: Vec<u32>, random: &mut Random) -> Self {
        let mut regions = Vec::new();
        while random.one_in(3) {
            regions.insert(0, contents.split_off(random.below(contents.len() + 1)));
        }
        regions.insert(0, contents);
        Self(regions)
    }

    fn view(&mut self) -> View {
        let views: Vec<_> = self.0.iter_mut().map(Writable::view_mut).collect();
        join(&views[0], views.iter().flat_map(|view| runs(view, 0..view.bytes())).collect())
    }
}

fn part(view: &View, elements: &Range<usize>) -> View {
    join(view, runs(view, elements.start * size_of::<u32>()..elements.end * size_of::<u32>()))
}

fn runs(view: &View, bytes: Range<usize>) -> Vec<Run> {
    let mut runs = Vec::new();
    view.locate(bytes.start, bytes.len(), |run| runs.push(run));
    runs
}

fn join(like: &View, runs: Vec<Run>) -> View {
    View::of_runs(runs, like.element, like.place).expect("the buffer is small")
}

fn block(counts: &[usize], rank: usize) -> Range<usize> {
    let start = counts[..rank].iter().sum();
    start..start + counts[rank]
}

/// Composes two maps x → ax + b of 16-bit numbers, with a in the high half, which is made odd so that nothing is lost.
fn compose(first: u32, second: u32) -> u32 {
    let [(a, b), (c, d)] = [first, second].map(|map| (map >> 16 | 1, map & 0xFFFF));
    (a * c) << 16 | (b * c + d) & 0xFFFF
}

fn compose_all(left: &mut [u32], right: &[u32]) {
    left.iter_mut().zip(right).for_each(|(left, &right)| *left = compose(*left, right));
}
