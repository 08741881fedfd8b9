//! Layer, RMS, group and batch normalization and their gradients, and the gradient of weight normalization.

use super::prelude::*;
use super::reduction::Axes;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        native_layer_norm(input, normalized_shape, weight, bias, eps) => layer_norm;
        layer_norm(input, normalized_shape, weight = None, bias = None, eps = 1e-5, cudnn_enable = true) =>
            |x, shape, weight, bias, eps, _: Ignored| layer_norm(x, shape, weight, bias, eps).map(first);
        native_layer_norm_backward(grad_out, input, normalized_shape, mean, rstd, weight, bias, output_mask) =>
            layer_norm_backward;
        _fused_rms_norm(input, normalized_shape, weight, eps) => rms_norm;
        rms_norm(input, normalized_shape, weight = None, eps = None) =>
            |x, shape, weight, eps| rms_norm(x, shape, weight, eps).map(first);
        _fused_rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask) => rms_norm_backward;
        _weight_norm_interface_backward(grad_w, saved_v, saved_g, saved_norms, dim) => weight_norm_backward;
    }
    rows! { table, aten, Channels:
        native_group_norm(input, weight, bias, N, C, HxW, group, eps) =>
            |x, weight, bias, _: Ignored, _: Ignored, _: Ignored, groups, eps| group_norm(x, groups, weight, bias, eps);
        group_norm(input, num_groups, weight = None, bias = None, eps = 1e-5, cudnn_enabled = true) =>
            |x, groups, weight, bias, eps, _: Ignored| group_norm(x, groups, weight, bias, eps).map(first);
        native_group_norm_backward(grad_out, input, mean, rstd, weight, N, C, HxW, group, output_mask) =>
            group_norm_backward;
    }
    rows! { table, aten, ChannelsOnCpu:
        native_batch_norm | _native_batch_norm_legit(
            input, weight, bias, running_mean, running_var, training, momentum, eps
        ) => batch_norm_in_place;
        _native_batch_norm_legit(input, weight, bias, training, momentum, eps) =>
            |x, weight, bias, training, momentum, eps| {
                batch_norm_in_place(x, weight, bias, None, None, training, momentum, eps)
            };
        _native_batch_norm_legit_no_training(input, weight, bias, running_mean, running_var, momentum, eps) =>
            |x, weight, bias, mean, variance, momentum, eps| {
                batch_norm_in_place(x, weight, bias, mean, variance, false, momentum, eps)
            };
        _native_batch_norm_legit_functional(input, weight, bias, running_mean, running_var, training, momentum, eps) =>
            |x, weight, bias, mean, variance, training, momentum, eps| {
                batch_norm(x, weight, bias, Some([mean, variance]), training, momentum, eps)
            };
    }
    rows! { table, aten, Channels:
        batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled) =>
            |x, weight, bias, mean, variance, training, momentum, eps, _: Ignored| {
                batch_norm_in_place(x, weight, bias, mean, variance, training, momentum, eps).map(first)
            };
        native_batch_norm_backward(
            grad_out, input, weight, running_mean, running_var, save_mean, save_invstd, train, eps, output_mask
        ) => batch_norm_backward;
    }
    rows! { table, primfuse, First:
        normalized(x, mean, scale, weight, bias, kind) =>
            |x, mean, scale, weight, bias, kind: String| normalized(x, mean, scale, weight, bias, &kind);
    }
}

fn first<const N: usize>(results: [Val; N]) -> Val {
    results[0]
}

/// The mean, and the reciprocal of the standard deviation.
fn statistics<'b>(x: Val<'b>, axes: &Axes, eps: f64) -> [Val<'b>; 2] {
    let [mean, _, squares] = axes.moments(x);
    [mean, (squares / &axes.count() + eps).rsqrt()]
}

/// The result of a norm of this `kind` from its input and its statistics. A backward graph has it so, to the bit.
fn normalized<'b>(
    x: Val<'b>,
    mean: Option<Val<'b>>,
    scale: Val<'b>,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    kind: &str,
) -> Result<Val<'b>> {
    let wide = widened(x);
    let result = match (kind, mean) {
        ("layer", _) => affine(mean.map_or(wide, |mean| wide - mean) * scale, weight, bias, |param| param),
        ("group", Some(mean)) if scale.rank() == 2 => {
            let shape = grouped_shape(x, x.builder.pin(&scale.extent(1)))?;
            let [mean, scale] = [mean, scale].map(|statistic| statistic.broadcast(&shape, &[0, 1]));
            let place = |param: Val<'b>| param.reshape(&shape[1..3]).broadcast(&shape, &[1, 2]);
            affine((wide.reshape(&shape) - mean) * scale, weight, bias, place).reshape(&x.shape())
        }
        ("batch", Some(mean)) => {
            let (batch, factor) = (batch_axes(x)?, affine(scale, weight, None, |param| param));
            affine(wide - batch.spread(mean), Some(factor), bias, |param| batch.spread(param))
        }
        _ => return Err(Error::invalid(format!("no norm of the kind {kind:?} has these statistics"))),
    };
    Ok(result.to(x.dtype()))
}

