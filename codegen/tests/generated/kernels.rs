//! The kernel dialect's own ops on the CPU, and the refusals.

use pretty_assertions::assert_eq;
use primfuse_codegen::{Format, compile, emit};
use primfuse_dialects::{DType, Fault, KernelOp, Target, Type};
use primfuse_runtime::NativeCode;

use crate::harness::{Buffer, check_mlir, cpus, elementwise, gpu, kernel_dtypes, parse, run};

#[test]
fn loops_carry_values_and_masks_stop_at_the_end() {
    for dtype in kernel_dtypes() {
        let entry = parse(&format!(
            "kernel @copy[n = 50](%x: ptr<{dtype}>, %y: ptr<{dtype}>, %count: ptr<i32>) grid(blocks = 1, threads = 1, cluster = 1) {{
              %n = prims.size(value = n) : i32
              %ends = kernel.pick(%n, lanes = {splat:?}) : vector<24xi32>
              %trips = prims.constant(value = 4) : i32
              %width = prims.constant(value = 24) : i32
              %step = prims.constant(value = 24) : vector<24xi32>
              %first = prims.iota(dim = 0) : vector<24xi32>
              %last = kernel.for(%trips, %first) : vector<24xi32> (%i: i32, %lanes: vector<24xi32>) {{
                %at = prims.mul(%i, %width) : i32
                %inside = prims.lt(%lanes, %ends) : vector<24xbool>
                %v = kernel.load(%x, %at, %inside, align = 1) : vector<24x{dtype}>
                kernel.store(%y, %at, %v, %inside, align = 1)
                %next = prims.add(%lanes, %step) : vector<24xi32>
                yield %next
              }}
              %zero = prims.constant(value = 0) : i64
              %total = kernel.pick(%last, lanes = [1]) : i32
              kernel.store(%count, %zero, %total, align = 4)
            }}",
            splat = [0; 24]
        ));
        for target in cpus() {
            let mut buffers = [Buffer::new(dtype, 1..=96), Buffer::zeros(dtype, 96), Buffer::zeros(DType::I32, 1)];
            run(&entry, &target, &mut buffers, &[50], 1);
            assert_eq!(buffers[1].integers(), [&buffers[0].integers()[..50], &[0; 46]].concat(), "{dtype}");
            assert_eq!(buffers[2].integers(), [97]);
        }
    }
}

#[test]
fn gathers_scatters_atomics_branches_and_faults() {
    let entry = parse(
        "kernel @exp(%x: ptr<f32>, %places: ptr<i64>, %y: ptr<f32>, %total: ptr<f32>) grid(blocks = 2, threads = 1, cluster = 1) {
          %zero = prims.constant(value = 0) : i64
          %four = prims.constant(value = 4) : i64
          %limit = prims.constant(value = 8) : vector<4xi64>
          %block = kernel.block_id() : i64
          %at = prims.mul(%block, %four) : i64
          %index = kernel.load(%places, %at, align = 8) : vector<4xi64>
          %inside = prims.lt(%index, %limit) : vector<4xbool>
          kernel.assert(%inside, fault = domain)
          %far = kernel.pick(%index, lanes = [1]) : i64
          kernel.prefetch(%x, %far)
          %v = kernel.load(%x, %index, %inside, align = 4) : vector<4xf32>
          %own = kernel.shared(elements = 4) : ptr<f32, shared>
          kernel.store(%own, %zero, %v, align = 16)
          %is_first = prims.eq(%block, %zero) : bool
          %again = kernel.load(%own, %zero, %is_first, align = 16) : vector<4xf32>
          %w = kernel.if(%is_first) : vector<4xf32> () {
            %twice = prims.add(%again, %v) : vector<4xf32>
            yield %twice
          } () {
            %minus = prims.sub(%again, %v) : vector<4xf32>
            yield %minus
          }
          kernel.store(%y, %index, %w, %inside, align = 4)
          %head = kernel.pick(%v, lanes = [0]) : f32
          kernel.atomic(%total, %zero, %head, combine = sum)
        }",
    );
    for target in cpus() {
        check_mlir(&entry, &target);
        let places = Buffer::new(DType::I64, [7, 0, 2, 1, 3, 1 << 40, 5, 4]);
        let mut buffers =
            [Buffer::new(DType::F32, 10..18), places, Buffer::zeros(DType::F32, 8), Buffer::new(DType::F32, [100])];
        assert_eq!(run(&entry, &target, &mut buffers, &[], 1), 0);
        assert_eq!(run(&entry, &target, &mut buffers, &[], 2), Fault::Domain.bit());
        assert_eq!(buffers[2].integers(), [20, 22, 24, -13, -14, -15, 0, 34]);
        assert_eq!(buffers[3].integers(), [100 + 17 + 17 + 13]);
    }
}

