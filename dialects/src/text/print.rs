//! The printer. Values are numbered in order, so equal functions print alike.

use std::fmt::{self, Write};

use crate::{Attr, Block, Function, FunctionKind, Module, Op, OpKind, Stage, Value};

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.functions.iter().map(Function::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut printer = Printer { function: self, names: vec![None; self.types.len()], numbered: 0, out: f };
        printer.function()
    }
}

struct Printer<'a, W> {
    function: &'a Function,
    names: Vec<Option<String>>,
    numbered: usize,
    out: W,
}

fn join(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

impl<W: Write> Printer<'_, W> {
    fn function(&mut self) -> fmt::Result {
        let function = self.function;
        let mut taken = rustc_hash::FxHashSet::default();
        for (param, name) in function.body.params.iter().zip(&function.param_names) {
            let spellable =
                name.chars().all(super::cursor::is_name_char) && name.starts_with(|c: char| !c.is_ascii_digit());
            if spellable && taken.insert(name) {
                self.names[param.index()] = Some(format!("%{name}"));
            }
        }
        let (keyword, attrs) = match &function.kind {
            FunctionKind::Program => ("func", String::new()),
            FunctionKind::Group { parallel, reduced, remaining, stage } => {
                let remaining: String = remaining.iter().map(|left| format!(", remaining = {left}")).collect();
                let stage = if *stage == Stage::Fused { String::new() } else { format!(", stage = {stage}") };
                ("group", format!(" domain(parallel = {parallel:?}, reduced = {reduced:?}{remaining}{stage})"))
            }
            FunctionKind::Kernel { blocks, threads, cluster } => {
                ("kernel", format!(" grid(blocks = {blocks}, threads = {threads}, cluster = {cluster})"))
            }
        };
        write!(self.out, "{keyword} @{}", function.name)?;
        if !function.sizes.symbols.is_empty() {
            let declarations = function.sizes.symbols.iter().map(|(symbol, hint)| match symbol.min {
                Some(0) => format!("{} = {hint}", symbol.name),
                Some(min) => format!("{} = {hint} from {min}", symbol.name),
                None => format!("{} = {hint} signed", symbol.name),
            });
            write!(self.out, "[{}]", join(declarations))?;
        }
        let params = self.declare(&function.body.params);
        write!(self.out, "({params}){attrs}")?;
        if !function.sizes.guards.is_empty() {
            write!(self.out, " guards{:?}", function.sizes.guards)?;
        }
        self.block(&function.body, "return", 0)?;
        writeln!(self.out)
    }

    fn block(&mut self, block: &Block, terminator: &str, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        writeln!(self.out, " {{")?;
        for op in &block.ops {
            crate::interrupt::checkpoint();
            write!(self.out, "{indent}  ")?;
            self.op(op, depth + 1)?;
        }
        if !block.results.is_empty() {
            let results = join(block.results.iter().map(|&result| self.name(result)));
            writeln!(self.out, "{indent}  {terminator} {results}")?;
        }
        write!(self.out, "{indent}}}")
    }

    fn op(&mut self, op: &Op, depth: usize) -> fmt::Result {
        if !op.results.is_empty() {
            let results = join(op.results.iter().map(|&result| self.name(result)));
            write!(self.out, "{results} = ")?;
        }
        let operands: Vec<String> = op.operands.iter().map(|&operand| self.name(operand)).collect();
        let spell = |attr: &Attr| attr.spell(&|position| operands.get(position).cloned().unwrap_or_default());
        let positional = match &op.kind {
            OpKind::Aten(call) => call.args.iter().map(spell).collect(),
            _ => operands.clone(),
        };
        let named = op.kind.attrs().into_iter().map(|(name, attr)| format!("{name} = {}", spell(&attr)));
        write!(self.out, "{}({})", op.kind.name(), join(positional.into_iter().chain(named)))?;
        if let OpKind::Aten(call) = &op.kind
            && let Some(effects) = &call.effects
        {
            write!(self.out, " {effects}")?;
        }
        if !op.results.is_empty() {
            write!(self.out, " : {}", join(op.results.iter().map(|&result| self.function.ty(result).to_string())))?;
        }
        for region in &op.regions {
            let params = self.declare(&region.params);
            write!(self.out, " ({params})")?;
            self.block(region, "yield", depth)?;
        }
        writeln!(self.out)
    }

    fn declare(&mut self, params: &[Value]) -> String {
        join(params.iter().map(|&param| format!("{}: {}", self.name(param), self.function.ty(param))))
    }

    fn name(&mut self, value: Value) -> String {
        let number = || {
            self.numbered += 1;
            format!("%{}", self.numbered - 1)
        };
        self.names[value.index()].get_or_insert_with(number).clone()
    }
}
