//! The kernel dialect: buffers and launches, fusion groups, and the code of one thread.

use std::sync::Arc;

use super::ops;
use crate::attr::Field;
use crate::{Attr, Combine, Expr, Fault, Reduction};

ops! {
    /// An op of a fused program, in which tensors are mutable buffers and order matters.
    pub enum HostOp {
        /// Fresh storage with the result's layout, not yet written.
        Alloc "alloc",
        /// `(tensors...)`: runs independent `members` as one launch. Each takes as many of the tensors as its
        /// function has parameters, and receives the address of each one's first element.
        Launch "launch" { members: Vec<Member> },
        /// `(x)`: reads a 0-d CPU tensor into the symbol of the result's `size` type, as the bits that store it.
        Capture "capture",
    }
}

/// One use of a group or kernel in a launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    /// The name of the group or kernel.
    pub function: Arc<str>,
    /// The value of each of its symbols, over the program's.
    pub sizes: Vec<Expr>,
}

impl Field for Member {
    fn to_attr(&self) -> Attr {
        let name = Attr::Word(format!("@{}", self.function));
        Attr::List(std::iter::once(name).chain(self.sizes.iter().map(Expr::to_attr)).collect())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        let Attr::List(items) = attr else { return None };
        let (Attr::Word(name), sizes) = items.split_first()? else { return None };
        let sizes = sizes.iter().map(Expr::from_attr).collect::<Option<_>>()?;
        Some(Self { function: name.strip_prefix('@')?.into(), sizes })
    }
}

/// A reduction whose state may have several parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    /// The value; or the value and then its position.
    Plain(Reduction),
    /// The sum of the products of two factors, which are widened to its dtype.
    Dot,
    /// A finite shift near the maximum, and the sum of `exp(x - shift)`.
    SumExp,
    /// Of `(x, v)`: the shift of `SumExp`, and the sum of `exp(x - shift) * v`, whose weights may be rounded to the
    /// dtype of `v`.
    DotExp,
    /// The count, the mean, and the sum of squared deviations from the mean.
    Moments,
    /// Of `(x, count)`: an extreme `x`, and the sum of the counts of those that equal it.
    Ties {
        /// Whether that is the greatest, or the least.
        greatest: bool,
    },
}

impl Reducer {
    const NAMED: [(Self, &str); 6] = [
        (Self::Dot, "dot"),
        (Self::SumExp, "sum_exp"),
        (Self::DotExp, "dot_exp"),
        (Self::Moments, "moments"),
        (Self::Ties { greatest: true }, "max_ties"),
        (Self::Ties { greatest: false }, "min_ties"),
    ];

    /// How many values its state has.
    pub fn parts(self) -> usize {
        match self {
            Self::Plain(kind) => 1 + usize::from(kind.is_positional()),
            Self::Dot => 1,
            Self::SumExp | Self::DotExp | Self::Ties { .. } => 2,
            Self::Moments => 3,
        }
    }
}

impl Field for Reducer {
    fn to_attr(&self) -> Attr {
        if let Self::Plain(kind) = self {
            return kind.to_attr();
        }
        Attr::Word(Self::NAMED.iter().filter(|(own, _)| own == self).map(|(_, word)| *word).collect())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        let named = Self::NAMED.into_iter().map(|(reducer, _)| reducer).find(|reducer| reducer.to_attr() == *attr);
        named.or(Reduction::from_attr(attr).map(Self::Plain))
    }
}

