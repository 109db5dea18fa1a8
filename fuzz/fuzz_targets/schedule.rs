//! Any request, layout of ranks and costs. The plan that is chosen must keep to the slice and pass the checker.
#![no_main]

use allhands_algorithms::{Algorithm, Collective, CostModel, Order, Request, Sizes, Topology};
use arbitrary::{Result, Unstructured};

/// The checker's time grows with the square of this.
const MOST_RANKS: usize = 40;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((request, topology, costs)) = draw(&mut Unstructured::new(bytes)) else { return };
    let plan = costs.choose(&request, &topology);
    assert_eq!(plan.check(&topology), Ok(()), "{plan:?} for {topology:?}");

    let (element_bytes, schedule) = (request.element_bytes.max(1), plan.schedule(0, &topology));
    assert!(plan.segment_bytes() > 0 && plan.segment_bytes().is_multiple_of(element_bytes));
    assert!(plan.segment_bytes() <= (request.slice_bytes / schedule.blocks).max(element_bytes));
    assert!(plan.in_flight() > 0 && schedule.rounds.len() <= plan.rounds());
    assert!(!plan.predicted_seconds().is_nan());
});

fn draw(input: &mut Unstructured) -> Result<(Request, Topology, CostModel)> {
    let sizes = [Sizes::Even, Sizes::Shared { largest_bytes: magnitude(input)? }, Sizes::Private];
    let request = Request {
        collective: *input.choose(Collective::ALL)?,
        root: input.arbitrary::<u8>()?.into(),
        bytes: magnitude(input)?,
        element_bytes: magnitude(input)? as usize,
        sizes: *input.choose(&sizes)?,
        order: *input.choose(&[Order::Any, Order::RoundOnce, Order::Serial])?,
        forced: Algorithm::ALL.get(input.int_in_range(0..=Algorithm::ALL.len())?).copied(),
        slice_bytes: magnitude(input)? as usize,
    };
    let hosts = (0..input.int_in_range(0..=MOST_RANKS)?).map(|_| input.int_in_range(0..=MOST_RANKS));
    let topology = Topology::new(&hosts.collect::<Result<Vec<_>>>()?, input.arbitrary()?, input.arbitrary()?);

    let mut costs = CostModel::default();
    for link in [&mut costs.shared_memory, &mut costs.loopback, &mut costs.network] {
        if input.arbitrary()? {
            (link.latency_seconds, link.message_seconds, link.bytes_per_second, link.contention) = input.arbitrary()?;
            link.exchange_bytes = magnitude(input)?;
        }
    }
    if input.arbitrary()? {
        (costs.reduce_bytes_per_second, costs.copy_bytes_per_second) = input.arbitrary()?;
        (costs.crowded_round_seconds, costs.crowded_ranks_per_core) = input.arbitrary()?;
    }
    Ok((request, topology, costs))
}

/// Any number, with small ones as likely as large.
fn magnitude(input: &mut Unstructured) -> Result<u64> {
    Ok(input.arbitrary::<u64>()? >> input.int_in_range(0..=63)?)
}
