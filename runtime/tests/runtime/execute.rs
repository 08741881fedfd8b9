use pretty_assertions::assert_eq;
use primfuse_dialects::plan::Step;
use primfuse_dialects::{Attr, Plan, Scalar};
use primfuse_runtime::{Argument, DefaultHost, Error, Executable, Host, Outcome, Refusal};

use crate::{counting, elements, simulated, tensor};

/// `y = x + k` on `n` elements, and a copy of one aligned vector.
const KERNELS: &str = "
kernel @add[n = 1, k = 1 signed](%x: ptr<i32>, %y: ptr<i32>) grid(blocks = div(n + 31, 32), threads = 32, cluster = 1) {
  %block = kernel.block_id() : i32
  %thread = kernel.thread_id() : i32
  %width = prims.constant(value = 32) : i32
  %first = prims.mul(%block, %width) : i32
  %i = prims.add(%first, %thread) : i32
  %n = prims.size(value = n) : i32
  %k = prims.size(value = k) : i32
  %inside = prims.lt(%i, %n) : bool
  %old = kernel.load(%x, %i, %inside, align = 4) : i32
  %new = prims.add(%old, %k) : i32
  kernel.store(%y, %i, %new, %inside, align = 4)
}
kernel @copy4(%x: ptr<i32>, %y: ptr<i32>) grid(blocks = 1, threads = 32, cluster = 1) {
  %zero = prims.constant(value = 0) : i32
  %all = kernel.load(%x, %zero, align = 16) : vector<4xi32>
  kernel.store(%y, %zero, %all, align = 16)
}";

fn program(text: &str) -> Executable {
    simulated(&format!("{text}{KERNELS}"))
}

fn run(
    program: &Executable,
    host: &mut impl Host<Object = Argument, Error = Error>,
    inputs: &[Argument],
) -> (Vec<Argument>, usize) {
    match program.run(host, &mut inputs.to_vec()).unwrap() {
        Outcome::Done { outputs, launches } => (outputs, launches),
        Outcome::Refused(refusal) => panic!("{refusal}"),
    }
}

fn refusal(program: &Executable, inputs: &[Argument]) -> Refusal {
    let mut kept = inputs.to_vec();
    let Outcome::Refused(refusal) = program.run(&mut DefaultHost::default(), &mut kept).unwrap() else {
        panic!("the inputs were accepted")
    };
    assert_eq!(kept.len(), inputs.len());
    refusal
}

fn view(length: i64, stride: i64, offset: i64) -> Argument {
    counting(64).as_strided(&[length], &[stride], offset).unwrap().into()
}

const DYNAMIC: &str = "
func @main[n = 4, k = 1 signed](%x: tensor<(2*n + 1)xi32>, %k: size<k>) guards[8 - n] {
  %y = kernel.alloc() : tensor<(n)xi32, contiguous>
  %tail = prims.as_strided(%x) : tensor<(n)xi32, contiguous, offset n + 1>
  kernel.launch(%tail, %y, members = [[@add, n, k]])
  %size = prims.size(value = n * k) : size<n * k>
  return %y, %size
}";

#[test]
fn symbols_are_solved_from_the_inputs() {
    let (outputs, launches) = run(&program(DYNAMIC), &mut DefaultHost::default(), &[counting(7).into(), (-10).into()]);
    assert_eq!((elements::<i32>(&outputs[0]), outputs[1].to_string(), launches), (vec![-6, -5, -4], "-30".into(), 1));
}

#[test]
fn a_launch_makes_no_view_and_tensors_are_freed_after_their_last_use() {
    let steps = program(DYNAMIC).plan().steps.clone();
    assert!(matches!(steps[..], [Step::Free(1), Step::Allocate(2), Step::Launch(_), Step::Free(0), Step::Size(3)]));
}

#[test]
fn a_launch_of_no_blocks_is_skipped() {
    let (outputs, launches) = run(&program(DYNAMIC), &mut DefaultHost::default(), &[counting(1).into(), 1.into()]);
    assert_eq!((elements::<i32>(&outputs[0]), launches), (vec![], 0));
}

