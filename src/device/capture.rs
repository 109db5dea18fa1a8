//! A graph that a stream is capturing.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::api::{self, Library, RawGraph, RawUserObject};
use super::copies::DeviceStream;
use crate::Result;

/// A capture in progress, as one of its streams has it.
pub(super) struct Capture {
    stream: DeviceStream,
    /// No other capture in the process ever has it.
    pub id: u64,
    graph: RawGraph,
}

impl Capture {
    /// The capture that `stream` is part of, if there is one.
    pub fn of(stream: DeviceStream) -> Result<Option<Self>> {
        let (ordering, mut status) = (Library::ordering()?, api::CAPTURE_STATUS_NONE);
        let (mut id, mut graph) = (0, RawGraph::default());
        // SAFETY: the stream is live, and the results that are asked for are written to locals.
        stream.device.call("querying the buffer's stream", |_| unsafe {
            ordering.cuStreamGetCaptureInfo_v2(
                stream.handle(),
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        })?;
        Ok((status == api::CAPTURE_STATUS_ACTIVE).then_some(Self { stream, id, graph }))
    }

    /// Keeps `value` until the graph, all that were made from it and their launches are gone. It is dropped on a thread
    /// of the driver's, so its `Drop` must neither block nor call the driver.
    pub fn keep<T: Send + 'static>(&self, value: T) -> Result<()> {
        unsafe extern "C" fn destroy<T>(value: *mut c_void) {
            // SAFETY: the driver passes the box from below, once.
            drop(unsafe { Box::from_raw(value.cast::<T>()) });
        }
        let (ordering, mut object) = (Library::ordering()?, RawUserObject::default());
        // SAFETY: the graph lasts while its stream captures. The object has one reference, which is given up once the
        // graph has its own. If it cannot be made, the box is leaked.
        self.stream.device.call("adding to a graph", |_| unsafe {
            let value = Box::into_raw(Box::new(value)).cast();
            ordering.cuUserObjectCreate(&mut object, value, destroy::<T>, 1, api::NO_DESTRUCTOR_SYNC).and_then(|| {
                let status = ordering.cuGraphRetainUserObject(self.graph, object, 1, 0);
                ordering.cuUserObjectRelease(object, 1);
                status
            })
        })
    }
}