/// `x * weight + bias`, with `place` bringing each parameter to the shape of `x`.
fn affine<'b>(
    x: Val<'b>,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    place: impl Fn(Val<'b>) -> Val<'b>,
) -> Val<'b> {
    match [weight, bias].map(|param| param.map(|param| place(param.to(x.dtype())))) {
        [Some(weight), Some(bias)] => x.fma(weight, bias),
        [Some(weight), None] => x * weight,
        [None, Some(bias)] => x + bias,
        [None, None] => x,
    }
}

/// The gradient of a standardization's input, from that of its result `normal`, but for the factor of its scale.
fn standardize_backward<'b>(grad: Val<'b>, normal: Val<'b>, axes: &Axes) -> Val<'b> {
    normal.fma(axes.spread(-axes.mean(grad * normal)), grad - axes.spread(axes.mean(grad)))
}

/// The gradients that `mask` asks for, each in the dtype of the tensor that it belongs to.
fn asked<'b, const N: usize>(gradients: [(Val<'b>, Option<Val<'b>>); N], mask: &[bool]) -> Vec<Option<Val<'b>>> {
    let converted = gradients.into_iter().map(|(gradient, of)| Some(gradient.to(of?.dtype())));
    converted.zip(mask).map(|(gradient, &wanted)| gradient.filter(|_| wanted)).collect()
}

/// The dtype of saved statistics: the CPU keeps that of the parameters, and a GPU at least 32 bits.
fn statistics_dtype(x: Val, param: Option<Val>) -> DType {
    if x.device() == Device::Cpu { param.unwrap_or(x).dtype() } else { x.dtype().computed_as() }
}

/// The last dimensions of `x`, which must have the shape `normalized`, and the others.
fn trailing_axes(x: Val, normalized: &[Expr]) -> Result<[Axes; 2]> {
    let (shape, start) = (x.shape(), x.rank().saturating_sub(normalized.len()));
    // PyTorch 2.11 traces a symbolic size of `_fused_rms_norm` as its own tagged pointer, a number far below zero.
    let is_symbolic = |wanted: &Expr| wanted.as_const().is_some_and(|bits| bits < i64::MIN / 2);
    let fits =
        shape[start..].iter().zip(normalized).all(|(own, wanted)| is_symbolic(wanted) || x.builder.equal(own, wanted));
    ensure!(fits && normalized.len() <= x.rank(), "the shape {shape:?} does not end in {normalized:?}");
    ensure!(x.dtype().is_float(), "normalization is not defined on {}", x.dtype());
    Ok([Axes::of(x, |dim| dim >= start), Axes::of(x, |dim| dim < start)])
}

fn layer_norm<'b>(
    x: Val<'b>,
    shape: Vec<Expr>,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    eps: f64,
) -> Result<[Val<'b>; 3]> {
    let [row, _] = trailing_axes(x, &shape)?;
    let [mean, scale] = statistics(widened(x), &row, eps);
    let result = normalized(x, Some(row.spread(mean)), row.spread(scale), weight, bias, "layer")?;
    let mean = if row.count() == 0 { mean.constant(0.0) } else { mean };
    let saved = |statistic: Val<'b>| row.keep(statistic.to(statistics_dtype(x, weight)), true);
    Ok([result, saved(mean), saved(scale)])
}

fn layer_norm_backward<'b>(
    grad: Val<'b>,
    x: Val<'b>,
    shape: Vec<Expr>,
    mean: Val<'b>,
    scale: Val<'b>,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    mask: Vec<bool>,
) -> Result<Vec<Option<Val<'b>>>> {
    let [row, column] = trailing_axes(x, &shape)?;
    let [grad, mean, scale, wide] = [grad, mean, scale, x].map(widened);
    let normal = (wide - mean) * scale;
    let input = standardize_backward(affine(grad, weight, None, |param| param), normal, &row) * scale;
    Ok(asked([(input, Some(x)), (column.sum(grad * normal), weight), (column.sum(grad), bias)], &mask))
}

