//! Reading and running a file of format version 1, with this crate alone.

use pretty_assertions::assert_eq;
use primfuse_runtime::saved::{FileError, SavedProgram};
use primfuse_runtime::{Error, Result};

/// Its source is beside it. Its CPU code is for x86-64-v2, which every x86-64 machine in use has.
const VERSION_1: &[u8] = include_bytes!("../data/version1.pfx");

fn file_error(bytes: &[u8]) -> FileError {
    match SavedProgram::from_bytes(bytes) {
        Err(Error::File(error)) => error,
        other => panic!("expected an error about the file, not {other:?}"),
    }
}

/// The file with some text replaced by as much other text, and a checksum to match.
fn edited(old: &str, new: &str) -> Result<SavedProgram> {
    let mut bytes = VERSION_1.to_vec();
    let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    bytes[start..start + old.len()].copy_from_slice(new.as_bytes());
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
        let message = edited(old, new).unwrap_err().to_string();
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
    use primfuse_runtime::Device;
    use primfuse_runtime::saved::{HostSlice, LoadedProgram};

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
        let message = load(edited("x86-64-v2", "x86-64-v9"), Device::Cpu).unwrap_err().to_string();
        assert!(message.starts_with("the program has code for x86-64-v9 and sm_80, but this device has"), "{message}");
    }
}
