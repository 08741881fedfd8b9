//! Huge pages for large new tensors.
//!
//! The first write to each page of new memory is a fault, and with small pages those take several times as long as a
//! kernel does. Most Linux systems give huge pages only to memory that asks for them.

use std::ops::Range;

const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// From this size on glibc maps each allocation anew. It reuses smaller ones, whose pages are then already there.
const MIN_BYTES: u64 = 32 << 20;

/// Asks for huge pages behind so many `bytes` at `address`, which a kernel is about to write.
pub(crate) fn prefer_huge_pages(address: u64, bytes: u64) {
    #[cfg(target_os = "linux")]
    if let Some(pages) = huge_pages_within(address, bytes) {
        // SAFETY: this advice changes no content. A system that cannot take it reports an error, and keeps small pages.
        unsafe { libc::madvise(pages.start as *mut _, (pages.end - pages.start) as usize, libc::MADV_HUGEPAGE) };
    }
}

/// Only whole pages, so that no memory beyond the tensor's becomes resident.
fn huge_pages_within(address: u64, bytes: u64) -> Option<Range<u64>> {
    let end = address.checked_add(bytes).filter(|_| bytes >= MIN_BYTES)?;
    Some(address.next_multiple_of(HUGE_PAGE_BYTES)..end / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES)
}
