use pretty_assertions::assert_eq;
use primfuse_dialects::{CpuTarget, Fault, Target};
use primfuse_runtime::Error;

use crate::{counting, elements, simulated, simulated_on};

/// A program in which two blocks of 32 threads run `body`. `%x` holds 0 to 63, and `%y` is fresh and returned.
fn program(cluster: usize, members: usize, body: &str) -> String {
    let (operands, members) = ("%x, %y, ".repeat(members), vec!["[@k]"; members].join(", "));
    format!(
        "func @main(%x: tensor<64xi32>) {{
          %y = kernel.alloc() : tensor<64xi32, contiguous>
          kernel.launch({operands}members = [{members}])
          return %y
        }}
        kernel @k(%x: ptr<i32>, %y: ptr<i32>) grid(blocks = 2, threads = 32, cluster = {cluster}) {{
          %shared = kernel.shared(elements = 32) : ptr<i32, shared>
          %block = kernel.block_id() : i32
          %thread = kernel.thread_id() : i32
          %zero = prims.constant(value = 0) : i32
          %one = prims.constant(value = 1) : i32
          %width = prims.constant(value = 32) : i32
          %first = prims.mul(%block, %width) : i32
          %i = prims.add(%first, %thread) : i32
          %neighbour = prims.xor(%thread, %one) : i32
          %peer = prims.xor(%block, %one) : i32
          %leads = prims.eq(%thread, %zero) : bool
          {body}
        }}"
    )
}

fn run(cluster: usize, body: &str) -> Result<Vec<i32>, Error> {
    Ok(elements(&simulated(&program(cluster, 1, body)).call(&[counting(64).into()])?[0]))
}

#[track_caller]
fn check(cluster: usize, body: &str, expected: impl Fn(i32) -> i32) {
    let body = format!("{body} kernel.store(%y, %i, %result, align = 4)");
    assert_eq!(run(cluster, &body).unwrap(), Vec::from_iter((0..64).map(expected)));
}

#[track_caller]
fn check_hazard(cluster: usize, body: &str, expected: &str) {
    let Err(Error::Hazard(_, message)) = run(cluster, body) else { panic!("nothing was reported") };
    assert_eq!(message, format!("in @k: {expected}"));
}

const FILL: &str = "kernel.store(%shared, %thread, %i, align = 4)";
const READ_NEIGHBOUR: &str = "%result = kernel.load(%shared, %neighbour, align = 4) : i32";
const READ_PEER: &str = "%result = kernel.load_peer(%shared, %thread, %peer) : i32";
const SYNC: &str = "kernel.barrier()";
const SYNC_CLUSTER: &str = "kernel.barrier(cluster = true)";

#[test]
fn threads_communicate() {
    check(1, "%result = kernel.exchange(%i, xor = 5) : i32", |i| i ^ 5);
    check(1, &format!("{FILL} {SYNC} {READ_NEIGHBOUR} {SYNC} {FILL}"), |i| i ^ 1);
    check(2, &format!("{FILL} {SYNC_CLUSTER} {READ_PEER} {SYNC_CLUSTER}"), |i| i ^ 32);
}

#[test]
fn threads_loop_and_branch_apart() {
    let fibonacci = "%result, %next = kernel.for(%thread, %zero, %one) : i32, i32 (%step: i32, %a: i32, %b: i32) {
      %sum = prims.add(%a, %b) : i32
      yield %b, %sum
    }";
    check(1, fibonacci, |i| (0..i % 32).fold((0, 1), |(a, b), _| (b, a + b)).0);
    check(
        1,
        "%result = kernel.if(%leads) : i32 () { yield %width } () { yield %i }",
        |i| if i % 32 == 0 { 32 } else { i },
    );
}

#[test]
fn masked_lanes_touch_nothing() {
    let body = "%lane = prims.iota(dim = 0) : vector<2xi32>
      %start = kernel.pick(%i, lanes = [0, 0]) : vector<2xi32>
      %at = prims.add(%start, %lane) : vector<2xi32>
      %end = prims.constant(value = 64) : vector<2xi32>
      %inside = prims.lt(%at, %end) : vector<2xbool>
      %run = kernel.load(%x, %i, %inside, align = 4) : vector<2xi32>
      %gathered = kernel.load(%x, %at, %inside, align = 4) : vector<2xi32>
      %sum = prims.add(%run, %gathered) : vector<2xi32>
      %result = kernel.pick(%one, %sum, lanes = [2]) : i32";
    check(1, body, |i| if i == 63 { 0 } else { 2 * (i + 1) });
}

#[test]
fn bad_addresses_are_reported() {
    check_hazard(
        1,
        "%v = kernel.load(%x, %i, align = 4) : vector<2xi32>",
        "`kernel.load` in block 1, thread 31 is out of bounds: element 64 of parameter 0 is not in 0..64",
    );
    check_hazard(
        1,
        "kernel.store(%shared, %i, %i, align = 4)",
        "`kernel.store` in block 1, thread 0 is out of bounds: element 32 of shared memory is not in 0..32",
    );
    check_hazard(
        1,
        "%v = kernel.load(%x, %thread, align = 8) : vector<2xi32>",
        "`kernel.load` in block 0, thread 1 is misaligned: element 1 of parameter 0 is not on a 8-byte boundary",
    );
    check_hazard(1, READ_PEER, "`kernel.load_peer` in block 0, thread 0 names block 1 of a cluster of 1");
}

