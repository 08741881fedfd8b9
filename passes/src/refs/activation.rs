//! Activation functions, softmax, and their gradients.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::prelude::*;
use super::reduction::Axes;
use super::unary::{floating, keeping_dtype, sigmoid};

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Elementwise:
        relu(self) => keeping_dtype(|x| x.max(0));
        relu6(self) => keeping_dtype(|x| x.max(0).min(6));
        threshold(self, threshold, value) => threshold;
        hardtanh(self, min_val = -1, max_val = 1) => hardtanh;
        leaky_relu(self, negative_slope = 0.01) => leaky_relu;
        _prelu_kernel(self, weight) => prelu_kernel;
        prelu(self, weight) => prelu;
        elu(self, alpha = 1, scale = 1, input_scale = 1) => elu;
        celu(self, alpha = 1) => |x, alpha| elu(x, alpha, 1.0, 1.0 / alpha);
        selu(self) => |x| elu(x, 1.673_263_242_354_377_2, 1.050_700_987_355_480_5, 1.0);
        gelu(self; approximate = "none") => gelu;
        silu(self) => floating(|x| x / ((-x).exp() + 1.0));
        mish(self) => floating(|x| x * mish_gate(x));
        softplus(self, beta = 1, threshold = 20) => softplus;
        hardsigmoid(self) => floating(|x| sixth_of((x + 3.0).max(0.0).min(6.0)));
        hardswish(self) => floating(|x| sixth_of(x * (x + 3.0).max(0.0).min(6.0)));
        hardshrink(self, lambd = 0.5) => hardshrink;
        softshrink(self, lambd = 0.5) => softshrink;
        log_sigmoid(self) => floating(log_sigmoid);
        log_sigmoid_forward(self) => log_sigmoid_forward;

        threshold_backward(grad_output, self, threshold) => threshold_backward;
        hardtanh_backward(grad_output, self, min_val, max_val) => hardtanh_backward;
        leaky_relu_backward(grad_output, self, negative_slope, self_is_result) => leaky_relu_backward;
        elu_backward(grad_output, alpha, scale, input_scale, is_result, self_or_result) => elu_backward;
        gelu_backward(grad_output, self; approximate = "none") => gelu_backward;
        softplus_backward(grad_output, self, beta, threshold) => softplus_backward;
        hardshrink_backward | softshrink_backward(grad_output, self, lambd) => shrink_backward;
        sigmoid_backward(grad_output, output) => gradient(|grad, y| grad * (1.0 - y) * y);
        tanh_backward(grad_output, output) => gradient(|grad, y| grad * (-y).fma(y, 1.0));
        silu_backward(grad_output, self) => gradient(|grad, x| grad * sigmoid(x) * x.fma(1.0 - sigmoid(x), 1.0));
        mish_backward(grad_output, self) => gradient(mish_backward);
        hardsigmoid_backward(grad_output, self) => gradient(|grad, x| x.abs().lt(3.0).select(sixth_of(grad), 0.0));
        hardswish_backward(grad_output, self) => gradient(hardswish_backward);
        log_sigmoid_backward(grad_output, self, buffer) => |grad, x, _: Ignored| gradient(|g, x| g * sigmoid(-x))(grad, x);
    }
    rows! { table, aten, First:
        glu(self, dim = -1) => glu;
    }
    rows! { table, aten, Contiguous:
        glu_backward(grad_output, self, dim) => glu_backward;
        softmax | special_softmax(self, dim, dtype = None) => softmax;
        log_softmax | special_log_softmax(self, dim, dtype = None) => log_softmax;
        _softmax(self, dim, half_to_float) => |x, dim, wide: bool| softmax(x, dim, wide.then_some(DType::F32));
        _log_softmax(self, dim, half_to_float) => |x, dim, wide: bool| log_softmax(x, dim, wide.then_some(DType::F32));
        _safe_softmax(self, dim, dtype = None) => safe_softmax;
        _softmax_backward_data(grad_output, output, dim, input_dtype) => softmax_backward;
        _log_softmax_backward_data(grad_output, output, dim, input_dtype) => log_softmax_backward;
    }
}

/// A function of the incoming gradient and of one saved tensor.
fn gradient<'b>(function: impl Fn(Val<'b>, Val<'b>) -> Val<'b>) -> impl Fn(Val<'b>, Val<'b>) -> Val<'b> {
    move |grad, saved| {
        let dtype = result_type(&[grad.into(), saved.into()]);
        let [grad, saved] = promoted([grad.into(), saved.into()], dtype);
        function(grad, saved).to(dtype)
    }
}

fn threshold<'b>(x: Val<'b>, threshold: Operand<'b>, value: Operand<'b>) -> Val<'b> {
    x.replace_where(widened(x).le(threshold), value)
}

fn threshold_backward<'b>(grad: Val<'b>, x: Val<'b>, threshold: Operand<'b>) -> Val<'b> {
    grad.replace_where(widened(x).le(threshold), 0)
}

