//! What a seed decides about the network: how lossy it is, and the outage, cut or black hole that it suffers.

use std::time::Duration;

use super::faults::{Blockage, NEVER};
use super::random::Random;

/// Which packets a network's failure drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Those of the victim's host.
    Outage,
    /// Those of the victim's host, and a little later those of another. Both are shorter than the silence limit.
    TwoOutages,
    /// Those between two sets of hosts.
    Partition,
    /// Those between the victim and this rank.
    Cut(usize),
    /// The same, on data links only.
    BlackHole(usize),
}

/// A network's failure. Its times count from when it strikes.
#[derive(Clone, Debug, Default)]
pub struct Trouble {
    pub blockages: Vec<Blockage>,
    /// The ranks on the victim's side.
    pub side: Vec<usize>,
    /// Those on the host of the second outage, if there is one.
    pub second_side: Vec<usize>,
    /// How long the longest blockage lasts.
    pub length: Duration,
}

impl Trouble {
    /// A failure that is shorter than `limit`, about as long, or for good. It may drop packets in one direction only.
    pub fn new(damage: Damage, victim: usize, hosts: &[usize], limit: Duration, random: &mut Random) -> Self {
        let short = |random: &mut Random| limit - random.time(limit) / random.pick(&[1, 10]);
        let length = match random.below(5) {
            _ if damage == Damage::TwoOutages => short(random),
            0 | 1 => short(random),
            2 | 3 => limit + random.time(Duration::from_secs(6)),
            _ => NEVER,
        };
        let ranks_on =
            |is_chosen: &dyn Fn(usize) -> bool| Vec::from_iter((0..hosts.len()).filter(|&it| is_chosen(hosts[it])));
        let other_host = hosts[random.pick(&ranks_on(&|host| host != hosts[victim]))];
        let chosen = if damage == Damage::Partition { random.word() } else { 0 };
        let is_on_side = |host| host == hosts[victim] || host != other_host && chosen >> host & 1 == 1;
        let sides = match damage {
            Damage::Cut(other) | Damage::BlackHole(other) => [vec![victim], vec![other]],
            _ => [ranks_on(&is_on_side), ranks_on(&|host| !is_on_side(host))],
        };

        let spares_the_watch = matches!(damage, Damage::BlackHole(_));
        let paths = paths(&sides, random);
        let mut blockages = vec![Blockage { paths, start: Duration::ZERO, end: length, spares_the_watch }];
        let second_side = ranks_on(&|host| damage == Damage::TwoOutages && host == other_host);
        if damage == Damage::TwoOutages {
            let sides = [second_side.clone(), ranks_on(&|host| host != other_host)];
            // With only two hosts, outages that overlap are one long one.
            let has_third_host = hosts.iter().any(|&host| host != hosts[victim] && host != other_host);
            let start = random.time(length + limit / 4) + if has_third_host { Duration::ZERO } else { length + limit };
            let end = start + short(random);
            blockages.push(Blockage { paths: self::paths(&sides, random), start, end, spares_the_watch });
        }
        let length = blockages.iter().map(|blockage| blockage.end - blockage.start).max().unwrap_or_default();
        let [side, _] = sides;
        Self { blockages, side, second_side, length }
    }

    /// The blockages, if it strikes at `time`.
    pub fn blockages_from(&self, time: Duration) -> Vec<Blockage> {
        let delayed = |it: &Blockage| Blockage { start: it.start + time, end: it.end + time, ..it.clone() };
        self.blockages.iter().map(delayed).collect()
    }
}

/// The paths between two sides: mostly in both directions, and now and then in one.
fn paths([one, other]: &[Vec<usize>; 2], random: &mut Random) -> Vec<(usize, usize)> {
    let pairs = one.iter().flat_map(|&from| other.iter().map(move |&to| [(from, to), (to, from)]));
    let (first, last) = random.pick(&[(0, 1), (0, 1), (0, 0), (1, 1)]);
    pairs.flat_map(|pair| pair[first..=last].to_vec()).collect()
}