#[test]
fn reads_of_unwritten_memory_are_reported() {
    let expected = "`kernel.load` in block 0, thread 0 reads unwritten memory: element";
    check_hazard(1, READ_NEIGHBOUR, &format!("{expected} 1 of shared memory"));
    check_hazard(1, "%v = kernel.load(%y, %i, align = 4) : i32", &format!("{expected} 0 of parameter 1"));
    assert_eq!(run(1, "").unwrap(), [-1; 64]);
}

#[test]
fn races_in_shared_memory_are_reported() {
    check_hazard(
        1,
        &format!("{FILL} {READ_NEIGHBOUR}"),
        "`kernel.load` in block 0, thread 0 races on element 1 of shared memory with a write by block 0, thread 1",
    );
    check_hazard(
        1,
        &format!("{FILL} {SYNC} {READ_NEIGHBOUR} %own = kernel.load(%shared, %thread, align = 4) : i32 {FILL}"),
        "`kernel.store` in block 0, thread 0 races on element 0 of shared memory with a read by block 0, thread 1",
    );
    check_hazard(
        2,
        &format!("{FILL} {SYNC} {READ_PEER} {SYNC_CLUSTER}"),
        "`kernel.load_peer` in block 0, thread 0 races on element 0 of shared memory with a write by block 1, thread 0",
    );
    check_hazard(
        2,
        &format!("{FILL} {SYNC_CLUSTER} {READ_PEER} {SYNC}"),
        "`kernel.load_peer` in block 1, thread 31 reads a block that may have exited: no cluster barrier follows",
    );
}

#[test]
fn races_in_global_memory_are_reported() {
    check_hazard(
        1,
        "kernel.store(%y, %block, %i, align = 4)",
        "`kernel.store` in block 0, thread 1 races on element 0 of parameter 1 with a write by block 0, thread 0",
    );
    check_hazard(
        1,
        &format!("%v = kernel.load(%x, %width, align = 4) : i32 {SYNC} kernel.store(%x, %i, %v, align = 4)"),
        "`kernel.store` in block 1, thread 0 races on element 32 of parameter 0 with a read by block 0, thread 31",
    );
    let increment =
        "%v = kernel.load(%x, %i, align = 4) : i32 %w = prims.add(%v, %one) : i32 kernel.store(%x, %i, %w, align = 4)";
    let error = simulated(&program(1, 2, increment)).call(&[counting(64).into()]).unwrap_err();
    assert!(error.to_string().ends_with("races on element 0 of parameter 0 with a write by another member"), "{error}");
}

#[test]
fn atomics_scatters_and_equal_writes_do_not_race() {
    let x = counting(64);
    simulated(&program(1, 1, "kernel.atomic(%x, %zero, %i, combine = sum)")).call(&[x.clone().into()]).unwrap();
    assert_eq!(x.to_vec::<i32>().unwrap()[0], 63 * 32);
    assert_eq!(run(1, "kernel.store(%y, %block, %width, align = 4)").unwrap()[..3], [32, 32, -1]);
    let scatter = "%at = kernel.load(%x, %one, align = 4) : i32 kernel.store(%y, %at, %i, align = 4)";
    assert!((0..64).contains(&run(1, scatter).unwrap()[1]));
}

#[test]
fn divergence_is_reported() {
    let only = |condition: &str, op: &str| format!("kernel.if({condition}) () {{ {op} }} () {{ }}");
    let divergent =
        |op: &str, share: &str| format!("`kernel.{op}` in block 0, thread 0 is divergent: {share} threads reach it");
    check_hazard(1, &only("%leads", SYNC), &divergent("barrier", "1 of the block's 32"));
    check_hazard(
        1,
        &only("%leads", "%v = kernel.exchange(%i, xor = 1) : i32"),
        &divergent("exchange", "1 of the warp's 32"),
    );
    let in_first_block = |op: &str| format!("%early = prims.eq(%block, %zero) : bool {}", only("%early", op));
    check_hazard(2, &in_first_block(SYNC_CLUSTER), &divergent("barrier", "32 of the cluster's 64"));
    assert!(run(2, &in_first_block(SYNC)).is_ok());
}

#[test]
fn a_failed_assertion_is_a_fault_and_a_cpu_kernel_carries_on() {
    let body = "%ok = prims.ne(%block, %zero) : bool kernel.assert(%ok, fault = index)";
    assert!(matches!(run(1, body), Err(Error::Fault(_, Fault::Index))));
    let on_cpu = |body: &str| {
        let text = program(1, 1, body).replace("threads = 32", "threads = 1");
        simulated_on(Target::Cpu(CpuTarget::host()), &text).call(&[counting(64).into()])
    };
    assert!(matches!(on_cpu(body), Err(Error::Fault(_, Fault::Index))));
    assert!(matches!(on_cpu(&format!("{body} {READ_NEIGHBOUR}")), Err(Error::Hazard(..))));
}

