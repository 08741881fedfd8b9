use pretty_assertions::assert_eq;
use primfuse_dialects::{DType, Device};
use primfuse_runtime::{Error, Geometry, Tensor};

use crate::counting;

#[test]
fn views_read_and_write_their_base() {
    let base = counting(7);
    let view = base.as_strided(&[2, 2], &[1, 3], 1).unwrap();
    assert_eq!(view.to_vec::<i32>().unwrap(), [1, 4, 2, 5]);
    view.copy_from(&Tensor::from_slice(&[2, 2], &[-1, -2, -3, -4]).unwrap()).unwrap();
    assert_eq!(base.to_vec::<i32>().unwrap(), [0, -1, -3, 3, -2, -4, 6]);
}

#[test]
fn impossible_tensors_are_errors() {
    let message = |result: Result<Tensor, Error>| result.unwrap_err().to_string();
    assert_eq!(message(Tensor::from_slice(&[3], &[true])), "tensor<3xbool, contiguous> has 3 elements, not 1");
    assert_eq!(
        message(counting(4).as_strided(&[2], &[3], 1)),
        "tensor<2xi32, strides [3]> at offset 1 lies outside its storage"
    );
    let vast = Geometry::contiguous(DType::F64, Device::Cpu, &[1 << 40, 1 << 40]);
    assert!(matches!(Tensor::empty(&vast), Err(Error::OutOfMemory(_))));
    assert!(counting(4).to_vec::<f32>().is_err());
}

#[test]
fn a_missing_gpu_is_an_error() {
    assert!(matches!(counting(1).to_device(Device::Cuda(200)), Err(Error::Cuda(_))));
}
