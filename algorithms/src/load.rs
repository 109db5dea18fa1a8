//! What an algorithm asks of its busiest rank, in closed form.

/// The work of one form on a team of some size. Volumes are multiples of the vector's size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    pub rounds: usize,
    /// Frames for each segment, in the busier direction.
    pub frames: usize,
    /// The volume through its sockets, in the busier direction.
    pub moved: f64,
    /// The volume that it would copy into and out of shared memory instead.
    pub copied: f64,
    /// The volume that it reduces.
    pub reduced: f64,
    /// How many ranks it talks to.
    pub peers: usize,
    /// How many connections share its traffic.
    pub streams: usize,
    /// The average rank's work, as a fraction of this.
    pub activity: f64,
    pub flow: Flow,
}

/// How one wave of segments, those that are in flight together, follows another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Every rank waits for answers, so each wave pays the latency of every round.
    Lockstep,
    /// Data flows one way, so latency is paid once. The last wave still has `stages` to pass when the busiest
    /// rank is done with it.
    Pipeline { stages: usize },
}

impl Load {
    /// Every rank sends and receives one frame in each of `rounds`, `moved` in all.
    pub fn exchange(rounds: usize, moved: f64, peers: usize) -> Self {
        Self {
            rounds,
            frames: rounds,
            moved,
            copied: 2.0 * moved,
            reduced: 0.0,
            peers,
            streams: peers.div_ceil(2),
            activity: 1.0,
            flow: Flow::Lockstep,
        }
    }

    /// The same traffic, reduced as it arrives.
    pub fn reducing(self) -> Self {
        Self { reduced: self.moved, ..self }
    }

    /// This phase, and then another among the same peers.
    pub fn then(self, next: Self) -> Self {
        Self {
            rounds: self.rounds + next.rounds,
            frames: self.frames + next.frames,
            moved: self.moved + next.moved,
            copied: self.copied + next.copied,
            reduced: self.reduced + next.reduced,
            peers: self.peers.max(next.peers),
            streams: self.streams.max(next.streams),
            activity: (self.activity + next.activity) / 2.0,
            flow: Flow::Lockstep,
        }
    }
}

/// The fraction of a vector that is not a member's own share.
pub(crate) fn foreign(size: usize) -> f64 {
    (size - 1) as f64 / size as f64
}

/// ⌈log₂ size⌉.
pub(crate) fn ceil_log2(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}
