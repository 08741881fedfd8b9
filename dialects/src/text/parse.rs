//! The parser of functions, ops and attributes.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use crate::ops::take_field;
use crate::{
    Attr, Block, Effects, Error, Function, FunctionKind, Layout, Module, Op, OpKind, Prim, Result, Scalar, Symbol,
};
use crate::{DType, Stage, Type, Value, limits, verify};

/// Reads and verifies a module. `file` names it in errors.
pub fn parse(text: &str, file: &str) -> Result<Module> {
    let function = Function::new("", FunctionKind::Program);
    let (values, symbols) = Default::default();
    let mut parser = Parser { cursor: Cursor::new(text, file, &["//"])?, function, values, symbols };
    let mut module = Module::default();
    while module.functions.is_empty() || !parser.cursor.rest().is_empty() {
        module.functions.push(parser.function()?);
    }
    verify(&module)?;
    Ok(module)
}

pub(super) struct Parser<'t> {
    pub cursor: Cursor<'t>,
    pub function: Function,
    values: FxHashMap<&'t str, Value>,
    pub symbols: FxHashMap<&'t str, Symbol>,
}

#[derive(Default)]
struct Arguments {
    operands: Vec<Value>,
    positional: Vec<Attr>,
    named: Vec<(String, Attr)>,
}

impl<'t> AsMut<Cursor<'t>> for Parser<'t> {
    fn as_mut(&mut self) -> &mut Cursor<'t> {
        &mut self.cursor
    }
}

impl<'t> Parser<'t> {
    pub fn list<T>(&mut self, open: &str, close: &str, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        Cursor::list(self, open, close, item)
    }

    fn one_or_more<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.cursor.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn function(&mut self) -> Result<Function> {
        let location = self.cursor.location();
        let keyword = ["func", "group", "kernel"].into_iter().find(|keyword| self.cursor.eat(keyword));
        let keyword = keyword.ok_or_else(|| self.cursor.expected("`func`, `group` or `kernel`"))?;
        self.cursor.expect("@")?;
        self.function.name = self.cursor.name("a function name")?.into();
        (self.values, self.symbols) = Default::default();
        if self.cursor.rest().starts_with('[') {
            self.list("[", "]", Self::declare_symbol)?;
        }
        let (names, params): (Vec<&str>, _) = self.list("(", ")", Self::param)?.into_iter().unzip();
        self.function.param_names = names.into_iter().map(String::from).collect();
        self.function.kind = self.function_kind(keyword).map_err(|error| error.at(&location))?;
        if self.cursor.eat("guards") {
            self.function.sizes.guards = self.list("[", "]", Self::expr)?;
        }
        self.function.body = self.block(params, "return")?;
        self.function.location = location;
        Ok(std::mem::replace(&mut self.function, Function::new("", FunctionKind::Program)))
    }

    fn function_kind(&mut self, keyword: &str) -> Result<FunctionKind> {
        if keyword == "func" {
            return Ok(FunctionKind::Program);
        }
        self.cursor.expect(if keyword == "group" { "domain" } else { "grid" })?;
        let attrs = &mut self.arguments()?.named;
        Ok(if keyword == "group" {
            let (parallel, reduced) = (take_field(attrs, "parallel")?, take_field(attrs, "reduced")?);
            let stage = take_field::<Option<Stage>>(attrs, "stage")?.unwrap_or(Stage::Fused);
            FunctionKind::Group { parallel, reduced, remaining: take_field(attrs, "remaining")?, stage }
        } else {
            let (blocks, threads) = (take_field(attrs, "blocks")?, take_field(attrs, "threads")?);
            FunctionKind::Kernel { blocks, threads, cluster: take_field(attrs, "cluster")? }
        })
    }

