//! Mapping a relocatable object into this process.

/// A CPU kernel's machine code.
pub enum NativeCode {}

impl NativeCode {
    /// Maps `object`, and finds `symbol` in it.
    pub fn load(_object: &[u8], _symbol: &str) -> Result<Self, String> {
        Err("this build has no loader for native code".into())
    }

    /// Runs a range of blocks, and returns the union of their faults' bits.
    ///
    /// # Safety
    ///
    /// `words` must be valid arguments for the kernel.
    pub unsafe fn run(&self, _words: &[u64], _first_block: i64, _end_block: i64) -> u32 {
        match *self {}
    }
}
