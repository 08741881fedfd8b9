//! A thread's memory for packed factors and unfinished sums.

use std::cell::RefCell;
use std::ptr;

use super::STRIP_ROWS;
use super::blocks::Block;
use super::vectors::LINE;

thread_local! {
    static MEMORY: RefCell<[Vec<f32>; 3]> = RefCell::default();
}

/// Where a block's data goes. Each part starts on a cache line, and is valid until the thread's next room.
pub(super) struct Room {
    pub panels: *mut f32,
    /// The sums of earlier blocks, each microkernel's together. The result's rows would compete for places in the cache.
    pub sums: *mut f32,
    strips: *mut f32,
    /// The elements from one row's strip to the next's. Zero where all strips take the same place.
    row_pitch: usize,
}

impl Room {
    /// A part keeps its contents unless it must grow, which no block that needs those contents asks.
    pub fn for_block(block: &Block, panel_width: usize) -> Self {
        let [rows, columns, depth] = block.tile.sides;
        let [rows, columns] = [rows.next_multiple_of(STRIP_ROWS), columns.next_multiple_of(panel_width)];
        let row = depth.next_multiple_of(LINE);
        MEMORY.with_borrow_mut(|[panels, sums, strips]| {
            let (strips, row_pitch) = match block.kept_factor {
                _ if block.is_left_in_place => (ptr::null_mut(), 0),
                Some(_) => (
                    reserve(strips, rows * block.all_terms.next_multiple_of(LINE)).wrapping_add(block.first * rows),
                    row,
                ),
                None => (reserve(strips, STRIP_ROWS * row), 0),
            };
            Self { panels: reserve(panels, depth * columns), sums: reserve(sums, rows * columns), strips, row_pitch }
        })
    }

    /// The strip that starts with the row `top`.
    pub fn strip(&self, top: usize) -> *mut f32 {
        self.strips.wrapping_add(top * self.row_pitch)
    }
}

fn reserve(memory: &mut Vec<f32>, elements: usize) -> *mut f32 {
    if memory.len() < elements + LINE {
        *memory = vec![0.0; elements + LINE];
    }
    let start = memory.as_mut_ptr();
    start.wrapping_add(start.align_offset(LINE * size_of::<f32>()))
}
