//! What LLVM is told about each target.

use primfuse_dialects::{Error, GpuTarget, Result, Target};

/// Vectors in a GPU kernel are only groups of registers, so they are split before anything else looks at them.
const GPU_PIPELINE: &str = "nvvm-reflect,always-inline,\
    function(sroa,scalarizer,early-cse,instcombine<no-verify-fixpoint>,simplifycfg),globaldce";

/// The scheduler has vectorised and unrolled already. What is left is to tidy up and to shape the loops.
const CPU_PIPELINE: &str = "always-inline,\
    function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(loop-rotate,licm),simplifycfg)";

/// The GPU architectures, each with the PTX version used for it. PTX 8.1 brought parameters beyond 4 KiB.
const GPUS: &[(u32, u32)] = &[(75, 81), (80, 81), (86, 81), (87, 81), (89, 81), (90, 81), (100, 86), (120, 87)];

/// A target in LLVM's terms.
pub(crate) struct Machine {
    pub triple: &'static str,
    pub cpu: String,
    pub features: String,
    /// For every function.
    pub attributes: Vec<(&'static str, String)>,
    pub pipeline: &'static str,
}

impl Machine {
    pub fn new(target: &Target) -> Result<Self> {
        match target {
            Target::Cpu(cpu) => Self::cpu(cpu.vector_bytes),
            Target::Gpu(gpu) => Self::gpu(gpu),
        }
    }

    /// The driver compiles PTX for any later GPU, so an architecture that is not listed takes the one before it.
    fn gpu(&GpuTarget { sm, has_warp_groups, .. }: &GpuTarget) -> Result<Self> {
        let known = GPUS.iter().rfind(|(known, _)| *known <= sm);
        let (sm, ptx) = known.ok_or_else(|| Error::unsupported(format!("sm_{sm} is older than sm_{}", GPUS[0].0)))?;
        let (cpu, features) = (format!("sm_{sm}{}", if has_warp_groups { "a" } else { "" }), format!("+ptx{ptx}"));
        Ok(Self { triple: "nvptx64-nvidia-cuda", cpu, features, attributes: Vec::new(), pipeline: GPU_PIPELINE })
    }

    /// The instruction set follows from the vector width alone, so a cached or saved object is valid on every
    /// machine of that width.
    fn cpu(vector_bytes: usize) -> Result<Self> {
        let (triple, cpu, tuning) = match (std::env::consts::ARCH, vector_bytes) {
            ("x86_64", 64) => ("x86_64-unknown-linux-gnu", "x86-64-v4", "icelake-server"),
            ("x86_64", 32) => ("x86_64-unknown-linux-gnu", "x86-64-v3", "skylake"),
            ("x86_64", 16) => ("x86_64-unknown-linux-gnu", "x86-64-v2", "generic"),
            ("aarch64", 16) => ("aarch64-unknown-linux-gnu", "generic", "generic"),
            (arch, _) => return Err(Error::unsupported(format!("{arch} has no vectors of {vector_bytes} bytes"))),
        };
        let bits = (8 * vector_bytes).to_string();
        let attributes = vec![
            ("tune-cpu", tuning.into()),
            ("prefer-vector-width", bits.clone()),
            ("min-legal-vector-width", bits),
            ("probe-stack", "inline-asm".into()),
        ];
        // AVX2's gathers are slower than single loads on AMD's CPUs, and on Intel's since the Downfall microcode.
        let features = if vector_bytes == 32 { "+prefer-no-gather" } else { "" };
        Ok(Self { triple, cpu: cpu.into(), features: features.into(), attributes, pipeline: CPU_PIPELINE })
    }
}
