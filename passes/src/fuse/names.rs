//! Naming kernels, for profilers and reports to show.

use indexmap::IndexMap;
use primfuse_dialects::{Reducer, ScalarOp};

use crate::group::{Group, Kind, Sites};

const WORDS: usize = 4;
const REDUCTION_WEIGHT: u64 = 1 << 32;

/// After the user's ops that cost the group most. A program that came as text has only its prims to go by.
pub(super) fn kernel_name(group: &Group, sites: Sites) -> String {
    let mut weights = IndexMap::<&str, u64>::new();
    for node in &group.nodes {
        let (weight, prim) = match node.kind {
            Kind::Reduce { reducer: Reducer::Plain(kind), .. } => (REDUCTION_WEIGHT, kind.name()),
            Kind::Reduce { reducer: Reducer::Dot, .. } => (REDUCTION_WEIGHT, "dot"),
            Kind::Inner { .. } => (REDUCTION_WEIGHT, "nest"),
            Kind::Scan(_) => (REDUCTION_WEIGHT, "scan"),
            Kind::Sort => (REDUCTION_WEIGHT, "sort"),
            Kind::Map { op: ScalarOp::Convert | ScalarOp::Bitcast, .. } => continue,
            Kind::Map { op, .. } => (op.cost().into(), op.name()),
            _ => continue,
        };
        let own = weights.entry(sites.locate(node.site).op().unwrap_or(prim)).or_default();
        *own = weight.max(*own);
    }
    weights.sort_by(|_, one, _, other| other.cmp(one));
    let words: Vec<&str> = weights.into_keys().take(WORDS).collect();
    format!("fused_{}", if words.is_empty() { "copy".into() } else { words.join("_") })
}
