//! Cutting consecutive jobs into slabs that need nothing of each other.
//!
//! A *link* is a buffer that one job writes and another touches. Its slabs are a *digit* of its addresses: with planes of 100
//! elements, the plane's number is the digit of stride 100. Each job gives up the parts of its axes that run along that
//! digit, and names a counter in their place:
//!
//! ```text
//! [800]     t[i] = exp(x[i])                          [100]  t[100*slab + i] = exp(x[100*slab + i])
//! [8, 99]   y[99*p + i] = t[100*p + i + 1] - ..  =>   [99]   y[99*slab + i] = t[100*slab + i + 1] - ..
//! ```
//!
//! Nothing rests on that choice being right. Every access to every link is then proved to stay within its slab.

use std::collections::BTreeMap;

use primfuse_dialects::{Atom, Expr, Term, VarKind};

use crate::group::{BufferId, Copier, Group, Kind, Node};
use crate::schedule::mapping::Counter;

/// A slab's position along a digit of the addresses.
#[derive(Clone)]
pub(super) struct Digit {
    pub counter: Counter,
    pub stride: i64,
    pub extent: i64,
}

impl Digit {
    fn position(&self) -> Expr {
        self.counter.up_to(self.extent)
    }

    fn period(&self) -> i64 {
        self.stride * self.extent
    }
}

/// The address and the guard of each access to `buffer`.
pub(super) fn accesses(group: &Group, buffer: BufferId) -> impl Iterator<Item = (&Expr, &[Expr])> {
    let writes = group.writes.iter().filter(move |write| write.buffer == buffer).map(|write| (&write.index, &[][..]));
    writes.chain(group.nodes.iter().filter_map(move |node| match &node.kind {
        Kind::Read { buffer: own, index, guard } if *own == buffer => Some((index, &guard[..])),
        _ => None,
    }))
}

/// How far `address` moves with a step of `variable`, if that has a term of its own.
pub(super) fn stride_along(address: &Expr, variable: &Expr) -> Option<i64> {
    let is_own = |term: &&Term| matches!(&term.factors[..], [atom] if Some(atom) == variable.as_atom());
    address.terms().iter().find(is_own).map(|term| term.coefficient).filter(|&stride| stride > 0)
}

/// The domain of one slab, and each of the group's axes over it.
pub(super) struct Cut {
    domain: Group,
    pub positions: Vec<Expr>,
}

impl Cut {
    /// Takes from the parallel axes of `group` all that moves `address` along the `digits`, which are outermost first.
    pub fn along(group: &Group, address: &Expr, digits: &[Digit]) -> Option<Self> {
        let (mut axes, mut positions, mut covered) = (Vec::new(), Vec::new(), vec![1; digits.len()]);
        for (extent, own) in group.parallel_axes().iter().zip(group.positions()) {
            let (stride, mut left) = (stride_along(address, &own).unwrap_or(0), extent.as_const()?);
            let mut position = Expr::ZERO;
            let mut keep = |extent: i64, scale: i64| {
                axes.extend((extent > 1).then(|| Expr::from(extent)));
                if extent > 1 { Expr::axis(axes.len() - 1, extent) * scale } else { Expr::ZERO }
            };
            for (digit, covered) in digits.iter().zip(&mut covered).filter(|_| stride > 0) {
                let (low, high) = (stride.max(digit.stride), (stride * left).min(digit.period()));
                let divide =
                    [(stride, low), (digit.stride, low), (low, high), (high, stride * left), (high, digit.period())];
                if low < high && divide.iter().all(|(factor, multiple)| multiple % factor == 0) {
                    let taken = digit.position().floor_div(low / digit.stride).modulo(high / low);
                    position = position + keep(stride * left / high, high / stride) + taken * (low / stride);
                    (left, *covered) = (low / stride, *covered * (high / low));
                }
            }
            positions.push(position + keep(left, 1));
        }
        digits.iter().zip(covered).all(|(digit, covered)| digit.extent == covered).then_some(())?;
        let domain = Group::new(&axes, group.reduced_axes());
        positions.extend(domain.positions().split_off(domain.parallel));
        Some(Self { domain, positions })
    }

    pub fn apply(&self, group: &Group) -> Group {
        group.remapped(self.domain.clone(), &self.positions)
    }
}

