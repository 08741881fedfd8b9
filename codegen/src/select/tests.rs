//! The selected words against the ops that they replace, for every byte.

use primfuse_dialects::{Builder, DType, FunctionKind, KernelOp, OpKind, Prim, Scalar, ScalarOp, Space, Type, Val};

use super::*;

const LANES: usize = 8;

/// The bits of each lane of each value.
struct Registers<'k> {
    kernel: &'k Function,
    bits: Vec<Vec<u64>>,
}

impl Registers<'_> {
    fn dtype(&self, value: Value) -> DType {
        self.kernel.ty(value).dtype().unwrap()
    }

    /// Runs the kernel as written. `loaded` gives the bits of a load's lane, from its dtype.
    fn run(&mut self, loaded: impl Fn(DType, usize) -> u64) {
        for op in self.kernel.body.ops.iter().filter(|op| !op.results.is_empty()) {
            let (result, dtype) = (op.results[0], self.dtype(op.results[0]));
            let lane = |lane: usize| match &op.kind {
                OpKind::Prim(Prim::Constant { value }) => value.to_bits(dtype),
                OpKind::Prim(Prim::Iota { .. }) => lane as u64,
                OpKind::Kernel(KernelOp::Pick { lanes }) => self.bits[op.operands[0].index()][lanes[lane]],
                OpKind::Scalar { op: scalar, .. } => {
                    let read = |&x: &Value| Scalar::from_bits(self.bits[x.index()][lane], self.dtype(x));
                    let from = self.dtype(*op.operands.last().unwrap());
                    scalar.evaluate(&Vec::from_iter(op.operands.iter().map(read)), from, dtype).to_bits(dtype)
                }
                _ => Scalar::from_bits(loaded(dtype, lane), dtype).to_bits(dtype),
            };
            self.bits[result.index()] = (0..self.kernel.ty(result).lanes()).map(lane).collect();
        }
    }

    fn word(&self, word: &Word) -> u32 {
        match word {
            Word::Constant(bits) => *bits,
            Word::Lanes(places) => {
                let join =
                    |word: u64, &(x, lane): &(Value, usize)| word << (32 / places.len()) | self.bits[x.index()][lane];
                places.iter().rev().fold(0, join) as u32
            }
            Word::ShiftRight(x, bits) => self.word(x) >> bits,
            Word::Permute(parts, selector) => {
                let bytes = parts.each_ref().map(|part| self.word(part).to_le_bytes()).concat();
                u32::from_le_bytes([0, 4, 8, 12].map(|digit| bytes[(selector >> digit & 15) as usize]))
            }
            Word::Mask { x, keep, flip } => self.word(x) & keep ^ flip,
            Word::Add(parts) => (f32::from_bits(self.word(&parts[0])) + f32::from_bits(self.word(&parts[1]))).to_bits(),
            Word::Fma(dtype, parts) => {
                let words = parts.each_ref().map(|part| self.word(part));
                let half = |shift: u32| {
                    let [a, b, c] = words.map(|word| Scalar::from_bits((word >> shift).into(), *dtype).as_f64());
                    (round_once(a.mul_add(b, c), *dtype) as u32) << shift
                };
                half(0) | half(16)
            }
            Word::Extreme(op, dtype, parts) => {
                let half = |shift: u32| {
                    let both =
                        parts.each_ref().map(|part| Scalar::from_bits((self.word(part) >> shift).into(), *dtype));
                    (op.evaluate(&both, DType::F32, DType::F32).to_bits(*dtype) as u32) << shift
                };
                half(0) | half(16)
            }
            &Word::RoundHigh((x, lane)) => {
                (round_once(f32::from_bits(self.bits[x.index()][lane] as u32).into(), DType::BF16) as u32) << 16
            }
        }
    }
}

/// The bits of the 16-bit float that is nearest to `x`. A plain conversion would round to `f32` first.
fn round_once(x: f64, dtype: DType) -> u64 {
    let (mantissa_bits, least_exponent) = if dtype == DType::BF16 { (7, -126) } else { (10, -14) };
    let exponent = (x.to_bits() >> 52 & 0x7ff) as i32 - 1023;
    let step = 2f64.powi(exponent.max(least_exponent) - mantissa_bits);
    Scalar::Float((x / step).round_ties_even() * step).to_bits(dtype)
}

