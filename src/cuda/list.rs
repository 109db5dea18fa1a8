//! Lists of buffers, checked before anything is copied.

use crate::buffer::{Buffer, BufferMut, View};
use crate::device::{Fence, MOST_WINDOW_BYTES};
use crate::reduce::Reduction;
use crate::{Error, Result};

/// One or more buffers of one type and length, each on a different device.
pub(crate) struct List {
    /// The call that it is for.
    pub name: &'static str,
    pub(super) views: Vec<View>,
    pub(super) ordinals: Vec<usize>,
}

impl List {
    pub fn readable(name: &'static str, buffers: &[impl Buffer]) -> Result<Self> {
        Self::new(name, "buffer", buffers.iter().map(|buffer| buffer.view()).collect())
    }

    pub fn writable(name: &'static str, buffers: &mut [impl BufferMut]) -> Result<Self> {
        Self::new(name, "buffer", buffers.iter_mut().map(|buffer| buffer.view_mut()).collect())
    }

    /// Inputs and outputs that lie on the same devices, and hold so many equal `blocks` each.
    pub fn pair(
        name: &'static str,
        inputs: &[impl Buffer],
        outputs: &mut [impl BufferMut],
        blocks: [usize; 2],
    ) -> Result<[Self; 2]> {
        let inputs = Self::new(name, "input", inputs.iter().map(|input| input.view()).collect())?;
        if inputs.views.len() != outputs.len() {
            return inputs.refuse(format!("there are {} inputs but {} outputs", inputs.views.len(), outputs.len()));
        }
        let outputs = Self::new(name, "output", outputs.iter_mut().map(|output| output.view_mut()).collect())?;
        for (index, (input, output)) in inputs.views.iter().zip(&outputs.views).enumerate() {
            let (from, to) = (inputs.ordinals[index], outputs.ordinals[index]);
            let block_bytes = input.bytes().min(output.bytes());
            // In place, the smaller is its device's block of the larger.
            let [input_start, output_start] = blocks.map(|blocks| (index % blocks * block_bytes) as isize);
            let reason = if input.element != output.element {
                format!("the inputs hold {} but the outputs hold {}", input.element, output.element)
            } else if from != to {
                format!("input {index} is on device {from} but output {index} is on device {to}")
            } else if input.count().checked_mul(blocks[1]) != output.count().checked_mul(blocks[0]) {
                let rule = match blocks {
                    [1, 1] => "an output must be as long as an input".into(),
                    [1, times] => format!("an output must be {times} times as long as an input"),
                    [times, _] => format!("an input must be {times} times as long as an output"),
                };
                format!("{rule}, but the inputs are {input} and the outputs are {output}")
            } else if input.clashes_with(output, Some(input_start - output_start)) {
                format!("input {index} and output {index} overlap, and not block for block")
            } else {
                continue;
            };
            return inputs.refuse(reason);
        }
        Ok([inputs, outputs])
    }

    fn new(name: &'static str, noun: &str, views: Vec<View>) -> Result<Self> {
        let list = Self { name, ordinals: views.iter().filter_map(|view| view.place.device()).collect(), views };
        let Some(first) = list.views.first() else { return list.refuse(format!("the list of {noun}s is empty")) };
        let find =
            |is_odd: fn(&View, &View) -> bool| list.views.iter().enumerate().find(|(_, view)| is_odd(view, first));
        let reason = if let Some((index, _)) = find(|view, _| view.place.device().is_none()) {
            format!("{noun} {index} is on the host, not on a device")
        } else if let Some((index, view)) = find(|view, first| view.element != first.element) {
            format!("the types are mixed: {noun} {index} holds {} but {noun} 0 holds {}", view.element, first.element)
        } else if let Err(reason) = check_devices(&list.ordinals) {
            reason
        } else if let Some((index, view)) = find(|view, first| view.bytes() != first.bytes()) {
            format!("the lengths are unequal: {noun} {index} is {view} but {noun} 0 is {first}")
        } else {
            return Ok(list);
        };
        list.refuse(reason)
    }

    pub fn with_root(self, root: usize) -> Result<Self> {
        match self.views.len() {
            count if root >= count => self.refuse(format!("root {root} is outside a list of {count} buffers")),
            _ => Ok(self),
        }
    }

    /// The list itself, if `reduction` can fold it.
    pub fn reduced_by(&self, reduction: &Reduction) -> Result<&Self> {
        let (element, count) = (self.views[0].element, self.views.len());
        match reduction.kernel(element.dtype, element.bytes, count) {
            Err(reason) => self.refuse(reason),
            Ok(_) if element.bytes > MOST_WINDOW_BYTES / count => {
                self.refuse(format!("a {element} is too large to reduce among {count} devices"))
            }
            Ok(_) => Ok(self),
        }
    }

    /// The list itself, unless [`Fence::after`] would refuse the device or the stream of one of its buffers.
    pub fn with_usable_streams(self) -> Result<Self> {
        Fence::check(self.views.iter().map(|view| view.place)).map_err(|error| error.within(self.name))?;
        Ok(self)
    }

    pub fn first(&self) -> View {
        self.views[0].clone()
    }

    fn refuse<T>(&self, reason: String) -> Result<T> {
        Err(Error::invalid(reason).within(self.name))
    }
}

pub(super) fn check_devices(ordinals: &[usize]) -> Result<(), String> {
    match (0..ordinals.len()).find(|&index| ordinals[..index].contains(&ordinals[index])) {
        Some(index) => Err(format!("device {} appears twice in {ordinals:?}", ordinals[index])),
        None if ordinals.is_empty() => Err("the list of devices is empty".into()),
        None => Ok(()),
    }
}
