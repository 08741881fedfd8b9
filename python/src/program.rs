//! A program that takes and returns PyTorch's tensors.

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use primfuse::ir::{Expr, Function, TensorType, Type};
use primfuse::passes::{ConvolutionLibrary, Lowerings, Served, decompose, import_torchscript};
use primfuse::runtime::{self, Host, Refusal};
use primfuse::{Assumptions, Dispatch, Engine, KeptKernel, Options, Variant, catch_panic};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::error::{Error, FallbackWarning, Result};
use crate::fx::{Graph, Reader};
use crate::host::{Object, TorchHost};
use crate::interrupt::interruptible;
use crate::report::Report;
use crate::{fork, lowerings, reference, schemas};

/// `primfuse._options.Settings`.
#[derive(FromPyObject)]
pub struct Settings<'py> {
    engine: String,
    pub fast_math: bool,
    pub deterministic: bool,
    eager_random: bool,
    defaults_to_float32: bool,
    has_cudnn: bool,
    convolves_in_tf32: bool,
    rounded_convolutions: Vec<Vec<i64>>,
    multiplies_in_tf32: bool,
    multiplies_on_cpu: bool,
    has_tuned_library: bool,
    strict: bool,
    lowerings: Bound<'py, PyDict>,
    donated_inputs: Vec<usize>,
}

impl Settings<'_> {
    fn cpu_products(&self) -> Served {
        match (self.multiplies_on_cpu, self.has_tuned_library) {
            (false, _) => Served::None,
            (true, true) => Served::Lopsided,
            (true, false) => Served::All,
        }
    }

    pub fn lowerings(&self) -> Result<Lowerings> {
        let mut lowerings = lowerings::from_python(&self.lowerings)?;
        lowerings.deterministic = self.deterministic;
        lowerings.eager_random = self.eager_random;
        lowerings.has_other_default_float = !self.defaults_to_float32;
        lowerings.multiplies_in_tf32 = self.multiplies_in_tf32;
        lowerings.cpu_products = if self.engine == "native" { self.cpu_products() } else { Served::None };
        lowerings.rounded_convolutions.clone_from(&self.rounded_convolutions);
        lowerings.convolutions = ConvolutionLibrary {
            is_disabled: !self.has_cudnn,
            allows_tf32: self.convolves_in_tf32,
            is_simulated: self.engine == "simulator",
        };
        Ok(lowerings)
    }
}

#[pyclass(frozen, module = "primfuse._primfuse")]
pub struct Program {
    program: primfuse::Program,
    /// The values of the last parameters.
    constants: Vec<Py<PyAny>>,
    /// Whether a failure of the compiler is an error.
    strict: bool,
    /// The function's prims, if the interpreter is to run them.
    interpreted: Option<Function>,
    /// Set once the compiler has failed: the same function, for PyTorch to run op by op.
    fallback: OnceLock<primfuse::Program>,
    /// Called with the FX node and the reason of each call that a new variant leaves to PyTorch.
    on_kept_call: Option<Py<PyAny>>,
}

#[pymethods]
impl Program {
    #[staticmethod]
    #[pyo3(signature = (graph, settings, on_kept_call = None))]
    fn from_fx(
        #[pyo3(from_py_with = fork::extract)] graph: Graph,
        #[pyo3(from_py_with = fork::extract)] settings: Settings,
        on_kept_call: Option<Py<PyAny>>,
    ) -> Result<Self> {
        interruptible(|| Ok(Self { on_kept_call, ..Self::new(graph.function()?, graph.constants, &settings)? }))
    }

    /// Reads the IR's own text.
    #[staticmethod]
    fn from_text(text: &str, #[pyo3(from_py_with = fork::extract)] settings: Settings) -> Result<Self> {
        interruptible(|| Self::new(primfuse::parse(text, "text")?, Vec::new(), &settings))
    }

