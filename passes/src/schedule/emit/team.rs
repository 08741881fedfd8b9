//! What the threads of a row do together: through shuffles in a warp, shared memory in a block, and peers' shared
//! memory in a cluster. The order of every join is fixed, so results repeat to the bit.

use primfuse_dialects::{DType, Expr, KernelOp, Type, Val};

use super::memory::{Address, Pointer};
use super::reducers::{State, or_identity};
use super::{Emitter, Frame};
use crate::group::Reducer;
use crate::schedule::mapping::{Counter, Lanes, Point, below};

pub(super) const WARP: i64 = 32;
/// Past this, joins reuse their shared memory, at the price of a barrier.
const MAX_FRESH_SHARED_BYTES: i64 = 16 << 10;

/// Each reducer with its own state, from states laid end to end.
fn apart<'s, 'b>(reducers: &'s [Reducer], mut states: &'s [Val<'b>]) -> impl Iterator<Item = (Reducer, &'s [Val<'b>])> {
    reducers.iter().map(move |&reducer| (reducer, states.split_off(..reducer.parts()).unwrap_or_default()))
}

impl<'b> Emitter<'_, 'b> {
    pub(super) fn thread(&self) -> Expr {
        Counter::Thread.up_to(self.mapping.threads as i64)
    }

    pub(super) fn barrier(&self, cluster: bool) {
        self.builder.effect(KernelOp::Barrier { cluster }, &[]);
    }

    /// The conditions that single out one thread of each team.
    pub(super) fn is_leader(&self) -> Vec<Expr> {
        let team = self.mapping.team;
        let rank = Counter::Block.up_to(&self.mapping.blocks).modulo(team.cluster as i64);
        vec![-self.thread().floor_div(team.stride).modulo(team.size), -rank]
    }

    /// The join of each reducer's states over all the lanes and threads of a row, in each of those threads.
    pub(super) fn join_row(&self, reducers: &[Reducer], states: Vec<State<'b>>) -> Vec<State<'b>> {
        let states: Vec<State> =
            reducers.iter().zip(states).map(|(&reducer, state)| self.join_lanes(reducer, state)).collect();
        // Scalars travel together and share their barriers. Vectors go one by one and share their memory.
        let together = if self.mapping.row.lanes.count() == 1 { reducers.len().max(1) } else { 1 };
        let batches = reducers.chunks(together).zip(states.chunks(together));
        let joined: State = batches.flat_map(|(reducers, states)| self.join_team(reducers, states.concat())).collect();
        apart(reducers, &joined).map(|(_, state)| state.to_vec()).collect()
    }

    pub(super) fn join_each(&self, reducers: &[Reducer], left: &[Val<'b>], right: &[Val<'b>]) -> State<'b> {
        apart(reducers, left)
            .zip(apart(reducers, right))
            .flat_map(|((reducer, left), (_, right))| self.join(reducer, left, right))
            .collect()
    }

    fn join_team(&self, reducers: &[Reducer], state: State<'b>) -> State<'b> {
        let team = self.mapping.team;
        let mut state = self.join_in_warp(reducers, state, team.stride, (team.stride * team.size).min(WARP));
        if team.stride * team.size > WARP {
            state = self.join_warps(reducers, &state, team.stride * team.size / WARP);
        }
        match (team.cluster, team.stride * self.mapping.row.lanes.count() as i64) {
            (1, _) => state,
            (_, 1) => self.join_blocks(reducers, &state),
            (_, rows) => self.join_blocks_by_row(reducers, &state, rows),
        }
    }

    /// Joins threads whose numbers differ in the bits from `low` up to, but not including, `high`.
    pub(super) fn join_in_warp(&self, reducers: &[Reducer], mut state: State<'b>, low: i64, high: i64) -> State<'b> {
        for bit in low.ilog2()..high.ilog2() {
            let other: State = state.iter().map(|&part| self.exchange(part, 1 << bit)).collect();
            state = self.join_each(reducers, &state, &other);
        }
        state
    }

    pub(super) fn exchange(&self, value: Val<'b>, xor: usize) -> Val<'b> {
        self.builder.op(KernelOp::Exchange { xor }, &[value], value.ty())
    }

    fn join_warps(&self, reducers: &[Reducer], state: &[Val<'b>], warps: i64) -> State<'b> {
        let (row, thread) = (self.frame(&self.mapping.row), self.thread());
        let (stride, lanes) = (self.mapping.team.stride, row.point.lanes.count() as i64);
        let buffers = self.team_buffers(state, self.mapping.threads as i64 / WARP * stride * lanes);
        let cell = |warp: Expr, guard: Vec<Expr>| Address {
            index: (warp * stride + thread.modulo(stride)) * lanes + Counter::Lane.up_to(lanes),
            guard,
        };
        let own = cell(thread.floor_div(WARP), vec![below(&thread.modulo(WARP), &stride.into())]);
        buffers.iter().zip(state).for_each(|(buffer, &part)| self.store(buffer, &own, part, &row));
        self.barrier(false);

        if lanes > 1 {
            self.join_warps_by_lane(reducers, &buffers, warps);
            let total = cell(thread.floor_div(WARP * warps) * warps, Vec::new());
            return buffers.iter().map(|buffer| self.load(buffer, &[(&total, &row)])[0]).collect();
        }

        // A warp's threads of one row each read a share of the warps' states, and then join those.
        let readers = (WARP / stride).min(warps);
        let first = thread.floor_div(WARP * warps) * warps + thread.floor_div(stride).modulo(readers);
        let read = |turn: i64| -> State<'b> {
            let address = cell(&first + turn * readers, Vec::new());
            buffers.iter().map(|buffer| self.load(buffer, &[(&address, &row)])[0]).collect()
        };
        let share = (1..warps / readers).fold(read(0), |share, turn| self.join_each(reducers, &share, &read(turn)));
        self.join_in_warp(reducers, share, stride, stride * readers)
    }

    /// Joins each team's states into those of its first warp. A thread takes one lane at a time, so that no join is done
    /// twice and few registers are needed.
    fn join_warps_by_lane(&self, reducers: &[Reducer], buffers: &[Pointer<'b>], warps: i64) {
        let each_warp = self.mapping.team.stride * self.mapping.row.lanes.count() as i64;
        let (team, member) = (self.thread().floor_div(WARP * warps), self.thread().modulo(WARP * warps));
        let point = Point::new(Vec::new(), Lanes::line(1), []);
        let scalar = Frame { point: &point, values: Vec::new() };
        for first in (0..each_warp).step_by((WARP * warps) as usize) {
            let lane = &member + first;
            let at = |warp: i64| Address {
                index: (&team * warps + warp) * each_warp + &lane,
                guard: vec![below(&lane, &each_warp.into())],
            };
            let read = |warp: i64| -> State<'b> {
                buffers.iter().map(|buffer| self.load(buffer, &[(&at(warp), &scalar)])[0]).collect()
            };
            let total = (1..warps).fold(read(0), |total, warp| self.join_each(reducers, &total, &read(warp)));
            buffers.iter().zip(total).for_each(|(buffer, part)| self.store(buffer, &at(0), part, &scalar));
        }
        self.barrier(false);
    }

    /// Shared memory for each part of a state, free to be written.
    fn team_buffers(&self, state: &[Val<'b>], elements: i64) -> Vec<Pointer<'b>> {
        let mut pool = self.team_buffers.borrow_mut();
        let used: i64 = pool.iter().map(|buffer| elements * buffer.val.dtype().size() as i64).sum();
        let mut reusable = if used >= MAX_FRESH_SHARED_BYTES { pool.clone() } else { Vec::new() };
        if !reusable.is_empty() || self.mapping.row_trips.is_some() {
            self.barrier(false);
        }
        let take = |part: &Val| match reusable.iter().position(|buffer| buffer.val.dtype() == part.dtype()) {
            Some(position) => reusable.remove(position),
            None => {
                pool.push(self.shared(part.dtype(), elements));
                pool[pool.len() - 1].clone()
            }
        };
        state.iter().map(take).collect()
    }

    fn join_blocks(&self, reducers: &[Reducer], state: &[Val<'b>]) -> State<'b> {
        let (row, thread, blocks) = (self.frame(&self.mapping.row), self.thread(), self.mapping.team.cluster as i64);
        let buffers: Vec<Pointer> = state.iter().map(|part| self.shared(part.dtype(), 1)).collect();
        let own = Address { index: Expr::ZERO, guard: vec![-thread.clone()] };
        buffers.iter().zip(state).for_each(|(buffer, &part)| self.store(buffer, &own, part, &row));
        self.barrier(true);

        let readers = (blocks as u64).next_power_of_two() as i64;
        let peer = thread.modulo(readers);
        let (first, rank) =
            (self.scalar_index(&Expr::ZERO), self.scalar_index(&peer.minimum(blocks - 1)).to(DType::I32));
        let read = |buffer: &Pointer<'b>| {
            self.builder.op(KernelOp::LoadPeer, &[buffer.val, first, rank], Type::scalar(buffer.val.dtype()))
        };
        let (states, exists): (State, _) =
            (buffers.iter().map(read).collect(), self.holds(&[below(&peer, &blocks.into())], &row));
        let share = apart(reducers, &states)
            .flat_map(|(reducer, state)| or_identity(reducer, state.to_vec(), exists))
            .collect();
        self.join_in_warp(reducers, share, 1, readers)
    }

    /// The same for blocks that have several `rows` side by side. One thread asks the peers about each.
    fn join_blocks_by_row(&self, reducers: &[Reducer], state: &[Val<'b>], rows: i64) -> State<'b> {
        let (row, thread, team) = (self.frame(&self.mapping.row), self.thread(), self.mapping.team);
        let lanes = row.point.lanes.count() as i64;
        let arrays = || Vec::from_iter(state.iter().map(|part| self.shared(part.dtype(), rows)));
        let (shares, totals) = (arrays(), arrays());
        let cells = |guard| Address { index: thread.modulo(team.stride) * lanes + Counter::Lane.up_to(lanes), guard };
        let own = cells(vec![below(&thread, &team.stride.into())]);
        shares.iter().zip(state).for_each(|(share, &part)| self.store(share, &own, part, &row));
        self.barrier(true);

        let point = Point::new(Vec::new(), Lanes::line(1), []);
        let scalar = Frame { point: &point, values: Vec::new() };
        for first in (0..rows).step_by(self.mapping.threads) {
            let at = Address { index: &thread + first, guard: vec![below(&(&thread + first), &rows.into())] };
            let index = self.scalar_index(&at.index.minimum(rows - 1));
            let read = |peer: usize| -> State<'b> {
                let rank = self.scalar_index(&(peer as i64).into()).to(DType::I32);
                let load = |share: &Pointer<'b>| {
                    self.builder.op(KernelOp::LoadPeer, &[share.val, index, rank], Type::scalar(share.val.dtype()))
                };
                shares.iter().map(load).collect()
            };
            let joined = (1..team.cluster).fold(read(0), |joined, peer| self.join_each(reducers, &joined, &read(peer)));
            totals.iter().zip(joined).for_each(|(total, part)| self.store(total, &at, part, &scalar));
        }
        self.barrier(false);
        totals.iter().map(|total| self.load(total, &[(&cells(Vec::new()), &row)])[0]).collect()
    }
}
