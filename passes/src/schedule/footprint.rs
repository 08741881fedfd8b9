//! The elements that a vector's lanes touch in one buffer, and the fewest accesses that cover them.
//!
//! Broadcasts, reversals, strided pairs and transposed tiles need no cases of their own: each is just a set of offsets.

use std::collections::BTreeSet;
use std::rc::Rc;

use indexmap::IndexMap;
use primfuse_dialects::{DType, Expr};
use rustc_hash::FxHashMap;

use super::facts::Facts;
use super::mapping::{Counter, Lanes, Point, is_lane};
use crate::group::Access;

/// The widest access of a GPU thread.
pub(super) const MAX_ACCESS_BYTES: i64 = 16;

/// What the elements of one run have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Anchor {
    pub base: Expr,
    pub guard: Vec<Expr>,
}

/// An anchor's position in its footprint, and an offset from it.
pub(super) type Element = (usize, i64);

/// Consecutive elements that one instruction moves.
pub(super) struct Run {
    pub first: Element,
    pub length: i64,
}

#[derive(Default)]
pub(super) struct Footprint {
    offsets: IndexMap<Anchor, BTreeSet<i64>>,
    /// The value in each lane of the expressions so far, less their constants. The taps of a window have few.
    in_lanes: FxHashMap<(Expr, Lanes), Rc<[Expr]>>,
}

/// An equivalent of `condition >= 0` that is the same for all lanes, if there is one, and for a tile's neighbours.
pub(super) fn uniform_condition(condition: &Expr, lanes: Lanes) -> Expr {
    if !condition.contains(is_lane) {
        return lowest_terms(condition.clone());
    }
    if condition.is_negative() {
        return Expr::from(-1);
    }
    let mut coarser = [lanes.inner, lanes.outer].into_iter().map(|width| condition.floor_div(width));
    coarser.find(|coarse| !coarse.contains(is_lane)).map_or_else(|| condition.clone(), lowest_terms)
}

/// An equivalent of `condition >= 0` without the power of two that its variables have in common.
fn lowest_terms(condition: Expr) -> Expr {
    match (&condition - condition.constant()).alignment(MAX_ACCESS_BYTES) {
        1 => condition,
        common => condition.floor_div(common),
    }
}

pub(super) fn at_lane(expr: &Expr, lanes: Lanes, lane: i64) -> Expr {
    expr.substitute(&mut |atom| {
        is_lane(atom).then(|| if Counter::Lane.is(atom) { lane % lanes.inner } else { lane / lanes.inner }.into())
    })
}

impl Footprint {
    /// Adds an access, and returns each lane's element. Lanes that the guard always excludes have none.
    pub fn add(&mut self, index: &Expr, guard: &[Expr], lanes: Lanes) -> Vec<Option<Element>> {
        let (varying, uniform): (Vec<_>, Vec<_>) =
            index.summands().partition(|term| Expr::from(term.clone()).contains(is_lane));
        let (varying, uniform) = (Expr::from_terms(varying), Expr::from_terms(uniform));
        let conditions = guard.iter().map(|condition| uniform_condition(condition, lanes));
        let (by_lane, for_all): (Vec<Expr>, Vec<Expr>) =
            conditions.filter(|e| !e.is_non_negative()).partition(|e| e.contains(is_lane));
        let never = for_all.iter().any(Expr::is_negative);
        let varying = self.in_lanes(varying, lanes);
        let by_lane =
            Vec::from_iter(by_lane.iter().map(|own| (self.in_lanes(own - own.constant(), lanes), own.constant())));
        let element = |lane: usize| {
            // Taps that meet one element must spell its guard alike, or each would load it.
            let mut guard =
                Vec::from_iter(by_lane.iter().map(|(values, constant)| lowest_terms(&values[lane] + *constant)));
            if never || guard.iter().any(Expr::is_negative) {
                return None;
            }
            guard.retain(|condition| !condition.is_non_negative());
            guard.extend_from_slice(&for_all);
            guard.sort();
            guard.dedup();
            let address = &uniform + &varying[lane];
            let entry = self.offsets.entry(Anchor { base: &address - address.constant(), guard });
            let anchor = entry.index();
            entry.or_default().insert(address.constant());
            Some((anchor, address.constant()))
        };
        (0..lanes.count()).map(element).collect()
    }

