//! The dtypes of `.npy` and `.safetensors` files, and writing tensors to them.

use std::error::Error;
use std::path::Path;

use npyz::{AutoSerialize, TypeChar, WriteOptions, WriterBuilder};
use primfuse::ir::DType;
use primfuse::runtime::{Argument, Element, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::failure::write_file;
use crate::{Failure, Result};

pub(super) type FileResult<T> = Result<T, Box<dyn Error>>;

/// Each dtype in safetensors, and its kind in NumPy if it has one.
pub(super) const DTYPES: [(DType, Dtype, Option<TypeChar>); 17] = [
    (DType::Bool, Dtype::BOOL, Some(TypeChar::Bool)),
    (DType::U8, Dtype::U8, Some(TypeChar::Uint)),
    (DType::I8, Dtype::I8, Some(TypeChar::Int)),
    (DType::I16, Dtype::I16, Some(TypeChar::Int)),
    (DType::I32, Dtype::I32, Some(TypeChar::Int)),
    (DType::I64, Dtype::I64, Some(TypeChar::Int)),
    (DType::F16, Dtype::F16, Some(TypeChar::Float)),
    (DType::BF16, Dtype::BF16, None),
    (DType::F32, Dtype::F32, Some(TypeChar::Float)),
    (DType::F64, Dtype::F64, Some(TypeChar::Float)),
    (DType::U16, Dtype::U16, Some(TypeChar::Uint)),
    (DType::U32, Dtype::U32, Some(TypeChar::Uint)),
    (DType::U64, Dtype::U64, Some(TypeChar::Uint)),
    (DType::F8E4M3FN, Dtype::F8_E4M3, None),
    (DType::F8E5M2, Dtype::F8_E5M2, None),
    (DType::F8E8M0FNU, Dtype::F8_E8M0, None),
    (DType::C64, Dtype::C64, None),
];

/// Writes `outputs` in the format that the extension of `path` names.
pub(super) fn save(path: &Path, outputs: &[Argument]) -> Result<()> {
    let as_tensor = |output: &Argument| match *output {
        Argument::Size(size) => Tensor::from_slice(&[], &[size]),
        _ => output.tensor().cloned(),
    };
    let tensors = outputs.iter().map(as_tensor).collect::<Result<Vec<_>, _>>()?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let bytes = match (extension.as_str(), &tensors[..]) {
        ("safetensors", _) => to_safetensors(&tensors),
        ("npy", [only]) => to_npy(only),
        ("npy", _) => Err(format!("a .npy file holds one output, not {}: use .safetensors", tensors.len()).into()),
        _ => Err("the name of the output file must end in .npy or .safetensors".into()),
    };
    write_file(path, &bytes.map_err(|error| Failure::in_file(path, error))?)
}

fn to_npy(tensor: &Tensor) -> FileResult<Vec<u8>> {
    fn write<T: Element + AutoSerialize>(tensor: &Tensor) -> FileResult<Vec<u8>> {
        let (mut bytes, shape) = (Vec::new(), tensor.shape().iter().map(|&extent| extent as u64).collect::<Vec<_>>());
        let mut writer = WriteOptions::<T>::new().default_dtype().shape(&shape).writer(&mut bytes).begin_nd()?;
        writer.extend(tensor.to_vec::<T>()?)?;
        writer.finish()?;
        Ok(bytes)
    }
    match tensor.dtype() {
        DType::Bool => write::<bool>(tensor),
        DType::U8 => write::<u8>(tensor),
        DType::I8 => write::<i8>(tensor),
        DType::I16 => write::<i16>(tensor),
        DType::I32 => write::<i32>(tensor),
        DType::I64 => write::<i64>(tensor),
        DType::F16 => write::<half::f16>(tensor),
        DType::C64 | DType::C128 => Err("complex numbers are not written to .npy files: use .safetensors".into()),
        DType::U16 => write::<u16>(tensor),
        DType::U32 => write::<u32>(tensor),
        DType::U64 => write::<u64>(tensor),
        dtype @ (DType::BF16 | DType::F8E4M3FN | DType::F8E5M2 | DType::F8E8M0FNU) => {
            Err(format!("NumPy has no {dtype}: use .safetensors").into())
        }
        DType::F32 => write::<f32>(tensor),
        DType::F64 => write::<f64>(tensor),
    }
}

fn to_safetensors(tensors: &[Tensor]) -> FileResult<Vec<u8>> {
    let contents = tensors.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>, _>>()?;
    let mut views = Vec::new();
    for (position, (tensor, bytes)) in tensors.iter().zip(&contents).enumerate() {
        let &(_, dtype, _) = DTYPES
            .iter()
            .find(|(own, ..)| *own == tensor.dtype())
            .ok_or_else(|| format!("safetensors has no {}", tensor.dtype()))?;
        let shape = tensor.shape().iter().map(|&extent| extent as usize).collect();
        views.push((format!("output{position}"), TensorView::new(dtype, shape, bytes)?));
    }
    Ok(safetensors::serialize(views, None)?)
}
