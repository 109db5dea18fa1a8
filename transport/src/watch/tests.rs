//! One rank's watch, with its peers played by the test.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::message::{Stage, Subject};
use super::times::{CENSUS_PATIENCE, REFUSAL_GRACE};
use super::*;
use crate::fault::Fault;
use crate::membership::Membership;

const LIMIT: Duration = Duration::from_secs(20);

/// Rank 0 of six, in the barrier that forms the group. Rank 3 is not its neighbour.
struct Rank {
    watch: Watch,
    group: Arc<Membership>,
    /// The peers that have been dialled and not answered.
    dialled: Vec<usize>,
    now: Instant,
}

impl Rank {
    fn forming() -> Self {
        let group = Arc::new(Membership::new(0, (0..6).collect(), 0, 0, Box::new(|| {})).unwrap());
        let mut watch = Watch::new(0, 0..6, LIMIT);
        watch.enter(group.clone(), Instant::now());
        group.journal().begin([0; 2]);
        Self { watch, group, dialled: Vec::new(), now: Instant::now() }
    }

    fn in_first_call() -> Self {
        let rank = Self::forming();
        rank.next_call();
        rank
    }

    fn next_call(&self) {
        self.group.journal().finish();
        self.group.journal().begin([0; 2]);
    }

    fn report(&mut self, report: Report) {
        self.watch.report(&self.group, report, self.now);
        self.wait(Duration::ZERO);
    }

    /// Opens links to all neighbours.
    fn linked() -> Self {
        let mut rank = Self::in_first_call();
        [1, 2, 4, 5].into_iter().for_each(|peer| rank.link(peer));
        rank
    }

    fn link(&mut self, peer: usize) {
        self.watch.link_opened(peer, self.now);
        self.hear(peer, Message::Departed(Vec::new()));
        self.dialled.retain(|&dialled| dialled != peer);
    }

    fn hear(&mut self, peer: usize, message: Message) {
        self.watch.receive(peer, message, self.now);
        self.wait(Duration::ZERO);
    }

    fn lose(&mut self, peer: usize, loss: Loss) {
        self.watch.link_lost(peer, loss, "lost", self.now);
        self.wait(Duration::ZERO);
    }

    /// Lets `time` pass, in which every dial fails for want of an answer.
    fn dial_in_vain(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            std::mem::take(&mut self.dialled)
                .into_iter()
                .for_each(|peer| self.lose(peer, Loss::Silent(Duration::ZERO)));
            self.wait(Duration::from_millis(50));
        }
    }

    fn departed(&self) -> Vec<usize> {
        (0..6).filter(|&rank| self.watch.has_departed(rank)).collect()
    }

    /// Lets time pass. Rank 3 refuses connections, and the others never answer.
    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.watch.tick(self.now);
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(3) => self.watch.link_lost(3, Loss::Refused, "refused", self.now),
                Action::Dial(peer) => self.dialled.push(peer),
                Action::Fail(group, fault) => group.fail(fault),
                _ => {}
            }
        }
    }
}

#[test]
fn a_call_can_time_out_while_the_census_of_the_one_before_is_open() {
    let mut rank = Rank::in_first_call();
    rank.report(Report::TimedOut(Duration::ZERO, vec![1]));
    rank.next_call();
    rank.report(Report::TimedOut(Duration::ZERO, vec![1]));
    rank.wait(CENSUS_PATIENCE);
    assert!(matches!(rank.group.fault(), Some(Fault::Timeout { number: 2, .. })));
}

#[test]
fn a_timeout_does_not_list_a_rank_whose_goodbye_was_lost() {
    let mut rank = Rank::in_first_call();
    rank.report(Report::TimedOut(Duration::ZERO, vec![1]));
    (0..2).for_each(|_| rank.wait(CENSUS_PATIENCE / 2));
    let Some(Fault::Timeout { absent, .. }) = rank.group.fault() else { panic!("no timeout") };
    assert_eq!(absent.iter().map(|&(rank, _)| rank).collect::<Vec<_>>(), [1, 2, 4, 5]);
}

