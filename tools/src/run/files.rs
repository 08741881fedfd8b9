//! Tensors in `.npy` and `.safetensors` files.

use std::error::Error;
use std::path::Path;

use npyz::{AutoSerialize, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use primfuse::ir::DType;
use primfuse::runtime::{Argument, Element, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::failure::write_file;
use crate::{Failure, Result};

type FileResult<T> = Result<T, Box<dyn Error>>;

/// Each dtype in safetensors, and its kind in NumPy if it has one.
const DTYPES: [(DType, Dtype, Option<TypeChar>); 10] = [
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
];

/// The tensor in a file of either format. Of several, it is the one called `name`.
pub(crate) fn load(path: &Path, name: &str) -> Result<Tensor> {
    let loaded = std::fs::read(path).map_err(Box::from).and_then(|bytes| match bytes[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => from_npy(&bytes),
        [_, _, _, _, _, _, _, _, b'{', ..] => from_safetensors(&bytes, name),
        _ => Err("it is neither a .npy nor a .safetensors file".into()),
    });
    loaded.map_err(|error| Failure::in_file(path, format!("cannot read input `{name}`: {error}")))
}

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

fn from_npy(mut bytes: &[u8]) -> FileResult<Tensor> {
    let header = NpyHeader::from_reader(&mut bytes)?;
    let npyz::DType::Plain(element) = header.dtype() else { return Err("its elements are records".into()) };
    let matches = |(dtype, _, kind): &&(DType, _, _)| {
        *kind == Some(element.type_char()) && dtype.size() as u64 == element.size_field()
    };
    let &(dtype, ..) = DTYPES.iter().find(matches).ok_or_else(|| format!("the dtype `{element}` is not supported"))?;
    let mut bytes = bytes.to_vec();
    if element.endianness() == Endianness::Big {
        bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let shape: Vec<i64> = header.shape().iter().map(|&extent| extent as i64).collect();
    if header.order() == Order::C {
        return from_stored(dtype, &shape, bytes);
    }
    let reversed = |dims: &[i64]| dims.iter().rev().copied().collect::<Vec<_>>();
    let transposed = from_stored(dtype, &reversed(&shape), bytes)?;
    Ok(transposed.as_strided(&shape, &reversed(transposed.strides()), 0)?)
}

fn from_safetensors(bytes: &[u8], name: &str) -> FileResult<Tensor> {
    let file = SafeTensors::deserialize(bytes)?;
    let mut names = file.names();
    names.sort_unstable();
    let view = file.tensor(if let [only] = names[..] { only } else { name });
    let view = view.map_err(|_| format!("the tensors in the file are called {}", names.join(", ")))?;
    let known = DTYPES.iter().find(|(_, own, _)| *own == view.dtype());
    let &(dtype, ..) = known.ok_or_else(|| format!("the dtype {} is not supported", view.dtype()))?;
    from_stored(dtype, &view.shape().iter().map(|&extent| extent as i64).collect::<Vec<_>>(), view.data().into())
}

fn from_stored(dtype: DType, shape: &[i64], mut bytes: Vec<u8>) -> FileResult<Tensor> {
    if dtype == DType::Bool {
        bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
    }
    Ok(Tensor::from_bytes(dtype, shape, &bytes)?)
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
        DType::BF16 => Err("NumPy has no bf16: use .safetensors".into()),
        DType::F32 => write::<f32>(tensor),
        DType::F64 => write::<f64>(tensor),
    }
}

fn to_safetensors(tensors: &[Tensor]) -> FileResult<Vec<u8>> {
    let contents = tensors.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>, _>>()?;
    let mut views = Vec::new();
    for (position, (tensor, bytes)) in tensors.iter().zip(&contents).enumerate() {
        let &(_, dtype, _) = DTYPES.iter().find(|(own, ..)| *own == tensor.dtype()).ok_or("unknown dtype")?;
        let shape = tensor.shape().iter().map(|&extent| extent as usize).collect();
        views.push((format!("output{position}"), TensorView::new(dtype, shape, bytes)?));
    }
    Ok(safetensors::serialize(views, None)?)
}
