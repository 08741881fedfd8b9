//! A CPU's gathers whose lanes lie close together, as those of a resized line, a mirrored border or a short table do.
//!
//! A gather costs as much as a load for each lane. Here a few vectors are loaded from the lowest lane's element to the
//! highest one's, and the lanes are looked up in them. A sample says where that is likely to do, and the kernel checks it.

use primfuse_dialects::{Atom, DType, Expr, KernelOp, Prim, Scalar, Type, Val, VarKind};

use super::memory::{Address, Pointer};
use super::{Emitter, Frame};
use crate::group::{Kind, NodeId, data_of};
use crate::schedule::mapping::{Counter, is_lane};

/// Shorter gathers cost less than finding their ends.
const MIN_LANES: usize = 5;
/// The sampled points, in sevenths of each loop.
const SAMPLES: [i64; 3] = [0, 3, 5];

/// How many vectors of `width` lanes can be loaded and looked into in the time of one gather.
fn most_vectors(width: usize) -> usize {
    width / 2 - 2
}

impl<'b> Emitter<'_, 'b> {
    /// The load of `address` by look-ups, or by `gather` where its lanes turn out to be far apart.
    pub(super) fn load_near(
        &self,
        pointer: &Pointer<'b>,
        address: &Address,
        frame: &Frame<'_, 'b>,
        gather: impl FnOnce() -> Val<'b>,
    ) -> Option<Val<'b>> {
        let (dtype, lanes, width) = (pointer.val.dtype(), frame.point.lanes.count(), self.vector_bytes as usize / 4);
        (lanes >= MIN_LANES && width >= 8 && dtype.size() <= 4).then_some(())?;
        let (base, offsets) = self.split_by_lanes(&address.index, frame);
        let vectors = self.sampled_span(&offsets, frame, width)? / width + 1;
        (vectors <= most_vectors(width)).then_some(())?;

        let offsets = self.lane_index(&offsets, frame).splat(lanes);
        let (by_lane, for_all): (Vec<Expr>, Vec<Expr>) =
            address.guard.iter().cloned().partition(|condition| self.varies(condition, frame));
        let (mask, exists) = (self.holds(&by_lane, frame).map(|mask| mask.splat(lanes)), self.holds(&for_all, frame));
        // The last part repeats its last lane to fill a vector.
        let part = |val: Val<'b>, first: usize| val.pick((first..first + width).map(|lane| lane.min(lanes - 1)));
        let parts: Vec<Extent> = (0..lanes)
            .step_by(width)
            .map(|first| Extent::of(part(offsets, first), mask.map(|mask| part(mask, first))))
            .collect();
        let is_near = parts.iter().map(|part| part.span.lt((vectors * width) as i64)).reduce(|all, own| all & own)?;

        let (builder, base, ty) = (self.builder, self.index(&base, frame), Type::Vector(dtype, width));
        let look_up = |part: &Extent<'b>| {
            let (start, places) = (base + part.lowest.to(self.index_dtype), part.places.to(DType::I32));
            let lane = builder.op(Prim::Iota { dim: 0 }, &[], Type::Vector(DType::I32, width));
            let from = |skipped: i64| {
                let is_inside = (lane + skipped).le(part.span.to(DType::I32));
                let operands = [pointer.val, start + skipped, exists.map_or(is_inside, |exists| is_inside & exists)];
                let table = builder.op(KernelOp::Load { align: dtype.size() }, &operands, ty.clone());
                builder.op(KernelOp::LookUp, &[table, places], ty.clone())
            };
            let later = (1..vectors).map(|vector| (vector * width) as i64);
            later.fold(from(0), |found, skipped| places.ge(skipped).select(from(skipped), found))
        };
        let near = builder.region(Vec::new(), |_| {
            let found: Vec<Val> = parts.iter().map(look_up).collect();
            let found = self.assemble(&Vec::from_iter((0..lanes).map(|lane| (found[lane / width], lane % width))));
            vec![mask.map_or(found, |mask| mask.select(found, found.constant(0)))]
        });
        let far = builder.region(Vec::new(), |_| vec![gather()]);
        builder.op_with(KernelOp::If, &[is_near], vec![Type::Vector(dtype, lanes)], vec![near, far]).pop()
    }

    /// How far apart `offsets` are likely to be within `width` lanes. Only speed may depend on it.
    pub(super) fn sampled_span(&self, offsets: &Expr, frame: &Frame, width: usize) -> Option<usize> {
        let needed = self.group.needed_by(data_of(offsets), |id| self.group.nodes[id].buffer().is_some());
        let nodes = self.group.nodes.iter().enumerate().filter(|&(id, _)| needed[id]);
        let nodes: Vec<_> =
            nodes.map(|(id, node)| (id, node, node.exprs().next().map(|expr| frame.point.locate(expr)))).collect();
        let (lanes, mut values) = (frame.point.lanes, vec![None::<Scalar>; needed.len()]);

        // An index from memory may be at either end. But many rows share those of a resizing, which rise slowly.
        let (moves, all_axes) = (self.group.axes_of_nodes(), self.group.axes.len() as u32);
        let from_memory = |id: NodeId, extent: &Expr, lane: i64| {
            let last = self.facts.hint(extent) - 1;
            let may_rise = moves[id].count_ones() < all_axes && last >= (width * most_vectors(width)) as i64;
            if may_rise { 2 * lane } else { lane % 2 * last }
        };
        let mut offset = |sevenths: i64, lane: i64| {
            let leaf = |values: &[Option<Scalar>], atom: &Atom| match atom {
                _ if Counter::Lane.is(atom) => lane % lanes.inner,
                _ if is_lane(atom) => lane / lanes.inner,
                Atom::Var(var) if var.kind == VarKind::Data => {
                    values[var.id].map_or_else(|| from_memory(var.id, &var.extent, lane), Scalar::as_i64)
                }
                Atom::Var(var) => self.facts.hint(&var.extent).saturating_mul(sevenths) / 7,
                _ => self.facts.hint(&atom.clone().into()),
            };
            for (id, node, located) in &nodes {
                let operands: Option<Vec<Scalar>> = node.operands.iter().map(|&operand| values[operand]).collect();
                values[*id] = match (&node.kind, located, node.operands.last()) {
                    (&Kind::Constant(value), ..) => Some(value),
                    (Kind::Index(_), Some(index), _) => {
                        index.evaluate(&|atom| Some(leaf(&values, atom))).map(Into::into)
                    }
                    (Kind::Map { op, .. }, _, Some(&last)) => {
                        operands.map(|operands| op.evaluate(&operands, self.group.nodes[last].dtype, node.dtype))
                    }
                    _ => None,
                };
            }
            offsets.evaluate(&|atom| Some(leaf(&values, atom)))
        };
        let mut widest = 0;
        for sevenths in SAMPLES {
            let all: Vec<i64> = (0..lanes.count() as i64).map(|lane| offset(sevenths, lane)).collect::<Option<_>>()?;
            for part in all.chunks(width) {
                widest = widest.max(part.iter().max()?.abs_diff(*part.iter().min()?));
            }
        }
        usize::try_from(widest).ok()
    }
}

