//! `primfuse._primfuse`, the extension module. `primfuse/_primfuse.pyi` lists what Python sees of it.

mod calls;
mod error;
mod fork;
mod fx;
mod host;
mod interrupt;
mod lowerings;
mod program;
mod random_programs;
mod ranges;
mod reference;
mod report;
mod saved;
mod schemas;
mod torch;

use std::collections::BTreeMap;
use std::ffi::OsString;

use primfuse::ir::{DType, Device};
use primfuse::passes::MatrixProduct;
use pyo3::prelude::*;

#[pyfunction]
fn stats() -> (u64, u64, u64, BTreeMap<String, u64>) {
    let stats = primfuse::stats();
    (stats.kernels_compiled, stats.kernels_launched, stats.cache_hits, stats.fallback_ops)
}

#[pyfunction]
fn reset_stats() {
    primfuse::reset_stats();
}

#[pyfunction]
fn has_ref(name: &str) -> bool {
    primfuse::passes::has_ref(name)
}

#[pyfunction]
fn eager_takes(name: &str, dtypes: Vec<String>, on_gpu: bool) -> bool {
    let known: Option<Vec<DType>> = dtypes.iter().map(|dtype| DType::from_name(dtype)).collect();
    known.is_some_and(|dtypes| primfuse::passes::eager_takes(name, &dtypes, device(on_gpu)))
}

/// See [`primfuse::passes::has_few_queries`].
#[pyfunction]
fn has_few_queries(queries: i64, sharing_heads: i64) -> bool {
    primfuse::passes::has_few_queries(queries, sharing_heads)
}

/// See [`primfuse::passes::is_brief_attention`].
#[pyfunction]
fn is_brief_attention(sides: [i64; 6]) -> bool {
    primfuse::passes::is_brief_attention(sides)
}

/// See [`primfuse::passes::is_cached_attention`].
#[pyfunction]
fn is_cached_attention(sides: [i64; 6]) -> bool {
    primfuse::passes::is_cached_attention(sides)
}

/// See [`primfuse::passes::is_tf32_in_doubt`].
#[pyfunction]
fn is_tf32_in_doubt(channels: [i64; 2], multiplications: f64) -> bool {
    primfuse::passes::is_tf32_in_doubt(channels, multiplications)
}

/// See [`MatrixProduct::padding`].
#[pyfunction]
fn product_padding(dtype: &str, on_gpu: bool, sides: [u64; 3], transposed: [bool; 2]) -> Option<[u64; 3]> {
    MatrixProduct { dtype: DType::from_name(dtype)?, device: device(on_gpu), sides, transposed }.padding()
}

/// See [`primfuse::passes::best_saved_channels_last`].
#[pyfunction]
fn best_saved_channels_last(
    #[pyo3(from_py_with = fork::extract)] forward: fx::Graph,
    #[pyo3(from_py_with = fork::extract)] settings: program::Settings,
    saved: Vec<usize>,
) -> error::Result<Vec<usize>> {
    interrupt::interruptible(|| {
        let lowerings = settings.lowerings()?;
        // What is wrong with the graph is reported when it is compiled.
        let Ok(prims) = primfuse::passes::decompose(&forward.function()?, &lowerings) else { return Ok(Vec::new()) };
        Ok(primfuse::passes::best_saved_channels_last(&prims, lowerings.convolutions, &saved))
    })
}

/// See [`primfuse::keep_kernels`].
#[pyfunction]
fn keep_kernels(kernels: Vec<primfuse::KeptKernel>) {
    primfuse::keep_kernels(&kernels);
}

/// See [`primfuse::is_library_work`].
#[pyfunction]
fn is_library_work(name: &str) -> bool {
    primfuse::is_library_work(name)
}

fn device(on_gpu: bool) -> Device {
    if on_gpu { Device::Cuda(0) } else { Device::Cpu }
}

/// The console script `primfuse-opt`.
#[pyfunction]
fn opt_main(py: Python) -> PyResult<i32> {
    run_tool(py, primfuse_tools::opt)
}

/// The console script `primfuse-run`.
#[pyfunction]
fn run_main(py: Python) -> PyResult<i32> {
    run_tool(py, primfuse_tools::run)
}

fn run_tool(py: Python, tool: fn(Vec<OsString>) -> i32) -> PyResult<i32> {
    let args = py.import("sys")?.getattr("argv")?.extract()?;
    // Python's handler only sets a flag, which nothing would look at until the tool had finished.
    let signal = py.import("signal")?;
    let interrupt = signal.getattr("SIGINT")?;
    let handler = signal.call_method1("signal", (&interrupt, signal.getattr("SIG_DFL")?))?;
    let status = py.detach(|| tool(args));
    signal.call_method1("signal", (interrupt, handler))?;
    Ok(status)
}

#[pymodule]
fn _primfuse(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add_class::<program::Program>()?;
    module.add_class::<report::Report>()?;
    module.add_function(wrap_pyfunction!(report::account, module)?)?;
    module.add_class::<saved::SavedProgram>()?;
    module.add_function(wrap_pyfunction!(saved::export, module)?)?;
    module.add_class::<lowerings::Node>()?;
    module.add_class::<random_programs::RandomProgram>()?;
    module.add_function(wrap_pyfunction!(stats, module)?)?;
    module.add_function(wrap_pyfunction!(reset_stats, module)?)?;
    module.add_function(wrap_pyfunction!(has_ref, module)?)?;
    module.add_function(wrap_pyfunction!(eager_takes, module)?)?;
    module.add_function(wrap_pyfunction!(has_few_queries, module)?)?;
    module.add_function(wrap_pyfunction!(is_brief_attention, module)?)?;
    module.add_function(wrap_pyfunction!(is_cached_attention, module)?)?;
    module.add_function(wrap_pyfunction!(is_tf32_in_doubt, module)?)?;
    module.add_function(wrap_pyfunction!(keep_kernels, module)?)?;
    module.add_function(wrap_pyfunction!(is_library_work, module)?)?;
    module.add_function(wrap_pyfunction!(product_padding, module)?)?;
    module.add_function(wrap_pyfunction!(best_saved_channels_last, module)?)?;
    module.add_function(wrap_pyfunction!(torch::any_is_lazy, module)?)?;
    module.add_function(wrap_pyfunction!(opt_main, module)?)?;
    module.add_function(wrap_pyfunction!(run_main, module)?)?;
    // Read now, while the file on disk is surely the one that was loaded.
    module.add("BUILD_ID", primfuse::build_id())?;

    let packages: String = py.import("sysconfig")?.call_method1("get_path", ("platlib",))?.extract()?;
    primfuse::codegen::set_libdevice(packages);
    fork::register_hooks(module)
}