/// Checks every word selected for `formula`, of integers and of a scale, and says whether its result has any.
fn is_selected(integers: DType, half: DType, formula: impl for<'b> Fn(Val<'b>, Val<'b>) -> Val<'b>) -> bool {
    let builder = Builder::new(&Function::new("k", FunctionKind::Kernel { blocks: 1.into(), threads: 32, cluster: 1 }));
    let place =
        |dtype| [builder.param("", Type::Pointer(dtype, Space::Global)), builder.constant(0, Type::scalar(DType::I32))];
    let load = |dtype| builder.op(KernelOp::Load { align: 16 }, &place(dtype), Type::Vector(dtype, LANES));
    let result = formula(load(integers), load(half));
    builder.effect(KernelOp::Store { align: 16 }, &[&place(result.dtype())[..], &[result]].concat());
    let kernel = builder.finish(&[]).unwrap();
    let selection = Selection::new(&kernel);
    let mut registers = Registers { kernel: &kernel, bits: vec![Vec::new(); kernel.types.len()] };
    // Each byte of each lane takes every value, beside scales that are zero, subnormal, ordinary, huge and infinite.
    let scales = [0, 0x8000, 1, 0x8055, 0x0123, 0x1f7f, 0x3c01, 0xbfab, 0x4355, 0x7bff, 0x7c00, 0x7f7f, 0xff80];
    for (byte, turn) in (0..256).flat_map(|byte| (0..scales.len()).map(move |turn| (byte, turn))) {
        let integer = |lane: usize| u64::from_le_bytes(std::array::from_fn(|at| (byte + 37 * lane + 101 * at) as u8));
        registers.run(
            |dtype, lane| if dtype.is_half() { scales[(turn + lane * byte) % scales.len()] } else { integer(lane) },
        );
        for (op, words) in kernel.body.ops.iter().filter_map(|op| Some((op, selection.words(op)?))) {
            let dtype = registers.dtype(op.results[0]);
            let number = |bits: u64| Some(Scalar::from_bits(bits, dtype)).filter(|x| !x.as_f64().is_nan());
            for (lane, &expected) in registers.bits[op.results[0].index()].iter().enumerate() {
                let at = 8 * dtype.size() * lane;
                let actual = registers.word(&words[at / 32]) >> (at % 32);
                assert_eq!(number(actual.into()), number(expected), "byte {byte}, lane {lane} of\n{kernel}");
            }
        }
    }
    selection.words[result.value.index()].is_some()
}

fn lane_numbers(x: Val) -> Val {
    x.builder.op(Prim::Iota { dim: 0 }, &[], Type::Vector(DType::I32, x.lanes()))
}

fn nibbles(bytes: Val) -> Val {
    let doubled = bytes.pick((0..LANES).map(|lane| 3 + lane / 2));
    (lane_numbers(doubled) % 2).eq(0).select(doubled & 15, doubled >> 4)
}

#[test]
fn integers_become_floats() {
    for to in [DType::BF16, DType::F16, DType::F32] {
        for from in [DType::I8, DType::U8] {
            assert!(is_selected(from, DType::F16, |x, _| x.to(to)));
            assert!(is_selected(from, DType::F16, |x, _| x.to(DType::F32).to(to).pick([7, 0, 0, 2, 5, 7])));
            assert!(is_selected(from, DType::F16, |x, _| (nibbles(x).to(DType::F32) - 8.0).to(to)));
            assert!(is_selected(from, DType::F16, |x, _| ((x << 4) >> 5).to(to)));
            assert!(is_selected(from, DType::F16, |x, _| (x.to(DType::I32) - 128).to(to)));
        }
        assert!(is_selected(DType::U8, DType::F16, |x, _| (x / 4 % 8).to(to)));
        assert!(is_selected(DType::I16, DType::F16, |x, _| (x >> 9).to(to)));
        assert!(is_selected(DType::I32, DType::F16, |x, _| (x >> (lane_numbers(x) * 3) & 7).to(to)));
        assert!(is_selected(DType::I32, DType::F16, |x, _| (x >> (lane_numbers(x) * 3) & 255).to(to)));
    }
    assert!(is_selected(DType::I16, DType::F16, |x, _| x.to(DType::F32)));
}

