//! Errors as C sees them: a result of null or false, and a message for the thread.

use std::cell::RefCell;
use std::error::Error;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// The result of `work`, or else `failed`. No panic passes.
pub(crate) fn or<T>(failed: T, work: impl FnOnce() -> Result<T>) -> T {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err("internal error in primfuse".into())).unwrap_or_else(|error| {
        LAST.set(c_string(&error.to_string()));
        failed
    })
}

pub(crate) fn last() -> *const c_char {
    LAST.with_borrow(|message| message.as_ptr())
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// # Safety
///
/// `pointer` must be null or valid.
pub(crate) unsafe fn given<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller vouches for the pointer.
    Ok(unsafe { pointer.as_ref() }.ok_or_else(|| format!("`{name}` is null"))?)
}

/// # Safety
///
/// `first` must be null, or valid for `count` items.
pub(crate) unsafe fn list<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller vouches for the items.
    Ok(if count == 0 { &[] } else { unsafe { given(first, name).map(|_| std::slice::from_raw_parts(first, count))? } })
}
