//! One spelling for sizes that a program needs to be equal.
//!
//! Where a network adds a halved and doubled image to the original, `n` must equal `2*div(n, 2)`. If only a guard says
//! so, the two shapes meet by a reshape, which divides at every element and keeps groups apart. With `2*div(n, 2)` in
//! place of every `n`, they are the same. So they are with `2*m` in place of an `n` that must equal it.
//!
//! The 3 of many points' coordinates is spelt as a constant too. Only then can a vector or a warp hold several points.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use primfuse_dialects::{
    Atom, Attr, Binary, Expr, Function, Layout, OpKind, Prim, Sizes, Symbol, TensorType, Type, Val, Value,
};

/// The innermost extents of up to this are *fields* of a record, while that has up to so many elements.
const MAX_FIELDS: i64 = 8;
const MAX_RECORD: i64 = 64;
/// A smaller tensor does not repay a compilation for each number of fields.
const MIN_ELEMENTS: i64 = 1 << 16;

/// What to write in place of some symbols.
#[derive(Default)]
pub(super) struct Spelling(Vec<(Symbol, Expr)>);

impl Spelling {
    /// The one that the equalities among the guards of `sizes` suggest for `function`. Only speed depends on whether it
    /// follows from those, since it gets guards of its own. A program that `can_recompile` also fixes its fields.
    pub fn find(function: &Function, sizes: &Sizes, can_recompile: bool) -> Option<Self> {
        let mut differences = Vec::from_iter(sizes.guards.iter().filter_map(as_equality));
        let can_respell = |kind: &OpKind| matches!(kind, OpKind::Aten(_) | OpKind::Prim(Prim::Size { .. }));
        let tensors = function.types.iter().filter_map(Type::as_tensor);
        let fields = tensors.filter(|_| can_recompile).flat_map(|ty| symbolic_fields(ty, sizes));
        differences.extend(BTreeSet::from_iter(fields).into_iter().map(|extent| extent - sizes.hint(extent)));
        (!differences.is_empty() && function.body.ops.iter().all(|op| can_respell(&op.kind))).then_some(())?;
        // A symbol that comes from data is not known when the call starts.
        let sizes_of = |param: &Value| match function.ty(*param) {
            Type::Tensor(ty) => &ty.shape[..],
            Type::Size(size) => std::slice::from_ref(size),
            _ => &[],
        };
        let known = Vec::from_iter(function.body.params.iter().flat_map(sizes_of).flat_map(symbols_of));
        differences.retain(|difference| symbols_of(difference).iter().all(|symbol| known.contains(symbol)));

        let mut spelling = Self::default();
        for difference in &differences {
            if let Some((symbol, value)) = solved(&without_common_factors(spelling.expr(difference), sizes)) {
                spelling.add(symbol, value);
            }
        }
        let differences = Vec::from_iter(differences.iter().map(|difference| spelling.expr(difference)));
        for (symbol, factor) in factors(&differences, sizes) {
            spelling.add(symbol.clone(), Expr::from(symbol).floor_div(factor) * factor);
        }
        (!spelling.0.is_empty()).then_some(spelling)
    }

    fn add(&mut self, symbol: Symbol, value: Expr) {
        self.0.iter_mut().for_each(|(_, earlier)| *earlier = replaced(earlier, &symbol, &value));
        self.0.push((symbol, value));
    }

    /// The `function` in this spelling, and under its guards. Parameters keep their types, from which a call learns the symbols.
    pub fn respelt(&self, function: &Function) -> Function {
        let mut respelt = function.clone();
        for (symbol, value) in &self.0 {
            respelt.sizes.equal(&symbol.clone().into(), value);
        }
        for op in &mut respelt.body.ops {
            let OpKind::Aten(call) = &mut op.kind else { continue };
            let call = Arc::make_mut(call);
            let keywords = call.keywords.iter_mut().map(|(_, value)| value);
            call.args.iter_mut().chain(keywords).for_each(|attr| self.respell(attr));
            for result in &op.results {
                if let Type::Tensor(ty) = &mut respelt.types[result.index()] {
                    *ty = self.tensor_type(ty).into();
                }
            }
        }
        respelt
    }

