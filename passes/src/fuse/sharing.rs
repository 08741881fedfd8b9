//! Values that were stored for their several users, in vain: those all ended in one group, and the value's own did not.
//!
//! The mean and the variance of `pad(a - b)` are one group, which the padding keeps from joining the difference. Had
//! placement known that, it would have counted one use. So the graph is built once more, with that knowledge.

use primfuse_dialects::{Atom, Binary, Expr, Value};
use rustc_hash::FxHashSet;

use super::graph::Graph;
use super::placement::{LARGE_TENSOR, Placement};
use super::private::private_readers;
use crate::group::{Access, Group};

/// The large values that go through memory to a single group, which reads each element about once.
pub(super) fn shared_in_vain(graph: &Graph, placements: &[Placement]) -> FxHashSet<Value> {
    /// Padding may add so much to a reader's points.
    const MOST_POINTS: f64 = 1.5;
    let points = |axes: &[Expr]| graph.sizes.hint(&Expr::product(axes)) as f64;
    let is_in_vain = |value: &Value| {
        let buffer = graph.homes[value.index()].as_ref()?.buffer;
        let elements = points(&graph.buffers[buffer].ty.shape);
        let producer = graph.resolve(*graph.buffers[buffer].writers.first().filter(|_| elements >= LARGE_TENSOR)?);
        let readers = private_readers(graph, producer).filter(|readers| readers.len() == 1)?;
        let reader = graph.group(*readers.first()?).filter(|reader| !reader.has_dots() && !reader.is_nest())?;
        let reads = reader.read_buffers().filter(|&own| own == buffer).count();
        Some(!graph.group(producer)?.is_reduction() && reads as f64 * points(&reader.axes) <= MOST_POINTS * elements)
    };
    let results = graph.function.body.ops.iter().flat_map(|op| &op.results).copied();
    results.filter(|value| placements[value.index()] == Placement::Shared && is_in_vain(value) == Some(true)).collect()
}

/// The bytes that all the groups read, and write for others to read, by how much each costs.
pub(super) fn traffic(graph: &Graph) -> f64 {
    /// A reduction has no tiles to serve an access that wraps round, or that runs across its other ones.
    const SCATTERED: f64 = 3.0;
    let (live, hint) = (graph.live_buffers(), |size: &Expr| graph.sizes.hint(size));
    let of_group = |group: &Group| {
        let is_columnwise = group.is_columnwise(&hint);
        let is_scattered = |access: &Access| {
            access.inner_axis().is_some_and(|axis| (axis < group.parallel) != is_columnwise)
                || access.index.contains(|atom| matches!(atom, Atom::Binary(Binary::Div | Binary::Mod, ..)))
        };
        let weight = |access: &Access| if group.is_reduction() && is_scattered(access) { SCATTERED } else { 1.0 };
        let accesses = group.accesses(&hint).into_iter().filter(|access| live[graph.whole(access.buffer)]);
        accesses.map(|access| access.bytes as f64 * weight(&access)).sum::<f64>()
    };
    (0..graph.units.len()).filter_map(|unit| graph.group(unit)).map(of_group).sum()
}
