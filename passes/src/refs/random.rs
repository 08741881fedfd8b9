//! Random fills and dropout.
//!
//! An element's bits are Philox4x32-10 of its position, its op's number, and a seed that the graph draws once a run
//! from PyTorch's generator. They are pure functions of that seed, so they fuse and may be recomputed.

use std::f64::consts::{PI, TAU};

use primfuse_dialects::{Attr, Call};

use super::order::top;
use super::prelude::*;
use super::reduction::Axes;
use super::search::search;
use super::unary::is_infinite;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        rand(context, size; options) => |cx, shape, options: Options| uniform(cx, &options.ty(shape, DType::F32), 0.0, 1.0);
        randn(context, size; options) => |cx, shape, options: Options| normal(cx, &options.ty(shape, DType::F32), 0.0, 1.0);
        randint(context, high, size; options) =>
            |cx, high, shape, options: Options| integers(cx, &options.ty(shape, DType::I64), Expr::ZERO, high);
        randint(context, low, high, size; options) =>
            |cx, low, high, shape, options: Options| integers(cx, &options.ty(shape, DType::I64), low, high);
        normal(context, mean, std, size; generator = None, options) =>
            |cx, mean, std, shape, (), options: Options| normal(cx, &options.ty(shape, DType::F32), mean, std);
        multinomial(context, self, num_samples, replacement = false; generator = None) => multinomial;
        bernoulli(context, self; generator = None) => |cx, p: Val<'b>, ()| bernoulli(cx, &p.tensor(), p.into());
    }
    rows! { table, aten, Elementwise:
        rand_like(self; options, memory_format = None) =>
            |x: Tensor<'b>, options, _: MemoryFormat| uniform(x.context, &like(x, options), 0.0, 1.0);
        randn_like(self; options, memory_format = None) =>
            |x: Tensor<'b>, options, _: MemoryFormat| normal(x.context, &like(x, options), 0.0, 1.0);
        randint_like(self, high; options, memory_format = None) =>
            |x: Tensor<'b>, high, options, _: MemoryFormat| integers(x.context, &like(x, options), Expr::ZERO, high);
        randint_like(self, low, high; options, memory_format = None) =>
            |x: Tensor<'b>, low, high, options, _: MemoryFormat| integers(x.context, &like(x, options), low, high);
        uniform(self, from = 0, to = 1; generator = None) =>
            |x: Tensor<'b>, low, high, ()| uniform(x.context, &x.ty(), low, high);
        normal_functional(self, mean = 0, std = 1; generator = None) =>
            |x: Tensor<'b>, mean, std, ()| normal(x.context, &x.ty(), mean, std);
        normal_(self, mean = 0, std = 1; generator = None) =>
            |x: Tensor<'b>, mean, std, ()| x.write(normal(x.context, &x.ty(), mean, std)?).map(|()| x);
        normal(context, mean, std = 1; generator = None) => normal_around;
        bernoulli(self, p = 0.5; generator = None) => |x: Tensor<'b>, p, ()| bernoulli(x.context, &x.ty(), p);
        exponential(self, lambd = 1; generator = None) => |x, rate: f64, ()| transformed(x, |u| -u.log() / rate);
        geometric(self, p; generator = None) => |x, p: f64, ()| transformed(x, |u| (u.log() / (-p).ln_1p()).ceil());
        cauchy(self, median = 0, sigma = 1; generator = None) =>
            |x, median: f64, sigma: f64, ()| transformed(x, |u| ((u - 0.5) * PI).tan().fma(sigma, median));
        log_normal(self, mean = 1, std = 2; generator = None) =>
            |x: Tensor<'b>, mean: f64, std: f64, ()| gaussian(x.context, &x.ty()).fma(std, mean).exp().to(x.ty().dtype);

        native_dropout(context, input, p, train) => native_dropout;
        dropout(input, p, train) => |x: Tensor<'b>, p, train| dropout(x, p, train, x.rank());
        feature_dropout(input, p, train) => |x, p, train| dropout(x, p, train, 2);
        native_dropout_backward(grad_output, mask, scale) => scale_kept;
    }
    rows! { table, primfuse, Contiguous:
        seeded_mask(seed, stream, size, p) => seeded_mask;
    }
}

fn like(x: Tensor, options: Options) -> TensorType {
    options.or(x).ty(x.shape(), DType::F32)
}

