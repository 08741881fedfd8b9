//! The instructions that compute a register of floats from what is known about its lanes.
//!
//! Bits that are put into the mantissa of a power of two add to it. So an integer becomes a float by one logical
//! instruction and one subtraction, where a GPU's own conversion runs at a fraction of their rate.

use primfuse_dialects::{DType, Op, OpKind, Scalar, ScalarOp, Value};

use super::lanes::{Fact, Facts, Field, Place};

/// The ops that round nothing through which a pair is followed, as those of a clamp. Longer chains mostly have users in `f32`.
const MAX_EXACT_OPS: usize = 3;
const SIGNS: u32 = 0x8000_8000;

/// How to compute a 32-bit register, by one instruction at most on top of its operands.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Word {
    Constant(u32),
    /// These lanes of the kernel's values, side by side from the low bits up.
    Lanes(Vec<Place>),
    ShiftRight(Box<Self>, u32),
    /// For each of the low four hex digits of the selector, that byte of the two words.
    Permute(Box<[Self; 2]>, u32),
    /// `x & keep ^ flip`.
    Mask {
        x: Box<Self>,
        keep: u32,
        flip: u32,
    },
    /// The sum of two `f32`.
    Add(Box<[Self; 2]>),
    /// `a * b + c` on pairs of this 16-bit float, rounded once.
    Fma(DType, Box<[Self; 3]>),
    /// The `Min` or `Max` of such pairs.
    Extreme(ScalarOp, DType, Box<[Self; 2]>),
    /// An `f32` rounded to a `bf16` in the high half, over zeros. That is the same number as an `f32`.
    RoundHigh(Place),
}

impl Word {
    /// Calls `visit` on each value of the kernel that it reads.
    pub(super) fn visit_values(&self, visit: &mut impl FnMut(Value)) {
        match self {
            Self::Constant(_) => {}
            Self::Lanes(places) => places.iter().for_each(|&(value, _)| visit(value)),
            Self::ShiftRight(x, _) | Self::Mask { x, .. } => x.visit_values(visit),
            &Self::RoundHigh((value, _)) => visit(value),
            Self::Permute(parts, _) | Self::Add(parts) | Self::Extreme(_, _, parts) => {
                parts.iter().for_each(|part| part.visit_values(visit));
            }
            Self::Fma(_, parts) => parts.iter().for_each(|part| part.visit_values(visit)),
        }
    }

    fn shifted(self, bits: u32) -> Self {
        if bits == 0 { self } else { Self::ShiftRight(self.into(), bits) }
    }

    fn masked(self, keep: u32, flip: u32) -> Self {
        Self::Mask { x: self.into(), keep, flip }
    }
}

/// The registers of the result of `op`, if all have a shortcut.
pub(super) fn select(op: &Op, facts: &Facts) -> Option<Vec<Word>> {
    let [result] = op.results[..] else { return None };
    let (dtype, lanes) = (facts.dtype(result), facts.kernel.ty(result).lanes());
    if lanes == 0 {
        return None;
    } else if dtype == DType::F32 {
        let word = |lane| match facts.of((result, lane)) {
            Fact::Integer(field) => single(facts, field),
            Fact::Widened(place) if lanes == 1 => rounded_in_place(facts, place),
            _ => None,
        };
        return (0..lanes).map(word).collect();
    } else if !dtype.is_half() {
        return None;
    }
    let pairs = Pairs { facts, dtype };
    let pair = |lane: usize| {
        // A lone lane is both halves, which costs nothing: an instruction can take one half twice.
        let both = |value: Value| [lane, (lane + 1).min(lanes - 1)].map(|lane| (value, lane));
        match (both(result).map(|place| facts.of(place)), &op.kind) {
            ([Fact::Integer(low), Fact::Integer(high)], _) => pairs.integers([low, high]),
            (_, OpKind::Scalar { op: ScalarOp::Convert, .. }) => pairs.rounded(both(op.operands[0])),
            _ => None,
        }
    };
    (0..lanes).step_by(2).map(pair).collect()
}

