//! The long checks on pretend hosts, which `tests/soak` runs. They need root.

use std::thread::{available_parallelism, sleep};
use std::time::{Duration, Instant};

use allhands::ErrorKind::{Died, Left};
use allhands::{Group, Op, Result};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use self::Ending::{Regrouped, Resumed, Survived};
use crate::job::{Job, side_by_side};
use crate::leaving::leave_among_leavers;
use crate::measure::report;
use crate::network::Network;
use crate::outages::warnings;
use crate::rank::Rank;
use crate::workload::checked_call;

const HOSTS: usize = 8;
const LIMIT_MS: u64 = 10_000;
/// An outage that ends this long after the limit has surely been taken for a death.
const LATEST_VERDICT_MS: u64 = 5_000;

#[derive(Clone, Copy, Debug)]
struct Outage {
    victim: usize,
    damage: Damage,
    length: Duration,
    /// Without it, the job is idle until the heal.
    count: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    Switch,
    Cable,
    /// The victim's packets to all others are lost, and theirs arrive.
    Mute,
    /// Only its packets to the host that is this many places on are lost.
    Cut(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// It was shorter than the limit, and the job had finished its calls this long after the heal.
    Resumed(Duration),
    /// It was longer, and caused no error all the same.
    Survived,
    /// All but the victim went on in one group.
    Regrouped,
}

#[test]
#[ignore = "slow"]
fn two_hundred_random_outages() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
    let mut runner = TestRunner::new(config);
    let lengths = prop_oneof![2 => 500..LIMIT_MS, 1 => LIMIT_MS..LIMIT_MS + LATEST_VERDICT_MS];
    let damages =
        prop_oneof![Just(Damage::Switch), Just(Damage::Cable), Just(Damage::Mute), (1..HOSTS).prop_map(Damage::Cut)];
    let outages =
        (0..HOSTS, damages, lengths, proptest::option::of(0..15u32)).prop_map(|(victim, damage, length, power)| {
            // A lasting cut ends in `Unreachable`, after which the user must choose who goes on.
            let length = if let Damage::Cut(_) = damage { length % (LIMIT_MS - 1000) } else { length };
            Outage { victim, damage, length: Duration::from_millis(length), count: power.map(|power| 2 << power) }
        });
    let outages: Vec<_> = (0..200).map(|_| outages.new_tree(&mut runner).unwrap().current()).collect();

    let labs = 4 * available_parallelism().map_or(1, usize::from).min(10);
    let endings = side_by_side(outages.chunks(outages.len().div_ceil(labs)), |outages| {
        let (network, mut job) = (Network::new(HOSTS).expect("pretend hosts cannot be made"), None);
        Vec::from_iter(outages.iter().map(|outage| outage.suffer(&network, &mut job)))
    });
    let endings: Vec<_> = endings.into_iter().flatten().collect();
    let count = |wanted| endings.iter().filter(|&&ending| ending == wanted).count();
    println!(
        "\nmeasured: outages over the limit: {} survived, {} ended in one group",
        count(Survived),
        count(Regrouped)
    );
    let delays = endings.iter().filter_map(|&ending| if let Resumed(delay) = ending { Some(delay) } else { None });
    report("from the end of an outage under the limit to finished calls", delays.collect());
}

