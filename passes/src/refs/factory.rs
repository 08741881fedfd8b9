//! Ops that make tensors: fills, ranges, copies and conversions.

use super::prelude::*;
use crate::eager::layout;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        full(size, fill_value; options) => full;
        zeros | _efficientzerotensor(context, size; options) => filled(0.0);
        ones(context, size; options) => filled(1.0);
        empty(context, size; options, memory_format = None) => |cx, shape, options, _: MemoryFormat| {
            filled(0.0)(cx, shape, options)
        };
        empty_strided(context, size, stride; options) => empty_strided;
        empty_permuted(context, size, physical_layout; options) => empty_permuted;
        scalar_tensor(s; options) => |value: Operand<'b>, options: Options| value.filling(&options.ty(Vec::new(), DType::F32));
        new_full(self, size, fill_value; options) => new_full;
        new_zeros | new_empty(self, size; options) => |x, shape, options| new_full(x, shape, number(x, 0), options);
        new_ones(self, size; options) => |x, shape, options| new_full(x, shape, number(x, 1), options);
        new_empty_strided(self, size, stride; options) => |x: Tensor<'b>, shape, strides, options: Options| {
            empty_strided(x.context, shape, strides, options.or(x))
        };
        arange(context, end; options) => |cx, end, options| arange(integer(cx, 0), end, integer(cx, 1), options);
        arange(context, start, end; options) => |cx, start, end, options| arange(start, end, integer(cx, 1), options);
        arange(start, end, step; options) => arange;
        linspace(start, end, steps; options) => |start, end, steps, options| spaced(start, end, steps, None, options);
        logspace(start, end, steps, base = 10.0; options) => spaced;
        eye(context, n; options) => |cx, n: Expr, options| eye(cx, n.clone(), n, options);
        eye(context, n, m; options) => eye;
    }
    rows! { table, aten, Elementwise:
        full_like(self, fill_value; options, memory_format = None) => full_like;
        zeros_like | empty_like(self; options, memory_format = None) => |x, options, format| {
            full_like(x, number(x, 0), options, format)
        };
        ones_like(self; options, memory_format = None) => |x, options, format| full_like(x, number(x, 1), options, format);
        fill(self, value) => |x: Tensor<'b>, value: Operand<'b>| value.filling(&x.ty());
        zero(self) => |x: Val<'b>| x.constant(0);
        clone(self; memory_format = None) => |x: Val<'b>, _: MemoryFormat| x;
        copy(self, src, non_blocking = false) => copy;
        contiguous(self; memory_format = 0) => contiguous;
        _to_copy(self; options, non_blocking = false, memory_format = None) => |x, options, _: bool, format| {
            to(x, options, true, format)
        };
        to(self, dtype, non_blocking = false, copy = false, memory_format = None) => |x, dtype, _: bool, copy, format| {
            to(x, Options { dtype: Some(dtype), device: None }, copy, format)
        };
        to(self, device, dtype, non_blocking = false, copy = false, memory_format = None) =>
            |x, device, dtype, _: bool, copy, format| to(x, Options { dtype, device }, copy, format);
        to(self; options, non_blocking = false, copy = false, memory_format = None) =>
            |x, options, _: bool, copy, format| to(x, options, copy, format);
        to | type_as(self, other, non_blocking = false, copy = false, memory_format = None) =>
            |x, other, _: bool, copy, format| to(x, Options::default().or(other), copy, format);
    }
}

impl Options {
    /// The type of a new tensor, which has `dtype` unless another is asked for.
    pub fn ty(self, shape: Vec<Expr>, dtype: DType) -> TensorType {
        TensorType::new(self.dtype.unwrap_or(dtype), shape, self.device.unwrap_or_default())
    }

    /// With what is not asked for taken from `like`.
    pub fn or(self, like: Tensor) -> Self {
        Self { dtype: self.dtype.or(Some(like.ty().dtype)), device: self.device.or(Some(like.ty().device)) }
    }
}

fn integer(context: &Context, value: i64) -> Operand<'_> {
    Operand::Number(&context.builder, value.into())
}

fn number(beside: Tensor, value: i64) -> Operand {
    integer(beside.context, value)
}

pub(super) fn full(shape: Vec<Expr>, value: Operand, options: Options) -> Val {
    value.filling(&options.ty(shape, value.dtype()))
}

fn filled<'b>(value: f64) -> impl Fn(&'b Context, Vec<Expr>, Options) -> Val<'b> {
    move |context, shape, options| context.builder.constant(value, options.ty(shape, DType::F32))
}

fn new_full<'b>(like: Tensor<'b>, shape: Vec<Expr>, value: Operand<'b>, options: Options) -> Val<'b> {
    full(shape, value, options.or(like))
}

fn full_like<'b>(like: Tensor<'b>, value: Operand<'b>, options: Options, _: MemoryFormat) -> Val<'b> {
    new_full(like, like.shape(), value, options)
}

fn empty_strided(context: &Context, shape: Vec<Expr>, strides: Vec<Expr>, options: Options) -> Result<Output<'_>> {
    ensure!(shape.len() == strides.len(), "each dimension needs one stride");
    let tensor = context.fresh(filled(0.0)(context, shape, options), Layout { strides, offset: Expr::ZERO });
    if !layout::is_dense_in(&context.builder, &tensor.ty(), &layout::storage_order(&context.builder, &tensor.ty())) {
        return Err(Error::unsupported("its strides leave gaps or overlap"));
    }
    Ok(Output::New(tensor))
}