#[test]
fn a_rank_that_is_gone_without_a_word_fails_only_a_call_that_needs_it() {
    for (has_finished, fault) in [(false, Some(Fault::Refused { rank: 3 })), (true, None)] {
        let mut rank = Rank::in_first_call();
        if has_finished {
            rank.group.journal().finish();
        }
        (0..2).for_each(|_| rank.report(Report::Stalled(vec![3])));
        rank.wait(REFUSAL_GRACE);
        assert_eq!((rank.group.fault(), rank.group.progress(3) == 2), (fault, has_finished));
    }
}

fn suspicion(rank: usize, witness: usize, stage: Stage) -> Message {
    Message::Suspicions(vec![Suspicion { rank, witness, subject: Subject::Host, serial: 0, stage }])
}

#[test]
fn silence_at_the_start_is_a_matter_of_settings_only_if_no_link_was_made() {
    let unreachable = Fault::Unreachable { from: 0, to: 1, reason: "lost".into() };
    for (was_made, fault) in [(false, Some(unreachable)), (true, None)] {
        let mut rank = Rank::forming();
        [2, 4].into_iter().chain(was_made.then_some(1)).for_each(|peer| rank.link(peer));
        rank.dialled.clear();
        rank.lose(1, Loss::Silent(Duration::ZERO));
        rank.dial_in_vain(LIMIT / 2);
        assert_eq!(rank.group.fault(), fault);
    }
}

#[test]
fn a_link_that_cannot_be_made_waits_for_the_verdict_of_a_rank_that_had_one() {
    let unreachable = Fault::Unreachable { from: 0, to: 1, reason: "lost".into() };
    let dead = Message::Departed(vec![(1, Departure::Silent)]);
    for (news, fault) in [(dead, Fault::Silent { rank: 1 }), (suspicion(1, 2, Stage::Alive), unreachable)] {
        let mut rank = Rank::forming();
        [2, 4].into_iter().for_each(|peer| rank.link(peer));
        rank.hear(2, suspicion(1, 2, Stage::Silent));
        rank.dial_in_vain(LIMIT);
        assert_eq!(rank.group.fault(), None);
        rank.hear(2, news);
        rank.dial_in_vain(LIMIT / 2);
        assert_eq!(rank.group.fault(), Some(fault));
    }
}

#[test]
fn a_closed_link_is_a_death_only_if_a_new_one_cannot_be_made() {
    let died = Some(Fault::Died { rank: 1 });
    let [mut refused, mut unanswered, mut answered] = [(); 3].map(|()| Rank::linked());
    [&mut refused, &mut unanswered, &mut answered].into_iter().for_each(|rank| rank.lose(1, Loss::Closed));
    refused.lose(1, Loss::Refused);
    answered.link(1);
    assert_eq!(refused.group.fault(), died);
    [&mut unanswered, &mut answered].into_iter().for_each(|rank| rank.wait(2 * REFUSAL_GRACE));
    assert_eq!((unanswered.group.fault(), answered.group.fault()), (died, None));
}

#[test]
fn a_rank_may_refute_a_refusal() {
    for (objects, departed) in [(false, vec![1]), (true, Vec::new())] {
        let mut rank = Rank::linked();
        rank.lose(1, Loss::Reset);
        rank.wait(REFUSAL_GRACE);
        rank.lose(1, Loss::Refused);
        if objects {
            rank.hear(2, suspicion(1, 0, Stage::Alive));
        }
        rank.wait(REFUSAL_GRACE);
        assert_eq!(rank.departed(), departed);
    }
}

