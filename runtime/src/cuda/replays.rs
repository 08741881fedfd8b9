//! Calls that repeat, to the last address. Each becomes a graph, which costs the host and the GPU less than its launches.

use std::sync::{Mutex, PoisonError};

use super::context::Context;
use super::graph::{Chain, Graph};
use super::{Stream, is_capturing};
use crate::Result;

/// The latest distinct calls that are remembered. An allocator takes turns among a few addresses.
const MAX_CALLS: usize = 16;
/// Building a graph takes as long as a few calls.
const CALLS_BEFORE_A_GRAPH: usize = 3;

struct Call {
    key: Vec<u64>,
    count: usize,
    graph: Option<Graph>,
}

/// The latest calls of one program, the oldest first.
#[derive(Default)]
pub(crate) struct Replays(Mutex<Vec<Call>>);

impl Replays {
    /// Queues the call that `key` stands for if it has come often enough, and says whether it did.
    /// `record` gives its launches.
    ///
    /// # Safety
    ///
    /// Calls with equal keys must have equal launches, which are valid now. `stream` must belong to the GPU `ordinal`.
    pub(crate) unsafe fn replay(
        &self,
        key: Vec<u64>,
        (ordinal, stream): (u8, Stream),
        record: impl FnOnce(&mut Chain) -> Option<()>,
    ) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        if unsafe { is_capturing(stream) } {
            return Ok(false);
        }
        let mut calls = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = calls.iter().rposition(|call| call.key == key);
        let mut call = known.map_or(Call { key, count: 0, graph: None }, |position| calls.remove(position));
        if call.count == CALLS_BEFORE_A_GRAPH {
            call.graph = Graph::of(Context::of(ordinal)?, record);
        }
        call.count = call.count.saturating_add(1);
        // SAFETY: the caller vouches for the launches and the stream.
        let launched = call.graph.as_mut().map(|graph| unsafe { graph.launch(stream) }).transpose();
        if calls.len() == MAX_CALLS {
            calls.remove(0);
        }
        calls.push(call);
        Ok(launched?.is_some())
    }
}
