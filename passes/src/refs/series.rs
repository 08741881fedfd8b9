//! Polynomials for the special functions. They are fitted when a graph is decomposed, so there are no tables.

use std::f64::consts::PI;

use super::prelude::*;

/// The polynomial with these coefficients, lowest power first.
pub(super) fn polynomial<'b>(x: Val<'b>, coefficients: &[f64]) -> Val<'b> {
    let mut terms = coefficients.iter().rev().map(|&coefficient| x.constant(coefficient));
    terms.next().map_or(x.constant(0.0), |highest| terms.fold(highest, |sum, term| sum.fma(x, term)))
}

/// `function` of `x`, to about the precision of its dtype. It must be smooth and of even magnitude between the `ends`.
pub(super) fn fitted<'b>(x: Val<'b>, ends: [f64; 2], function: impl Fn(f64) -> f64) -> Val<'b> {
    const NODES: usize = 40;
    let (middle, radius) = ((ends[0] + ends[1]) / 2.0, (ends[1] - ends[0]) / 2.0);
    let cosine =
        |degree: usize, node: usize| (PI * (degree * (2 * node + 1) % (4 * NODES)) as f64 / (2 * NODES) as f64).cos();
    let samples: Vec<f64> = (0..NODES).map(|node| function(middle + radius * cosine(1, node))).collect();
    // Each term is taken off the samples once it is known, and a second round mends the roundings of the first.
    let (mut rest, mut chebyshev) = (samples.clone(), vec![0.0; NODES]);
    for degree in (0..NODES).chain(0..NODES) {
        let amount = (0..NODES).map(|node| rest[node] * cosine(degree, node)).sum::<f64>() * 2.0 / NODES as f64;
        let height = if degree == 0 { amount / 2.0 } else { amount };
        (0..NODES).for_each(|node| rest[node] = cosine(degree, node).mul_add(-height, rest[node]));
        chebyshev[degree] += amount;
    }

    let scale = samples.iter().fold(0.0, |largest: f64, sample| largest.max(sample.abs()));
    let negligible = scale * if x.dtype() == DType::F64 { f64::EPSILON } else { f64::from(f32::EPSILON) / 16.0 };
    let degree = chebyshev.iter().rposition(|coefficient| coefficient.abs() > negligible).unwrap_or(0);
    // Clenshaw's recurrence.
    let t = x.fma(1.0 / radius, -middle / radius);
    let step = |(next, after): (Val<'b>, Val<'b>), &coefficient: &f64| ((t + t).fma(next, coefficient - after), next);
    let (next, after) = chebyshev[1..=degree].iter().rev().fold((x.constant(0.0), x.constant(0.0)), step);
    t.fma(next, chebyshev[0] / 2.0 - after)
}

/// The trapezoid rule from 0 to `end`, which converges geometrically on the even, analytic functions it is given.
pub(super) fn integral(end: f64, function: impl Fn(f64) -> f64) -> f64 {
    const STEPS: u32 = 128;
    let step = end / f64::from(STEPS);
    let inner: f64 = (1..STEPS).rev().map(|at| function(f64::from(at) * step)).sum();
    (inner + (function(0.0) + function(end)) / 2.0) * step
}
