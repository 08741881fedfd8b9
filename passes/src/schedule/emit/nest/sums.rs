//! The accumulators of one pass over a nest's columns.
//!
//! `max(x)`, `sum_exp(x)` and `dot_exp(x, v)` share one running maximum, and so one exponential at each point. When the
//! maximum grows, what has been summed under it shrinks to match.

use primfuse_dialects::{Combine, Expr, Reduction, Scalar, Type, Val};

use super::{Vector, Work};
use crate::group::nest::{COLUMN, Factor};
use crate::group::{NodeId, Reducer};
use crate::schedule::emit::Frame;
use crate::schedule::emit::reducers::{combine, finite, halves, pairwise};
use crate::schedule::job::{Accumulator, Pass};
use crate::schedule::mapping::below;

/// A number for each of the thread's rows, or what the products carry of their vectors.
pub(super) type Parts<'b> = Vec<Val<'b>>;

pub(super) struct Sums<'s, 'w, 'e, 'a, 'b> {
    work: &'s Work<'w, 'e, 'a, 'b>,
    /// The values whose exponentials are summed.
    exponents: Vec<NodeId>,
    accumulators: Vec<Running<'s>>,
    /// For each exponent its maxima, and then each accumulator's parts.
    initial: Vec<Parts<'b>>,
}

struct Running<'s> {
    of: &'s Accumulator,
    /// Its place among the exponents.
    exponent: Option<usize>,
    /// The node of a vector, and the values that it sums.
    vector: Option<(NodeId, Factor)>,
}

impl Running<'_> {
    fn combine(&self) -> Combine {
        if let Reducer::Plain(kind) = self.of.reducer { kind.combine() } else { Combine::Sum }
    }

    fn is_maximum(&self) -> bool {
        self.exponent.is_some() && self.combine() == Combine::Max
    }
}

