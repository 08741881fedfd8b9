//! Identities of numbers. On floats they keep NaN, infinities and the sign of zero, unless they need `fast_math`.

use primfuse_dialects::{DType, Scalar};

use super::{Match, Rule, any, floats, integers, rule};

pub fn rules() -> Vec<Rule> {
    vec![
        // Neutral and absorbing elements.
        rule("(add ?x -0.0)", "?x", any),
        rule("(sub ?x 0)", "?x", any),
        rule("(mul ?x 1)", "?x", any),
        rule("(div ?x 1)", "?x", any),
        rule("(fma ?x 1 ?y)", "(add ?x ?y)", floats),
        rule("(fma 1 ?x ?y)", "(add ?x ?y)", floats),
        rule("(mul ?x 0)", "0", integers),
        rule("(rem ?x 1)", "0", integers),
        rule("(sub ?x ?x)", "0", integers),
        rule("(sub (add ?x ?y) ?y)", "?x", integers),
        rule("(add (sub ?x ?y) ?y)", "?x", integers),
        // Signs.
        rule("(neg (neg ?x))", "?x", any),
        rule("(mul ?x -1)", "(neg ?x)", any),
        rule("(sub -0.0 ?x)", "(neg ?x)", any),
        rule("(add ?x (neg ?y))", "(sub ?x ?y)", any),
        rule("(sub ?x (neg ?y))", "(add ?x ?y)", any),
        rule("(mul (neg ?x) (neg ?y))", "(mul ?x ?y)", any),
        rule("(mul (neg ?x) #c)", "(mul ?x (neg #c))", any),
        rule("(abs (abs ?x))", "(abs ?x)", any),
        rule("(abs (neg ?x))", "(abs ?x)", floats),
        rule("(mul (abs ?x) (abs ?x))", "(mul ?x ?x)", any),
        // Constants that meet.
        rule("(add (add ?x #a) #b)", "(add ?x (add #a #b))", integers),
        rule("(mul (mul ?x #a) #b)", "(mul ?x (mul #a #b))", integers),
        rule("(div ?x #c)", "(mul ?x (div 1 #c))", floats).when(|found| has_exact_reciprocal(found) && !is_mean(found)),
        // Small powers.
        rule("(pow ?x 0)", "1", floats),
        rule("(pow ?x 1)", "?x", floats),
        rule("(pow ?x 2)", "(mul ?x ?x)", floats),
        rule("(pow ?x -1)", "(div 1 ?x)", floats),
        rule("(pow ?x 3)", "(mul (mul ?x ?x) ?x)", floats).rounded(),
        rule("(pow ?x 4)", "(mul (mul ?x ?x) (mul ?x ?x))", floats).rounded(),
        rule("(pow 2 ?x)", "(exp2 ?x)", floats).rounded(),
        // Equal in real arithmetic only.
        rule("(add ?x 0)", "?x", floats).fast_math(),
        rule("(sub 0 ?x)", "(neg ?x)", floats).fast_math(),
        rule("(mul ?x 0)", "0", floats).fast_math(),
        rule("(sub ?x ?x)", "0", floats).fast_math(),
        rule("(add (add ?x #a) #b)", "(add ?x (add #a #b))", floats).fast_math(),
        rule("(mul (mul ?x #a) #b)", "(mul ?x (mul #a #b))", floats).fast_math(),
        rule("(div ?x #c)", "(mul ?x (div 1 #c))", floats).when(|found| !is_mean(found)).fast_math(),
        rule("(div ?y (sqrt ?x))", "(mul ?y (rsqrt ?x))", floats).fast_math(),
        rule("(div (div ?x ?y) ?z)", "(div ?x (mul ?y ?z))", floats).fast_math(),
        rule("(pow ?x 0.5)", "(sqrt ?x)", floats).fast_math(),
        rule("(pow ?x -0.5)", "(rsqrt ?x)", floats).fast_math(),
        rule("(pow ?x -2)", "(div 1 (mul ?x ?x))", floats).fast_math(),
        rule("(log (exp ?x))", "?x", floats).fast_math(),
    ]
}

/// Whether `#c` is a power of two whose reciprocal is a normal number.
fn has_exact_reciprocal(found: &Match) -> bool {
    const MANTISSA: u64 = (1 << 52) - 1;
    let Some((Scalar::Float(divisor), dtype)) = found.constant("#c") else { return false };
    let is_normal = |x: f64| if dtype == DType::F32 { (x as f32).is_normal() } else { x.is_normal() };
    divisor.to_bits() & MANTISSA == 0 && is_normal(divisor) && is_normal(1.0 / divisor)
}

/// The scheduler recognises a mean as `sum(x) / n`, and one division for a whole row costs nothing.
fn is_mean(found: &Match) -> bool {
    found.is_reduction("?x")
}
