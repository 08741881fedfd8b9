//! The kernels in memory: those that programs hold, and a few more that were in use lately.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use primfuse_dialects::Device;
use primfuse_runtime::Kernel;

use super::Key;

/// Enough for a model that is dropped and compiled again. The disk cache has the rest.
const IDLE_KERNELS: usize = 128;

/// Filled by the first thread that needs the kernel, while others wait.
type Cell = Arc<Mutex<Option<Arc<Kernel>>>>;

#[derive(Default)]
struct Table {
    /// Each with the number of its last request.
    cells: HashMap<(Key, Device), (Cell, u64)>,
    requests: u64,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn cell(key: Key, device: Device) -> Cell {
    let Table { cells, requests } = &mut *table();
    *requests += 1;
    let (cell, last_request) = cells.entry((key, device)).or_default();
    *last_request = *requests;
    cell.clone()
}

/// Unloads the kernels that nothing holds, but for the latest.
pub(super) fn drop_idle() {
    let mut table = table();
    let idle = table.cells.iter().filter(|(_, (cell, _))| is_idle(cell));
    let mut idle: Vec<_> = idle.map(|(&key, &(_, last_request))| (last_request, key)).collect();
    idle.sort_unstable_by_key(|&(last_request, _)| std::cmp::Reverse(last_request));
    let dropped: Vec<_> = idle.iter().skip(IDLE_KERNELS).map(|(_, key)| table.cells.remove(key)).collect();
    // Unloading waits for a GPU, which other threads' compilations need not.
    drop(table);
    drop(dropped);
}

/// A cell is handed out only under the table's lock, so one that no thread has cannot be locked.
fn is_idle(cell: &Cell) -> bool {
    let is_unheld = |kernel: &Option<Arc<Kernel>>| kernel.as_ref().is_none_or(|kernel| Arc::strong_count(kernel) == 1);
    Arc::strong_count(cell) == 1 && is_unheld(&cell.lock().unwrap_or_else(PoisonError::into_inner))
}
