//! The PTX for the words that `select` has chosen.

use std::collections::HashMap;

use super::builder::{MlirBuilder, Reg};
use super::gpu_memory::inline_ptx;
use super::types::Ty;
use crate::select::Word;

/// The vector of type `ty` whose registers are `words`. `regs` has each value of the kernel that they read.
pub(super) fn lower(mlir: &MlirBuilder, words: &[Word], regs: &[Reg], ty: Ty) -> Reg {
    let mut emitter = Emitter { mlir, regs, emitted: HashMap::new() };
    mlir.unpack(mlir.join(&Vec::from_iter(words.iter().map(|word| emitter.word(word)))), ty)
}

struct Emitter<'a, 'c> {
    mlir: &'a MlirBuilder<'c>,
    regs: &'a [Reg],
    /// LLVM does not merge equal inline PTX.
    emitted: HashMap<&'a Word, Reg>,
}

impl<'a> Emitter<'a, '_> {
    fn word(&mut self, word: &'a Word) -> Reg {
        if let Some(&reg) = self.emitted.get(word) {
            return reg;
        }
        let mlir = self.mlir;
        let reg = match word {
            &Word::Constant(bits) => mlir.constant(Ty::I32, bits.into()),
            // `ptxas` folds this into the instruction that reads it, but not the shift that LLVM would make.
            Word::Lanes(places) if places.len() == 2 && places[0] == places[1] => {
                let half = mlir.pick(&[self.regs[places[0].0.index()]], [places[0].1]);
                inline_ptx(mlir, "mov.b32 $0, {$1, $1};", "=r,h", &[half]).result(Ty::I32)
            }
            Word::Lanes(places) => {
                let lanes = places.iter().map(|&(value, lane)| mlir.pick(&[self.regs[value.index()]], [lane]));
                mlir.pack(mlir.join(&lanes.collect::<Vec<_>>()), 32)
            }
            Word::ShiftRight(x, bits) => {
                mlir.uniform("arith.shrui", &[self.word(x), mlir.constant(Ty::I32, (*bits).into())])
            }
            Word::Permute(parts, selector) => self.ptx(&format!("prmt.b32 $0, $1, $2, {selector:#x};"), &parts[..]),
            // As two ops, each with a constant, this would stay two instructions.
            Word::Mask { x, keep, flip } => {
                self.ptx(&format!("lop3.b32 $0, $1, {keep:#x}, {flip:#x}, 0x6a;"), std::slice::from_ref(x))
            }
            Word::Add(parts) => self.ptx("add.rn.f32 $0, $1, $2;", &parts[..]),
            Word::Fma(dtype, parts) => self.ptx(&format!("fma.rn.{dtype}x2 $0, $1, $2, $3;"), &parts[..]),
            Word::Extreme(op, dtype, parts) => {
                self.ptx(&format!("{}.NaN.{dtype}x2 $0, $1, $2;", op.name()), &parts[..])
            }
            &Word::RoundHigh((value, lane)) => {
                let x = mlir.pick(&[self.regs[value.index()]], [lane]);
                inline_ptx(mlir, "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", &[x]).result(Ty::I32)
            }
        };
        self.emitted.insert(word, reg);
        reg
    }

    fn ptx(&mut self, ptx: &str, operands: &'a [Word]) -> Reg {
        let operands: Vec<Reg> = operands.iter().map(|operand| self.word(operand)).collect();
        inline_ptx(self.mlir, ptx, &format!("=r{}", ",r".repeat(operands.len())), &operands).result(Ty::I32)
    }
}
