//! The elementwise prims: one row each, with its name, type rule, cost and meaning.

use crate::attr::keywords;
use crate::{DType, Error, Result, Scalar, ensure};

/// Which dtypes an op takes and gives. Storage types have no arithmetic: they convert, select and bitcast.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Float,
    Number,
    Int,
    Bits,
    Ordered,
    Compare,
    Select,
    Convert,
    Bitcast,
    Complex,
    Part,
}

/// The meaning on floats, and on integers and `bool`. The result is then rounded or wrapped to its dtype.
struct Row {
    arity: usize,
    rule: Rule,
    cost: u32,
    float: fn(&[f64], DType) -> f64,
    int: fn(&[i64], DType) -> i64,
}

macro_rules! meaning {
    () => { |_, _| Default::default() };
    (|$($argument:ident),* $(; $dtype:ident)?| $body:expr) => {
        |arguments, _dtype| {
            let &[$($argument),*] = arguments else { return Default::default() };
            $(let $dtype = _dtype;)?
            $body
        }
    };
}

macro_rules! scalar_ops {
    ($($op:ident $word:literal $arity:literal $rule:ident cost $cost:literal
        $(float($($float:tt)*))? $(int($($int:tt)*))?;)*) => {
        keywords! {
            /// A function of one element from each operand.
            pub enum ScalarOp {
                $(#[doc = concat!("`prims.", $word, "`.")] $op $word,)*
            }
        }

        impl ScalarOp {
            fn row(self) -> &'static Row {
                static ROWS: &[Row] = &[$(Row {
                    arity: $arity,
                    rule: Rule::$rule,
                    cost: $cost,
                    float: meaning!($($($float)*)?),
                    int: meaning!($($($int)*)?),
                }),*];
                &ROWS[self as usize]
            }
        }
    };
}

scalar_ops! {
    Add "add" 2 Number cost 1 float(|a, b| a + b) int(|a, b| a.wrapping_add(b));
    Sub "sub" 2 Number cost 1 float(|a, b| a - b) int(|a, b| a.wrapping_sub(b));
    Mul "mul" 2 Number cost 1 float(|a, b| a * b) int(|a, b| a.wrapping_mul(b));
    // Integer division truncates. Nothing traps: by zero it gives zero, and the lowest value by -1 wraps.
    Div "div" 2 Number cost 8 float(|a, b| a / b) int(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) });
    Rem "rem" 2 Number cost 20 float(|a, b| a % b) int(|a, b| if b == 0 { 0 } else { a.wrapping_rem(b) });
    Neg "neg" 1 Number cost 1 float(|a| -a) int(|a| a.wrapping_neg());
    Abs "abs" 1 Number cost 1 float(|a| a.abs()) int(|a| a.wrapping_abs());
    Min "min" 2 Ordered cost 1 float(|a, b| if a < b || a.is_nan() { a } else { b }) int(|a, b| a.min(b));
    Max "max" 2 Ordered cost 1 float(|a, b| if a > b || a.is_nan() { a } else { b }) int(|a, b| a.max(b));
    Fma "fma" 3 Float cost 1 float(|a, b, c; dtype| fused_multiply_add(a, b, c, dtype));
    Pow "pow" 2 Float cost 80 float(|a, b| a.powf(b));
    Atan2 "atan2" 2 Float cost 40 float(|a, b| a.atan2(b));
    Hypot "hypot" 2 Float cost 20 float(|a, b| a.hypot(b));
    CopySign "copysign" 2 Float cost 1 float(|a, b| a.copysign(b));
    Sqrt "sqrt" 1 Float cost 8 float(|a| a.sqrt());
    Rsqrt "rsqrt" 1 Float cost 8 float(|a| 1.0 / a.sqrt());
    Exp "exp" 1 Float cost 10 float(|a| a.exp());
    Exp2 "exp2" 1 Float cost 10 float(|a| a.exp2());
    Expm1 "expm1" 1 Float cost 20 float(|a| a.exp_m1());
    Log "log" 1 Float cost 20 float(|a| a.ln());
    Log2 "log2" 1 Float cost 20 float(|a| a.log2());
    Log10 "log10" 1 Float cost 20 float(|a| a.log10());
    Log1p "log1p" 1 Float cost 20 float(|a| a.ln_1p());
    Sin "sin" 1 Float cost 30 float(|a| a.sin());
    Cos "cos" 1 Float cost 30 float(|a| a.cos());
    Tan "tan" 1 Float cost 30 float(|a| a.tan());
    Asin "asin" 1 Float cost 30 float(|a| a.asin());
    Acos "acos" 1 Float cost 30 float(|a| a.acos());
    Atan "atan" 1 Float cost 30 float(|a| a.atan());
    Sinh "sinh" 1 Float cost 30 float(|a| a.sinh());
    Cosh "cosh" 1 Float cost 30 float(|a| a.cosh());
    Tanh "tanh" 1 Float cost 20 float(|a| a.tanh());
    Asinh "asinh" 1 Float cost 40 float(|a| libm::asinh(a));
    Acosh "acosh" 1 Float cost 40 float(|a| if a < 1.0 { f64::NAN } else { libm::acosh(a) });
    Atanh "atanh" 1 Float cost 40 float(|a| libm::atanh(a));
    Erf "erf" 1 Float cost 20 float(|a| libm::erf(a));
    Erfc "erfc" 1 Float cost 40 float(|a| libm::erfc(a));
    Lgamma "lgamma" 1 Float cost 80 float(|a| libm::lgamma(a));
    Floor "floor" 1 Float cost 1 float(|a| a.floor());
    Ceil "ceil" 1 Float cost 1 float(|a| a.ceil());
    Trunc "trunc" 1 Float cost 1 float(|a| a.trunc());
    Round "round" 1 Float cost 1 float(|a| a.round_ties_even());
    And "and" 2 Bits cost 1 int(|a, b| a & b);
    Or "or" 2 Bits cost 1 int(|a, b| a | b);
    Xor "xor" 2 Bits cost 1 int(|a, b| a ^ b);
    Not "not" 1 Bits cost 1 int(|a; dtype| if dtype == DType::Bool { a ^ 1 } else { !a });
    // A count that is negative or past the width shifts everything out. `shr` keeps the sign.
    Shl "shl" 2 Int cost 1 int(|a, b| if (0..64).contains(&b) { a << b } else { 0 });
    Shr "shr" 2 Int cost 1 int(|a, b| a >> if (0..64).contains(&b) { b } else { 63 });
    Eq "eq" 2 Compare cost 1 float(|a, b| (a == b).into()) int(|a, b| (a == b).into());
    Ne "ne" 2 Compare cost 1 float(|a, b| (a != b).into()) int(|a, b| (a != b).into());
    Lt "lt" 2 Compare cost 1 float(|a, b| (a < b).into()) int(|a, b| (a < b).into());
    Le "le" 2 Compare cost 1 float(|a, b| (a <= b).into()) int(|a, b| (a <= b).into());
    Select "select" 3 Select cost 1;
    Convert "convert" 1 Convert cost 1;
    Bitcast "bitcast" 1 Bitcast cost 0;
    // Decomposition ends by turning these, and every other op on complex numbers, into ops on their parts.
    Complex "complex" 2 Complex cost 0;
    Imag "imag" 1 Part cost 0;
}

