//! The arithmetic of each reducer: its empty state, the state of a batch of elements, and the join of two states.

use primfuse_dialects::{Combine, DType, Scalar, Type, Val};

use super::{Emitter, Frame};
use crate::group::{Kind, Reducer};
use crate::schedule::job::Accumulator;

/// One value for each part of a reducer.
pub(super) type State<'b> = Vec<Val<'b>>;

pub(super) fn combine<'b>(how: Combine, left: Val<'b>, right: Val<'b>) -> Val<'b> {
    left.builder.map(how.op(), &[left, right])
}

/// Joins neighbours, then their results: shorter chains of latency and of rounding than a running total has.
pub(super) fn pairwise<T>(mut items: Vec<T>, join: impl Fn(T, T) -> T) -> Option<T> {
    while items.len() > 1 {
        let mut rest = items.into_iter();
        items = std::iter::from_fn(|| {
            rest.next().map(|left| match rest.next() {
                Some(right) => join(left, right),
                None => left,
            })
        })
        .collect();
    }
    items.pop()
}

fn multiply_add<'b>(left: Val<'b>, right: Val<'b>, sum: Val<'b>) -> Val<'b> {
    if sum.dtype().is_float() { left.fma(right, sum) } else { left * right + sum }
}

pub(super) fn halves(vector: Val) -> [Val; 2] {
    let half = vector.lanes() / 2;
    [vector.pick(0..half), vector.pick(half..2 * half)]
}

fn extremum(greatest: bool) -> Combine {
    if greatest { Combine::Max } else { Combine::Min }
}

/// The count of a state of [`Reducer::Ties`], if its value is the `best`.
fn tied<'b>(state: &[Val<'b>], best: Val<'b>) -> Val<'b> {
    state[0].eq(best).select(state[1], 0)
}

fn largest_finite(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::MAX } else { f32::MAX.into() }
}

/// A maximum as a shift: subtracting it from an infinity must not give NaN.
pub(super) fn finite(maximum: Val) -> Val {
    let limit = largest_finite(maximum.dtype());
    maximum.max(-limit).min(limit)
}

/// The state of no elements, with the types of `like`.
pub(super) fn identity<'b>(reducer: Reducer, like: &[Val<'b>]) -> State<'b> {
    let value = |part: usize, dtype: DType| match (reducer, part) {
        (Reducer::Plain(kind), 0) => kind.combine().identity(dtype),
        (Reducer::Plain(_), _) => Scalar::highest(dtype),
        (Reducer::Ties { greatest }, 0) => extremum(greatest).identity(dtype),
        (Reducer::SumExp, 0) => Scalar::Float(-largest_finite(dtype)),
        _ => Scalar::Float(0.0),
    };
    like.iter().enumerate().map(|(part, val)| val.constant(value(part, val.dtype()))).collect()
}

/// `state` where `exists`, and the identity elsewhere.
pub(super) fn or_identity<'b>(reducer: Reducer, state: State<'b>, exists: Option<Val<'b>>) -> State<'b> {
    let Some(exists) = exists else { return state };
    state.iter().zip(identity(reducer, &state)).map(|(&part, empty)| exists.select(part, empty)).collect()
}