    /// A parameter in the new spelling.
    pub fn view<'b>(&self, param: Val<'b>) -> Val<'b> {
        if param.tensor().layout.is_some() { param.viewed_as(self.tensor_type(&param.tensor())) } else { param }
    }

    fn expr(&self, expr: &Expr) -> Expr {
        expr.substitute(&mut |atom| {
            let Atom::Symbol(symbol) = atom else { return None };
            self.0.iter().find(|(own, _)| own == symbol).map(|(_, value)| value.clone())
        })
    }

    fn tensor_type(&self, ty: &TensorType) -> TensorType {
        let all = |exprs: &[Expr]| exprs.iter().map(|expr| self.expr(expr)).collect();
        let layout = |own: &Layout| Layout { strides: all(&own.strides), offset: own.offset.clone() };
        TensorType { shape: all(&ty.shape), layout: ty.layout.as_ref().map(layout), ..*ty }
    }

    fn respell(&self, attr: &mut Attr) {
        match attr {
            Attr::Int(value) => *value = self.expr(value),
            Attr::List(items) => items.iter_mut().for_each(|item| self.respell(item)),
            _ => {}
        }
    }
}

/// The short innermost extents of a large tensor that are symbols.
fn symbolic_fields<'t>(ty: &'t TensorType, sizes: &Sizes) -> Vec<&'t Expr> {
    let elements = ty.shape.iter().fold(1i64, |count, extent| count.saturating_mul(sizes.hint(extent)));
    let Some(layout) = ty.layout.as_ref().filter(|_| elements >= MIN_ELEMENTS) else { return Vec::new() };
    let mut dims = Vec::from_iter(ty.shape.iter().zip(&layout.strides).filter(|(_, stride)| sizes.hint(stride) != 0));
    dims.sort_by_key(|(_, stride)| sizes.hint(stride));
    let mut record = 1i64;
    let is_field = |extent: &&Expr| {
        record = record.saturating_mul(sizes.hint(extent));
        sizes.hint(extent) <= MAX_FIELDS && record <= MAX_RECORD
    };
    dims.into_iter().map(|(extent, _)| extent).take_while(is_field).filter(|own| own.as_symbol().is_some()).collect()
}

/// What a `guard` requires to be zero, if it is of that kind.
fn as_equality(guard: &Expr) -> Option<Expr> {
    let distance = guard * -1;
    // One that is known to be no more than zero has no need of a maximum.
    if !matches!(distance.as_atom(), Some(Atom::Binary(Binary::Max, ..))) {
        return distance.is_non_negative().then_some(distance);
    }
    let Atom::Binary(Binary::Max, left, right) = distance.as_atom()? else { return None };
    (left + right == 0).then(|| left.clone())
}

/// Equal numbers of elements have the extents that both shapes share as factors, which say nothing.
fn without_common_factors(difference: Expr, sizes: &Sizes) -> Expr {
    let factors = symbols_of(&difference).into_iter().map(Expr::from).filter(|symbol| sizes.hint(symbol) != 0);
    factors.fold(difference.clone(), |rest, factor| rest.exact_div(&factor).unwrap_or(rest))
}

/// A symbol, and what it must be in terms of others for `difference` to be zero.
fn solved(difference: &Expr) -> Option<(Symbol, Expr)> {
    difference.terms().iter().find_map(|term| {
        let [Atom::Symbol(symbol)] = &term.factors[..] else { return None };
        let value = (Expr::from(symbol.clone()) * term.coefficient - difference).exact_div(&term.coefficient.into())?;
        // Proofs about sizes rest on their not being negative.
        (!symbols_of(&value).contains(symbol) && value.is_non_negative()).then(|| (symbol.clone(), value))
    })
}

/// For each symbol, the largest divisor by which its remainder must stay zero for the `differences` to do so.
fn factors(differences: &[Expr], sizes: &Sizes) -> BTreeMap<Symbol, i64> {
    let mut factors = BTreeMap::new();
    for difference in differences {
        difference.visit(&mut |atom| {
            let Atom::Binary(Binary::Div, dividend, divisor) = atom else { return };
            let ([symbol], Some(divisor)) = (&symbols_of(dividend)[..], divisor.as_const()) else { return };
            let value = Expr::from(symbol.clone());
            let holds_after = |step: i64| sizes.hint(&replaced(difference, symbol, &(&value + step))) == 0;
            if sizes.hint(&value.modulo(divisor)) == 0 && holds_after(divisor) && !holds_after(divisor / 2) {
                let factor = factors.entry(symbol.clone()).or_insert(divisor);
                *factor = divisor.max(*factor);
            }
        });
    }
    factors
}

fn symbols_of(expr: &Expr) -> Vec<Symbol> {
    let mut symbols = Vec::new();
    expr.visit(&mut |atom| match atom {
        Atom::Symbol(symbol) if !symbols.contains(symbol) => symbols.push(symbol.clone()),
        _ => {}
    });
    symbols
}

fn replaced(expr: &Expr, symbol: &Symbol, value: &Expr) -> Expr {
    expr.substitute(&mut |atom| matches!(atom, Atom::Symbol(own) if own == symbol).then(|| value.clone()))
}
