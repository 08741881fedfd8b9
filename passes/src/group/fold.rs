//! Groups whose points each do the work of several points of another.

use primfuse_dialects::{Expr, ScalarOp};

use super::{Copier, Group, Hint, Kind, Reducer, Write, fold_constants};

/// Longer rows are not held on chip, and need their reductions in the forms that the online ones come from.
/// Plain sums have no such form.
const MAX_FOLDED_ROW: i64 = 8192;

impl Group {
    /// Each way to have a point for so many `parts`: short axes whole, neighbours, or the same place in each part of an axis.
    pub fn folds(&self, parts: i64, hint: Hint) -> impl Iterator<Item = Self> {
        // A row that is too long may still be folded with its neighbours.
        let axes =
            if self.has_short_rows(hint) || self.has_only_plain_sums() { self.axes.len() } else { self.parallel };
        let axes = if self.is_ordered() { 0 } else { axes };
        let ways = (0..axes).rev().flat_map(|axis| [(axis, true), (axis, false)]);
        let along_one = ways.filter_map(move |(axis, are_neighbours)| self.folded(axis, parts, are_neighbours));
        let along_two = std::iter::once_with(move || {
            let mut short = (0..axes).filter_map(|axis| Some((axis, self.axes[axis].as_const()?)));
            let mut next = || short.find(|&(_, extent)| extent < parts && parts % extent == 0);
            let [first, second] = [next()?, next()?];
            (first.1 * second.1 == parts).then_some(())?;
            self.folded(first.0, first.1, true)?.folded(second.0, second.1, true)
        });
        along_one.chain(along_two.flatten()).map(move |folded| folded.normalized(hint))
    }

    /// Whether a point may take several elements of its row, whatever the reductions.
    pub fn has_short_rows(&self, hint: Hint) -> bool {
        hint(&self.row_length()) <= MAX_FOLDED_ROW
    }

    /// With `parts` places of `axis` at each point: neighbours, or the same place in each part.
    pub fn folded(&self, axis: usize, parts: i64, are_neighbours: bool) -> Option<Self> {
        let (extent, mut axes) = (self.axes[axis].exact_div(&parts.into())?, self.axes.clone());
        axes[axis] = extent.clone();
        let mut folded = Self::new(&axes[..self.parallel], &axes[self.parallel..]);
        let point = |part: i64| {
            let mut point = folded.positions();
            point[axis] = if are_neighbours { &point[axis] * parts + part } else { &point[axis] + &extent * part };
            point
        };
        let points = Vec::from_iter((0..parts).map(point));
        if axis >= self.parallel {
            return (folded.row_length() != 1).then(|| self.at_points_of_a_row(folded, &points))?;
        }
        points.iter().for_each(|point| Copier::new(self, point).copy_writes(&mut folded, &mut fold_constants));
        Some(folded)
    }

    /// With a point for each place along the parallel axes before `start`. All later axes are written out within it.
    pub fn as_records(&self, start: usize, hint: Hint) -> Option<Self> {
        let flat = if self.is_reduction() { self.with_rows_written_out()? } else { self.clone() };
        let fold = |flat: Self, axis: usize| flat.folded(axis, flat.axes[axis].as_const()?, true);
        Some((start..self.parallel).try_fold(flat, fold)?.pruned().normalized(hint))
    }

    /// With no reduced axes: each point has a whole row, whose length must be constant and not zero.
    pub fn with_rows_written_out(&self) -> Option<Self> {
        let flat = Self::new(self.parallel_axes(), &[]);
        let point = |place: i64| [flat.positions(), Expr::from(place).unflatten(self.reduced_axes())].concat();
        let points = Vec::from_iter((0..self.row_length().as_const()?).map(point));
        self.at_points_of_a_row(flat, &points)
    }

    /// `target`, with this group's work at all these `points` of one row. If it has no reduced axes, they are the whole row.
    fn at_points_of_a_row(&self, mut target: Self, points: &[Vec<Expr>]) -> Option<Self> {
        let mut copiers = Vec::from_iter(points.iter().map(|point| Copier::new(self, point)));
        for (id, node) in self.nodes.iter().enumerate() {
            let op = match node.kind {
                Kind::Reduce { reducer: Reducer::Plain(kind), .. } if !kind.is_positional() => kind.combine().op(),
                Kind::Scan(combine) if !target.is_reduction() => combine.op(),
                Kind::Reduce { .. } | Kind::Scan(_) | Kind::Sort => return None,
                _ => continue,
            };
            let term = |copier: &mut Copier| copier.copy(&mut target, &node.operands, &mut fold_constants)[0];
            let mut totals = Vec::from_iter(copiers.iter_mut().map(term));
            // A whole sum starts from +0, which turns a negative zero positive, as in eager.
            if op == ScalarOp::Add && !target.is_reduction() {
                let zero = target.constant(0, node.dtype);
                totals[0] = target.map(op, &[zero, totals[0]]);
            }
            (1..totals.len()).for_each(|at| totals[at] = target.map(op, &totals[at - 1..=at]));
            let mut total = *totals.last()?;
            if target.is_reduction() {
                target.site = node.site;
                total = target.add(node.kind.clone(), &[total], node.dtype);
            }
            let is_scan = matches!(node.kind, Kind::Scan(_));
            for (copier, running) in copiers.iter_mut().zip(totals) {
                copier.copies[id] = Some(if is_scan { running } else { total });
            }
        }
        for write in &self.writes {
            for copier in copiers.iter_mut().take(if write.per_row { 1 } else { points.len() }) {
                let write = copier.copy_write(&mut target, write, &mut fold_constants);
                target.writes.push(Write { per_row: write.per_row && target.is_reduction(), ..write });
            }
        }
        Some(target)
    }
}
