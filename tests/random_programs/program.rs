//! A generated program, as lines of text that can be taken out one by one.

use std::fmt;

use primfuse::ir::{Function, Result, parse};
use primfuse::passes::decompose;

#[derive(Clone, Default)]
pub struct Program {
    /// Of the inputs' elements.
    pub seed: u64,
    /// The value that each symbol is compiled for. Symbol `k` is called `n{k}`, and is at least 2.
    pub hints: Vec<i64>,
    /// Each parameter's name and type.
    pub params: Vec<(String, String)>,
    pub lines: Vec<Line>,
    pub results: Vec<String>,
}

#[derive(Clone)]
pub struct Line {
    pub name: String,
    /// An aten call, in which `$` stands for each of `operands` in turn.
    pub call: String,
    pub operands: Vec<String>,
    /// Whether every way to compile it gives the same bits, given the same operands.
    pub is_exact: bool,
}

impl Program {
    /// The prims of the program, returning `results`.
    pub fn decomposed(&self, results: &[String]) -> Result<Function> {
        let text = Self { results: results.to_vec(), ..self.clone() }.to_string();
        decompose(parse(&text, "random.mlir")?.main()?, &Default::default())
    }

    /// Whether the value `name` has only one right answer.
    pub fn is_exact(&self, name: &str) -> bool {
        let mut inexact = Vec::new();
        for line in &self.lines {
            if !line.is_exact || line.operands.iter().any(|operand| inexact.contains(&operand.as_str())) {
                inexact.push(&line.name);
            }
        }
        !inexact.contains(&name)
    }

    /// A program that still `fails`, from which nothing more can be removed.
    pub fn shrink(mut self, fails: impl Fn(&Self) -> bool) -> Self {
        while let Some(smaller) = self.reductions().into_iter().find(&fails) {
            self = smaller;
        }
        self
    }

    fn reductions(&self) -> Vec<Self> {
        let mut reductions = Vec::new();
        let mut add = |change: &dyn Fn(&mut Self)| {
            let mut smaller = self.clone();
            change(&mut smaller);
            reductions.push(smaller);
        };
        for at in 0..self.results.len() {
            add(&|program| drop(program.results.remove(at)));
        }
        for (at, line) in self.lines.iter().enumerate().rev() {
            let substitutes = if self.uses(&line.name) { &line.operands[..] } else { std::slice::from_ref(&line.name) };
            for substitute in substitutes {
                add(&|program| {
                    program.lines.remove(at);
                    let uses = program.lines.iter_mut().flat_map(|line| &mut line.operands).chain(&mut program.results);
                    uses.filter(|used| **used == line.name).for_each(|used| used.clone_from(substitute));
                });
            }
        }
        for at in (0..self.params.len()).filter(|&at| !self.uses(&self.params[at].0)) {
            add(&|program| drop(program.params.remove(at)));
        }
        reductions
    }

    pub fn uses(&self, name: &String) -> bool {
        self.results.contains(name) || self.lines.iter().any(|line| line.operands.contains(name))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let symbols: Vec<String> = (0..).zip(&self.hints).map(|(k, hint)| format!("n{k} = {hint} from 2")).collect();
        let params: Vec<String> = self.params.iter().map(|(name, ty)| format!("{name}: {ty}")).collect();
        writeln!(f, "func @main[{}]({}) {{", symbols.join(", "), params.join(", "))?;
        for line in &self.lines {
            let call = line.operands.iter().fold(line.call.clone(), |call, operand| call.replacen('$', operand, 1));
            writeln!(f, "  {} = aten.{call}", line.name)?;
        }
        writeln!(f, "  return {}\n}}", self.results.join(", "))
    }
}
