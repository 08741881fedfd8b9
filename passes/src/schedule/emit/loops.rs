//! Loops, and what they carry from trip to trip.
//!
//! A running sum of like terms rounds the same way each time, so its error grows with their number. One CPU thread may
//! take a row of a million, so a long loop runs in *laps*: each sums from zero, and the laps are added up in `f64`.

use primfuse_dialects::{DType, Expr, KernelOp, Reduction, Type, Val};

use super::reducers::{State, identity};
use super::{Emitter, Progress};
use crate::group::Reducer;
use crate::schedule::job::Pass;
use crate::schedule::mapping::Counter;

/// A running sum of this many terms errs about as much as eager's.
const LAP_TRIPS: i64 = 32;

fn converted<'b>(state: &[Val<'b>], dtype: DType) -> State<'b> {
    state.iter().map(|part| part.to(dtype)).collect()
}

impl<'b> Emitter<'_, 'b> {
    /// Emits a loop counted by `counter`, and returns what its last trip yields.
    pub(super) fn repeat(
        &self,
        counter: Counter,
        trips: &Expr,
        initial: Vec<Val<'b>>,
        body: impl FnOnce(&[Val<'b>]) -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        if (trips - 1).is_negative() {
            return initial;
        }
        self.count_to(self.scalar_index(trips), initial, |number, carried| {
            self.counters.borrow_mut()[counter as usize] = Some(number);
            body(carried)
        })
    }

    /// Emits the loop of a sweep, whose `trip` advances the `progress` of `pass`.
    pub(super) fn sweep(
        &self,
        trips: &Expr,
        pass: &Pass,
        progress: &mut Progress<'b>,
        trip: impl FnOnce(&mut Progress<'b>),
    ) {
        let is_long = !self.is_gpu && !(Expr::from(LAP_TRIPS) - trips).is_non_negative();
        let is_rounded_sum = |&at: &usize| {
            matches!(pass.accumulators[at].reducer, Reducer::Plain(Reduction::Sum) | Reducer::Moments)
                && progress.accumulators[at][0].dtype().is_float()
        };
        let sums =
            (0..pass.accumulators.len()).filter(is_rounded_sum).map(|at| (at, progress.accumulators[at].clone()));
        let sums: Vec<(usize, State)> = sums.collect();
        if !is_long || sums.is_empty() {
            let initial = progress.carried();
            let last = self.repeat(Counter::Trip, trips, initial, |carried| progress.advanced(carried, trip));
            return progress.resume(&last);
        }

        let lap = |number: Val<'b>, progress: &mut Progress<'b>| {
            let restart = |(at, like): &(usize, State<'b>)| {
                std::mem::replace(&mut progress.accumulators[*at], identity(pass.accumulators[*at].reducer, like))
            };
            let totals: Vec<State> = sums.iter().map(restart).collect();
            let first = number * LAP_TRIPS;
            let length = (self.scalar_index(trips) - first).min(LAP_TRIPS);
            let last = self.count_to(length, progress.carried(), |step, carried| {
                self.counters.borrow_mut()[Counter::Trip as usize] = Some(first + step);
                progress.advanced(carried, trip)
            });
            progress.resume(&last);
            for (&(at, _), total) in sums.iter().zip(totals) {
                let own = converted(&progress.accumulators[at], DType::F64);
                progress.accumulators[at] = self.join(pass.accumulators[at].reducer, &total, &own);
            }
        };
        sums.iter().for_each(|(at, state)| progress.accumulators[*at] = converted(state, DType::F64));
        let laps = self.scalar_index(&trips.ceil_div(LAP_TRIPS));
        let last = self.count_to(laps, progress.carried(), |number, carried| {
            progress.advanced(carried, |progress| lap(number, progress))
        });
        progress.resume(&last);
        for (at, like) in sums {
            progress.accumulators[at] = converted(&progress.accumulators[at], like[0].dtype());
        }
    }

    fn count_to(
        &self,
        trips: Val<'b>,
        initial: Vec<Val<'b>>,
        body: impl FnOnce(Val<'b>, &[Val<'b>]) -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let operands = [vec![trips], initial].concat();
        let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect();
        let region = self.builder.region(types.clone(), |params| body(params[0], &params[1..]));
        self.builder.op_with(KernelOp::For, &operands, types[1..].to_vec(), vec![region])
    }
}
