//! Deciding how each weight is stored.

use std::collections::HashMap;
use std::mem::take;

use primfuse_dialects::{Attr, Call, DType, Device, Error, Expr, Function, Layout, Op, OpKind, Result, TensorType};
use primfuse_dialects::{Type, Value, ensure};
use primfuse_passes::{PANEL, panel_order};
use primfuse_runtime::Tensor;
use primfuse_runtime::saved::Weight;

/// Gives each parameter in `weights` the layout that the file will hold it in, and leaves out those that are not used.
///
/// With `for_cpu`, a matrix that only ever serves as the transposed right factor of products is stored transposed,
/// under its name and `.T`, and the weights of convolutions are stored in panels, under their name and `.panels`. The CPU
/// then streams them, where it would otherwise repack them in every call.
pub(super) fn lay_out(function: &mut Function, weights: &[(String, Tensor)], for_cpu: bool) -> Result<Vec<Weight>> {
    let (uses, mut stored) = (Uses::of(function), Vec::new());
    let mut given = HashMap::new();
    for (name, tensor) in weights {
        ensure!(function.param_names.contains(name), "there is no parameter for the weight `{name}`");
        ensure!(given.insert(name, tensor).is_none(), "the weight `{name}` is given twice");
    }
    function.param_names.resize(function.body.params.len(), String::new());
    let params = take(&mut function.param_names).into_iter().zip(take(&mut function.body.params));
    for (name, mut value) in params.filter(|(name, value)| !given.contains_key(name) || uses.0.contains_key(value)) {
        if let Some(tensor) = given.get(&name) {
            let transposed = for_cpu && tensor.shape().len() == 2 && uses.only_transposed(value);
            let mut weight = store(function, value, &name, tensor, transposed)?;
            if for_cpu && uses.only_convolved(value) && !addresses_memory(function) && suits_panels(tensor) {
                value = store_in_panels(function, value, &mut weight)?;
            }
            stored.push(weight);
        }
        function.param_names.push(name);
        function.body.params.push(value);
    }
    Ok(stored)
}

/// The weight for `value`, which is about to become the function's next parameter.
fn store(function: &mut Function, value: Value, name: &str, tensor: &Tensor, transposed: bool) -> Result<Weight> {
    let (param, declared) = (function.body.params.len(), function.ty(value).clone());
    let shape: Vec<Expr> = tensor.shape().iter().map(|&extent| extent.into()).collect();
    let Some(ty) = declared.as_tensor().filter(|ty| ty.dtype == tensor.dtype() && ty.shape == shape) else {
        return Err(Error::invalid(format!("the weight `{name}` must be {declared}, but is {tensor:?}")));
    };
    if transposed {
        function.types[value.index()] = ty.with_layout(Layout::in_order(&shape, &[1, 0])).into();
        let [shape, strides] = [tensor.shape(), tensor.strides()].map(|sizes| [sizes[1], sizes[0]]);
        let tensor = tensor.as_strided(&shape, &strides, 0).map_err(|error| Error::invalid(error.to_string()))?;
        return Ok(Weight { param, name: format!("{name}.T"), tensor, is_updated: false });
    }
    ensure!(**ty == ty.contiguous() || !addresses_memory(function), "`as_strided` needs `{name}` to be contiguous");
    function.types[value.index()] = ty.contiguous().into();
    Ok(Weight { param, name: name.into(), tensor: tensor.clone(), is_updated: false })
}

fn suits_panels(weights: &Tensor) -> bool {
    let shape = weights.shape();
    shape.len() > 2 && shape[0] % PANEL == 0 && !shape.contains(&0) && weights.dtype().computed_as() == DType::F32
}