/// The digits along which a slab's `address` moves with the counters of `like`, outermost first.
pub(super) fn digits_of(address: &Expr, like: &[Digit]) -> Option<Vec<Digit>> {
    let own =
        like.iter().map(|digit| Some(Digit { stride: stride_along(address, &digit.position())?, ..digit.clone() }));
    let mut digits: Vec<Digit> = own.collect::<Option<_>>()?;
    digits.sort_by_key(|digit| std::cmp::Reverse(digit.stride));
    digits.windows(2).all(|pair| pair[0].stride % pair[1].period() == 0).then_some(digits)
}

/// How many of the first `elements` of a buffer one slab has.
pub(super) fn slab_elements(elements: i64, digits: &[Digit]) -> i64 {
    digits.iter().fold(elements, |left, digit| {
        left.div_euclid(digit.period()) * digit.stride + (left % digit.period()).min(digit.stride)
    })
}

/// The place of `address` among the [elements of its slab](slab_elements), if it provably lies there wherever `guard` holds.
pub(super) fn place_in_slab(address: &Expr, guard: &[Expr], digits: &[Digit]) -> Option<Expr> {
    let mut place = digits.iter().fold(address.clone(), |rest, digit| rest - digit.position() * digit.stride);
    (!place.contains(|atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Counter))).then_some(())?;
    for digit in digits {
        let is_outer = |term: &Term| term.coefficient % digit.period() == 0;
        let outer = Expr::from_terms(place.terms().iter().filter(|term| is_outer(term)).cloned());
        // A window's first tap lies before the slab, and so has a negative constant in either part.
        let periods = place.constant().div_euclid(digit.period());
        let in_two = |periods: i64| {
            let outer = &outer + periods * digit.period();
            let inner = &place - &outer;
            (follows(&inner, guard) && follows(&(Expr::from(digit.stride - 1) - &inner), guard))
                .then(|| outer.floor_div(digit.extent) + inner)
        };
        place = in_two(periods).or_else(|| in_two(periods + 1))?;
    }
    Some(place)
}

/// Whether `claim` is not negative where none of the `guard` is: it is at least a sum of their multiples.
fn follows(claim: &Expr, guard: &[Expr]) -> bool {
    let least = |expr: &Expr| expr.lower_bound()?.as_const();
    let without = |claim: Expr, condition: Expr| {
        let multiple = |term: &Term| {
            let own = claim.terms().iter().find(|own| own.factors == term.factors);
            own.map_or(0, |own| own.coefficient / term.coefficient)
        };
        let rest = &claim - &condition * condition.terms().iter().map(multiple).min().unwrap_or(0).max(0);
        if least(&rest) > least(&claim) { rest } else { claim }
    };
    // From `2*row + phase - 4` with a phase of 0 or 1 follows `row - 2`.
    let on_one_term = |condition: &Expr| {
        let term = Expr::from(condition.terms().iter().max_by_key(|term| term.coefficient.abs())?.clone());
        Some((&term - least(&(&term - condition))?).floor_div(term.terms()[0].coefficient.abs()))
    };
    let conditions = guard.iter().cloned().chain(guard.iter().filter_map(on_one_term));
    claim.is_non_negative() || conditions.fold(claim.clone(), without).is_non_negative()
}

/// `group`, with its accesses to some buffers going to their places in a slab with those digits.
pub(super) fn within_slabs(group: &Group, buffers: &BTreeMap<BufferId, &[Digit]>) -> Option<Group> {
    let (mut moved, mut is_proved) = (Group::new(group.parallel_axes(), group.reduced_axes()), true);
    Copier::new(group, &group.positions()).copy_writes(&mut moved, &mut |moved: &mut Group, _, node: &Node| {
        let Kind::Read { buffer, index, guard } = node.kind.clone() else { return None };
        let place = place_in_slab(&index, &guard, buffers.get(&buffer)?);
        is_proved &= place.is_some();
        Some(moved.add(Kind::Read { buffer, index: place?, guard }, &[], node.dtype))
    });
    for write in &mut moved.writes {
        if let Some(digits) = buffers.get(&write.buffer) {
            write.index = place_in_slab(&write.index, &[], digits)?;
        }
    }
    is_proved.then_some(moved)
}
