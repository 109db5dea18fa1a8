//! What a seed decides before its run begins.

use std::iter;
use std::time::Duration;

use super::faults::{Faults, NEVER};
use super::messages::Message;
use super::order::Order;
use super::random::Random;
use super::trouble::{Damage, Trouble};
use crate::Algorithm;
use crate::collective::Caller;

/// A job, the network that it runs on, and what goes wrong.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub mishap: Mishap,
    pub victim: usize,
    /// The number of the call in which the mishap strikes. One past the last is the victim's close.
    pub call: usize,
    /// How many steps the victim takes in that call first, if the mishap is sudden and the call lasts that long.
    pub steps: usize,
    pub timeout: Duration,
    pub silence_limit: Duration,
    /// What the network does, if that is the mishap.
    pub trouble: Trouble,
    /// One packet in so many is lost between hosts, if any is.
    pub loss_odds: Option<usize>,
    /// Whether the kernel can cap TCP's back-off.
    pub caps_back_off: bool,
    /// The ranks of which a watch link is reset, and how long after the mishap.
    pub resets: Vec<(Duration, usize)>,
    /// Each rank's host.
    pub hosts: Vec<usize>,
    pub forced: Option<Algorithm>,
    pub reproducible: bool,
    pub slice_bytes: usize,
    pub cache_entries: usize,
    /// The most that a data link holds.
    pub capacity_bytes: usize,
    /// The most that a packet takes, that a step takes, and that a rank computes between calls.
    pub latency: Duration,
    pub step_time: Duration,
    pub computing_time: Duration,
    /// The calls of every rank but the victim, from the forming barrier on.
    pub orders: Vec<Order>,
    pub victims_orders: Vec<Order>,
    pub messages: Vec<Message>,
}

/// What happens to the victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    None,
    /// It is killed, together with this rank, which may be itself.
    Death(usize),
    /// The network drops some of its packets for a while, or for good.
    Network(Damage),
    /// It aborts the group.
    Abort,
    /// Its process is stopped for this long, which is well within the timeout.
    Pause(Duration),
    /// Its process is stopped for much longer than the timeout.
    Freeze,
    /// It makes another call than the rest.
    Mismatch,
    /// It lives on, but makes no more calls.
    Absence,
    /// It closes the group early.
    Leave,
}

impl Scenario {
    pub fn new(random: &mut Random) -> Self {
        let size = if random.one_in(12) { 1 + random.below(17) } else { 2 + random.below(6) };
        let victim = random.below(size);
        let other = (victim + 1 + random.below(size.max(2) - 1)) % size;
        let timeout = Duration::from_secs(12) + random.time(Duration::from_secs(4));
        let mishaps = [
            Mishap::None,
            Mishap::Death(victim),
            Mishap::Death(other),
            Mishap::Network(Damage::Outage),
            Mishap::Network(Damage::Outage),
            Mishap::Network(Damage::TwoOutages),
            Mishap::Network(Damage::Partition),
            Mishap::Network(Damage::Cut(other)),
            Mishap::Network(Damage::BlackHole(other)),
            Mishap::Abort,
            Mishap::Pause(random.time(timeout * 2 / 3)),
            Mishap::Freeze,
            Mishap::Mismatch,
            Mishap::Absence,
            Mishap::Leave,
        ];
        let mishap = if size == 1 || random.one_in(6) { Mishap::None } else { random.pick(&mishaps) };

        let calls = 1 + random.below(4);
        let orders: Vec<_> =
            iter::once(Order::forming(size)).chain((0..calls).map(|_| Order::new(size, random))).collect();
        let host_count = 1 + random.skewed(size - 1);
        let mut scenario = Self {
            mishap,
            victim,
            call: 1 + random.below(calls + usize::from(mishap.is_sudden())),
            steps: random.skewed(60),
            // Where only the timeout can end the wait, a short one saves many probes.
            timeout: if matches!(mishap, Mishap::Freeze | Mishap::Absence) { timeout / 4 } else { timeout },
            silence_limit: Duration::from_secs(2) + random.time(Duration::from_secs(18)) / random.pick(&[1, 3, 20]),
            trouble: Trouble::default(),
            loss_odds: None,
            caps_back_off: !random.one_in(4),
            resets: Vec::new(),
            hosts: (0..size).map(|_| random.below(host_count)).collect(),
            forced: (!random.one_in(4)).then(|| random.pick(Algorithm::ALL)),
            reproducible: random.one_in(10),
            slice_bytes: size * size_of::<u32>() * (1 + random.skewed(60)),
            cache_entries: 1 + random.below(3),
            capacity_bytes: random.pick(&[7, 40, 200, 1000, 100_000]),
            latency: Duration::from_micros(random.pick(&[1, 30, 500])),
            step_time: Duration::from_micros(random.pick(&[1, 30, 500])),
            computing_time: Duration::from_micros(random.pick(&[1, 3000, 400_000])),
            victims_orders: orders.clone(),
            orders,
            messages: Vec::new(),
        };
        scenario.messages = Message::plan(size, calls, scenario.capacity_bytes >= 1000, random);
        let call = scenario.call;
        match mishap {
            Mishap::Mismatch => {
                scenario.victims_orders[call] = scenario.orders[call].distorted(scenario.caller(victim), random);
            }
            Mishap::Absence | Mishap::Leave => scenario.victims_orders.truncate(call),
            Mishap::Network(damage) => scenario.plan_trouble(damage, other, random),
            _ => {}
        }
        // The victim's close would wait for a receive that comes after a call which waits for that close.
        scenario.messages.retain(|it| mishap != Mishap::Leave || it.from != victim || it.posted_at[1] <= call);
        if matches!(mishap, Mishap::None | Mishap::Death(_) | Mishap::Leave) || scenario.must_be_survived() {
            scenario.plan_noise(random);
        }
        scenario
    }

