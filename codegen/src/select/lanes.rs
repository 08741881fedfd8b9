//! What each lane of a kernel's values is known to hold.

use primfuse_dialects::{DType, Function, KernelOp, Op, OpKind, Prim, Scalar, ScalarOp, Value};

/// One lane of a value.
pub(super) type Place = (Value, usize);

/// What a lane holds.
#[derive(Clone, Copy)]
pub(super) enum Fact {
    Unknown,
    Constant(Scalar),
    /// Exactly this number, whatever the lane's dtype. As a float, zero is positive.
    Integer(Field),
    /// A field in the top bits of an integer, over this many zeros.
    Raised(Field, u32),
    /// An `f32` that was widened from this 16-bit float.
    Widened(Place),
    /// A `bf16` that was rounded from this `f32`.
    Rounded(Place),
    /// The `f32` sum, difference or product of two lanes, or the greater or lesser of them.
    Arithmetic(ScalarOp, [Place; 2]),
    /// An `f32` lane's negation or magnitude.
    Signed(ScalarOp, Place),
}

/// The number in some bits of one lane of `source`, plus `offset`.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub source: Value,
    /// Counted through the lanes of `source`, laid end to end.
    pub start: u32,
    pub width: u32,
    pub signed: bool,
    pub offset: i64,
}

impl Field {
    /// The least number that it can be.
    pub fn lowest(self) -> i64 {
        self.offset - (i64::from(self.signed) << (self.width - 1))
    }

    /// Whether `dtype` has every number that it can be.
    pub fn fits_in(self, dtype: DType) -> bool {
        // What is known of an `f64` stays within what an `f32` holds.
        let within = |(digits, _): (u32, u32)| (-1 << digits.min(24), 1 << digits.min(24));
        let range = dtype.int_range().or(dtype.float_bits().filter(|_| !dtype.is_float8()).map(within));
        let lowest = i128::from(self.lowest());
        range.is_some_and(|(low, high)| low <= lowest && lowest + (1 << self.width) - 1 <= high)
    }

    fn without_low_bits(self, bits: u32) -> Option<Self> {
        (self.offset == 0 && bits < self.width).then(|| Self {
            start: self.start + bits,
            width: self.width - bits,
            ..self
        })
    }

    fn low_bits(self, bits: u32, signed: bool) -> Option<Self> {
        (self.offset == 0 && (1..=self.width).contains(&bits)).then_some(Self { width: bits, signed, ..self })
    }

    /// The result of `op` on this and a constant, in `dtype`.
    fn apply(self, op: ScalarOp, constant: Scalar, dtype: DType) -> Option<Fact> {
        let number = i64::from(i32::try_from(constant.as_i64()).ok()?);
        if number as f64 != constant.as_f64() {
            return None;
        }
        let log2 = |power: i64| (power > 0 && power.count_ones() == 1).then(|| power.ilog2());
        let is_natural = dtype.is_int() && !self.signed;
        let field = match op {
            ScalarOp::Add => Self { offset: self.offset + number, ..self },
            ScalarOp::Sub => Self { offset: self.offset - number, ..self },
            ScalarOp::And => self.low_bits(log2(number + 1)?, false)?,
            ScalarOp::Rem if is_natural => self.low_bits(log2(number)?, false)?,
            ScalarOp::Shr => self.without_low_bits(number.try_into().ok()?)?,
            ScalarOp::Div if is_natural => self.without_low_bits(log2(number)?)?,
            ScalarOp::Shl => {
                let zeros = u32::try_from(number).ok()?;
                let kept = (8 * dtype.size() as u32).checked_sub(zeros)?;
                return Some(Fact::Raised(self.low_bits(kept, !dtype.is_unsigned())?, zeros));
            }
            _ => return None,
        };
        field.fits_in(dtype).then_some(Fact::Integer(field))
    }
}

/// The facts about all of a kernel's lanes.
pub(super) struct Facts<'k> {
    pub kernel: &'k Function,
    /// For each value. Those that no rule covers have none.
    lanes: Vec<Vec<Fact>>,
}

impl<'k> Facts<'k> {
    /// `ops` are all of the kernel's, in order.
    pub fn new(kernel: &'k Function, ops: &[&Op]) -> Self {
        let mut facts = Self { kernel, lanes: vec![Vec::new(); kernel.types.len()] };
        for op in ops {
            if let [result] = op.results[..] {
                facts.lanes[result.index()] = facts.infer(op, result);
            }
        }
        facts
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.kernel.ty(value).dtype().unwrap_or(DType::I64)
    }

