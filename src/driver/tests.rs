//! Panics inside the engine, which no public call can cause.

use std::sync::Arc;
use std::time::Duration;

use allhands_algorithms::{CostModel, Topology};
use allhands_transport::Mesh;

use super::Driver;
use super::collectives::Seat;
use crate::call::Caller;
use crate::engine::{Engine, Planner, Reporter};
use crate::{ErrorKind, testing};

/// Gives rank 0 of two an engine with no links, whose planner knows of `planned_ranks` and whose reports panic. A call
/// that the progress thread runs must then fail both ranks, and leave that thread serving another group.
fn panic_on_the_progress_thread(planned_ranks: usize) -> Vec<String> {
    testing::run(2, move |world| {
        let group = world.subgroup(&[0, 1]).unwrap();
        world.barrier().unwrap();
        if group.rank() == 0 {
            *group.driver.seat.lock() = Some(Seat::new(faulty_engine(&group.driver, planned_ranks)));
        }
        let [doomed, sound] = [&group, &world].map(|group| group.start_barrier().unwrap());
        while !(doomed.is_done() && sound.is_done()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        sound.wait().unwrap();
        let error = doomed.wait().unwrap_err().error;
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Panicked, &[0][..]), "{error}");
        error.to_string()
    })
}

fn faulty_engine(driver: &Driver, planned_ranks: usize) -> Engine {
    let planner = Planner {
        caller: Caller { size: planned_ranks, ..driver.caller },
        topology: Topology::new(&[0, 0], true, false),
        costs: CostModel::default(),
        forced: None,
        reproducible: false,
        lends: true,
        narrowing_hosts: None,
    };
    let reporter = Reporter { report: Arc::new(|_| panic!("in a report")), ..driver.reporter.clone() };
    Engine::new(Mesh::over_pipes(driver.membership().clone(), Vec::new()).unwrap(), planner, 1, reporter)
}

#[test]
fn a_panic_while_a_call_begins_fails_only_its_group() {
    // The planner divides by the number of ranks.
    assert!(panic_on_the_progress_thread(0).iter().all(|text| text.contains("by zero")));
}

#[test]
fn a_panic_while_a_call_is_tended_fails_only_its_group() {
    assert!(panic_on_the_progress_thread(2).iter().all(|text| text.contains("in a report")));
}
