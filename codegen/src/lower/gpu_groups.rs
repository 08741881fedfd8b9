//! `kernel.group_mma` as a batch of `wgmma` instructions, one for each 16 of the depth.

use primfuse_dialects::{DType, GroupProduct};

use super::Access;
use super::builder::{MlirBuilder, Reg};
use super::gpu_memory::{inline_ptx, shared_address};
use super::types::Ty;

/// The depth of one instruction.
const STEP: usize = 16;
/// Descriptors count in 16 bytes, which are so many elements.
const UNIT: usize = 8;

/// `wgmma` reads shared memory by another path, on which a barrier alone does not make a thread's writes visible.
pub(super) fn publish_tiles(mlir: &MlirBuilder) {
    inline_ptx(mlir, "fence.proxy.async.shared::cta;", "~{memory}", &[]).flag("has_side_effects", true).effect();
}

/// One piece of PTX from the fence to the wait, so that LLVM cannot touch a register while it is in flight.
pub(super) fn multiply(mlir: &MlirBuilder, product: GroupProduct<Reg>, dtype: DType) -> Vec<Reg> {
    let GroupProduct { a, b, c, depth, columns, panel, transposed } = product;
    let (sums, is_tile) = (columns / 2, a[0].ty.is_pointer());
    let b = Tile { place: b, slots: product.sides_of_b()[0], panel, transposed };
    let a_tile = Tile { place: a, slots: GroupProduct::ROWS, panel, transposed: false };
    let mut operands = vec![b.descriptor(mlir)];
    let mut constraints = [vec!["=f".to_string(); sums], vec!["l".into()]].concat();
    if is_tile {
        operands.push(a_tile.descriptor(mlir));
    } else {
        operands.extend(a.iter().flat_map(|&fragment| mlir.split(mlir.pack(fragment, 32))));
    }
    constraints.resize(sums + operands.len(), if is_tile { "l" } else { "r" }.into());
    operands.extend(c.iter().flat_map(|&sum| mlir.split(sum)));
    constraints.extend((0..4 * c.len()).map(|tied| tied.to_string()).chain(["~{memory}".into()]));

    let registers =
        |first: usize, count: usize| Vec::from_iter((first..first + count).map(|at| format!("${at}"))).join(", ");
    let step = |step: usize| {
        let (setup, first, order) = if is_tile {
            (format!("add.s64 a, ${}, {};", sums + 1, a_tile.offset(step)), "a".into(), "0, ")
        } else {
            (String::new(), format!("{{{}}}", registers(sums + 1 + 4 * step, 4)), "")
        };
        let (offset, adds, transposed) = (b.offset(step), u8::from(step > 0 || !c.is_empty()), u8::from(transposed));
        format!(
            "{setup} add.s64 b, ${sums}, {offset};\n\twgmma.mma_async.sync.aligned.m64n{columns}k{STEP}.f32.{dtype}.{dtype} \
             {{{}}}, {first}, b, {adds}, 1, 1, {order}{transposed};\n\t",
            registers(0, sums)
        )
    };
    let ptx = format!(
        "{{ .reg .b64 a, b; wgmma.fence.sync.aligned;\n\t{}wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }}",
        String::from_iter((0..depth / STEP).map(step))
    );
    let op = inline_ptx(mlir, &ptx, &constraints.join(","), &operands).flag("has_side_effects", true);
    op.fields(&vec![Ty::of(DType::F32, 1); sums], sums).chunks(4).map(|lanes| mlir.join(lanes)).collect()
}

struct Tile<'p> {
    /// A pointer and an index.
    place: &'p [Reg],
    slots: usize,
    panel: usize,
    transposed: bool,
}

impl Tile<'_> {
    /// The address, the distance between panels and between groups of eight slots, and the kind of swizzle.
    fn descriptor(&self, mlir: &MlirBuilder) -> Reg {
        let start = Access { base: self.place[0], index: self.place[1], mask: None, ty: Ty::int(16, 1), align: 16 };
        let address = mlir.uniform("arith.shrui", &[shared_address(mlir, start), mlir.constant(Ty::I32, 4)]);
        let address = mlir.uniform("arith.andi", &[address, mlir.constant(Ty::I32, (1 << 14) - 1)]);
        let [between_panels, between_groups] = [self.slots, 8].map(|slots| (slots * self.panel / UNIT) as u64);
        let swizzle = u64::from((128 / self.panel).ilog2());
        let fields = mlir.constant(Ty::I64, between_panels << 16 | between_groups << 32 | swizzle << 62);
        mlir.uniform("arith.ori", &[mlir.resize(address, 64, false), fields])
    }

    /// What a descriptor moves by for so many steps.
    fn offset(&self, step: usize) -> usize {
        let (depth, panel) = (step * STEP, self.panel);
        (if self.transposed { depth * panel } else { depth / panel * self.slots * panel + depth % panel }) / UNIT
    }
}