fn rms_norm<'b>(x: Val<'b>, shape: Vec<Expr>, weight: Option<Val<'b>>, eps: Option<f64>) -> Result<[Val<'b>; 2]> {
    let ([row, _], wide) = (trailing_axes(x, &shape)?, widened(x));
    let eps = eps.unwrap_or(if wide.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
    let scale = (row.mean(wide * wide) + eps).rsqrt();
    Ok([normalized(x, None, row.spread(scale), weight, None, "layer")?, row.keep(scale, true)])
}

fn rms_norm_backward<'b>(
    grad: Val<'b>,
    x: Val<'b>,
    shape: Vec<Expr>,
    scale: Val<'b>,
    weight: Option<Val<'b>>,
    mask: Vec<bool>,
) -> Result<Vec<Option<Val<'b>>>> {
    let [row, column] = trailing_axes(x, &shape)?;
    let [grad, scale, wide] = [grad, scale, x].map(widened);
    let (normal, scaled) = (wide * scale, affine(grad, weight, None, |param| param));
    let input = normal.fma(row.spread(-row.mean(scaled * normal)), scaled) * scale;
    Ok(asked([(input, Some(x)), (column.sum(grad * normal), weight)], &mask))
}

/// The shape of `x` with its channels split into groups.
fn grouped_shape(x: Val, groups: i64) -> Result<Vec<Expr>> {
    ensure!(x.rank() >= 2 && groups > 0, "group normalization needs channels and at least one group");
    let mut shape = x.shape();
    shape.splice(1..2, [groups.into(), x.extent(1).floor_div(groups)]);
    let divides = x.builder.equal(&(&shape[2] * groups), &x.extent(1));
    ensure!(divides, "{} channels do not form {groups} groups", x.extent(1));
    Ok(shape)
}

pub(super) fn group_norm<'b>(
    x: Val<'b>,
    groups: i64,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    eps: f64,
) -> Result<[Val<'b>; 3]> {
    let grouped = widened(x).reshape(&grouped_shape(x, groups)?);
    let [mean, scale] = statistics(grouped, &Axes::of(grouped, |dim| dim >= 2), eps);
    let saved = weight.unwrap_or(x).dtype();
    Ok([normalized(x, Some(mean), scale, weight, bias, "group")?, mean.to(saved), scale.to(saved)])
}

fn group_norm_backward<'b>(
    grad: Val<'b>,
    x: Val<'b>,
    mean: Val<'b>,
    scale: Val<'b>,
    weight: Option<Val<'b>>,
    _batch: Ignored,
    _channels: Ignored,
    _pixels: Ignored,
    groups: i64,
    mask: Vec<bool>,
) -> Result<Vec<Option<Val<'b>>>> {
    let shape = grouped_shape(x, groups)?;
    let [grad, grouped] = [grad, x].map(|tensor| widened(tensor).reshape(&shape));
    let (group, pixels) = (Axes::of(grouped, |dim| dim >= 2), Axes::of(grouped, |dim| dim >= 3));
    let [mean, scale] = [mean, scale].map(|statistic| group.spread(statistic.to(grad.dtype())));
    let normal = (grouped - mean) * scale;
    // Every other sum follows from these two, which read the large tensors once.
    let (products, totals) = (pixels.sum(grad * normal), pixels.sum(grad));
    let weighted =
        |x: Val<'b>| affine(x, weight, None, |param| param.reshape(&shape[1..3]).broadcast(&x.shape(), &[1, 2]));
    let group_mean = |sums: Val<'b>| group.spread(sum_of_channels(weighted(sums)) / &group.count());
    let input = normal.fma(-group_mean(products), weighted(grad) - group_mean(totals)) * scale;
    let per_channel = |sums: Val<'b>| (sums.reduce(Reduction::Sum, &[0]).reshape(&[x.extent(1)]), weight.or(Some(x)));
    Ok(asked([(input.reshape(&x.shape()), Some(x)), per_channel(products), per_channel(totals)], &mask))
}

/// Along the last of samples, groups and channels. Each user adds a few up itself: a step between the passes over the pixels
/// might join the sums across the samples, and would then keep those passes from running in tandem.
fn sum_of_channels(x: Val) -> Val {
    const FEW: i64 = 4;
    let channels = 0..x.extent(2).as_const().filter(|&count| count <= FEW).unwrap_or(0);
    let terms = channels.map(|channel| x.slice(2, channel, 1, 1).reshape(&x.shape()[..2]));
    terms.reduce(|sum, term| sum + term).unwrap_or_else(|| x.reduce(Reduction::Sum, &[2]))
}

fn batch_axes(x: Val) -> Result<Axes> {
    if x.rank() < 2 && x.tensor().numel() == 0 {
        return Err(Error::unsupported("eager returns a copy of an empty vector"));
    }
    ensure!(x.rank() >= 2 && x.dtype().is_float(), "batch normalization needs channels of floats");
    Ok(Axes::of(x, |dim| dim != 1))
}

