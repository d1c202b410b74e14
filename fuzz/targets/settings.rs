//! The input as a `pipeline.config`, or otherwise as `--set` assignments, one on each line.
#![no_main]

use checkrail_config::{Overrides, to_json_map};
use checkrail_detect::Plan;
use checkrail_detect::tf_od_config::PipelineConfig;
use checkrail_engine::Size;

const IMAGE_SIZE: Size = Size { width: 30, height: 20 };

libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut overrides = Overrides::default();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let parsed = match PipelineConfig::open(file.path()) {
        // With `weights` set, no path from the input is opened.
        Ok(Some(config)) => config.merge_overrides(overrides.set("weights", "none"), &mut Vec::new()),
        _ => input.lines().try_for_each(|line| overrides.parse_assignment(line)).map(|()| overrides),
    };
    let settings = parsed.and_then(|overrides| Plan::resolve_initial_settings(&overrides));
    if let Some(settings) = settings.ok().filter(|settings| settings.check().is_ok()) {
        assert!(!settings.input.compute_tiles(IMAGE_SIZE).is_empty());
        assert!(settings.architecture.generate_anchors(IMAGE_SIZE).is_none_or(|anchors| anchors.count > 0));
        assert!(Plan::resolve_initial_settings(&to_json_map(&settings).into()).is_ok());
    }
});
