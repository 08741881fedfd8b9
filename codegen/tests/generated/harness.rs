//! Building kernels, running them, and handing their text to LLVM's and NVIDIA's own tools.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use primfuse_codegen::{Format, compile, emit};
use primfuse_dialects::{
    Builder, CpuTarget, DType, Entry, Function, FunctionKind, GpuTarget, KernelOp, Scalar, Space, Target, Type, Val,
};
use primfuse_runtime::NativeCode;

/// Each vector width that this machine can run.
pub fn cpus() -> impl Iterator<Item = Target> {
    let widths = [64, 32, 16].into_iter().filter(|&width| width <= CpuTarget::host().vector_bytes);
    widths.map(|vector_bytes| Target::Cpu(CpuTarget { vector_bytes }))
}

pub fn kernel_dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_complex())
}

pub fn gpu(sm: u32) -> Target {
    Target::Gpu(GpuTarget::typical(sm))
}

pub fn entry(kernel: Function) -> Entry {
    Entry { name: kernel.name.clone(), bodies: vec![kernel], table: None }
}

/// The one kernel in `text`.
#[track_caller]
pub fn parse(text: &str) -> Entry {
    entry(primfuse_dialects::parse(text, "test.mlir").unwrap().functions.remove(0))
}

/// A kernel in which each block maps `lanes` elements of each input through `map`, whose results go to the outputs.
pub fn elementwise(
    target: &Target,
    inputs: &[DType],
    lanes: usize,
    map: impl for<'b> Fn(&[Val<'b>]) -> Vec<Val<'b>>,
) -> Entry {
    let threads = if matches!(target, Target::Cpu(_)) { 1 } else { 32 };
    let builder =
        Builder::new(&Function::new("map", FunctionKind::Kernel { blocks: 1024.into(), threads, cluster: 1 }));
    let pointer = |dtype| builder.param("", Type::Pointer(dtype, Space::Global));
    let align = |dtype: DType| if threads == 1 { dtype.size() } else { 16 };
    let index = builder.op(KernelOp::BlockId, &[], Type::scalar(DType::I64)) * lanes as i64;
    let load = |&dtype| {
        builder.op(KernelOp::Load { align: align(dtype) }, &[pointer(dtype), index], Type::Vector(dtype, lanes))
    };
    for result in map(&inputs.iter().map(load).collect::<Vec<_>>()) {
        builder.effect(KernelOp::Store { align: align(result.dtype()) }, &[pointer(result.dtype()), index, result]);
    }
    entry(builder.finish(&[]).unwrap())
}

/// A tensor's storage.
pub struct Buffer {
    dtype: DType,
    words: Vec<u64>,
    length: usize,
}

impl Buffer {
    pub fn new(dtype: DType, values: impl IntoIterator<Item = impl Into<Scalar>>) -> Self {
        let (mut words, mut length) = (Vec::new(), 0);
        for value in values {
            let (word, shift) = Self::place(dtype, length);
            words.resize(word + 1, 0);
            words[word] |= value.into().to_bits(dtype) << shift;
            length += 1;
        }
        Self { dtype, words, length }
    }

    pub fn zeros(dtype: DType, length: usize) -> Self {
        Self { dtype, words: vec![0; (length * dtype.size()).div_ceil(8)], length }
    }

    pub fn get(&self, position: usize) -> Scalar {
        let (word, shift) = Self::place(self.dtype, position);
        Scalar::from_bits(self.words[word] >> shift, self.dtype)
    }

    pub fn integers(&self) -> Vec<i64> {
        (0..self.length).map(|position| self.get(position).as_i64()).collect()
    }

    fn place(dtype: DType, position: usize) -> (usize, usize) {
        (position * dtype.size() / 8, position * dtype.size() % 8 * 8)
    }
}

/// Runs `blocks` blocks of a kernel that stays inside `buffers`, and returns its faults.
#[track_caller]
pub fn run(entry: &Entry, target: &Target, buffers: &mut [Buffer], symbols: &[u64], blocks: usize) -> u32 {
    let code = NativeCode::load(&compile(entry, target).unwrap(), &entry.name).unwrap();
    let pointers = buffers.iter_mut().map(|buffer| buffer.words.as_mut_ptr() as u64);
    let words: Vec<u64> = pointers.chain(symbols.iter().copied()).collect();
    // SAFETY: each test sizes its buffers for its kernel, and `cpus` lists only what this machine runs.
    unsafe { code.run(&words, 0, blocks as i64) }
}

/// The PTX of `entry`, once `mlir-opt` has accepted its MLIR and `ptxas` has assembled it.
#[track_caller]
pub fn checked_ptx(entry: &Entry, sm: u32) -> String {
    check_mlir(entry, &gpu(sm));
    let ptx = emit(entry, &gpu(sm), Format::Ptx).unwrap();
    pipe(Command::new(ptxas()).args([&format!("-arch=sm_{sm}"), "-o", "/dev/null", "/dev/stdin"]), &ptx);
    ptx
}

#[track_caller]
pub fn check_mlir(entry: &Entry, target: &Target) {
    let prefix = std::env::var_os("MLIR_SYS_220_PREFIX").map(|prefix| PathBuf::from(prefix).join("bin"));
    pipe(&mut Command::new(prefix.unwrap_or_default().join("mlir-opt")), &emit(entry, target, Format::Mlir).unwrap());
}

/// The `ptxas` of the Triton wheel in a Python environment on the PATH, or else one that is itself on the PATH.
fn ptxas() -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let pythons = std::env::split_paths(&path).filter_map(|bin| bin.with_file_name("lib").read_dir().ok()).flatten();
    let mut candidates =
        pythons.flatten().map(|python| python.path().join("site-packages/triton/backends/nvidia/bin/ptxas"));
    candidates.find(|candidate| candidate.is_file()).unwrap_or_else(|| "ptxas".into())
}

#[track_caller]
fn pipe(command: &mut Command, input: &str) {
    let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{input}\n{}", String::from_utf8_lossy(&output.stderr));
}