    fn declare_symbol(&mut self) -> Result<()> {
        if self.symbols.contains_key(self.cursor.peek_name()) {
            return Err(self.cursor.error("this size is declared twice"));
        } else if is_reserved(self.cursor.peek_name()) {
            return Err(self.cursor.expected("a name that is not a number, an index or a word of the IR"));
        }
        let name = self.cursor.name("the name of a size")?;
        self.cursor.expect("=")?;
        let hint = self.cursor.integer()?;
        let min = if self.cursor.eat("from") {
            Some(self.cursor.integer()?)
        } else {
            (!self.cursor.eat("signed")).then_some(0)
        };
        self.symbols.insert(name, Symbol::new(name, min));
        self.function.sizes.symbols.push((Symbol::new(name, min), hint));
        Ok(())
    }

    fn param(&mut self) -> Result<(&'t str, Value)> {
        let name = self.new_name()?;
        self.cursor.expect(":")?;
        let ty = match self.ty()? {
            Type::Tensor(tensor) if tensor.layout.is_none() => {
                tensor.with_layout(Layout::contiguous(&tensor.shape)).into()
            }
            ty => ty,
        };
        Ok((name, self.define(name, ty)))
    }

    fn new_name(&mut self) -> Result<&'t str> {
        let location = self.cursor.location();
        self.cursor.expect("%")?;
        let name = self.cursor.name("the name of a value")?;
        if self.values.contains_key(name) {
            Err(Error::Syntax(location, format!("%{name} is defined twice")))
        } else {
            Ok(name)
        }
    }

    fn define(&mut self, name: &'t str, ty: Type) -> Value {
        let value = self.function.new_value(ty);
        self.values.insert(name, value);
        value
    }

    fn value(&mut self) -> Result<Value> {
        let location = self.cursor.location();
        self.cursor.expect("%")?;
        let name = self.cursor.name("the name of a value")?;
        self.values.get(name).copied().ok_or_else(|| Error::Syntax(location, format!("%{name} is not defined")))
    }

    fn block(&mut self, params: Vec<Value>, terminator: &str) -> Result<Block> {
        self.cursor.expect("{")?;
        self.cursor.enter()?;
        let mut block = Block { params, ..Block::default() };
        while !self.cursor.rest().starts_with('}') {
            if self.cursor.eat(terminator) {
                if self.cursor.rest().starts_with('%') {
                    block.results = self.one_or_more(Self::value)?;
                }
                break;
            }
            limits::check_ops(block.ops.len() + 1).map_err(|error| error.at(&self.cursor.location()))?;
            block.ops.push(self.op()?);
        }
        self.cursor.leave();
        self.cursor.expect("}")?;
        Ok(block)
    }

    fn op(&mut self) -> Result<Op> {
        let mut names = Vec::new();
        if self.cursor.rest().starts_with('%') {
            names = self.one_or_more(Self::new_name)?;
            self.cursor.expect("=")?;
        }
        let location = self.cursor.location();
        let name = self.cursor.name("an op")?;
        let Arguments { operands, positional, named } = self.arguments()?;
        let in_group = matches!(self.function.kind, FunctionKind::Group { .. });
        let mut kind = OpKind::from_text(name, positional, named, in_group).map_err(|error| error.at(&location))?;
        if let OpKind::Aten(call) = &mut kind
            && self.cursor.peek_name() == "effects"
        {
            Arc::make_mut(call).effects = Some(self.effects()?);
        }
        let types = if self.cursor.eat(":") { self.one_or_more(Self::ty)? } else { vec![Type::Unknown; names.len()] };
        if types.len() != names.len() {
            return Err(Error::Syntax(location, format!("{} results have {} types", names.len(), types.len())));
        }
        if let (OpKind::Prim(Prim::Constant { value }), Some(dtype)) = (&mut kind, types.first().and_then(Type::dtype))
        {
            *value = value.cast(dtype);
        }
        let mut regions = Vec::new();
        while self.cursor.rest().starts_with('(') {
            let params = self.list("(", ")", |parser| Ok(parser.param()?.1))?;
            regions.push(self.block(params, "yield")?);
        }
        let results = names.into_iter().zip(types).map(|(name, ty)| self.define(name, ty)).collect();
        Ok(Op { kind, operands: operands.into(), results, regions, location })
    }

    fn effects(&mut self) -> Result<Effects> {
        let location = self.cursor.location();
        self.cursor.expect("effects")?;
        let Arguments { positional, named, .. } = self.arguments()?;
        if !positional.is_empty() {
            return Err(Error::Syntax(location, "the effects of a call need names".into()));
        }
        Effects::from_text(named).map_err(|error| error.at(&location))
    }

    fn arguments(&mut self) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        self.list("(", ")", |parser| {
            let name = parser.cursor.peek_name();
            if !name.is_empty() && parser.cursor.rest()[name.len()..].trim_start().starts_with('=') {
                parser.cursor.advance(name.len());
                parser.cursor.expect("=")?;
                arguments.named.push((name.into(), parser.attr(&mut arguments.operands)?));
            } else if arguments.named.is_empty() {
                arguments.positional.push(parser.attr(&mut arguments.operands)?);
            } else {
                return Err(parser.cursor.expected("a named argument"));
            }
            Ok(())
        })?;
        Ok(arguments)
    }

    fn attr(&mut self, operands: &mut Vec<Value>) -> Result<Attr> {
        let (rest, word) = (self.cursor.rest(), self.cursor.peek_name());
        if let Some(float) = self.float() {
            return Ok(Attr::Float(Scalar::Float(float)));
        }
        Ok(match (rest.chars().next(), word) {
            (Some('%'), _) => {
                operands.push(self.value()?);
                Attr::Operand(operands.len() - 1)
            }
            (Some('['), _) => Attr::List(self.list("[", "]", |parser| parser.attr(operands))?),
            (Some('"'), _) => Attr::Str(self.string()?),
            (Some('@'), _) => {
                self.cursor.expect("@")?;
                Attr::Word(format!("@{}", self.cursor.name("a function name")?))
            }
            (_, "complex") if rest[word.len()..].starts_with('(') => {
                self.cursor.advance(word.len());
                let part = |parser: &mut Self| parser.float().ok_or_else(|| parser.cursor.expected("a float"));
                match self.list("(", ")", part)?[..] {
                    [real, imaginary] => Attr::Complex([real.into(), imaginary.into()].into()),
                    _ => return Err(self.cursor.error("a complex number has two parts")),
                }
            }
            (_, "cpu" | "cuda") => Attr::Device(self.device()?),
            (Some(first), _)
                if first.is_alphabetic()
                    && !self.symbols.contains_key(word)
                    && !rest[word.len()..].starts_with(['(', '[']) =>
            {
                match self.cursor.advance(word.len()) {
                    "none" => Attr::None,
                    "true" => Attr::Bool(true),
                    "false" => Attr::Bool(false),
                    _ => Attr::Word(word.into()),
                }
            }
            _ => Attr::Int(self.expr()?),
        })
    }

    /// Takes a number if it has a point or an exponent, or is `inf` or `nan`.
    fn float(&mut self) -> Option<f64> {
        let rest = self.cursor.rest();
        let token =
            &rest[..rest.find(|c: char| !(c.is_ascii_alphanumeric() || "+-._".contains(c))).unwrap_or(rest.len())];
        let value = token.parse().ok().filter(|_| token.contains(['.', 'e', 'E', 'n']))?;
        self.cursor.advance(token.len());
        Some(value)
    }

    fn string(&mut self) -> Result<String> {
        let mut text = String::new();
        let mut chars = self.cursor.rest().char_indices().skip(1);
        while let Some((position, c)) = chars.next() {
            match c {
                '"' => {
                    self.cursor.advance(position + 1);
                    return Ok(text);
                }
                '\n' => break,
                '\\' => text.extend(chars.next().map(|(_, escaped)| if escaped == 'n' { '\n' } else { escaped })),
                _ => text.push(c),
            }
        }
        Err(self.cursor.error("this string does not end"))
    }
}

/// Whether a symbol of this name could be read as something else.
fn is_reserved(name: &str) -> bool {
    let is_index = name.strip_prefix(['i', 'v']).is_some_and(|id| id.parse::<usize>().is_ok());
    matches!(name, "none" | "true" | "false" | "cpu" | "cuda" | "div" | "mod" | "min" | "max")
        || !name.starts_with(char::is_alphabetic)
        || is_index
        || name.parse::<f64>().is_ok()
        || DType::from_name(name).is_some()
}
