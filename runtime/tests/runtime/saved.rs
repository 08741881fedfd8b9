//! Reading and running a file of each version of the format, with this crate alone.

use pretty_assertions::assert_eq;
use primfuse_runtime::saved::{FileError, SavedProgram};
use primfuse_runtime::{Error, Result};

/// Its source is beside it. Its CPU code is for x86-64-v2, which every x86-64 machine in use has.
const VERSION_1: &[u8] = include_bytes!("../data/version1.pfx");

/// One program in each version. Its source is `branches.mlir`.
#[cfg(target_arch = "x86_64")]
const BRANCHES: [&[u8]; 2] = [include_bytes!("../data/version1-branches.pfx"), VERSION_2];
const VERSION_2: &[u8] = include_bytes!("../data/version2.pfx");

fn file_error(bytes: &[u8]) -> FileError {
    match SavedProgram::from_bytes(bytes) {
        Err(Error::File(error)) => error,
        other => panic!("expected an error about the file, not {other:?}"),
    }
}

/// The file with some text replaced by as much other text, and a checksum to match.
fn edited(file: &[u8], old: &str, new: &str) -> Result<SavedProgram> {
    let mut bytes = file.to_vec();
    let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    bytes[start..start + old.len()].copy_from_slice(new.as_bytes());
    resealed(bytes)
}

fn resealed(mut bytes: Vec<u8>) -> Result<SavedProgram> {
    let checksum = blake3::hash(&bytes[48..]);
    bytes[16..48].copy_from_slice(checksum.as_bytes());
    SavedProgram::from_bytes(&bytes)
}

#[test]
fn a_file_describes_itself() {
    let saved = SavedProgram::from_bytes(VERSION_1).unwrap();
    assert_eq!(saved.targets().collect::<Vec<_>>(), ["x86-64-v2", "sm_80"]);
    assert_eq!(saved.dimensions()[0].to_string(), "n from 0 to 100");
    assert_eq!((saved.inputs()[0].name.as_str(), saved.outputs().len()), ("x", 2));
}

#[test]
fn every_truncation_is_named() {
    assert_eq!(file_error(&[]), FileError::NotPfx);
    for length in 1..VERSION_1.len() {
        assert!(matches!(file_error(&VERSION_1[..length]), FileError::Truncated { found, .. } if found == length));
    }
}

#[test]
fn any_changed_byte_is_noticed() {
    let changed = |position: usize| {
        let mut bytes = VERSION_1.to_vec();
        bytes[position] ^= 2;
        file_error(&bytes)
    };
    assert_eq!(changed(1), FileError::NotPfx);
    assert_eq!(changed(8), FileError::Newer { version: 3 });
    for position in (16..48).chain((72..VERSION_1.len()).step_by(7)) {
        assert_eq!(changed(position), FileError::Checksum);
    }
}