    fn in_lanes(&mut self, expr: Expr, lanes: Lanes) -> Rc<[Expr]> {
        let evaluate =
            |(expr, _): &(Expr, _)| (0..lanes.count() as i64).map(|lane| at_lane(expr, lanes, lane)).collect();
        self.in_lanes.entry((expr, lanes)).or_insert_with_key(evaluate).clone()
    }

    pub fn anchor(&self, run: &Run) -> &Anchor {
        self.offsets.get_index(run.first.0).expect("a run belongs to its footprint").0
    }

    pub fn anchors(&self) -> impl Iterator<Item = &Anchor> {
        self.offsets.keys()
    }

    pub fn elements(&self) -> i64 {
        self.offsets.values().map(|offsets| offsets.len() as i64).sum()
    }

    /// The longest runs. With an `alignment`, that of the pointer in bytes, each is a naturally aligned power of two.
    pub fn runs(&self, dtype: DType, alignment: Option<i64>) -> Vec<Run> {
        let mut runs = Vec::new();
        for (position, (anchor, offsets)) in self.offsets.iter().enumerate() {
            let offsets: Vec<i64> = offsets.iter().copied().collect();
            let mut rest = &offsets[..];
            while let Some(&start) = rest.first() {
                let mut length = 1 + rest.windows(2).take_while(|pair| pair[1] - 1 == pair[0]).count() as i64;
                if let Some(bytes) = alignment {
                    let widest = (bytes.min(MAX_ACCESS_BYTES) / dtype.size() as i64).max(1);
                    length = (&anchor.base + start).alignment(widest).min(1 << length.ilog2());
                }
                runs.push(Run { first: (position, start), length });
                rest = &rest[length as usize..];
            }
        }
        runs
    }

    /// Vectors of up to `width` elements that cover it, if few do. They overlap, and take in gaps, but never reach beyond
    /// its ends.
    pub fn covering(&self, width: i64) -> Option<Vec<Run>> {
        let mut runs = Vec::new();
        for (position, offsets) in self.offsets.values().enumerate() {
            let offsets: Vec<i64> = offsets.iter().copied().collect();
            for near in offsets.chunk_by(|left, right| right - left <= width / 2) {
                let (first, end) = (near[0], near[near.len() - 1] + 1);
                let length = width.min(1 << (end - first).ilog2());
                let starts = (first..end).step_by(length as usize).map(|start| start.min(end - length));
                runs.extend(starts.map(|start| Run { first: (position, start), length }));
            }
        }
        (2 * runs.len() as i64 <= self.elements()).then_some(runs)
    }
}

/// The 32-bit registers that all the reads among `accesses` fill at `point`.
pub(super) fn loaded_registers(accesses: &[Access], point: &Point) -> i64 {
    let mut footprints: IndexMap<_, Footprint> = IndexMap::new();
    for read in accesses.iter().filter(|access| !access.is_write) {
        footprints.entry((read.buffer, read.dtype)).or_default().add(&point.locate(&read.index), &[], point.lanes);
    }
    footprints.iter().map(|((_, dtype), footprint)| footprint.elements() * dtype.size() as i64).sum::<i64>() / 4
}

/// The share of the accesses' bytes that move in full vectors at `point`.
pub(super) fn vectorized_share(accesses: &[Access], point: &Point, facts: &Facts) -> f64 {
    let mut families: IndexMap<_, Vec<&Access>> = IndexMap::new();
    accesses.iter().for_each(|access| families.entry((access.buffer, access.is_write)).or_default().push(access));
    let is_wide = |family: &&Vec<&Access>| {
        let (mut footprint, &Access { buffer, dtype, .. }) = (Footprint::default(), family[0]);
        let add = |access: &&Access| footprint.add(&point.locate(&access.index), &[], point.lanes).len() as i64;
        // The single elements at the ends of a window are paid for by the vectors that its reads share.
        let wanted: i64 = family.iter().map(add).sum();
        let moved = if footprint.elements() < point.lanes.count() as i64 { footprint.elements() } else { wanted };
        let widest = point.lanes.inner.min(MAX_ACCESS_BYTES / dtype.size() as i64);
        footprint.runs(dtype, facts.alignment(buffer)).len() as i64 * widest <= moved
    };
    let wide: f64 = families.values().filter(is_wide).flatten().map(|access| access.bytes as f64).sum();
    wide / accesses.iter().map(|access| access.bytes as f64).sum::<f64>().max(1.0)
}
