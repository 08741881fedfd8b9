//! Finding variants until their guards provably cover a range of sizes.
//!
//! A saved program cannot compile again, so every size must be served in advance. The search takes a region of sizes,
//! finds a point in it, and compiles for that point unless a variant serves it already. What that variant leaves over
//! is one smaller region for each of its guards. It ends when every region has been shown to hold no point.

use std::collections::BTreeMap;

use primfuse_dialects::{Atom, Binary, Error, Expr, Symbol, Term, interrupt};

use super::interval::Interval;
use crate::Result;

/// More variants than this would make a large file after a long wait.
const MAX_VARIANTS: usize = 256;

/// The boxes that the whole search may look at: some seconds' worth.
const MAX_BOXES: usize = 1 << 22;

/// The sizes to cover.
pub(super) struct Domain {
    pub symbols: Vec<Symbol>,
    pub ranges: Vec<Interval>,
    /// Only the sizes at which none of these is negative.
    pub conditions: Vec<Expr>,
    /// Variants are compiled for sizes as near to these as their regions allow, since hints decide speed.
    pub example: Vec<i64>,
}

/// Adds to `variants`, which are lists of guards, until one holds at each point of `domain`. `compile` makes the
/// variant for a point, and returns its guards.
pub(super) fn cover(
    domain: &Domain,
    mut variants: Vec<Vec<Expr>>,
    mut compile: impl FnMut(&[i64]) -> Result<Vec<Expr>>,
) -> Result<()> {
    let mut search = Search { domain, boxes_left: MAX_BOXES };
    let mut pending = vec![domain.conditions.iter().fold(Region::default(), Region::with)];
    while let Some(mut region) = pending.pop() {
        let Some(point) = search.find_point(&region)? else { continue };
        let ranges: Vec<Interval> = point.iter().copied().map(Interval::point).collect();
        let serves = |guards: &Vec<Expr>| guards.iter().all(|own| Interval::of(own, &domain.symbols, &ranges).low >= 0);
        if !variants.iter().any(serves) {
            if variants.len() == MAX_VARIANTS {
                return Err(too_wide(&format!("need more than {MAX_VARIANTS} variants of the program")));
            }
            variants.push(compile(&point)?);
        }
        let unserved = || crate::Error::Internal(format!("the variant for the sizes {point:?} does not take them"));
        for guard in variants.iter().find(|guards| serves(guards)).ok_or_else(unserved)? {
            pending.push(region.clone().with(&(-guard.clone() - 1)));
            // Regions may overlap. They do here, as intervals cannot see that one remainder settles another.
            if !guard.contains(|atom| matches!(atom, Atom::Binary(Binary::Mod, ..))) {
                region = region.with(guard);
            }
        }
    }
    Ok(())
}

fn too_wide(problem: &str) -> crate::Error {
    let advice = "give each a smaller maximum, or make some of them static";
    Error::unsupported(format!("cannot export: the ranges of the dynamic dimensions {problem}; {advice}")).into()
}

/// The points at which each expression lies in its interval.
///
/// The expressions have no constant and no common factor, so two limits on one product meet in one entry, and a
/// contradiction between them shows without a search along their boundary.
#[derive(Clone, Default)]
struct Region(BTreeMap<Expr, Interval>);

impl Region {
    /// The part where `guard` is not negative.
    fn with(mut self, guard: &Expr) -> Self {
        let common = guard.terms().iter().fold(0, |common, term| gcd(common, term.coefficient)).max(1);
        let factor = guard.terms().first().map_or(1, |first| common * first.coefficient.signum());
        let divided = |term: &Term| Term { coefficient: term.coefficient / factor, ..term.clone() };
        let limit = i128::from(guard.constant().div_euclid(common));
        let allowed = if factor > 0 {
            Interval { low: -limit, ..Interval::ALL }
        } else {
            Interval { high: limit, ..Interval::ALL }
        };
        let known = self.0.entry(Expr::from_terms(guard.terms().iter().map(divided))).or_insert(Interval::ALL);
        *known = known.meet(allowed);
        self
    }
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

struct Search<'d> {
    domain: &'d Domain,
    boxes_left: usize,
}

