//! Programs that update small parts of one large tensor again and again, and read its versions in between.

use primfuse_dialects::{DType, Expr};

use super::{Generator, MAX_ELEMENTS, Var};

impl Generator {
    pub(super) fn update_a_table(&mut self) {
        self.max_elements = MAX_ELEMENTS;
        let (rows, columns) = (self.pick(&[64, 100, 257]), self.pick(&[32, 33, 64]));
        let shape = [rows, columns].map(|extent| if self.one_in(6) { self.symbol(extent) } else { extent.into() });
        let dtype = self.pick(&[DType::F32, DType::F32, DType::BF16, DType::F16, DType::I16, DType::I64]);
        let input = self.input(dtype, shape.into());
        let table = self.one_in(4).then(|| self.exact("neg($)", &[&input])).flatten().unwrap_or(input);
        let mut reads = Vec::new();
        for _ in 0..self.random.usize(2..9) {
            match self.random.usize(..8) {
                0..3 => _ = self.update_part(&table, &reads),
                3..6 => _ = self.update_rows(&table, &reads),
                _ => reads.extend(self.read_part(&table, &reads)),
            }
        }
        // Returning the table or a view of it would keep every version apart.
        self.vars = reads;
        if self.one_in(4) {
            self.exact("neg($)", &[&table]);
        }
    }

    fn part(&mut self, table: &Var) -> Option<Var> {
        let (dim, start) = (self.random.usize(..2), self.random.i64(0..6));
        let call = match self.random.usize(..6) {
            0 | 1 => format!("select($, {dim}, {start})"),
            2 | 3 => format!("slice($, {dim}, {start}, {})", start + 3),
            4 => format!("slice($, {dim}, {start}, {}, 4)", start + 12),
            _ => format!("diagonal($, {})", start - 2),
        };
        let base = if self.one_in(5) { self.exact("transpose($, 0, 1)", &[table])? } else { table.clone() };
        let part = self.exact(&call, &[&base])?;
        if self.one_in(4) { self.exact("slice($, -1, 1, 9)", &[&part]) } else { Some(part) }
    }

    /// One of the earlier `reads` that broadcasts to `x`, or else a new input.
    fn source_for(&mut self, x: &Var, reads: &[Var]) -> Var {
        let fitting: Vec<&Var> = reads.iter().filter(|read| x.ty.shape.ends_with(&read.ty.shape)).collect();
        match self.random.choice(fitting).filter(|_| !self.one_in(4)) {
            Some(read) => read.clone(),
            None => self.input(x.ty.dtype, x.ty.shape.clone()),
        }
    }

    fn update_part(&mut self, table: &Var, reads: &[Var]) -> Option<Var> {
        let part = self.part(table)?;
        let source = self.source_for(&part, reads);
        self.one_of(&["add_($, $)", "copy_($, $)"], &[&part, &source])
    }

    /// The rows may repeat, so plain writes give each row a function of its own old value.
    fn update_rows(&mut self, table: &Var, reads: &[Var]) -> Option<Var> {
        let table = if self.one_in(4) { self.exact("slice($, 0, 8, 40)", &[table])? } else { table.clone() };
        let (count, range) = (self.pick(&[1, 3, 6]), self.pick(&[4, 32]));
        let indices = self.indices(vec![count.into()], &Expr::from(range))?;
        match self.random.usize(..5) {
            0 => self.exact("index_fill_($, 0, $, 2)", &[&table, &indices]),
            1 | 2 => {
                let source = self.input(table.ty.dtype, vec![count.into(), table.ty.shape[1].clone()]);
                self.rounded(&["index_add_($, 0, $, $)"], &[&table, &indices, &source])
            }
            _ => {
                let (rows, row) = (
                    self.exact("index_select($, 0, $)", &[&table, &indices])?,
                    self.exact("select($, 0, 1)", &[&table])?,
                );
                let shift = if self.one_in(2) { row } else { self.source_for(&row, reads) };
                let shifted = self.exact("add($, $)", &[&rows, &shift])?;
                self.exact("index_copy_($, 0, $, $)", &[&table, &indices, &shifted])
            }
        }
    }

    fn read_part(&mut self, table: &Var, reads: &[Var]) -> Option<Var> {
        match self.random.usize(..6) {
            0 => self.exact("amax($, [0])", &[table]),
            // Large enough for the library, which needs this version in memory.
            1 if table.ty.dtype == DType::F32 => {
                let other = self.input(DType::F32, vec![table.ty.shape[1].clone(), 40.into()]);
                self.rounded(&["mm($, $)"], &[table, &other])
            }
            _ => {
                let part = self.part(table)?;
                let earlier = self.source_for(&part, reads);
                self.exact("sub($, $)", &[&part, &earlier])
            }
        }
    }
}