impl Outage {
    /// Strikes the job in `slot`, or a new one, and leaves it there if it survives.
    fn suffer(self, network: &Network, slot: &mut Option<Job>) -> Ending {
        println!("{self:?}");
        let limit = format!("{LIMIT_MS}ms");
        let start = || network.job_with(&Vec::from_iter(0..HOSTS), &[("ALLHANDS_SILENCE_TIMEOUT", &limit)]);
        let mut job = slot.take().unwrap_or_else(start);
        if let Some(count) = self.count {
            job.tell_with(job.all(), count, work_or_recover);
        }
        sleep(self.length / 10);
        let start = Instant::now();
        self.set(network, true);
        sleep(self.length);
        self.set(network, false);
        // On a busy machine, changing the network takes seconds.
        let is_short = start.elapsed() < Duration::from_millis(LIMIT_MS);
        job.start_clock();
        if self.count.is_none() {
            job.tell_with(job.all(), 2, work_or_recover);
        }
        if !is_short {
            // Otherwise the last call might succeed on some ranks only.
            sleep(Duration::from_millis(LATEST_VERDICT_MS));
        }
        std::fs::write(job.folder.path().join("stop"), "").unwrap();

        let replies: Vec<_> = job.all().into_iter().map(|rank| job.hear(rank)).collect();
        assert!(replies.iter().all(|reply| reply.failure.is_none()), "{self:?}: {replies:?}");
        let groups: Vec<_> = replies.iter().map(|reply| reply.number).collect();
        let (all, victim) = ((1 << HOSTS) - 1, 1 << self.victim);
        if groups == [all; HOSTS] {
            let delay = replies.iter().map(|reply| job.delay(reply)).max();
            *slot = Some(job);
            return delay.filter(|_| is_short).map_or(Survived, Resumed);
        }
        let expected = (0..HOSTS).map(|rank| if rank == self.victim { victim } else { all - victim });
        assert!(!is_short && groups.iter().copied().eq(expected), "{self:?} ended in the groups {groups:x?}");
        Regrouped
    }

    fn set(self, network: &Network, is_damaged: bool) {
        let Self { victim, damage, .. } = self;
        let set_path = |places: usize| match is_damaged {
            true => network.drop_packets(victim, (victim + places) % HOSTS),
            false => network.pass_packets(victim, (victim + places) % HOSTS),
        };
        match (damage, is_damaged) {
            (Damage::Switch, true) => network.isolate(victim),
            (Damage::Switch, false) => network.reconnect(victim),
            (Damage::Cable, true) => network.pull_cable(victim),
            (Damage::Cable, false) => network.plug_cable(victim),
            (Damage::Mute, _) => (1..HOSTS).for_each(set_path),
            (Damage::Cut(places), _) => set_path(places),
        }
    }
}

/// Makes checked calls of [`Rank::number`] elements until rank 0 finds the file `stop`, or until they fail and the
/// manual's recovery loop has ended. Then sets that number to the bits of the ranks that it ended with.
fn work_or_recover(rank: &mut Rank) -> Result<()> {
    let mut group = Group::clone(rank);
    if let Err(error) = work(rank) {
        assert_eq!(error.kind(), Died, "{error}");
        group = loop {
            match rank.subgroup(&rank.survivors()) {
                Ok(group) => break group,
                Err(error) if matches!(error.kind(), Died | Left) => continue,
                Err(error) => return Err(error),
            }
        };
        checked_call(&group, 0, 1000, 0)?;
    }
    rank.number = (0..group.size()).filter_map(|member| group.world_rank(member)).map(|member| 1 << member).sum();
    Ok(())
}

fn work(rank: &Rank) -> Result<()> {
    let (mut round, mut stops) = (0, [0u8]);
    while stops == [0] {
        sleep(Duration::from_millis(100));
        checked_call(rank, [0, 7, 9][round % 3], rank.number, round as u32)?;
        stops = [u8::from(rank.rank() == 0 && std::fs::remove_file("stop").is_ok())];
        rank.all_reduce(&mut stops, Op::Max)?;
        round += 1;
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn twenty_four_hosts_that_lose_a_tenth_of_their_packets() {
    let network = Network::new(24).expect("pretend hosts cannot be made");
    let mut job = network.job(&Vec::from_iter(0..24));
    assert!((0..24).all(|host| network.lose_packets(host, 10)));
    let barrier = |_| {
        sleep(Duration::from_secs(20));
        job.run(job.all(), |rank| rank.barrier())
    };
    report("a barrier at 10% loss", (0..15).map(barrier).collect());
    job.run(job.all(), |rank| checked_call(rank, 0, 1000, 0).map(|()| assert_eq!(rank.survivors().len(), 24)));
    job.run(job.all(), Rank::close);
    println!("\nmeasured: warnings at 10% loss: {:?}", warnings(&job));
}

#[test]
#[ignore = "slow"]
fn two_hundred_and_fifty_goodbyes_among_leavers() {
    (0..250).for_each(|run| leave_among_leavers(Duration::from_millis([0, 5, 10, 20, 50][run % 5])));
}