ops! {
    /// An op of a fusion group, on scalars at one point of the domain.
    ///
    /// In an expression, `i2[n]` is the position along axis 2 and `v0[n]` is the op's first `data` operand. A
    /// `guard` holds where none of its expressions is negative.
    ///
    /// `k0[n]` is the *inner* position. A value that depends on it is a vector of `n` at each point, and a write whose
    /// index names it writes them all.
    pub enum GroupOp {
        /// `(data...)`: `value`, as an `i64`.
        Index "index" { value: Expr },
        /// `(data...)`: whether `guard` holds.
        Holds "holds" { guard: Vec<Expr> },
        /// `(pointer, data...)`: the element at `index`, or zero where `guard` fails.
        Read "read" { index: Expr, guard: Vec<Expr> },
        /// `(pointer, x, data...)`: writes `x` at `index`, or joins it to what is there by `combine`. It happens at
        /// every point of the domain, or once for each point of the parallel axes if `per_row`.
        ///
        /// With `bins`, the buffer holds that many copies of a sum, which start from zero. `index` is the place in one,
        /// and each row of the domain is added into a bin of the scheduler's choice. A bin has the elements of one row
        /// for each point of the parallel axes that `index` names. A group's writes with bins agree in those and in
        /// their number.
        Write "write" { index: Expr, combine: Option<Combine>, per_row: bool, bins: Option<usize> },
        /// `(x)`, or `(x, position)` for a positional `kind`: reduces over all the reduced axes.
        Reduce "reduce" { kind: Reduction },
        /// `(element...)`, or `(partial state...)`: this `part` of the `reducer`'s state once it has seen the row.
        State "state" { reducer: Reducer, part: usize },
        /// `(left, right)`: the sum of their products over `depth` inner positions. Of the domain's batch, rows and
        /// columns, `left` does not change along the columns, nor `right` along the rows. If `approx`, all the `f32`
        /// products of the group may round their factors to TF32.
        Inner "inner" { depth: usize, approx: bool },
        /// `(x)`: the running `combine` along the reduced axes.
        Scan "scan" { combine: Combine },
        /// `(x)`: the row's `i32` or `i64` elements, from the smallest up.
        Sort "sort",
        /// `(x, ok)`: `x`, and a `fault` where `ok` is false.
        Check "check" { fault: Fault },
    }
}

