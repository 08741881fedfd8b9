//! Writing MLIR text: typed values, and the ops that every part of the lowering uses.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::{self, Display, Write};

use primfuse_dialects::DType;

/// An MLIR scalar or vector type. One lane is a scalar.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ty {
    pub element: Element,
    pub lanes: usize,
}

/// An integer or float by its bits, or a pointer by its address space.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Int(usize),
    Float(usize),
    Pointer(u32),
}

impl Ty {
    pub const I32: Self = Self::int(32, 1);
    pub const I64: Self = Self::int(64, 1);

    pub const fn int(bits: usize, lanes: usize) -> Self {
        Self { element: Element::Int(bits), lanes }
    }

    pub const fn pointer(space: u32) -> Self {
        Self { element: Element::Pointer(space), lanes: 1 }
    }

    /// How `dtype` is held in registers. A 16-bit float is just its bits, which no back end then tries to promote.
    pub fn of(dtype: DType, lanes: usize) -> Self {
        match dtype {
            DType::Bool => Self::int(1, lanes),
            DType::F32 | DType::F64 => Self { element: Element::Float(8 * dtype.size()), lanes },
            _ => Self::int(8 * dtype.size(), lanes),
        }
    }

    /// How this type is held in memory, where a `bool` is a byte.
    pub fn stored(self) -> Self {
        if self.bits() == 1 { Self::int(8, self.lanes) } else { self }
    }

    pub fn with_lanes(self, lanes: usize) -> Self {
        Self { lanes, ..self }
    }

    /// The bits of one lane.
    pub fn bits(self) -> usize {
        match self.element {
            Element::Int(bits) | Element::Float(bits) => bits,
            Element::Pointer(_) => 64,
        }
    }
}

impl Display for Ty {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.element, self.lanes) {
            (Element::Int(bits), 1) => write!(f, "i{bits}"),
            (Element::Float(bits), 1) => write!(f, "f{bits}"),
            (Element::Pointer(0), 1) => write!(f, "!llvm.ptr"),
            (Element::Pointer(space), 1) => write!(f, "!llvm.ptr<{space}>"),
            (_, lanes) => write!(f, "vector<{lanes}x{}>", self.with_lanes(1)),
        }
    }
}

/// An MLIR value, which prints as its name.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Reg {
    number: usize,
    pub ty: Ty,
}

impl Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}", self.number)
    }
}

/// `items`, with commas between them.
pub(super) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut text = String::new();
    for item in items {
        let separator = if text.is_empty() { "" } else { ", " };
        let _ = write!(text, "{separator}{item}");
    }
    text
}

/// The types of `regs`, with commas between them.
pub(super) fn types(regs: &[Reg]) -> String {
    list(regs.iter().map(|reg| reg.ty))
}

/// The text of one module. Its methods take `&self`, so that calls nest as the expressions do.
#[derive(Default)]
pub(super) struct Writer {
    text: RefCell<String>,
    declarations: RefCell<BTreeSet<String>>,
    values: Cell<usize>,
    depth: Cell<usize>,
}

impl Writer {
    /// The text, ended by a newline.
    pub fn finish(self) -> String {
        self.text.into_inner()
    }

    pub fn line(&self, line: impl Display) {
        let _ = writeln!(self.text.borrow_mut(), "{:indent$}{line}", "", indent = 2 * self.depth.get());
    }

    /// Writes `header { ... }` around what `body` writes.
    pub fn nest<T>(&self, header: impl Display, body: impl FnOnce() -> T) -> T {
        self.line(format_args!("{header} {{"));
        self.depth.set(self.depth.get() + 1);
        let result = body();
        self.depth.set(self.depth.get() - 1);
        self.line("}");
        result
    }

    /// Notes a function or global that the module needs once.
    pub fn declare(&self, declaration: String) {
        self.declarations.borrow_mut().insert(declaration);
    }

    pub fn write_declarations(&self) {
        self.declarations.take().into_iter().for_each(|declaration| self.line(declaration));
    }

    /// Names a value that the caller defines.
    pub fn fresh(&self, ty: Ty) -> Reg {
        Reg { number: self.values.replace(self.values.get() + 1), ty }
    }

    /// Writes an op that has one result.
    pub fn op(&self, ty: Ty, op: impl Display) -> Reg {
        let result = self.fresh(ty);
        self.line(format_args!("{result} = {op}"));
        result
    }

    /// An op whose operands and result share one type.
    pub fn uniform(&self, name: &str, operands: &[Reg]) -> Reg {
        let ty = operands[0].ty;
        self.op(ty, format_args!("{name} {} : {ty}", list(operands)))
    }

    /// `x` as `ty`, by the op `name` unless it has that type already.
    pub fn cast(&self, name: &str, x: Reg, ty: Ty) -> Reg {
        if x.ty == ty { x } else { self.op(ty, format_args!("{name} {x} : {} to {ty}", x.ty)) }
    }

    pub fn bitcast(&self, x: Reg, ty: Ty) -> Reg {
        self.cast("llvm.bitcast", x, ty)
    }

    /// The integer `x`, truncated or extended to `bits`.
    pub fn resize(&self, x: Reg, bits: usize, signed: bool) -> Reg {
        let extend = if signed { "arith.extsi" } else { "arith.extui" };
        self.cast(if bits < x.ty.bits() { "arith.trunci" } else { extend }, x, Ty::int(bits, x.ty.lanes))
    }