/// The graph's seed on `device`: a 0-d `i64` tensor.
fn seed(context: &Context, device: Device) -> Val<'_> {
    if context.eager_random {
        context.builder.fail(Error::unsupported("eager's random numbers were asked for"));
        return context.builder.constant(0, TensorType::new(DType::I64, [], device));
    }
    let draw = || {
        let args = vec![Attr::Int(i64::MIN.into()), Attr::Int(i64::MAX.into()), Attr::List(Vec::new())];
        let keywords = vec![("dtype".into(), DType::I64.into()), ("device".into(), Attr::Device(device))];
        let ty = TensorType::new(DType::I64, [], device).contiguous();
        context.builder.op(Call::new("aten.randint.low", args, keywords), &[], ty).value
    };
    context.builder.val(*context.seeds.borrow_mut().entry(device).or_insert_with(draw))
}

/// The low and the high half of an `i64`, as `i32`.
fn halves(x: Val) -> [Val; 2] {
    [x, x >> 32].map(|half| half.to(DType::I32))
}

/// The bits of an `i32`, as a non-negative `i64`.
fn unsigned(word: Val) -> Val {
    word.to(DType::I64) & 0xffff_ffff
}

/// Philox4x32-10, from "Parallel random numbers: as easy as 1, 2, 3" (Salmon and others, 2011).
fn philox<'b>(mut counter: [Val<'b>; 4], key: [i64; 2]) -> [Val<'b>; 4] {
    const MULTIPLIERS: [i64; 2] = [0xd251_1f53, 0xcd9e_8d57];
    const KEY_STEPS: [i64; 2] = [0x9e37_79b9, 0xbb67_ae85];
    for round in 0..10 {
        let [first, second] = [0, 1].map(|at| halves(unsigned(counter[2 * at]) * MULTIPLIERS[at]));
        let key = [0, 1].map(|at| key[at] + round * KEY_STEPS[at]);
        counter = [second[1] ^ counter[1] ^ key[0], second[0], first[1] ^ counter[3] ^ key[1], first[0]];
    }
    counter
}

/// The number of a stream that no other op uses.
fn new_stream(context: &Context) -> i64 {
    context.random_streams.replace(context.random_streams.get() + 1).into()
}

/// Each element's row-major position.
fn places<'b>(seed: Val<'b>, shape: &[Expr]) -> Val<'b> {
    seed.builder.iota(&[Expr::product(shape)], 0, seed.device()).reshape(shape)
}

/// Four random `i32` words for each element of `ty`.
fn words<'b>(context: &'b Context, ty: &TensorType) -> [Val<'b>; 4] {
    let seed = seed(context, ty.device);
    words_at(seed, new_stream(context), places(seed, &ty.shape))
}

fn words_at<'b>(seed: Val<'b>, stream: i64, counts: Val<'b>) -> [Val<'b>; 4] {
    let ([low, high], [third, fourth]) = (halves(counts), halves(seed.expand(&counts.shape())));
    // The seed joins the counter, not the key, so that the key of every round is a constant.
    philox([low, high, third, fourth], [stream, 0])
}

/// An `f32` in `[0, 1)` for each element. Four neighbours take a word each of one draw, which a GPU's thread makes once.
fn shared_fractions<'b>(seed: Val<'b>, stream: i64, shape: &[Expr]) -> Val<'b> {
    let places = places(seed, shape);
    let words = words_at(seed, stream, places / 4);
    let own = (1..4).fold(words[0], |earlier, turn| (places % 4).ge(turn).select(words[turn as usize], earlier));
    fraction([own; 2], precision(DType::F32), DType::F32)
}

/// True with probability `p`. Where lines of an odd length would part the neighbours, a large one is drawn as a single line.
fn mask<'b>(seed: Val<'b>, stream: i64, shape: &[Expr], p: f64) -> Val<'b> {
    const LARGE: i64 = 1 << 18;
    let (count, is_odd) =
        (Expr::product(shape), shape.last().and_then(Expr::as_const).is_some_and(|line| line % 4 != 0));
    if !is_odd || seed.builder.sizes().hint(&count) < LARGE {
        return shared_fractions(seed, stream, shape).lt(p);
    }
    let line = shared_fractions(seed, stream, &[count.ceil_div(4) * 4]).lt(p);
    line.materialize(&[Expr::ONE]).slice(0, 0, count, 1).reshape(shape)
}

/// A multiple of `2^-bits` in `[0, 1)`, for a result of `dtype`.
fn fraction<'b>([first, second]: [Val<'b>; 2], bits: i64, dtype: DType) -> Val<'b> {
    let whole = if bits < 32 { first } else { (first.to(DType::I64) << 32) | unsigned(second) };
    (whole & ((1 << bits) - 1)).to(if dtype == DType::F64 { dtype } else { DType::F32 }) * 0.5f64.powi(bits as i32)
}

/// The bits of precision with which a value of `dtype` is computed.
fn precision(dtype: DType) -> i64 {
    if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS }.into()
}

