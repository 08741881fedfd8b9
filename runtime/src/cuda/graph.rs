//! A chain of launches as a CUDA graph.
//!
//! It is built node by node. Capturing a stream would make it an error for any other thread to wait for the GPU meanwhile.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::context::{Context, outside_capture};
use super::{CudaKernel, Stream, driver};
use crate::Result;

const BUILDING: &str = "building a graph";

/// Launches that have been noted, and not queued. The context is current while it lives.
pub(crate) struct Chain {
    graph: sys::CUgraph,
    last: Option<sys::CUgraphNode>,
}

impl Chain {
    /// Adds a launch after the others, with the arguments of [`CudaKernel::launch`].
    pub(crate) unsafe fn add(&mut self, kernel: &CudaKernel, blocks: u32, words: &mut [u64]) -> Result<()> {
        let (mut params, mut node) = (kernel.params(words), null_mut());
        let description = kernel.node(blocks, &mut params);
        let (awaited, overlapped) = if kernel.overlaps { (None, self.last) } else { (self.last, None) };
        let after = awaited.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the caller vouches for the words, which the driver copies. All the nodes are this graph's.
        unsafe {
            driver::cuGraphAddKernelNode_v2(&mut node, self.graph, after, awaited.iter().count(), &description)
                .describe(BUILDING)?;
            overlapped
                .map_or(Ok(()), |last| driver::add_overlapping_edge(self.graph, last, node).describe(BUILDING))?;
        }
        self.last = Some(node);
        Ok(())
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: this is the graph's only owner.
        let _ = unsafe { driver::cuGraphDestroy(self.graph) };
    }
}

/// A chain that is ready to queue. Its kernels must outlive it.
pub(super) struct Graph {
    context: Context,
    executable: sys::CUgraphExec,
}

// SAFETY: the driver lets any thread use a graph, one at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// That of the launches which `record` adds. `None` if either of them fails.
    pub fn of(context: Context, record: impl FnOnce(&mut Chain) -> Option<()>) -> Option<Self> {
        let (_current, mut graph, mut executable) = (context.enter().ok()?, null_mut(), null_mut());
        outside_capture(|| {
            // SAFETY: the pointer is to a live handle.
            unsafe { driver::cuGraphCreate(&mut graph, 0) }.describe(BUILDING).ok()?;
            let mut chain = Chain { graph, last: None };
            record(&mut chain)?;
            // SAFETY: as above, and the graph is whole.
            unsafe { driver::cuGraphInstantiateWithFlags(&mut executable, graph, 0) }.describe(BUILDING).ok()?;
            Some(Self { context, executable })
        })
    }

    /// # Safety
    ///
    /// The launches' addresses must still be valid, and `stream` must belong to this GPU.
    pub unsafe fn launch(&mut self, stream: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { driver::cuGraphLaunch(self.executable, stream.0.cast()) }.describe("launching a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: this is its only owner, and the driver lets queued launches finish first.
        let _ = outside_capture(|| unsafe { driver::cuGraphExecDestroy(self.executable) });
    }
}