#[test]
fn a_wrong_input_is_named() {
    let message = |x: Argument| refusal(&program(DYNAMIC), &[x, 1.into()]).to_string();
    let expected = "input `x` must be tensor<(2*n + 1)xi32, contiguous> (n = 1), but is";
    assert_eq!(message(counting(4).into()), format!("{expected} tensor<4xi32, contiguous>"));
    assert_eq!(message(tensor(&[3], &[0f32; 3])), format!("{expected} tensor<3xf32, contiguous>"));
    assert_eq!(message(view(3, 2, 0)), format!("{expected} tensor<3xi32, strides [2]>"));
    assert_eq!(refusal(&program(DYNAMIC), &[]), Refusal::Count { expected: 2, found: 0 });
}

#[test]
fn a_failed_guard_gives_the_symbols() {
    let refusal = refusal(&program(DYNAMIC), &[counting(19).into(), 5.into()]);
    assert_eq!(refusal, Refusal::Guard { guard: "-n + 8".into(), symbols: vec![9, 5] });
}

#[test]
fn a_size_that_overflows_fails_a_guard_or_ends_the_call() {
    let cube = |guards: &str| {
        program(&format!(
            "func @main[k = 1 signed](%k: size<k>) {guards} {{
              %cube = prims.size(value = k * k * k) : size<k * k * k>
              return %cube
            }}"
        ))
    };
    // Its square and its cube wrap around to zero.
    let large = [Argument::Size(1 << 32)];
    let guard = Refusal::Guard { guard: "-min(k*k, 200) + 100".into(), symbols: vec![1 << 32] };
    assert_eq!(refusal(&cube("guards[100 - min(k * k, 200)]"), &large), guard);
    assert_eq!(cube("").call(&large).unwrap_err().to_string(), "the size k*k does not fit in 64 bits");
    assert_eq!(cube("").call(&[Argument::Size(-1 << 21)]).unwrap()[0].to_string(), i64::MIN.to_string());
}

#[test]
fn a_product_runs_on_the_objects_of_a_host() {
    let plan = program(
        "func @main[n = 2](%x: tensor<(n)x3xf32>, %w: tensor<2x2xf32>) {
          %tail = prims.as_strided(%x) : tensor<(n)x2xf32, strides [3, 1], offset 1>
          %y = aten.mm(%tail, %w) : tensor<(n)x2xf32, contiguous>
          %z = custom.keep(%y) : tensor<(n)x2xf32, contiguous>
          return %z
        }",
    );
    let program = Executable::simulated(primfuse_passes::take_products(plan.plan().clone()).unwrap()).unwrap();
    assert!(!program.plan().steps.iter().any(|step| matches!(step, Step::View { .. })));
    let mut host = DefaultHost::with_opaque(|call, operands| {
        assert_eq!(&*call.name, "custom.keep");
        Ok(operands.to_vec())
    });
    let inputs = [tensor(&[2, 3], &[0f32, 1.0, 2.0, 3.0, 4.0, 5.0]), tensor(&[2, 2], &[1f32, 2.0, -1.0, 3.0])];
    assert_eq!(elements::<f32>(&run(&program, &mut host, &inputs).0[0]), [-1.0, 8.0, -1.0, 23.0]);
}

