//! Why a call did not run, or did not finish.

use primfuse_dialects::{Fault, Location};

use crate::Geometry;
use crate::saved::FileError;

/// The result of anything that loads or runs code.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program cannot take these inputs. Nothing has run, so the caller may try another.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// There are too many or too few inputs.
    #[error("the program takes {expected} inputs, but was given {found}")]
    Count {
        /// The number of parameters.
        expected: usize,
        /// The number of inputs.
        found: usize,
    },
    /// An input has another dtype, device, shape or strides than its parameter.
    #[error("input `{name}` must be {expected}, but is {found}")]
    Input {
        /// Its position.
        position: usize,
        /// Its parameter's name.
        name: String,
        /// Its parameter's type.
        expected: String,
        /// What it is.
        found: String,
        /// If only its strides differ: the geometry of a copy that would do.
        restrided: Option<Box<Geometry>>,
    },
    /// The sizes are outside those that the code was compiled for.
    #[error("the program was compiled for other sizes: it assumes that {guard} is not negative")]
    Guard {
        /// The first guard that failed.
        guard: String,
        /// The value of each of the plan's symbols, to compile again with as hints.
        symbols: Vec<i64>,
    },
    /// The sizes are outside those that a saved program was exported for.
    #[error("the program was exported for {expected}, but was given {found}")]
    Range {
        /// The range or condition that does not hold.
        expected: String,
        /// The value of each dynamic dimension.
        found: String,
    },
    /// A kernel needs more alignment than an input has.
    #[error("the inputs at positions {inputs:?} are not aligned to 16 bytes")]
    Misaligned {
        /// The position of every input that kernels use and that is not aligned to 16 bytes, to compile again with.
        inputs: Vec<usize>,
    },
    /// An input that kernels write may share memory with another.
    #[error("input `{written}` is written to, and overlaps input `{other}`")]
    Overlap {
        /// The name of the written input.
        written: String,
        /// The name of the other.
        other: String,
    },
}

/// Why loading or running failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program cannot take these inputs.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A kernel found an error in the data.
    #[error("{}{}", prefix(.0), .1.message())]
    Fault(Location, Fault),
    /// An opaque op could not run, or its results are not what the program says.
    #[error("{}{}", prefix(.0), .1)]
    Opaque(Location, String),
    /// The simulator caught a kernel doing something that hardware leaves undefined.
    #[error("{}{}", prefix(.0), .1)]
    Hazard(Location, String),
    /// There is no driver or GPU, or the driver reported an error.
    #[error("{0}")]
    Cuda(String),
    /// A saved program cannot be read, written or run on this machine.
    #[error(transparent)]
    File(#[from] FileError),
    /// Host memory ran out.
    #[error("out of memory: cannot allocate {0} bytes")]
    OutOfMemory(usize),
    /// A tensor, a program or a kernel's code is not fit for what was asked of it.
    #[error("{}{}", prefix(.0), .1)]
    Invalid(Location, String),
}

fn prefix(location: &Location) -> String {
    if location.is_known() { format!("{location}: ") } else { String::new() }
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(Location::default(), message.into())
    }

    /// Places the error, if it is of a kind that has a place and has none yet.
    pub fn at(mut self, location: &Location) -> Self {
        if let Self::Fault(own, _) | Self::Opaque(own, _) | Self::Hazard(own, _) | Self::Invalid(own, _) = &mut self
            && !own.is_known()
        {
            *own = location.clone();
        }
        self
    }

    /// The error's place, and the error without it.
    pub fn split_location(mut self) -> (Location, Self) {
        match &mut self {
            Self::Fault(own, _) | Self::Opaque(own, _) | Self::Hazard(own, _) | Self::Invalid(own, _) => {
                (std::mem::take(own), self)
            }
            _ => (Location::default(), self),
        }
    }
}
