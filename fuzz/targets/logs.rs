//! The crash log parser of `explain`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(explanation) = checkrail_explain::explain(input).unwrap() {
        let text = explanation.to_string();
        assert!(
            text.lines().count() <= 10 && !text.contains(|character: char| character.is_control() && character != '\n')
        );
    }
});
