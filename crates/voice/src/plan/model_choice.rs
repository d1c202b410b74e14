//! The choice between the parametric model and DC-TTS.

use std::path::Path;

use checkrail_config::{Overrides, bad_setting, to_json_map};
use checkrail_findings::{Code, Finding, Result};

use super::weight_init::WeightInit;
use crate::settings::{PARAMETRIC_MODEL, Settings};

/// The settings that only DC-TTS has.
const DCTTS_KEYS: [&str; 9] = [
    "stage",
    "weight_vocab",
    "crop_steps",
    "guide_weight",
    "input_noise",
    "embedding",
    "ssrn_width",
    "ssrn_hidden",
    "output_norm",
];

/// Returns the key of a setting that asks for DC-TTS.
fn find_dctts_key(settings: &Settings, overrides: &Overrides) -> Option<&'static str> {
    // Only the names of DC-TTS's parameters have capitals.
    let freezes_dctts = settings.training.freeze.iter().any(|pattern| pattern.contains(char::is_uppercase));
    DCTTS_KEYS.into_iter().find(|key| overrides.contains_key(key)).or(freezes_dctts.then_some("freeze"))
}

/// Replaces a `model` of `auto` by the parametric model, unless the initial weights or a setting are DC-TTS's. It then
/// stays `auto`, which is a DC-TTS whose size fits the data, and a note gives the reason.
pub fn resolve_model(
    settings: &mut Settings,
    overrides: &Overrides,
    weight_init: Option<&WeightInit>,
) -> Result<Option<Finding>> {
    let dctts_key = find_dctts_key(settings, overrides);
    let has_parametric_weights = weight_init.map(|weight_init| weight_init.is_parametric);
    if settings.model == "auto" && has_parametric_weights.unwrap_or(dctts_key.is_none()) {
        settings.model = PARAMETRIC_MODEL.into();
    }
    if has_parametric_weights.is_some_and(|is_parametric| is_parametric != settings.is_parametric()) {
        let finding =
            Finding::error(Code::WeightsMismatch, format!("these are not weights of the model `{}`", settings.model));
        let finding = finding.file(Path::new(settings.weights.as_deref().unwrap_or_default()));
        return Err(finding.hint("omit --model, so that it is that of the weights"));
    }
    let [values, defaults] = [&*settings, &Settings::default()].map(to_json_map);
    if let Some(key) = DCTTS_KEYS.iter().find(|&&key| settings.is_parametric() && values.get(key) != defaults.get(key))
    {
        return Err(bad_setting(key, "applies only to DC-TTS, and the model is `parametric`").hint("omit it"));
    }
    let reason = dctts_key
        .filter(|_| weight_init.is_none())
        .map_or("the initial weights are".into(), |key| format!("the setting `{key}` is"));
    let note = Finding::note(Code::ModelChoice, format!("`auto` trains a DC-TTS, because {reason} DC-TTS's"));
    Ok((settings.model == "auto")
        .then(|| note.hint("the parametric model, which is otherwise chosen, learns far sooner")))
}
