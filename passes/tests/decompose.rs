//! Custom lowerings and the settings of `decompose`. The refs themselves are tested against PyTorch.

use primfuse_dialects::{Error, Module, parse, verify};
use primfuse_passes::{Lowerings, decompose, has_ref};

fn decomposed(text: &str, lowerings: &Lowerings) -> String {
    let module = Module::from(decompose(parse(text, "test.mlir").unwrap().main().unwrap(), lowerings).unwrap());
    verify(&module).unwrap();
    module.to_string()
}

const LEAKY_RELU: &str = "func @f(%x: tensor<4xf32, contiguous>) {
  %0 = aten.leaky_relu.default(%x) : tensor<4xf32>
  return %0
}";

#[test]
fn a_lowering_overrides_a_ref_and_receives_its_defaults() {
    let mut lowerings = Lowerings::default();
    lowerings.insert("aten::leaky_relu", |_, args| Ok(vec![args[0].tensor()?.pow(args[1].as_scalar().unwrap())]));
    let text = decomposed(LEAKY_RELU, &lowerings);
    assert!(text.contains("prims.pow") && text.contains("value = 0.00999"), "{text}");
}

#[test]
fn a_lowering_that_declines_leaves_the_op_opaque() {
    let mut lowerings = Lowerings::default();
    lowerings.insert("aten.leaky_relu", |_, _| Err(Error::unsupported("not this one")));
    assert!(decomposed(LEAKY_RELU, &lowerings).contains("aten.leaky_relu.default"));
}

#[test]
fn determinism_leaves_accumulation_on_a_gpu_to_pytorch() {
    let text = "func @f(%x: tensor<4xf32, cuda:0, contiguous>, %i: tensor<4xi64, cuda:0, contiguous>) {
      %0 = aten.scatter_add.default(%x, 0, %i, %x) : tensor<4xf32, cuda:0>
      return %0
    }";
    let mut lowerings = Lowerings::default();
    assert!(decomposed(text, &lowerings).contains("prims.scatter"));
    lowerings.deterministic = true;
    assert!(decomposed(text, &lowerings).contains("aten.scatter_add"));
}

#[test]
fn derived_forms_count_as_refs() {
    assert!(["aten::add_", "aten._foreach_mul_.Scalar", "aten.permute_copy.default"].into_iter().all(has_ref));
    assert!(!has_ref("aten.linalg_qr.default") && !has_ref("mine.add"));
}
