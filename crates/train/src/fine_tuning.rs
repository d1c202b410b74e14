//! Distinguishing the fine-tuning of a whole model from a run that has randomly initialized layers.

use checkrail_engine::{Init, Param, ParamKind, Params};
use checkrail_findings::Result;

/// Returns whether `param` holds its random initial values for `seed`. In a class layer, the output channels of the
/// background, whose label is empty, are ignored.
fn is_randomly_initialized(param: &Param, seed: u64) -> Result<bool> {
    let mut initial = param.clone();
    initial.initialize(seed)?;
    let is_background = |index: usize| {
        let channel = index % param.value.channels();
        let labels = param.output_labels.as_ref();
        labels.is_some_and(|labels| labels.names[channel / labels.channels_per_label % labels.names.len()].is_empty())
    };
    let mut values = param.value.as_f32_slice()?.iter().zip(initial.value.as_f32_slice()?).enumerate();
    Ok(values.all(|(index, (value, initial_value))| value == initial_value || is_background(index)))
}

/// Returns whether every trainable layer was loaded from a file. Initial values depend only on `seed` and on the
/// parameter's name, so the test is independent of the task and of the file's format.
pub fn is_whole_model_loaded(params: &Params, seed: u64) -> Result<bool> {
    let has_random_init = |param: &&Param| !matches!(param.init, Init::Constant(_));
    for param in params.iter().filter(|param| param.kind == ParamKind::Trainable).filter(has_random_init) {
        if is_randomly_initialized(param, seed)? {
            return Ok(false);
        }
    }
    Ok(true)
}
