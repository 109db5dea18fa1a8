//! Checks a collective's arguments and makes a [`Call`] of them. A call that is refused here never gets a number.

use allhands_algorithms::Collective;

use super::call::Call;
use crate::buffer::{Element, View};
use crate::executor::{Division, Offsets};
use crate::signature::Shape;
use crate::{Error, Op, Reduction, Result};

/// The facts about a group against which its calls are checked.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub rank: usize,
    pub size: usize,
    /// The most that a slice, which is one segment of all blocks together, may take.
    pub slice_bytes: usize,
}

impl Caller {
    pub fn barrier(self) -> Call {
        let nothing = View::absent(Element::BYTE);
        Call::new(Collective::Barrier, nothing.clone(), nothing, None, 0, Division::Sliced(0))
    }

    /// In place, `input` and `output` are the same.
    #[inline]
    pub fn all_reduce_or_scan(
        self,
        collective: Collective,
        input: View,
        output: View,
        reduction: Reduction,
    ) -> Result<Call> {
        if collective == Collective::Scan && reduction.op() == Some(Op::Avg) {
            return Err(Error::invalid("scan: avg is not defined for a scan; take the sum and divide by rank + 1"));
        }
        let division = Division::Sliced(input.bytes());
        self.check(Call::new(collective, input, output, Some(reduction), 0, division))
    }

