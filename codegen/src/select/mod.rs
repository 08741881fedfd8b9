//! Instruction selection for narrow numbers on a GPU.
//!
//! Memory leaves a kernel a few instructions to spend on each byte. Lane by lane, cutting a number out of its word,
//! widening it and rounding the result takes more than that. So `lanes` works out what each lane holds, and `words`
//! computes the floats that it can straight from the loaded words, two to a register. The results are the same to the bit.

mod lanes;
#[cfg(test)]
mod tests;
mod words;

use primfuse_dialects::{Function, Op, Value};

use self::lanes::Facts;
pub(crate) use self::words::Word;

/// The values of a kernel that are computed by words, and the ops that this leaves unused.
pub(crate) struct Selection {
    words: Vec<Option<Vec<Word>>>,
    used: Vec<bool>,
}

impl Selection {
    /// For a legalised kernel.
    pub fn new(kernel: &Function) -> Self {
        let mut ops = Vec::new();
        kernel.body.walk(&mut |op| ops.push(op));
        let facts = Facts::new(kernel, &ops);
        let mut selection = Self { words: vec![None; kernel.types.len()], used: vec![false; kernel.types.len()] };
        // A region's ops follow their parent in the walk, so what it yields is marked before they are reached.
        let yielded = ops.iter().flat_map(|op| &op.regions).flat_map(|region| &region.results);
        yielded.for_each(|value| selection.used[value.index()] = true);
        for op in ops.into_iter().rev() {
            if selection.needs(op) {
                selection.choose(op, &facts);
            }
        }
        selection
    }

    /// The registers of the result of `op`, unless the op is lowered as it stands.
    pub fn words(&self, op: &Op) -> Option<&[Word]> {
        self.words[op.results.first()?.index()].as_deref()
    }

    /// Whether `op` has to be lowered. LLVM would not remove dead inline PTX.
    pub fn needs(&self, op: &Op) -> bool {
        op.kind.has_effects() || op.results.iter().any(|result| self.used[result.index()])
    }

    fn choose(&mut self, op: &Op, facts: &Facts) {
        let mut mark = |value: Value| self.used[value.index()] = true;
        match words::select(op, facts) {
            Some(words) => {
                words.iter().for_each(|word| word.visit_values(&mut mark));
                self.words[op.results[0].index()] = Some(words);
            }
            None => op.operands.iter().copied().for_each(mark),
        }
    }
}