fn hardtanh<'b>(x: Val<'b>, low: Operand<'b>, high: Operand<'b>) -> Val<'b> {
    keeping_dtype(|x| x.max(low).min(high))(x)
}

fn hardtanh_backward<'b>(grad: Val<'b>, x: Val<'b>, low: f64, high: f64) -> Val<'b> {
    grad.replace_where(widened(x).le(low) | widened(x).ge(high), 0)
}

fn leaky_relu(x: Val, slope: f64) -> Val {
    keeping_dtype(|x| x.gt(0).select(x, x * slope))(x)
}

fn leaky_relu_backward<'b>(grad: Val<'b>, x: Val<'b>, slope: f64, _is_result: bool) -> Val<'b> {
    gradient(|grad, x| x.gt(0.0).select(grad, grad * slope))(grad, x)
}

fn prelu_kernel<'b>(x: Val<'b>, slope: Val<'b>) -> Val<'b> {
    keeping_dtype(|x| x.gt(0.0).select(x, x * widened(slope)))(x)
}

fn prelu<'b>(x: Val<'b>, slopes: Val<'b>) -> Val<'b> {
    let is_shared = slopes.tensor().numel() == 1;
    prelu_kernel(x, if is_shared { slopes.reshape(&[]) } else { slopes.broadcast(&x.shape(), &[1]) })
}

fn elu(x: Val, alpha: f64, scale: f64, input_scale: f64) -> Val {
    floating(|x| x.gt(0.0).select(x * scale, (x * input_scale).expm1() * (alpha * scale)))(x)
}

fn elu_backward<'b>(grad: Val<'b>, alpha: f64, scale: f64, input_scale: f64, is_result: bool, x: Val<'b>) -> Val<'b> {
    let below = |x: Val<'b>| if is_result { x + alpha * scale } else { (x * input_scale).exp() * (alpha * scale) };
    gradient(|grad, x| x.le(0.0).select(grad * input_scale * below(x), grad * scale))(grad, x)
}

/// The tanh form of GELU is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))`.
const GELU_LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;

fn uses_tanh(approximation: &str) -> Result<bool> {
    ensure!(matches!(approximation, "none" | "tanh"), "there is no approximation \"{approximation}\"");
    Ok(approximation == "tanh")
}

/// The reciprocal of the sigmoid in the tanh form of GELU.
fn gelu_denominator(x: Val) -> Val {
    (x * (x * x).fma(-GELU_CUBIC * LOG2_E, -GELU_LINEAR * LOG2_E)).exp2() + 1.0
}

/// The distribution function of the standard normal distribution.
fn normal_cdf(x: Val) -> Val {
    (x * FRAC_1_SQRT_2).erf().fma(0.5, 0.5)
}

fn gelu(x: Val, approximation: String) -> Result<Val> {
    let uses_tanh = uses_tanh(&approximation)?;
    Ok(floating(|x| if uses_tanh { x / gelu_denominator(x) } else { x * normal_cdf(x) })(x))
}

fn gelu_backward<'b>(grad: Val<'b>, x: Val<'b>, approximation: String) -> Result<Val<'b>> {
    let uses_tanh = uses_tanh(&approximation)?;
    let slope = |x: Val<'b>| {
        if uses_tanh {
            let gate = 1.0 / gelu_denominator(x);
            (x * gate * (1.0 - gate)).fma((x * x).fma(3.0 * GELU_CUBIC, GELU_LINEAR), gate)
        } else {
            let density = (x * x * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            x.fma(density, normal_cdf(x))
        }
    };
    Ok(gradient(|grad, x| grad * slope(x))(grad, x))
}

/// `tanh(log(1 + e))` with `e = exp(x)`, which is `n / (n + 2)` with `n = e * (e + 2)`.
fn mish_gate(x: Val) -> Val {
    /// From here on the gate is 1 in every dtype, and soon `n` would overflow.
    const SATURATED: f64 = 20.0;
    let grown = x.min(SATURATED).exp();
    let n = grown * (grown + 2.0);
    n / (n + 2.0)
}

fn mish_backward<'b>(grad: Val<'b>, x: Val<'b>) -> Val<'b> {
    let gate = mish_gate(x);
    grad * (x * sigmoid(x)).fma((-gate).fma(gate, 1.0), gate)
}

fn softplus(x: Val, beta: f64, threshold: f64) -> Val {
    floating(|x| (x * beta).gt(threshold).select(x, (x * beta).exp().log1p() / beta))(x)
}

fn softplus_backward<'b>(grad: Val<'b>, x: Val<'b>, beta: f64, threshold: f64) -> Val<'b> {
    gradient(|grad, x| (x * beta).gt(threshold).select(grad, grad * sigmoid(x * beta)))(grad, x)
}

/// Eager multiplies on a GPU, and divides on a CPU.
fn sixth_of(x: Val) -> Val {
    if x.device() == Device::Cpu { x / 6.0 } else { x * (1.0 / 6.0) }
}

