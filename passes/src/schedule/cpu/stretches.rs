//! Loops for the parts between a line's [borders](super::borders).
//!
//! A guard, a clamp or a remainder that differs between lanes turns a load into a masked one or a gather. Within a part
//! it cannot apply, and at a known distance from a border it is known for each lane. So each part gets a loop of its own,
//! each vector across a border gets code of its own, and none remains.
//!
//! The loops only cover the line. That a condition is settled in one is proved as its code is written.

use primfuse_dialects::Expr;

use super::borders;
use crate::group::Group;
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Point, Sweep, below};

/// Each stretch is another copy of the kernel's code. Up to three are always allowed.
const MAX_COPIES: usize = 9;
const FEW_COPIES: usize = 3;
const MAX_NODES: usize = 600;

/// The elements of a group's axes from `first_axis` on, in vectors of `lanes`.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub first_axis: usize,
    pub lanes: i64,
    /// Whether a vector may move back to end with its part, and do some points again.
    pub may_overlap: bool,
}

/// One of the `pieces` in which a long line is shared out. It takes its share of each part.
pub(super) struct Share {
    pub piece: Expr,
    pub pieces: Expr,
}

impl Share {
    pub const WHOLE: Self = Self { piece: Expr::ZERO, pieces: Expr::ONE };
}

/// Vectors that follow each other, and have one copy of the code.
struct Stretch {
    first: Expr,
    vectors: Expr,
    /// The place that positions count from, and the farthest from it that a vector starts.
    origin: Expr,
    farthest: Expr,
    /// Lanes before this, and from that on, are masked.
    from: Option<Expr>,
    until: Option<Expr>,
}

struct Cover {
    stretches: Vec<Stretch>,
    /// They cover the line where none of these is negative.
    conditions: Vec<Expr>,
    /// The expected number of elements in parts that may be shorter than a vector, where nothing can be proved.
    unsettled: i64,
}

impl Line {
    /// Sweeps over the line, if it has a few parts.
    pub fn in_parts(
        self,
        group: &Group,
        facts: &Facts,
        share: &Share,
        at: impl Fn(&Expr, Vec<Expr>) -> Point,
    ) -> Option<Vec<Sweep>> {
        let cover = self.cover(group, facts)?;
        let holds = |own: &Expr| own.is_non_negative() || facts.can_recompile && facts.at_least(own, 0);
        cover.conditions.iter().all(holds).then_some(())?;
        Some(cover.stretches.iter().map(|stretch| stretch.sweep(self.lanes, share, &at)).collect())
    }

    /// The job with `max(n, k)` for each symbol `n` in the line's length, under the guard that the two are equal, if proofs
    /// then show that its parts hold a vector. The least `k` that does so leaves the fewest sizes to another variant.
    pub fn with_long_parts(self, job: &Job, facts: &Facts) -> Option<Job> {
        let conditions = borders::conditions(&job.group, self.first_axis);
        let length = Some(job.group.axes.get(self.first_axis)?).filter(|_| !conditions.is_empty())?;
        let is_in = |expr: &Expr, symbol: &Expr| expr.contains(|atom| symbol.as_atom() == Some(atom));
        let matters =
            |own: &Expr| is_in(length, own) || conditions.iter().any(|&(expr, is_guard)| is_guard && is_in(expr, own));
        let symbols = Vec::from_iter(facts.symbols().filter(matters));
        let with_least = |least: i64| {
            let large = symbols.iter().filter(|symbol| facts.least_hint(symbol) >= least);
            let raised = Vec::from_iter(large.map(|symbol| (symbol.clone(), symbol.maximum(least))));
            let job = (!raised.is_empty()).then(|| job.with_symbols(&raised))?;
            Some((self.cover(&job.group, facts)?.unsettled, least, raised, job))
        };
        let candidates = [4, 5, 9, 16, 32, 64].map(|quarters| quarters * self.lanes / 4);
        let (unsettled, least, raised, raised_job) =
            candidates.into_iter().filter_map(with_least).min_by_key(|&(unsettled, ..)| unsettled)?;
        let gains = self.cover(&job.group, facts).is_none_or(|plain| unsettled < plain.unsettled);
        (gains && raised.iter().all(|(symbol, _)| facts.at_least(symbol, least))).then_some(raised_job)
    }