/// A lone `bf16` lane as an `f32`, if it is rounded from one that no pair gives. Vectors gain nothing by it.
fn rounded_in_place(facts: &Facts, place: Place) -> Option<Word> {
    let Fact::Rounded(source) = facts.of(place) else { return None };
    Pairs { facts, dtype: DType::BF16 }.rounded([source; 2]).is_none().then_some(Word::RoundHigh(source))
}

/// The word that holds `field`. A short vector's last lane fills it up.
fn word_of(facts: &Facts, field: Field) -> Word {
    let (per_word, last) = (4 / facts.dtype(field.source).size(), facts.kernel.ty(field.source).lanes() - 1);
    let first = field.start as usize / 32 * per_word;
    Word::Lanes((first..first + per_word).map(|lane| (field.source, lane.min(last))).collect())
}

/// The bits of `field`, and the one whose flip makes them count up from its lowest number.
fn masks(field: Field) -> (u32, u32) {
    ((1 << field.width) - 1, u32::from(field.signed) << (field.width - 1))
}

/// `field` as an `f32`. It stays where it is in its word if it can: the power of two is chosen to suit.
fn single(facts: &Facts, field: Field) -> Option<Word> {
    const MANTISSA_BITS: u32 = 23;
    let start = field.start % 32;
    let shift =
        [0, 16, start].into_iter().find(|&shift| shift <= start && start - shift + field.width <= MANTISSA_BITS)?;
    let (position, (keep, sign)) = (start - shift, masks(field));
    let power = 1 << (MANTISSA_BITS - position);
    let raised =
        word_of(facts, field).shifted(shift).masked(keep << position, exact(power, DType::F32)? | sign << position);
    Some(Word::Add([raised, Word::Constant(exact(field.lowest() - power, DType::F32)?)].into()))
}

/// The bits of `number` as a float of `dtype`, if it is one.
fn exact(number: i64, dtype: DType) -> Option<u32> {
    exact_float(number as f64, dtype)
}

fn exact_float(number: f64, dtype: DType) -> Option<u32> {
    (Scalar::Float(number).cast(dtype).as_f64() == number).then(|| Scalar::Float(number).to_bits(dtype) as u32)
}

fn side_by_side([low, high]: [u32; 2]) -> u32 {
    low | high << 16
}

/// Makes pairs of one 16-bit float.
struct Pairs<'f> {
    facts: &'f Facts<'f>,
    dtype: DType,
}