impl Search<'_> {
    /// A point of `region`, or `None` if it has none. Boxes are halved until each is inside or outside.
    fn find_point(&mut self, region: &Region) -> Result<Option<Vec<i64>>> {
        let Domain { symbols, ranges, example, .. } = self.domain;
        let own_limits = |symbol: &Symbol| region.0.get(&symbol.clone().into()).copied().unwrap_or(Interval::ALL);
        let whole: Vec<Interval> = symbols.iter().zip(ranges).map(|(own, range)| range.meet(own_limits(own))).collect();
        let mut boxes = Vec::from_iter((!whole.iter().any(|range| range.is_empty())).then_some(whole));
        while let Some(sides) = boxes.pop() {
            interrupt::checkpoint();
            self.boxes_left = self.boxes_left.checked_sub(1).ok_or_else(|| too_wide("are too wide to check"))?;
            let Some(undecided) = self.undecided(region, &sides) else { continue };
            let nearest = sides.iter().zip(example).map(|(side, &own)| i128::from(own).clamp(side.low, side.high));
            let nearest: Vec<Interval> = nearest.map(Interval::point).collect();
            if self.undecided(region, &nearest).is_some_and(|undecided| undecided.is_empty()) {
                return Ok(Some(nearest.iter().map(|side| side.low as i64).collect()));
            }
            let matters = |at: &usize| {
                let is_own = |atom: &Atom| matches!(atom, Atom::Symbol(own) if *own == symbols[*at]);
                sides[*at].low < sides[*at].high && undecided.iter().any(|expr| expr.contains(is_own))
            };
            // Sizes are multiplied, so the side with the largest ratio has the most effect.
            let ratio = |at: &usize| (sides[*at].high + 1) as f64 / (sides[*at].low + 1) as f64;
            let Some(at) = (0..sides.len()).filter(matters).max_by(|a, b| ratio(a).total_cmp(&ratio(b))) else {
                return Err(too_wide("include sizes at which the program divides by zero"));
            };
            let Interval { low, high } = sides[at];
            let middle = ((low + 1) * high).isqrt().clamp(low, high - 1);
            let mut halves = [Interval { low, high: middle }, Interval { low: middle + 1, high }];
            if nearest[at].low <= middle {
                halves.reverse();
            }
            boxes.extend(halves.map(|half| [&sides[..at], &[half], &sides[at + 1..]].concat()));
        }
        Ok(None)
    }

    /// The expressions that may leave their intervals within the box, or `None` if one is never inside.
    fn undecided<'r>(&self, region: &'r Region, sides: &[Interval]) -> Option<Vec<&'r Expr>> {
        let mut undecided = Vec::new();
        for (expr, allowed) in &region.0 {
            let values = Interval::of(expr, &self.domain.symbols, sides);
            match values.meet(*allowed) {
                inside if inside.is_empty() => return None,
                inside if inside != values => undecided.push(expr),
                _ => {}
            }
        }
        Some(undecided)
    }
}

#[cfg(test)]
mod tests {
    use primfuse_dialects::Sizes;

    use super::*;

    /// The variants of a made-up compiler, which asks questions as the schedulers do.
    fn variants_up_to(high: i128, ask: fn(&mut Sizes, &Expr, &Expr)) -> Result<Vec<Sizes>> {
        let symbols = ["a", "b"].map(|name| Symbol::new(name, Some(1)));
        let ranges = vec![Interval { low: 1, high }; 2];
        let domain = Domain { symbols: symbols.to_vec(), ranges, conditions: Vec::new(), example: vec![8, 16] };
        let mut variants = Vec::new();
        cover(&domain, Vec::new(), |point| {
            let mut sizes =
                Sizes { symbols: symbols.iter().cloned().zip(point.to_vec()).collect(), guards: Vec::new() };
            ask(&mut sizes, &symbols[0].clone().into(), &symbols[1].clone().into());
            variants.push(sizes.clone());
            Ok(sizes.guards)
        })?;
        Ok(variants)
    }

    fn classes(sizes: &mut Sizes, a: &Expr, b: &Expr) {
        sizes.at_most(&(a * b * 12), &1000.into());
        sizes.at_most(&(a * b * b - b), &9000.into());
        sizes.equal(&(b - 1).floor_div(5), &7.into());
        for factor in [8, 4] {
            if sizes.hint(&b.modulo(factor)) == 0 {
                sizes.at_most(&b.modulo(factor), &Expr::ZERO);
            }
        }
    }

    #[test]
    fn every_point_is_served() {
        let variants = variants_up_to(60, classes).unwrap();
        for point in (1..=60).flat_map(|a| (1..=60).map(move |b| [a, b])) {
            let serves = |variant: &Sizes| {
                let mut moved = variant.clone();
                moved.symbols.iter_mut().zip(point).for_each(|((_, hint), value)| *hint = value);
                variant.guards.iter().all(|guard| moved.hint(guard) >= 0)
            };
            assert!(variants.iter().any(serves), "{point:?}");
        }
    }

    #[test]
    fn wide_ranges_need_few_variants() {
        assert!(variants_up_to(1 << 20, classes).unwrap().len() < 16);
    }

    #[test]
    fn a_program_that_needs_a_variant_for_each_size_is_refused() {
        let pinned = |sizes: &mut Sizes, a: &Expr, _: &Expr| {
            let distance = a - sizes.hint(a);
            sizes.guards.extend([-distance.clone(), distance]);
        };
        assert!(variants_up_to(1000, pinned).unwrap_err().to_string().contains("more than 256 variants"));
    }
}
