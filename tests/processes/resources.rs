//! Signals, limits and leaks.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::ErrorKind::System;
use allhands::Group;

use crate::job::{GENEROUS, Job, MOMENT, TRANSPORTS, on_each_transport, side_by_side};
use crate::rank::{Rank, Step};
use crate::recovery::regroup;
use crate::workload::{KINDS, checked_call, every_call};

/// The share of a core that the busiest rank uses over `period`, in a group that has been used and is now idle.
pub fn idle_load(job: &mut Job, period: Duration) -> f64 {
    let used = |pid| {
        let nanoseconds = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
        };
        fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|task| nanoseconds(task.unwrap()).unwrap()).sum::<u64>()
    };
    job.run(job.all(), |rank| every_call(rank));
    sleep(2 * MOMENT);
    let before: Vec<_> = job.all().into_iter().map(|rank| (job.pid(rank), used(job.pid(rank)))).collect();
    sleep(period);
    before.into_iter().map(|(pid, before)| used(pid) - before).max().unwrap() as f64 / period.as_nanos() as f64
}

/// Sets a soft limit of this process, as far as the hard one allows.
pub fn set_limit(resource: libc::__rlimit_resource_t, limit: u64) {
    change_limit(resource, |_| limit);
}

/// As [`set_limit`], to what `change` makes of the present limit.
pub fn change_limit(resource: libc::__rlimit_resource_t, change: impl FnOnce(u64) -> u64) {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &raw mut limits), 0);
        limits.rlim_cur = change(limits.rlim_cur).min(limits.rlim_max);
        assert_eq!(libc::setrlimit(resource, &raw const limits), 0);
    }
}

/// The path in `/proc` and the target of each descriptor of a process, but for any that it closes meanwhile.
pub fn descriptors(pid: u32) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let paths = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    paths.filter_map(|path| fs::read_link(&path).ok().map(|target| (path, target)))
}

/// The memory that the memfds of a process hold, whether or not it has those pages mapped.
pub fn memfd_bytes(pid: u32) -> u64 {
    let memfds = descriptors(pid).filter(|(_, target)| target.to_string_lossy().contains("memfd:"));
    memfds.filter_map(|(path, _)| fs::metadata(path).ok()).map(|file| file.blocks() * 512).sum()
}

/// Leaves room for [`Rank::number`] more descriptors.
const FILL_THE_TABLE: Step = |rank| {
    set_limit(libc::RLIMIT_NOFILE, 200);
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - rank.number);
    files.leak();
    if rank.number == 0 {
        // The loser of two dials that crossed may be closed only now, and must not make room. Descriptors 0 to 3
        // are the standard streams and the line to the test, which stay open.
        set_limit(libc::RLIMIT_NOFILE, 4);
    }
    Ok(())
};
const MAKE_ROOM: Step = |_| {
    set_limit(libc::RLIMIT_NOFILE, 1000);
    Ok(())
};

/// The descriptors, threads and shared mappings of this process.
fn holdings() -> [usize; 3] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().lines().filter(|line| line.contains("rw-s")).count();
    [count("/proc/self/fd"), count("/proc/self/task"), mappings]
}

/// Checks that `rounds` runs of `round` leave this process as it was.
fn assert_no_leak(rounds: u32, round: impl Fn(u32) -> allhands::Result<()>) -> allhands::Result<()> {
    let before = holdings();
    (0..rounds).try_for_each(round)?;
    // A thread that has been joined stays in /proc for an instant.
    let start = Instant::now();
    while holdings().iter().zip(&before).any(|(now, before)| now > before) {
        assert!(start.elapsed() < GENEROUS / 4, "{before:?} became {:?}", holdings());
        sleep(Duration::from_millis(10));
    }
    Ok(())
}

