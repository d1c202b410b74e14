//! Reconciling a model's segmentation head with the masks in its data.

use checkrail_config::{Overrides, bad_setting};
use checkrail_findings::{Code, Finding, Result, Summary};

use super::run_data::RunData;
use crate::data::{Sample, attach_masks};
use crate::settings::Settings;

/// Attaches masks to the samples of `data`. If no training image has one, a model that segments only by default loses
/// its segmentation head.
pub fn load_masks(
    settings: &mut Settings,
    overrides: &Overrides,
    data: &mut RunData,
    summary: &mut Summary,
) -> Result<()> {
    let mut samples: Vec<&mut Sample> = data.partition.train.iter_mut().chain(&mut data.partition.val).collect();
    attach_masks(&mut samples, &data.classes, settings.dataset_options.masks.as_deref(), summary)?;
    if data.partition.train.iter().any(|sample| sample.mask.is_some()) {
        return Ok(());
    }
    let hint = "put a PNG named like each image into a directory SegmentationClass, or give --set masks=DIR";
    if overrides.contains_key("segment") || !settings.architecture.family.disable_masks() {
        return Err(
            Finding::error(Code::Masks, "no training image has a mask, and the segmentation head needs one").hint(hint)
        );
    }
    let message = "no training image has a mask, so the model is trained on boxes only";
    summary.findings.push(Finding::note(Code::Masks, message).hint(hint));
    Ok(())
}

/// Fails if the setting `masks` is given for a model without a segmentation head.
pub fn reject_masks_setting(settings: &Settings) -> Result<()> {
    if settings.dataset_options.masks.is_none() {
        return Ok(());
    }
    let problem = format!("does not apply, since the model {} does not segment", settings.sources.model);
    Err(bad_setting("masks", problem).hint("leave it out, or train --model blitznet300 or blitznet512"))
}
