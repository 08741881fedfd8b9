//! Room for the terms of a polynomial while it is built. Most live for less time than `malloc` and `free` would take.

use std::cell::RefCell;

use bumpalo::Bump;

thread_local! {
    static ARENA: RefCell<Bump> = RefCell::default();
}

/// One vast polynomial must not keep its memory for the rest of the thread's life.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// Lends the thread's arena to `work`. Building one expression builds others, so only the outermost call empties it.
pub(super) fn with_scratch<T>(work: impl FnOnce(&Bump) -> T) -> T {
    ARENA.with(|arena| {
        let result = work(&arena.borrow());
        match arena.try_borrow_mut() {
            Ok(mut idle) if idle.allocated_bytes() > MAX_KEPT_BYTES => *idle = Bump::new(),
            Ok(mut idle) => idle.reset(),
            Err(_) => {}
        }
        result
    })
}
