//! A schedule as text: a grid for each round, with a row for each rank and a column for each block.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use allhands_algorithms::{Plan, Round, Topology};

const LEGEND: &str = "Each column is a block:  > sent   = received or copied   + reduced   * sent, then written";

pub fn write(output: &mut impl Write, plan: &Plan, topology: &Topology) -> io::Result<()> {
    let mut rounds = BTreeMap::<_, Vec<_>>::new();
    for rank in 0..topology.ranks() {
        let schedule = plan.schedule(rank, topology);
        for round in &schedule.rounds {
            rounds.entry(round.number).or_default().push(row(rank, round, schedule.blocks));
        }
    }
    writeln!(output, "\n{LEGEND}")?;
    rounds.iter().try_for_each(|(number, rows)| writeln!(output, "\nround {number}\n{}", rows.join("\n")))
}

fn row(rank: usize, round: &Round, blocks: usize) -> String {
    let mut marks = vec!["."; blocks];
    for block in round.sends.iter().flat_map(|send| send.blocks.numbers()) {
        marks[block] = ">";
    }
    for step in &round.steps {
        let mark = if step.operands.len() > 1 { "+" } else { "=" };
        step.destination.numbers().for_each(|block| marks[block] = if marks[block] == ">" { "*" } else { mark });
    }

    let (readers, writers) = (list("to", round.readers()), list("from", round.writers()));
    format!("  rank {rank:<2}  {} {readers}{writers}", marks.join(" ")).trim_end().into()
}

fn list(word: &str, peers: impl Iterator<Item = usize>) -> String {
    let peers: Vec<_> = BTreeSet::from_iter(peers).iter().map(usize::to_string).collect();
    if peers.is_empty() { String::new() } else { format!("  {word} {}", peers.join(",")) }
}
