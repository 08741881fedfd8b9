//! Splits the columns of a nest that has one pass. Each chunk becomes a batch of its own, and plain groups then join them.

use primfuse_dialects::{Expr, Layout};

use super::{Scratch, keep};
use crate::group::nest::{BATCH, COLUMN, ROW, inner, width_of};
use crate::group::{BufferId, Copier, Group, Kind, NodeId, Reducer, Write};
use crate::schedule::job::Job;

/// What a chunk leaves of one part of an accumulator.
struct State {
    buffer: BufferId,
    /// The extent of the inner position, or 1 for a number.
    width: i64,
}

pub(in crate::schedule) fn split_nest(job: &Job, chunk: i64, scratch: &mut Scratch) -> Vec<Job> {
    let (group, pass) = (&job.group, job.passes().swap_remove(0));
    let (widths, chunks) =
        (group.as_nest().map(|nest| nest.widths).unwrap_or_default(), group.axes[COLUMN].ceil_div(chunk));
    let place = |state: &State, at: [&Expr; 4]| {
        let shape = [chunks.clone(), group.axes[BATCH].clone(), group.axes[ROW].clone(), state.width.into()];
        Expr::dot(&at.map(Expr::clone)[..3 + usize::from(state.width > 1)], &Layout::contiguous(&shape).strides)
    };

    let mut partial = Group::new(&[&chunks * &group.axes[BATCH], group.axes[ROW].clone()], &[chunk.into()]);
    let own = partial.positions();
    let (number, batch) = (own[BATCH].floor_div(&group.axes[BATCH]), own[BATCH].modulo(&group.axes[BATCH]));
    let positions = [batch.clone(), own[ROW].clone(), &number * chunk + &own[COLUMN]];
    let (mut copier, mut states) = (Copier::new(group, &positions), Vec::new());
    for accumulator in &pass.accumulators {
        let (reducer, operands) = (accumulator.reducer, copier.copy(&mut partial, &accumulator.operands, &mut keep));
        let (dtype, last) = (group.nodes[accumulator.parts[0].1].dtype, accumulator.operands[operands.len() - 1]);
        let mut leave = |part: usize| {
            let width = widths[last].filter(|_| part + 1 == reducer.parts()).unwrap_or(1);
            let state = State { buffer: scratch.add(dtype, partial.rows() * width), width };
            let value = partial.add(Kind::Reduce { reducer, part }, &operands, dtype);
            let index = place(&state, [&number, &batch, &own[ROW], &inner(width)]);
            partial.writes.push(Write::new(state.buffer, index, value, true));
            state
        };
        states.push(Vec::from_iter((0..reducer.parts()).map(&mut leave)));
    }
    let is_ragged = !group.axes[COLUMN].is_multiple_of(&chunk.into());
    let remaining = is_ragged.then(|| &group.axes[COLUMN] - &number * chunk);

    let finish = |writes: &[&Write]| {
        let width = width_of(&writes[0].index).map(Expr::from);
        let mut joining =
            Group::new(&[group.parallel_axes(), width.as_slice()].concat(), std::slice::from_ref(&chunks));
        let own = joining.positions();
        let (number, inner) = (&own[joining.parallel], width.map_or(Expr::ZERO, |_| own[COLUMN].clone()));
        let positions = [own[BATCH].clone(), own[ROW].clone(), Expr::ZERO, inner.clone()];
        let mut copier = Copier::new(group, &positions);
        for (accumulator, states) in pass.accumulators.iter().zip(&states) {
            let dtype = group.nodes[accumulator.parts[0].1].dtype;
            let read = |state: &State| {
                joining.read(state.buffer, place(state, [number, &own[BATCH], &own[ROW], &inner]), dtype)
            };
            let operands: Vec<NodeId> = states.iter().map(read).collect();
            let reducer = if accumulator.reducer == Reducer::DotExp { Reducer::SumExp } else { accumulator.reducer };
            for &(part, id) in &accumulator.parts {
                copier.copies[id] = Some(joining.add(Kind::Reduce { reducer, part }, &operands, dtype));
            }
        }
        joining.writes = writes.iter().map(|write| copier.copy_write(&mut joining, write, &mut keep)).collect();
        Job::new(joining.pruned())
    };
    let finishes = group.row_writes_by_width();
    [Job { group: partial.pruned(), remaining }]
        .into_iter()
        .chain(finishes.iter().map(|writes| finish(writes)))
        .collect()
}
