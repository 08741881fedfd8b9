//! The addresses that a strided write covers, and proofs that other addresses lie outside them.

use primfuse_dialects::{Atom, Expr, Layout, Sizes, VarKind};

use crate::group::{Group, Write};

/// A region's own axes are numbered from here, apart from those of any group.
const FIRST_AXIS: usize = 1 << 16;

/// `start`, plus any multiple of each stride that is below its extent.
pub(crate) struct Region {
    pub start: Expr,
    /// Past the last address.
    end: Expr,
    shape: Vec<Expr>,
    strides: Vec<Expr>,
}

impl Region {
    /// No stride may be negative.
    pub fn new(start: Expr, shape: Vec<Expr>, strides: Vec<Expr>) -> Self {
        Self { end: &start + Layout::reach(&shape, &strides) + 1, start, shape, strides }
    }

    /// What `write` covers, if no two points of `group` can write one place.
    pub fn of_distinct(group: &Group, write: &Write, sizes: &Sizes) -> Option<Self> {
        let at = |moved: Option<usize>| {
            write.index.substitute(&mut |atom| match atom {
                Atom::Var(var) if var.kind == VarKind::Axis => Some(i64::from(Some(var.id) == moved).into()),
                _ => None,
            })
        };
        let start = at(None);
        let strides: Vec<Expr> = (0..group.axes.len()).map(|axis| at(Some(axis)) - &start).collect();
        let is_linear = write.index == Expr::dot(&group.positions(), &strides) + &start;
        (is_linear && !start.has_vars() && !strides.iter().any(Expr::has_vars)).then_some(())?;

        let mut order: Vec<usize> = (0..strides.len()).collect();
        order.sort_by_key(|&axis| sizes.hint(&strides[axis]));
        let mut reach = Expr::ZERO;
        for axis in order {
            (&strides[axis] - &reach - 1).is_non_negative().then_some(())?;
            reach = reach + (&group.axes[axis] - 1) * &strides[axis];
        }
        Some(Self::new(start, group.axes.clone(), strides))
    }

    /// Whether `address` provably lies outside: before or after the region, or between its steps, like a column.
    pub fn excludes(&self, address: &Expr) -> bool {
        if (address - &self.start).is_negative() || (address - &self.end).is_non_negative() {
            return true;
        }
        let distance = address - self.address(FIRST_AXIS);
        let is_off_step = |stride: &Expr| {
            let rest: Expr = distance.summands().map(Expr::from).filter(|term| !term.is_multiple_of(stride)).sum();
            let steps = rest.lower_bound().map(|least| least.floor_div(stride));
            let is_between = |steps: Expr| (&rest - steps * stride - 1).is_within(&(stride - 1));
            steps.into_iter().chain([Expr::ZERO, (-1).into()]).any(is_between)
        };
        self.strides.iter().filter(|&stride| (stride - 2).is_non_negative()).any(is_off_step)
    }

    /// Whether no two of the `regions`, which this sorts, can share an address.
    pub fn are_apart(regions: &mut [&Self], sizes: &Sizes) -> bool {
        /// Regions that interleave are each held against each other.
        const MAX_INTERLEAVED: usize = 64;
        regions.sort_by_key(|region| sizes.hint(&region.start));
        let precedes = |first: &Self, next: &Self| {
            (&next.start - &first.end).is_non_negative() && (&next.start - &first.start).is_non_negative()
        };
        let avoids_earlier = |last: usize| regions[..last].iter().all(|earlier| earlier.is_apart_from(regions[last]));
        regions.windows(2).all(|pair| precedes(pair[0], pair[1]))
            || regions.len() <= MAX_INTERLEAVED && (0..regions.len()).all(avoids_earlier)
    }

    fn is_apart_from(&self, other: &Self) -> bool {
        self.excludes(&other.address(0)) || other.excludes(&self.address(0))
    }

    fn address(&self, first_axis: usize) -> Expr {
        let positions = self.shape.iter().enumerate().map(|(dim, extent)| Expr::axis(first_axis + dim, extent));
        Expr::dot(&positions.collect::<Vec<_>>(), &self.strides) + &self.start
    }
}
