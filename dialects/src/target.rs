//! The machines that kernels are scheduled for, and the calling convention between generated code and the runtime.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Device, Function, GroupProduct, KernelOp, Op, OpKind};

/// A CPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CpuTarget {
    /// The width of the vector registers to use: 64, 32 or 16.
    pub vector_bytes: usize,
}

impl CpuTarget {
    /// The CPU that this process runs on. `PRIMFUSE_VECTOR_BYTES` may narrow its vectors to 32 or 16 bytes.
    pub fn host() -> Self {
        let limit = std::env::var("PRIMFUSE_VECTOR_BYTES").ok().and_then(|bytes| bytes.parse().ok());
        let limit = limit.filter(|bytes| matches!(bytes, 16 | 32)).unwrap_or(usize::MAX);
        Self { vector_bytes: Self::detect().vector_bytes.min(limit) }
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
            return Self { vector_bytes: 64 };
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            return Self { vector_bytes: 32 };
        }
        Self { vector_bytes: 16 }
    }
}

/// An NVIDIA GPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GpuTarget {
    /// The compute capability, as in `sm_90`. At least [`GpuTarget::OLDEST`].
    pub sm: u32,
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// Whether code may use `kernel.group_mma`, as for `sm_90a`. It then runs on no later GPU.
    pub has_warp_groups: bool,
}

/// The GPU that is meant where none is named or present. It has every feature that a schedule can use.
impl Default for GpuTarget {
    fn default() -> Self {
        Self { has_warp_groups: true, ..Self::typical(90) }
    }
}

impl GpuTarget {
    /// The least compute capability.
    pub const OLDEST: u32 = 75;

    /// A typical data-centre GPU of this compute capability, whose code runs on later ones too.
    pub fn typical(sm: u32) -> Self {
        let multiprocessors = match sm {
            ..80 => 40,
            80..90 => 108,
            90.. => 132,
        };
        Self { sm, multiprocessors, has_warp_groups: false }
    }

    /// This GPU, or the older one that `PRIMFUSE_GPU` names, whose code it can run too. With `PRIMFUSE_WARP_GROUPS=0`
    /// it has no warp groups.
    pub fn as_allowed(self) -> Self {
        let setting = |name| std::env::var(name).unwrap_or_default();
        match setting("PRIMFUSE_GPU").parse() {
            Ok(Target::Gpu(older)) if older.sm < self.sm => Self { sm: older.sm, has_warp_groups: false, ..self },
            _ => Self { has_warp_groups: self.has_warp_groups && setting("PRIMFUSE_WARP_GROUPS") != "0", ..self },
        }
    }

    /// Whether it has what came with sm_80: `kernel.mma` in its shapes and dtypes, asynchronous copies, and conversions
    /// of pairs and of `bf16`.
    pub fn has_ampere_instructions(&self) -> bool {
        self.sm >= 80
    }

    /// The shared memory of one multiprocessor, in bytes. A block may have all but 1 KiB of it.
    pub fn shared_bytes(&self) -> usize {
        match self.sm {
            ..80 => 64 << 10,
            80 | 87 => 164 << 10,
            90..=110 => 228 << 10,
            _ => 100 << 10,
        }
    }
}

/// A machine to generate code for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Native code.
    Cpu(CpuTarget),
    /// PTX.
    Gpu(GpuTarget),
}

/// The instruction set for each width of vector, as LLVM names them.
const CPU_NAMES: &[(&str, usize)] = if cfg!(target_arch = "aarch64") {
    &[("aarch64", 16)]
} else {
    &[("x86-64-v2", 16), ("x86-64-v3", 32), ("x86-64-v4", 64)]
};

/// Reads `cpu` for this CPU, an instruction set of this architecture such as `x86-64-v3`, or a GPU such as `sm_90`.
impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let cpu = CPU_NAMES.iter().find(|(own, _)| *own == name);
        match (cpu, name.strip_prefix("sm_").map(str::parse)) {
            _ if name == "cpu" => Ok(Self::Cpu(CpuTarget::host())),
            _ if name == "sm_90a" => Ok(Self::Gpu(GpuTarget::default())),
            (Some(&(_, vector_bytes)), _) => Ok(Self::Cpu(CpuTarget { vector_bytes })),
            (_, Some(Ok(sm @ GpuTarget::OLDEST..1000))) => Ok(Self::Gpu(GpuTarget::typical(sm))),
            _ => {
                let cpus: Vec<&str> = CPU_NAMES.iter().map(|&(name, _)| name).collect();
                Err(format!("a target is cpu, {}, or sm_{} or later", cpus.join(", "), GpuTarget::OLDEST))
            }
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu(cpu) => {
                let known = CPU_NAMES.iter().find(|&&(_, bytes)| bytes == cpu.vector_bytes);
                f.write_str(known.map_or("an unknown CPU", |(name, _)| name))
            }
            Self::Gpu(gpu) => write!(f, "sm_{}{}", gpu.sm, if gpu.has_warp_groups { "a" } else { "" }),
        }
    }
}