    #[staticmethod]
    fn from_torchscript(
        text: &str,
        examples: Option<Vec<Object>>,
        constants: Vec<Py<PyAny>>,
        #[pyo3(from_py_with = fork::extract)] settings: Settings,
    ) -> Result<Self> {
        let read = |examples: Vec<Object>| examples.iter().map(|ty| Reader::default().ty(ty)).collect();
        let examples: Option<Vec<Type>> = examples.map::<PyResult<_>, _>(read).transpose()?;
        interruptible(|| {
            let function = import_torchscript(text, "graph", examples.as_deref())?;
            Self::new(schemas::annotate(settings.lowerings.py(), function)?, constants, &settings)
        })
    }

    /// Each parameter's name, its type but for the layout, and its strides or value.
    fn signature(&self) -> Vec<(String, String, Vec<i64>)> {
        let function = self.program.function();
        let hints = |sizes: &[Expr]| sizes.iter().map(|size| function.sizes.hint(size)).collect();
        let describe = |(name, &param): (&String, _)| match function.ty(param) {
            Type::Tensor(tensor) => {
                let strides = tensor.layout.as_ref().map_or(Vec::new(), |layout| hints(&layout.strides));
                (name.clone(), TensorType { layout: None, ..(**tensor).clone() }.to_string(), strides)
            }
            Type::Size(size) => (name.clone(), "an int".into(), vec![function.sizes.hint(size)]),
            other => (name.clone(), other.to_string(), Vec::new()),
        };
        function.param_names.iter().zip(&function.body.params).map(describe).collect()
    }

    fn explain(&self, py: Python) -> Result<Report> {
        interruptible(|| Ok(Report(py.detach(|| self.program.explain())?)))
    }

    /// Runs the program, and empties `inputs` so that each is freed at its last use.
    fn run<'py>(program: &Bound<'py, Self>, inputs: &Bound<'py, PyList>) -> Result<Vec<Object<'py>>> {
        let (py, this) = (inputs.py(), program.get());
        let constants = this.constants.iter().map(|constant| constant.bind(py).clone());
        let objects: Vec<_> = inputs.iter().chain(constants).collect();
        inputs.del_slice(0, inputs.len())?;
        catch_panic(|| match &this.interpreted {
            Some(prims) => reference::interpret(py, prims, &objects),
            None => this.call(program, objects),
        })
    }

    /// Compiles, and returns the positions of the inputs that generated code overwrites.
    fn written_inputs(&self, py: Python) -> Result<Vec<usize>> {
        let Some(variant) = self.first_variant(py)? else { return Ok(Vec::new()) };
        let inputs = variant.plan().inputs.iter().enumerate();
        Ok(inputs.filter(|(_, input)| input.written).map(|(position, _)| position).collect())
    }

    /// Compiles, and returns the kernels as the cache on disk has them.
    fn kept_kernels(&self, py: Python) -> Result<Vec<KeptKernel>> {
        Ok(self.first_variant(py)?.map_or(Vec::new(), |variant| primfuse::kept_kernels(variant.plan())))
    }

    /// Compiles, and returns whether that made any kernel, and the name and place of each op left to PyTorch.
    fn coverage(&self, py: Python) -> Result<(bool, Vec<(String, String)>)> {
        let Some(variant) = self.first_variant(py)? else { return Ok((false, Vec::new())) };
        let calls = variant.plan().calls.iter().filter(|opaque| !primfuse::runs_bodies(&opaque.call.name));
        let opaque = calls.map(|opaque| (primfuse::op_label(&opaque.call.name).into(), opaque.location.to_string()));
        Ok((!variant.plan().entries.is_empty(), opaque.collect()))
    }
}