#[test]
fn a_rank_that_was_stopped_past_the_limit_dials_once_more_before_it_blames() {
    let mut rank = Rank::linked();
    rank.lose(1, Loss::Silent(Duration::MAX));
    rank.wait(10 * LIMIT);
    rank.watch.host_answered(1, rank.now);
    rank.wait(10 * LIMIT);
    assert_eq!((rank.group.fault(), rank.watch.suspected(rank.now)), (None, Vec::new()));
}

#[test]
fn a_rank_that_is_cut_off_gives_up_on_all_others_at_once() {
    let mut rank = Rank::linked();
    [1, 2, 4, 5].into_iter().for_each(|peer| rank.lose(peer, Loss::Silent(Duration::ZERO)));
    while rank.departed().is_empty() {
        rank.dial_in_vain(Duration::from_millis(1));
    }
    assert_eq!(rank.departed(), [1, 2, 3, 4, 5]);
}

#[test]
fn a_rank_that_finds_itself_listed_gives_up_on_the_side_that_listed_it() {
    let mut rank = Rank::linked();
    rank.hear(5, Message::Departed([0, 1, 2, 3].map(|listed| (listed, Departure::Silent)).into()));
    assert_eq!((rank.departed(), rank.group.fault()), (vec![4, 5], Some(Fault::Split { rank: 5 })));
}

#[test]
fn a_black_hole_after_an_outage_counts_from_the_first_try_after_the_heal() {
    for keeps_trying in [false, true] {
        let mut rank = Rank::linked();
        let since = rank.now;
        rank.lose(1, Loss::Silent(Duration::ZERO));
        rank.dial_in_vain(LIMIT - Duration::from_secs(2));
        let mut last_try = rank.now;
        rank.link(1);
        for _ in 0..LIMIT.as_secs() + 3 {
            rank.wait(Duration::from_secs(1));
            last_try = if keeps_trying { rank.now } else { last_try };
            rank.watch.set_stuck_links(&[StuckLink { group: rank.group.id, peer: 1, since, last_try }], rank.now);
        }
        rank.wait(Duration::ZERO);
        assert_eq!(rank.group.fault(), keeps_trying.then_some(Fault::BlackHole { from: 0, to: 1 }));
    }
}

#[test]
fn a_rank_that_leaves_in_an_outage_stays_for_the_handshake_after_the_heal() {
    let mut rank = Rank::linked();
    rank.lose(1, Loss::Silent(Duration::ZERO));
    rank.watch.say_goodbye(rank.now);
    rank.dial_in_vain(LIMIT / 4);
    rank.wait(Duration::from_secs(1));
    rank.watch.host_answered(1, rank.now);
    assert!(!rank.watch.may_exit(true, rank.now));
    rank.link(1);
    assert!(rank.watch.may_exit(true, rank.now));
}

#[test]
fn a_new_neighbour_hears_of_the_first_leaver_before_those_that_followed() {
    let mut rank = Rank::in_first_call();
    rank.link(1);
    for leaver in [5, 4] {
        rank.hear(1, Message::Closed { origin: None, group: rank.group.id, rank: leaver, last: None });
    }
    rank.watch.link_opened(2, rank.now);
    let leavers = std::iter::from_fn(|| rank.watch.next_action()).filter_map(|action| match action {
        Action::Send(_, Message::Closed { rank, .. }) => Some(rank),
        _ => None,
    });
    assert_eq!(Vec::from_iter(leavers), [5, 4]);
}

#[test]
fn a_data_link_may_stay_quiet_after_a_heal_for_as_long_as_it_was_stuck_before() {
    let mut rank = Rank::linked();
    let since = rank.now;
    rank.wait(LIMIT / 2);
    let last_try = rank.now;
    rank.lose(1, Loss::Silent(Duration::ZERO));
    rank.link(1);
    rank.wait(LIMIT / 2);
    rank.watch.set_stuck_links(&[StuckLink { group: rank.group.id, peer: 1, since, last_try }], rank.now);
    assert!(!rank.watch.suspicions.is_any_open());
}
