//! What follows from a program's lines: which values may share storage, and how far each is determined.

use rustc_hash::FxHashMap;

use crate::program::{Line, Program};

/// The ops that may return a view of their first operand. So does every op that updates it.
const VIEWS: &[&str] = &[
    "contiguous",
    "diagonal",
    "flatten",
    "permute",
    "reshape",
    "select",
    "slice",
    "squeeze",
    "transpose",
    "unflatten",
    "unsqueeze",
];
/// The views in which several elements may lie at one address.
const OVERLAPPING_VIEWS: &[&str] = &["expand", "unfold"];

/// How far two right answers may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Accuracy {
    /// In the bits of a NaN.
    Exact,
    /// In the sign of a zero too.
    AnyZero,
    /// By rounding too.
    Rounded,
}

#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub id: usize,
    /// Whether no two elements of the value share memory.
    pub is_writable: bool,
}

/// The state at the end of a program.
pub(crate) struct Facts<'p> {
    storages: FxHashMap<&'p str, Storage>,
    /// For each storage.
    accuracies: Vec<Accuracy>,
}

impl Line {
    fn is_update(&self) -> bool {
        self.op().ends_with('_')
    }
}

impl<'p> Facts<'p> {
    /// `None` if an update's target overlaps itself or a source, where eager's result is undefined.
    pub fn of(program: &'p Program) -> Option<Self> {
        let mut facts = Self { storages: FxHashMap::default(), accuracies: Vec::new() };
        for param in &program.params {
            let storage = Storage { is_writable: param.spacing.expanded.is_none(), ..facts.new_storage() };
            facts.storages.insert(&param.name, storage);
        }
        for line in &program.lines {
            let first = facts.storage(&line.operands[0]);
            let overlaps = |source: &String| facts.storage(source).id == first.id;
            if line.is_update() && (!first.is_writable || line.operands[1..].iter().any(overlaps)) {
                return None;
            }
            let storage = match line.op() {
                op if line.is_update() || VIEWS.contains(&op) => first,
                op if OVERLAPPING_VIEWS.contains(&op) => Storage { is_writable: false, ..first },
                _ => facts.new_storage(),
            };
            let inherited = line.operands.iter().map(|operand| facts.accuracy(operand));
            facts.accuracies[storage.id] = inherited.fold(line.accuracy, Accuracy::max);
            facts.storages.insert(&line.name, storage);
        }
        Some(facts)
    }

    pub fn storage(&self, name: &str) -> Storage {
        self.storages[name]
    }

    pub fn accuracy(&self, name: &str) -> Accuracy {
        self.accuracies[self.storage(name).id]
    }

    fn new_storage(&mut self) -> Storage {
        self.accuracies.push(Accuracy::Exact);
        Storage { id: self.accuracies.len() - 1, is_writable: true }
    }
}