ops! {
    /// An op of a scheduled kernel. Indices count elements and are `i32` or `i64`. A mask is a `bool`, either one
    /// for all lanes or one for each.
    pub enum KernelOp {
        /// This block's number.
        BlockId "block_id",
        /// This thread's number in its block.
        ThreadId "thread_id",
        /// A pointer to `elements` elements of the block's own memory, aligned for any access and not yet written.
        /// Appears only in the outermost block.
        Shared "shared" { elements: usize },
        /// `(pointer, index, mask?)`: consecutive elements from a scalar index, whose address is a multiple of
        /// `align` bytes, or one element for each lane of a vector index. Masked-off lanes touch nothing and are zero.
        Load "load" { align: usize },
        /// `(pointer, index, x, mask?)`: the reverse of `load`.
        Store "store" { align: usize },
        /// `(shared pointer, index)`: the warp's four matrices of 8 rows of 16 bytes, as the lanes that `mma` takes.
        /// Thread `t` of the warp gives the aligned index of row `t % 8` of matrix `t / 8`. With `g` and `q` as for `mma`:
        ///
        /// - 16-bit elements, 8 lanes: `2j` and `2j+1` are from matrix `j`, at row `g` and columns `2q, 2q+1`, or at
        ///   rows `2q, 2q+1` of column `g` if `transposed`;
        /// - `f32`, 4 lanes and never `transposed`: `j` is from matrix `j`, at row `g` and column `q`.
        LoadMatrices "load_matrices" { transposed: bool },
        /// `(shared pointer, index, global pointer, index, mask?)`: starts to copy 16 aligned bytes into shared memory.
        /// Where the scalar mask is false, it reads nothing and writes zeros. Until this thread's next `await_copies`,
        /// nothing may touch the destination or write the source.
        CopyAsync "copy_async",
        /// Waits for the copies that this thread has started. They are then its writes, which others see after a barrier.
        AwaitCopies "await_copies",
        /// `(pointer, index)`: a hint that this element will soon be used. It may lie outside the buffer.
        Prefetch "prefetch",
        /// `(global pointer, index)`: the same for so many `bytes`, which are aligned chunks of 16 and lie in the buffer.
        PrefetchRange "prefetch_range" { bytes: usize },
        /// `(pointer, index, x, mask?)`: joins the scalar `x` to an element, atomically. For dtypes of 4 or 8 bytes.
        /// A sum in global memory may also take four lanes of `f32`, which go to 16 aligned bytes.
        Atomic "atomic" { combine: Combine },
        /// `(vectors...)`: the chosen `lanes` of the operands laid end to end. Splats, extracts and shuffles.
        Pick "pick" { lanes: Vec<usize> },
        /// `(table, places)`: the lane of `table` at each of as many `i32` places, modulo their number, a power of two.
        LookUp "look_up",
        /// `(x)`: the `x` of the thread whose number differs by the bits of `xor`, below 32. The whole warp takes part.
        Exchange "exchange" { xor: usize },
        /// `(a, b, c)`: the warp's `a * b + c` on tensor cores, for a 16 by 16 `a` and a 16 by 8 `b` of `f16` or `bf16`,
        /// and a 16 by 8 `c` of `f32`. With `g = thread % 32 / 4` and `q = thread % 4`, a thread's lanes are:
        ///
        /// - `a`, 8 lanes: rows `g, g, g+8, g+8, g, g, g+8, g+8` at depths `2q, 2q+1, 2q, 2q+1, 2q+8, 2q+9, 2q+8, 2q+9`;
        /// - `b`, 4 lanes: column `g` at depths `2q, 2q+1, 2q+8, 2q+9`;
        /// - `c` and the result, 4 lanes: rows `g, g, g+8, g+8` at columns `2q, 2q+1, 2q, 2q+1`.
        ///
        /// Factors of `f32` have a depth of 8 and are taken as TF32: their low 13 bits are ignored, not rounded.
        ///
        /// - `a`, 4 lanes: rows `g, g+8, g, g+8` at depths `q, q, q+4, q+4`;
        /// - `b`, 2 lanes: column `g` at depths `q, q+4`.
        Mma "mma",
        /// `(shared pointer, index, a..., c...)`: `a * b + c` by four consecutive warps, for 16-bit floats on `sm_90a`.
        /// Each warp has 16 of the 64 rows, and each result 8 columns, in the lanes that `mma` gives. `c` is as the
        /// results if it `adds`, and otherwise absent. [`GroupProduct`](crate::GroupProduct) has the factors' layout.
        GroupMma "group_mma" { depth: usize, panel: usize, transposed: bool, adds: bool },
        /// Waits until the launch before this one has ended, and lets the one after start. What precedes this op may
        /// overlap with that launch. It appears at most once, in the outermost block, and needs sm_90.
        Await "await",
        /// Waits for every thread of the block, or of the `cluster`, and makes their writes visible.
        Barrier "barrier" { cluster: bool },
        /// Keeps the block alive until every thread of its cluster is here. Unlike a barrier it waits for no write.
        Linger "linger",
        /// `(pointer, index, rank)`: one element of shared memory, from the block with that `i32` rank in the cluster.
        LoadPeer "load_peer",
        /// `(ok)`: a `fault` if any lane is false. On a CPU the kernel goes on, so what follows must be safe.
        Assert "assert" { fault: Fault },
        /// `(count, initial...)`, with a region `(i, carried...)` that yields the next carried values.
        For "for",
        /// `(condition)`, with two regions that yield the results.
        If "if",
    }
}

impl KernelOp {
    /// Whether a `prefetch_range` can ask for so many `bytes`.
    pub fn is_range(bytes: usize) -> bool {
        bytes.is_multiple_of(Self::CHUNK_BYTES) && (1..=1 << 20).contains(&bytes)
    }

    /// The size and alignment of what a `copy_async` moves, and of a row that `load_matrices` reads.
    pub const CHUNK_BYTES: usize = 16;
}
