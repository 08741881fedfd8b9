use super::*;

fn size(name: &str) -> Expr {
    Symbol::new(name, Some(2)).into()
}

#[test]
fn a_reshape_and_its_inverse_cancel() {
    for shape in [[6.into(), 5.into(), 8.into()], [size("a"), size("b"), size("c") + 1]] {
        let flat = Expr::axis(0, Expr::product(&shape));
        let strides = [&shape[1] * &shape[2], shape[2].clone(), Expr::ONE];
        assert_eq!(Expr::dot(&flat.unflatten(&shape), &strides), flat);
        let indices: Vec<Expr> = shape.iter().enumerate().map(|(id, extent)| Expr::axis(id, extent)).collect();
        assert_eq!(Expr::dot(&indices, &strides).unflatten(&shape), indices);
    }
}

#[test]
fn lanes_move_out_of_divisions() {
    let (thread, lane) = (Expr::axis(0, 1000), Expr::axis(1, 8));
    let position = &thread * 8 + &lane;
    assert_eq!(position.floor_div(64), thread.floor_div(8));
    assert_eq!(position.modulo(size("n") * 8), thread.modulo(size("n")) * 8 + lane);
}

#[test]
fn rows_that_are_read_as_one_longer_keep_their_number() {
    let (row, column) = (Expr::axis(0, 384), Expr::axis(1, 384));
    let position = &row * 767 + &column + 384;
    assert_eq!((position.floor_div(768), position.modulo(768)), (row.clone(), column - &row + 384));
    assert_ne!((position + 1).floor_div(768), row);
}

#[test]
fn a_clamp_is_provably_in_range() {
    let clamped = (Expr::axis(0, size("m")) * 2 - 1).maximum(0).minimum(size("n") - 1);
    assert!(clamped.is_within(&size("n")));
}

#[test]
fn a_roll_and_its_inverse_cancel() {
    let position = Expr::axis(0, 56);
    assert_eq!(((&position + 3).modulo(56) + 53).modulo(56), position);
    assert_eq!(((&position + 3).modulo(56) + 4).modulo(56), (position + 7).modulo(56));
}

#[test]
fn the_last_window_provably_ends_inside() {
    let n = size("n");
    let (window, tap) = (Expr::axis(0, (&n - 400).floor_div(160) + 1), Expr::axis(1, 400));
    assert!((&window * 160 + &tap).is_within(&n));
    assert!(!(window * 160 + tap + 1).is_within(&n));
}

#[test]
fn bounds_on_quotients_agree_with_arithmetic() {
    let n = size("n");
    for (divisor, shift, factor) in
        [2, 3, 8].into_iter().flat_map(|k| (-9..9).flat_map(move |s| (-9..9).map(move |f| (k, s, f))))
    {
        let quotients = (&n + shift).floor_div(divisor) * factor;
        for expr in (-12..12).flat_map(|c| [&n + c, n.floor_div(2) + c, &n * -1 + c]).map(|rest| rest + &quotients) {
            let is_ever_negative = || (2..50).any(|value| expr.evaluate(&|_| Some(value)).unwrap() < 0);
            assert!(!(expr.is_non_negative() && is_ever_negative()), "{expr}");
        }
    }
}

/// Builds random expressions beside their values at every point, and checks simplification and bounds by them.
#[test]
fn simplification_and_bounds_agree_with_arithmetic() {
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let points: Vec<[i64; 3]> = (2..5).flat_map(|n| (0..n).flat_map(move |i| (0..6).map(move |j| [i, j, n]))).collect();
    let at = |expr: &Expr, point: &[i64; 3]| {
        expr.evaluate(&|atom| Some(if let Atom::Var(var) = atom { point[var.id] } else { point[2] })).unwrap()
    };
    for _ in 0..3000 {
        let mut pool = vec![Expr::axis(0, size("n")), Expr::axis(1, 6), size("n"), Expr::from(below(20) as i64 - 8)];
        for _ in 0..7 {
            let (left, other) = (pool[pool.len() - 1 - below(3)].clone(), pool[below(pool.len())].clone());
            let scale = [2.into(), 3.into(), 4.into(), 6.into(), 12.into(), size("n"), size("n") * 2, size("n") + 1];
            let scale = scale[below(scale.len())].clone();
            let (built, right, meaning): (Expr, Expr, fn(i64, i64) -> i64) = match below(8) {
                0 | 1 => ((&left + &other).recombined(), other, |a, b| a + b),
                2 => (&left - &other, other, |a, b| a - b),
                3 => (&left * &scale, scale, |a, b| a * b),
                4 => (left.floor_div(&scale), scale, i64::div_euclid),
                5 => (left.modulo(&scale), scale, i64::rem_euclid),
                6 => (left.minimum(&other), other, i64::min),
                _ => (left.maximum(&other), other, i64::max),
            };
            let (lower, upper, non_negative) = (built.lower_bound(), built.upper_bound(), built.is_non_negative());
            for point in &points {
                let value = meaning(at(&left, point), at(&right, point));
                assert_eq!(at(&built, point), value, "{built} from {left} and {right} at {point:?}");
                assert!(lower.iter().all(|bound| at(bound, point) <= value), "{built} below {lower:?}");
                assert!(upper.iter().all(|bound| at(bound, point) >= value), "{built} above {upper:?}");
                assert!(!non_negative || value >= 0, "{built} is negative at {point:?}");
            }
            pool.push(built);
        }
    }
}

#[test]
fn the_inner_digits_of_a_number_join_without_the_outer() {
    let number = Expr::axis(0, 900) * 8 + Expr::axis(1, 8);
    let digits = number.unflatten(&[100.into(), 8.into(), 9.into()]);
    let index = (&digits[0] * 1000 + &digits[1] * 9 + &digits[2]).recombined();
    assert_eq!(index, number + Expr::axis(0, 900).floor_div(9) * (1000 - 72));
}

#[test]
fn sums_of_sizes_divide_as_single_sizes_do() {
    let [height, width] = ["h", "w"].map(size);
    let shape = [Expr::from(7), &height + 2, &width * 8 + &height * 8];
    let vector = Expr::axis(0, Expr::product(&shape).floor_div(8));
    let flat = &vector * 8 + Expr::axis(1, 8);
    let position = flat.unflatten(&shape);
    assert_eq!(position[2], vector.modulo(&width + &height) * 8 + Expr::axis(1, 8));
    assert_eq!(Expr::dot(&position, &[&shape[1] * &shape[2], shape[2].clone(), Expr::ONE]), flat);
}
