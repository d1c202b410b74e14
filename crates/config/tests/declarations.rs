//! What follows from a `settings!` declaration.

use checkrail_config::{Overrides, SettingGroup, settings, to_json_map};
use checkrail_findings::Code;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

settings! {
    #[derive(Debug, Serialize, Deserialize)]
    struct InputConfig {
        /// The standard deviation
        /// of each channel.
        #[setting(range = 0.001..)]
        #[serde(rename = "deviation")]
        std: [f32; 3] = [0.001; 3],
        #[setting(path, mutable_on_resume)]
        images: Option<String> = None,
    }
}

settings! {
    #[derive(Debug, Serialize, Deserialize)]
    struct Config {
        #[setting(range = 1..=4096)]
        batch: usize = 2,
        #[serde(flatten)]
        input: InputConfig = InputConfig::default(),
        #[setting(range = 0..1_u64 << 63)]
        seed: u64 = (1 << 63) - 1,
        #[setting(range = 0.0..=0.99)]
        dropout: f32 = 0.99,
        #[setting(nullable, greater_than = 0)]
        clip_norm: Option<f32> = None,
        #[setting(term = "kernel_size", one_of = [1, 3])]
        kernel: usize = 3,
        sigmoid: bool = false,
    }
}

fn overrides_with(key: &str, value: Value) -> Overrides {
    Overrides::default().set(key, value).clone()
}

#[test]
fn declarations_follow_the_serialized_keys() {
    let declarations = Config::declarations();
    assert!(declarations.iter().map(|setting| setting.key).eq(to_json_map(&Config::default()).keys()));
    assert_eq!(declarations[1].description, "The standard deviation of each channel.");
    assert!(declarations[2].is_path && declarations[2].is_mutable_on_resume && !declarations[2].is_nullable);
}

#[test]
fn values_at_the_bounds_are_valid() {
    Config::default().check_ranges().unwrap();
}

#[test]
fn a_range_error_gives_the_key_the_range_and_the_value() {
    for (key, value, expected) in [
        ("batch", json!(0), "must be in 1..=4096, got 0"),
        ("deviation", json!([1, 1e-9, 1]), "must be >= 0.001, got 1e-9"),
        ("seed", json!(1_u64 << 63), "must be in 0..9223372036854775808, got 9223372036854775808"),
        ("dropout", json!(1), "must be in 0..=0.99, got 1"),
        ("clip_norm", json!(0), "must be > 0, got 0"),
        ("clip_norm", json!(1e39), "must be > 0, got inf"),
        ("kernel", json!(2), "must be one of 1, 3, got 2"),
    ] {
        let error = overrides_with(key, value).resolve(Config::default()).unwrap().check_ranges().unwrap_err();
        assert_eq!(error.code, Code::BadSetting);
        assert_eq!(error.format_with_location(), format!("setting `{key}`: {expected}"));
    }
}

#[test]
fn an_unknown_key_is_matched_against_keys_and_standard_terms() {
    for (key, expected) in [("std", "`deviation`"), ("batches", "`batch`"), ("train.seed", "`seed`")] {
        let error = overrides_with(key, json!(1)).check_declared(&Config::declarations()).unwrap_err();
        assert_eq!(error.code, Code::UnknownSetting);
        assert!(error.hint.starts_with(&format!("did you mean {expected}?")), "{error}");
    }
}