#[test]
fn what_wraps_or_rounds_is_no_field() {
    assert!(!is_selected(DType::I16, DType::F16, |x, _| x.to(DType::BF16)));
    assert!(!is_selected(DType::I32, DType::F16, |x, _| x.to(DType::F32)));
    assert!(!is_selected(DType::U8, DType::F16, |x, _| (x.to(DType::F32) + 0.001).to(DType::BF16)));
    for from in [DType::I8, DType::U8] {
        // These start again from the wrapped result, which the comparison would tell from the plain one.
        assert!(is_selected(from, DType::F16, |x, _| ((x & 15) - 8).to(DType::BF16)));
        assert!(is_selected(from, DType::F16, |x, _| ((x + 3) >> 1).to(DType::BF16)));
        assert!(is_selected(from, DType::F16, |x, _| (x / 16).to(DType::BF16)));
        assert!(is_selected(from, DType::F16, |x, _| (x >> 4 & 63).to(DType::BF16)));
        assert!(is_selected(from, DType::F16, |x, _| x.to(DType::I8).to(DType::U8).to(DType::BF16)));
    }
}

#[test]
fn arithmetic_on_halves_stays_in_pairs() {
    for (half, other) in [(DType::BF16, DType::F16), (DType::F16, DType::BF16)] {
        for op in [ScalarOp::Add, ScalarOp::Sub, ScalarOp::Mul] {
            fn apply<'b>(op: ScalarOp, a: Val<'b>, b: Val<'b>) -> Val<'b> {
                a.builder.map(op, &[a.to(DType::F32), b.to(DType::F32)])
            }
            assert!(is_selected(DType::I8, half, |x, scale| apply(op, x, scale).to(half)));
            assert!(is_selected(DType::U8, half, |_, scale| apply(op, scale, scale.pick((0..LANES).rev())).to(half)));
            assert!(is_selected(DType::U8, half, |x, scale| {
                let centred = (nibbles(x).to(half).to(DType::F32) - 8.0).to(half);
                apply(op, centred, scale.pick([1]).to(DType::F32).splat(LANES)).to(half)
            }));
            assert!(!is_selected(DType::I8, other, |x, scale| apply(op, x, scale).to(half)));
        }
    }
}

#[test]
fn lone_lanes_stay_narrow() {
    for half in [DType::BF16, DType::F16] {
        for lanes in [&[2][..], &[5, 0, 3]] {
            assert!(is_selected(DType::U8, half, |x, scale| {
                let [x, scale] = [x.to(half), scale].map(|own| own.pick(lanes.iter().copied()).to(DType::F32));
                ((x * scale).to(half).to(DType::F32) + 1.0).to(half)
            }));
        }
    }
    let rounded_third =
        |half| is_selected(DType::U8, half, |_, x| (x.pick([1]).to(DType::F32) / 3.0).to(half).to(DType::F32));
    assert!(rounded_third(DType::BF16) && !rounded_third(DType::F16));
}

#[test]
fn clamps_and_signs_stay_in_pairs() {
    for half in [DType::BF16, DType::F16] {
        let is_paired = |formula: for<'b> fn(Val<'b>, Val<'b>) -> Val<'b>| {
            is_selected(DType::I8, half, |_, x| {
                formula(x.to(DType::F32), x.pick((0..LANES).rev()).to(DType::F32)).to(half)
            })
        };
        assert!(is_paired(|x, _| x.max(0.0)));
        assert!(is_paired(|x, y| x.min(y)));
        assert!(is_paired(|x, y| (-x).max(-1.0).min(1.0) * y.abs()));
        assert!(!is_paired(|x, _| x.max(0.1)));
        assert!(!is_paired(|x, y| (x * y).max(0.0)));
    }
}
