//! The text that PyTorch prints for a `torch.Graph`.

use bumpalo::Bump;
use bumpalo::collections::Vec as TreeVec;
use primfuse_dialects::{Cursor, DType, Device, Error, Expr, Layout, Location, Result, TensorType, limits};

/// PyTorch writes source positions after `#`. The other kind is what test files use.
const COMMENTS: &[&str] = &["#", "//"];

const DTYPES: [(&str, DType); 18] = [
    ("Bool", DType::Bool),
    ("Byte", DType::U8),
    ("Char", DType::I8),
    ("Short", DType::I16),
    ("Int", DType::I32),
    ("Long", DType::I64),
    ("Half", DType::F16),
    ("BFloat16", DType::BF16),
    ("Float", DType::F32),
    ("Double", DType::F64),
    ("ComplexFloat", DType::C64),
    ("ComplexDouble", DType::C128),
    ("UInt16", DType::U16),
    ("UInt32", DType::U32),
    ("UInt64", DType::U64),
    ("Float8_e4m3fn", DType::F8E4M3FN),
    ("Float8_e5m2", DType::F8E5M2),
    ("Float8_e8m0fnu", DType::F8E8M0FNU),
];

pub(super) struct Graph<'t> {
    pub inputs: Vec<Declaration<'t>>,
    pub nodes: Vec<Node<'t>>,
    pub outputs: Vec<Name<'t>>,
    pub location: Location,
}

pub(super) struct Name<'t> {
    pub text: &'t str,
    pub location: Location,
}

pub(super) struct Declaration<'t> {
    pub name: Name<'t>,
    pub annotation: Annotation<'t>,
}

/// A type, as far as the text gives it.
pub(super) enum Annotation<'t> {
    /// A tensor, with its type if that is complete.
    Tensor(Option<TensorType>),
    Tuple(Vec<Annotation<'t>>),
    List(Box<Annotation<'t>>),
    /// Such as `int`, `Device` or a module's class.
    Other(&'t str),
}

pub(super) struct Node<'t> {
    pub results: TreeVec<'t, Declaration<'t>>,
    pub namespace: &'t str,
    pub name: &'t str,
    /// Each attribute's name, and the text of its value.
    pub attributes: Vec<(&'t str, &'t str)>,
    pub inputs: TreeVec<'t, Name<'t>>,
    pub location: Location,
}

impl<'t> Node<'t> {
    pub fn attribute(&self, name: &str) -> Option<&'t str> {
        self.attributes.iter().find(|(own, _)| *own == name).map(|&(_, value)| value)
    }
}

/// Whether `text` is TorchScript IR, and not the project's own.
pub fn is_torchscript(text: &str) -> bool {
    Cursor::new(text, "", COMMENTS).is_ok_and(|cursor| cursor.peek_name() == "graph")
}

/// The tree's many short lists go into `arena`.
pub(super) fn parse<'t>(text: &'t str, file: &str, arena: &'t Bump) -> Result<Graph<'t>> {
    let cursor = &mut Cursor::new(text, file, COMMENTS)?;
    let location = cursor.location();
    cursor.expect("graph")?;
    let inputs = Cursor::list(cursor, "(", ")", declaration)?;
    cursor.expect(":")?;
    let mut nodes = Vec::new();
    while !cursor.eat("return") {
        limits::check_ops(nodes.len() + 1).map_err(|error| error.at(&cursor.location()))?;
        nodes.push(node(cursor, arena)?);
    }
    let outputs = Cursor::list(cursor, "(", ")", name)?;
    if !cursor.rest().is_empty() {
        return Err(cursor.expected("the end of the graph"));
    }
    Ok(Graph { inputs, nodes, outputs, location })
}

/// The device that PyTorch spells `text`.
pub(super) fn device(text: &str) -> Result<Device> {
    let device = match text.split_once(':').unwrap_or((text, "0")) {
        ("cpu", _) => Some(Device::Cpu),
        ("cuda", ordinal) => ordinal.parse().ok().map(Device::Cuda),
        _ => None,
    };
    device.ok_or_else(|| Error::unsupported(format!("primfuse runs on `cpu` and `cuda`, not on `{text}`")))
}

fn name<'t>(cursor: &mut Cursor<'t>) -> Result<Name<'t>> {
    let location = cursor.location();
    cursor.expect("%")?;
    Ok(Name { text: cursor.name("the name of a value")?, location })
}

fn declaration<'t>(cursor: &mut Cursor<'t>) -> Result<Declaration<'t>> {
    let name = name(cursor)?;
    let annotation = if cursor.eat(":") { annotation(cursor)? } else { Annotation::Tensor(None) };
    Ok(Declaration { name, annotation })
}