/// Rearranges `weight`, and returns its new parameter. The function starts by making `value` of that.
fn store_in_panels(function: &mut Function, value: Value, weight: &mut Weight) -> Result<Value> {
    let (shape, strides) = (weight.tensor.shape().to_vec(), weight.tensor.strides());
    let split = [[&[shape[0] / PANEL, PANEL], &shape[1..]].concat(), [&[strides[0] * PANEL], strides].concat()];
    let order = panel_order(shape.len());
    let [extents, strides] = split.map(|sizes| Vec::from_iter(order.iter().map(|&dim| sizes[dim])));
    weight.tensor =
        weight.tensor.as_strided(&extents, &strides, 0).map_err(|error| Error::invalid(error.to_string()))?;
    weight.name += ".panels";

    let ty = TensorType::new(weight.tensor.dtype(), Vec::from_iter(extents.into_iter().map(Expr::from)), Device::Cpu);
    let (param, permuted) = (function.new_value(ty.contiguous().into()), function.new_value(Type::Unknown));
    let back = (0..order.len()).filter_map(|dim| order.iter().position(|&own| own == dim)).map(|dim| dim as i64);
    let op = |name: &str, operand: Value, sizes: Vec<i64>, result: Value| {
        let sizes = Attr::List(sizes.into_iter().map(|size| Attr::Int(size.into())).collect());
        let (kind, location) =
            (Call::new(name, vec![Attr::Operand(0), sizes], Vec::new()).into(), function.location.clone());
        Op { kind, operands: [operand][..].into(), results: [result].into(), regions: Vec::new(), location }
    };
    let ops = [
        op("aten.permute.default", param, back.collect(), permuted),
        op("aten.reshape.default", permuted, shape, value),
    ];
    function.types[value.index()] = Type::Unknown;
    function.body.ops.splice(..0, ops);
    Ok(param)
}

/// Whether some op's meaning depends on the strides of its operand.
fn addresses_memory(function: &Function) -> bool {
    function.body.ops.iter().any(|op| op.kind.name().contains("as_strided"))
}

/// One use of a value.
enum Use {
    /// As the weight of `linear`.
    TransposedFactor,
    /// As the right factor of a product.
    Factor,
    /// By a transposition, with this result.
    Transposed(Value),
    /// As the weights of a convolution that has one group, and is not transposed.
    Convolved,
    Other,
}

struct Uses(HashMap<Value, Vec<Use>>);

impl Uses {
    fn of(function: &Function) -> Self {
        let mut uses = HashMap::<Value, Vec<Use>>::new();
        for op in &function.body.ops {
            for (position, &operand) in op.operands.iter().enumerate() {
                let kind =
                    if let OpKind::Aten(call) = &op.kind { classify(call, position, &op.results) } else { Use::Other };
                uses.entry(operand).or_default().push(kind);
            }
        }
        function.body.results.iter().for_each(|&result| uses.entry(result).or_default().push(Use::Other));
        Self(uses)
    }

    fn only_transposed(&self, matrix: Value) -> bool {
        let of = |value: Value| self.0.get(&value).into_iter().flatten();
        of(matrix).all(|own| match *own {
            Use::TransposedFactor => true,
            Use::Transposed(result) => of(result).all(|next| matches!(next, Use::Factor)),
            Use::Factor | Use::Convolved | Use::Other => false,
        })
    }

    fn only_convolved(&self, weights: Value) -> bool {
        self.0.get(&weights).into_iter().flatten().all(|own| matches!(own, Use::Convolved))
    }
}

/// How `call` uses its operand at `position`.
fn classify(call: &Call, position: usize, results: &[Value]) -> Use {
    let name = call.name.strip_prefix("aten.").and_then(|name| name.split('.').next());
    let swapped = Attr::List(vec![Attr::Int(1.into()), Attr::Int(0.into())]);
    let is_plain = || call.args.get(6) == Some(&Attr::Bool(false)) && call.args.get(8) == Some(&Attr::Int(Expr::ONE));
    match (name, call.args.iter().position(|arg| *arg == Attr::Operand(position)), results) {
        (Some("linear"), Some(1), _) => Use::TransposedFactor,
        (Some("mm" | "matmul"), Some(1), _) | (Some("addmm"), Some(2), _) => Use::Factor,
        (Some("convolution"), Some(1), _) if is_plain() => Use::Convolved,
        (Some("t"), _, &[result]) => Use::Transposed(result),
        (Some("permute"), _, &[result]) if call.args.get(1) == Some(&swapped) => Use::Transposed(result),
        _ => Use::Other,
    }
}
