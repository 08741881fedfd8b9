//! From TorchScript IR text to an aten function.
//!
//! Tensors become values and everything else becomes a constant argument. Calls keep no overload: the refs tell those
//! apart by their arguments. The types that the text gives for results are a last resort, because their strides are
//! often false and their shapes hold only for the inputs that were traced.

mod constant;
mod fold;
mod item;
mod syntax;

use std::rc::Rc;

use primfuse_dialects::{
    Attr, Builder, Call, DType, Device, Error, Function, FunctionKind, Module, Prim, Result, Scalar, TensorType, Type,
    Val, ensure,
};
use rustc_hash::FxHashMap;
pub use syntax::is_torchscript;

use self::item::Item;
use self::syntax::{Annotation, Declaration, Name, Node};
use crate::decompose::infer;

/// The ops that take Python's numbers where their schema says tensor. A trace shows such a number as a 0-d constant,
/// but it promotes as a number does.
const TAKE_NUMBERS: [&str; 9] =
    ["add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "floor_divide"];

/// Reads either the project's own text or TorchScript IR. `file` names it in errors.
pub fn read(text: &str, file: &str) -> Result<Module> {
    if is_torchscript(text) {
        import_torchscript(text, file, None).map(Module::from)
    } else {
        primfuse_dialects::parse(text, file)
    }
}

/// Reads a graph as `str(graph)` prints it. `file` names it in errors.
///
/// `examples` take the place of the types that the text gives for the inputs: a tensor type for each tensor, and a
/// constant `size` for each `int`, all in constant sizes. A module's `self` is not an input. Tuples and lists among
/// the inputs and outputs are flattened.
pub fn import_torchscript(text: &str, file: &str, examples: Option<&[Type]>) -> Result<Function> {
    let arena = bumpalo::Bump::new();
    let graph = syntax::parse(text, file, &arena)?;
    let builder =
        Builder::new(&Function { location: graph.location.clone(), ..Function::new("main", FunctionKind::Program) });
    let mut importer = Importer {
        builder: &builder,
        items: FxHashMap::default(),
        unpacked: FxHashMap::default(),
        examples,
        is_as_traced: true,
    };
    for node in graph.nodes.iter().filter(|node| node.name == "ListUnpack") {
        importer.unpacked.extend(node.inputs.first().map(|list| (list.text, &node.results[..])));
    }
    for Declaration { name, annotation } in &graph.inputs {
        let item = importer.input(name.text, annotation).map_err(|error| error.at(&name.location))?;
        importer.define(name, item)?;
    }
    if importer.examples.is_some_and(|unused| !unused.is_empty()) {
        return Err(Error::invalid("there are more example inputs than the graph has inputs").at(&graph.location));
    }
    for node in &graph.nodes {
        builder.set_location(&node.location);
        importer.node(node).map_err(|error| error.at(&node.location))?;
    }
    let mut results = Vec::new();
    for name in &graph.outputs {
        builder.set_location(&name.location);
        importer.output(importer.lookup(name)?, &mut results).map_err(|error| error.at(&name.location))?;
    }
    let module = Module::from(builder.finish(&results)?);
    primfuse_dialects::verify(&module)?;
    module.main().cloned()
}

struct Importer<'b, 't> {
    builder: &'b Builder,
    items: FxHashMap<&'t str, Item<'b>>,
    /// What `prim::ListUnpack` makes of each list that it is given.
    unpacked: FxHashMap<&'t str, &'t [Declaration<'t>]>,
    /// Those that no input has taken yet.
    examples: Option<&'t [Type]>,
    /// Whether the inputs have the shapes that the text's other types were recorded with.
    is_as_traced: bool,
}

impl<'b, 't> Importer<'b, 't> {
    fn input(&mut self, name: &str, annotation: &Annotation) -> Result<Item<'b>> {
        let annotated = match annotation {
            Annotation::Tensor(ty) => ty.as_ref(),
            Annotation::Other("int") => None,
            Annotation::Other(class) if class.starts_with("__torch__") => return Ok(uses_module_state().into()),
            Annotation::Tuple(parts) => {
                let parts = parts.iter().enumerate().map(|(at, part)| self.input(&format!("{name}.{at}"), part));
                return Item::list(parts.collect::<Result<Vec<_>>>()?);
            }
            _ => {
                return Err(Error::unsupported(format!(
                    "%{name} must be a tensor of a supported dtype, an int or a tuple"
                )));
            }
        };
        let example = self
            .examples
            .as_mut()
            .map(|examples| examples.split_off_first())
            .map(|example| example.ok_or_else(|| Error::invalid(format!("there is no example input for %{name}"))));
        let ty = match (example.transpose()?, annotation) {
            (Some(Type::Tensor(ty)), Annotation::Tensor(_)) if ty.layout.is_none() => ty.contiguous(),
            (Some(Type::Tensor(ty)), Annotation::Tensor(_)) => (**ty).clone(),
            (Some(Type::Size(size)), Annotation::Other(_)) => {
                self.builder.param(name, Type::Size(size.clone()));
                return Ok(Item::Constant(Attr::Int(size.clone())));
            }
            (Some(example), _) => {
                return Err(Error::invalid(format!("{example} is the wrong kind of example for %{name}")));
            }
            (None, _) => annotated.cloned().ok_or_else(|| {
                let advice = "annotate it as in `Float(3, 4)`, print a traced graph, or supply example inputs";
                Error::invalid(format!("the shape of the input %{name} is not known: {advice}"))
            })?,
        };
        let strides = ty.layout.as_ref().map_or(0, |layout| layout.strides.len());
        ensure!(strides == ty.rank(), "%{name} needs one stride for each dimension");
        self.is_as_traced &= annotated.is_none_or(|traced| traced.contiguous() == ty.contiguous());
        Ok(Item::Tensor(self.builder.param(name, ty.clone()), Some(ty.into())))
    }

    fn node(&mut self, node: &'t Node<'t>) -> Result<()> {
        let args = node.inputs.iter().map(|name| self.lookup(name).cloned()).collect::<Result<Vec<_>>>()?;
        let items = match (node.namespace, node.name, &args[..], &node.results[..]) {
            ("prim", "Constant", [], [result]) => vec![self.constant(node, &result.annotation)?],
            ("prim", "GetAttr", ..) => vec![uses_module_state().at(&node.location).into()],
            ("prim", "CallMethod" | "CallFunction", ..) => {
                return Err(Error::unsupported("the graph calls another: print its `inlined_graph` instead"));
            }
            ("prim", "ListConstruct" | "TupleConstruct", ..) => vec![Item::list(args)?],
            ("prim", "DictConstruct", ..) => vec![Item::list(args.into_iter().skip(1).step_by(2))?],
            ("prim", "ListUnpack" | "TupleUnpack", [Item::List(items)], _) => items.to_vec(),
            _ => self.operator(node, &args)?,
        };
        ensure!(items.len() == node.results.len(), "the node gives {} values, not {}", items.len(), node.results.len());
        node.results.iter().zip(items).try_for_each(|(result, item)| self.define(&result.name, item))
    }

    fn constant(&self, node: &Node, annotation: &Annotation) -> Result<Item<'b>> {
        let item = match (node.attribute("value"), annotation) {
            (None, _) => Ok(Item::Constant(Attr::None)),
            (Some(text), Annotation::Tensor(Some(ty))) => self.constant_tensor(ty, text),
            (Some(text), _) => constant::host_value(annotation, text),
        };
        match item {
            Err(error @ Error::Unsupported(..)) => Ok(error.at(&node.location).into()),
            item => item,
        }
    }

    fn constant_tensor(&self, ty: &TensorType, text: &str) -> Result<Item<'b>> {
        let elements = constant::elements(ty, text)?;
        let shape = Attr::List(ty.shape.iter().cloned().map(Attr::Int).collect());
        let val = match &elements[..] {
            [value] if ty.rank() == 0 && ty.device == Device::Cpu => return Ok(Item::Number(value.clone(), ty.dtype)),
            [] => self.full(shape, &Scalar::Int(0).into(), ty.dtype, ty.device),
            [value] => self.full(shape, value, ty.dtype, ty.device),
            _ => {
                let parts: Vec<Val> = elements
                    .iter()
                    .map(|value| self.full(Attr::List(Vec::new()), value, ty.dtype, ty.device))
                    .collect();
                let stacked =
                    self.emit("aten.stack", vec![Attr::List((0..parts.len()).map(Attr::Operand).collect())], &parts);
                self.emit("aten.reshape", vec![Attr::Operand(0), shape], &[stacked])
            }
        };
        Ok(Item::Tensor(val, Some(ty.contiguous().into())))
    }

    fn operator(&self, node: &Node, args: &[Item<'b>]) -> Result<Vec<Item<'b>>> {
        if let Some(Item::Unusable(error)) = args.iter().find(|arg| matches!(arg, Item::Unusable(_))) {
            return Err((**error).clone());
        }
        let is_builtin = matches!(node.namespace, "aten" | "prim");
        if is_builtin && let Some(item) = fold::fold(node.name, args)? {
            return Ok(vec![item]);
        }
        let refusal = || Error::unsupported(format!("`{}::{}` is not supported here", node.namespace, node.name));
        let gives_list = matches!(node.results[..], [Declaration { annotation: Annotation::List(_), .. }]);
        let declared =
            if gives_list { self.unpacked.get(node.results[0].name.text).copied() } else { Some(&node.results[..]) };
        let annotated = |result: &Declaration| match &result.annotation {
            Annotation::Tensor(ty) => Ok(ty.as_ref().filter(|_| self.is_as_traced).map(TensorType::contiguous)),
            _ => Err(refusal()),
        };
        let annotated =
            declared.map(|results| results.iter().map(annotated).collect::<Result<Vec<_>>>()).transpose()?;
        if node.namespace == "prim" {
            return Err(refusal());
        }

        let (call, operands) = self.call(node, args)?;
        let known: Option<Vec<&TensorType>> = operands.iter().map(|(_, ty)| ty.as_deref()).collect();
        let inferred = known.and_then(|types| infer(&call, &types).ok());
        // Each result's type in the function, and what is known of it.
        let types: Vec<(Type, Option<TensorType>)> = match inferred {
            Some(types) => types.iter().map(|ty| (Type::Unknown, ty.as_tensor().map(|ty| (**ty).clone()))).collect(),
            None => annotated
                .ok_or_else(refusal)?
                .into_iter()
                .map(|ty| (ty.clone().map_or(Type::Unknown, Type::from), ty))
                .collect(),
        };
        let vals: Vec<Val> = operands.iter().map(|&(val, _)| val).collect();
        let results = self.builder.op_with(call, &vals, types.iter().map(|(ty, _)| ty.clone()).collect(), Vec::new());
        let items = results.into_iter().zip(types).map(|(val, (_, ty))| Item::Tensor(val, ty.map(Rc::new)));
        Ok(if gives_list { vec![Item::list(items)?] } else { items.collect() })
    }

    fn call(&self, node: &Node, args: &[Item<'b>]) -> Result<(Call, Vec<Operand<'b>>)> {
        let takes_numbers = node.namespace == "aten" && TAKE_NUMBERS.contains(&node.name.trim_end_matches('_'));
        let mut operands = Vec::new();
        let attrs = args.iter().enumerate().map(|(position, arg)| match (arg, args) {
            (Item::Number(value, DType::Bool | DType::I64 | DType::F64 | DType::C128), [first, second, ..])
                if takes_numbers && matches!((position, first, second), (1, Item::Tensor(..), _)) =>
            {
                Ok(value.clone())
            }
            _ => self.argument(arg, &mut operands),
        });
        let mut args: Vec<Attr> = attrs.collect::<Result<_>>()?;
        // A shape is always a list here, so a lone number is a dtype.
        if let ("aten", "view", [_, argument]) = (node.namespace, node.name, &mut args[..])
            && let Attr::Int(code) = argument
        {
            let dtype = code.as_const().and_then(DType::from_c10);
            *argument = dtype.ok_or_else(|| Error::unsupported("the view has an unknown dtype"))?.into();
        }
        let namespace = if node.namespace == "prims" { "torch_prims" } else { node.namespace };
        Ok((Call::new(format!("{namespace}.{}", node.name), args, Vec::new()), operands))
    }

    fn argument(&self, item: &Item<'b>, operands: &mut Vec<Operand<'b>>) -> Result<Attr> {
        operands.push(match *item {
            Item::Tensor(val, ref ty) => (val, ty.clone()),
            Item::Number(ref value, dtype) => {
                let ty = TensorType::new(dtype, [], Device::Cpu).contiguous();
                (self.full(Attr::List(Vec::new()), value, dtype, Device::Cpu), Some(ty.into()))
            }
            Item::Constant(ref attr) => return Ok(attr.clone()),
            Item::List(ref items) => {
                return items.iter().map(|item| self.argument(item, operands)).collect::<Result<_>>().map(Attr::List);
            }
            Item::Unusable(ref error) => return Err((**error).clone()),
        });
        Ok(Attr::Operand(operands.len() - 1))
    }

    fn output(&self, item: &Item<'b>, results: &mut Vec<Val<'b>>) -> Result<()> {
        match item {
            Item::List(items) => return items.iter().try_for_each(|item| self.output(item, results)),
            Item::Constant(Attr::Int(size)) => {
                results.push(self.builder.op(Prim::Size { value: size.clone() }, &[], Type::Size(size.clone())));
            }
            Item::Constant(Attr::None) => {}
            Item::Constant(other) => {
                return Err(Error::unsupported(format!("a graph returns tensors and ints, not {other}")));
            }
            _ => {
                let mut operands = Vec::new();
                self.argument(item, &mut operands)?;
                results.extend(operands.into_iter().map(|(val, _)| val));
            }
        }
        Ok(())
    }

    fn full(&self, shape: Attr, value: &Attr, dtype: DType, device: Device) -> Val<'b> {
        let keywords = vec![("dtype".into(), dtype.into()), ("device".into(), Attr::Device(device))];
        self.builder.op(Call::new("aten.full", vec![shape, value.clone()], keywords), &[], Type::Unknown)
    }

    fn emit(&self, name: &str, args: Vec<Attr>, operands: &[Val]) -> Val<'b> {
        self.builder.op(Call::new(name, args, Vec::new()), operands, Type::Unknown)
    }

    fn lookup(&self, name: &Name) -> Result<&Item<'b>> {
        self.items
            .get(name.text)
            .ok_or_else(|| Error::Syntax(name.location.clone(), format!("%{} is not defined", name.text)))
    }

    fn define(&mut self, name: &Name<'t>, item: Item<'b>) -> Result<()> {
        match self.items.insert(name.text, item) {
            Some(_) => Err(Error::Syntax(name.location.clone(), format!("%{} is defined twice", name.text))),
            None => Ok(()),
        }
    }
}

/// A tensor that a call is given, and its type if that is known.
type Operand<'b> = (Val<'b>, Option<Rc<TensorType>>);

fn uses_module_state() -> Error {
    Error::unsupported(
        "the graph reads a module's state, which its text does not hold: trace a function of the weights",
    )
}
