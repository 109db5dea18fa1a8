//! Model-checks the hand-over of a group's engine between its callers and the progress thread.
//!
//! It runs the real `Handover` and `Wakeup` on shuttle's primitives, under seeded schedules. Nobody here polls or has a
//! timeout, so a lost wakeup shows as a deadlock. All their atomics are sequentially consistent, as shuttle's are.

#[allow(dead_code, reason = "`queued` is only for reports")]
#[path = "../src/progress/handover.rs"]
mod handover;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use shuttle::scheduler::RandomScheduler;
use shuttle::sync::mpsc::{Receiver, Sender, channel};
use shuttle::{Config, FailurePersistence, Runner, thread};

use self::handover::{Handover, Wakeup};
use self::sync::AtomicBool;

const SCHEDULES: usize = 5000;

mod sync {
    pub use shuttle::sync::MutexGuard;
    pub use shuttle::sync::atomic::{AtomicBool, AtomicUsize};

    /// Shuttle's mutex, with the signatures of parking_lot's.
    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }
}

/// The calls that have run, in order, or `None` once the group is closed.
type Engine = Option<Vec<u8>>;
/// A name, and whom to tell when it has run.
type Call = (u8, Sender<()>);

struct Group {
    handover: Handover<Engine, Call>,
    is_closed: AtomicBool,
}

impl Group {
    fn start(&self, name: u8) -> Option<Receiver<()>> {
        let (done, completion) = channel();
        let check_open = || if self.is_closed.load(SeqCst) { Err(()) } else { Ok(()) };
        self.handover.submit((name, done), check_open).ok().map(|()| completion)
    }

    fn run(&self, name: u8) {
        let mut turn = self.handover.try_turn().unwrap_or_else(|| self.handover.contend(|engine| Some(engine.lock())));
        let log = turn.engine().unwrap().as_mut().unwrap();
        (0..self.handover.outstanding()).for_each(|_| _ = self.finish_next(log));
        log.push(name);
    }

    /// A wait that tries once for the engine and then leaves the call to whoever else will run it.
    fn wait_without_helping(&self, completion: Receiver<()>) {
        drop(self.handover.contend(|engine| engine.try_lock()));
        completion.recv().unwrap();
    }

    fn close(&self) -> Vec<u8> {
        self.is_closed.store(true, SeqCst);
        let mut turn = self.handover.contend(|engine| Some(engine.lock()));
        let mut log = turn.engine().unwrap().take().unwrap();
        while self.handover.outstanding() > 0 {
            self.finish_next(&mut log);
            thread::yield_now();
        }
        log
    }

    fn finish_next(&self, log: &mut Vec<u8>) -> bool {
        let Some((name, done)) = self.handover.next() else { return false };
        log.push(name);
        self.handover.finish();
        let _ = done.send(());
        true
    }

    /// The progress thread. `signals` gives false when it is to stop.
    fn serve(&self, wakeup: &Wakeup, signals: &Receiver<bool>, arms: bool) {
        let mut may_sleep = true;
        loop {
            wakeup.set_armed(may_sleep && arms);
            let mut guard = self.handover.try_in_background();
            let moved = guard.as_mut().and_then(|guard| guard.as_mut()).is_some_and(|log| self.finish_next(log));
            drop(guard);
            if may_sleep && !moved && !signals.recv().unwrap() {
                return;
            }
            may_sleep = !may_sleep && !moved;
        }
    }
}

/// Runs `scenario` beside a progress thread, which `arms` its wakeup as it should or else does not.
fn check(arms: bool, scenario: fn(Arc<Group>)) {
    let mut config = Config::new();
    config.failure_persistence = FailurePersistence::None;
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config).run(move || {
        let (stop, signals) = channel();
        let signal = stop.clone();
        let wakeup = Arc::new(Wakeup::new(move || _ = signal.send(true)));
        let handover = Handover::new(Some(Vec::new()), wakeup.clone());
        let group = Arc::new(Group { handover, is_closed: AtomicBool::new(false) });
        let served = group.clone();
        let worker = thread::spawn(move || served.serve(&wakeup, &signals, arms));
        scenario(group);
        stop.send(false).unwrap();
        worker.join().unwrap();
    });
}

fn start_beside_a_blocking_call(group: Arc<Group>) {
    let other = group.clone();
    let blocking = thread::spawn(move || other.run(9));
    let (first, second) = (group.start(1).unwrap(), group.start(2).unwrap());
    first.recv().unwrap();
    group.wait_without_helping(second);
    blocking.join().unwrap();
}

#[test]
fn a_started_call_always_gets_a_thread() {
    check(true, start_beside_a_blocking_call);
}

/// Here no other caller wakes the progress thread by the way.
#[test]
fn a_lone_started_call_gets_a_thread() {
    check(true, |group| group.start(1).unwrap().recv().unwrap());
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_check_finds_a_lost_wakeup() {
    check(false, start_beside_a_blocking_call);
}

#[test]
fn one_threads_calls_run_in_the_order_it_made_them() {
    check(true, |group| {
        let other = group.clone();
        let noise = thread::spawn(move || other.start(9).unwrap().recv().unwrap());
        let _started = (group.start(1), group.start(2));
        group.run(3);
        noise.join().unwrap();
        assert_eq!(Vec::from_iter(group.close().into_iter().filter(|&name| name != 9)), [1, 2, 3]);
    });
}

#[test]
fn a_call_that_races_a_close_is_refused_or_run() {
    check(true, |group| {
        let other = group.clone();
        let starter = thread::spawn(move || other.start(1).is_some());
        let log = group.close();
        assert_eq!(log == [1], starter.join().unwrap());
    });
}
