//! Maps a relocatable ELF object into this process, with no linker.
//!
//! A kernel has code and constants but no variables, so its whole image is written, relocated, and only then made
//! executable. It may call the C math library and nothing else.

use std::collections::HashMap;

use memmap2::{Mmap, MmapMut};
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SectionIndex, SectionKind,
    SymbolIndex, elf,
};

use super::imports;

type EntryPoint = unsafe extern "C" fn(words: *const u64, first_block: i64, end_block: i64) -> u32;

const HOST: Architecture = if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };

/// A jump to the address in the 8 bytes that follow. A library may lie further away than a call can reach.
const STUB: [u8; 8] = match HOST {
    Architecture::Aarch64 => [0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6], // ldr x16, .+8; br x16
    _ => [0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc],                        // jmp [rip + 2]
};

/// A CPU kernel, ready to run.
pub struct NativeCode {
    image: Mmap,
    entry: usize,
}

impl NativeCode {
    /// Loads `object` and finds the kernel named `symbol` in it.
    pub fn load(object: &[u8], symbol: &str) -> Result<Self, String> {
        Self::link(object, symbol).map_err(|reason| format!("cannot load the kernel `{symbol}`: {reason}"))
    }

    /// Runs the blocks `first_block..end_block`, and returns the union of the faults' bits.
    ///
    /// # Safety
    /// `words` must hold the kernel's arguments, with pointers to all the memory that those blocks touch. The CPU
    /// must have the vector width that the kernel was compiled for.
    pub unsafe fn run(&self, words: &[u64], first_block: i64, end_block: i64) -> u32 {
        // SAFETY: `entry` is the offset of a function of this type, and the caller vouches for its arguments.
        unsafe {
            let kernel = std::mem::transmute::<*const u8, EntryPoint>(self.image.as_ptr().add(self.entry));
            kernel(words.as_ptr(), first_block, end_block)
        }
    }

    fn link(object: &[u8], name: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let file = object::File::parse(object)?;
        if file.architecture() != HOST {
            return Err(format!("it was compiled for {:?}", file.architecture()).into());
        }
        let layout = Layout::of(&file)?;
        let mut image = MmapMut::map_anon(layout.bytes.len().max(1))?;
        image[..layout.bytes.len()].copy_from_slice(&layout.bytes);
        for (&index, &start) in &layout.sections {
            for (offset, relocation) in file.section_by_index(index)?.relocations() {
                let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                    (relocation.target(), relocation.flags())
                else {
                    return Err("it is not an ELF object".into());
                };
                let target =
                    layout.symbols.get(&symbol).ok_or("it refers to a section that is not code or constants")?;
                let target = (image.as_ptr() as i64 + *target as i64).wrapping_add(relocation.addend());
                let place = image.get_mut(start.saturating_add(offset as usize)..).ok_or("it is damaged")?;
                relocate(r_type, place, target).ok_or_else(|| format!("a relocation of type {r_type} failed"))?;
            }
        }
        let entry = file.symbol_by_name(name).filter(|symbol| symbol.is_definition());
        let entry = entry.and_then(|symbol| layout.symbols.get(&symbol.index())).ok_or("the object lacks it")?;
        Ok(Self { image: image.make_exec()?, entry: *entry })
    }
}

/// The image before relocation, and where things lie in it. An imported symbol lies at its stub.
#[derive(Default)]
struct Layout {
    bytes: Vec<u8>,
    sections: HashMap<SectionIndex, usize>,
    symbols: HashMap<SymbolIndex, usize>,
}

impl Layout {
    fn of(file: &object::File) -> Result<Self, Box<dyn std::error::Error>> {
        let mut layout = Self::default();
        for section in file.sections() {
            let is_loaded = matches!(section.kind(), SectionKind::Text | SectionKind::ReadOnlyData);
            if is_loaded && section.name()? != ".eh_frame" {
                let start = layout.append(section.data()?, section.align() as usize);
                layout.sections.insert(section.index(), start);
            }
        }
        for symbol in file.symbols() {
            let section = symbol.section_index().and_then(|section| layout.sections.get(&section));
            if let Some(offset) = section.and_then(|start| start.checked_add(symbol.address() as usize)) {
                layout.symbols.insert(symbol.index(), offset.min(layout.bytes.len()));
            } else if symbol.is_undefined() {
                let name = symbol.name()?;
                let address =
                    imports::address(name).ok_or_else(|| format!("it calls the unknown function `{name}`"))?;
                let stub = layout.append(&[STUB, (address as u64).to_le_bytes()].concat(), 16);
                layout.symbols.insert(symbol.index(), stub);
            }
        }
        Ok(layout)
    }

    fn append(&mut self, data: &[u8], align: usize) -> usize {
        let start = self.bytes.len().next_multiple_of(align.clamp(1, 4096));
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(data);
        start
    }
}

/// Makes the 32-bit field at the start of `place` refer to the address `target`.
fn relocate(kind: u32, place: &mut [u8], target: i64) -> Option<()> {
    let here = place.as_ptr() as i64;
    let field = place.first_chunk_mut::<4>()?;
    let distance = i32::try_from(target.wrapping_sub(here)).ok()? as u32;
    let old = u32::from_le_bytes(*field);
    let page_offset = |scale: u32| old | (target as u32 & 0xfff) >> scale << 10;
    let new = match (HOST, kind) {
        (Architecture::X86_64, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32) => distance,
        // The address inside a stub serves as the symbol's entry in the global offset table.
        (Architecture::X86_64, elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX) => {
            distance.wrapping_add(STUB.len() as u32)
        }
        (Architecture::Aarch64, elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26) => old | (distance >> 2) & 0x03ff_ffff,
        (Architecture::Aarch64, elf::R_AARCH64_ADR_PREL_PG_HI21) => {
            let pages = ((target >> 12) - (here >> 12)) as u32;
            old | (pages & 3) << 29 | (pages >> 2 & 0x7ffff) << 5
        }
        (Architecture::Aarch64, elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC) => page_offset(0),
        (Architecture::Aarch64, elf::R_AARCH64_LDST16_ABS_LO12_NC) => page_offset(1),
        (Architecture::Aarch64, elf::R_AARCH64_LDST32_ABS_LO12_NC) => page_offset(2),
        (Architecture::Aarch64, elf::R_AARCH64_LDST64_ABS_LO12_NC) => page_offset(3),
        (Architecture::Aarch64, elf::R_AARCH64_LDST128_ABS_LO12_NC) => page_offset(4),
        _ => return None,
    };
    *field = new.to_le_bytes();
    Some(())
}
