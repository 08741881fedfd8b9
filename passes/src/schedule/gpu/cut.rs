//! Cutting a row into aligned vectors, and the single elements that are left at its ends.

use primfuse_dialects::{Atom, Expr, VarKind};

use super::{MAX_LANES, is_too_heavy, row_alignment, useful_lanes, weight, widest_lanes};
use crate::group::Access;
use crate::schedule::facts::Facts;
use crate::schedule::footprint::{MAX_ACCESS_BYTES, vectorized_share};
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Point, Sweep, below};

/// Rows that are not aligned peel their ends from this length on. Shorter ones go through shared memory.
const MIN_PEELED_LENGTH: i64 = 256;

/// How a row is cut into vectors.
pub(super) struct Cut {
    pub lanes: i64,
    /// The access whose addresses the vectors align with, if rows do not start aligned.
    peeled: Option<Access>,
    /// Whether elements may be left before or after the vectors.
    pub ragged: bool,
}

impl Cut {
    pub fn choose(job: &Job, facts: &Facts, accesses: &[Access]) -> Self {
        let group = &job.group;
        let lanes_for = |peeled: Option<Access>, limit: i64| {
            let sample = |lanes| Self { lanes, peeled: peeled.clone(), ragged: false }.sample(job);
            let lanes = useful_lanes(accesses, facts, limit, sample);
            Self { lanes, ragged: lanes > row_alignment(job, lanes) || peeled.is_some(), peeled }
        };

        let is_long = facts.hint(&group.row_length()) >= MIN_PEELED_LENGTH;
        let mut most = lanes_for_records(job, accesses);
        let crowds = |lanes| is_too_heavy(job, facts, &Self { lanes, ..Self::elements() }.sample(job));
        while most > 1 && weight(job) > 1 && crowds(most) {
            most /= 2;
        }
        let aligned = lanes_for(None, if is_long { most } else { row_alignment(job, most) });
        let is_contiguous = |access: &&Access| group.reduced_axes().len() == 1 && access.strides[group.parallel] == 1;
        // A bin needs every row cut alike.
        let may_peel = is_long && job.bins().is_none();
        let Some(leader) =
            accesses.iter().find(is_contiguous).filter(|_| may_peel && aligned.lanes < widest_lanes(accesses))
        else {
            return aligned;
        };
        let depends_on_data = leader.index.contains(|atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data));
        Some(leader)
            .filter(|_| !depends_on_data)
            .map(|leader| lanes_for(Some(leader.clone()), most))
            .filter(|peeled| peeled.lanes > aligned.lanes)
            .unwrap_or(aligned)
    }

    /// One element at a time.
    pub fn elements() -> Self {
        Self { lanes: 1, peeled: None, ragged: false }
    }

    /// Whether all the accesses along the rows move in vectors, the small ones too.
    pub fn suits_all(&self, job: &Job, facts: &Facts) -> bool {
        let mut accesses = job.group.accesses(&|size| facts.hint(size));
        accesses.retain(|access| access.strides[job.group.parallel..].iter().any(|&stride| stride != 0));
        vectorized_share(&accesses, &self.sample(job), facts) >= 1.0
    }

    fn sample(&self, job: &Job) -> Point {
        let group = &job.group;
        let row = Point::new(Counter::Block.up_to(group.rows()).unflatten(group.parallel_axes()), Lanes::line(1), []);
        self.vector(job, &row, &Counter::Thread.up_to(group.row_length().ceil_div(self.lanes) + 1), None)
    }

    /// The elements before the first vector.
    fn head(&self, row: &Point) -> Expr {
        self.peeled.as_ref().map_or(Expr::ZERO, |access| {
            let start = row.locate(&access.index);
            start.ceil_div(self.lanes) * self.lanes - start
        })
    }

    pub fn vectors(&self, job: &Job, row: &Point) -> Expr {
        let vectors = (job.length_of(row) - self.head(row)).floor_div(self.lanes);
        if self.peeled.is_some() { vectors.maximum(0) } else { vectors }
    }

    pub fn vector(&self, job: &Job, row: &Point, vector: &Expr, mask: Option<Expr>) -> Point {
        let position = self.head(row) + vector * self.lanes + Counter::Lane.up_to(self.lanes);
        Point::in_row(&job.group, row, &position, Lanes::line(self.lanes), mask)
    }

    /// The `sweeps` over the vectors, with those over the elements before and after them.
    pub fn with_edges(&self, job: &Job, row: &Point, member: &Expr, mut sweeps: Vec<Sweep>) -> Vec<Sweep> {
        if !self.ragged {
            return sweeps;
        }
        let (head, length) = (self.head(row), job.length_of(row));
        let tail = &head + self.vectors(job, row) * self.lanes;
        let sweep = |position: &Expr, mask: Option<Expr>| {
            let mask = [below(position, &length)].into_iter().chain(mask);
            Sweep::once(vec![Point::in_row(&job.group, row, position, Lanes::line(1), mask)])
        };
        if self.peeled.is_none() {
            sweeps.push(sweep(&(tail + member), None));
        } else if job.group.is_ordered() {
            sweeps.insert(0, sweep(member, Some(below(member, &head))));
            sweeps.push(sweep(&(tail + member), None));
        } else {
            // Where the order is free, the first `lanes` members take the head, and the next the tail.
            let in_tail = member.floor_div(self.lanes).minimum(1);
            let has_element = below(&member.minimum(self.lanes), &(head + &in_tail * (self.lanes + 1)));
            sweeps.push(sweep(&(member + in_tail * (tail - self.lanes)), Some(has_element)));
        }
        sweeps
    }
}

/// The lanes with which a thread's part of interleaved records is one access. The threads of a warp then fill its lines.
pub(super) fn lanes_for_records(job: &Job, accesses: &[Access]) -> i64 {
    let record_bytes = |access: &Access| {
        let fields = accesses.iter().filter(|other| (other.buffer, other.is_write) == (access.buffer, access.is_write));
        let stride = *access.strides.last()?;
        // What several rows share comes from the cache, and reads of narrower dtypes need their lanes for the arithmetic.
        let is_streamed = !access.strides.contains(&0) && (access.dtype.size() >= 4 || access.is_write);
        (is_streamed && (2..=fields.count() as i64).contains(&stride)).then(|| stride * access.dtype.size() as i64)
    };
    let widest = accesses.iter().filter_map(record_bytes).max().filter(|_| !job.group.has_dots());
    widest.map_or(MAX_LANES, |bytes| 1 << (MAX_ACCESS_BYTES / bytes).max(1).ilog2())
}
