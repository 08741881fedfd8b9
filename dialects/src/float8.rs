//! The floats of 8 bits: what each code stands for, and how an `f32` rounds to one.

/// A format with a sign, an exponent and a mantissa, which has subnormal numbers.
///
/// Codes rise with their magnitudes, and what overflows takes the code after the largest number's.
#[derive(Clone, Copy, Debug)]
pub struct Float8 {
    /// The bits after the exponent.
    pub mantissa_bits: u32,
    /// The exponent of the smallest normal number.
    pub min_exponent: i32,
    /// The code of infinity, or of NaN in a format that has no infinity.
    pub overflow: u8,
}

impl Float8 {
    pub(crate) const E4M3FN: Self = Self { mantissa_bits: 3, min_exponent: -6, overflow: Self::NAN };
    pub(crate) const E5M2: Self = Self { mantissa_bits: 2, min_exponent: -14, overflow: 0x7c };
    /// The code that a NaN converts to, without its sign.
    pub const NAN: u8 = 0x7f;
    /// The bit of the sign.
    pub const SIGN: u8 = 0x80;

    /// Whether it has the two infinities.
    pub fn has_infinity(self) -> bool {
        self.overflow != Self::NAN
    }

    /// The largest finite number.
    pub fn largest(self) -> f64 {
        self.magnitude(self.overflow - 1)
    }

    /// The largest `f32` that does not overflow. A tie rounds to the even code.
    pub fn limit(self) -> f32 {
        let midpoint = f64::midpoint(self.largest(), self.magnitude(self.overflow)) as f32;
        if self.overflow % 2 == 1 { midpoint } else { midpoint.next_down() }
    }

    /// The distance between neighbours in the binade of this exponent.
    pub fn spacing(self, exponent: i32) -> f64 {
        2f64.powi(exponent - self.mantissa_bits as i32)
    }

    pub(crate) fn encode(self, x: f32) -> u8 {
        let exponent = exponent_of(x).max(self.min_exponent);
        let steps = (f64::from(x.abs()) / self.spacing(exponent)).round_ties_even();
        let code = f64::from((exponent - self.min_exponent) << self.mantissa_bits) + steps;
        let sign = if x.is_sign_negative() { Self::SIGN } else { 0 };
        sign | if x.is_nan() { Self::NAN } else { code.min(self.overflow.into()) as u8 }
    }

    pub(crate) fn decode(self, code: u8) -> f64 {
        let magnitude = match code & !Self::SIGN {
            finite if finite < self.overflow => self.magnitude(finite),
            own if own == self.overflow && self.has_infinity() => f64::INFINITY,
            _ => f64::NAN,
        };
        if code & Self::SIGN == 0 { magnitude } else { -magnitude }
    }

    /// What a code with no sign would stand for if all were finite.
    fn magnitude(self, code: u8) -> f64 {
        let binades = (code >> self.mantissa_bits).saturating_sub(1);
        f64::from(code - (binades << self.mantissa_bits)) * self.spacing(self.min_exponent + i32::from(binades))
    }
}

/// The format that is only an exponent, biased as an `f32`'s is.
pub(crate) mod e8m0 {
    const BIAS: i32 = 127;
    const NAN: u8 = 0xff;

    /// The sign is dropped, ties round up, and what is below the smallest power becomes that.
    pub fn encode(x: f32) -> u8 {
        let (code, magnitude) = ((super::exponent_of(x) + BIAS) as u8, f64::from(x.abs()));
        // Eager takes every subnormal number above the smallest power to the next.
        let rounds_up = if code == 0 { magnitude > decode(0) } else { magnitude >= 1.5 * decode(code) };
        code + u8::from(rounds_up)
    }

    pub fn decode(code: u8) -> f64 {
        if code == NAN { f64::NAN } else { 2f64.powi(i32::from(code) - BIAS) }
    }
}

/// -127 for zeros and subnormal numbers, and 128 for what is not finite.
fn exponent_of(x: f32) -> i32 {
    (x.abs().to_bits() >> 23) as i32 - 127
}