    fn plan_trouble(&mut self, damage: Damage, other: usize, random: &mut Random) {
        if random.one_in(2) {
            self.hosts = (0..self.size()).collect();
        } else if self.hosts[other] == self.hosts[self.victim] {
            self.hosts[other] = self.size();
        }
        if damage != Damage::TwoOutages && random.one_in(4) {
            // The calls' timeout decides, as when Gloo is replaced.
            self.silence_limit = Duration::MAX;
        } else {
            self.timeout = self.silence_limit * 6 + Duration::from_secs(30);
        }
        self.trouble = Trouble::new(damage, self.victim, &self.hosts, self.limit(), random);
        // Without the cap, a data link may stay silent after a heal that the watch knows nothing of.
        self.caps_back_off |= matches!(damage, Damage::BlackHole(_));
    }

    /// Loss and resets, which must never cause an error.
    fn plan_noise(&mut self, random: &mut Random) {
        // Loss draws an outage out, and can make one of its own if the limit is short.
        if self.silence_limit > self.trouble.length + Duration::from_secs(8) && random.one_in(2) {
            self.loss_odds = Some(random.pick(&[10, 20]));
            self.timeout = self.timeout.max(Duration::from_secs(120));
            self.caps_back_off = true;
        }
        if random.one_in(3) {
            let span = self.trouble.length + self.computing_time + self.latency * 20;
            self.resets = (0..=random.below(6)).map(|_| (random.time(span), random.below(self.size()))).collect();
        }
    }

    /// How long silence may last: the silence limit, or the calls' timeout if that is less.
    pub fn limit(&self) -> Duration {
        self.silence_limit.min(self.timeout)
    }

    /// Whether the mishap is a failure of the network that is too short to cause any error.
    pub fn must_be_survived(&self) -> bool {
        // A call's timeout also counts what TCP's back-off adds.
        let margin = Duration::from_secs(2);
        let timeout = if self.caps_back_off { self.timeout.saturating_sub(margin) } else { self.timeout / 2 };
        let limit = self.silence_limit.min(timeout.saturating_sub(margin));
        matches!(self.mishap, Mishap::Network(_)) && self.trouble.length < limit
    }

    /// The network's faults until the mishap strikes.
    pub fn faults(&self) -> Faults {
        let back_off_cap = if self.caps_back_off { Duration::from_secs(1) } else { NEVER };
        Faults { blockages: Vec::new(), loss_odds: None, back_off_cap, hosts: self.hosts.clone() }
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    pub fn caller(&self, rank: usize) -> Caller {
        Caller { rank, size: self.size(), slice_bytes: self.slice_bytes }
    }

    pub fn orders_of(&self, rank: usize) -> &[Order] {
        if rank == self.victim { &self.victims_orders } else { &self.orders }
    }

    /// How long a frozen or absent victim stays so: until every other rank has had time to give up on it.
    pub fn long_time(&self) -> Duration {
        self.timeout * 5
    }
}

impl Mishap {
    /// Whether it can strike in the middle of a call. The others are in the victim's orders.
    pub fn is_sudden(self) -> bool {
        !matches!(self, Self::None | Self::Mismatch | Self::Absence | Self::Leave)
    }
}
