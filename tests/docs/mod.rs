//! The Rust examples of the README and of docs/, word for word, amid what they take for granted.

mod prims;

use std::path::Path;

use primfuse::runtime::cuda::Stream;
use primfuse::runtime::{self, Argument, DefaultHost, Geometry};
use primfuse::{ExportOptions, ir::DType};

#[test]
fn every_example_is_in_this_file() {
    let words = |code: &str| code.split_whitespace().collect::<Vec<_>>().join(" ");
    let (root, own) = (Path::new(env!("CARGO_MANIFEST_DIR")), words(include_str!("mod.rs")));
    let pages = [root.into(), root.join("docs")].into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let pages = pages.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()));
    let text: String = pages.map(|page| std::fs::read_to_string(page).unwrap()).collect();
    let examples: Vec<&str> = text.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        assert!(own.contains(&words(example)), "add this example to tests/docs/mod.rs:\n{example}");
    }
}

/// One test for all, since they name files in the working directory.
#[test]
#[rustfmt::skip]
#[expect(clippy::undocumented_unsafe_blocks, reason = "the pages say why each is sound")]
fn the_examples_run() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;

    use primfuse::{Options, Program, Tensor};

    let text = "
        func @scaled_relu[n = 2](%x: tensor<(n)x2xf32, contiguous>, %scale: tensor<2xf32, contiguous>) {
          %0 = aten.mul(%x, %scale) : ?
          %1 = aten.relu(%0) : ?
          return %1
        }";
    let program = Program::compile(primfuse::parse(text, "scaled_relu.mlir")?, Options::default())?;

    let x = Tensor::from_slice(&[3, 2], &[1.0f32, -2.0, 3.0, 4.0, -5.0, 6.0])?;
    let scale = Tensor::from_slice(&[2], &[10.0f32, 0.5])?;
    let outputs = program.run(&[x, scale])?;
    assert_eq!(outputs[0].to_vec::<f32>()?, [10.0, 0.0, 30.0, 2.0, 0.0, 3.0]);

    let function = program.function().clone();
    let scale = Tensor::from_slice(&[2], &[10.0f32, 0.5])?;
    let mut options = ExportOptions::default();
    options.targets = vec!["cpu".parse()?, "sm_80".parse()?];
    options.weights.push(("scale".into(), scale));
    options.maxima.insert("n".into(), 1024);
    primfuse::export(&function, &options)?.save("scaled_relu.pfx")?;
    assert_eq!(SavedProgram::open("scaled_relu.pfx")?.targets().count(), 2);

    let mut options = Options::default();
    options.lowerings.insert("mine::tenfold", |_builder, args| Ok(vec![args[0].tensor()? * 10.0]));

    let text = "func @f(%x: tensor<1xf32>) { %0 = mine.op(%x) : tensor<1xf32> %1 = mine.tenfold(%0) return %1 }";
    let program = Program::compile(primfuse::parse(text, "f.mlir")?, options)?;
    let my_op = |operands: &[Argument]| runtime::Result::Ok(operands.to_vec());
    let x = Tensor::from_slice(&[1], &[2.0f32])?;
    let mut host = DefaultHost::with_opaque(|call, operands| match &*call.name {
        "mine.op" => my_op(operands),
        _ => primfuse::runtime::run_library_op(call, operands),
    });
    let outputs = program.call(&mut host, vec![x.into()])?;
    assert_eq!(outputs[0].tensor()?.to_vec::<f32>()?, [20.0]);

    let text = "func @f(%x: tensor<2x3xf32>) { %0 = aten.sum(%x, [1]) return %0 }";
    let options = ExportOptions::default();
    primfuse::export(&primfuse::parse(text, "f.mlir")?, &options)?.save("model.pfx")?;
    use primfuse_runtime::Device;
    use primfuse_runtime::saved::{HostSlice, SavedProgram};

    let saved = SavedProgram::open("model.pfx")?;           // reads and checks; runs nothing
    let program = unsafe { saved.load(Device::Cpu) }?;      // unsafe, since you vouch for the code
    let outputs = program.run(&[HostSlice::new(&[2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?])?;
    let y: Vec<f32> = outputs[0].to_vec()?;
    assert_eq!(y, [6.0, 15.0]);

    let (ones, sums) = (Tensor::from_slice(&[2, 3], &[1.0f32; 6])?, Tensor::from_slice(&[2], &[0.0f32; 2])?);
    let (x, stream, allocate) = (ones.address(), std::ptr::null_mut(), |_: &Geometry| sums.address());
    let call = program.prepare(&[(DType::F32, &[2, 3])])?;  // checks the shapes, and picks the variant
    let y = allocate(&call.outputs()[0]);
    unsafe { call.run(&[x], &[y], Stream(stream)) }?;       // addresses; on a GPU this only queues the work
    assert_eq!(sums.to_vec::<f32>()?, [3.0, 3.0]);
    Ok(())
}
