//! Collectives among the devices of one process.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use parking_lot::Mutex;

use super::list::{self, List};
use super::slices::place_of;
use crate::buffer::{Buffer, BufferMut};
use crate::device::{self, Fence, ListExchange};
use crate::reduce::Reduction;
use crate::{Error, ErrorKind, Result};

/// How many lists of devices keep their state.
const CACHED_LISTS: usize = 8;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The streams and pinned memory for collectives among some devices of this process.
///
/// Each call takes a list with one buffer for each device, in the order of the devices, and returns when it is done.
/// The functions of [this module](super) do the same with state that is [cached](Self::cached). A clone shares its
/// state, and calls that share state run one at a time.
///
/// ```no_run
/// use allhands::Op;
/// use allhands::cuda::{Devices, cudarc::driver::CudaContext};
///
/// let devices = Devices::new(&[0, 1])?;
/// let streams = [CudaContext::new(0)?.new_stream()?, CudaContext::new(1)?.new_stream()?];
/// let mut buffers = [streams[0].clone_htod(&[1.0f32, 2.0])?, streams[1].clone_htod(&[3.0f32, 4.0])?];
/// devices.all_reduce(&mut buffers, Op::Sum)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Devices {
    ordinals: Arc<[usize]>,
    exchange: Arc<Mutex<ListExchange>>,
    streams: Vec<Arc<CudaStream>>,
    timeout: Duration,
}

/// A call whose arguments are sound, and that has yet to touch its buffers.
pub(crate) struct Prepared<'a> {
    devices: &'a Devices,
    name: &'static str,
    fence: Fence,
}

impl Devices {
    /// New state for the devices of these `ordinals`. It enables peer access between those that allow it.
    pub fn new(ordinals: &[usize]) -> Result<Self> {
        list::check_devices(ordinals).map_err(Error::invalid)?;
        let exchange = Arc::new(Mutex::new(ListExchange::new(ordinals)?));
        Ok(Self { ordinals: ordinals.into(), exchange, streams: Vec::new(), timeout: DEFAULT_TIMEOUT })
    }

    /// The process's own state for these `ordinals`. That of the eight lists last used is kept.
    pub fn cached(ordinals: &[usize]) -> Result<Self> {
        static CACHE: Mutex<Vec<Devices>> = Mutex::new(Vec::new());
        let mut cache = CACHE.lock();
        let devices = match cache.iter().position(|devices| *devices.ordinals == *ordinals) {
            Some(place) => cache.remove(place),
            // A later call, perhaps on other devices, drops it by evicting it, and must not wait for these devices.
            None => Self::new(ordinals).inspect(|devices| devices.exchange.lock().unpin_in_background())?,
        };
        cache.insert(0, devices.clone());
        cache.truncate(CACHED_LISTS);
        Ok(devices)
    }

    /// Another handle to this state, whose calls see the earlier work on `streams` as well as on their buffers' own.
    ///
    /// # Errors
    /// Unless there is one stream for each device, in their order.
    pub fn with_streams(&self, streams: &[Arc<CudaStream>]) -> Result<Self> {
        let found: Vec<_> = streams.iter().map(|stream| stream.context().ordinal()).collect();
        self.check_order("streams", &found).map_err(Error::invalid)?;
        Ok(Self { streams: streams.into(), ..self.clone() })
    }

    /// Another handle to this state, whose calls wait for earlier work for `timeout` rather than half an hour.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Copies `buffers[root]` to all the others.
    pub fn broadcast(&self, buffers: &mut [impl BufferMut], root: usize) -> Result<()> {
        let buffers = List::writable("broadcast", buffers)?.with_root(root)?;
        self.prepare(&buffers, &buffers)?.broadcast(&buffers, root)
    }

    /// Replaces `buffers[root]` with the reduction of all `buffers`, taken in order.
    pub fn reduce(&self, buffers: &mut [impl BufferMut], op: impl Into<Reduction>, root: usize) -> Result<()> {
        let (buffers, reduction) = (List::writable("reduce", buffers)?.with_root(root)?, op.into());
        self.prepare(buffers.reduced_by(&reduction)?, &buffers)?.reduce(&buffers, &reduction, root)
    }

    /// Replaces each of `buffers` with the reduction of all, taken in order.
    pub fn all_reduce(&self, buffers: &mut [impl BufferMut], op: impl Into<Reduction>) -> Result<()> {
        let (buffers, reduction) = (List::writable("all_reduce", buffers)?, op.into());
        self.prepare(buffers.reduced_by(&reduction)?, &buffers)?
            .run(|exchange| exchange.fold(&buffers.views, 0, &reduction, &buffers.views))
    }

