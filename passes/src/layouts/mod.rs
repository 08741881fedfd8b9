//! Layouts that no user can observe: convolutions take the one that their library is fast on.
//!
//! cuDNN's tensor-core kernels keep the channels innermost. Given row-major images, it converts each operand before
//! the call and the result after it. A generated kernel writes either layout at one cost, so in
//!
//! ```text
//! y = convolution(relu(convolution(x, v)), w)
//! ```
//!
//! only `x`, the weights and `y` need a pass of their own, and not even those if a kernel makes or reads them anyway.
//!
//! `convolution` knows the calls, `choice` weighs the two layouts for each region of the program, and `rewrite` applies
//! the choice. On a CPU only transposed convolutions with strides convert, and not their gradients. oneDNN's others are
//! no faster on channels-last, and err up to four times as much there.

mod choice;
mod convolution;
mod rewrite;

use primfuse_dialects::{Function, Result, Value};

use self::choice::Choice;
pub(crate) use self::convolution::channels_last;
use self::convolution::is_one_dnn;
pub use self::convolution::is_tf32_in_doubt;
use crate::ConvolutionLibrary;

/// Gives the operands and results of convolutions the channels-last layout, where that moves fewer bytes.
///
/// Whatever is returned or given to another opaque op keeps its layout. See
/// [`Lowerings::rounded_convolutions`](crate::Lowerings::rounded_convolutions) for `rounded`.
pub fn choose_layouts(function: &Function, library: ConvolutionLibrary, rounded: &[Vec<i64>]) -> Result<Function> {
    let choice = Choice::new(function, library, rounded, &[]);
    if choice.converted.is_empty() { Ok(function.clone()) } else { rewrite::rewrite(function, &choice.converted) }
}

/// Those of the results at the positions `saved` that are best channels-last, given that any layout would do for them.
///
/// A forward graph is asked this of what it saves, so that its backward graph need not convert the same images again.
pub fn best_saved_channels_last(function: &Function, library: ConvolutionLibrary, saved: &[usize]) -> Vec<usize> {
    let choice = Choice::new(function, library, &[], saved);
    let follows =
        |&own: &Value| choice.follows(own) && function.ty(own).as_tensor().is_some_and(|ty| !is_one_dnn(library, ty));
    let is_best = |&position: &usize| function.body.results.get(position).is_some_and(follows);
    saved.iter().copied().filter(is_best).collect()
}
