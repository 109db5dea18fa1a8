//! A forked child can neither use its parent's group, nor harm it, nor hide the parent's death.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use allhands::ErrorKind::Forked;
use allhands::{Group, Op};

use crate::job::{Job, on_each_transport};
use crate::kills::kill_and_expect_blame;
use crate::rank::Rank;
use crate::workload::every_call;

/// Runs `body` in a forked child, which then exits as a program does.
pub fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child uses only the allocator, which survives a fork, and the library, which must.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(body)).is_err().into()),
        child => child,
    }
}

pub fn succeeded(child: libc::pid_t) -> bool {
    let mut status = 0;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &raw mut status, 0) == child && status == 0 }
}

pub fn kill_the_parent_of_a_child(job: &mut Job) -> Duration {
    job.run(job.all(), |rank| every_call(rank));
    job.run([1], |_| {
        // The child lives until the test hangs up.
        let mut test = libc::pollfd { fd: 0, events: 0, revents: 0 };
        // SAFETY: it is given one `pollfd`.
        assert!(fork(|| _ = unsafe { libc::poll(&raw mut test, 1, -1) }) > 0);
        Ok(())
    });
    job.tell(job.all_but(&[1]), |rank| rank.barrier());
    kill_and_expect_blame(job, 1)
}

#[test]
fn a_child_does_not_hide_the_death_of_its_parent() {
    on_each_transport(3, kill_the_parent_of_a_child);
}

#[test]
fn a_child_cannot_use_the_group_and_does_not_harm_it() {
    on_each_transport(3, |job| {
        job.run(job.all(), |rank| every_call(rank));
        job.run([1], |rank| {
            rank.keep(|group| group.start_all_reduce(vec![0f32; 1 << 20], Op::Sum))?;
            rank.keep(|group| group.start_receive(vec![0u8], 0, 5))?;
            let uses_it = fork(|| {
                let results = [
                    rank.barrier(),
                    rank.start_barrier().map(drop).map_err(Into::into),
                    rank.send(&[0u8], 0, 0),
                    rank.subgroup(&[1]).map(drop),
                    rank.wait_for_all(),
                    rank.clone().close(),
                ];
                assert!(results.iter().all(|result| result.as_ref().is_err_and(|error| error.kind() == Forked)));
                rank.abort("from the child");
                rank.group = None;
            });
            let panics = fork(|| {
                let _group = rank.group.take();
                panic!("on purpose");
            });
            let forms_its_own = fork(|| every_call(&Group::builder(0, 1).connect().unwrap()).unwrap());
            assert_eq!([uses_it, panics, forms_its_own, fork(|| {})].map(succeeded), [true, false, true, true]);
            Ok(())
        });
        job.run([0], |rank| rank.send(&[0u8], 1, 5));
        job.run([0, 2], |rank| rank.all_reduce(&mut vec![0f32; 1 << 20], Op::Sum));
        job.run([1], Rank::wait_for_all);
        job.run(job.all(), |rank| every_call(rank));
    });
}

#[test]
fn forks_in_mid_call_do_no_harm() {
    on_each_transport(3, |job| {
        job.run(job.all(), |rank| {
            let group: &Group = rank;
            std::thread::scope(|scope| {
                let calls = scope.spawn(|| (0..5).try_for_each(|_| every_call(&group.subgroup(&[0, 1, 2])?)));
                while !calls.is_finished() {
                    assert!(succeeded(fork(|| assert_eq!(group.barrier().unwrap_err().kind(), Forked))));
                }
                calls.join().unwrap()
            })
        });
    });
}