fn node<'t>(cursor: &mut Cursor<'t>, arena: &'t Bump) -> Result<Node<'t>> {
    let (mut results, mut inputs) = (TreeVec::with_capacity_in(1, arena), TreeVec::new_in(arena));
    while !cursor.eat("=") {
        if results.is_empty() && !cursor.rest().starts_with('%') {
            return Err(cursor.expected("a node or `return`"));
        } else if !results.is_empty() && !cursor.eat(",") {
            return Err(cursor.expected("`,` or `=`"));
        }
        results.push(declaration(cursor)?);
    }
    let location = cursor.location();
    if cursor.rest().starts_with('^') {
        return Err(Error::unsupported("the graph calls Python, which its text does not hold").at(&location));
    }
    let namespace = cursor.name("an operator")?;
    cursor.expect("::")?;
    let operator = cursor.name("an operator")?;
    let attributes =
        if cursor.rest().starts_with('[') { Cursor::list(cursor, "[", "]", attribute)? } else { Vec::new() };
    Cursor::list(cursor, "(", ")", |cursor| name(cursor).map(|input| inputs.push(input)))?;
    if cursor.eat(",") {
        if cursor.peek_name() != "scope" {
            return Err(cursor.expected("`scope`"));
        }
        cursor.advance(cursor.rest().find(['\n', '\r']).unwrap_or(cursor.rest().len()));
    }
    if cursor.peek_name() == "block0" {
        let advice = "trace the function with `torch.jit.trace`, or use `torch.where`";
        return Err(Error::unsupported(format!("`{namespace}::{operator}` is control flow: {advice}")).at(&location));
    }
    Ok(Node { results, namespace, name: operator, attributes, inputs, location })
}

fn attribute<'t>(cursor: &mut Cursor<'t>) -> Result<(&'t str, &'t str)> {
    let name = cursor.name("the name of an attribute")?;
    cursor.expect("=")?;
    Ok((name, raw_value(cursor)?))
}

/// The text up to the next comma or closing bracket that is not nested or quoted.
fn raw_value<'t>(cursor: &mut Cursor<'t>) -> Result<&'t str> {
    let (mut depth, mut quoted, mut escaped) = (0, false, false);
    for (position, letter) in cursor.rest().char_indices() {
        match letter {
            _ if escaped => escaped = false,
            '\\' if quoted => escaped = true,
            '"' => quoted = !quoted,
            _ if quoted => {}
            '(' | '[' | '{' => depth += 1,
            ',' | ')' | ']' | '}' if depth == 0 => return Ok(cursor.advance(position).trim_end()),
            ')' | ']' | '}' => depth -= 1,
            _ => {}
        }
    }
    Err(cursor.error("this value does not end"))
}

fn annotation<'t>(cursor: &mut Cursor<'t>) -> Result<Annotation<'t>> {
    let mut parsed = if cursor.rest().starts_with('(') {
        Annotation::Tuple(Cursor::list(cursor, "(", ")", annotation)?)
    } else {
        let name = cursor.name("a type")?;
        let dtype = DTYPES.iter().find(|(own, _)| *own == name).map(|&(_, dtype)| dtype);
        match (dtype, cursor.rest().starts_with('(')) {
            (Some(dtype), true) => Annotation::Tensor(tensor(cursor, dtype)?),
            (_, has_arguments) => {
                if has_arguments {
                    Cursor::list(cursor, "(", ")", raw_value)?;
                }
                if name == "Tensor" || dtype.is_some() { Annotation::Tensor(None) } else { Annotation::Other(name) }
            }
        }
    };
    loop {
        if cursor.eat("[]") {
            // Nothing looks inside a list of lists, so its depth is not kept.
            let item = if let Annotation::List(_) = parsed { Annotation::Other("list") } else { parsed };
            parsed = Annotation::List(item.into());
        } else if !cursor.eat("?") {
            return Ok(parsed);
        }
    }
}

/// The part after the dtype: `(3, 4, strides=[4, 1], requires_grad=0, device=cpu)`. `None` if a size is `*`.
fn tensor(cursor: &mut Cursor, dtype: DType) -> Result<Option<TensorType>> {
    let (mut shape, mut strides, mut place) = (Vec::new(), None, Device::Cpu);
    let size = |cursor: &mut Cursor| match cursor.rest().starts_with(|first: char| first.is_ascii_digit()) {
        true => cursor.digits().map(|size| Some(Expr::from(size))),
        false if cursor.rest().starts_with('*') || cursor.peek_name() == "SS" => raw_value(cursor).map(|_| None),
        false => Err(cursor.expected("a size")),
    };
    Cursor::list(cursor, "(", ")", |cursor| {
        let location = cursor.location();
        if cursor.eat("strides") {
            cursor.expect("=")?;
            strides = Cursor::list(cursor, "[", "]", size)?.into_iter().collect();
        } else if matches!(cursor.peek_name(), "device" | "requires_grad") {
            if let ("device", text) = attribute(cursor)? {
                place = device(text).map_err(|error| error.at(&location))?;
            }
        } else {
            shape.push(size(cursor)?);
        }
        Ok(())
    })?;
    let Some(shape) = shape.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
    limits::check_shape(&shape).map_err(|error| error.at(&cursor.location()))?;
    let ty = TensorType::new(dtype, shape, place);
    Ok(Some(strides.map_or_else(|| ty.contiguous(), |strides| ty.with_layout(Layout { strides, offset: Expr::ZERO }))))
}
