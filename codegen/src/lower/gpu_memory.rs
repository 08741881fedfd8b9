//! A GPU's loads and stores.
//!
//! An access is cut into pieces that one instruction moves, as whole registers whatever the dtype. A masked piece is
//! predicated inline PTX: a branch around each would keep `ptxas` from issuing a thread's loads together.

use super::Access;
use super::builder::{MlirBuilder, PendingOp, Reg};
use super::types::Ty;

pub(super) const GENERIC: Ty = Ty::pointer(0);
pub(super) const GLOBAL: Ty = Ty::pointer(1);
pub(super) const SHARED: Ty = Ty::pointer(3);
pub(super) const CLUSTER: Ty = Ty::pointer(7);

const MAX_PIECE_BYTES: usize = 16;

/// The part of an access that one instruction moves.
struct Piece {
    address: Reg,
    mask: Option<Reg>,
    lanes: std::ops::Range<usize>,
    /// The integers that carry it.
    words: Ty,
}

pub(super) fn load(mlir: &MlirBuilder, access: Access, constant: bool) -> Reg {
    let load = |piece: &Piece| mlir.unpack(piece.load(mlir, constant), access.ty.with_lanes(piece.lanes.len()));
    mlir.join(&pieces(mlir, access).iter().map(load).collect::<Vec<_>>())
}

pub(super) fn store(mlir: &MlirBuilder, access: Access, x: Reg) {
    for piece in pieces(mlir, access) {
        piece.store(mlir, mlir.pack(mlir.pick(&[x], piece.lanes.clone()), piece.words.bits()));
    }
}

pub(super) fn load_matrices(mlir: &MlirBuilder, rows: Access, transposed: bool) -> Reg {
    let order = if transposed { ".trans" } else { "" };
    let ptx = format!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{$0, $1, $2, $3}}, [$4];");
    let op = inline_ptx(mlir, &ptx, "=r,=r,=r,=r,r,~{memory}", &[shared_address(mlir, rows)]);
    mlir.unpack(mlir.join(&op.flag("has_side_effects", true).fields(&[Ty::I32; 4], 4)), rows.ty)
}

/// The instruction fills with zeros what lies beyond the bytes that it is told to read.
pub(super) fn copy_async(mlir: &MlirBuilder, to: Access, from: Access) {
    let mut operands = vec![shared_address(mlir, to), mlir.address(from.base, from.index, from.ty)];
    operands.extend(from.mask.map(|mask| mlir.select(mask, mlir.constant(Ty::I32, 16), mlir.constant(Ty::I32, 0))));
    let (bytes_read, constraints) =
        if from.mask.is_some() { (", $2", "r,l,r,~{memory}") } else { ("", "r,l,~{memory}") };
    let ptx = format!("cp.async.cg.shared.global [$0], [$1], 16{bytes_read};");
    inline_ptx(mlir, &ptx, constraints, &operands).flag("has_side_effects", true).effect();
}

/// An address in shared memory as 32 bits, in which `ptxas` finds the constant offsets that its instructions take.
pub(super) fn shared_address(mlir: &MlirBuilder, Access { base, index, ty, .. }: Access) -> Reg {
    let size = mlir.constant(Ty::I32, ty.bits() as u64 / 8);
    let bytes = mlir.uniform("arith.muli", &[mlir.resize(index, 32, true), size]);
    mlir.uniform("arith.addi", &[mlir.cast("llvm.ptrtoint", base, Ty::I32), bytes])
}