#[test]
fn a_pick_takes_lanes_from_operands_of_any_width() {
    let target = cpus().next().unwrap();
    let entry = elementwise(&target, &[DType::I16], 8, |x| {
        let parts = [x[0].pick([7]), x[0].pick([1, 2, 3]), x[0], x[0].pick([5]), x[0].pick([0, 0, 6])];
        let pick = |lanes: [usize; 8]| {
            x[0].builder.op(KernelOp::Pick { lanes: lanes.into() }, &parts, Type::Vector(DType::I16, 8))
        };
        vec![pick([15, 0, 3, 12, 4, 1, 11, 0]), pick([0, 12, 0, 0, 12, 12, 0, 12]), pick([1, 15, 2, 14, 3, 13, 1, 1])]
    });
    let mut buffers = [0..8, 0..8, 0..8, 0..8].map(|values| Buffer::new(DType::I16, values));
    run(&entry, &target, &mut buffers, &[], 1);
    let picked: Vec<_> = buffers[1..].iter().map(Buffer::integers).collect();
    assert_eq!(picked, [[6, 7, 3, 5, 0, 1, 7, 7], [7, 5, 7, 7, 5, 5, 7, 5], [1, 6, 2, 0, 3, 0, 1, 1]]);
}

#[test]
fn a_look_up_wraps_its_places_at_any_width() {
    for (target, lanes) in cpus().flat_map(|target| [1, 4, 8, 16].map(|lanes| (target.clone(), lanes))) {
        for dtype in [DType::U8, DType::BF16, DType::F32, DType::I64] {
            let entry = elementwise(&target, &[dtype, DType::I32], lanes, |x| {
                vec![x[0].builder.op(KernelOp::LookUp, &x[..2], x[0].ty())]
            });
            let (count, place) = (lanes as i64, |lane: i64| 7 * lane - 20);
            let mut buffers = [
                Buffer::new(dtype, 100..100 + count),
                Buffer::new(DType::I32, (0..count).map(place)),
                Buffer::zeros(dtype, lanes),
            ];
            run(&entry, &target, &mut buffers, &[], 1);
            assert_eq!(
                buffers[2].integers(),
                Vec::from_iter((0..count).map(|lane| 100 + place(lane).rem_euclid(count)))
            );
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn vectors_have_the_targets_width_and_halves_need_no_calls() {
    for (vector_bytes, widest, too_wide) in [(64, "zmm", "none"), (32, "ymm", "zmm")] {
        let target = Target::Cpu(primfuse_dialects::CpuTarget { vector_bytes });
        let entry = elementwise(&target, &[DType::BF16, DType::F16], 32, |x| {
            let sum = x[0].to(DType::F32) + x[1].to(DType::F32);
            vec![sum.to(DType::BF16), sum.to(DType::F16)]
        });
        let assembly = emit(&entry, &target, Format::Asm).unwrap();
        let registers = |name: &str| assembly.contains(&format!("%{name}"));
        assert!(registers(widest) && !registers(too_wide) && !assembly.contains("call"), "{assembly}");
    }
}

#[test]
fn what_a_target_cannot_run_is_an_error_with_a_location() {
    let refusal = |grid: &str, body: &str, target: &Target| {
        let entry = parse(&format!("kernel @k() grid(blocks = 2, {grid}) {{\n{body}\n}}"));
        compile(&entry, target).unwrap_err().to_string()
    };
    let cpu = cpus().next().unwrap();
    let hoard = "%s = kernel.shared(elements = 60000) : ptr<f32, shared>
        %i = kernel.thread_id() : i32
        %x = prims.constant(value = 1.0) : f32
        kernel.store(%s, %i, %x, align = 4)";
    assert_eq!(refusal("threads = 32, cluster = 1", "", &cpu), "test.mlir:1:1: error: @k was scheduled for a GPU");
    assert_eq!(
        refusal("threads = 32, cluster = 2", "", &gpu(80)),
        "test.mlir:1:1: error: clusters need sm_90, not sm_80"
    );
    assert_eq!(refusal("threads = 32, cluster = 1", "", &gpu(70)), "error: sm_70 is older than sm_75");
    assert_eq!(
        refusal("threads = 32, cluster = 1", hoard, &gpu(90)),
        "test.mlir:1:1: error: sm_90 has less than 240000 bytes of shared memory for a block"
    );
}

#[test]
fn what_mlir_refuses_is_an_error_and_spoils_no_later_kernel() {
    let named = |name: &str| {
        parse(&format!(
            "kernel @{name}() grid(blocks = 1, threads = 32, cluster = 1) {{
              %ok = prims.constant(value = false) : bool
              kernel.assert(%ok, fault = index)
            }}"
        ))
    };
    for format in [Format::Mlir, Format::Ptx] {
        let error = emit(&named("__assertfail"), &gpu(90), format).unwrap_err().to_string();
        assert_eq!(error.matches("redefinition of symbol").count(), 1, "{error}");
        assert!(emit(&named("k"), &gpu(90), format).unwrap().contains("__assertfail"));
    }
}

#[test]
fn the_loader_refuses_what_is_not_the_kernel() {
    let object =
        compile(&parse("kernel @k() grid(blocks = 1, threads = 1, cluster = 1) {\n}"), &cpus().next().unwrap())
            .unwrap();
    assert!(NativeCode::load(&object, "k").is_ok());
    assert_eq!(
        NativeCode::load(&object, "other").err().unwrap(),
        "cannot load the kernel `other`: the object lacks it"
    );
    assert!(NativeCode::load(&object[..object.len() / 2], "k").is_err());
}

#[test]
fn a_load_gives_zeros_in_whole_registers_that_its_mask_is_known_to_hide() {
    for (dtype, lanes) in [DType::F32, DType::I64].into_iter().flat_map(|dtype| [3, 8, 16, 32].map(|own| (dtype, own)))
    {
        let ends = [0, 1, lanes / 4, lanes / 2, lanes / 2 + 1, lanes - 1, lanes];
        let ranges =
            Vec::from_iter(ends.iter().flat_map(|&start| ends.map(|end| start..end)).filter(|own| !own.is_empty()));
        let copy = |(number, range): (usize, &std::ops::Range<usize>)| {
            let choices = Vec::from_iter((0..lanes).map(|lane| usize::from(range.contains(&lane))));
            format!(
                "%range{number} = kernel.pick(%no, %yes, lanes = {choices:?}) : vector<{lanes}xbool>
                 %mask{number} = prims.and(%range{number}, %all) : vector<{lanes}xbool>
                 %at{number} = prims.constant(value = {}) : i64
                 %v{number} = kernel.load(%x, %at{number}, %mask{number}, align = 1) : vector<{lanes}x{dtype}>
                 kernel.store(%y, %at{number}, %v{number}, align = 1)\n",
                number * lanes
            )
        };
        let entry = parse(&format!(
            "kernel @parts[n = 1](%x: ptr<{dtype}>, %y: ptr<{dtype}>) grid(blocks = 1, threads = 1, cluster = 1) {{
              %n = prims.size(value = n) : i32
              %zero = prims.constant(value = 0) : i32
              %no = prims.constant(value = false) : bool
              %yes = prims.constant(value = true) : bool
              %is_inside = prims.lt(%zero, %n) : bool
              %all = kernel.pick(%is_inside, lanes = {splat:?}) : vector<{lanes}xbool>
              {copies}
            }}",
            splat = vec![0; lanes],
            copies = String::from_iter(ranges.iter().enumerate().map(copy))
        ));
        let length = ranges.len() * lanes;
        for (target, n) in cpus().flat_map(|target| [(target.clone(), 0), (target, 1)]) {
            let mut buffers = [Buffer::new(dtype, 1..=length as i64), Buffer::zeros(dtype, length)];
            run(&entry, &target, &mut buffers, &[n], 1);
            let shown = |at: usize| if n > 0 && ranges[at / lanes].contains(&(at % lanes)) { at as i64 + 1 } else { 0 };
            assert_eq!(buffers[1].integers(), Vec::from_iter((0..length).map(shown)), "{lanes} of {dtype} on {target}");
        }
    }
}

