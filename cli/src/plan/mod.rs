//! `allhands plan`.

mod drawing;

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;

use allhands::parse::parse_bytes;
use allhands::{Algorithm, Collective, DType, Transport, tuning};
use allhands_algorithms::{CostModel, Order, Plan, Request, Topology};
use anyhow::{Error, Result, ensure};
use serde::Serialize;

use crate::bench::{Choice, Operation};
use crate::job::parse_ranks;
use crate::status::SUCCESS;
use crate::units;

const MAX_DRAWN_RANKS: usize = 16;
/// A large group's busiest rank is sought among this many on each side of the root, since building every rank's
/// schedule takes seconds. Ranks further away repeat their parts.
const EXAMINED_RANKS: usize = 32;

/// Predict which algorithm a call would use and how long it would take, without running it
#[derive(clap::Args)]
pub struct Options {
    /// all_reduce, broadcast, reduce, scan, all_gather, reduce_scatter, gather, scatter, all_to_all or barrier
    collective: Collective,
    /// How many ranks there are
    #[arg(long, value_name = "P", value_parser = parse_ranks)]
    ranks: usize,
    /// How many hosts they are divided among, in order
    #[arg(long, value_name = "H", default_value = "1", value_parser = parse_ranks)]
    hosts: usize,
    /// The size of the larger of a rank's two buffers
    #[arg(long, value_name = "N", default_value = "1M", value_parser = parse_bytes)]
    size: usize,
    /// The type of the elements
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "f32")]
    dtype: DType,
    /// The root of broadcast, reduce, gather and scatter
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0")]
    root: usize,
    /// auto, which uses shared memory within a host, or tcp
    #[arg(long, default_value = "auto")]
    transport: Transport,
    /// The algorithm to force, or auto
    #[arg(long, default_value = "auto")]
    algorithm: Choice,
    /// Plan as ALLHANDS_REPRODUCIBLE does
    #[arg(long)]
    reproducible: bool,
    /// Plan for hosts with more ranks than cores
    #[arg(long)]
    crowded: bool,
    /// A file from `allhands tune` [default: ALLHANDS_TUNING, or the built-in constants]
    #[arg(long, value_name = "FILE")]
    tuning: Option<PathBuf>,
    /// Draw the schedule, for up to 16 ranks
    #[arg(long, conflicts_with = "json")]
    draw: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Prediction {
    collective: String,
    bytes: u64,
    ranks: usize,
    hosts: usize,
    #[serde(flatten)]
    chosen: Candidate,
    /// By the rank that sends most.
    bytes_sent: u64,
    segment_bytes: usize,
    /// The other algorithms that could be forced, fastest first.
    alternatives: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    algorithm: String,
    rounds: usize,
    predicted_us: f64,
}

pub fn main(options: &Options) -> Result<u8> {
    let (request, topology, costs) = (options.request()?, options.topology()?, options.costs()?);
    let plan = costs.choose(&request, &topology);
    if let Some(forced) = request.forced {
        ensure!(plan.algorithm() == forced, "{forced} cannot do a reproducible {}", request.collective);
    }
    let alternative = |&algorithm: &Algorithm| {
        let other = costs.choose(&Request { forced: Some(algorithm), ..request }, &topology);
        (other.algorithm() == algorithm && algorithm != plan.algorithm()).then(|| Candidate::of(&other))
    };
    let mut alternatives: Vec<_> = Algorithm::ALL.iter().filter_map(alternative).collect();
    alternatives.sort_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us));
    let Options { ranks, hosts, root, .. } = *options;
    let examined = (0..ranks).filter(|rank| rank.abs_diff(root).min(ranks - rank.abs_diff(root)) <= EXAMINED_RANKS);
    let prediction = Prediction {
        collective: request.collective.to_string(),
        bytes: request.bytes,
        ranks,
        hosts,
        chosen: Candidate::of(&plan),
        bytes_sent: examined.map(|rank| plan.bytes_sent(rank, &topology)).fold(0, u64::max),
        segment_bytes: plan.segment_bytes(),
        alternatives,
    };

    let output = &mut io::stdout().lock();
    if options.json {
        writeln!(output, "{}", serde_json::to_string(&prediction)?)?;
    } else {
        prediction.write(output)?;
    }
    if options.draw {
        drawing::write(output, &plan, &topology)?;
    }
    Ok(SUCCESS)
}

impl Options {
    fn request(&self) -> Result<Request> {
        let Self { collective, ranks, root, dtype, algorithm: Choice(forced), .. } = *self;
        ensure!(root < ranks, "the root is {root}, but the last rank is {}", ranks - 1);
        ensure!(!self.draw || ranks <= MAX_DRAWN_RANKS, "--draw is for up to {MAX_DRAWN_RANKS} ranks, not {ranks}");
        forced.map(|algorithm| Operation::Plain(collective).check_algorithm(algorithm)).transpose()?;
        let order = match dtype {
            _ if self.reproducible => Order::Serial,
            DType::F16 | DType::Bf16 => Order::RoundOnce,
            _ => Order::Any,
        };
        let grain = dtype.bytes() * if collective.is_sliced() { 1 } else { ranks };
        let bytes = if collective == Collective::Barrier { 0 } else { self.size / grain * grain };
        let element_bytes = if collective.reduces() { dtype.bytes() } else { 1 };
        Ok(Request { root, element_bytes, order, forced, ..Request::new(collective, bytes as u64) })
    }

    fn topology(&self) -> Result<Topology> {
        let Self { ranks, hosts, .. } = *self;
        ensure!(hosts <= ranks, "{ranks} ranks cannot fill {hosts} hosts");
        let places: Vec<_> = (0..ranks).map(|rank| rank * hosts / ranks).collect();
        Ok(Topology::new(&places, self.transport != Transport::Tcp, self.crowded))
    }

    fn costs(&self) -> Result<CostModel> {
        let variable = env::var("ALLHANDS_TUNING").unwrap_or_default();
        let path = self.tuning.clone().or((!variable.trim().is_empty()).then(|| variable.trim().into()));
        path.map_or(Ok(CostModel::default()), |path| tuning::load(&path).map_err(Error::msg))
    }
}

impl Prediction {
    fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let Self { collective, ranks, hosts, chosen, .. } = self;
        let time = |candidate: &Candidate| units::seconds(candidate.predicted_us / 1e6);
        writeln!(output, "call            {collective} of {}", units::bytes(self.bytes))?;
        writeln!(output, "ranks           {ranks} on {hosts} host{}", if *hosts == 1 { "" } else { "s" })?;
        writeln!(output, "algorithm       {}", chosen.algorithm)?;
        writeln!(output, "rounds          {}", chosen.rounds)?;
        writeln!(output, "bytes sent      {} by the busiest rank", units::bytes(self.bytes_sent))?;
        writeln!(output, "segments        up to {} a block", units::bytes(self.segment_bytes as u64))?;
        writeln!(output, "predicted time  {} (from the cost model, not measured)", time(chosen))?;
        if !self.alternatives.is_empty() {
            writeln!(output, "\nif forced           rounds  predicted time")?;
        }
        (self.alternatives.iter())
            .try_for_each(|other| writeln!(output, "{:18}  {:6}  {}", other.algorithm, other.rounds, time(other)))
    }
}

impl Candidate {
    fn of(plan: &Plan) -> Self {
        let predicted_us = plan.predicted_seconds() * 1e6;
        Self { algorithm: plan.algorithm().to_string(), rounds: plan.rounds(), predicted_us }
    }
}
