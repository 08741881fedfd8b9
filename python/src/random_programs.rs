//! Random programs, so that pytest can hold them to eager PyTorch on any machine that has the wheel.

use primfuse::catch_panic;
use primfuse::ir::Device;
use primfuse_random_programs::Program;
use pyo3::prelude::*;

use crate::error::Result;
use crate::host::Object;
use crate::reference::Bridge;

/// See [`Program`].
#[pyclass(frozen, module = "primfuse._primfuse")]
pub struct RandomProgram(Program);

#[pymethods]
impl RandomProgram {
    #[new]
    fn new(seed: u64) -> Result<Self> {
        catch_panic(|| Ok(Self(Program::random(seed))))
    }

    fn text(&self, cuda: bool) -> String {
        self.0.text(if cuda { Device::Cuda(0) } else { Device::Cpu })
    }

    fn trials(&self) -> Vec<Self> {
        self.0.trials().into_iter().map(Self).collect()
    }

    fn inputs<'py>(&self, py: Python<'py>) -> Result<Vec<Object<'py>>> {
        let mut bridge = Bridge::new(py)?;
        self.0.inputs()?.iter().map(|input| bridge.object(input)).collect()
    }

    /// How two runs on CPU tensors differ, if the numerics contract does not allow it.
    fn difference<'py>(
        &self,
        py: Python<'py>,
        actual: Vec<Object<'py>>,
        expected: Vec<Object<'py>>,
    ) -> Result<Option<String>> {
        let mut bridge = Bridge::new(py)?;
        let mut borrow =
            |run: &[Object<'py>]| run.iter().map(|object| bridge.argument(object)).collect::<Result<Vec<_>>>();
        let (actual, expected) = (borrow(&actual)?, borrow(&expected)?);
        catch_panic(|| Ok(self.0.compare(&actual, &expected).err().map(|difference| difference.to_string())))
    }

    fn shrink(&self, fails: Object) -> Result<Self> {
        let mut raised = None;
        let still_fails = |candidate: &Program| {
            let ask = || fails.call1((Self(candidate.clone()),))?.is_truthy();
            raised.is_none() && ask().map_err(|exception| raised = Some(exception)).unwrap_or(false)
        };
        let smallest = catch_panic(|| Result::Ok(self.0.clone().shrink(still_fails)))?;
        raised.map_or(Ok(Self(smallest)), |exception| Err(exception.into()))
    }

    fn lit_test(&self, device: &str, problem: &str) -> String {
        self.0.lit_test(device, problem)
    }
}
