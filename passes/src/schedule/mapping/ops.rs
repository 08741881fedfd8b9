//! A mapping as ops of the map dialect, and back.

use primfuse_dialects::{Builder, Expr, Function, MapOp, Op, OpKind, Val};

use super::{
    Detour, HeldReads, Lanes, LookAhead, Mapping, NestTiles, Point, Prefetch, Span, Stream, Sweep, Team, Tiles,
};
use crate::group::{Written, data_of, rename_data};

fn unless_zero(expr: &Expr) -> Option<Expr> {
    (*expr != 0).then(|| expr.clone())
}

impl Lanes {
    fn sides(self) -> Vec<usize> {
        vec![self.outer as usize, self.inner as usize]
    }

    fn from_sides(sides: &[usize]) -> Self {
        Self { outer: sides[0] as i64, inner: sides[1] as i64 }
    }
}

impl Mapping {
    /// Appends the mapping to the function that its group has been `written` into.
    pub fn write_into(&self, builder: &Builder, written: &Written) {
        let add = |op: MapOp| builder.effect(op, &[]);
        add(MapOp::Grid {
            blocks: self.blocks.clone(),
            threads: self.threads,
            row_trips: self.row_trips.clone(),
            bin: unless_zero(&self.bin),
            row_cache: self.row_cache.map(|length| length as usize),
        });
        let Team { size, stride, cluster } = self.team;
        add(MapOp::Team { size: size as usize, stride: stride as usize, cluster });
        add(MapOp::Row { axes: self.row.axes.clone(), lanes: self.row.lanes.sides(), mask: self.row.mask.clone() });
        for sweep in &self.sweeps {
            add(MapOp::Sweep { trips: sweep.trips.clone() });
            for Point { axes, lanes, mask, held_at } in &sweep.points {
                let held_at = unless_zero(held_at).filter(|_| self.held_reads.is_some() || self.detour.is_some());
                add(MapOp::Point { axes: axes.clone(), lanes: lanes.sides(), mask: mask.clone(), held_at });
            }
            for Point { axes, lanes, mask, held_at } in &sweep.partners {
                let held_at = unless_zero(held_at);
                add(MapOp::Partner { axes: axes.clone(), lanes: lanes.sides(), mask: mask.clone(), held_at });
            }
        }
        for Span { buffer, start, capacity, remaining } in &self.spans {
            let span = MapOp::Span { start: start.clone(), capacity: *capacity as usize, remaining: remaining.clone() };
            builder.effect(span, &[written.pointer(*buffer)]);
        }
        for Prefetch { pass, buffer, index } in &self.prefetches {
            builder.effect(MapOp::Prefetch { pass: *pass, index: index.clone() }, &[written.pointer(*buffer)]);
        }
        for &LookAhead { pass, buffer, ref index, axis, distance } in &self.looks_ahead {
            let data = data_of(index);
            let index = rename_data(index, &|id| data.iter().position(|&own| own == id).unwrap_or(0));
            let operands = [written.pointer(buffer)].into_iter().chain(data.iter().map(|&id| written.nodes[id]));
            let op = MapOp::LookAhead { pass, index, axis, distance: distance as usize };
            builder.effect(op, &Vec::from_iter(operands));
        }
        for Stream { buffer, share, length, end } in &self.streams {
            let stream = MapOp::Stream { share: share.clone(), length: *length as usize, end: end.clone() };
            builder.effect(stream, &[written.pointer(*buffer)]);
        }
        if let Some(HeldReads { nodes, capacity }) = &self.held_reads {
            let reads: Vec<Val> = nodes.iter().map(|&node| written.nodes[node]).collect();
            builder.effect(MapOp::Hold { capacity: *capacity as usize }, &reads);
        }
        if let Some(Detour { buffers, capacity }) = &self.detour {
            let pointers: Vec<Val> = buffers.iter().map(|&buffer| written.pointer(buffer)).collect();
            builder.effect(MapOp::Detour { capacity: *capacity as usize }, &pointers);
        }
        if let Some(NestTiles { rows, columns, by, holds_rows }) = self.nest {
            add(MapOp::Nest { rows: rows as usize, columns: columns as usize, by, holds_rows });
        }
        if let Some(tiles) = &self.tiles {
            let [height, width, columns, sharing, pitch] =
                [tiles.height, tiles.width, tiles.columns, tiles.sharing, tiles.pitch].map(|count| count as usize);
            add(MapOp::Tiles { along_depth: tiles.along_depth, height, width, columns, sharing, pitch });
            for Point { axes, mask, held_at, .. } in &tiles.results {
                add(MapOp::Result { axes: axes.clone(), mask: mask.clone(), held_at: held_at.clone() });
            }
            tiles.staging.iter().for_each(|staging| staging.write_into(builder, written));
        }
    }

