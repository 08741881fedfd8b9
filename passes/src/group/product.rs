//! Groups that are matrix products, whatever they came from.
//!
//! Of the two factors of each [`Reducer::Dot`], the *wide* one has more elements: the weights. The *narrow* one is the
//! few rows that multiply them. A parallel axis moves the first (`many`), the second (`few`), or both (`batch`).

use primfuse_dialects::{DType, Expr};

use super::axes::Hint;
use super::{Access, Group, Kind, NodeId, Reducer};

/// One sum of products.
#[derive(Clone, Copy)]
pub(crate) struct Dot {
    pub node: NodeId,
    pub wide: NodeId,
    pub narrow: NodeId,
}

pub(crate) struct Product {
    pub dots: Vec<Dot>,
    /// That of all the factors.
    pub dtype: DType,
    pub batch: Vec<usize>,
    pub many: Vec<usize>,
    pub few: Vec<usize>,
}

impl Group {
    pub fn has_dots(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, Kind::Reduce { reducer: Reducer::Dot, .. }))
    }

    /// The group as a product, if all else in it either makes a factor or follows the sums. Only the narrow factors may
    /// need reductions of their own.
    pub fn as_product(&self, hint: Hint) -> Option<Product> {
        if !self.is_reduction()
            || !self.has_dots()
            || self.is_nest()
            || self.is_ordered()
            || self.writes.iter().any(|write| !write.per_row)
        {
            return None;
        }
        let (moves, timings) = (self.axes_of_nodes(), self.timings());
        let axes_in = |mask: u128| (0..self.parallel).filter(move |axis| mask >> axis & 1 == 1);
        let size = |node: NodeId| hint(&Expr::product(axes_in(moves[node]).map(|axis| &self.axes[axis])));
        let is_reduce = |id: NodeId| matches!(self.nodes[id].kind, Kind::Reduce { .. });
        let after = self.needed_by(self.writes.iter().flat_map(|write| write.inputs()), is_reduce);
        let dot = |node: NodeId| match (&self.nodes[node].kind, &self.nodes[node].operands[..]) {
            (Kind::Reduce { reducer: Reducer::Dot, .. }, &[left, right]) => {
                let (wide, narrow) = if size(left) > size(right) { (left, right) } else { (right, left) };
                (timings[wide].level == 0).then_some(Dot { node, wide, narrow })
            }
            _ => None,
        };
        let dots: Vec<Dot> =
            (0..after.len()).filter(|&id| after[id] && is_reduce(id)).map(dot).collect::<Option<_>>()?;
        let before = self.needed_by(dots.iter().map(|dot| dot.narrow), |_| false);
        let dtype = self.nodes[dots.first()?.wide].dtype;
        if dots.iter().any(|dot| before[dot.node] || self.nodes[dot.wide].dtype != dtype) {
            return None;
        }
        let wide = dots.iter().fold(0, |mask, dot| mask | moves[dot.wide]);
        let narrow = dots.iter().fold(0, |mask, dot| mask | moves[dot.narrow]);
        let [batch, many, few] = [wide & narrow, !narrow, narrow & !wide].map(|mask| axes_in(mask).collect());
        Some(Product { dots, dtype, batch, many, few })
    }

    pub fn extents(&self, axes: &[usize]) -> Vec<Expr> {
        axes.iter().map(|&axis| self.axes[axis].clone()).collect()
    }

    pub fn count(&self, axes: &[usize]) -> Expr {
        Expr::product(&self.extents(axes))
    }
}

impl Product {
    /// The position along each parallel axis, from one position among each kind.
    pub fn place(&self, group: &Group, batch: &Expr, many: &Expr, few: &Expr) -> Vec<Expr> {
        group.row_at(&[(&self.batch, batch), (&self.many, many), (&self.few, few)])
    }

    /// Whether a narrow factor is more than a read.
    pub fn has_prologue(&self, group: &Group) -> bool {
        self.dots.iter().any(|dot| !matches!(group.nodes[dot.narrow].kind, Kind::Read { .. }))
    }

    /// The nodes that the wide factors need.
    pub fn wide_nodes(&self, group: &Group) -> Vec<bool> {
        group.needed_by(self.dots.iter().map(|dot| dot.wide), |_| false)
    }

    /// The largest read that the wide factors make, and whether its memory runs along the sums.
    pub fn weights(&self, group: &Group, hint: Hint) -> (Option<Access>, bool) {
        let wide = self.wide_nodes(group);
        let is_wide = |buffer| group.nodes.iter().zip(&wide).any(|(node, &wide)| wide && node.buffer() == Some(buffer));
        let weights = group.main_accesses(hint).into_iter().find(|access| !access.is_write && is_wide(access.buffer));
        let along_depth = weights.as_ref().and_then(Access::inner_axis).is_none_or(|axis| axis >= group.parallel);
        (weights, along_depth)
    }

    /// The distinct narrow factors.
    pub fn narrow_factors(&self) -> Vec<NodeId> {
        let mut factors: Vec<NodeId> = self.dots.iter().map(|dot| dot.narrow).collect();
        factors.sort_unstable();
        factors.dedup();
        factors
    }
}
