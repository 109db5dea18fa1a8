//! Every recipe passes the checker.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Order, Sizes, Step, check};

#[test]
fn flat_forms_are_right_for_1_to_64_ranks() {
    for ranks in 1..=64 {
        prove_all(&cluster(1, ranks), is_flat);
    }
}

#[test]
fn forms_that_follow_hosts_are_right_when_those_interleave() {
    for ranks in 1..=64 {
        prove_all(
            &layout(ranks, |rank| rank % 3),
            |recipe| matches!(recipe, Recipe::Flat(form) if form.follows_hosts()),
        );
    }
}

#[test]
fn hierarchical_forms_are_right_on_even_hosts() {
    for (hosts, each) in (1..=64).flat_map(|hosts| (1..=64 / hosts).map(move |each| (hosts, each))) {
        if hosts * each <= 16 || hosts.min(each) > 1 {
            prove_all(&cluster(hosts, each), |recipe| !is_flat(recipe));
        }
    }
}

#[test]
fn hierarchical_forms_are_right_on_uneven_and_interleaved_hosts() {
    for ranks in 1..=64 {
        prove_all(&layout(ranks, |rank| 9 - rank % 7 % 5), |recipe| !is_flat(recipe));
        prove_all(&layout(ranks, |rank| (ranks - rank).isqrt()), |recipe| !is_flat(recipe));
    }
}

/// The executor rounds a result in the step that completes it. A second such step could give other bits.
#[test]
fn an_allreduce_with_one_maker_completes_each_block_in_one_step() {
    let request = Request { order: Order::OneMaker, ..Request::new(Collective::AllReduce, MIB) };
    for topology in (2..=24).flat_map(|ranks| [cluster(ranks, 1), layout(ranks, |rank| rank % 7 % 3)]) {
        let completes = |step: &&Step| {
            let weight: usize = step.operands.iter().map(|operand| operand.weight).sum();
            step.operands.len() > 1 && weight == topology.ranks()
        };
        for recipe in Recipe::all(request.collective).filter(|recipe| recipe.serves(&request)) {
            let schedules = schedules(&plan(recipe, &request, &topology), &topology);
            let steps = schedules.iter().flat_map(|schedule| &schedule.rounds).flat_map(|round| &round.steps);
            let mut made = Vec::from_iter(steps.filter(completes).flat_map(|step| step.destination.numbers()));
            made.sort_unstable();
            assert_eq!(made, Vec::from_iter(0..schedules[0].blocks), "{recipe:?} on {topology:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_recipe_is_right_on_any_layout(hosts in prop::collection::vec(0..5usize, 1..20)) {
        prove_all(&Topology::new(&hosts, true, false), |_| true);
    }
}

fn is_flat(recipe: &Recipe) -> bool {
    recipe.algorithm() != Algorithm::Hierarchical
}

fn prove_all(topology: &Topology, wanted: impl Fn(&Recipe) -> bool) {
    let ranks = topology.ranks();
    for &collective in Collective::ALL {
        let mut roots = if collective.is_rooted() { vec![0, ranks / 2, ranks - 1] } else { vec![0] };
        roots.dedup();
        for recipe in Recipe::all(collective).filter(&wanted) {
            for &root in &roots {
                prove(recipe, Request { root, ..strictest(&recipe, collective) }, topology);
            }
        }
    }
}

/// The request that promises least and asks most, of those that `recipe` claims to serve.
fn strictest(recipe: &Recipe, collective: Collective) -> Request {
    let easiest = Request::new(collective, MIB);
    let sizes = [Sizes::Private, Sizes::Shared { largest_bytes: KIB }, Sizes::Even];
    let requests = sizes.map(|sizes| [Order::Serial, Order::Any].map(|order| Request { sizes, order, ..easiest }));
    requests.into_iter().flatten().find(|request| recipe.serves(request)).unwrap()
}

fn prove(recipe: Recipe, request: Request, topology: &Topology) {
    let plan = plan(recipe, &request, topology);
    let schedules = schedules(&plan, topology);
    if let Err(error) = check(&request, &schedules, plan.in_flight()) {
        panic!("{error}\n{recipe:?}\n{request:?}\n{topology:?}");
    }
    let last_round = schedules.iter().filter_map(|schedule| schedule.rounds.last()).map(|round| round.number).max();
    assert!(last_round < Some(plan.rounds()), "{recipe:?} takes more rounds than it says on {topology:?}");
}
