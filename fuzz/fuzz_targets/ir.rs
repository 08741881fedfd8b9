//! The IR's parser and verifier refuse a text with a location, or give a module that prints back.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| match primfuse_dialects::parse(text, "fuzz") {
    Ok(module) => primfuse_fuzz::check_round_trip(&module),
    Err(error) => assert!(error.location().is_known(), "{error}"),
});