/// The result, the saved mean and scale, and the new running statistics if there are any.
fn batch_norm<'b>(
    x: Val<'b>,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    running: Option<[Val<'b>; 2]>,
    training: bool,
    momentum: f64,
    eps: f64,
) -> Result<Vec<Val<'b>>> {
    let (batch, wide) = (batch_axes(x)?, widened(x));
    let (mean, variance, running) = if training {
        let [mean, _, squares] = batch.moments(wide);
        let blend =
            |old: Val<'b>, new: Val<'b>| new.fma(momentum, old.to(new.dtype()) * (1.0 - momentum)).to(old.dtype());
        let updated = running.map(|old| [blend(old[0], mean), blend(old[1], squares / &(batch.count() - 1))]);
        (mean, squares / &batch.count(), updated)
    } else {
        let [mean, variance] = running.ok_or_else(|| Error::invalid("evaluation needs running statistics"))?;
        (mean.to(wide.dtype()), variance.to(wide.dtype()), running)
    };
    let scale = (variance + eps).rsqrt();
    let result = normalized(x, Some(mean), scale, weight, bias, "batch")?;
    let saved = [mean, scale].map(|statistic| {
        let is_kept = training || x.device() != Device::Cpu;
        if is_kept { statistic } else { statistic.slice(0, 0, 0, 1) }.to(statistics_dtype(x, weight))
    });
    Ok([result].into_iter().chain(saved).chain(running.into_iter().flatten()).collect())
}

fn batch_norm_in_place<'b>(
    x: Val<'b>,
    weight: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    mean: Option<Tensor<'b>>,
    variance: Option<Tensor<'b>>,
    training: bool,
    momentum: f64,
    eps: f64,
) -> Result<[Val<'b>; 3]> {
    let running = mean.zip(variance).map(<[Tensor; 2]>::from);
    let results = batch_norm(x, weight, bias, running.map(|pair| pair.map(Tensor::read)), training, momentum, eps)?;
    for (statistic, &updated) in running.into_iter().flatten().zip(&results[3..]).filter(|_| training) {
        statistic.write(updated)?;
    }
    Ok([results[0], results[1], results[2]])
}

fn batch_norm_backward<'b>(
    grad: Val<'b>,
    x: Val<'b>,
    weight: Option<Val<'b>>,
    running_mean: Option<Val<'b>>,
    running_variance: Option<Val<'b>>,
    saved_mean: Option<Val<'b>>,
    saved_scale: Option<Val<'b>>,
    training: bool,
    eps: f64,
    mask: Vec<bool>,
) -> Result<Vec<Option<Val<'b>>>> {
    let (batch, grad) = (batch_axes(x)?, widened(grad));
    let running_scale = running_variance.map(|variance| (widened(variance) + eps).rsqrt());
    let statistics = if training { saved_mean.zip(saved_scale) } else { running_mean.zip(running_scale) };
    let (mean, scale) = statistics.ok_or_else(|| Error::invalid("the statistics of the forward pass are missing"))?;
    let [mean, scale, wide] = [mean, scale, x].map(widened);
    let normal = (wide - batch.spread(mean)) * batch.spread(scale);
    let input = if training { standardize_backward(grad, normal, &batch) } else { grad };
    let input = input * batch.spread(affine(scale, weight, None, |param| param));
    let param = weight.or(Some(x));
    Ok(asked([(input, Some(x)), (batch.sum(grad * normal), param), (batch.sum(grad), param)], &mask))
}

/// The gradients of `v * g / norms` by `v` and by `g`, where each slice of `v` along `dim` has a norm and a length `g`.
fn weight_norm_backward<'b>(grad: Val<'b>, v: Val<'b>, g: Val<'b>, norms: Val<'b>, dim: i64) -> Result<[Val<'b>; 2]> {
    let is_outer = v.rank() > 0 && (dim == 0 || dim == v.rank() as i64 - 1);
    let has_one_each = |own: Val| v.builder.equal(&own.tensor().numel(), &v.extent(dim as usize));
    let is_alike = v.dtype().is_float() && [grad, g].iter().all(|own| own.dtype() == v.dtype());
    if !(is_outer && is_alike && has_one_each(g) && has_one_each(norms)) {
        return Err(Error::unsupported("eager refuses these operands"));
    }
    let axes = Axes::of(v, |own| own as i64 != dim);
    let [lengths, norms] = [g, norms].map(|own| own.to(widened(v).dtype()).reshape(&[v.extent(dim as usize)]));
    let of_g = axes.sum(widened(grad) * widened(v)) / norms;
    let of_v = (widened(grad) - widened(v) * axes.spread(of_g / norms)) * axes.spread(lengths / norms);
    Ok([of_v.to(v.dtype()), of_g.to(g.dtype()).reshape(&g.shape())])
}