#[test]
fn a_narrowed_store_leaves_all_that_its_known_mask_hides() {
    let narrowings =
        [(DType::I32, DType::I16), (DType::I32, DType::I8), (DType::I64, DType::I32), (DType::I16, DType::U8)];
    for ((from, to), lanes) in narrowings.into_iter().flat_map(|dtypes| [4, 8, 16, 32].map(|lanes| (dtypes, lanes))) {
        for shown in [0..1, 1..2, 0..lanes / 2 + 1] {
            let entry = parse(&format!(
                "kernel @narrow(%x: ptr<{from}>, %y: ptr<{to}>) grid(blocks = 1, threads = 1, cluster = 1) {{
                  %zero = prims.constant(value = 0) : i64
                  %no = prims.constant(value = false) : bool
                  %yes = prims.constant(value = true) : bool
                  %mask = kernel.pick(%no, %yes, lanes = {:?}) : vector<{lanes}xbool>
                  %wide = kernel.load(%x, %zero, align = 1) : vector<{lanes}x{from}>
                  %narrow = prims.convert(%wide) : vector<{lanes}x{to}>
                  kernel.store(%y, %zero, %narrow, %mask, align = 1)
                }}",
                Vec::from_iter((0..lanes).map(|lane| usize::from(shown.contains(&lane))))
            ));
            for target in cpus() {
                let mut buffers = [Buffer::new(from, 1..=lanes as i64), Buffer::new(to, vec![99_i64; lanes])];
                run(&entry, &target, &mut buffers, &[], 1);
                let expected = (0..lanes).map(|lane| if shown.contains(&lane) { lane as i64 + 1 } else { 99 });
                assert_eq!(buffers[1].integers(), Vec::from_iter(expected), "{lanes} of {from} as {to} on {target}");
            }
        }
    }
}
