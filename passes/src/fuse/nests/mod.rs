//! Products that feed products, with only pointwise ops and reductions of rows between them, as in attention.
//!
//! The values between, the *scores*, are far larger than the factors and the results, so they are never stored. Each
//! *outlet*, through which something leaves them, becomes a [nest](crate::group::nest) that computes them again. Outlets
//! that sum along the same side then [join](units) into one kernel, which computes them once.
//!
//! ```text
//! s = q @ k^T                      a source: its sum is short enough to be done at each point
//! e = exp(s - m)                   scores
//! m = max(s), l = sum(e)           outlets
//! out = (e @ v) / l                an outlet, which takes the pointwise ops after the product along
//! ```

mod scores;
mod units;

use primfuse_dialects::{DType, Expr, Function, Op, OpKind, Prim, Sizes, Target, Targets, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::demand::is_transparent;
use super::placement::Placement;
use super::product_limits::MAX_ROWS;
use crate::group::Group;
use crate::group::nest::COLUMN;
use crate::refs::MAX_QUERIES;
use scores::{Flow, Scores};
pub(super) use units::NestUnits;

/// A bias of more elements is computed again for each batch, so that memory does not grow with the square of the length.
const MAX_STORED_BIAS: i64 = 1 << 24;
const MANY_COLUMNS: i64 = 1024;
/// Without tensor cores, a GPU's library is the faster. From here on the scores' memory matters more.
const MANY_SCORES: i64 = 1 << 28;

/// A value that a nest stores.
pub(super) struct Outlet {
    /// Equal for outlets that have the same scores and sum along the same side of them.
    family: (Value, bool),
    axes: [Expr; 3],
    /// Over those axes and the inner position: the place in the value, or in the scores that it reduces or scatters.
    pub index: Vec<Expr>,
}

impl Outlet {
    pub fn group(&self) -> Group {
        Group::new(&self.axes[..2], &self.axes[2..])
    }
}

#[derive(Default)]
pub(super) struct Nests {
    pub scores: FxHashSet<Value>,
    /// The results of the products on both sides of the scores.
    pub products: FxHashSet<Value>,
    pub outlets: FxHashMap<Value, Outlet>,
    pub placements: FxHashMap<Value, Placement>,
}

impl Nests {
    /// Guards in `sizes` what the nests rely on.
    pub fn find(function: &Function, targets: &Targets, allows_tf32: bool, sizes: &mut Sizes) -> Self {
        let mut nests = Self::default();
        if !function.body.ops.iter().any(is_product) {
            return nests;
        }
        let flow = Flow::new(function, sizes);
        let mut sources: Vec<Value> = flow.sources().collect();
        // A chain of three products can be cut in two ways. The larger scores are the ones to keep out of memory.
        sources.sort_by_key(|&source| std::cmp::Reverse(flow.elements(source)));
        let mut tried = FxHashSet::default();
        for source in sources {
            if tried.contains(&source) || nests.products.contains(&source) {
                continue;
            }
            let Some(scores) = Scores::around(&flow, source) else { continue };
            tried.extend(scores.sources.iter().copied());
            let target = targets.of(flow.tensor(source).device);
            let is_free = scores.products().all(|product| !nests.products.contains(&product.results[0]));
            let few = is_free.then(|| too_few(&flow, &scores, target, allows_tf32)).flatten();
            if few.is_some_and(|few| scores.guard(few, sizes)) {
                nests.add(&flow, &scores);
            }
        }
        nests
    }

    fn add(&mut self, flow: &Flow, scores: &Scores) {
        self.scores.extend(scores.indices.keys());
        self.products.extend(scores.products().map(|product| product.results[0]));
        self.placements.extend(scores.indices.keys().map(|&value| (value, Placement::Recomputed)));
        let mut taken = Vec::from_iter(scores.indices.keys().copied());
        for exit in &scores.exits {
            let (mut value, mut index) = (exit.op.results[0], exit.index.clone());
            if is_product(exit.op) {
                for (next, at) in flow.epilogue(value, &index, |value| self.placements.contains_key(&value)) {
                    self.placements.insert(std::mem::replace(&mut value, next), Placement::Recomputed);
                    index = at;
                    taken.push(next);
                }
            }
            self.placements.insert(value, Placement::Required);
            let axes = scores.axes(exit.is_transposed);
            self.outlets.insert(value, Outlet { family: (scores.sources[0], exit.is_transposed), axes, index });
        }
        self.store_factors(flow, scores);
        self.recompute_operands(flow, scores, taken);
    }

    /// Every block of rows reads all of a factor, so none computes it.
    fn store_factors(&mut self, flow: &Flow, scores: &Scores) {
        for &factor in scores.products().flat_map(|product| &product.operands) {
            let mut op = flow.definitions[factor.index()].filter(|_| !self.scores.contains(&factor));
            while let Some(view) = op.filter(|op| is_transparent(flow.function, &flow.definitions, op)) {
                op = flow.definitions[view.operands[0].index()].filter(|_| view.operands.len() == 1);
            }
            if let Some(op) = op.filter(|op| matches!(op.kind, OpKind::Scalar { .. })) {
                self.placements.entry(op.results[0]).or_insert(Placement::Stored);
            }
        }
    }

    /// Keeps two kinds of operands of `values` out of memory: masks and large biases, and what follows from the rows'
    /// reductions, since a group in between would keep the outlets apart.
    fn recompute_operands(&mut self, flow: &Flow, scores: &Scores, mut values: Vec<Value>) {
        let reductions = scores.exits.iter().filter(|exit| matches!(exit.op.kind, OpKind::Prim(Prim::Reduce { .. })));
        let of_rows = flow.pointwise_from(reductions.map(|exit| exit.op.results[0]));
        let matrix = flow.hint(&Expr::product(&scores.axes(false)[1..]));
        let mut room = scores::MAX_OPS;
        while let Some(value) = values.pop() {
            let op = flow.definitions[value.index()].filter(|op| !is_product(op));
            for &operand in op.into_iter().flat_map(|op| &op.operands) {
                let (dtype, elements) = (flow.tensor(operand).dtype, flow.elements(operand));
                let is_large = elements > MAX_STORED_BIAS || elements == flow.elements(scores.sources[0]);
                let is_wanted = of_rows.contains(&operand) || elements >= matrix && (is_large || !dtype.is_float());
                let is_open = flow.is_pointwise(operand) && !self.placements.contains_key(&operand);
                if is_wanted && is_open && room > 0 {
                    self.placements.insert(operand, Placement::Recomputed);
                    values.push(operand);
                    room -= 1;
                }
            }
        }
    }
}

fn is_product(op: &Op) -> bool {
    matches!(op.kind, OpKind::Prim(Prim::Contract { .. }))
}

/// The rows or columns beyond which nests beat separate products with kernels between them, if they ever do.
fn too_few(flow: &Flow, scores: &Scores, target: &Target, allows_tf32: bool) -> Option<i64> {
    let (source, is_transposed) = (flow.tensor(scores.sources[0]), scores.exits[0].is_transposed);
    let is_gpu = matches!(target, Target::Gpu(_));
    let has_tensor_cores = |product: &Op| {
        let is_source = scores.sources.contains(&product.results[0]);
        let is_narrow = |&factor: &Value| {
            flow.tensor(if is_source { flow.before_widening(factor) } else { factor }).dtype.is_half()
        };
        product.operands[..2].iter().all(is_narrow)
            || allows_tf32 && flow.tensor(product.operands[0]).dtype == DType::F32
    };
    let is_fast = match target {
        Target::Cpu(_) => true,
        Target::Gpu(gpu) => gpu.has_ampere_instructions() && scores.products().all(has_tensor_cores),
    };
    // Two layers of a network have neither a batch of weights nor reductions between them, and suit the library.
    let is_layers = source.rank() == 2 && scores.exits.iter().all(|exit| is_product(exit.op));
    // Sums along both sides would compute the scores twice, and read any stored ones across their rows.
    let has_one_side = scores.exits.iter().all(|exit| exit.is_transposed == is_transposed);
    let is_wanted = (is_fast || flow.elements(scores.sources[0]) >= MANY_SCORES) && has_one_side && !is_layers;
    // Scores that were put in memory after a product of values belong to products that are generated one by one.
    if source.layout.is_none() && scores.indices.keys().any(|&score| flow.tensor(score).layout.is_some()) {
        return None;
    }
    // Products of values ask to be nested.
    let pays = is_wanted || source.layout.is_none();
    // Tensor cores can afford idle rows, where the columns take long to arrive.
    let is_long = flow.hint(&scores.axes(is_transposed)[COLUMN]) >= MANY_COLUMNS;
    pays.then_some(if is_gpu && is_fast && is_wanted && is_long { MAX_QUERIES } else { MAX_ROWS })
}
