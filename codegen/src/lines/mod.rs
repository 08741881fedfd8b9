//! Source lines, kept out of generated code until it is used.
//!
//! Equal kernels share their code wherever they were written. So a kernel is compiled with each op's number as its
//! line, and [`Numbering::resolve`] then writes in the locations of any entry with the same ops. Ops are numbered, and
//! not distinct locations, because equal kernels may spread their ops over lines differently.

mod directives;

use std::sync::Arc;

use primfuse_dialects::{Block, Entry, Location};

/// The file of which a number is a line.
pub(crate) const NUMBERED_FILE: &str = "ops";

/// The locations that numbers stand for. The first number is 1, since line 0 is no line.
#[derive(Default)]
pub(crate) struct Numbering {
    sources: Vec<Location>,
}

impl Numbering {
    /// A copy of `entry` in which each body and each op has the next number as its location.
    pub fn number(&mut self, entry: &Entry) -> Entry {
        let (mut entry, file) = (entry.clone(), Arc::from(NUMBERED_FILE));
        for body in &mut entry.bodies {
            let function = body.location.clone();
            self.replace(&mut body.location, &function, &file);
            self.number_block(&mut body.body, &function, &file);
        }
        entry
    }

    fn number_block(&mut self, block: &mut Block, function: &Location, file: &Arc<str>) {
        for op in &mut block.ops {
            self.replace(&mut op.location, function, file);
            op.regions.iter_mut().for_each(|region| self.number_block(region, function, file));
        }
    }

    fn replace(&mut self, location: &mut Location, function: &Location, file: &Arc<str>) {
        let numbered =
            Location { file: Some(file.clone()), line: self.sources.len() as u32 + 1, ..Location::default() };
        let own = std::mem::replace(location, numbered);
        self.sources.push(source_of(&own, function).clone());
    }

    /// The location that `number` stands for.
    pub fn source(&self, number: u32) -> Option<&Location> {
        self.sources.get((number as usize).checked_sub(1)?)
    }

    /// `ptx`, with the source's files and lines in the place of the numbers.
    pub fn resolve(&self, ptx: &[u8]) -> Vec<u8> {
        directives::rewrite(&String::from_utf8_lossy(ptx), |number| self.source(number)).into_bytes()
    }
}

/// Where an op is said to come from: its own location, or else its function's.
pub(crate) fn source_of<'a>(own: &'a Location, function: &'a Location) -> &'a Location {
    if own.file.is_some() || own.is_known() && function.file.is_none() { own } else { function }
}
