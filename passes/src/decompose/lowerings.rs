//! What the user may change about decomposition.

use std::fmt;
use std::sync::Arc;

use primfuse_dialects::{Attr, Builder, Error, Result, Scalar, Val};
use rustc_hash::FxHashMap;

use crate::eager::{Context, ConvolutionLibrary};

/// An argument of the op that a custom lowering replaces.
#[derive(Clone)]
pub enum Argument<'b> {
    /// A tensor.
    Tensor(Val<'b>),
    /// A list.
    List(Vec<Argument<'b>>),
    /// Anything else: none, a number, a string, a dtype or a device.
    Constant(Attr),
}

impl<'b> Argument<'b> {
    /// The tensor, or an error if this is something else.
    pub fn tensor(&self) -> Result<Val<'b>> {
        if let Self::Tensor(val) = self { Ok(*val) } else { Err(Error::invalid("expected a tensor argument")) }
    }

    /// The number, if this is a constant one.
    pub fn as_scalar(&self) -> Option<Scalar> {
        if let Self::Constant(attr) = self { attr.as_scalar() } else { None }
    }

    fn new(context: &'b Context, attr: &Attr) -> Self {
        match attr {
            Attr::Operand(tensor) => Self::Tensor(context.tensor(*tensor).read()),
            Attr::List(items) => Self::List(items.iter().map(|item| Self::new(context, item)).collect()),
            constant => Self::Constant(constant.clone()),
        }
    }
}

type Build = dyn for<'b> Fn(&'b Builder, &[Argument<'b>]) -> Result<Vec<Val<'b>>> + Send + Sync;

#[derive(Clone)]
pub(super) struct Lowering(Arc<Build>);

impl Lowering {
    pub fn apply<'b>(&self, context: &'b Context, args: &[Attr]) -> Result<Vec<Val<'b>>> {
        let args: Vec<Argument> = args.iter().map(|arg| Argument::new(context, arg)).collect();
        let results = (self.0)(&context.builder, &args)?;
        context.builder.take_error().map(|()| results)
    }
}

/// The settings of [`decompose`](super::decompose): custom lowerings by op name, and what to leave to PyTorch.
#[derive(Clone, Default)]
pub struct Lowerings {
    custom: FxHashMap<String, Lowering>,
    /// Leaves to PyTorch the scatters whose result would depend on the order in which a GPU's threads run.
    pub deterministic: bool,
    /// Leaves random ops to PyTorch, so that a seed gives eager's numbers.
    pub eager_random: bool,
    /// Brings products and attention to the bare `mm` and `bmm` that the runtime can run without PyTorch.
    pub standalone: bool,
    /// Leaves to PyTorch the ops in which integers meet a Python float, and so become its default dtype, not `f32`.
    pub has_other_default_float: bool,
    /// Lets nested products round their `f32` factors to TF32, for a GPU's tensor cores.
    pub multiplies_in_tf32: bool,
    /// The CPU's products that the runtime takes. With any, convolutions of one tap or small batches become products.
    pub cpu_products: crate::Served,
    /// What runs the convolutions that are left to PyTorch.
    pub convolutions: ConvolutionLibrary,
    /// Those [in doubt](crate::is_tf32_in_doubt) that it was seen to round to TF32 on row-major images. Each is the shapes of
    /// the input and the weights, and then the numbers of the call's later arguments.
    pub rounded_convolutions: Vec<Vec<i64>>,
}

impl Lowerings {
    /// The settings for a program that runs without PyTorch.
    pub fn without_pytorch() -> Self {
        Self { standalone: true, ..Self::default() }
    }

    /// Makes `build` the meaning of the op `name`, in place of any built-in ref.
    ///
    /// The name is `namespace.name` or `namespace::name`, and covers every overload unless it ends in one. `build`
    /// receives the arguments in the order of the op's schema, and returns its results. If it fails with
    /// [`Error::Unsupported`], the op stays opaque.
    pub fn insert<F>(&mut self, name: &str, build: F) -> &mut Self
    where
        F: for<'b> Fn(&'b Builder, &[Argument<'b>]) -> Result<Vec<Val<'b>>> + Send + Sync + 'static,
    {
        self.custom.insert(name.replace("::", "."), Lowering(Arc::new(build)));
        self
    }

    /// Whether there is no custom lowering.
    pub fn is_empty(&self) -> bool {
        self.custom.is_empty()
    }

    pub(super) fn find(&self, namespace: &str, name: &str, overload: Option<&str>) -> Option<&Lowering> {
        if self.is_empty() {
            return None;
        }
        let exact = self.custom.get(&format!("{namespace}.{name}.{}", overload.unwrap_or("default")));
        exact.or_else(|| self.custom.get(&format!("{namespace}.{name}")))
    }
}

impl fmt::Debug for Lowerings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut names: Vec<&String> = self.custom.keys().collect();
        names.sort();
        f.debug_struct("Lowerings")
            .field("custom", &names)
            .field("deterministic", &self.deterministic)
            .field("eager_random", &self.eager_random)
            .field("standalone", &self.standalone)
            .field("has_other_default_float", &self.has_other_default_float)
            .field("convolutions", &self.convolutions)
            .field("rounded_convolutions", &self.rounded_convolutions)
            .finish()
    }
}
