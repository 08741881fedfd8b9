//! The nodes that compute sizes and other host values. Shapes are known, so all are worked out during import.

use primfuse_dialects::{Attr, DType, Error, Expr, Result, Scalar, TensorType};

use super::item::Item;

/// The value of the node `name`, or `None` if it is an op on tensors.
pub(super) fn fold<'b>(name: &str, args: &[Item<'b>]) -> Result<Option<Item<'b>>> {
    let size = |extent: &Expr| Item::Constant(Attr::Int(extent.clone()));
    Ok(Some(match (name, args) {
        ("size", [x]) => Item::list(type_of(x)?.shape.iter().map(size))?,
        ("size", [x, dim]) => size(pick(&type_of(x)?.shape, dim)?),
        ("numel", [x]) => size(&type_of(x)?.numel()),
        ("dim", [x]) => Item::constant(type_of(x)?.rank() as i64),
        ("dtype", [x]) => Item::Constant(type_of(x)?.dtype.into()),
        ("device", [x @ (Item::Tensor(..) | Item::Number(..))]) => Item::Constant(Attr::Device(type_of(x)?.device)),
        ("len", [Item::List(items)]) => Item::constant(items.len() as i64),
        ("len", [x]) => size(pick(&type_of(x)?.shape, &Item::constant(0))?),
        ("__getitem__" | "TupleIndex", [Item::List(items), position]) => pick(items, position)?.clone(),
        ("add", [Item::List(first), Item::List(second)]) => Item::list(first.iter().chain(&**second).cloned())?,
        ("list" | "unchecked_cast", [x]) => x.clone(),
        ("slice", [Item::List(items), start, end, step]) if step.as_scalar() == Some(Scalar::Int(1)) => {
            let (length, bound) = (items.len() as i64, |item: &Item| item.as_scalar().map(Scalar::as_i64));
            let place = |at: i64| (if at < 0 { at + length } else { at }).clamp(0, length) as usize;
            let range = place(bound(start).unwrap_or(0))..place(bound(end).unwrap_or(length));
            Item::list(items.get(range).unwrap_or_default().iter().cloned())?
        }
        ("NumToTensor", [x]) => match known(x)? {
            value @ Scalar::Bool(_) => Item::Number(value.into(), DType::Bool),
            value @ Scalar::Int(_) => Item::Number(value.into(), DType::I64),
            value => Item::Number(value.into(), DType::F64),
        },
        ("Int" | "IntImplicit", [x]) => Item::constant(known(x)?.as_i64()),
        ("Float" | "FloatImplicit", [x]) => Item::constant(known(x)?.as_f64()),
        ("Bool", [x]) => Item::constant(known(x)?.as_bool()),
        ("ScalarImplicit" | "item", [x]) => Item::constant(known(x)?),
        _ if args.iter().any(|arg| matches!(arg, Item::Number(..))) => return Ok(on_traced_sizes(name, args)),
        _ => {
            return Ok(args
                .iter()
                .map(Item::as_scalar)
                .collect::<Option<Vec<_>>>()
                .and_then(|args| python(name, &args))
                .map(Item::constant));
        }
    }))
}

/// Arithmetic on 0-d `i64` tensors.
fn on_traced_sizes<'b>(name: &str, args: &[Item]) -> Option<Item<'b>> {
    let integer = |item: &Item| match *item {
        Item::Number(_, dtype) if dtype != DType::I64 => None,
        _ => item.as_scalar().filter(|value| matches!(value, Scalar::Int(_))),
    };
    let (name, args) = match (name.trim_end_matches('_'), args) {
        ("add" | "sub" | "rsub", [_, _, alpha]) if integer(alpha)? != Scalar::Int(1) => return None,
        (name @ ("add" | "sub" | "rsub"), [_, _, _]) => (name, &args[..2]),
        ("div", [_, _, Item::Constant(Attr::Str(mode))]) => {
            (if mode == "floor" { "floordiv" } else { "truncdiv" }, &args[..2])
        }
        ("floor_divide", _) => ("floordiv", args),
        (name @ ("mul" | "div" | "remainder" | "neg"), _) => (name, args),
        _ => return None,
    };
    let value = python(name, &args.iter().map(integer).collect::<Option<Vec<_>>>()?)?;
    let dtype = if let Scalar::Float(_) = value { DType::F32 } else { DType::I64 };
    Some(Item::Number(value.cast(dtype).into(), dtype))
}

/// Arithmetic on Python's numbers.
fn python(name: &str, args: &[Scalar]) -> Option<Scalar> {
    use Scalar::{Float, Int};
    let floor_div =
        |a: i64, b: i64| a.checked_div(b).map(|quotient| quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)));
    Some(match (name, args) {
        ("add", &[Int(a), Int(b)]) => Int(a.wrapping_add(b)),
        ("sub", &[Int(a), Int(b)]) | ("rsub", &[Int(b), Int(a)]) => Int(a.wrapping_sub(b)),
        ("mul", &[Int(a), Int(b)]) => Int(a.wrapping_mul(b)),
        ("floordiv", &[Int(a), Int(b)]) => Int(floor_div(a, b)?),
        ("truncdiv", &[Int(a), Int(b)]) => Int(a.checked_div(b)?),
        ("remainder", &[Int(a), Int(b)]) => Int(a.wrapping_sub(floor_div(a, b)?.wrapping_mul(b))),
        ("neg", &[Int(a)]) => Int(a.wrapping_neg()),
        ("neg", [a]) => Float(-a.as_f64()),
        ("sqrt", [a]) => Float(a.as_f64().sqrt()),
        ("add", [a, b]) => Float(a.as_f64() + b.as_f64()),
        ("sub", [a, b]) => Float(a.as_f64() - b.as_f64()),
        ("mul", [a, b]) => Float(a.as_f64() * b.as_f64()),
        ("div", [a, b]) => Float(a.as_f64() / b.as_f64()),
        ("pow", [a, b]) => Float(a.as_f64().powf(b.as_f64())),
        _ => return None,
    })
}

fn known(item: &Item) -> Result<Scalar> {
    item.as_scalar().ok_or_else(|| Error::unsupported("this number depends on a tensor's data: keep it in a tensor"))
}

fn type_of(item: &Item) -> Result<TensorType> {
    match item {
        Item::Tensor(_, Some(ty)) => Ok((**ty).clone()),
        Item::Number(_, dtype) => Ok(TensorType::new(*dtype, [], Default::default())),
        _ => Err(Error::unsupported("the operand is not a tensor whose shape is known")),
    }
}

/// The item at a position that counts from the end if it is negative.
fn pick<'a, T>(items: &'a [T], position: &Item) -> Result<&'a T> {
    let position = known(position)?.as_i64();
    let item = items.get(if position < 0 { position + items.len() as i64 } else { position } as usize);
    item.ok_or_else(|| Error::invalid(format!("{position} is out of range for a length of {}", items.len())))
}
