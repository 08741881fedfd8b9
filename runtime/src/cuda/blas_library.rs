//! Finding cuBLASLt.
//!
//! The types are cudarc's, but the library is opened here: cudarc's loader takes no path, knows no version after the
//! one that it was built for, and panics if it finds nothing.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t, cublasLtMatmulAlgo_t, cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t,
    cublasLtMatmulHeuristicResult_t, cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t,
    cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, cudaDataType,
};
use libloading::Library;

use super::context::driver_version;
use crate::{Error, Result};

/// The major versions that have all the functions below, best first.
const VERSIONS: [i32; 2] = [13, 12];

const IN_WHEELS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cublas/lib"];

/// A `cublasStatus_t`, as an integer, since later versions may add values.
pub(super) type Status = c_int;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($param:ty),*) -> $result:ty;)*) => {
        /// The library's functions.
        pub(super) struct Blas {
            $(pub $field: unsafe extern "C" fn($($param),*) -> $result,)*
            _library: Library,
        }

        impl Blas {
            fn open(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: NVIDIA's initialisers have no preconditions. The types are those of `cublasLt.h`, and the
                // functions are kept beside their library.
                unsafe {
                    let library = Library::new(path.as_os_str())?;
                    Ok(Self { $($field: *library.get(stringify!($symbol))?,)* _library: library })
                }
            }
        }
    };
}

functions! {
    create = cublasLtCreate(*mut cublasLtHandle_t) -> Status;
    status_text = cublasLtGetStatusString(Status) -> *const c_char;
    create_layout = cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType, u64, u64, i64) -> Status;
    set_layout = cublasLtMatrixLayoutSetAttribute(
        cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, *const c_void, usize
    ) -> Status;
    destroy_layout = cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t) -> Status;
    create_operation = cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType) -> Status;
    set_operation = cublasLtMatmulDescSetAttribute(
        cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize
    ) -> Status;
    destroy_operation = cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) -> Status;
    create_preference = cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t) -> Status;
    set_preference = cublasLtMatmulPreferenceSetAttribute(
        cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
    ) -> Status;
    destroy_preference = cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) -> Status;
    choose_algorithm = cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
        cublasLtMatmulPreference_t, c_int, *mut cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> Status;
    matmul = cublasLtMatmul(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        *const c_void, *const c_void, cublasLtMatrixLayout_t, *const c_void, cublasLtMatrixLayout_t,
        *const c_void, *const c_void, cublasLtMatrixLayout_t, *mut c_void, cublasLtMatrixLayout_t,
        *const cublasLtMatmulAlgo_t, *mut c_void, usize, *mut c_void
    ) -> Status;
}

impl Blas {
    /// The library, which stays open until the process ends. The driver must have started.
    pub(super) fn get() -> Result<&'static Self> {
        static BLAS: OnceLock<Result<Blas>> = OnceLock::new();
        BLAS.get_or_init(Self::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        if let Some(path) = env::var_os("PRIMFUSE_CUBLASLT").filter(|path| !path.is_empty()) {
            return Self::open(Path::new(&path)).map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                Error::Cuda(format!("cannot open cuBLASLt at {}: {cause}", path.display()))
            });
        }
        let newest = driver_version()? / 1000;
        let usable = VERSIONS.iter().filter(|&&version| version <= newest);
        let names: Vec<String> = usable.map(|version| format!("libcublasLt.so.{version}")).collect();
        // A bare name finds the copy that PyTorch has opened, and those on the system's search path.
        let folders = std::iter::once(PathBuf::new()).chain(folders());
        let mut paths = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        paths.find_map(|path| Self::open(&path).ok()).ok_or_else(|| {
            let advice = "run `pip install nvidia-cublas-cu12`, install the CUDA toolkit, or set PRIMFUSE_CUBLASLT";
            Error::Cuda(format!("matrix products on a GPU need {}: {advice} to its path", names.join(" or ")))
        })
    }

    pub(super) fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library answers any status with a static C string.
        let reason = unsafe { CStr::from_ptr((self.status_text)(status)) }.to_string_lossy();
        Err(Error::Cuda(format!("cuBLASLt error while multiplying matrices: {reason} (code {status})")))
    }
}

/// The folders in which NVIDIA's wheels and toolkits put the library, best first.
fn folders() -> impl Iterator<Item = PathBuf> {
    let variables = |names: &'static [&str]| names.iter().filter_map(env::var_os).map(PathBuf::from);
    // The first argument still names a virtual environment's program, where `current_exe` has followed its link.
    let own = env::args_os().take(1).filter_map(|program| Some(Path::new(&program).parent()?.to_owned()));
    let on_path: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let beside = own.chain(on_path).filter(|bin| bin.is_absolute()).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = variables(&["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"]).chain(beside);
    prefixes.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from)).flat_map(|prefix| {
        let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
        let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
        let packages =
            pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)));
        let wheels = packages.flat_map(|packages| IN_WHEELS.map(|folder| packages.join(folder)));
        wheels.chain(["lib64", "lib"].map(|folder| prefix.join(folder)))
    })
}
