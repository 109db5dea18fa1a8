//! The collectives that return when they are done.

use std::time::Duration;

use allhands_algorithms::Collective;

use crate::buffer::Writable;
use crate::collective::Call;
use crate::{Buffer, BufferMut, Group, Reduction, Result};

/// Collectives. Counts are in elements. An input is never changed, and after an error an output's contents are
/// unspecified.
impl Group {
    /// Replaces `buffer` on every rank with the reduction of all ranks' buffers. Every rank gets the same bits.
    ///
    /// ```
    /// # use allhands::Op;
    /// allhands::testing::run(3, |group| {
    ///     let mut values = [group.rank() as f32, 1.0];
    ///     group.all_reduce(&mut values, Op::Sum).unwrap();
    ///     assert_eq!(values, [3.0, 3.0]);
    /// });
    /// ```
    #[inline]
    pub fn all_reduce(&self, buffer: &mut (impl BufferMut + ?Sized), op: impl Into<Reduction>) -> Result<()> {
        let view = buffer.view_mut();
        self.run(self.caller().all_reduce_or_scan(Collective::AllReduce, view.clone(), view, op.into()))
    }

    /// As [`all_reduce`](Self::all_reduce), from `input` into an `output` of the same length.
    pub fn all_reduce_into(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(self.caller().all_reduce_or_scan(Collective::AllReduce, input.view(), output.view_mut(), op.into()))
    }

    /// As [`all_reduce`](Self::all_reduce) on each of `buffers`, in one pass and with no packing.
    pub fn all_reduce_coalesced(&self, buffers: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
        self.run(self.caller().all_reduce_coalesced(buffers.iter_mut().map(Writable::view_mut).collect(), op.into()))
    }

    /// Copies the `buffer` of `root` to every other rank's.
    pub fn broadcast(&self, buffer: &mut (impl BufferMut + ?Sized), root: usize) -> Result<()> {
        self.run(self.caller().broadcast(buffer.view_mut(), root))
    }

    /// Replaces the `buffer` of `root` with the reduction of all ranks' buffers. The others' stay as they are.
    pub fn reduce(&self, buffer: &mut (impl BufferMut + ?Sized), op: impl Into<Reduction>, root: usize) -> Result<()> {
        let view = buffer.view_mut();
        self.run(self.caller().reduce(view.clone(), view, op.into(), root))
    }

    /// As [`reduce`](Self::reduce), from `input` into an `output` that only `root` looks at.
    pub fn reduce_into(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        op: impl Into<Reduction>,
        root: usize,
    ) -> Result<()> {
        self.run(self.caller().reduce(input.view(), output.view_mut(), op.into(), root))
    }

    /// Replaces `buffer` on rank r with the reduction of the buffers of ranks 0 to r. [`Op::Avg`](crate::Op::Avg) is
    /// refused.
    pub fn scan(&self, buffer: &mut (impl BufferMut + ?Sized), op: impl Into<Reduction>) -> Result<()> {
        let view = buffer.view_mut();
        self.run(self.caller().all_reduce_or_scan(Collective::Scan, view.clone(), view, op.into()))
    }

    /// Fills `output` on every rank with all ranks' `input`, in rank order.
    pub fn all_gather(&self, input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        self.run(self.caller().all_gather_or_reduce_scatter(input.view(), output.view_mut(), None, None))
    }

    /// As [`all_gather`](Self::all_gather), where rank r gives `counts[r]` elements. All ranks pass the same counts.
    pub fn all_gather_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        self.run(self.caller().all_gather_or_reduce_scatter(input.view(), output.view_mut(), Some(counts), None))
    }

    /// Reduces all ranks' `input`, and leaves block r of the result in the `output` of rank r.
    pub fn reduce_scatter(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(self.caller().all_gather_or_reduce_scatter(input.view(), output.view_mut(), None, Some(op.into())))
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), where rank r gets `counts[r]` elements. All ranks pass the same
    /// counts.
    pub fn reduce_scatter_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(self.caller().all_gather_or_reduce_scatter(
            input.view(),
            output.view_mut(),
            Some(counts),
            Some(op.into()),
        ))
    }

    /// Fills the `output` of `root` with all ranks' `input`, in rank order. The others' `output` is ignored.
    pub fn gather(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(self.caller().gather_or_scatter(Collective::Gather, input.view(), output.view_mut(), None, root))
    }

    /// As [`gather`](Self::gather), where rank r gives `counts[r]` elements. Only `root` looks at `counts`.
    pub fn gather_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.run(self.caller().gather_or_scatter(
            Collective::Gather,
            input.view(),
            output.view_mut(),
            Some(counts),
            root,
        ))
    }

    /// Copies block r of the `input` of `root` to the `output` of rank r. The others' `input` is ignored.
    pub fn scatter(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(self.caller().gather_or_scatter(Collective::Scatter, output.view_mut(), input.view(), None, root))
    }

    /// As [`scatter`](Self::scatter), where rank r gets `counts[r]` elements. Only `root` looks at `counts`.
    pub fn scatter_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.run(self.caller().gather_or_scatter(
            Collective::Scatter,
            output.view_mut(),
            input.view(),
            Some(counts),
            root,
        ))
    }

    /// Copies block r of the `input` of rank s to block s of the `output` of rank r.
    pub fn all_to_all(&self, input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        self.run(self.caller().all_to_all(input.view(), output.view_mut(), None))
    }

    /// As [`all_to_all`](Self::all_to_all), where this rank sends `input_counts[r]` elements to rank r and receives
    /// `output_counts[r]` from it.
    pub fn all_to_all_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        input_counts: &[usize],
        output_counts: &[usize],
    ) -> Result<()> {
        self.run(self.caller().all_to_all(input.view(), output.view_mut(), Some([input_counts, output_counts])))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Ok(self.caller().barrier()))
    }

    /// A barrier that fails after `timeout`, with an error that lists the ranks that have not come and what each last
    /// did. Any call does that when it times out; this one is for finding a straggler without a long wait.
    pub fn monitored_barrier(&self, timeout: Duration) -> Result<()> {
        self.communicator.run(&mut self.caller().barrier(), timeout)
    }

    #[inline]
    fn run(&self, mut call: Result<Call>) -> Result<()> {
        match &mut call {
            Ok(call) => self.communicator.run(call, self.timeout),
            Err(error) => Err(error.clone()),
        }
    }
}