impl Program {
    fn new(function: Function, constants: Vec<Py<PyAny>>, settings: &Settings) -> Result<Self> {
        let engine = match settings.engine.as_str() {
            "native" | "interpreter" => Engine::Native,
            "simulator" => Engine::Simulator,
            "pytorch" => Engine::Host,
            other => return Err(Error::new_err(format!("no engine is called {other:?}")).into()),
        };
        let lowerings = settings.lowerings()?;
        let interpreted = (settings.engine == "interpreter").then(|| decompose(&function, &lowerings)).transpose()?;
        let mut options = Options::default();
        (options.fast_math, options.engine, options.lowerings) = (settings.fast_math, engine, lowerings);
        options.donated_inputs.extend(&settings.donated_inputs);
        options.cpu_products = settings.cpu_products();
        let program = primfuse::Program::new(function, options)?;
        Ok(Self {
            program,
            constants,
            strict: settings.strict,
            interpreted,
            fallback: OnceLock::new(),
            on_kept_call: None,
        })
    }

    /// `None` if the compiler has failed, and PyTorch runs the function.
    fn first_variant(&self, py: Python) -> Result<Option<Arc<Variant>>> {
        self.specialize(py, &self.program, self.program.first_assumptions())?;
        let compiled = || Ok(py.detach(|| self.program.specialize(self.program.first_assumptions()))?);
        self.fallback.get().is_none().then(|| interruptible(compiled)).transpose()
    }

    /// `object` is this program's own.
    fn call<'py>(&self, object: &Object<'py>, mut inputs: Vec<Object<'py>>) -> Result<Vec<Object<'py>>> {
        let py = object.py();
        // Each written input that a copy stands in for, with that copy.
        let mut stand_ins = Vec::new();
        loop {
            let program = self.fallback.get().unwrap_or(&self.program);
            let mut written = None;
            let dispatch = program.dispatch(|variant| {
                let outcome = TorchHost::run(object, variant, &mut inputs);
                if let Ok(runtime::Outcome::Refused(Refusal::Input { position, .. })) = &outcome {
                    written = Some(variant.plan().inputs[*position].written);
                }
                outcome
            });
            match dispatch? {
                Dispatch::Done(outputs) => {
                    stand_ins.iter().try_for_each(|(input, copy)| TorchHost::new(py)?.copy(input, copy))?;
                    return Ok(outputs);
                }
                Dispatch::Needs(assumptions) => self.specialize(py, program, assumptions)?,
                // Rare, as tracers guard strides; but hooks on saved tensors, for one, may change them.
                Dispatch::Refused(Refusal::Input { position, restrided: Some(geometry), .. }) => {
                    let mut host = TorchHost::new(py)?;
                    let (copy, _) = host.allocate(&geometry)?;
                    host.copy(&copy, &inputs[position])?;
                    let input = std::mem::replace(&mut inputs[position], copy.clone());
                    stand_ins.extend((written == Some(true)).then_some((input, copy)));
                }
                Dispatch::Refused(refusal) => return Err(runtime::Error::from(refusal).into()),
            }
        }
    }

    fn report_kept_calls(&self, py: Python, variant: &Variant) -> Result<()> {
        let Some(report) = &self.on_kept_call else { return Ok(()) };
        for kept in variant.kept_calls() {
            report.call1(py, (kept.location.node.as_deref(), &kept.reason))?;
        }
        Ok(())
    }

    /// Compiles a variant; or, if that fails, warns once and leaves this and later calls to PyTorch.
    fn specialize(&self, py: Python, program: &primfuse::Program, assumptions: Assumptions) -> Result<()> {
        let failure = match interruptible(|| Ok(py.detach(|| program.specialize(assumptions))))? {
            Ok(variant) => return self.report_kept_calls(py, &variant),
            Err(failure) => failure,
        };
        if self.strict || program.options().engine == Engine::Host {
            return Err(failure.into());
        }
        let mut options = Options::default();
        options.engine = Engine::Host;
        if self.fallback.set(primfuse::Program::new(program.function().clone(), options)?).is_ok() {
            let message = format!("primfuse left a graph to PyTorch: {failure}").replace('\0', "");
            PyErr::warn(py, &py.get_type::<FallbackWarning>(), &CString::new(message).unwrap_or_default(), 1)?;
        }
        Ok(())
    }
}
