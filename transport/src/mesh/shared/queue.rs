//! A queue of fixed cells with one producer and one consumer, which may be in different processes.
//!
//! The producer fills a cell and then stores its **sequence number**, the count of cells filled so far. The consumer
//! polls that number, so a small frame reaches it in the one cache line. It answers with a **cursor**, the count of
//! cells that it has released. All counts wrap, and neither end trusts what the other wrote.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomic::AtomicU32;

/// One element of a queue. Processors fetch cache lines in pairs, so each cell has a pair to itself.
#[repr(C, align(128))]
pub struct Cell<T> {
    pub sequence: AtomicU32,
    pub contents: T,
}

/// Where a queue is. `CELLS` must be a power of two, so that a count keeps its cell when it wraps.
pub struct Queue<T, const CELLS: u32> {
    cells: *mut Cell<T>,
    cursor: *const AtomicU32,
}

// SAFETY: the memory is meant to be shared, and its contents are only handed out as raw pointers.
unsafe impl<T, const CELLS: u32> Send for Queue<T, CELLS> {}

impl<T, const CELLS: u32> Queue<T, CELLS> {
    /// # Safety
    /// `cells` is the first of `CELLS`. They and `cursor` stay valid for as long as this value is used.
    pub unsafe fn new(cells: *mut Cell<T>, cursor: *const AtomicU32) -> Self {
        const { assert!(CELLS.is_power_of_two()) };
        Self { cells, cursor }
    }

    /// The cell that is filled after `count` others.
    #[inline(always)]
    fn cell(&self, count: u32) -> *mut Cell<T> {
        self.cells.wrapping_add((count % CELLS) as usize)
    }

    #[inline(always)]
    fn sequence(&self, count: u32) -> &AtomicU32 {
        // SAFETY: the promise of `new`.
        unsafe { &(*self.cell(count)).sequence }
    }

    #[inline(always)]
    fn contents(&self, count: u32) -> *mut T {
        // SAFETY: the promise of `new`.
        unsafe { &raw mut (*self.cell(count)).contents }
    }

    #[inline(always)]
    fn cursor(&self) -> &AtomicU32 {
        // SAFETY: the promise of `new`.
        unsafe { &*self.cursor }
    }
}

/// The end that fills cells.
pub struct Producer<T, const CELLS: u32> {
    queue: Queue<T, CELLS>,
    pushed: u32,
    /// The cursor as last seen. Reading it anew is a cache miss, so that waits until the queue seems full.
    seen_cursor: u32,
}

impl<T, const CELLS: u32> Producer<T, CELLS> {
    pub fn new(queue: Queue<T, CELLS>) -> Self {
        Self { queue, pushed: 0, seen_cursor: 0 }
    }

    /// Whether a cell is free.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        if self.pushed.wrapping_sub(self.seen_cursor) < CELLS {
            return true;
        }
        self.seen_cursor = self.queue.cursor().load(Acquire);
        self.pushed.wrapping_sub(self.seen_cursor) < CELLS
    }

    /// Whether [`has_room`](Self::has_room) said no because of a cursor that no correct consumer could have written.
    pub fn is_corrupt(&self) -> bool {
        self.pushed.wrapping_sub(self.seen_cursor) > CELLS
    }

    /// Whether no cell is free.
    pub fn is_full(&self) -> bool {
        self.unreleased() >= CELLS
    }

    /// Whether the consumer is done with the cell of this `sequence` number, and with whatever that pointed to.
    pub fn is_released(&self, sequence: u32) -> bool {
        self.pushed.wrapping_sub(sequence) >= self.unreleased()
    }

    /// Has `fill` write the next cell, hands that to the consumer, and returns its sequence number. Only call it once
    /// [`has_room`](Self::has_room) has said yes.
    #[inline(always)]
    pub fn push(&mut self, fill: impl FnOnce(*mut T)) -> u32 {
        let count = self.pushed;
        let (contents, sequence) = (self.queue.contents(count), self.queue.sequence(count));
        self.pushed = count.wrapping_add(1);
        fill(contents);
        sequence.store(self.pushed, Release);
        self.pushed
    }

    /// The cell that the next push will fill.
    #[inline(always)]
    pub fn next_cell(&self) -> *const Cell<T> {
        self.queue.cell(self.pushed)
    }

    /// Leaves an unused queue as it would be after `count` cells had passed through it.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn skip(&mut self, count: u32) {
        (self.pushed, self.seen_cursor) = (count, count);
        for earlier in (1..=CELLS).map(|back| count.wrapping_sub(back)) {
            self.queue.sequence(earlier).store(earlier.wrapping_add(1), Release);
        }
    }

    fn unreleased(&self) -> u32 {
        self.pushed.wrapping_sub(self.queue.cursor().load(Acquire))
    }
}

/// The end that reads cells.
pub struct Consumer<T, const CELLS: u32> {
    queue: Queue<T, CELLS>,
    popped: u32,
    /// For each cell that is popped but still in use, how many came before it. The cursor stops at the first.
    held: VecDeque<u32>,
}

impl<T, const CELLS: u32> Consumer<T, CELLS> {
    pub fn new(queue: Queue<T, CELLS>) -> Self {
        Self { queue, popped: 0, held: VecDeque::new() }
    }

    /// The sequence number of the cell that is to be read next.
    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        self.popped.wrapping_add(1)
    }

    /// The contents of that cell, once it is filled.
    #[inline(always)]
    pub fn front(&self) -> Option<*const T> {
        let is_filled = self.queue.sequence(self.popped).load(Acquire) == self.sequence();
        is_filled.then(|| self.queue.contents(self.popped).cast_const())
    }

    /// Waits for that cell to be filled, using up `spins`.
    #[inline(always)]
    pub fn spin(&self, spins: &mut u32) {
        let sequence = self.queue.sequence(self.popped);
        while *spins > 0 && sequence.load(Relaxed) != self.sequence() {
            *spins -= 1;
            std::hint::spin_loop();
        }
    }

    /// That cell, whether or not it is filled.
    #[inline(always)]
    pub fn next_cell(&self) -> *const Cell<T> {
        self.queue.cell(self.popped)
    }

    /// Releases that cell, and moves on to the next.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.popped = self.popped.wrapping_add(1);
        self.publish();
    }

    /// Moves on to the next cell, but releases neither this one nor any later until [`give_back`](Self::give_back).
    pub fn hold(&mut self) {
        self.held.push_back(self.popped);
        self.popped = self.popped.wrapping_add(1);
    }

    /// Ends the oldest [`hold`](Self::hold).
    pub fn give_back(&mut self) {
        self.held.pop_front();
        self.publish();
    }

    /// Leaves an unused queue as it would be after `count` cells had passed through it.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn skip(&mut self, count: u32) {
        self.popped = count;
        self.publish();
    }

    #[inline(always)]
    fn publish(&self) {
        self.queue.cursor().store(*self.held.front().unwrap_or(&self.popped), Release);
    }
}
