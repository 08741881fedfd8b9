//! Finding libdevice, the bitcode of NVIDIA's math library.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Error, Result};

/// How the names of its functions start.
pub(crate) const PREFIX: &str = "__nv_";

const FILE: &str = "libdevice.10.bc";
const IN_TOOLKIT: &str = "nvvm/libdevice";
const IN_WHEELS: &[&str] =
    &["triton/backends/nvidia/lib", "nvidia/cuda_nvcc/nvvm/libdevice", "nvidia/cu13/nvvm/libdevice"];

struct Library {
    preferred: Option<PathBuf>,
    bitcode: Option<Arc<[u8]>>,
}

static LIBRARY: Mutex<Library> = Mutex::new(Library { preferred: None, bitcode: None });

/// Says where to look for libdevice first: the file itself, a CUDA toolkit, or a Python `site-packages` folder.
///
/// The variable `PRIMFUSE_LIBDEVICE` overrides this. After it come the running and the active Python environment,
/// `CUDA_HOME`, `CUDA_PATH` and the usual places of a toolkit.
pub fn set_libdevice(path: impl Into<PathBuf>) {
    *LIBRARY.lock().unwrap_or_else(PoisonError::into_inner) = Library { preferred: Some(path.into()), bitcode: None };
}

/// The library's contents, read once.
pub(crate) fn bitcode() -> Result<Arc<[u8]>> {
    let mut library = LIBRARY.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(bitcode) = &library.bitcode {
        return Ok(bitcode.clone());
    }
    let path = env::var_os("PRIMFUSE_LIBDEVICE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = path.or_else(|| library.preferred.iter().cloned().chain(roots()).find_map(|root| find_under(&root)));
    let path = path.ok_or_else(|| Error::Libdevice("this kernel needs NVIDIA's libdevice, which is missing".into()))?;
    let bitcode = std::fs::read(&path)
        .map_err(|error| Error::Libdevice(format!("cannot read libdevice at {}: {error}", path.display())))?;
    Ok(library.bitcode.insert(bitcode.into()).clone())
}

fn find_under(root: &Path) -> Option<PathBuf> {
    let folders = IN_WHEELS.iter().chain(&[IN_TOOLKIT, "libdevice", ""]);
    std::iter::once(root.into()).chain(folders.map(|folder| root.join(folder).join(FILE))).find(|path| path.is_file())
}

/// The `site-packages` folders and toolkits that may hold it, best first.
fn roots() -> impl Iterator<Item = PathBuf> {
    let variables = |names: &'static [&str]| names.iter().filter_map(env::var_os).map(PathBuf::from);
    // The first argument still names a virtual environment's interpreter, where `current_exe` has followed its link.
    let programs = env::args_os().take(1).map(PathBuf::from).chain(env::current_exe());
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let prefixes = (programs.filter_map(|program| Some(program.parent()?.parent()?.into())))
        .chain(variables(&["VIRTUAL_ENV", "CONDA_PREFIX"]))
        .chain(on_path.into_iter().filter_map(|bin| Some(bin.parent()?.into())))
        .chain(variables(&["HOME"]).map(|home| home.join(".local")));
    let toolkits = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr/lib/nvidia-cuda-toolkit"];
    (prefixes.flat_map(|prefix: PathBuf| package_folders(&prefix).into_iter().chain([prefix])))
        .chain(variables(&["CUDA_HOME", "CUDA_PATH"]))
        .chain(toolkits.map(PathBuf::from))
}

fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let mut folders: Vec<_> =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name))).collect();
    folders.sort();
    folders
}
