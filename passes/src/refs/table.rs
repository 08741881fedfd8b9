//! The table of refs, and the signatures that bind a call's arguments.

use primfuse_dialects::{Attr, Result, Scalar};
use rustc_hash::FxHashMap;

use super::{Arguments, Output};

/// Adds rows of the form `name | alias(positional, optional = 1; keyword_only = None) => function;`.
///
/// Two parameter names are special. `context` takes no argument and gives the function the graph's `Context`.
/// `options` stands for a factory's `dtype`, `layout`, `device` and `pin_memory`.
macro_rules! rows {
    ($table:ident, $namespace:ident, $strides:ident $(($spatial:literal))?: $(
        $($name:ident)|+ ($($param:ident $(= $default:expr)?),* $(; $($keyword:ident $(= $preset:expr)?),*)?)
            => $function:expr;
    )*) => {{
        let strides = $crate::refs::table::Strides::$strides$(($spatial))?;
        $({
        #[allow(clippy::redundant_closure_call, reason = "a row's function may be a closure")]
        fn build<'b>(args: &mut $crate::refs::Arguments<'b, '_>) -> Result<Vec<$crate::refs::Output<'b>>> {
            $crate::refs::arguments::outputs(($function)(
                $(args.take(stringify!($param))?,)* $($(args.take(stringify!($keyword))?,)*)?
            ))
        }
        use $crate::refs::table::Signature;
        let signature = Signature::new(
            &[$((stringify!($param), &[$($crate::refs::table::Literal::attr($default))?])),*],
            &[$($((stringify!($keyword), &[$($crate::refs::table::Literal::attr($preset))?])),*)?],
        );
        $table.add(stringify!($namespace), &[$(stringify!($name)),+], signature, strides, build);
    })*}};
}

/// How eager chooses the strides of an op's computed results, where the program does not state them.
#[derive(Clone, Copy)]
pub(crate) enum Strides {
    /// Row-major.
    Contiguous,
    /// Nested as the operands are.
    Elementwise,
    /// The same, where the first operand is a condition, which takes no part in promotion.
    Selection,
    /// Channels-last if the images among the operands are, and otherwise row-major.
    Channels,
    /// The same on a CPU. On a GPU, nested as the first operand is.
    ChannelsOnCpu,
    /// The same on a CPU. On a GPU, row-major.
    ContiguousOnGpu,
    /// Channels-last if the first operand is a batch of images with so many dimensions each, and is so itself.
    Images(usize),
    /// Nested as the first operand is.
    First,
}

type Build = for<'b> fn(&mut Arguments<'b, '_>) -> Result<Vec<Output<'b>>>;

/// One overload of an op.
#[derive(Clone)]
pub(crate) struct Row {
    pub signature: Signature,
    pub strides: Strides,
    pub build: Build,
}

#[derive(Default)]
pub(super) struct Table(FxHashMap<(&'static str, &'static str), Vec<Row>>);

impl Table {
    pub fn add(
        &mut self,
        namespace: &'static str,
        names: &[&'static str],
        signature: Signature,
        strides: Strides,
        build: Build,
    ) {
        for name in names {
            self.0.entry((namespace, name)).or_default().push(Row { signature: signature.clone(), strides, build });
        }
    }

    /// Gives the op `name` the rows of the op `source`.
    pub fn share(&mut self, name: (&'static str, &'static str), source: (&'static str, &'static str)) {
        self.0.insert(name, self.0[&source].clone());
    }

    pub fn rows<'n>(&'n self, namespace: &'n str, name: &'n str) -> &'n [Row] {
        let rows: &FxHashMap<(&str, &str), _> = &self.0;
        rows.get(&(namespace, name)).map_or(&[], Vec::as_slice)
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.0.keys().map(|(namespace, name)| format!("{namespace}.{name}"))
    }
}

/// The names and defaults of an overload's parameters.
#[derive(Clone)]
pub(crate) struct Signature {
    params: Vec<(&'static str, Option<Attr>)>,
    /// How many of them come before the keyword-only ones.
    positional: usize,
}

type Declared<'d> = (&'static str, &'d [Attr]);

impl Signature {
    pub(super) fn new(positional: &[Declared], keyword_only: &[Declared]) -> Self {
        let expand = |declared: &[Declared]| -> Vec<_> {
            let params = |&(name, default): &Declared| match name {
                "context" => Vec::new(),
                "options" => ["dtype", "layout", "device", "pin_memory"].map(|name| (name, Some(Attr::None))).into(),
                _ => vec![(name, default.first().cloned())],
            };
            declared.iter().flat_map(params).collect()
        };
        let positional = expand(positional);
        Self { positional: positional.len(), params: [positional, expand(keyword_only)].concat() }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.params.iter().position(|(own, _)| *own == name)
    }

    /// One argument for each parameter, if the call fits. With `lenient`, a call that gives every argument by
    /// position may give the keyword-only ones so too.
    pub fn bind(&self, args: &[Attr], keywords: &[(&str, Attr)], lenient: bool) -> Option<Vec<Attr>> {
        let count_fits = args.len() <= self.positional || (lenient && args.len() == self.params.len());
        let is_open = |name: &str| self.position(name).is_some_and(|position| position >= args.len());
        if !count_fits || !keywords.iter().all(|(name, _)| is_open(name)) {
            return None;
        }
        let rest = self.params[args.len()..].iter().map(|(name, default)| {
            keywords.iter().find(|(own, _)| own == name).map(|(_, arg)| arg).or(default.as_ref())
        });
        args.iter().map(Some).chain(rest).map(Option::<&Attr>::cloned).collect()
    }
}

/// A default value, as a row spells it.
pub(super) trait Literal {
    fn attr(self) -> Attr;
}

macro_rules! literals {
    ($($ty:ty => $convert:expr;)*) => {$(
        impl Literal for $ty {
            fn attr(self) -> Attr {
                $convert(self)
            }
        }
    )*};
}

literals! {
    Option<()> => |_| Attr::None;
    bool => Attr::Bool;
    i32 => |value| Attr::Int(i64::from(value).into());
    f64 => |value| Attr::Float(Scalar::Float(value));
    &str => |text| Attr::Str(String::from(text));
}
