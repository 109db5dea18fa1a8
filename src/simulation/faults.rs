//! What the network does to packets: outages, loss, and the times at which TCP then tries again.

use std::time::Duration;

use super::random::Random;

/// A time that no run reaches.
pub const NEVER: Duration = Duration::from_secs(1_000_000);
/// TCP's first pause before it repeats a packet. Each later one is twice as long, up to a cap.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// How often the kernel asks after a quiet link of the watch, and repeats the first packet of a dial.
pub const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// A time in which the packets from some ranks to others are dropped.
#[derive(Clone, Debug)]
pub struct Blockage {
    /// Each as sender and receiver.
    pub paths: Vec<(usize, usize)>,
    pub start: Duration,
    pub end: Duration,
    /// Whether the watch's packets get through.
    pub spares_the_watch: bool,
}

/// The fate of every packet, past and future.
pub struct Faults {
    pub blockages: Vec<Blockage>,
    /// One packet in so many is lost between hosts, if any is.
    pub loss_odds: Option<usize>,
    /// The longest pause between tries on a data link.
    pub back_off_cap: Duration,
    pub hosts: Vec<usize>,
}

impl Faults {
    /// When a packet that is first sent on `path` at `time` gets through.
    pub fn crossing_time(
        &self,
        path: (usize, usize),
        is_watch: bool,
        mut time: Duration,
        random: &mut Random,
    ) -> Duration {
        let (mut pause, cap) = (FIRST_PAUSE, if is_watch { NEVER } else { self.back_off_cap });
        while time < NEVER && self.drops(path, is_watch, time, random) {
            time = if self.blocking(path, is_watch, time).any(|it| it.end >= NEVER) { NEVER } else { time + pause };
            pause = cap.min(pause * 2);
        }
        time
    }

    /// When a packet on a data link that was first sent at `time` was last repeated, up to `now`.
    pub fn last_try(&self, mut time: Duration, now: Duration) -> Duration {
        let mut pause = FIRST_PAUSE;
        while time + pause <= now {
            (time, pause) = (time + pause, self.back_off_cap.min(pause * 2));
        }
        time
    }

    /// When the far end of `path` last answered, if a watch link that was made at `made` has been blocked since.
    pub fn blocked_since(&self, path: (usize, usize), made: Duration, now: Duration) -> Option<Duration> {
        let blockages = self.blocking(path, true, now).chain(self.blocking((path.1, path.0), true, now));
        blockages.map(|blockage| blockage.start.max(made)).min()
    }

    /// Whether a packet that is sent on `path` at `time` is dropped.
    pub fn drops(&self, path: (usize, usize), is_watch: bool, time: Duration, random: &mut Random) -> bool {
        let is_between_hosts = self.hosts[path.0] != self.hosts[path.1];
        self.blocking(path, is_watch, time).next().is_some()
            || is_between_hosts && self.loss_odds.is_some_and(|odds| random.one_in(odds))
    }

    /// When one end of a watch link on `path`, which is made at `made`, has heard nothing for `timeout`.
    pub fn silence(
        &self,
        path: (usize, usize),
        made: Duration,
        timeout: Duration,
        random: &mut Random,
    ) -> Option<Duration> {
        let either_way = |it: &&Blockage| it.paths.contains(&path) || it.paths.contains(&(path.1, path.0));
        let blockages = self.blockages.iter().filter(|it| !it.spares_the_watch && it.end > made).filter(either_way);
        let timeouts = blockages.filter_map(|blockage| {
            let last_heard = blockage.start.saturating_sub(random.time(KEEP_ALIVE)).max(made);
            // The kernel's timers are coarse.
            let due = last_heard + timeout + random.time(timeout / 16);
            (due < blockage.end + random.time(KEEP_ALIVE)).then_some(due)
        });
        timeouts.min()
    }

    fn blocking(&self, path: (usize, usize), is_watch: bool, time: Duration) -> impl Iterator<Item = &Blockage> {
        self.blockages.iter().filter(move |blockage| {
            (blockage.start..blockage.end).contains(&time)
                && !(is_watch && blockage.spares_the_watch)
                && blockage.paths.contains(&path)
        })
    }
}
