//! One rank's watch, with its peers played by the test.

use super::inquiries::CENSUS_PATIENCE;
use super::outages::REFUSAL_GRACE;
use super::*;

const LIMIT: Duration = Duration::from_secs(20);

/// Rank 0 of six, in the barrier that forms the group. Rank 3 is not its neighbour.
struct Rank {
    watch: Watch,
    group: Arc<Membership>,
    now: Instant,
}

impl Rank {
    fn forming() -> Self {
        let group = Arc::new(Membership::new(0, (0..6).collect(), 0, 0, Box::new(|| {})).unwrap());
        let mut watch = Watch::new(0, 0..6, LIMIT);
        watch.enter(group.clone(), Instant::now());
        group.journal().begin([0; 2]);
        Self { watch, group, now: Instant::now() }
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

    /// Lets time pass. Rank 3 refuses connections, and the others never answer.
    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.watch.tick(self.now);
        while let Some(action) = self.watch.next_action() {
            match action {
                Action::Dial(3) => self.watch.link_lost(3, Loss::Refused, "refused", self.now),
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
