//! The `.pfx` reader refuses a file, or gives a program whose code can be mapped and whose calls can be prepared.

#![no_main]

use primfuse_runtime::Device;
use primfuse_runtime::saved::{Extent, InputSpec, MAGIC, SavedProgram};

const ALIGNMENT: usize = 64;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes);
    resealed(bytes).inspect(|file| read(file));
});

fn read(file: &[u8]) {
    let Ok(saved) = SavedProgram::from_bytes(file) else { return };
    // SAFETY: the code is mapped, but never run.
    let Ok(program) = (unsafe { saved.load(Device::Cpu) }) else { return };
    for growth in [0, 1, 1 << 40] {
        let extent = |extent: &Extent| match *extent {
            Extent::Fixed(extent) => extent,
            Extent::Dynamic { dimension, scale, offset } => {
                saved.dimensions()[dimension].example.wrapping_add(growth).wrapping_mul(scale).wrapping_add(offset)
            }
        };
        let shape = |input: &InputSpec| input.shape.iter().map(extent).collect();
        let shapes: Vec<Vec<i64>> = saved.inputs().iter().map(shape).collect();
        let inputs: Vec<_> =
            saved.inputs().iter().zip(&shapes).map(|(input, shape)| (input.dtype, &shape[..])).collect();
        let _ = program.prepare(&inputs).map_err(|error| error.to_string());
    }
}

/// The file with its lengths and checksum made right again, or no mutation would get past them. The manifest ends at
/// the first zero, the weights keep their length, and the version stays, so that each version's reader is reached.
fn resealed(file: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = file.split_at_checked(2 * ALIGNMENT)?;
    let weights_length = u64::from_le_bytes(*header[64..].first_chunk()?) as usize;
    let (body, weights) = body.split_at(body.len().checked_sub(weights_length)?);
    let (manifest, rest) = body.split_at(body.iter().position(|&byte| byte == 0)?);
    let sections = [manifest, &rest[rest.iter().position(|&byte| byte != 0)?..], weights];

    let mut sealed = [&MAGIC[..], &header[8..16], &[0; blake3::OUT_LEN]].concat();
    sealed.extend(sections.iter().flat_map(|section| (section.len() as u64).to_le_bytes()));
    for section in sections {
        sealed.resize(sealed.len().next_multiple_of(ALIGNMENT), 0);
        sealed.extend_from_slice(section);
    }
    let checksum = blake3::hash(&sealed[48..]);
    sealed[16..48].copy_from_slice(checksum.as_bytes());
    Some(sealed)
}