impl Pairs<'_> {
    fn constants(&self, [low, high]: [f64; 2]) -> Option<Word> {
        Some(Word::Constant(side_by_side([exact_float(low, self.dtype)?, exact_float(high, self.dtype)?])))
    }

    /// By `fma`, which is all that sm_80 has for `bf16`. Adding -0 keeps the sign of a zero.
    fn arithmetic(&self, op: ScalarOp, a: Word, b: Word) -> Option<Word> {
        let operands = match op {
            ScalarOp::Add => [a, self.constants([1.0; 2])?, b],
            ScalarOp::Sub => [b, self.constants([-1.0; 2])?, a],
            ScalarOp::Mul => [a, b, self.constants([-0.0; 2])?],
            _ => return None,
        };
        Some(Word::Fma(self.dtype, operands.into()))
    }

    fn plus(&self, x: Word, numbers: [i64; 2]) -> Option<Word> {
        if numbers == [0; 2] {
            return Some(x);
        }
        self.arithmetic(ScalarOp::Add, x, self.constants(numbers.map(|number| number as f64))?)
    }

    /// Two `f32` results, rounded.
    ///
    /// Rounding them once, in 16 bits, gives the same. An `f32` has over twice the digits, which makes rounding a sum
    /// twice harmless, and it holds a product exactly. The exception is a product of `bf16` with bits below 2^-149,
    /// but that is less than half of the least `bf16`, and is zero either way.
    fn rounded(&self, results: [Place; 2]) -> Option<Word> {
        match results.map(|place| self.facts.of(place)) {
            [
                Fact::Arithmetic(op @ (ScalarOp::Add | ScalarOp::Sub | ScalarOp::Mul), low),
                Fact::Arithmetic(other, high),
            ] if op == other => {
                let operand = |at: usize| self.narrowed([low[at], high[at]], MAX_EXACT_OPS);
                self.arithmetic(op, operand(0)?, operand(1)?)
            }
            _ => self.narrowed(results, MAX_EXACT_OPS),
        }
    }

    /// Two `f32` lanes that lose nothing in 16 bits, by way of at most so many `ops`.
    fn narrowed(&self, places: [Place; 2], ops: usize) -> Option<Word> {
        let operand = |places| self.narrowed(places, ops.checked_sub(1)?);
        match places.map(|place| self.facts.of(place)) {
            [Fact::Arithmetic(op @ (ScalarOp::Min | ScalarOp::Max), low), Fact::Arithmetic(other, high)]
                if op == other =>
            {
                Some(Word::Extreme(op, self.dtype, [operand([low[0], high[0]])?, operand([low[1], high[1]])?].into()))
            }
            [Fact::Signed(op, low), Fact::Signed(other, high)] if op == other => {
                let (keep, flip) = if op == ScalarOp::Abs { (!SIGNS, 0) } else { (u32::MAX, SIGNS) };
                Some(operand([low, high])?.masked(keep, flip))
            }
            [Fact::Constant(low), Fact::Constant(high)] => self.constants([low.as_f64(), high.as_f64()]),
            [Fact::Integer(low), Fact::Integer(high)] => self.integers([low, high]),
            [Fact::Widened(low), Fact::Widened(high)] => {
                let is_own = |(value, _): Place| self.facts.dtype(value) == self.dtype;
                (is_own(low) && is_own(high)).then(|| Word::Lanes(vec![low, high]))
            }
            _ => None,
        }
    }

    fn integers(&self, fields: [Field; 2]) -> Option<Word> {
        if !fields.iter().all(|field| field.width <= 8 && field.fits_in(self.dtype)) {
            return None;
        }
        let mantissa_bits = if self.dtype == DType::BF16 { 7 } else { 10 };
        let (x, power) = (self.gather(fields), 1 << mantissa_bits);
        let exponent = side_by_side([exact(power, self.dtype)?; 2]);
        let each = |bits: fn(Field) -> u32| side_by_side(fields.map(bits));
        match fields.map(|field| field.width <= mantissa_bits) {
            [true, true] => {
                let raised = x.masked(each(|field| masks(field).0), exponent | each(|field| masks(field).1));
                self.plus(raised, fields.map(|field| field.lowest() - power))
            }
            // A byte's top bit falls on the exponent of a `bf16`, where it turns 128 into 256. That is subtracted from
            // 128 plus the other bits, which gives the byte as a signed one.
            [false, false] => {
                let low_bits = x.clone().masked(0x007f_007f, exponent);
                let top_bit = x.masked(0x0080_0080, exponent | each(|field| u32::from(!field.signed) << 7));
                self.plus(self.arithmetic(ScalarOp::Sub, low_bits, top_bit)?, fields.map(|field| field.lowest() + 128))
            }
            _ => None,
        }
    }

    /// A word whose halves start with these fields, of a byte at most. Its other bits are arbitrary.
    fn gather(&self, fields: [Field; 2]) -> Word {
        let ([low, high], starts) =
            (fields.map(|field| word_of(self.facts, field)), fields.map(|field| field.start % 32));
        if low == high && starts[1] == starts[0] + 16 {
            return low.shifted(starts[0]);
        }
        // One shift serves all the bytes of a word.
        let aligned = [low.shifted(starts[0] % 8), high.shifted(starts[1] % 8)];
        Word::Permute(aligned.into(), starts[0] / 8 * 0x11 + (4 + starts[1] / 8) * 0x1100)
    }
}
