//! Groups whose only symbolic size is that of a batch.
//!
//! No formula names that size, so a sample's work is the same in a batch of any size. The groups are cut for the largest
//! batch that a guard admits, and a call launches only the slabs of the samples that it has.

use primfuse_dialects::{Atom, Builder, Expr, Term};

use crate::group::Group;
use crate::schedule::facts::magnitudes;

/// The largest batch has about so many elements, which leaves its indices in 32 bits.
const MAX_ELEMENTS: i64 = 1 << 30;

#[derive(Clone)]
pub(crate) struct Batch {
    /// Over the program's symbols.
    pub size: Expr,
    pub largest: i64,
    /// One for each group.
    axes: Vec<BatchAxis>,
}

impl Batch {
    /// The sample that the group with this `number` works on at these `positions` along its axes.
    pub fn sample_at(&self, number: usize, positions: &[Expr]) -> Expr {
        let BatchAxis { axis, of_sample } = self.axes[number];
        positions[axis].floor_div(of_sample)
    }

    /// Its size, of which the `program` now checks that it is at most the largest.
    pub fn guarded_size(&self, program: &Builder) -> Expr {
        program.sizes().assume(Expr::from(self.largest) - &self.size);
        self.size.clone()
    }
}

/// Where a group has its batch.
#[derive(Clone, Copy)]
struct BatchAxis {
    axis: usize,
    /// Its places for each sample.
    of_sample: i64,
}

/// The `groups` with constant sizes, and their batch if they have one.
pub(super) fn with_largest_batch(groups: Vec<Group>) -> Option<(Vec<Group>, Option<Batch>)> {
    if groups.iter().all(is_constant) {
        return Some((groups, None));
    }
    let (sizes, axes): (Vec<Expr>, Vec<BatchAxis>) = groups.iter().map(batch_of).collect::<Option<_>>()?;
    let with = |samples: i64| {
        let resized = |(group, own): (&Group, &BatchAxis)| {
            let mut domain = Group::new(group.parallel_axes(), group.reduced_axes());
            domain.axes[own.axis] = (own.of_sample * samples).into();
            Some(group.remapped(domain.clone(), &domain.positions())).filter(is_constant)
        };
        groups.iter().zip(&axes).map(resized).collect::<Option<Vec<Group>>>()
    };
    let pair = with(2).filter(|_| sizes.iter().all(|size| *size == sizes[0]))?;
    let bounds = pair.iter().flat_map(|group| group.exprs().flat_map(magnitudes).chain([Expr::product(&group.axes)]));
    let largest = MAX_ELEMENTS / bounds.filter_map(|bound| bound.as_const()).max()?.max(2) * 2;
    Some((with(largest).filter(|_| largest > 0)?, Some(Batch { size: sizes[0].clone(), largest, axes })))
}

fn is_constant(group: &Group) -> bool {
    !group.axes.iter().chain(group.exprs()).any(|expr| expr.contains(|atom| matches!(atom, Atom::Symbol(_))))
}

/// The size of which the first symbolic parallel axis is a multiple.
fn batch_of(group: &Group) -> Option<(Expr, BatchAxis)> {
    let axis = group.parallel_axes().iter().position(|extent| extent.as_const().is_none())?;
    let ([term], 0) = (group.axes[axis].terms(), group.axes[axis].constant()) else { return None };
    let size = Expr::from(Term { coefficient: 1, ..term.clone() });
    (1..=MAX_ELEMENTS).contains(&term.coefficient).then_some((size, BatchAxis { axis, of_sample: term.coefficient }))
}
