//! Runs the real queue and signals of shared memory under loom, which tries every interleaving of two or three threads
//! and every value that the memory model lets a load see. It reports a payload that is read and written without order
//! between the two, and threads that all sleep.

// The two files are compiled here a second time, and find loom's atomics in place of the standard ones.
#[allow(dead_code)]
#[path = "../src/mesh/shared/queue.rs"]
mod queue;
#[allow(dead_code)]
#[path = "../src/mesh/shared/signals.rs"]
mod signals;

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::{Notify, atomic};
use loom::thread;

use self::queue::{Cell, Consumer, Producer, Queue};
use self::signals::{CopyRequest, SleepFlag};

/// Few enough that three frames reuse a cell.
const CELLS: u32 = 2;

/// Memory that both ends reach, on which loom checks every access.
#[derive(Default)]
struct Data(UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and fails the test on accesses that would race.
unsafe impl Sync for Data {}

impl Data {
    fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// A queue, and a place outside it such as a payload has in the arena.
struct Memory {
    cells: [Cell<Data>; CELLS as usize],
    cursor: atomic::AtomicU32,
    payload: Data,
}

struct Sender(Producer<Data, CELLS>, Arc<Memory>);
struct Reader(Consumer<Data, CELLS>, Arc<Memory>);

/// The two ends of a queue through which `count` cells have passed.
fn ends(count: u32) -> (Sender, Reader) {
    let cells = std::array::from_fn(|_| Cell { sequence: Default::default(), contents: Data::default() });
    let memory = Arc::new(Memory { cells, cursor: Default::default(), payload: Data::default() });
    // SAFETY: each end keeps the memory.
    let queue = || unsafe { Queue::new(memory.cells.as_ptr().cast_mut(), &memory.cursor) };
    let (mut producer, mut consumer) = (Producer::new(queue()), Consumer::new(queue()));
    producer.skip(count);
    consumer.skip(count);
    (Sender(producer, memory.clone()), Reader(consumer, memory))
}

fn spin_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::yield_now();
    }
}

impl Sender {
    fn send(&mut self, value: u32) -> u32 {
        spin_until(|| self.0.has_room());
        // SAFETY: the pointer is to a cell.
        self.0.push(|data| unsafe { &*data }.set(value))
    }
}

impl Reader {
    fn peek(&self) -> u32 {
        spin_until(|| self.0.front().is_some());
        // SAFETY: the pointer is to a cell.
        unsafe { &*self.0.front().unwrap() }.get()
    }
}

/// A rank's flag, and the socket through which it is woken.
#[derive(Default)]
struct Sleeper {
    flag: SleepFlag,
    socket: Notify,
}

impl Sleeper {
    fn sleep_until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.flag.arm();
            if !condition() {
                self.socket.wait();
            }
            self.flag.disarm();
        }
    }

    fn wake(&self) {
        SleepFlag::fence();
        if self.flag.take() {
            self.socket.notify();
        }
    }
}

#[test]
fn frames_arrive_whole_and_in_order_as_cells_are_reused_and_the_counts_wrap() {
    loom::model(|| {
        let (mut sender, mut reader) = ends(u32::MAX - 1);
        let sending = thread::spawn(move || (1..=3).for_each(|value| _ = sender.send(value)));
        for value in 1..=3 {
            assert_eq!(reader.peek(), value);
            reader.0.pop();
        }
        sending.join().unwrap();
    });
}

#[test]
fn a_payload_is_reused_only_once_it_is_released() {
    for is_held in [false, true] {
        loom::model(move || {
            let (mut sender, mut reader) = ends(u32::MAX);
            let sending = thread::spawn(move || {
                sender.1.payload.set(7);
                let sequence = sender.send(1);
                sender.send(2);
                spin_until(|| sender.0.is_released(sequence));
                sender.1.payload.set(0);
            });
            reader.peek();
            if is_held {
                // Releasing a later frame must not release this one.
                reader.0.hold();
                reader.peek();
                reader.0.pop();
            }
            assert_eq!(reader.1.payload.get(), 7);
            if is_held {
                reader.0.give_back()
            } else {
                reader.0.pop()
            }
            sending.join().unwrap();
        });
    }
}

#[test]
fn a_sleeping_reader_is_woken_by_a_frame() {
    loom::model(|| {
        let ((mut sender, reader), sleeper) = (ends(0), Arc::new(Sleeper::default()));
        let peer = sleeper.clone();
        let sending = thread::spawn(move || {
            sender.send(1);
            peer.wake();
        });
        sleeper.sleep_until(|| reader.0.front().is_some());
        sending.join().unwrap();
    });
}

#[test]
fn a_sleeping_sender_is_woken_by_room() {
    loom::model(|| {
        let ((mut sender, mut reader), sleeper) = (ends(0), Arc::new(Sleeper::default()));
        (0..CELLS).for_each(|value| _ = sender.send(value));
        let peer = sleeper.clone();
        let reading = thread::spawn(move || {
            reader.peek();
            reader.0.pop();
            peer.wake();
        });
        sleeper.sleep_until(|| sender.0.has_room());
        sender.send(9);
        reading.join().unwrap();
    });
}

#[test]
fn copies_take_turns_in_the_spare_place() {
    const SEQUENCES: [u32; 2] = [0, 1];
    loom::model(|| {
        let shared = Arc::new((CopyRequest::default(), Data::default()));
        let senders = shared.clone();
        let sending = thread::spawn(move || {
            let (request, spare) = &*senders;
            for sequence in SEQUENCES {
                spin_until(|| request.is_open(sequence));
                spare.set(100 + sequence);
                request.answer(sequence);
            }
        });
        let (request, spare) = &*shared;
        for sequence in SEQUENCES {
            assert!(request.ask(sequence));
            spin_until(|| request.is_answered(sequence));
            assert_eq!(spare.get(), 100 + sequence);
        }
        sending.join().unwrap();
    });
}