    /// The mapping of a verified, mapped group. `ids` has the buffer or the node of each value.
    pub fn from_function(group: &Function, ids: &[usize]) -> Self {
        Self::from_ops(&group.body.ops, ids)
    }

    fn from_ops(ops: &[Op], ids: &[usize]) -> Self {
        let mut mapping = Self::new(Expr::ZERO, 1, Vec::new());
        for (position, op) in ops.iter().enumerate() {
            let OpKind::Map(own) = &op.kind else { continue };
            let operands: Vec<usize> = op.operands.iter().map(|operand| ids[operand.index()]).collect();
            match (**own).clone() {
                MapOp::Grid { blocks, threads, row_trips, bin, row_cache } => {
                    if let Some(tiles) = &mut mapping.tiles {
                        tiles.staging = Some(Self::from_ops(&ops[position..], ids).into());
                        break;
                    }
                    let (bin, row_cache) = (bin.unwrap_or_default(), row_cache.map(|length| length as i64));
                    mapping = Self { blocks, threads, row_trips, bin, row_cache, ..mapping };
                }
                MapOp::Team { size, stride, cluster } => {
                    mapping.team = Team { size: size as i64, stride: stride as i64, cluster };
                }
                MapOp::Row { axes, lanes, mask } => mapping.row = Point::new(axes, Lanes::from_sides(&lanes), mask),
                MapOp::Sweep { trips } => mapping.sweeps.push(Sweep { trips, ..Sweep::once(Vec::new()) }),
                MapOp::Point { axes, lanes, mask, held_at } => {
                    let point = Point::new(axes, Lanes::from_sides(&lanes), mask);
                    if let Some(sweep) = mapping.sweeps.last_mut() {
                        sweep.points.push(Point { held_at: held_at.unwrap_or_default(), ..point });
                    }
                }
                MapOp::Partner { axes, lanes, mask, held_at } => {
                    let point = Point::new(axes, Lanes::from_sides(&lanes), mask);
                    if let Some(sweep) = mapping.sweeps.last_mut() {
                        sweep.partners.push(Point { held_at: held_at.unwrap_or_default(), ..point });
                    }
                }
                MapOp::Tiles { along_depth, height, width, columns, sharing, pitch } => {
                    let [height, width, columns, sharing, pitch] =
                        [height, width, columns, sharing, pitch].map(|count| count as i64);
                    let (results, staging) = Default::default();
                    mapping.tiles =
                        Some(Tiles { along_depth, height, width, columns, sharing, pitch, results, staging });
                }
                MapOp::Nest { rows, columns, by, holds_rows } => {
                    mapping.nest = Some(NestTiles { rows: rows as i64, columns: columns as i64, by, holds_rows });
                }
                MapOp::Result { axes, mask, held_at } => {
                    if let Some(tiles) = &mut mapping.tiles {
                        tiles.results.push(Point { held_at, ..Point::new(axes, Lanes::line(1), mask) });
                    }
                }
                MapOp::Span { start, capacity, remaining } => {
                    mapping.spans.push(Span { buffer: operands[0], start, capacity: capacity as i64, remaining });
                }
                MapOp::Prefetch { pass, index } => {
                    mapping.prefetches.push(Prefetch { pass, buffer: operands[0], index })
                }
                MapOp::LookAhead { pass, index, axis, distance } => {
                    let (index, distance) = (rename_data(&index, &|id| operands[1 + id]), distance as i64);
                    mapping.looks_ahead.push(LookAhead { pass, buffer: operands[0], index, axis, distance });
                }
                MapOp::Stream { share, length, end } => {
                    mapping.streams.push(Stream { buffer: operands[0], share, length: length as i64, end });
                }
                MapOp::Detour { capacity } => {
                    mapping.detour = Some(Detour { buffers: operands, capacity: capacity as i64 });
                }
                MapOp::Hold { capacity } => {
                    mapping.held_reads = Some(HeldReads { nodes: operands, capacity: capacity as i64 });
                }
            }
        }
        mapping
    }
}
