//! The copies of a sum across rows, into which a kernel adds the rows that it holds.

use primfuse_dialects::Expr;

use super::Group;
use super::nest::moves_along;

/// Rows that add to the same places make a *batch*. There is one, unless the places move along some parallel axes.
#[derive(PartialEq)]
pub(crate) struct Bins {
    pub count: i64,
    /// The parallel axes that tell batches apart, and the others.
    pub batch_axes: Vec<usize>,
    pub summed_axes: Vec<usize>,
}

impl Group {
    /// Those of its writes that have bins, which all have the same.
    pub fn bins(&self) -> Option<Bins> {
        let (count, index) = self.writes.iter().find_map(|write| Some((write.bins?, &write.index)))?;
        Some(Bins::new(self, count as i64, index))
    }

    pub(super) fn has_one_kind_of_bins(&self) -> bool {
        let mut all = self.writes.iter().filter_map(|write| Some(Bins::new(self, write.bins? as i64, &write.index)));
        all.next().is_none_or(|first| all.all(|other| other == first))
    }
}

impl Bins {
    pub fn new(group: &Group, count: i64, index: &Expr) -> Self {
        let (batch_axes, summed_axes) = (0..group.parallel).partition(|&axis| moves_along(index, axis));
        Self { count, batch_axes, summed_axes }
    }

    pub fn batches(&self, group: &Group) -> Expr {
        group.count(&self.batch_axes)
    }

    pub fn rows_of_batch(&self, group: &Group) -> Expr {
        group.count(&self.summed_axes)
    }

    /// The elements of one bin.
    pub fn size(&self, group: &Group) -> Expr {
        self.batches(group) * group.row_length()
    }

    /// The position of the row with this `number` in its `batch`.
    pub fn row(&self, group: &Group, batch: &Expr, number: &Expr) -> Vec<Expr> {
        group.row_at(&[(&self.batch_axes, batch), (&self.summed_axes, number)])
    }
}