#[test]
fn one_tap_over_channels_last_images_needs_no_host() {
    let (images, weights, sums) = (
        "tensor<2x64x33xf32, strides [2112, 1, 64]>",
        "tensor<68x64x1xf32, contiguous>",
        "tensor<2x68x33xf32, strides [2244, 1, 68]>",
    );
    let taken = |padding: i64| {
        let window = format!("[1], [{padding}], [1], false, [0], 1");
        let plan = program(&format!(
            "func @main(%x: {images}, %w: {weights}) {{
              %y = aten.convolution.default(%x, %w, none, {window}) : {sums}
              %dx, %dw, %db = aten.convolution_backward.default(%y, %x, %w, none, {window}, [true, true, false]) : {images}, {weights}, object
              return %y, %dx, %dw
            }}"
        ));
        primfuse_passes::take_suitable_products(plan.plan(), |_| primfuse_passes::Served::All).unwrap()
    };
    assert!(taken(1).is_none());

    let numbers = |count: usize| Vec::from_iter((0..count).map(|at| (at * 7 % 5) as f32 - 2.0));
    let (x, w) = (numbers(66 * 64), numbers(68 * 64));
    let table = |rows: usize, columns: usize, depth, term: &dyn Fn(usize, usize, usize) -> f32| {
        Vec::from_iter(
            (0..rows * columns).map(|at| (0..depth).map(|k| term(at / columns, at % columns, k)).sum::<f32>()),
        )
    };
    let y = table(66, 68, 64, &|pixel, out, own| x[pixel * 64 + own] * w[out * 64 + own]);
    let dx = table(66, 64, 68, &|pixel, own, out| y[pixel * 68 + out] * w[out * 64 + own]);
    let dw = table(68, 64, 66, &|out, own, pixel| y[pixel * 68 + out] * x[pixel * 64 + own]);

    let images = tensor(&[66 * 64], &x).tensor().unwrap().as_strided(&[2, 64, 33], &[2112, 1, 64], 0).unwrap();
    let outputs = Executable::simulated(taken(0).unwrap()).unwrap().call(&[images.into(), tensor(&[68, 64, 1], &w)]);
    for (output, expected) in outputs.unwrap().iter().zip([y, dx, dw]) {
        let in_memory = output.tensor().unwrap().as_strided(&[expected.len() as i64], &[1], 0).unwrap();
        assert_eq!(in_memory.to_vec::<f32>().unwrap(), expected);
    }
}

#[test]
fn a_plan_that_needs_lent_memory_is_no_executable() {
    let plan = Plan { scratch_bytes: Some(0), ..program(DYNAMIC).plan().clone() };
    let error = Executable::simulated(plan).err().unwrap();
    assert_eq!(error.to_string(), "the plan is malformed: it needs memory that nothing lends");
}

#[test]
fn inputs_are_checked_for_the_alignment_that_kernels_need() {
    let program = program(
        "func @main(%a: tensor<4xi32>, %b: tensor<4xi32>) {
          %y = kernel.alloc() : tensor<4xi32, contiguous>
          kernel.launch(%a, %y, members = [[@add, 4, 0]])
          kernel.launch(%b, %y, members = [[@copy4]])
          return %y
        }",
    );
    assert_eq!(elements::<i32>(&program.call(&[view(4, 1, 1), view(4, 1, 4)]).unwrap()[0]), [4, 5, 6, 7]);
    assert_eq!(refusal(&program, &[view(4, 1, 1), view(4, 1, 2)]), Refusal::Misaligned { inputs: vec![0, 1] });
}

#[test]
fn a_written_input_may_overlap_no_other() {
    let program = program(
        "func @main(%a: tensor<8xi32>, %b: tensor<2xi32>, %out: tensor<2xi32>) {
          kernel.launch(%b, %out, members = [[@add, 2, 100]])
        }",
    );
    let base = counting(10);
    let inputs =
        |out: i64| [(8, 0), (2, 1), (2, out)].map(|(length, at)| base.as_strided(&[length], &[1], at).unwrap().into());
    assert_eq!(refusal(&program, &inputs(7)), Refusal::Overlap { written: "out".into(), other: "a".into() });
    program.call(&inputs(8)).unwrap();
    assert_eq!(base.to_vec::<i32>().unwrap()[7..], [7, 101, 102]);
}

