//! Capturing and launching graphs. A launch runs a graph's nodes in the order least like that of their capture.

use std::collections::HashMap;
use std::ffi::c_void;

use crate::machine::{Machine, Outcome, Status, Work};
use crate::require;

#[derive(Default)]
pub struct Graphs {
    /// A graph's handle is also that of its capture, and of every executable that is made from it.
    graphs: HashMap<usize, Graph>,
    objects: HashMap<usize, UserObject>,
    /// The events that were last recorded in a capture.
    pub events: HashMap<usize, Branch>,
}

/// A place in a capture: the nodes on which the next one there will depend.
#[derive(Clone)]
pub struct Branch {
    pub graph: usize,
    tails: Vec<usize>,
}

struct Graph {
    /// Each with the earlier nodes that it depends on.
    nodes: Vec<(Work, Vec<usize>)>,
    /// How its capture will end.
    outcome: Outcome,
    objects: Vec<usize>,
    /// From its handles, and from the launches that have not finished.
    references: usize,
}

pub struct UserObject {
    pub value: usize,
    pub destroy: unsafe extern "C" fn(*mut c_void),
    pub references: u32,
}

impl Graphs {
    /// The work of all graphs that are alive.
    pub fn nodes(&self) -> impl Iterator<Item = &Work> {
        self.graphs.values().flat_map(|graph| &graph.nodes).map(|(work, _)| work)
    }

    pub fn add_node(&mut self, branch: &mut Branch, work: Work) -> Outcome {
        let Graph { nodes, outcome, .. } = self.graph(branch.graph)?;
        (*outcome)?;
        nodes.push((work, std::mem::replace(&mut branch.tails, vec![nodes.len()])));
        Ok(())
    }

    /// Spoils a capture, and returns the error of the call that has done so.
    pub fn invalidate(&mut self, graph: usize) -> Status {
        self.graphs.entry(graph).and_modify(|graph| graph.outcome = Err(Status::CaptureInvalidated));
        Status::CaptureUnsupported
    }

    pub fn retain(&mut self, graph: usize) -> Outcome {
        self.graph(graph).map(|graph| graph.references += 1)
    }

    pub fn release(&mut self, handle: usize) -> Outcome {
        let graph = self.graph(handle)?;
        graph.references -= 1;
        if graph.references > 0 {
            return Ok(());
        }
        let objects = self.graphs.remove(&handle).unwrap().objects;
        objects.into_iter().try_for_each(|object| self.release_object(object, 1))
    }

    pub fn add_object(&mut self, handle: usize, object: UserObject) {
        self.objects.insert(handle, object);
    }

    pub fn retain_object(&mut self, graph: usize, object: usize) -> Outcome {
        self.objects.get_mut(&object).ok_or(Status::InvalidHandle)?.references += 1;
        self.graph(graph).map(|graph| graph.objects.push(object))
    }

    /// The machine is locked meanwhile, so a destructor that called the driver would hang, as it might with the real
    /// one.
    pub fn release_object(&mut self, handle: usize, references: u32) -> Outcome {
        let object = self.objects.get_mut(&handle).ok_or(Status::InvalidHandle)?;
        object.references -= references;
        if object.references == 0 {
            let UserObject { value, destroy, .. } = self.objects.remove(&handle).unwrap();
            // SAFETY: they were given together, and this is the only call.
            unsafe { destroy(value as *mut c_void) };
        }
        Ok(())
    }

    fn graph(&mut self, handle: usize) -> Outcome<&mut Graph> {
        self.graphs.get_mut(&handle).ok_or(Status::InvalidHandle)
    }
}

impl Machine {
    pub fn begin_capture(&mut self, stream: usize, device: usize) -> Outcome {
        let graph = self.new_handle();
        self.stream(stream, device)?.capture = Some(Branch { graph, tails: Vec::new() });
        self.graphs
            .graphs
            .insert(graph, Graph { nodes: Vec::new(), outcome: Ok(()), objects: Vec::new(), references: 1 });
        Ok(())
    }

    /// Makes `stream` depend on `branch`, and so a part of its capture.
    pub fn join_capture(&mut self, stream: usize, device: usize, branch: Branch) -> Outcome {
        require(self.captures().any(|graph| graph == branch.graph), Status::InvalidValue)?;
        let own = self.stream(stream, device)?.capture.get_or_insert(Branch { graph: branch.graph, tails: Vec::new() });
        require(own.graph == branch.graph, Status::CaptureUnsupported)?;
        own.tails.extend(branch.tails);
        Ok(())
    }

    /// Returns the graph.
    pub fn end_capture(&mut self, stream: usize, device: usize) -> Outcome<usize> {
        let graph = self.stream(stream, device)?.capture.take().ok_or(Status::InvalidValue)?.graph;
        self.streams.values_mut().for_each(|stream| _ = stream.capture.take_if(|branch| branch.graph == graph));
        let outcome = self.graphs.graph(graph)?.outcome;
        outcome.map(|()| graph).inspect_err(|_| _ = self.graphs.release(graph))
    }

    /// A query spoils every capture, unless its thread `is_relaxed`.
    pub fn mind_captures(&mut self, is_relaxed: bool) -> Outcome {
        let spoilt: Vec<_> = self.captures().filter(|_| !is_relaxed).collect();
        spoilt.into_iter().map(|graph| self.graphs.invalidate(graph)).last().map_or(Ok(()), Err)
    }

    pub fn launch(&mut self, graph: usize, stream: usize, device: usize) -> Outcome {
        self.end(stream, device)?;
        let nodes = self.graphs.graph(graph)?.nodes.clone();
        let mut is_queued = vec![false; nodes.len()];
        let is_ready =
            |node: usize, is_queued: &[bool]| !is_queued[node] && nodes[node].1.iter().all(|&on| is_queued[on]);
        while let Some(node) = (0..nodes.len()).rfind(|&node| is_ready(node, &is_queued)) {
            self.push(stream, device, nodes[node].0)?;
            is_queued[node] = true;
        }
        self.graphs.retain(graph)?;
        self.push(stream, device, Work::EndLaunch(graph))
    }

    fn captures(&self) -> impl Iterator<Item = usize> {
        self.streams.values().filter_map(|stream| stream.capture.as_ref()).map(|branch| branch.graph)
    }
}
