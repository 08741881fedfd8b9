//! Writing each stage of each compilation to the folder that `PRIMFUSE_DUMP` names.

use std::io::{Write, stderr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, process};

use primfuse_dialects::Module;

/// What receives the stages of one compilation, as `<process>-<compilation>/<number>-<stage>.mlir`.
pub(crate) fn dumper() -> impl FnMut(&str, &Module) {
    static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);
    let root = env::var_os("PRIMFUSE_DUMP").filter(|root| !root.is_empty()).map(PathBuf::from);
    let folder =
        root.map(|root| root.join(format!("{}-{}", process::id(), COMPILATIONS.fetch_add(1, Ordering::Relaxed))));
    let mut stages = 0;
    move |stage, module| {
        let Some(folder) = &folder else { return };
        stages += 1;
        let file = folder.join(format!("{stages}-{stage}.mlir"));
        if let Err(error) = fs::create_dir_all(folder).and_then(|()| fs::write(&file, module.to_string())) {
            let _ = writeln!(stderr(), "primfuse: cannot write {}: {error}", file.display());
        }
    }
}