fn pieces(mlir: &MlirBuilder, Access { base, index, mask, ty, align }: Access) -> Vec<Piece> {
    let size = ty.bits() / 8;
    let addresses: Vec<Reg> = mlir.split(index).into_iter().map(|index| mlir.address(base, index, ty)).collect();
    let masks = mask.map_or(Vec::new(), |mask| mlir.split(mask));
    let widest = if addresses.len() > 1 || masks.len() > 1 { size } else { align.clamp(size, MAX_PIECE_BYTES) };
    let (mut pieces, mut lane) = (Vec::new(), 0);
    while lane < ty.lanes {
        let bytes = widest.min(1 << ((ty.lanes - lane) * size).ilog2());
        let word_bytes = bytes.min(size.max(4));
        pieces.push(Piece {
            address: if addresses.len() > 1 { addresses[lane] } else { mlir.offset(addresses[0], lane * size) },
            mask: masks.get(lane).or(masks.first()).copied(),
            lanes: lane..lane + bytes / size,
            words: Ty::int(8 * word_bytes, bytes / word_bytes),
        });
        lane += bytes / size;
    }
    pieces
}

impl Piece {
    fn bytes(&self) -> usize {
        self.words.lanes * self.words.bits() / 8
    }

    /// The type of one word's register, and its constraint letter. PTX has no 8-bit registers.
    fn register(&self) -> (Ty, char) {
        match self.words.bits() {
            64 => (Ty::I64, 'l'),
            32 => (Ty::I32, 'r'),
            _ => (Ty::int(16, 1), 'h'),
        }
    }

    /// What follows `ld` or `st`, and the list of the registers, which are the first operands of the inline PTX.
    fn spelling(&self, cache: &str) -> (String, String) {
        let space = if self.address.ty == SHARED { "shared" } else { "global" };
        let vector = if self.words.lanes > 1 { format!(".v{}", self.words.lanes) } else { String::new() };
        let registers = Vec::from_iter((0..self.words.lanes).map(|word| format!("${word}"))).join(", ");
        (format!("{space}{cache}{vector}.b{}", self.words.bits()), format!("{{{registers}}}"))
    }

    fn load(&self, mlir: &MlirBuilder, constant: bool) -> Reg {
        let (address, words, count) = (self.address, self.words, self.words.lanes);
        let Some(mask) = self.mask else {
            return mlir.aligned("llvm.load", &[address], self.bytes()).flag("invariant", constant).result(words);
        };
        let (register, letter) = self.register();
        let (suffix, registers) = self.spelling(if constant { ".nc" } else { "" });
        let zeroes: String =
            (0..count).map(|word| format!("mov.{} ${word}, 0; ", format_args!("b{}", register.bits()))).collect();
        let ptx = format!("{zeroes}@${} ld.{suffix} {registers}, [${count}];", count + 1);
        let constraints = format!("={letter},").repeat(count) + "l,b";
        let op = inline_ptx(mlir, &ptx, &constraints, &[address, mask]).flag("has_side_effects", true);
        let loaded =
            if count == 1 { op.result(register) } else { mlir.join(&op.fields(&vec![register; count], count)) };
        mlir.resize(loaded, words.bits(), false)
    }

    fn store(&self, mlir: &MlirBuilder, words: Reg) {
        let Some(mask) = self.mask else { return mlir.store(self.address, words, self.bytes()) };
        let ((register, letter), count) = (self.register(), words.ty.lanes);
        let (suffix, registers) = self.spelling("");
        let mut operands = mlir.split(mlir.resize(words, register.bits(), false));
        operands.extend([self.address, mask]);
        let ptx = format!("@${} st.{suffix} [${count}], {registers};", count + 1);
        let constraints = format!("{letter},").repeat(count) + "l,b";
        inline_ptx(mlir, &ptx, &constraints, &operands).flag("has_side_effects", true).effect();
    }
}

/// Starts an op that is written in PTX.
pub(super) fn inline_ptx<'b, 'c>(
    mlir: &'b MlirBuilder<'c>,
    ptx: &str,
    constraints: &str,
    operands: &[Reg],
) -> PendingOp<'b, 'c> {
    mlir.op("llvm.inline_asm", operands)
        .with("asm_string", mlir.string(ptx))
        .with("constraints", mlir.string(constraints))
}