    /// A constant with these bits in every lane.
    pub fn constant(&self, ty: Ty, bits: u64) -> Reg {
        let literal = match ty.element {
            Element::Float(_) => format!("{bits:#x}"),
            _ => (bits as i64).to_string(),
        };
        if ty.lanes == 1 {
            self.op(ty, format_args!("arith.constant {literal} : {ty}"))
        } else {
            self.op(ty, format_args!("arith.constant dense<{literal}> : {ty}"))
        }
    }

    /// An integer constant that has `value(lane)` in each lane.
    pub fn sequence(&self, ty: Ty, value: impl Fn(usize) -> usize) -> Reg {
        if ty.lanes == 1 {
            return self.constant(ty, value(0) as u64);
        }
        self.op(ty, format_args!("arith.constant dense<[{}]> : {ty}", list((0..ty.lanes).map(value))))
    }

    /// `comparison` is the op with its predicate, as in `arith.cmpi eq`.
    pub fn compare(&self, comparison: &str, a: Reg, b: Reg) -> Reg {
        self.op(Ty::int(1, a.ty.lanes), format_args!("{comparison}, {a}, {b} : {}", a.ty))
    }

    pub fn select(&self, condition: Reg, chosen: Reg, otherwise: Reg) -> Reg {
        let ty = chosen.ty;
        self.op(ty, format_args!("arith.select {condition}, {chosen}, {otherwise} : {}, {ty}", condition.ty))
    }

    /// Calls the function `name`, which the module then imports.
    pub fn call(&self, name: &str, arguments: &[Reg], ty: Ty) -> Reg {
        let signature = format!("({}) -> {ty}", types(arguments));
        self.declare(format!("llvm.func @{name}{signature} attributes {{no_unwind}}"));
        self.op(ty, format_args!("llvm.call @{name}({}) : {signature}", list(arguments)))
    }

    pub fn intrinsic(&self, name: &str, arguments: &[Reg], ty: Ty) -> Reg {
        self.op(
            ty,
            format_args!("llvm.call_intrinsic \"{name}\"({}) : ({}) -> {ty}", list(arguments), types(arguments)),
        )
    }

    /// The address of the element of `base` at `index`, or of one for each lane of `index`.
    pub fn address(&self, base: Reg, index: Reg, element: Ty) -> Reg {
        let (ty, element) = (base.ty.with_lanes(index.ty.lanes), element.with_lanes(1));
        self.op(ty, format_args!("llvm.getelementptr {base}[{index}] : ({}, {}) -> {ty}, {element}", base.ty, index.ty))
    }

    /// The address `bytes` after `base`.
    pub fn offset(&self, base: Reg, bytes: usize) -> Reg {
        let ty = base.ty;
        if bytes == 0 {
            base
        } else {
            self.op(ty, format_args!("llvm.getelementptr {base}[{bytes}] : ({ty}) -> {ty}, i8"))
        }
    }

    pub fn load(&self, address: Reg, ty: Ty, align: usize) -> Reg {
        self.op(ty, format_args!("llvm.load {address} {{alignment = {align}}} : {} -> {ty}", address.ty))
    }

    pub fn store(&self, address: Reg, x: Reg, align: usize) {
        self.line(format_args!("llvm.store {x}, {address} {{alignment = {align}}} : {}, {}", x.ty, address.ty));
    }

    /// Runs `body` where the scalar `condition` holds, or always if there is none.
    pub fn when(&self, condition: Option<Reg>, body: impl FnOnce()) {
        match condition {
            Some(condition) => self.nest(format_args!("scf.if {condition}"), body),
            None => body(),
        }
    }

    /// Ends a region of an `scf` op.
    pub fn yields(&self, results: &[Reg]) {
        if !results.is_empty() {
            self.line(format_args!("scf.yield {} : {}", list(results), types(results)));
        }
    }

    /// An `scf.if` with results of these types. `arm` writes the region for `true`, and then for `false`.
    pub fn branch<E>(
        &self,
        condition: Reg,
        results: &[Ty],
        mut arm: impl FnMut(bool) -> Result<Vec<Reg>, E>,
    ) -> Result<Vec<Reg>, E> {
        let results: Vec<Reg> = results.iter().map(|&ty| self.fresh(ty)).collect();
        let header = match results[..] {
            [] => format!("scf.if {condition}"),
            _ => format!("{} = scf.if {condition} -> ({})", list(&results), types(&results)),
        };
        self.nest(header, || arm(true).map(|results| self.yields(&results)))?;
        self.nest("else", || arm(false).map(|results| self.yields(&results)))?;
        Ok(results)
    }

    /// An `scf.for` over `start..end`. `body` takes the counter and the carried values, and returns the next ones.
    pub fn repeat<E>(
        &self,
        [start, end]: [Reg; 2],
        initial: &[Reg],
        body: impl FnOnce(&[Reg]) -> Result<Vec<Reg>, E>,
    ) -> Result<Vec<Reg>, E> {
        let step = self.constant(end.ty, 1);
        let params: Vec<Reg> = [end].iter().chain(initial).map(|reg| self.fresh(reg.ty)).collect();
        let results: Vec<Reg> = initial.iter().map(|reg| self.fresh(reg.ty)).collect();
        let mut header = format!("scf.for {} = {start} to {end} step {step}", params[0]);
        if !initial.is_empty() {
            let carried = list(params[1..].iter().zip(initial).map(|(param, first)| format!("{param} = {first}")));
            header = format!("{} = {header} iter_args({carried}) -> ({})", list(&results), types(&results));
        }
        self.nest(format_args!("{header} : {}", end.ty), || body(&params).map(|next| self.yields(&next)))?;
        Ok(results)
    }
}