impl<'s, 'w, 'e, 'a, 'b> Sums<'s, 'w, 'e, 'a, 'b> {
    pub fn new(work: &'s Work<'w, 'e, 'a, 'b>, pass: &'s Pass) -> Self {
        let (emitter, widths) = (work.tiling.emitter, &work.tiling.nest.widths);
        let is_exponential = |own: &&Accumulator| matches!(own.reducer, Reducer::SumExp | Reducer::DotExp);
        let mut exponents: Vec<NodeId> =
            pass.accumulators.iter().filter(is_exponential).map(|own| own.operands[0]).collect();
        exponents.sort_unstable();
        exponents.dedup();
        let running = |of: &'s Accumulator| {
            let shares = is_exponential(&of) || of.reducer == Reducer::Plain(Reduction::Max);
            let vector =
                of.parts.iter().find_map(|&(_, id)| Some((id, Factor { width: widths[id]?, node: of.operands[1] })));
            Running { of, exponent: exponents.iter().position(|&x| shares && x == of.operands[0]), vector }
        };
        let accumulators: Vec<Running> = pass.accumulators.iter().map(running).collect();
        let empty = |how: Combine, like: NodeId| {
            let dtype = emitter.group.nodes[like].dtype;
            let ty = Type::Vector(dtype, emitter.mapping.row.lanes.count());
            vec![emitter.builder.constant(how.identity(dtype), ty); work.rows.len()]
        };
        let parts = accumulators.iter().map(|own| match own.vector {
            Some((node, factor)) => work.products.zeros(node, factor),
            None if own.is_maximum() => Vec::new(),
            None => empty(own.combine(), own.of.parts[0].1),
        });
        let initial = exponents.iter().map(|&x| empty(Combine::Max, x)).chain(parts).collect();
        Self { work, exponents, accumulators, initial }
    }

    pub fn initial(&self) -> Vec<Val<'b>> {
        self.initial.concat()
    }

    /// The maxima of each exponent, and the parts of each accumulator.
    fn apart<'v>(&self, mut state: &'v [Val<'b>]) -> (Vec<&'v [Val<'b>]>, Vec<&'v [Val<'b>]>) {
        let mut maxima: Vec<_> =
            self.initial.iter().map(|like| state.split_off(..like.len()).unwrap_or_default()).collect();
        let parts = maxima.split_off(self.exponents.len());
        (maxima, parts)
    }

    /// The `state` after one more tile.
    pub fn absorb(&self, frames: &[Frame<'_, 'b>], state: &[Val<'b>]) -> Vec<Val<'b>> {
        let (emitter, (old_maxima, old_parts)) = (self.work.tiling.emitter, self.apart(state));
        let at_points =
            |node: NodeId| frames.iter().map(move |frame| frame.value(node).splat(frame.point.lanes.count()));
        let (mut next, mut scales, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for (&x, old) in self.exponents.iter().zip(old_maxima) {
            emitter.attribute_to(x);
            let x = self.or_past_the_end(at_points(x).collect(), Scalar::Float(f64::NEG_INFINITY));
            let maxima = self.join_teams(Combine::Max, self.join_rows(Combine::Max, old, &x));
            let shifts: Parts = maxima.iter().map(|&maximum| finite(maximum)).collect();
            scales.push(Vec::from_iter(
                old.iter().zip(&shifts).map(|(&old, &new)| emitter.exp_of_gap(finite(old) - new)),
            ));
            let weight = |(at, &x): (usize, &Val<'b>)| emitter.exp_of_gap(x - shifts[at * shifts.len() / frames.len()]);
            weights.push(Vec::from_iter(x.iter().enumerate().map(weight)));
            next.extend(maxima);
        }
        for (own, parts) in self.accumulators.iter().zip(old_parts).filter(|(own, _)| !own.is_maximum()) {
            let (operands, result) = (&own.of.operands, own.of.parts[0].1);
            let dtype = emitter.group.nodes[result].dtype;
            emitter.attribute_to(result);
            let terms = match (own.exponent, own.vector, &operands[..]) {
                (Some(x), ..) => weights[x].clone(),
                (None, None, &[left, right]) => {
                    let products =
                        at_points(left).zip(at_points(right)).map(|(left, right)| left.to(dtype) * right.to(dtype));
                    self.or_past_the_end(products.collect(), Scalar::Float(0.0))
                }
                _ => self.or_past_the_end(at_points(operands[0]).collect(), own.combine().identity(dtype)),
            };
            let scales = own.exponent.map(|x| &scales[x][..]);
            next.extend(match own.vector {
                Some((node, factor)) => self.work.products.add(&Vector { node, factor, parts }, scales, &terms),
                None => {
                    let scaled = |(row, &part): (usize, &Val<'b>)| scales.map_or(part, |scales| part * scales[row]);
                    self.join_rows(own.combine(), &Vec::from_iter(parts.iter().enumerate().map(scaled)), &terms)
                }
            });
        }
        next
    }

    /// Gives the `rows` their numbers, and returns the vectors.
    pub fn finish(&self, state: &[Val<'b>], rows: &mut [Frame<'_, 'b>]) -> Vec<(NodeId, Factor, Parts<'b>)> {
        let (maxima, parts) = self.apart(state);
        for (own, parts) in self.accumulators.iter().zip(&parts) {
            for &(part, id) in own.of.parts.iter().filter(|(_, id)| own.vector.is_none_or(|(node, _)| node != *id)) {
                let values = match own.exponent {
                    Some(x) if own.is_maximum() => maxima[x].to_vec(),
                    Some(x) if part == 0 => maxima[x].iter().map(|&maximum| finite(maximum)).collect(),
                    _ => self.join_teams(own.combine(), parts.to_vec()),
                };
                rows.iter_mut().zip(values).for_each(|(row, value)| row.values[id] = Some(value));
            }
        }
        let vectors = self.accumulators.iter().zip(parts);
        vectors.filter_map(|(own, parts)| own.vector.map(|(node, factor)| (node, factor, parts.to_vec()))).collect()
    }

    /// The points' `values`, with `neutral` in the columns that do not exist. Only the last tile pays for that.
    fn or_past_the_end(&self, values: Parts<'b>, neutral: Scalar) -> Parts<'b> {
        let (tiling, emitter) = (self.work.tiling, self.work.tiling.emitter);
        let (end, first) = (&tiling.columns(), emitter.frame(&emitter.mapping.row));
        let room: Expr = end - tiling.first_column() - tiling.tiles.columns;
        let Some(is_whole) = emitter.holds(&[room], &first).filter(|_| !tiling.is_whole[1]) else { return values };
        let masked = self.work.points.iter().zip(&values).map(|(point, &value)| {
            let exists = emitter.holds(&[below(&point.axes[COLUMN], end)], &emitter.frame(point));
            exists.map_or(value, |exists| exists.select(value, neutral.cast(value.dtype())))
        });
        tiling.branch(is_whole, || values.clone(), || masked.collect())
    }

    /// For each row, its `old` number joined with the values at its points.
    fn join_rows(&self, how: Combine, old: &[Val<'b>], values: &[Val<'b>]) -> Parts<'b> {
        let join = |(&old, values): (&Val<'b>, &[Val<'b>])| {
            let mut total = pairwise(values.to_vec(), |left, right| combine(how, left, right)).unwrap_or(old);
            while total.lanes() > old.lanes() {
                let [low, high] = halves(total);
                total = combine(how, low, high);
            }
            combine(how, old, total)
        };
        old.iter().zip(values.chunks(values.len() / old.len())).map(join).collect()
    }

    /// Each row's number, joined over the threads that share the row.
    fn join_teams(&self, how: Combine, rows: Parts<'b>) -> Parts<'b> {
        let reducers = vec![Reducer::Plain(how.into()); rows.len()];
        self.work.tiling.emitter.join_row(&reducers, rows.into_iter().map(|row| vec![row]).collect()).concat()
    }
}