#[test]
fn a_storm_of_signals_breaks_nothing() {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    side_by_side(TRANSPORTS, |transport| {
        let mut job = Job::spawn(3, transport, |_, _| {});
        job.run(job.all(), |_| {
            // SAFETY: the handler only counts. Without SA_RESTART, every call that it interrupts fails.
            unsafe {
                let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
                assert_eq!(libc::sigaction(libc::SIGUSR1, &raw const action, std::ptr::null_mut()), 0);
            }
            std::thread::spawn(|| {
                loop {
                    for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
                        let thread: libc::pid_t = task.file_name().to_str().unwrap().parse().unwrap();
                        // SAFETY: it reaches only threads of this process.
                        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1) };
                    }
                    sleep(Duration::from_micros(300));
                }
            });
            Ok(())
        });
        job.run(job.all(), |rank| {
            for _ in 0..3 {
                sleep(MOMENT / 4 * (std::process::id() % 3));
                rank.connect()?;
                every_call(rank)?;
                rank.close()?;
            }
            assert!(CAUGHT.load(Relaxed) > 10);
            Ok(())
        });
    });
}

#[test]
fn a_descriptor_table_that_stays_full_is_blamed_on_its_rank() {
    on_each_transport(3, |job| {
        job.run([2], |rank| rank.keep(|group| group.start_receive(vec![0u8], 0, 0)));
        job.run([2], FILL_THE_TABLE);
        job.tell([0, 1], |rank| rank.barrier());
        job.tell([2], |rank| rank.send(&[0u8], 0, 0));
        job.fail(job.all(), System, &[2], &["rank 2 (", "ulimit -n"]);
        job.run([2], MAKE_ROOM);
        job.tell_with(job.all(), 3, regroup);
        job.succeed(job.all());
    });
}

#[test]
fn a_descriptor_table_that_is_full_for_a_while_is_waited_for() {
    on_each_transport(2, |job| {
        job.run([1], |rank| rank.keep(|group| group.start_receive(vec![0u8], 0, 0)));
        job.run([1], FILL_THE_TABLE);
        job.tell([0], |rank| rank.send(&[0u8], 1, 0));
        sleep(2 * MOMENT);
        job.run([1], MAKE_ROOM);
        job.run([1], Rank::wait_for_all);
        job.succeed([0]);
    });
}

#[test]
fn a_rank_that_cannot_accept_a_link_fails_whatever_it_waits_in() {
    let waits: [Step; 3] = [
        |rank| rank.receive(&mut [0u8], 0, 0).map(drop),
        |rank| rank.receive(&mut [0u8], None, 0).map(drop),
        |rank| rank.barrier(),
    ];
    side_by_side(waits.into_iter().zip(TRANSPORTS.into_iter().cycle()), |(wait, transport)| {
        let mut job = Job::new(3, transport);
        job.run([1, 2], |rank| rank.send_recv(&[0u8], 3 - rank.rank(), &mut [0u8], None, 1).map(drop));
        job.run([1], FILL_THE_TABLE);
        job.tell([0], |rank| rank.send(&[0u8], 1, 0));
        job.tell([1], wait);
        job.fail([0, 1], System, &[1], &["accepting failed", "ulimit -n"]);
    });
}

#[test]
fn a_first_message_that_finds_no_descriptor_fails_its_receiver_too() {
    on_each_transport(2, |job| {
        job.run([1], FILL_THE_TABLE);
        job.tell([0], |rank| rank.receive(&mut [0u8], 1, 0).map(drop));
        job.tell([1], |rank| rank.send(&[0u8], 0, 0));
        job.fail([0, 1], System, &[1], &["ulimit -n"]);
    });
}

#[test]
fn a_member_that_comes_late_hears_why_a_subgroup_could_not_form() {
    on_each_transport(2, |job| {
        job.run([1], FILL_THE_TABLE);
        job.tell([1], |rank| rank.subgroup(&[0, 1]).map(drop));
        assert!(job.hear(1).failure.is_some());
        sleep(MOMENT);
        job.tell([0], |rank| rank.subgroup(&[0, 1]).map(drop));
        job.fail([0], System, &[1], &["ulimit -n"]);
        job.run([1], MAKE_ROOM);
        job.run([0, 1], |rank| rank.subgroup(&[0, 1]).map(drop));
    });
}