fn empty_permuted(context: &Context, shape: Vec<Expr>, order: Vec<i64>, options: Options) -> Result<Output<'_>> {
    let order = order.iter().map(|&dim| axis(dim, shape.len())).collect::<Result<Vec<_>>>()?;
    ensure!(order.len() == shape.len(), "each dimension needs a place in the layout");
    let strides = Layout::in_order(&shape, &order).strides;
    empty_strided(context, shape, strides, options)
}

fn arange<'b>(start: Operand<'b>, end: Operand<'b>, step: Operand<'b>, options: Options) -> Result<Val<'b>> {
    ensure!(!step.is(0.0), "the step of a range cannot be zero");
    let builder = start.builder();
    let float = |operand: Operand| operand.number().map(Scalar::as_f64);
    let length = match ([start, end, step].map(Operand::integer), [start, end, step].map(float)) {
        ([Some(start), Some(end), Some(step)], _) => {
            let rises = builder.at_most(&Expr::ONE, &step);
            let (span, stride) = if rises { (end - start, step) } else { (start - end, -step) };
            (span + &stride - 1).floor_div(&stride)
        }
        (_, [Some(start), Some(end), Some(step)]) if options.dtype.is_none_or(DType::is_float) => {
            (((end - start) / step).ceil() as i64).into()
        }
        _ => return Err(Error::unsupported("its length is not known")),
    };
    ensure!(builder.at_most(&Expr::ZERO, &length), "the step of a range must lead towards its end");
    let ty = options.ty(vec![length], result_type(&[start, end, step]));
    let counts_exactly = start.integer().is_some() && step.integer().is_some();
    let wide = if ty.device == Device::Cpu { DType::F64 } else { ty.dtype.computed_as() };
    let index = builder.iota(&ty.shape, 0, ty.device).to(if counts_exactly { DType::I64 } else { wide });
    let scaled = if step.is(1.0) { index } else { index * step };
    Ok(if start.is(0.0) && counts_exactly { scaled } else { scaled + start }.to(ty.dtype))
}

/// Evenly spaced values, each measured from the nearer end; or the powers of `base` with those exponents.
pub(super) fn spaced<'b>(
    start: Operand<'b>,
    end: Operand<'b>,
    steps: Expr,
    base: Option<f64>,
    options: Options,
) -> Val<'b> {
    let ty = options.ty(vec![steps.clone()], DType::F32);
    let index = start.builder().iota(&ty.shape, 0, ty.device);
    let wide = if ty.dtype.is_float() && base.is_none() { ty.dtype.computed_as() } else { DType::F64 };
    let bound = |operand: Operand<'b>| {
        let given = match base {
            Some(_) if steps == 1 && ty.dtype.is_float() => wide,
            Some(_) if ty.dtype.is_float() => ty.dtype.computed_as(),
            _ => ty.dtype,
        };
        operand.filling(&TensorType { dtype: given, ..ty.clone() }).to(wide)
    };
    let (start, end, last) = (bound(start), bound(end), (&steps - 1).maximum(1));
    let step = (end - start) / &last;
    let from_start = index.lt(&steps.floor_div(2).maximum(1));
    let value = from_start.select(step.fma(index.to(wide), start), step.fma((index - &last).to(wide), end));
    base.map_or(value, |base| value.constant(base).pow(value)).to(ty.dtype)
}

fn eye(context: &Context, rows: Expr, columns: Expr, options: Options) -> Val<'_> {
    let ty = options.ty(vec![rows, columns], DType::F32);
    let [row, column] = [0, 1].map(|dim| context.builder.iota(&ty.shape, dim, ty.device));
    row.eq(column).to(ty.dtype)
}

/// `x` on `device`, unless that takes a copy between devices.
fn moved(x: Val, device: Device) -> Result<Val> {
    let x = x.transfer(device);
    if x.device() == device { Ok(x) } else { Err(Error::unsupported("it copies between devices")) }
}

fn copy<'b>(target: Tensor<'b>, source: Val<'b>, _non_blocking: bool) -> Result<Val<'b>> {
    Ok(Operand::from(moved(source, target.ty().device)?).filling(&target.ty()))
}

fn contiguous(x: Tensor, format: MemoryFormat) -> Output {
    let has_format = format.order(x.rank()).is_none_or(|order| layout::is_dense_in(x.builder(), &x.ty(), &order));
    if has_format { Output::Alias(x) } else { Output::Fresh(x.read()) }
}

/// `x` itself if it is already what is asked for, and no `copy` is demanded.
fn to(x: Tensor, options: Options, copy: bool, format: MemoryFormat) -> Result<Output> {
    let (own, wanted) = (x.ty(), options.or(x).ty(Vec::new(), DType::F32));
    // Eager looks only at the order of the strides here, and so keeps gaps.
    let has_format = || {
        let suggested = layout::channel_order(x.builder(), x.rank(), std::slice::from_ref(&own));
        format.order(x.rank()).is_none_or(|order| order == suggested)
    };
    if !copy && (own.dtype, own.device) == (wanted.dtype, wanted.device) && has_format() {
        return Ok(Output::Alias(x));
    }
    Ok(Output::Fresh(moved(x.read(), wanted.device)?.to(wanted.dtype)))
}
