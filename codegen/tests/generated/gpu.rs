//! The instructions that GPU kernels compile to.

use primfuse_dialects::{DType, Entry, TableLayout};

use crate::harness::{checked_ptx, elementwise, gpu, kernel_dtypes, parse};

/// Checks how often each instruction appears in the PTX.
#[track_caller]
fn check(entry: &Entry, sm: u32, counts: &[(&str, usize)]) {
    let ptx = checked_ptx(entry, sm);
    for &(instruction, count) in counts {
        assert_eq!(ptx.matches(instruction).count(), count, "`{instruction}` in\n{ptx}");
    }
}

fn masked_copy(dtype: DType, lanes: usize) -> Entry {
    parse(&format!(
        "kernel @copy[n = 8](%x: ptr<{dtype}>, %y: ptr<{dtype}>) grid(blocks = n, threads = 128, cluster = 1) {{
          %i = kernel.thread_id() : i32
          %n = prims.size(value = n) : i32
          %inside = prims.lt(%i, %n) : bool
          %v = kernel.load(%x, %i, %inside, align = 16) : vector<{lanes}x{dtype}>
          %w = kernel.exchange(%v, xor = 4) : vector<{lanes}x{dtype}>
          kernel.store(%y, %i, %w, %inside, align = 16)
        }}"
    ))
}

#[test]
fn sixteen_bytes_of_any_dtype_move_in_one_instruction() {
    for dtype in kernel_dtypes() {
        let lanes = 16 / dtype.size();
        let words = if dtype.size() == 8 { "v2.b64" } else { "v4.b32" };
        let (load, store) = (format!("ld.global.nc.{words}"), format!("st.global.{words}"));
        let counts = [(&*load, 1), (&*store, 1), ("ld.global", 1), ("st.global", 1), ("bra", 0)];
        check(&elementwise(&gpu(90), &[dtype], lanes, |x| x.to_vec()), 90, &counts);
        check(&masked_copy(dtype, lanes), 90, &[&counts[..], &[(".maxntid 128", 1)]].concat());
    }
}

#[test]
fn odd_widths_are_cut_into_aligned_pieces() {
    check(&masked_copy(DType::U8, 23), 80, &[("ld.global", 4), ("ld.global.nc.b8", 1), ("st.global.b16", 1)]);
    check(&masked_copy(DType::BF16, 1), 80, &[("ld.global.nc.b16", 1), ("shfl.sync.bfly", 1)]);
}

#[test]
fn halves_round_in_pairs_and_nothing_contracts() {
    for half in [DType::BF16, DType::F16] {
        let entry = elementwise(&gpu(90), &[half], 8, |x| {
            let x = x[0].to(DType::F32);
            vec![(x * x + x).max(x).to(half)]
        });
        let round = format!("cvt.rn.{half}x2.f32");
        check(
            &entry,
            90,
            &[(&round, 4), ("mul.rn.f32", 8), ("add.rn.f32", 8), ("max.NaN.f32", 8), ("fma", 0), ("prmt", 0)],
        );
    }
}

#[test]
fn float8_converts_in_pairs_from_sm_89_on() {
    for (dtype, pair) in [(DType::F8E4M3FN, "e4m3x2"), (DType::F8E5M2, "e5m2x2")] {
        let (narrow, widen) = (format!("cvt.rn.satfinite.{pair}.f32"), format!("cvt.rn.f16x2.{pair}"));
        let largest = dtype.float8().unwrap().largest();
        let clamped = |sm, lanes, bound: f64| {
            elementwise(&gpu(sm), &[DType::F32], lanes, |x| vec![x[0].max(-bound).min(bound).to(dtype)])
        };
        let (store, correction, clamp) = ("st.global.v2.b32", "setp.", "max.NaN.f32");
        check(&clamped(89, 8, largest), 89, &[(&narrow, 4), (store, 1), (correction, 0), (clamp, 0)]);
        check(&clamped(90, 8, 6.0), 90, &[(&narrow, 4), (store, 1), (correction, 0), (clamp, 8)]);
        check(&clamped(90, 8, 1e6), 90, &[(&narrow, 4), (store, 1), (correction, 8), (clamp, 8)]);
        check(&clamped(90, 1, 1e6), 90, &[(&narrow, 1), (correction, 1)]);
        check(&clamped(80, 8, largest), 80, &[(&narrow, 0), (store, 1), (clamp, 8)]);
        let widened = elementwise(&gpu(90), &[dtype], 8, |x| vec![x[0].to(DType::F32)]);
        check(&widened, 90, &[(&widen, 4), ("cvt.f32.f16", 8), ("ld.global", 1), ("prmt", 0)]);
    }
}

#[test]
fn approximate_ops_are_single_instructions() {
    let entry = elementwise(&gpu(80), &[DType::F32], 4, |x| {
        x[0].builder.set_approximate(true);
        vec![x[0].exp(), x[0].sqrt(), x[0].rsqrt(), x[0] / x[0].pick([0]), x[0] / 3.0]
    });
    let counts =
        [("ex2.approx.ftz", 4), ("\tsqrt.approx.ftz", 4), ("rsqrt.approx.ftz", 4), ("rcp.approx.ftz", 1), ("div", 0)];
    check(&entry, 80, &counts);
}

#[test]
fn clusters_atomics_and_assertions() {
    let entry = parse(
        "kernel @k(%x: ptr<f32>, %y: ptr<i64>, %z: ptr<f64>) grid(blocks = 8, threads = 64, cluster = 4) {
          %i = kernel.thread_id() : i32
          %rank = prims.constant(value = 1) : i32
          %s = kernel.shared(elements = 64) : ptr<f32, shared>
          %v = kernel.load(%x, %i, align = 4) : f32
          kernel.store(%s, %i, %v, align = 4)
          kernel.barrier(cluster = true)
          %w = kernel.load_peer(%s, %i, %rank) : f32
          kernel.barrier()
          %ok = prims.lt(%w, %v) : bool
          kernel.assert(%ok, fault = index)
          kernel.atomic(%x, %i, %w, combine = sum)
          kernel.atomic(%x, %i, %w, %ok, combine = max)
          %n = prims.convert(%w) : i64
          kernel.atomic(%y, %i, %n, combine = min)
          kernel.atomic(%y, %i, %n, combine = prod)
          %d = prims.convert(%w) : f64
          kernel.atomic(%z, %i, %d, combine = min)
        }",
    );
    let cluster =
        [(".reqnctapercluster 4", 1), ("barrier.cluster", 2), ("mapa", 1), ("ld.shared::cluster", 1), ("bar.sync", 1)];
    let atomics =
        [("add.f32", 1), ("min.s64", 1), ("cas.b32", 1), ("cas.b64", 2), (".nc", 0), ("call.uni __assertfail", 1)];
    check(&entry, 90, &[&cluster[..], &atomics].concat());
}

#[test]
fn a_packed_launch_reads_its_table_in_place() {
    let bodies = [masked_copy(DType::F32, 4), masked_copy(DType::BF16, 8)].map(|mut entry| entry.bodies.remove(0));
    let table = TableLayout::new(&bodies, 10_000);
    let entry = Entry { name: "packed".into(), bodies: bodies.into(), table: Some(table) };
    check(&entry, 80, &[("packed_param_0[32736]", 1), ("ld.global.nc.v4", 2), ("local", 0)]);
}