#[test]
fn a_manifest_that_refers_to_nothing_is_refused() {
    for (old, new, problem) in [
        (r#"{"mul":[0,1]}"#, r#"{"mul":[0,2]}"#, "a size depends on one that is not known before it"),
        (r#""kernel":1"#, r#""kernel":7"#, "a kernel does not exist"),
        (r#"{"weight":1}"#, r#"{"weight":2}"#, "a step uses a tensor that does not exist"),
        (r#""start":0,"end":"#, r#""start":0,"dne":"#, "its manifest cannot be read: unknown field `dne`"),
        (r#"["w.T""#, r#"["v.T""#, r#"it lacks the weight "v.T""#),
        (r#""result_dtype":"f32""#, r#""result_dtype":"f64""#, "a product has dtypes"),
    ] {
        let message = edited(VERSION_1, old, new).unwrap_err().to_string();
        assert!(message.starts_with(&format!("the .pfx file is malformed: {problem}")), "{message}");
    }
}

#[test]
fn a_plan_that_refers_to_nothing_is_refused() {
    for (old, new, problem) in [
        (r#"{"symbol":0}"#, r#"{"symbol":1}"#, "a size depends on one that is not known before it"),
        (r#""entries":[0"#, r#""entries":[9"#, "a kernel does not exist"),
        (r#""entry":0"#, r#""entry":9"#, "a kernel does not exist"),
        (r#"{"output":2}"#, r#"{"output":3}"#, "a step uses a tensor that does not exist"),
        (r#"{"input":0}"#, r#"{"slot": 0}"#, "a step uses a tensor that does not exist"),
        (r#""scratch_bytes""#, r#""scratch_bites""#, "a step uses a tensor that does not exist"),
        (r#""table":[2,4]"#, r#""table":[2,3]"#, "a launch does not fit its table"),
        // Steps that need a host, with the true ones moved to a field that nothing reads.
        (r#""steps":[{"product":{"dtype":"f32","#, r#""steps":[{"call":0}],"x":[{"y":{   "#, "an opaque op does not"),
        (r#""steps":[{"product":{"dtype":"f32","#, r#""steps":[{"free":0}],"x":[{"y":{   "#, "a slot does not exist"),
    ] {
        let message = edited(VERSION_2, old, new).unwrap_err().to_string();
        assert!(message.starts_with(&format!("the .pfx file is malformed: {problem}")), "{message}");
    }
}

#[test]
fn saving_replaces_a_file_whole_or_not_at_all() {
    let (folder, saved) = (tempfile::tempdir().unwrap(), SavedProgram::from_bytes(VERSION_1).unwrap());
    let (file, occupied) = (folder.path().join("model.pfx"), folder.path().join("folder"));
    std::fs::write(&file, "old").unwrap();
    let mut reader = std::fs::File::open(&file).unwrap();
    saved.save(&file).unwrap();
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "old");
    assert!(SavedProgram::open(&file).unwrap().as_bytes() == VERSION_1);
    std::fs::create_dir(&occupied).unwrap();
    assert!(saved.save(&occupied).unwrap_err().to_string().starts_with("cannot write"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[cfg(target_arch = "x86_64")]
mod running {
    use pretty_assertions::assert_eq;
    use primfuse_runtime::saved::{HostSlice, LoadedProgram};
    use primfuse_runtime::{DType, Device};

    use super::*;

    fn load(saved: Result<SavedProgram>, device: Device) -> Result<LoadedProgram> {
        // SAFETY: the file is this project's own.
        unsafe { saved?.load(device) }
    }

    #[test]
    fn it_runs_at_every_size_from_several_threads() {
        let gpu = primfuse_runtime::cuda::target(0).ok().map(|_| Device::Cuda(0));
        for device in gpu.into_iter().chain([Device::Cpu]) {
            let program = load(SavedProgram::from_bytes(VERSION_1), device).unwrap();
            let check = |rows: i64| {
                let x: Vec<f32> = (0..rows).flat_map(|row| [row as f32, 1.0, 9.0]).collect();
                let outputs = program.run(&[HostSlice::new(&[rows, 3], &x).unwrap()]).unwrap();
                let expected = (0..rows).map(|row| [row as f32 + 29.5, (8.5 - row as f32).max(0.0)]);
                assert_eq!(outputs[0].shape(), [rows, 2]);
                assert_eq!(outputs[0].to_vec::<f32>().unwrap(), expected.clone().flatten().collect::<Vec<_>>());
                assert_eq!(outputs[1].to_vec::<f32>().unwrap(), expected.map(|[a, b]| a + b).collect::<Vec<_>>());
            };
            std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..=100).for_each(check)))));
        }
    }

    #[test]
    fn every_version_gives_the_same_answers() {
        let gpu = primfuse_runtime::cuda::target(0).ok().map(|_| Device::Cuda(0));
        for (file, device) in gpu.into_iter().chain([Device::Cpu]).flat_map(|on| BRANCHES.map(|file| (file, on))) {
            let program = load(SavedProgram::from_bytes(file), device).unwrap();
            let run = |n: i64, x: &[f32], y: &[i64]| {
                program.run(&[HostSlice::new(&[n, 3], x).unwrap(), HostSlice::new(&[2 * n + 1], y).unwrap()])
            };
            for n in 1..=24 {
                let (x, y) = (Vec::from_iter((0..3 * n).map(|at| (at * at % 7) as f32)), Vec::from_iter(0..=2 * n));
                let outputs = run(n, &x, &y).unwrap();
                let [a, b] = [1, 2].map(|column| x.iter().skip(column).step_by(3).sum::<f32>());
                assert_eq!(outputs[0].to_vec::<f32>().unwrap(), [a - b, 2.0 * a + 3.0 * b]);
                assert_eq!(outputs[1].to_vec::<f32>().unwrap(), Vec::from_iter(x.iter().map(|x| -x)));
                assert_eq!(outputs[2].to_vec::<i64>().unwrap(), Vec::from_iter(y.iter().map(|y| 2 * y)));
            }
            let refusal = "the program was exported for sizes at which n - 1 is not negative, but was given n = 0";
            assert_eq!(run(0, &[], &[0]).unwrap_err().to_string(), refusal);
        }
    }

    #[test]
    fn state_advances_forks_and_resets() {
        let gpu = primfuse_runtime::cuda::target(0).ok().map(|_| Device::Cuda(0));
        for device in gpu.into_iter().chain([Device::Cpu]) {
            let first = load(SavedProgram::from_bytes(include_bytes!("../data/version2-state.pfx")), device).unwrap();
            let advance = |program: &LoadedProgram, seed: i64| {
                let outputs =
                    program.run(&[HostSlice::new(&[1], &[1f32]).unwrap(), HostSlice::new(&[], &[seed]).unwrap()]);
                [0, 1].map(|at| outputs.as_ref().unwrap()[at].to_vec::<f32>().unwrap()[0])
            };
            let [total, drawn] = advance(&first, 3);
            let second = first.fork().unwrap();
            std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| advance(&first, 3)))));
            assert_eq!((total, advance(&first, 3), advance(&second, 3)), (11.0, [20.0, drawn], [12.0, drawn]));
            first.reset().unwrap();
            assert!(matches!(advance(&first, 4), [11.0, other] if other != drawn));
        }
    }

    #[test]
    fn no_changed_position_in_a_manifest_causes_a_panic() {
        for file in BRANCHES {
            let length = u64::from_le_bytes(*file[48..].first_chunk().unwrap()) as usize;
            let (mut refused, mut prepared) = (0, 0);
            for position in (128..128 + length).filter(|&at| file[at].is_ascii_digit()) {
                let mut bytes = file.to_vec();
                bytes[position] = b'9';
                let shapes = [(DType::F32, &[5, 3][..]), (DType::I64, &[11])];
                match load(resealed(bytes), Device::Cpu).and_then(|program| program.prepare(&shapes).map(drop)) {
                    Ok(()) => prepared += 1,
                    Err(_) => refused += 1,
                }
            }
            assert!(refused > 0 && prepared > 0);
        }
    }

    #[test]
    fn a_size_that_overflows_fails_its_condition() {
        let program = load(edited(VERSION_1, r#""max":100"#, r#""xam":100"#), Device::Cpu).unwrap();
        // Three times this wraps around to 2.
        let rows = 0x5555_5555_5555_5556;
        let refusal =
            format!("the program was exported for tensors of at most 2^40 elements, but was given n = {rows}");
        assert_eq!(program.prepare(&[(DType::F32, &[rows, 3])]).err().unwrap().to_string(), refusal);
    }

    #[test]
    fn inputs_that_do_not_fit_are_named() {
        let program = load(SavedProgram::from_bytes(VERSION_1), Device::Cpu).unwrap();
        let refusal = |input: Result<HostSlice>| input.and_then(|input| program.run(&[input])).unwrap_err().to_string();
        assert_eq!(refusal(HostSlice::new(&[1, 3], &[0i64; 3])), "input `x` must be f32[n, 3], but is i64[1, 3]");
        assert_eq!(refusal(HostSlice::new(&[3], &[0f32; 3])), "input `x` must be f32[n, 3], but is f32[3]");
        assert_eq!(refusal(HostSlice::new(&[2, 3], &[0f32; 3])), "3 elements do not have the shape [2, 3]");
        let outside = "the program was exported for n from 0 to 100, but was given n = 101";
        assert_eq!(refusal(HostSlice::new(&[101, 3], &[0f32; 303])), outside);
        assert_eq!(program.run(&[]).unwrap_err().to_string(), "the program takes 1 inputs, but was given 0");
    }

    #[test]
    fn code_for_another_machine_is_refused() {
        let message = load(edited(VERSION_1, "x86-64-v2", "x86-64-v9"), Device::Cpu).unwrap_err().to_string();
        assert!(message.starts_with("the program has code for x86-64-v9 and sm_80, but this device has"), "{message}");
    }
}
