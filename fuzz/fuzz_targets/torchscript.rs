//! The TorchScript importer, with the refs that infer its types, refuses a text with a location, or gives a function
//! that prints back.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| match primfuse_passes::import_torchscript(text, "fuzz", None) {
    Ok(function) => primfuse_fuzz::check_round_trip(&function.into()),
    Err(error) => assert!(error.location().is_known(), "{error}"),
});
