//! docs/prims.md says of each prim what its declaration does.

use std::collections::BTreeMap;

use pretty_assertions::assert_eq;
use primfuse::ir::{DType, Prim, ScalarOp};

/// The rows of the tables under `heading`: for each name in a first cell, the other cells.
fn rows(heading: &str) -> BTreeMap<&'static str, Vec<&'static str>> {
    let section = include_str!("../../docs/prims.md").split("\n## ").find(|section| section.starts_with(heading));
    let lines = section.unwrap().lines().filter(|line| line.starts_with("| `"));
    let named_rows = lines.flat_map(|line| {
        let cells: Vec<&str> = line.split('|').skip(1).map(str::trim).collect();
        quoted(cells[0]).into_iter().map(move |name| (name, cells[1..].to_vec()))
    });
    named_rows.collect()
}

fn quoted(cell: &str) -> Vec<&str> {
    cell.split('`').skip(1).step_by(2).collect()
}

#[test]
fn every_prim_on_tensors_is_listed_with_its_attributes() {
    let listed: BTreeMap<_, _> = rows("On tensors").into_iter().map(|(name, cells)| (name, quoted(cells[1]))).collect();
    assert_eq!(listed, Prim::DECLARED.iter().map(|&(name, attributes)| (name, attributes.to_vec())).collect());
}

#[test]
fn every_elementwise_prim_is_listed_with_its_operands_and_dtypes() {
    let dtypes = |op: ScalarOp| {
        let takes = |dtype: DType| {
            let mut operands = vec![dtype; op.arity()];
            if op == ScalarOp::Select {
                operands[0] = DType::Bool;
            }
            op.result_dtype(&operands, dtype).is_ok()
        };
        let kinds = [
            ("bool", DType::Bool),
            ("integers", DType::I32),
            ("floats", DType::F32),
            ("storage", DType::F16),
            ("complex", DType::C64),
        ];
        kinds.into_iter().filter(|&(_, dtype)| takes(dtype)).map(|(kind, _)| kind).collect::<Vec<_>>().join(", ")
    };
    let describe = |cells: &[&str]| (quoted(cells[0]).len(), cells[1].to_owned());
    let listed: BTreeMap<_, _> =
        rows("Elementwise").into_iter().map(|(name, cells)| (name, describe(&cells))).collect();
    assert_eq!(listed, ScalarOp::ALL.iter().map(|&op| (op.name(), (op.arity(), dtypes(op)))).collect());
}
