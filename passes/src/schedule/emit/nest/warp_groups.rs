//! The two kinds of product as a warp group does them. Its sums and weights lie in the threads as those of warps do.

use primfuse_dialects::{DType, Expr, GroupProduct, KernelOp, Type, Val};

use super::Tiling;
use super::tiles::{Order, Staged};

impl<'b> Tiling<'_, '_, 'b> {
    /// The scores, unless `of_columns` is laid out for warps.
    pub fn scores_of_group(&self, of_rows: &Staged<'b>, of_columns: &Staged<'b>) -> Option<Vec<Val<'b>>> {
        let Order::Panels(panel) = of_columns.order else { return None };
        let first_row = self.thread().floor_div(GroupProduct::THREADS as i64) * GroupProduct::ROWS as i64;
        let rows = self.tile_at(of_rows, &first_row);
        let op = KernelOp::GroupMma {
            depth: of_columns.length as usize,
            panel: panel as usize,
            transposed: false,
            adds: false,
        };
        Some(self.multiply_by_group(op, of_columns, &rows, self.tiles.columns))
    }

    /// `sums` plus the `weights` times their columns' values, unless those are laid out for warps.
    pub fn sums_of_group(&self, weights: &[Val<'b>], values: &Staged<'b>, sums: &[Val<'b>]) -> Option<Vec<Val<'b>>> {
        let Order::Panels(panel) = values.order else { return None };
        let op = KernelOp::GroupMma {
            depth: self.tiles.columns as usize,
            panel: panel as usize,
            transposed: true,
            adds: true,
        };
        Some(self.multiply_by_group(op, values, &[weights, sums].concat(), values.length))
    }

    fn tile_at(&self, staged: &Staged<'b>, slot: &Expr) -> [Val<'b>; 2] {
        [staged.pointer.val, self.emitter.scalar_index(&staged.index(slot, &Expr::ZERO))]
    }

    fn multiply_by_group(&self, op: KernelOp, second: &Staged<'b>, others: &[Val<'b>], width: i64) -> Vec<Val<'b>> {
        let operands = [&self.tile_at(second, &Expr::ZERO), others].concat();
        self.emitter.builder.op_with(op, &operands, vec![Type::Vector(DType::F32, 4); width as usize / 8], Vec::new())
    }
}