/// Two independent numbers in `[0, 1)` for each element.
fn fractions<'b>(context: &'b Context, ty: &TensorType) -> [Val<'b>; 2] {
    let [a, b, c, d] = words(context, ty);
    [[a, b], [c, d]].map(|pair| fraction(pair, precision(ty.dtype), ty.dtype))
}

fn uniform<'b>(context: &'b Context, ty: &TensorType, low: f64, high: f64) -> Result<Val<'b>> {
    ensure!(ty.dtype.is_float() && low <= high, "there are no uniform {} values from {low} to {high}", ty.dtype);
    let value = fractions(context, ty)[0].fma(high - low, low).to(ty.dtype);
    // The upper end is excluded, but rounding may reach it.
    Ok(value.replace_where(widened(value).ge(Scalar::Float(high).cast(ty.dtype)), low))
}

/// A function of a number strictly between 0 and 1, for each element of `x`.
fn transformed<'b>(x: Tensor<'b>, inverse_distribution: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    let (dtype, [a, b, ..]) = (x.ty().dtype, words(x.context, &x.ty()));
    inverse_distribution(fraction([a, b], precision(dtype) - 1, dtype) + 0.5f64.powi(precision(dtype) as i32)).to(dtype)
}

/// Standard normal values, by the Box-Muller transform.
fn gaussian<'b>(context: &'b Context, ty: &TensorType) -> Val<'b> {
    let [radius, angle] = fractions(context, ty);
    ((1.0 - radius).log() * -2.0).sqrt() * (angle * TAU).cos()
}

fn normal<'b>(context: &'b Context, ty: &TensorType, mean: f64, std: f64) -> Result<Val<'b>> {
    ensure!(ty.dtype.is_float() && std >= 0.0, "there are no normal {} values with deviation {std}", ty.dtype);
    Ok(gaussian(context, ty).fma(std, mean).to(ty.dtype))
}

fn normal_around<'b>(context: &'b Context, mean: Operand<'b>, std: Operand<'b>, _generator: ()) -> Val<'b> {
    let dtype = result_type(&[mean, std]);
    let [mean, std] = promoted([mean, std], dtype);
    gaussian(context, &mean.tensor()).fma(std.check(std.ge(0.0), Fault::Domain), mean).to(dtype)
}

fn integers<'b>(context: &'b Context, ty: &TensorType, low: Expr, high: Expr) -> Result<Val<'b>> {
    // The remainder of 63 random bits is biased by the span's share of them.
    const WIDEST: i64 = 1 << 40;
    let span = context.builder.hint(&high).saturating_sub(context.builder.hint(&low));
    ensure!(span > 0, "there are no integers from {low} up to {high}");
    if span > WIDEST {
        return Err(Error::unsupported("its range is too wide"));
    }
    let [a, b, ..] = words(context, ty);
    Ok(((((a.to(DType::I64) << 32) | unsigned(b)) & i64::MAX) % &(high - &low) + &low).to(ty.dtype))
}

fn bernoulli<'b>(context: &'b Context, ty: &TensorType, probability: Operand<'b>) -> Result<Val<'b>> {
    let is_valid = probability.number().is_none_or(|p| (0.0..=1.0).contains(&p.as_f64()));
    ensure!(is_valid, "a probability lies between 0 and 1");
    if let Some(p) = probability.number().filter(|_| ty.dtype != DType::F64) {
        return Ok(mask(seed(context, ty.device), new_stream(context), &ty.shape, p.as_f64()).to(ty.dtype));
    }
    let draw = fractions(context, ty)[0];
    let p = probability.beside(draw);
    let p = if probability.tensor().is_some() { p.check(p.ge(0.0) & p.le(1.0), Fault::Domain) } else { p };
    Ok(draw.lt(p).to(ty.dtype))
}