/// The machine behind each kind of device. A GPU target for CPU tensors is how they reach the simulator.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Targets {
    /// For tensors on [`Device::Cpu`].
    pub cpu: Target,
    /// For tensors on [`Device::Cuda`].
    pub cuda: Target,
}

impl Targets {
    /// One machine for every device.
    pub fn all(target: Target) -> Self {
        Self { cpu: target.clone(), cuda: target }
    }

    /// The machine behind `device`.
    pub fn of(&self, device: Device) -> &Target {
        if device == Device::Cpu { &self.cpu } else { &self.cuda }
    }
}

/// The unit of code generation: one native function or PTX entry.
///
/// A kernel's arguments are 64-bit words: its pointers, then the value of each of its symbols.
///
/// - CPU: one body and no table. `extern "C" fn(words: *const u64, first_block: i64, end_block: i64) -> u32` runs
///   the blocks of that range and returns the union of [`Fault::bit`](crate::Fault::bit) of the assertions that failed.
/// - GPU with no table: one body, with one parameter for each word.
/// - GPU with a table: one by-value parameter, which tells each block its member and body.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The symbol's name, which profilers show. A C identifier.
    pub name: Arc<str>,
    /// Kernels with equal `threads`, and no clusters if there is a table.
    pub bodies: Vec<Function>,
    /// Present if one launch serves several members.
    pub table: Option<TableLayout>,
}

impl Function {
    /// Where `kernel.await` stands among the ops of the outermost block.
    pub fn await_position(&self) -> Option<usize> {
        self.body.ops.iter().position(|op| matches!(op.kind, OpKind::Kernel(KernelOp::Await)))
    }

    /// Whether this is a kernel with a `kernel.mma` or a `kernel.group_mma`.
    pub fn uses_tensor_cores(&self) -> bool {
        self.has_kernel_op(|op| matches!(op, KernelOp::Mma | KernelOp::GroupMma { .. }))
    }

    /// Whether this is a kernel with a `kernel.group_mma`.
    pub fn uses_warp_groups(&self) -> bool {
        self.has_kernel_op(|op| matches!(op, KernelOp::GroupMma { .. }))
    }

    /// The bytes at a multiple of which each of a GPU kernel's shared arrays starts.
    pub fn shared_alignment(&self) -> usize {
        if self.uses_warp_groups() { GroupProduct::ALIGNMENT_BYTES } else { KernelOp::CHUNK_BYTES }
    }

    /// The bytes to which the address of this `kernel.atomic` must be aligned, beyond what its dtype needs.
    pub fn atomic_alignment(&self, op: &Op) -> usize {
        if self.ty(op.operands[2]).lanes() > 1 { KernelOp::CHUNK_BYTES } else { 1 }
    }

    fn has_kernel_op(&self, is_wanted: impl Fn(&KernelOp) -> bool) -> bool {
        let mut found = false;
        self.body.walk(&mut |op| found |= matches!(&op.kind, OpKind::Kernel(own) if is_wanted(own)));
        found
    }
}

impl Entry {
    /// Whether every body awaits the launch before it, so that a launch may start before that one has ended.
    pub fn awaits(&self) -> bool {
        self.bodies.iter().all(|body| body.await_position().is_some())
    }

    /// The shared memory in bytes that a GPU launch must ask for. It is zero if the code can declare all that it needs.
    pub fn dynamic_shared_bytes(&self) -> usize {
        const MAX_STATIC_BYTES: usize = 48 << 10;
        let of_body = |body: &Function| {
            let bytes = body.body.ops.iter().filter_map(|op| match op.kind {
                OpKind::Kernel(KernelOp::Shared { elements }) => {
                    Some(elements.max(1).saturating_mul(body.ty(op.results[0]).dtype()?.size()))
                }
                _ => None,
            });
            let slack = body.shared_alignment() - 1;
            bytes.fold(0, |total: usize, bytes| total.saturating_add(bytes.saturating_add(slack) & !slack))
        };
        self.bodies.iter().map(of_body).max().filter(|&bytes| bytes > MAX_STATIC_BYTES).unwrap_or(0)
    }
}

/// The parameter of a packed GPU launch: `capacity` rows of `row_words` 64-bit words.
///
/// A row's first word holds the member's first block in its low half and its body's index in its high half. The
/// member's arguments follow. Rows are sorted by first block; unused rows have `i32::MAX` there, and members with no
/// blocks have no row. A body sees its block ids counted from its member's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableLayout {
    /// The most members that one launch serves.
    pub capacity: usize,
    /// One more than the most arguments that a body takes.
    pub row_words: usize,
}

impl TableLayout {
    /// The limit on a kernel's parameters since CUDA 12.1, in words.
    const MAX_WORDS: usize = 32764 / 8;

    /// The table for `members` members of `bodies`. More members than its capacity take several launches.
    pub fn new<'a>(bodies: impl IntoIterator<Item = &'a Function>, members: usize) -> Self {
        let arguments = bodies.into_iter().map(|body| body.body.params.len() + body.sizes.symbols.len());
        let row_words = 1 + arguments.max().unwrap_or(0);
        Self { capacity: members.min(Self::MAX_WORDS / row_words).max(1), row_words }
    }
}