    pub fn all_reduce_coalesced(self, buffers: Vec<View>, reduction: Reduction) -> Result<Call> {
        let refuse = |reason: &str| Error::invalid(format!("all_reduce_coalesced: {reason}"));
        let first = buffers.first().ok_or_else(|| refuse("the list of buffers is empty"))?;
        let mut runs = Vec::with_capacity(buffers.len());
        for (index, buffer) in buffers.iter().enumerate() {
            if (buffer.element, buffer.place) != (first.element, first.place) {
                let (place, first_place) = (buffer.place, first.place);
                return Err(refuse(&format!(
                    "buffer {index} is {buffer} at {place:?}, but buffer 0 is {first} at {first_place:?}"
                )));
            }
            buffer.locate(0, buffer.bytes(), |run| runs.push(run));
        }
        // A buffer with no address is refused later, with the reason.
        let mut spans: Vec<_> =
            runs.iter().filter(|run| !run.data.is_null()).map(|run| (run.data.addr(), run.bytes)).collect();
        spans.sort_unstable();
        if spans.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0) {
            return Err(refuse("two of the buffers overlap"));
        }
        let whole = View::of_runs(runs, first.element, first.place)?;
        let division = Division::Sliced(whole.bytes());
        let mut call = Call::new(Collective::AllReduce, whole.clone(), whole, Some(reduction), 0, division);
        call.signature = call.signature.with(Shape::Coalesced, buffers.iter().map(View::bytes));
        self.check_elements(&call).map_err(|reason| refuse(&reason))?;
        Ok(call)
    }

    #[inline]
    pub fn broadcast(self, buffer: View, root: usize) -> Result<Call> {
        let (absent, division) = (View::absent(buffer.element), Division::Sliced(buffer.bytes()));
        let (input, output) = if self.rank == root { (buffer, absent) } else { (absent, buffer) };
        self.check(Call::new(Collective::Broadcast, input, output, None, root, division))
    }

    #[inline]
    pub fn reduce(self, input: View, output: View, reduction: Reduction, root: usize) -> Result<Call> {
        let output = if self.rank == root { output } else { View::absent(input.element) };
        let division = Division::Sliced(input.bytes());
        self.check(Call::new(Collective::Reduce, input, output, Some(reduction), root, division))
    }

    /// With a `reduction` it is a reduce-scatter. With `counts`, blocks may differ in size.
    #[inline]
    pub fn all_gather_or_reduce_scatter(
        self,
        input: View,
        output: View,
        counts: Option<&[usize]>,
        reduction: Option<Reduction>,
    ) -> Result<Call> {
        let (collective, own) = match reduction {
            None => (Collective::AllGather, &input),
            Some(_) => (Collective::ReduceScatter, &output),
        };
        let division = match counts {
            None => Division::Even(own.bytes()),
            Some(counts) => Division::Shared(self.offsets(collective, counts, own.element)?),
        };
        self.check(Call::new(collective, input, output, reduction, 0, division))
    }

    /// The data moves between each rank's `own` block and the root's `whole`. Only the root reads `counts`.
    pub fn gather_or_scatter(
        self,
        collective: Collective,
        own: View,
        whole: View,
        counts: Option<&[usize]>,
        root: usize,
    ) -> Result<Call> {
        let whole = if self.rank == root { whole } else { View::absent(own.element) };
        let division = match counts {
            None => Division::Even(own.bytes()),
            Some(counts) => {
                let offsets = if self.rank == root {
                    self.offsets(collective, counts, own.element)?
                } else {
                    (0..=self.size).map(|rank| if rank > self.rank { own.bytes() } else { 0 }).collect()
                };
                Division::Private { input: offsets.clone(), output: offsets }
            }
        };
        let (input, output) = if collective == Collective::Gather { (own, whole) } else { (whole, own) };
        self.check(Call::new(collective, input, output, None, root, division))
    }

    /// `counts` are those of the input and of the output.
    pub fn all_to_all(self, input: View, output: View, counts: Option<[&[usize]; 2]>) -> Result<Call> {
        let offsets = |counts| self.offsets(Collective::AllToAll, counts, input.element);
        let division = match counts {
            None if !input.count().is_multiple_of(self.size) => {
                return Err(Error::invalid(format!("all_to_all: {input} do not divide among {} ranks", self.size)));
            }
            None => Division::Even(input.bytes() / self.size),
            Some([sent, received])
                if sent.get(self.rank) != received.get(self.rank) && sent.len() == received.len() =>
            {
                let (rank, sent, received) = (self.rank, sent[self.rank], received[self.rank]);
                let reason = format!("rank {rank} sends itself {sent} elements but receives {received} from itself");
                return Err(Error::invalid(format!("all_to_all_uneven: {reason}")));
            }
            Some([sent, received]) => Division::Private { input: offsets(sent)?, output: offsets(received)? },
        };
        self.check(Call::new(Collective::AllToAll, input, output, None, 0, division))
    }

    fn offsets(self, collective: Collective, counts: &[usize], element: Element) -> Result<Offsets> {
        let refuse = |reason: String| Error::invalid(format!("{collective}_uneven: {reason}"));
        if counts.len() != self.size {
            return Err(refuse(format!("{} counts were given for {} ranks", counts.len(), self.size)));
        }
        let mut end = 0usize;
        let ends = counts.iter().map(|&count| {
            end = count.checked_mul(element.bytes)?.checked_add(end).filter(|&end| end <= isize::MAX as usize)?;
            Some(end)
        });
        std::iter::once(Some(0)).chain(ends).collect::<Option<_>>().ok_or_else(|| refuse("the counts overflow".into()))
    }

    #[inline]
    fn check(self, call: Call) -> Result<Call> {
        match self.check_elements(&call).and_then(|()| self.check_sizes(&call)) {
            Ok(()) => Ok(call),
            Err(reason) => Err(Error::invalid(format!("{}: {reason}", call.signature.name()))),
        }
    }

    #[inline]
    fn check_elements(self, call: &Call) -> Result<(), String> {
        let element = call.data.input.element;
        if element != call.data.output.element {
            return Err(format!("the input holds {element} but the output holds {}", call.data.output.element));
        }
        let Some(reduction) = &call.reduction else { return Ok(()) };
        reduction.kernel(element.dtype, element.bytes, self.size)?;
        if element.bytes.saturating_mul(self.size) > self.slice_bytes {
            let (size, limit) = (self.size, self.slice_bytes / self.size);
            return Err(format!("a {element} is too large to reduce among {size} ranks; the limit is {limit} bytes"));
        }
        Ok(())
    }

    #[inline]
    fn check_sizes(self, call: &Call) -> Result<(), String> {
        use Collective::*;
        let Self { rank, size, .. } = self;
        if call.root >= size {
            return Err(format!("root {} is outside a group of {size} ranks", call.root));
        }
        // The sizes of the whole input and output, and the place of this rank's block in them.
        let (input_bytes, output_bytes, own) = match &call.data.division {
            &Division::Sliced(bytes) => (bytes, bytes, 0..bytes),
            &Division::Even(block) => {
                let whole = block.checked_mul(size).filter(|&whole| whole <= isize::MAX as usize);
                let whole = whole.ok_or_else(|| format!("{size} blocks of {block} bytes overflow"))?;
                (whole, whole, rank * block..(rank + 1) * block)
            }
            Division::Shared(offsets) => (offsets[size], offsets[size], offsets[rank]..offsets[rank + 1]),
            Division::Private { input, output } => (input[size], output[size], input[rank]..input[rank + 1]),
        };
        let on_root = |bytes| if rank == call.root { bytes } else { 0 };
        let start = own.start as isize;
        // The sizes that this rank's buffers must have. If they share memory, `shift` is by how much a byte's offset in
        // the input must exceed its offset in the output. Without one they may share none.
        let (input_bytes, output_bytes, shift) = match call.data.collective {
            Broadcast => return Ok(()),
            Reduce => (input_bytes, on_root(output_bytes), Some(0)),
            AllGather => (own.len(), output_bytes, Some(-start)),
            Gather => (own.len(), on_root(output_bytes), Some(-start)),
            ReduceScatter => (input_bytes, own.len(), Some(start)),
            Scatter => (on_root(input_bytes), own.len(), Some(start)),
            AllToAll => (input_bytes, output_bytes, None),
            _ => (input_bytes, output_bytes, Some(0)),
        };
        for (name, view, bytes) in
            [("input", &call.data.input, input_bytes), ("output", &call.data.output, output_bytes)]
        {
            if view.bytes() != bytes {
                let (needed, input, output) = (bytes / view.element.bytes, &call.data.input, &call.data.output);
                return Err(format!(
                    "the {name} must have {needed} elements with {size} ranks, but the input is {input} and the output is {output}"
                ));
            }
        }
        if call.data.input.clashes_with(&call.data.output, shift) {
            return Err("the input and the output overlap, and not block for block".into());
        }
        Ok(())
    }
}