impl<'b> Emitter<'_, 'b> {
    /// Whether the lanes of a point lie along its row and are joined at once, which keeps a GPU thread's state small.
    /// A sort's row may end within a vector.
    fn joins_lanes_early(&self) -> bool {
        self.is_gpu && self.mapping.row.lanes.count() == 1 && !self.group.has_sort()
    }

    pub(super) fn initial_state(&self, accumulator: &Accumulator) -> State<'b> {
        let points = self.mapping.sweeps.iter().flat_map(|sweep| &sweep.points);
        let lanes =
            if self.joins_lanes_early() { 1 } else { points.map(|point| point.lanes.count()).max().unwrap_or(1) };
        let part = |part: usize| {
            let operand = &self.group.nodes[accumulator.operands[part.min(accumulator.operands.len() - 1)]];
            let is_position = part == 1 && matches!(operand.kind, Kind::Index(_));
            // Rows side by side have all seen the same number of elements.
            let is_shared_count =
                accumulator.reducer == Reducer::Moments && part == 0 && accumulator.operands.len() == 1;
            let lanes = if is_shared_count && self.is_gpu { 1 } else { lanes };
            let dtype = match accumulator.reducer {
                Reducer::Dot => self.group.nodes[accumulator.parts[0].1].dtype,
                _ if is_position => self.index_dtype,
                _ => operand.dtype,
            };
            self.builder.constant(0, Type::Vector(dtype, lanes))
        };
        identity(accumulator.reducer, &(0..accumulator.reducer.parts()).map(part).collect::<Vec<_>>())
    }

    /// Adds the elements at `frames` to `state`.
    pub(super) fn absorb(&self, accumulator: &Accumulator, frames: &[Frame<'_, 'b>], state: &mut State<'b>) {
        let reducer = accumulator.reducer;
        for batch in frames.chunk_by(|left, right| left.point.mask == right.point.mask) {
            let element = |frame: &Frame<'_, 'b>| -> State<'b> {
                let operands = accumulator.operands.iter().zip(state.iter().cycle());
                operands
                    .map(|(&operand, part)| frame.value(operand).to(part.dtype()).splat(frame.point.lanes.count()))
                    .collect()
            };
            let elements: Vec<State> = batch.iter().map(element).collect();
            if let (Reducer::Dot, [only], []) = (reducer, &elements[..], &batch[0].point.mask[..])
                && let &[left, right] = &only[..]
                && left.ty() == state[0].ty()
            {
                state[0] = multiply_add(left, right, state[0]);
                continue;
            }
            let own = self.batch_state(reducer, elements);
            *state = self.join(reducer, state, &or_identity(reducer, own, self.holds(&batch[0].point.mask, &batch[0])));
        }
    }

    fn batch_state(&self, reducer: Reducer, elements: Vec<State<'b>>) -> State<'b> {
        let early = self.joins_lanes_early();
        let total = |how: Combine, values: Vec<Val<'b>>| {
            let mut total = pairwise(values, |left, right| combine(how, left, right)).expect("a batch is not empty");
            while early && total.lanes() > 1 {
                let [low, high] = halves(total);
                total = combine(how, low, high);
            }
            total
        };
        let each = |map: &dyn Fn(&State<'b>) -> Val<'b>| elements.iter().map(map).collect::<Vec<_>>();
        let values = each(&|element| element[0]);
        match reducer {
            Reducer::Plain(kind) if kind.is_positional() => {
                let best = total(kind.combine(), values);
                let position = |element: &State<'b>| {
                    (element[0].eq(best) | element[0].is_nan()).select(element[1], Scalar::highest(element[1].dtype()))
                };
                vec![best, total(Combine::Min, each(&position))]
            }
            Reducer::Plain(kind) => vec![total(kind.combine(), values)],
            Reducer::Ties { greatest } => {
                let best = total(extremum(greatest), values);
                vec![best, total(Combine::Sum, each(&|element| tied(element, best)))]
            }
            Reducer::Dot if elements[0].len() == 1 => vec![total(Combine::Sum, values)],
            Reducer::Dot => {
                let add = |sum: Val<'b>, factors: &State<'b>| multiply_add(factors[0], factors[1], sum);
                vec![total(Combine::Sum, vec![elements[1..].iter().fold(values[0] * elements[0][1], add)])]
            }
            _ if elements[0].len() > 1 => {
                let joined = pairwise(elements, |left, right| self.join(reducer, &left, &right)).unwrap_or_default();
                if early { self.join_lanes(reducer, joined) } else { joined }
            }
            Reducer::SumExp => {
                let shift = finite(total(Combine::Max, values));
                vec![shift, total(Combine::Sum, each(&|element| self.exp_of_gap(element[0] - shift)))]
            }
            Reducer::DotExp => unreachable!("only nests have it"),
            Reducer::Moments => {
                let count = (values.len() * if early { values[0].lanes() } else { 1 }) as f64;
                let mean = total(Combine::Sum, values) * (1.0 / count);
                let gaps = each(&|element| element[0] - mean);
                let squares = gaps[1..].iter().fold(gaps[0] * gaps[0], |sum, &gap| gap.fma(gap, sum));
                vec![self.builder.constant(count, Type::scalar(mean.dtype())), mean, total(Combine::Sum, vec![squares])]
            }
        }
    }

    /// The terms that decide a sum of exponentials have small arguments, where the fast `exp` is within two ulps.
    pub(super) fn exp_of_gap(&self, gap: Val<'b>) -> Val<'b> {
        let before = self.builder.set_approximate(self.is_gpu);
        let value = gap.exp();
        self.builder.set_approximate(before);
        value
    }

    pub(super) fn join(&self, reducer: Reducer, left: &[Val<'b>], right: &[Val<'b>]) -> State<'b> {
        match (reducer, left, right) {
            (Reducer::Plain(kind), &[a, at_a], &[b, at_b]) => {
                let best = combine(kind.combine(), a, b);
                let claim = |value: Val<'b>, at: Val<'b>| {
                    (value.eq(best) | value.is_nan()).select(at, Scalar::highest(at.dtype()))
                };
                vec![best, claim(a, at_a).min(claim(b, at_b))]
            }
            (Reducer::Plain(kind), ..) => vec![combine(kind.combine(), left[0], right[0])],
            (Reducer::Ties { greatest }, ..) => {
                let best = combine(extremum(greatest), left[0], right[0]);
                vec![best, tied(left, best) + tied(right, best)]
            }
            (Reducer::Dot, ..) => vec![left[0] + right[0]],
            (Reducer::SumExp | Reducer::DotExp, ..) => {
                let shift = left[0].max(right[0]);
                vec![shift, left[1].fma(self.exp_of_gap(left[0] - shift), right[1] * self.exp_of_gap(right[0] - shift))]
            }
            (Reducer::Moments, ..) => {
                let (count, gap) = (left[0] + right[0], right[1] - left[1]);
                let before = self.builder.set_approximate(self.is_gpu);
                let step = gap * (right[0] / count.max(1.0));
                self.builder.set_approximate(before);
                vec![count, left[1] + step, (gap * left[0]).fma(step, left[2] + right[2])]
            }
        }
    }

    /// Joins the lanes of a state, unless each lane is a row of its own.
    pub(super) fn join_lanes(&self, reducer: Reducer, mut state: State<'b>) -> State<'b> {
        while state[0].lanes() > self.mapping.row.lanes.count() {
            let (low, high): (State, State) = state.into_iter().map(|part| halves(part).into()).unzip();
            state = self.join(reducer, &low, &high);
        }
        state
    }
}