fn hardswish_backward<'b>(grad: Val<'b>, x: Val<'b>) -> Val<'b> {
    x.lt(3.0).select(grad * (x / 3.0 + 0.5), grad).replace_where(x.le(-3.0), 0.0)
}

fn is_shrunk(x: Val, width: Scalar) -> Val {
    widened(x).abs().le(width.cast(x.dtype()))
}

fn hardshrink(x: Val, width: Scalar) -> Val {
    x.replace_where(is_shrunk(x, width), 0.0)
}

fn softshrink(x: Val, width: f64) -> Val {
    floating(|x| x.abs().gt(width).select(x - x.constant(width).copysign(x), x * 0.0))(x)
}

fn shrink_backward<'b>(grad: Val<'b>, x: Val<'b>, width: Scalar) -> Val<'b> {
    grad.replace_where(is_shrunk(x, width), 0.0)
}

pub(super) fn log_sigmoid(x: Val) -> Val {
    x.min(0.0) - (-x.abs()).exp().log1p()
}

/// The second result is scratch space, which only the CPU fills.
fn log_sigmoid_forward(x: Val) -> [Val; 2] {
    let unused = x.builder.constant(0, TensorType::new(x.dtype(), [Expr::ZERO], x.device()));
    let buffer = if x.device() == Device::Cpu { floating(|x| (-x.abs()).exp())(x) } else { unused };
    [floating(log_sigmoid)(x), buffer]
}

fn halves(x: Val, dim: usize) -> Result<[Val; 2]> {
    let half = x.extent(dim).floor_div(2);
    ensure!(x.builder.equal(&(&half * 2), &x.extent(dim)), "dimension {dim} cannot be halved");
    Ok([x.slice(dim, 0, &half, 1), x.slice(dim, &half, &half, 1)])
}

fn glu(x: Val, dim: i64) -> Result<Val> {
    let [value, gate] = halves(widened(x), axis(dim, x.rank())?)?;
    Ok((value * sigmoid(gate)).to(x.dtype()))
}

fn glu_backward<'b>(grad: Val<'b>, x: Val<'b>, dim: i64) -> Result<Val<'b>> {
    let dim = axis(dim, x.rank())?;
    let [value, gate] = halves(widened(x), dim)?;
    let passed = widened(grad) * sigmoid(gate);
    Ok(x.builder.cat(&[passed, passed * (1.0 - sigmoid(gate)) * value], dim).to(x.dtype()))
}

/// `x` less the maximum of its row, the row's axes, and the dtype of the result.
fn shifted_scores(x: Val, dim: i64, dtype: Option<DType>) -> Result<(Val, Axes, DType)> {
    let dtype = dtype.unwrap_or(x.dtype());
    ensure!(dtype.is_float(), "softmax is not defined on {dtype}");
    let (x, row) = (widened(x.to(dtype)), Axes::new(x, &[dim])?);
    Ok((x - row.spread(row.reduce(x, Reduction::Max)), row, dtype))
}

fn softmax(x: Val, dim: i64, dtype: Option<DType>) -> Result<Val> {
    let (shifted, row, dtype) = shifted_scores(x, dim, dtype)?;
    let (weights, total) = (shifted.exp(), row.sum(shifted.exp()));
    // Eager's CPU kernel multiplies by the reciprocal too.
    let by_reciprocal = dtype.is_half() || x.device() == Device::Cpu;
    Ok(if by_reciprocal { weights * row.spread(1.0 / total) } else { weights / row.spread(total) }.to(dtype))
}

pub(super) fn log_softmax(x: Val, dim: i64, dtype: Option<DType>) -> Result<Val> {
    let (shifted, row, dtype) = shifted_scores(x, dim, dtype)?;
    Ok((shifted - row.spread(row.sum(shifted.exp()).log())).to(dtype))
}

/// Softmax, with zeros for a row that is all minus infinity.
pub(super) fn safe_softmax(x: Val, dim: i64, dtype: Option<DType>) -> Result<Val> {
    let (weights, row) = (softmax(x, dim, dtype)?, Axes::new(x, &[dim])?);
    let largest = row.reduce(widened(x.to(weights.dtype())), Reduction::Max);
    Ok(weights.replace_where(row.spread(largest.eq(f64::NEG_INFINITY)), 0.0))
}

fn softmax_backward<'b>(grad: Val<'b>, output: Val<'b>, dim: i64, dtype: DType) -> Result<Val<'b>> {
    let (grad, output, row) = (widened(grad), widened(output), Axes::new(output, &[dim])?);
    Ok((output * (grad - row.spread(row.sum(grad * output)))).to(dtype))
}

fn log_softmax_backward<'b>(grad: Val<'b>, output: Val<'b>, dim: i64, dtype: DType) -> Result<Val<'b>> {
    let (grad, output, row) = (widened(grad), widened(output), Axes::new(output, &[dim])?);
    grad.builder.set_approximate(dtype.is_half());
    Ok(output.exp().fma(row.spread(-row.sum(grad)), grad).to(dtype))
}