#[test]
fn any_shortage_of_descriptors_gives_the_right_result_or_blames_its_rank() {
    const ENOUGH: usize = 15;
    let cases = TRANSPORTS.into_iter().flat_map(|transport| (0..=ENOUGH).map(move |room| (transport, room)));
    side_by_side(cases, |(transport, room)| {
        let mut job = Job::new(3, transport);
        job.tell_with([1], room, FILL_THE_TABLE);
        job.succeed([1]);
        job.tell(job.all(), |rank| {
            let group = rank.subgroup(&[0, 1, 2])?;
            (0..KINDS).try_for_each(|kind| checked_call(&group, kind, 1000, 0))
        });
        let failures = [0, 1, 2].map(|rank| job.hear(rank).failure);
        let blames_itself =
            |failure: &crate::rank::Failure| failure.kind == "System" && failure.ranks.iter().all(|&rank| rank == 1);
        assert!(failures.iter().flatten().all(blames_itself), "with room for {room}: {failures:#?}");
        let has_succeeded = failures.iter().all(Option::is_none);
        assert!(if has_succeeded { room > 0 } else { room < ENOUGH }, "with room for {room}: {failures:#?}");
    });
}

#[test]
fn a_limit_on_threads_is_named_whichever_thread_meets_it() {
    // SAFETY: the call touches no memory.
    if unsafe { libc::geteuid() } != 0 {
        return crate::skip::because("counting a user's threads needs root, to become a user that has no others");
    }
    // Rank 0 starts a thread to join, one for the store, one for the watch and one for calls, and the first ends early.
    side_by_side(0..3, |room| {
        let mut job = Job::with_variables(2, "auto", &[("ALLHANDS_CONNECT_TIMEOUT", "20s")]);
        job.tell([1], Rank::connect);
        job.tell_with([0], room, |rank| {
            let threads = fs::read_dir("/proc/self/task").unwrap().count();
            // SAFETY: the call touches no memory.
            assert_eq!(unsafe { libc::setuid(1_000_000_000 + std::process::id()) }, 0);
            set_limit(libc::RLIMIT_NPROC, (threads + rank.number) as u64);
            rank.connect()
        });
        let text = job.hear(0).failure.unwrap().text;
        assert!(text.contains("thread") && text.contains("ulimit -u") && !text.contains("port"), "{room}: {text}");
    });
}

#[test]
fn a_thousand_groups_leak_nothing() {
    on_each_transport(2, |job| {
        job.run(job.all(), Rank::close);
        // In parts, since each step has one deadline.
        for _ in 0..10 {
            job.run(job.all(), |_| {
                assert_no_leak(100, |round| {
                    let world = Group::from_env()?;
                    let group = if round % 2 == 0 { world.subgroup(&[1, 0])? } else { world };
                    [9, 0].into_iter().try_for_each(|kind| checked_call(&group, kind, 100, round))
                })
            });
        }
        assert_eq!(fs::read_dir(&job.folder).unwrap().count(), 2, "only the ranks' output is left");
    });
}

#[test]
fn failed_subgroups_leak_nothing() {
    on_each_transport(3, |job| {
        job.run(job.all(), |rank| {
            assert_no_leak(100, |round| {
                let Ok(group) = rank.subgroup(&[0, 1, 2]) else { return rank.barrier() };
                if round as usize % 3 == rank.rank() {
                    group.abort("enough");
                }
                assert!(checked_call(&group, 9, 100, round).and_then(|()| group.barrier()).is_err());
                rank.barrier()
            })
        });
    });
}

#[test]
fn a_running_job_has_no_file_that_a_kill_could_leave() {
    on_each_transport(2, |job| {
        job.run(job.all(), |rank| every_call(rank));
        let pid = job.pid(1);
        let targets = descriptors(pid).map(|(_, target)| target);
        let files: Vec<_> = targets.filter(|target| target.is_file() && !target.ends_with("1")).collect();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        assert!(files.is_empty(), "{files:?}");
        assert!(maps.lines().filter(|line| line.contains("rw-s")).all(|line| line.ends_with("(deleted)")), "{maps}");
        job.kill(1);
        job.exit_status(1);
        assert_eq!(fs::read_dir(&job.folder).unwrap().count(), 2, "only the ranks' output is left");
    });
}

#[test]
fn an_idle_group_uses_under_a_thousandth_of_a_core() {
    on_each_transport(3, |job| {
        // On a busy machine, the tail of the last call may fall into a period.
        let mut loads = Vec::new();
        while loads.last().is_none_or(|&load| load >= 0.001) {
            assert!(loads.len() < 10, "{loads:?}");
            loads.push(idle_load(job, Duration::from_secs(1)));
        }
    });
}