    fn cover(self, group: &Group, facts: &Facts) -> Option<Cover> {
        let length = Expr::product(group.axes.get(self.first_axis..)?);
        let ends = [vec![Expr::ZERO], borders::of_line(group, self.first_axis, facts)?, vec![length.clone()]].concat();
        let mut cover = Cover { stretches: Vec::new(), conditions: Vec::new(), unsettled: 0 };
        // All before this is done. It lies less than a vector into the part, by a known distance.
        let mut done = Expr::ZERO;
        for (begin, end) in ends.iter().zip(&ends[1..]) {
            if let Some(left) = (end - &done).as_const() {
                done = self.over_known(left, done, &length, &mut cover);
                continue;
            }
            if (end - begin - self.lanes).is_non_negative() {
                self.over_long_part(begin, &done, end, &length, &mut cover);
            } else {
                cover.unsettled += facts.hint(&(end - begin));
                cover.conditions.push(end - if self.may_overlap { begin } else { &done });
                cover.stretches.push(self.unsettled(&done, end, &length));
            }
            done = end.clone();
        }
        let is_few = cover.stretches.len() <= (MAX_NODES / group.nodes.len()).clamp(FEW_COPIES, MAX_COPIES);
        (is_few && 2 * cover.unsettled < facts.hint(&length)).then_some(cover)
    }

    fn may_move_back(self, length: &Expr) -> bool {
        self.may_overlap && (length - self.lanes).is_non_negative()
    }

    /// Covers `left` elements from `done` on, and returns where the last vector ends.
    fn over_known(self, left: i64, done: Expr, length: &Expr, cover: &mut Cover) -> Expr {
        let (lanes, whole) = (self.lanes, left.max(0) / self.lanes);
        if whole > 0 {
            cover.stretches.push(Stretch::plain(&done, whole.into(), lanes));
        }
        let rest = done + whole * lanes;
        if left <= whole * lanes {
            return rest;
        }
        let first = if self.may_move_back(length) { rest.minimum(length - lanes) } else { rest.clone() };
        cover.stretches.push(Stretch { until: Some(length.clone()), ..Stretch::plain(&first, Expr::ONE, lanes) });
        rest + lanes
    }

    /// Covers a part of at least one vector, with vectors that lie within it.
    fn over_long_part(self, begin: &Expr, done: &Expr, end: &Expr, length: &Expr, cover: &mut Cover) {
        let lanes = self.lanes;
        let within = |vectors| Stretch {
            origin: begin.clone(),
            farthest: end - begin - lanes,
            ..Stretch::plain(done, vectors, lanes)
        };
        if self.may_overlap {
            // The vector that ends the line does the last of this part too.
            let is_near_the_end = (length - end).as_const().is_some_and(|rest| (1..lanes).contains(&rest));
            let stop = if is_near_the_end && self.may_move_back(length) { length - lanes } else { end.clone() };
            return cover.stretches.push(within((stop - done).ceil_div(lanes)));
        }
        let (whole, rest) = ((end - done).floor_div(lanes), (end - done).modulo(lanes));
        let last = Stretch { from: Some(end - &rest), ..Stretch::plain(&(end - lanes), Expr::ONE, lanes) };
        cover.stretches.extend([within(whole), Stretch { vectors: rest.minimum(1), ..last }]);
    }

    /// From `done` to `end`, if that is after it.
    fn unsettled(self, done: &Expr, end: &Expr, length: &Expr) -> Stretch {
        let stretch = Stretch::plain(done, (end - done).ceil_div(self.lanes), self.lanes);
        match self.may_move_back(length) {
            true => Stretch { origin: Expr::ZERO, farthest: length - self.lanes, ..stretch },
            false => Stretch { until: Some(end.clone()), ..stretch },
        }
    }
}

impl Stretch {
    fn plain(first: &Expr, vectors: Expr, lanes: i64) -> Self {
        let farthest = (&vectors - 1) * lanes;
        Self { first: first.clone(), vectors, origin: first.clone(), farthest, from: None, until: None }
    }

    fn sweep(&self, lanes: i64, share: &Share, at: impl Fn(&Expr, Vec<Expr>) -> Point) -> Sweep {
        let vectors = self.vectors.maximum(0);
        let each = vectors.ceil_div(&share.pieces);
        let earlier = &share.piece * &each;
        let offset = &self.first - &self.origin + (&earlier + Counter::Trip.up_to(&each)) * lanes;
        let position = &self.origin + offset.minimum(&self.farthest) + Counter::Lane.up_to(lanes);
        let masks =
            [self.from.as_ref().map(|from| &position - from), self.until.as_ref().map(|end| below(&position, end))];
        let (trips, points) =
            ((vectors - earlier).minimum(each), vec![at(&position, masks.into_iter().flatten().collect())]);
        if trips == 1 { Sweep::once(points) } else { Sweep::repeated(trips, points) }
    }
}