    pub fn of(&self, (value, lane): Place) -> Fact {
        self.lanes[value.index()].get(lane).copied().unwrap_or(Fact::Unknown)
    }

    /// The fact about a lane that an op reads. If nothing else, an integer is the field of all its bits.
    fn of_operand(&self, place @ (source, lane): Place) -> Fact {
        let dtype = self.dtype(source);
        match self.of(place) {
            Fact::Unknown if dtype.is_int() && dtype.size() <= 4 => {
                let width = 8 * dtype.size() as u32;
                Fact::Integer(Field {
                    source,
                    start: lane as u32 * width,
                    width,
                    signed: !dtype.is_unsigned(),
                    offset: 0,
                })
            }
            fact => fact,
        }
    }

    fn infer(&self, op: &Op, result: Value) -> Vec<Fact> {
        let lanes_of = |value: Value| 0..self.kernel.ty(value).lanes();
        match &op.kind {
            OpKind::Prim(Prim::Constant { value }) => lanes_of(result).map(|_| Fact::Constant(*value)).collect(),
            OpKind::Prim(Prim::Iota { .. }) => {
                lanes_of(result).map(|lane| Fact::Constant(Scalar::Int(lane as i64))).collect()
            }
            OpKind::Kernel(KernelOp::Pick { lanes }) => {
                let places = op.operands.iter().flat_map(|&part| lanes_of(part).map(move |lane| (part, lane)));
                let places: Vec<Place> = places.collect();
                lanes.iter().map(|&lane| self.of_operand(places[lane])).collect()
            }
            // This one saturates, and the op's own meaning does not.
            OpKind::Scalar { op: ScalarOp::Convert, approx: true } => Vec::new(),
            &OpKind::Scalar { op: scalar, .. } => {
                let infer = |lane| self.infer_lane(scalar, &op.operands, lane, self.dtype(result));
                lanes_of(result).map(|lane| infer(lane).unwrap_or(Fact::Unknown)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn infer_lane(&self, op: ScalarOp, operands: &[Value], lane: usize, to: DType) -> Option<Fact> {
        use Fact::*;
        use ScalarOp::{Abs, Add, And, Convert, Max, Min, Mul, Neg, Select, Shr, Sub};
        let facts: Vec<Fact> = operands.iter().map(|&operand| self.of_operand((operand, lane))).collect();
        let from = self.dtype(*operands.last()?);
        let constant = |fact: &Fact| if let Constant(value) = *fact { Some(value) } else { None };
        // Other ops on floats may be approximate, or differ from the host's.
        let can_fold = !from.is_float() || (op == Convert && to.is_float());
        if let Some(constants) = facts.iter().map(constant).collect::<Option<Vec<_>>>().filter(|_| can_fold) {
            return Some(Constant(op.evaluate(&constants, from, to)));
        }
        let exact = match (op, &facts[..]) {
            (Select, &[Constant(condition), chosen, otherwise]) => {
                Some(if condition.as_bool() { chosen } else { otherwise })
            }
            (Convert, &[Integer(field)]) => field.fits_in(to).then_some(Integer(field)),
            (Convert, _) if from.is_half() && to == DType::F32 => Some(Widened((operands[0], lane))),
            (Convert, _) if (from, to) == (DType::F32, DType::BF16) => Some(Rounded((operands[0], lane))),
            (Neg | Abs, _) if to == DType::F32 => Some(Signed(op, (operands[0], lane))),
            (Shr, &[Raised(field, zeros), Constant(count)]) => {
                field.without_low_bits(u32::try_from(count.as_i64()).ok()?.checked_sub(zeros)?).map(Integer)
            }
            (_, &[Integer(field), Constant(value)]) | (Add | And, &[Constant(value), Integer(field)]) => {
                field.apply(op, value, to)
            }
            _ => None,
        };
        let is_arithmetic = matches!(op, Add | Sub | Mul | Min | Max) && to == DType::F32;
        exact.or_else(|| is_arithmetic.then(|| Arithmetic(op, [(operands[0], lane), (operands[1], lane)])))
    }
}
