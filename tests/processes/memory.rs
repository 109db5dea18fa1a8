//! Shared memory and receive buffers: what they cost, and what happens when the system withholds them.

use std::fs;
use std::thread::sleep;
use std::time::Instant;

use allhands::LinkKind;

use crate::job::{GENEROUS, Job, MOMENT, on_each_transport};
use crate::rank::Step;
use crate::resources::{memfd_bytes, set_limit};
use crate::workload::{checked_call, every_call};

/// Leaves this process unable to read the memory of others, and them unable to read its memory if they did the same.
/// Without root, marking the process as not dumpable has the second effect, which is what `setuid` does too.
const DROP_PRIVILEGES: Step = |_| {
    // SAFETY: neither call touches memory.
    assert!(unsafe { libc::setuid(65534) == 0 || libc::prctl(libc::PR_SET_DUMPABLE, 0) == 0 });
    Ok(())
};

#[test]
fn ranks_that_drop_privileges_after_joining_go_on() {
    for droppers in [&[0, 1, 2][..], &[1]] {
        // With one thread, data that is only moved is read straight from the sender's memory.
        let mut job = Job::with_variables(3, "auto", &[("ALLHANDS_THREADS", "1")]).connected();
        job.run(job.all(), |rank| every_call(rank));
        job.run(droppers, DROP_PRIVILEGES);
        job.run(job.all(), |rank| {
            // An all-to-all of several segments, so that more than one lent frame is under way on each link.
            checked_call(rank, 7, 1 << 20, 0)?;
            every_call(rank)?;
            every_call(&rank.subgroup(&[2, 1, 0])?)
        });
    }
}

#[test]
#[cfg_attr(allhands_portable, ignore = "needs shared memory")]
fn a_rank_that_cannot_make_shared_memory_is_known_to_use_tcp() {
    let mut job = Job::spawn(3, "auto", |_, _| {});
    job.run([1], |_| {
        set_limit(libc::RLIMIT_FSIZE, 1 << 20);
        Ok(())
    });
    let mut job = job.connected();
    job.run(job.all(), |rank| every_call(rank));
    job.run([0], |rank| {
        assert_eq!([rank.link(1), rank.link(2)], [Some(LinkKind::Tcp), Some(LinkKind::SharedMemory)]);
        Ok(())
    });
    let maps_memory = |rank| fs::read_to_string(format!("/proc/{}/maps", job.pid(rank))).unwrap().contains("memfd:");
    assert_eq!([0, 1, 2].map(maps_memory), [true, false, true]);
}

#[test]
fn a_rank_that_can_no_longer_make_shared_memory_falls_back_to_sockets() {
    let mut job = Job::new(3, "auto");
    job.run([1], |_| {
        set_limit(libc::RLIMIT_FSIZE, 1 << 20);
        Ok(())
    });
    job.run(job.all(), |rank| every_call(&rank.subgroup(&[0, 1, 2])?));
}

/// The private memory, the shared memory and the address space of a process, in KiB.
fn footprint(pid: u32) -> [u64; 3] {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    [field("RssAnon:").unwrap(), memfd_bytes(pid) / 1024, field("VmSize:").unwrap()]
}

#[test]
fn two_hundred_idle_subgroups_cost_little() {
    const GROUPS: u64 = 200;
    on_each_transport(4, |job| {
        let totals = |job: &Job| {
            let each: Vec<_> = job.all().into_iter().map(|rank| footprint(job.pid(rank))).collect();
            [0, 1, 2].map(|part| each.iter().map(|rank| rank[part]).sum::<u64>())
        };
        job.run(job.all(), |rank| checked_call(rank, 0, 1 << 20, 0));
        let before = totals(job);
        // In parts, since each step has one deadline.
        for _ in 0..GROUPS / 20 {
            job.run(job.all(), |rank| {
                let mut buffer = vec![0u64; (4 << 20) / 8];
                for _ in 0..20 {
                    let group = rank.subgroup(&[0, 1, 2, 3])?;
                    group.all_reduce(&mut buffer, allhands::Op::Sum)?;
                    rank.subgroups.push(group);
                }
                Ok(())
            });
        }
        let start = Instant::now();
        loop {
            let now = totals(job);
            let [private, shared, addresses] = [0, 1, 2].map(|part| now[part].saturating_sub(before[part]) / GROUPS);
            let text = format!("KiB a group, over its 4 ranks: {private} private, {shared} shared, {addresses} mapped");
            if private + shared < 512 && addresses < 4 * 2048 {
                break println!("{text}");
            }
            assert!(start.elapsed() < GENEROUS / 2, "{text}");
            sleep(MOMENT);
        }
        job.run(job.all(), |rank| rank.subgroups.iter().step_by(99).try_for_each(every_call));
    });
}
