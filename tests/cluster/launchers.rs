//! `Group::from_env` under each launcher.

use std::process::{self, Command};
use std::{env, thread};

use crate::job::*;
use crate::rank::ROLE;
use crate::skip::is_installed;

/// Runs a launcher that starts three ranks, and checks that each took its place.
fn launches_three(command: Command) {
    let output = Running::start(command).succeeds();
    assert!((0..3).all(|rank| output.contains(&format!("rank {rank} of 3: "))), "{output}");
}

#[test]
fn ranks_start_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let port = free_port();
        let mut ranks = order.map(|number| {
            thread::sleep(if number == order[0] { Default::default() } else { HEAD_START });
            (number, Running::start(rank(&plain(number, 3, port))))
        });
        ranks.sort_by_key(|&(number, _)| number);
        finish(ranks.map(|(_, running)| running).into());
    }
}

#[test]
fn a_single_rank_needs_no_address() {
    finish(start_all([rank("RANK=0 WORLD_SIZE=1")]));
}

#[test]
fn open_mpi_needs_no_settings_on_one_host() {
    if is_installed("mpirun.openmpi") {
        let command = rank_under(["mpirun.openmpi", "--oversubscribe", "--bind-to", "none", "-n", "3"]);
        launches_three(with(command, "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"));
    }
}

#[test]
fn mpich() {
    if is_installed("mpirun.mpich") {
        launches_three(rank_under(["mpirun.mpich", "-genv", "MASTER_PORT", &free_port().to_string(), "-n", "3"]));
    }
}

#[test]
fn torchrun_whose_own_store_has_the_port() {
    let launcher = match env::var("ALLHANDS_TEST_PYTHON") {
        Ok(python) => vec![python, "-m".into(), "torch.distributed.run".into()],
        Err(_) if is_installed("torchrun") => vec!["torchrun".into()],
        Err(_) => return,
    };
    let options = format!("--nproc-per-node 3 --master-addr 127.0.0.1 --master-port {} --no-python", free_port());
    launches_three(rank_under(launcher.iter().map(String::as_str).chain(options.split(' '))));
}

#[test]
fn the_variables_of_a_slurm_step() {
    let step = format!("SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1", process::id());
    finish(start_all((0..3).map(|task| rank(&format!("{step} SLURM_PROCID={task}")))));
}

#[test]
fn the_variables_of_a_kubernetes_indexed_job() {
    let job = format!("WORLD_SIZE=3 ALLHANDS_ADDR=localhost:{}", free_port());
    finish(start_all((0..3).map(|index| rank(&format!("{job} JOB_COMPLETION_INDEX={index}")))));
}

#[test]
fn ranks_meet_in_a_named_store_that_a_killed_run_has_used() {
    let directory = tempfile::tempdir().unwrap();
    let member = |number: usize, scheme: &str| {
        let mut command = rank(&format!("RANK={number} WORLD_SIZE=3"));
        command.env("ALLHANDS_STORE", format!("{scheme}{}", directory.path().display()));
        command
    };
    let killed = start_all([member(0, ""), member(1, "")]);
    while directory.path().read_dir().unwrap().next().is_none() {
        thread::sleep(HEAD_START / 10);
    }
    thread::sleep(HEAD_START);
    drop(killed);
    for scheme in ["", "file://"] {
        let mut ranks = start_all([member(1, scheme), member(2, scheme)]);
        thread::sleep(HEAD_START);
        ranks.insert(0, Running::start(member(0, scheme)));
        finish(ranks);
    }
}

#[cfg(feature = "redis")]
#[test]
fn ranks_wait_for_a_redis_server_that_starts_late_and_meet_in_it_twice() {
    if !is_installed("redis-server") {
        return;
    }
    let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
    let mut server = Command::new("redis-server");
    server.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]).current_dir(&directory);
    let job = format!("WORLD_SIZE=3 ALLHANDS_STORE=redis://127.0.0.1:{port}");
    let start = || start_all((0..3).map(|number| rank(&format!("{job} RANK={number}"))));
    let early = start();
    thread::sleep(HEAD_START);
    let _server = Running::start(server);
    finish(early);
    finish(start());
}

#[test]
fn variables_work_as_people_type_them() {
    let port = free_port();
    let details = finish(start_all([("30", "TCP", "64M"), (" 30s ", "tcp\n", "64 MiB")].iter().zip(0..).map(
        |(&(timeout, transport, pinned), number)| {
            let mut command =
                rank(&format!("{} {ROLE}=settings ALLHANDS_NAME=demo ALLHANDS_ALGORITHM=", plain(number, 2, port)));
            command.envs([
                ("ALLHANDS_TIMEOUT", timeout),
                ("ALLHANDS_TRANSPORT", transport),
                ("ALLHANDS_PINNED_MEMORY", pinned),
            ]);
            command
        },
    )));
    assert_eq!(details, [r#"Some("demo") 30s Some(Tcp)"#; 2]);
}

#[test]
fn a_misspelt_variable_gets_a_warning() {
    let output = Running::start(rank("RANK=0 WORLD_SIZE=1 ALLHANDS_TIMOUT=5")).succeeds();
    assert!(output.contains("ALLHANDS_TIMOUT") && output.contains("did you mean ALLHANDS_TIMEOUT?"), "{output}");
}
