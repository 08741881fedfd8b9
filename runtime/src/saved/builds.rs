//! Choosing the build for a device.

use primfuse_dialects::{CpuTarget, Device, Target};

use super::FileError;
use super::manifest::Build;
use crate::{Result, cuda};

/// What a device can run.
struct Machine {
    target: Target,
    /// The most shared memory that a block may have. A later GPU may have less than an earlier one.
    shared_bytes: usize,
}

/// The position of the best build that `device` can run.
pub(super) fn best_build(builds: &[Build], device: Device) -> Result<usize> {
    let machine = match device {
        Device::Cpu => Machine { target: Target::Cpu(CpuTarget::host()), shared_bytes: usize::MAX },
        Device::Cuda(ordinal) => {
            let gpu = cuda::target(ordinal)?;
            let shared_bytes = cuda::block_shared_bytes(ordinal)?.min(gpu.shared_bytes());
            Machine { target: Target::Gpu(gpu), shared_bytes }
        }
    };
    Ok(machine.best(builds)?)
}

impl Machine {
    fn best(&self, builds: &[Build]) -> Result<usize, FileError> {
        let mut known: Vec<_> =
            (0..builds.len()).filter_map(|at| Some((self.level(&builds[at].target)?, at))).collect();
        known.sort();
        let needs = |at: usize| builds[at].entries.iter().map(|entry| entry.shared_bytes as usize).max().unwrap_or(0);
        let device = self.target.to_string();
        match (known.iter().rfind(|&&(_, at)| needs(at) <= self.shared_bytes), known.first()) {
            (Some(&(_, at)), _) => Ok(at),
            (None, Some(&(_, at))) => {
                let (target, needed, available) = (builds[at].target.clone(), needs(at), self.shared_bytes);
                Err(FileError::TooLittleSharedMemory { target, needed, device, available })
            }
            (None, None) => {
                Err(FileError::WrongMachine { targets: builds.iter().map(|own| own.target.clone()).collect(), device })
            }
        }
    }

    /// How much of this machine the code for a target uses, if it has all its instructions.
    fn level(&self, name: &str) -> Option<usize> {
        match (name.parse().ok().filter(|_| name != "cpu")?, &self.target) {
            (Target::Cpu(own), Target::Cpu(cpu)) if own.vector_bytes <= cpu.vector_bytes => Some(own.vector_bytes),
            (Target::Gpu(own), Target::Gpu(gpu)) if own.has_warp_groups => gpu.has_warp_groups.then_some(usize::MAX),
            // The driver compiles other PTX for any later GPU.
            (Target::Gpu(own), Target::Gpu(gpu)) if own.sm <= gpu.sm => Some(own.sm as usize),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;

    use super::super::manifest::StoredEntry;
    use super::*;

    fn chosen(device: &str, kilobytes: usize, builds: &[(&str, u32)]) -> String {
        let build = |&(target, kilobytes): &(&str, u32)| {
            let (name, shared_bytes) = (String::new(), kilobytes << 10);
            let entry = StoredEntry { name, code: 0..0, threads: 32, shared_bytes, table: None, awaits: false };
            Build { target: target.into(), entries: vec![entry], variants: Vec::new() }
        };
        let machine = Machine { target: device.parse().unwrap(), shared_bytes: kilobytes << 10 };
        let best = machine.best(&builds.iter().map(build).collect::<Vec<_>>());
        best.map_or_else(|error| error.to_string(), |at| builds[at].0.into())
    }

    #[test]
    fn a_later_gpu_with_less_shared_memory_takes_an_earlier_build() {
        let builds = [("sm_90a", 200), ("sm_75", 60), ("sm_90", 106), ("sm_80", 80)];
        assert_eq!(chosen("sm_90a", 227, &builds), "sm_90a");
        assert_eq!(chosen("sm_100", 227, &builds), "sm_90");
        assert_eq!(chosen("sm_120", 99, &builds), "sm_80");
        assert_eq!(chosen("sm_75", 64, &builds), "sm_75");
        let refusal = "the code for sm_90 needs 108544 bytes of shared memory, but this sm_120 has 101376: \
                       export it with that target";
        assert_eq!(chosen("sm_120", 99, &builds[2..3]), refusal);
    }
}