    /// As [`all_reduce`](Self::all_reduce), from `inputs` into `outputs` of the same length.
    pub fn all_reduce_into(
        &self,
        inputs: &[impl Buffer],
        outputs: &mut [impl BufferMut],
        op: impl Into<Reduction>,
    ) -> Result<()> {
        let ([inputs, outputs], reduction) = (List::pair("all_reduce", inputs, outputs, [1, 1])?, op.into());
        self.prepare(inputs.reduced_by(&reduction)?, &outputs)?
            .run(|exchange| exchange.fold(&inputs.views, 0, &reduction, &outputs.views))
    }

    /// Fills each of `outputs` with all `inputs`, in order.
    pub fn all_gather(&self, inputs: &[impl Buffer], outputs: &mut [impl BufferMut]) -> Result<()> {
        let [inputs, outputs] = List::pair("all_gather", inputs, outputs, [1, inputs.len()])?;
        self.prepare(&inputs, &outputs)?.run(|exchange| {
            let mut blocks = inputs.views.iter().enumerate();
            blocks.try_for_each(|(index, input)| exchange.copy(input, &outputs.views, index * input.bytes()))
        })
    }

    /// Reduces `inputs`, taken in order, and leaves block i of the result in `outputs[i]`.
    pub fn reduce_scatter(
        &self,
        inputs: &[impl Buffer],
        outputs: &mut [impl BufferMut],
        op: impl Into<Reduction>,
    ) -> Result<()> {
        let [inputs, outputs] = List::pair("reduce_scatter", inputs, outputs, [inputs.len(), 1])?;
        let reduction = op.into();
        self.prepare(inputs.reduced_by(&reduction)?, &outputs)?.run(|exchange| {
            let mut blocks = outputs.views.chunks(1).enumerate();
            blocks.try_for_each(|(index, own)| exchange.fold(&inputs.views, index * own[0].bytes(), &reduction, own))
        })
    }

    /// The cached state for the devices of `buffers`.
    pub(crate) fn of(buffers: &List) -> Result<Self> {
        Self::cached(&buffers.ordinals).map_err(|error| error.within(buffers.name))
    }

    /// Makes the last checks of a call, and puts it behind the work now on its streams.
    pub(crate) fn prepare(&self, inputs: &List, outputs: &List) -> Result<Prepared<'_>> {
        let name = inputs.name;
        self.check_order("buffers", &inputs.ordinals).map_err(|reason| Error::invalid(reason).within(name))?;
        let own = inputs.views.iter().chain(&outputs.views).map(|view| view.place);
        let places: Vec<_> = own.chain(self.streams.iter().map(|stream| place_of(stream))).collect();
        Ok(Prepared { devices: self, name, fence: Fence::after(&places).map_err(|error| error.within(name))? })
    }

    fn check_order(&self, what: &str, found: &[usize]) -> Result<(), String> {
        let (count, ordinals) = (found.len(), &self.ordinals);
        match count == ordinals.len() {
            false => Err(format!("{count} {what} were given for {} devices", ordinals.len())),
            true if *found != **ordinals => Err(format!("the {what} are on devices {found:?}, not on {ordinals:?}")),
            true => Ok(()),
        }
    }
}

impl Prepared<'_> {
    pub fn broadcast(&self, buffers: &List, root: usize) -> Result<()> {
        self.run(|exchange| exchange.copy(&buffers.views[root], &buffers.views, 0))
    }

    pub fn reduce(&self, buffers: &List, reduction: &Reduction, root: usize) -> Result<()> {
        self.run(|exchange| exchange.fold(&buffers.views, 0, reduction, &buffers.views[root..=root]))
    }

    /// Waits for the fence, and has `work` queue its copies. However that ends, none is running afterwards.
    fn run(&self, work: impl FnOnce(&mut ListExchange) -> Result<()>) -> Result<()> {
        self.wait(|| false)
            .and_then(|()| self.devices.exchange.lock().run(work))
            .map_err(|error| error.within(self.name))
    }

    /// Waits for the fence, until the timeout or until the caller `gives_up`.
    pub fn wait(&self, mut gives_up: impl FnMut() -> bool) -> Result<()> {
        let (start, timeout) = (Instant::now(), self.devices.timeout);
        while !self.fence.has_passed()? {
            if start.elapsed() >= timeout {
                return Err(Error::new(ErrorKind::Timeout, [], device::stuck(timeout)));
            }
            if gives_up() {
                return Err(Error::new(ErrorKind::Aborted, [], "gave up waiting for earlier work on its CUDA stream"));
            }
            match device::poll_interval(start.elapsed()) {
                Duration::ZERO => std::thread::yield_now(),
                interval => std::thread::sleep(interval),
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Devices {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Devices").field(&self.ordinals).finish()
    }
}