fn fused_multiply_add(a: f64, b: f64, c: f64, dtype: DType) -> f64 {
    if dtype == DType::F32 { (a as f32).mul_add(b as f32, c as f32).into() } else { a.mul_add(b, c) }
}

impl ScalarOp {
    /// The number of operands.
    pub fn arity(self) -> usize {
        self.row().arity
    }

    /// Roughly the instructions that one element takes.
    pub fn cost(self) -> u32 {
        self.row().cost
    }

    /// Whether the `approx` mark can make it cheaper.
    pub fn has_approximation(self) -> bool {
        use ScalarOp::*;
        matches!(self, Div | Sqrt | Rsqrt | Exp | Exp2 | Log1p | Erf | Tanh)
    }

    /// Whether it is defined on complex numbers.
    fn takes_complex(self) -> bool {
        use ScalarOp::*;
        matches!(self, Add | Sub | Mul | Div | Neg | Fma | Sqrt | Rsqrt | Eq | Ne | Select | Convert | Imag)
            || matches!(self, Exp | Exp2 | Expm1 | Log | Log2 | Log10 | Log1p)
            || matches!(self, Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh)
    }

    /// The result's dtype, checking the operands'. `target` is the dtype that a conversion asks for.
    pub fn result_dtype(self, operands: &[DType], target: DType) -> Result<DType> {
        let Row { arity, rule, .. } = *self.row();
        ensure!(operands.len() == arity, "`prims.{self}` takes {arity} operands, not {}", operands.len());
        let values = if rule == Rule::Select { &operands[1..] } else { operands };
        let dtype = values[0];
        if let Some(other) = values.iter().find(|&&other| other != dtype) {
            return Err(Error::invalid(format!("the operands of `prims.{self}` differ in dtype: {dtype} and {other}")));
        }
        let accepted = match rule {
            _ if dtype.is_complex() => self.takes_complex(),
            Rule::Part => false,
            Rule::Float | Rule::Complex => dtype.is_float() && !dtype.is_storage(),
            Rule::Number => dtype != DType::Bool && !dtype.is_storage(),
            Rule::Int => dtype.is_int() && !dtype.is_storage(),
            Rule::Bits => !dtype.is_float() && !dtype.is_storage(),
            Rule::Ordered | Rule::Compare => !dtype.is_storage(),
            Rule::Select | Rule::Convert => true,
            Rule::Bitcast => {
                dtype.size() == target.size() && !target.is_complex() && dtype != DType::Bool && target != DType::Bool
            }
        };
        ensure!(accepted, "`prims.{self}` is not defined on {dtype}");
        ensure!(rule != Rule::Select || operands[0] == DType::Bool, "the condition of `prims.select` must be bool");
        Ok(match rule {
            Rule::Compare => DType::Bool,
            Rule::Convert | Rule::Bitcast => target,
            Rule::Complex => dtype.complex(),
            Rule::Part => dtype.part(),
            _ => dtype,
        })
    }

    /// The value on `operands`, the last of which has the dtype `operand`, as a value of the dtype `result`.
    /// Neither dtype may be complex.
    pub fn evaluate(self, operands: &[Scalar], operand: DType, result: DType) -> Scalar {
        let row = self.row();
        let lane = |position: usize| operands[position.min(operands.len() - 1)];
        match row.rule {
            Rule::Select => lane(if lane(0).as_bool() { 1 } else { 2 }),
            Rule::Convert if operand == DType::U64 && result.is_float() => {
                let x = lane(0).as_i64() as u64;
                Scalar::Float(if result == DType::F64 { x as f64 } else { (x as f32).into() }).cast(result)
            }
            Rule::Convert => lane(0).cast(result),
            Rule::Bitcast => Scalar::from_bits(lane(0).to_bits(operand), result),
            _ if operand.is_float() => {
                Scalar::Float((row.float)(&[0, 1, 2].map(|at| lane(at).as_f64())[..row.arity], operand)).cast(result)
            }
            _ => Scalar::Int((row.int)(&[0, 1, 2].map(|at| lane(at).as_i64())[..row.arity], operand)).cast(result),
        }
    }
}