/// The first eight threads each copy four elements of `%x` into `%shared`, with these further operands.
fn copy(to: &str, from: &str) -> String {
    format!(
        "%four = prims.constant(value = 4) : i32
        %chunk = prims.mul(%thread, %four) : i32
        %beyond = prims.mul(%chunk, %width) : i32
        %copies = prims.lt(%chunk, %width) : bool
        kernel.if(%copies) () {{ kernel.copy_async(%shared, {to}, %x, {from}) }} () {{ }}"
    )
}

const AWAIT: &str = "kernel.await_copies()";

#[test]
fn copies_arrive_once_awaited() {
    check(1, &format!("{} {AWAIT} {SYNC} {READ_NEIGHBOUR}", copy("%chunk", "%chunk")), |i| (i % 32) ^ 1);
    let masked = copy("%chunk", "%beyond, %leads");
    check(1, &format!("{FILL} {SYNC} {masked} {AWAIT} {SYNC} {READ_NEIGHBOUR}"), |i| {
        if i % 32 < 4 { (i % 32) ^ 1 } else { 0 }
    });
}

#[test]
fn copies_that_are_not_synchronised_are_reported() {
    let start = copy("%chunk", "%chunk");
    let early = |op: &str, element: usize| {
        format!(
            "`kernel.{op}` in block 0, thread 0 touches element {element} of shared memory, \
             which a copy that has not been awaited is filling"
        )
    };
    check_hazard(1, &format!("{start} {SYNC} {READ_NEIGHBOUR}"), &early("load", 1));
    check_hazard(1, &format!("{start} {SYNC} {FILL}"), &early("store", 0));
    check_hazard(1, &format!("{start} kernel.copy_async(%shared, %chunk, %x, %chunk)"), &early("copy_async", 0));
    check_hazard(
        1,
        &format!("{start} {SYNC} {AWAIT} {READ_NEIGHBOUR}"),
        "`kernel.load` in block 0, thread 1 races on element 0 of shared memory with a write by block 0, thread 0",
    );
    check_hazard(
        1,
        &format!("{FILL} {SYNC} {READ_NEIGHBOUR} {start}"),
        "`kernel.copy_async` in block 0, thread 0 races on element 0 of shared memory with a read by block 0, thread 1",
    );
}

#[test]
fn a_prefetched_range_must_be_aligned_and_in_its_buffer() {
    let prefetch = |index: &str, bytes: usize| format!("kernel.prefetch_range(%x, {index}, bytes = {bytes})");
    let first = |bytes: usize| format!("%origin = prims.constant(value = 0) : i32 {}", prefetch("%origin", bytes));
    check(1, &format!("{} {FILL} {SYNC} {READ_NEIGHBOUR}", first(256)), |i| i ^ 1);
    check_hazard(
        1,
        &first(272),
        "`kernel.prefetch_range` in block 0, thread 0 is out of bounds: element 67 of parameter 0 is not in 0..64",
    );
    check_hazard(
        1,
        &prefetch("%thread", 16),
        "`kernel.prefetch_range` in block 0, thread 1 is misaligned: element 1 of parameter 0 is not on a 16-byte boundary",
    );
}

#[test]
fn bad_copies_are_reported() {
    let problem = |problem: &str| format!("`kernel.copy_async` in block 0, thread 1 is {problem}");
    let misaligned = |memory: &str| problem(&format!("misaligned: element 1 of {memory} is not on a 16-byte boundary"));
    check_hazard(1, &copy("%thread", "%chunk"), &misaligned("shared memory"));
    check_hazard(1, &copy("%chunk", "%thread"), &misaligned("parameter 0"));
    check_hazard(1, &copy("%chunk", "%beyond"), &problem("out of bounds: element 128 of parameter 0 is not in 0..64"));
}

#[test]
fn bad_loads_of_matrices_are_reported() {
    let filled = "%tile = kernel.shared(elements = 64) : ptr<f32, shared>
        %value = prims.convert(%i) : f32
        kernel.store(%tile, %thread, %value, align = 4)";
    let load = |index: &str| format!("%m = kernel.load_matrices(%tile, {index}) : vector<4xf32>");
    let check = |body: String, problem: &str| {
        check_hazard(1, &format!("{filled} {body}"), &format!("`kernel.load_matrices` in block 0, thread {problem}"));
    };
    check(load("%zero"), "4 races on element 0 of shared memory with a write by block 0, thread 0");
    check(format!("{SYNC} {}", load("%width")), "0 reads unwritten memory: element 32 of shared memory");
    check(
        format!("{SYNC} {}", load("%one")),
        "0 is misaligned: element 1 of shared memory is not on a 16-byte boundary",
    );
    check(
        format!("kernel.if(%leads) () {{ {} }} () {{ }}", load("%zero")),
        "0 is divergent: 1 of the warp's 32 threads reach it",
    );
}
