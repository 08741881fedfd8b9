//! The parser of types and integer expressions.

use rustc_hash::FxHashMap;

use super::parse::Parser;
use crate::expr::CheckedProduct;
use crate::{Binary, Counter, DType, Device, Expr, Layout, Result, Space, TensorType, Term, Type, VarKind, limits};

const MAX_LANES: i64 = limits::LANES as i64;

impl Parser<'_> {
    pub fn ty(&mut self) -> Result<Type> {
        if self.cursor.eat("?") {
            return Ok(Type::Unknown);
        }
        if self.cursor.eat("object") {
            return Ok(Type::Object);
        }
        let Some(keyword) = ["tensor", "size", "vector", "ptr"].into_iter().find(|keyword| self.cursor.eat(keyword))
        else {
            return self.dtype().map(Type::scalar).map_err(|_| self.cursor.expected("a type"));
        };
        self.cursor.expect("<")?;
        let ty = match keyword {
            "tensor" => self.tensor()?.into(),
            "size" => Type::Size(self.expr()?),
            "vector" => {
                let lanes = self.extent()?.as_const().filter(|lanes| (1..=MAX_LANES).contains(lanes));
                let lanes = lanes.ok_or_else(|| self.cursor.error(format!("a vector has 1 to {MAX_LANES} lanes")))?;
                Type::Vector(self.dtype()?, lanes as usize)
            }
            _ => {
                let dtype = self.dtype()?;
                let shared = self.cursor.eat(",") && self.cursor.expect("shared").map(|()| true)?;
                Type::Pointer(dtype, if shared { Space::Shared } else { Space::Global })
            }
        };
        self.cursor.expect(">")?;
        Ok(ty)
    }

    fn tensor(&mut self) -> Result<TensorType> {
        let mut shape = Vec::new();
        while self.cursor.rest().starts_with(|c: char| c.is_ascii_digit() || c == '(') {
            shape.push(self.extent()?);
            limits::check_shape(&shape).map_err(|error| error.at(&self.cursor.location()))?;
        }
        let mut tensor = TensorType::new(self.dtype()?, shape, Device::Cpu);
        while self.cursor.eat(",") {
            if matches!(self.cursor.peek_name(), "cpu" | "cuda") {
                tensor.device = self.device()?;
                continue;
            }
            let layout = tensor.layout.get_or_insert_with(|| Layout::contiguous(&tensor.shape));
            if self.cursor.eat("strides") {
                layout.strides = self.list("[", "]", Self::expr)?;
            } else if self.cursor.eat("offset") {
                layout.offset = self.expr()?;
            } else if !self.cursor.eat("contiguous") {
                return Err(self.cursor.expected("a device, `contiguous`, `strides` or `offset`"));
            }
        }
        Ok(tensor)
    }

    /// One dimension with the `x` that follows it.
    fn extent(&mut self) -> Result<Expr> {
        let extent = self.factor()?;
        if !self.cursor.rest().starts_with('x') {
            return Err(self.cursor.expected("`x`"));
        }
        self.cursor.advance(1);
        Ok(extent)
    }

    fn dtype(&mut self) -> Result<DType> {
        let dtype = DType::from_name(self.cursor.peek_name()).ok_or_else(|| self.cursor.expected("a dtype"))?;
        self.cursor.advance(dtype.name().len());
        Ok(dtype)
    }

    pub fn device(&mut self) -> Result<Device> {
        if self.cursor.eat("cpu") {
            return Ok(Device::Cpu);
        }
        self.cursor.expect("cuda")?;
        let ordinal = if self.cursor.eat(":") { self.cursor.digits()? } else { 0 };
        ordinal.try_into().map(Device::Cuda).map_err(|_| self.cursor.error("no such CUDA device"))
    }

    pub fn expr(&mut self) -> Result<Expr> {
        let mut summand = if self.cursor.eat("-") { -self.product()? } else { self.product()? };
        if !self.cursor.rest().starts_with(['+', '-']) {
            return Ok(summand);
        }
        // Adding to an `Expr` would copy all its terms each time.
        let mut coefficients = FxHashMap::<_, i64>::default();
        loop {
            for Term { factors, coefficient } in summand.summands() {
                let total = coefficients.remove(&factors).unwrap_or(0).wrapping_add(coefficient);
                coefficients.extend((total != 0).then_some((factors, total)));
            }
            limits::check_terms(coefficients.len()).map_err(|error| error.at(&self.cursor.location()))?;
            summand = if self.cursor.eat("+") {
                self.product()?
            } else if self.cursor.eat("-") {
                -self.product()?
            } else {
                let terms = coefficients.into_iter().map(|(factors, coefficient)| Term { factors, coefficient });
                return Ok(Expr::from_terms(terms));
            };
        }
    }

    fn product(&mut self) -> Result<Expr> {
        let first = self.factor()?;
        if !self.cursor.rest().starts_with('*') {
            return Ok(first);
        }
        let mut product = CheckedProduct::new();
        product.multiply(&first).map_err(|error| error.at(&self.cursor.location()))?;
        while self.cursor.eat("*") {
            let factor = self.factor()?;
            product.multiply(&factor).map_err(|error| error.at(&self.cursor.location()))?;
        }
        Ok(product.finish())
    }

    fn factor(&mut self) -> Result<Expr> {
        let (rest, name) = (self.cursor.rest(), self.cursor.peek_name());
        if rest.starts_with(|c: char| c.is_ascii_digit()) {
            return Ok(self.cursor.digits()?.into());
        }
        if let Some(counter) = Counter::from_name(name).filter(|_| rest[name.len()..].starts_with('[')) {
            self.cursor.advance(name.len());
            return self.operands("[", "]").map(|[extent]| counter.up_to(extent));
        }
        if let Some(symbol) = self.symbols.get(name).cloned() {
            self.cursor.advance(name.len());
            return Ok(symbol.into());
        }
        let operators = [("div", Binary::Div), ("mod", Binary::Mod), ("min", Binary::Min), ("max", Binary::Max)];
        if let Some((_, op)) = operators.into_iter().find(|(word, _)| self.cursor.eat(word)) {
            let [left, right] = self.operands("(", ")")?;
            if matches!(op, Binary::Div | Binary::Mod) && (&right - 1).is_negative() {
                return Err(self.cursor.error("a divisor must be positive"));
            }
            return Ok(Expr::binary(op, &left, &right));
        }
        for (prefix, kind) in VarKind::PREFIXES {
            if let Some(id) = name.strip_prefix(prefix).and_then(|id| id.parse().ok()) {
                self.cursor.advance(name.len());
                let [extent] = self.operands("[", "]")?;
                return Ok(Expr::var(kind, id, extent));
            }
        }
        if !rest.starts_with('(') {
            return Err(self.cursor.expected("a number or a declared size"));
        }
        self.operands("(", ")").map(|[inner]| inner)
    }

    fn operands<const N: usize>(&mut self, open: &str, close: &str) -> Result<[Expr; N]> {
        self.list(open, close, Self::expr)?.try_into().map_err(|_| self.cursor.error(format!("expected {N} operands")))
    }
}