/// Where the offsets of a vector lie, but for those that a mask leaves out.
struct Extent<'b> {
    lowest: Val<'b>,
    /// From the lowest to the highest. Negative if there are none.
    span: Val<'b>,
    /// Each, counted from the lowest.
    places: Val<'b>,
}

impl<'b> Extent<'b> {
    fn of(offsets: Val<'b>, mask: Option<Val<'b>>) -> Self {
        let beyond = 1i64 << (8 * offsets.dtype().size() - 2);
        let extreme = |absent: i64, join: fn(Val<'b>, Val<'b>) -> Val<'b>| {
            let mut all = mask.map_or(offsets, |mask| mask.select(offsets, absent));
            while all.lanes() > 1 {
                let half = all.lanes() / 2;
                all = join(all.pick(0..half), all.pick(half..2 * half));
            }
            all
        };
        let (lowest, highest) = (extreme(beyond, Val::min), extreme(-beyond, Val::max));
        // With none, the loads touch nothing, but would be slow at an address that is far off.
        let is_empty = mask.map(|_| highest.lt(lowest));
        let [lowest, span] = [(lowest, 0), (highest - lowest, -1)]
            .map(|(value, if_empty)| is_empty.map_or(value, |is_empty| value.replace_where(is_empty, if_empty)));
        Self { lowest, span, places: offsets - lowest }
    }
}
