//! Groups that share a kernel, in which a block does one slab of each.

use primfuse_dialects::{Combine, DType, Module, Reduction, Val};
use primfuse_passes::TANDEM_JOINT;

use crate::harness::{allocations, check, check_on_cpus, check_on_small_gpu, launches};
use crate::{neighbourhood, normalize, softmax};

fn tandems(module: &Module) -> usize {
    module.functions.iter().filter(|kernel| kernel.name.contains(TANDEM_JOINT)).count()
}

fn costly(x: Val) -> Val {
    (x.exp() + 1.0).log().tanh()
}

/// With `width` zeros on both sides of `dim`.
fn padded(x: Val, dim: usize, width: i64) -> Val {
    let edge = x.slice(dim, 0, width, 1).constant(0.0);
    x.builder.cat(&[edge, x, edge], dim)
}

/// Each element plus the one at the other end of `dim`, which no thread has at hand.
fn with_mirror(x: Val, dim: usize) -> Val {
    x + x.slice(dim, x.extent(dim) - 1, x.extent(dim), -1)
}

#[test]
fn a_value_under_a_window_stays_in_shared_memory() {
    let planes = check(|i| {
        let x = padded(costly(i.floats(&[96, 1001])), 1, 2);
        let taps = (0..5).map(|tap| x.slice(1, tap, x.extent(1) - 4, 1));
        vec![taps.reduce(|sum, tap| sum + tap).unwrap()]
    });
    assert_eq!((launches(&planes), allocations(&planes), tandems(&planes)), (1, 1, 1), "{planes}");
}

#[test]
fn a_large_channels_last_image_is_cut_into_slices_of_channels() {
    let image = check(|i| vec![neighbourhood(costly(i.floats(&[1, 24, 24, 128])), [1, 2], 5)]);
    assert_eq!((launches(&image), allocations(&image), tandems(&image)), (1, 1, 1), "{image}");
}

#[test]
fn a_value_that_others_need_is_stored_too() {
    let module = check(|i| {
        let sums = i.floats(&[96, 1000]).scan(Combine::Sum, 1);
        vec![sums, padded(sums, 1, 3) * 2.0]
    });
    assert_eq!((launches(&module), allocations(&module), tandems(&module)), (1, 2, 1), "{module}");
}

#[test]
fn a_small_group_between_two_large_ones_joins_them() {
    let module = check(|i| {
        let x = i.floats(&[48, 10, 200]);
        let sums = x.reduce(Reduction::Sum, &[2]);
        vec![x * sums.tanh().reduce(Reduction::Sum, &[1]).broadcast(&x.shape(), &[0]), sums]
    });
    assert_eq!((launches(&module), tandems(&module)), (1, 1), "{module}");
}

#[test]
fn groups_stay_apart_if_some_point_needs_another_slab() {
    let shifted = check(|i| {
        let rows = i.floats(&[96, 1000]).scan(Combine::Sum, 1);
        let x = rows.reshape(&[rows.extent(0) * rows.extent(1)]);
        vec![x.slice(0, 1, x.extent(0) - 1, 1) * x.slice(0, 0, x.extent(0) - 1, 1)]
    });
    let mirrored = check_on_small_gpu(|i| vec![with_mirror(i.floats(&[96, 1000]).scan(Combine::Sum, 1), 0)]);
    assert_eq!([&shifted, &mirrored].map(launches), [2, 2], "{shifted}{mirrored}");
}

struct Random(u64);

impl Random {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        choices[(self.0 >> 33) as usize % choices.len()]
    }
}

/// A step that needs other points' values, along one of the dimensions. Some reach across all slabs.
fn step<'b>(x: Val<'b>, random: &mut Random) -> Val<'b> {
    let dim = random.pick(&[0, 1, 1, 1, 2, 2, 2, 3, 3]);
    let (extent, other) = (x.extent(dim), random.pick(&[1, 2, 3]));
    match random.pick(&[0, 1, 2, 3, 4, 5, 6, 7, 8]) {
        0 if dim != other => neighbourhood(padded(padded(x, dim, 1), other, 1), [dim, other], 3) * 0.2,
        1 => padded(x.scan(Combine::Sum, dim) * 0.1, dim, 2),
        2 => with_mirror(costly(costly(x)), dim),
        3 => with_mirror(softmax(x, dim), other),
        4 => normalize(x, &[dim]).permute(&[0, 3, 1, 2]),
        5 => {
            let x = costly(costly(x));
            x.builder.cat(&[x.slice(dim, 1, &extent - 1, 1), x.slice(dim, 0, 1, 1)], dim) - x
        }
        6 => {
            let kept = Vec::from_iter((0..4).filter(|&own| own != dim));
            padded(x - x.reduce(Reduction::Max, &[dim]).broadcast(&x.shape(), &kept), dim, 1)
        }
        7 => neighbourhood(costly(x), [1, 2], 4) * 0.1,
        _ => costly(x).to(DType::BF16).to(DType::F32),
    }
}

/// `PRIMFUSE_SEEDS=A..B` chooses others.
#[test]
fn random_chains() {
    let chosen = std::env::var("PRIMFUSE_SEEDS").unwrap_or("0..24".into());
    let [first, end] = <[&str; 2]>::from(chosen.split_once("..").unwrap()).map(|own| own.parse::<u64>().unwrap());
    let joined = (first..end).filter(|&seed| {
        println!("seed {seed}");
        let module = check_on_small_gpu(|i| {
            let mut random = Random(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let sides = [random.pick(&[12, 15, 16]), random.pick(&[12, 17, 32]), random.pick(&[5, 16, 24, 33])];
            let shape = [&[40_000 / sides.iter().product::<i64>() + 5][..], &sides].concat();
            let mut values = vec![i.floats(&shape)];
            for _ in 0..random.pick(&[1, 2, 2, 3]) {
                values.push(step(values[values.len() - 1], &mut random));
            }
            values.split_off(values.len() - random.pick(&[1, 1, 2]))
        });
        tandems(&module) > 0
    });
    assert!(joined.count() as u64 >= (end - first) / 8);
}

#[test]
fn rows_take_the_block_of_the_transposition_before_them() {
    let module = check_on_small_gpu(|i| {
        let x = i.halves(&[8, 3, 60, 60]);
        let turned = x.permute(&[0, 1, 3, 2]).to(DType::BF16).to(DType::F32);
        vec![normalize(turned, &[1, 2, 3]).to(DType::BF16)]
    });
    assert_eq!((launches(&module), tandems(&module)), (1, 1), "{module}");
}

#[test]
fn no_slab_is_a_single_column_of_a_transposed_result() {
    let module = check_on_cpus(|i| vec![i.floats(&[128, 4096]).scan(Combine::Sum, 1).permute(&[1, 0]) * 2.0]);
    assert_eq!((launches(&module), tandems(&module)), (2, 0), "{module}");
}