#[test]
fn a_view_must_lie_in_its_storage() {
    let program = program(
        "func @main(%x: tensor<2xi32>) {
          %before = prims.as_strided(%x) : tensor<2xi32, contiguous, offset -2>
          %y = kernel.alloc() : tensor<2xi32, contiguous>
          kernel.launch(%before, %y, members = [[@add, 2, 0]])
          return %y, %before
        }",
    );
    let outputs = program.call(&[view(2, 1, 5)]).unwrap();
    assert_eq!([elements::<i32>(&outputs[0]), elements(&outputs[1])], [[3, 4], [3, 4]]);
    let error = program.call(&[view(2, 1, 1)]).unwrap_err();
    assert_eq!(error.to_string(), "a view of tensor<2xi32, contiguous> lies outside its storage");
}

#[test]
fn a_capture_reads_an_element_into_a_symbol() {
    let program = program(
        "func @main[k = 0 signed](%x: tensor<2xi32>, %step: tensor<i32>) {
          %k = kernel.capture(%step) : size<k>
          kernel.launch(%x, %x, members = [[@add, 2, k]])
          return %x
        }",
    );
    assert_eq!(elements::<i32>(&program.call(&[counting(2).into(), tensor(&[], &[-7])]).unwrap()[0]), [-7, -6]);
}

#[test]
fn opaque_results_bind_symbols_and_are_brought_into_shape() {
    let program = program(
        "func @main[n = 2, found = 2](%x: tensor<(n)xi32>) {
          %picked = custom.pick(%x, [n + 1]) : tensor<(found)xi32, contiguous>
          %y = kernel.alloc() : tensor<(found)xi32, contiguous>
          kernel.launch(%picked, %y, members = [[@add, found, 1]])
          return %y
        }",
    );
    let mut host = DefaultHost::with_opaque(|call, operands| {
        assert_eq!(call.args[1], Attr::List(vec![Scalar::Int(7).into()]));
        Ok(vec![operands[0].tensor()?.as_strided(&[3], &[2], 1)?.into()])
    });
    assert_eq!(elements::<i32>(&run(&program, &mut host, &[counting(6).into()]).0[0]), [2, 4, 6]);

    let mut wrong = DefaultHost::with_opaque(|_, _| Ok(vec![tensor(&[1], &[true])]));
    let error = program.run(&mut wrong, &mut vec![counting(6).into()]).unwrap_err();
    assert!(error.to_string().starts_with("test.mlir:2:21: `custom.pick` returned tensor<1xbool"), "{error}");
    assert!(matches!(program.call(&[counting(6).into()]), Err(Error::Opaque(..))));
}

#[test]
fn members_share_a_table_and_split_past_its_capacity() {
    // A row of `add` has five words, so a table holds 819.
    let lengths = || (0..1000).map(|member| member % 40);
    let list = |item: &dyn Fn(usize, i32) -> String| {
        lengths().enumerate().map(|(at, n)| item(at, n)).collect::<Vec<_>>().join(", ")
    };
    let params = list(&|at, n| format!("%x{at}: tensor<{n}xi32>"));
    let (operands, members) = (list(&|at, _| format!("%x{at}, %x{at}")), list(&|at, n| format!("[@add, {n}, {at}]")));
    let program = program(&format!(
        "func @main({params}, %from: tensor<4xi32>, %to: tensor<4xi32>) {{
          kernel.launch({operands}, %from, %to, members = [{members}, [@copy4]])
        }}"
    ));
    let inputs: Vec<Argument> = lengths().map(|n| counting(n).into()).chain([view(4, 1, 8), view(4, 1, 0)]).collect();
    assert_eq!((program.plan().entries.len(), run(&program, &mut DefaultHost::default(), &inputs).1), (1, 2));
    for (at, n) in (0..).zip(lengths()) {
        assert_eq!(elements::<i32>(&inputs[at as usize]), Vec::from_iter(at..at + n));
    }
    assert_eq!(elements::<i32>(&inputs[1001]), [8, 9, 10, 11]);
}

#[test]
fn a_program_is_shared_between_threads() {
    let program = &program(DYNAMIC);
    std::thread::scope(|scope| {
        for k in 0..4 {
            scope.spawn(move || {
                assert_eq!(elements::<i32>(&program.call(&[counting(3).into(), k.into()]).unwrap()[0]), [2 + k as i32])
            });
        }
    });
}