/// Positions along the last dimension, each drawn in proportion to its weight.
fn multinomial<'b>(
    context: &'b Context,
    weights: Val<'b>,
    count: Expr,
    replace: bool,
    _generator: (),
) -> Result<Val<'b>> {
    let (builder, is_plain) = (weights.builder, weights.dtype().is_float() && matches!(weights.rank(), 1 | 2));
    if !is_plain || builder.at_most(&(weights.tensor().numel() * &count), &Expr::ZERO) {
        return Err(Error::unsupported("its ref draws at least one sample from one or two dimensions of floats"));
    }
    let (last, rows, weights) = (weights.rank() - 1, Axes::new(weights, &[-1])?, widened(weights));
    let is_weight = weights.ge(0.0) & !is_infinite(weights);
    let is_valid = rows.reduce(is_weight, Reduction::Min) & rows.reduce(weights.gt(0.0), Reduction::Max);
    let shape = [&weights.shape()[..last], std::slice::from_ref(&count)].concat();
    let per_sample = |x: Val<'b>| x.broadcast(&shape, &Vec::from_iter(0..last));
    let samples = if replace && count != 1 {
        // In 32 bits, the totals of a long row would absorb its small weights.
        let totals = weights.to(DType::F64).scan(Combine::Sum, last);
        let points = fractions(context, &TensorType::new(DType::F64, &shape[..], weights.device()))[0];
        let points = points * per_sample(rows.reduce(totals, Reduction::Max));
        search(totals, points.into(), false, true, None)?.min(&(weights.extent(last) - 1))
    } else {
        // Each position waits for an exponential time, at the rate of its weight. The earliest are drawn.
        let [a, b, ..] = words(context, &weights.tensor());
        let (dtype, bits) = (weights.dtype(), precision(weights.dtype()));
        let waits = -(fraction([a, b], bits - 1, dtype) + 0.5f64.powi(bits as i32)).log();
        match count.as_const() {
            Some(1) => rows.keep(rows.reduce(weights / waits, Reduction::ArgMax), true),
            _ => top(context, weights / waits, count, -1, true, true)?[1].expect("its positions were asked for"),
        }
    };
    Ok(samples.check(per_sample(is_valid), Fault::Domain))
}

/// True with probability `p`, and the same whenever `seed` is: a backward graph can draw it again.
fn seeded_mask(seed: Val, stream: i64, shape: Vec<Expr>, p: f64) -> Result<Val> {
    ensure!(seed.dtype() == DType::I64 && seed.rank() == 0, "a seed is one i64");
    // Each element keeps a draw of its own: stored programs name the seed, and `_rewrites/dropout.py` repeats these bits.
    let [first, second, ..] = words_at(seed, stream, places(seed, &shape));
    Ok(fraction([first, second], precision(DType::F32), DType::F32).lt(p))
}

fn scale_kept<'b>(x: Val<'b>, kept: Val<'b>, scale: f64) -> Val<'b> {
    let wide = widened(x);
    (wide * kept.to(wide.dtype()) * scale).to(x.dtype())
}

/// The result, and the mask over the first `rank` dimensions of what is kept.
fn drop_out<'b>(context: &'b Context, x: Val<'b>, p: f64, rank: usize) -> Result<[Val<'b>; 2]> {
    ensure!(rank <= x.rank(), "dropping channels needs two dimensions");
    let ty = TensorType::new(DType::Bool, &x.shape()[..rank], x.device());
    let kept = bernoulli(context, &ty, Operand::Number(x.builder, Scalar::Float(1.0 - p)))?;
    let scale = if p == 1.0 { 0.0 } else { 1.0 / (1.0 - p) };
    Ok([scale_kept(x, kept.broadcast(&x.shape(), &(0..rank).collect::<Vec<_>>()), scale), kept])
}

fn native_dropout<'b>(context: &'b Context, x: Val<'b>, p: f64, train: Option<bool>) -> Result<[Val<'b>; 2]> {
    if train == Some(false) { Ok([x, x.to(DType::Bool).constant(true)]) } else { drop_out(context, x, p, x.rank()) }
}

fn dropout(x: Tensor, p: f64, train: bool, rank: usize) -> Result<Output> {
    Ok(if !train || p == 0.0 { Output::Alias(x) } else { Output::Fresh(drop_out(x.context, x.read(), p, rank)?[0]) })
}

#[cfg(test)]
mod tests {
    use primfuse_dialects::{Builder, Function, FunctionKind, OpKind, Prim};

    use super::*;

    /// The known answer that the authors publish for the digits of pi.
    #[test]
    fn philox_matches_its_reference() {
        let builder = Builder::new(&Function::new("f", FunctionKind::Program));
        let word = |bits: i64| builder.constant(bits, TensorType::new(DType::I32, [], Device::Cpu));
        let counter = [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344].map(word);
        let function = builder.finish(&philox(counter, [0xa409_3822, 0x299f_31d0])).unwrap();

        let mut values = vec![Scalar::Int(0); function.types.len()];
        for op in &function.body.ops {
            let dtype = |values: &[_]| function.ty(*values.last().unwrap()).dtype().unwrap();
            let operands: Vec<Scalar> = op.operands.iter().map(|operand| values[operand.index()]).collect();
            values[op.results[0].index()] = match &op.kind {
                OpKind::Prim(Prim::Constant { value }) => *value,
                OpKind::Scalar { op: scalar, .. } => {
                    scalar.evaluate(&operands, dtype(&op.operands), dtype(&op.results))
                }
                other => panic!("{other:?}"),
            };
        }
        let results: Vec<u64> =
            function.body.results.iter().map(|word| values[word.index()].to_bits(DType::I32)).collect();
        assert_eq!(results, [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]);
    }
}
