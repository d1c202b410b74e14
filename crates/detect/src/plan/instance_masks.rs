//! Deciding whether a run trains instance masks.

use checkrail_config::Overrides;
use checkrail_findings::{Code, Finding, Result};

use crate::data::Sample;
use crate::models::Architecture;

/// Where a larger fraction of the polygons only repeats its box, a converter made them up.
const MAX_BOX_POLYGON_FRACTION: f64 = 0.95;

/// Sets `instance_masks` of `architecture` from the objects in `train`, unless `overrides` give it. Before the call it
/// is true if the model or its initial weights have a mask head. A run that `is_conversion` keeps that value.
pub fn select_instance_masks(
    architecture: &mut Architecture,
    overrides: &Overrides,
    train: &[Sample],
    is_conversion: bool,
) -> Result<Option<Finding>> {
    if is_conversion {
        return Ok(None);
    }
    let objects = train.iter().flat_map(|sample| &sample.objects).filter(|object| !object.is_ignored);
    let segmentations = objects.clone().filter_map(|object| object.segmentation.as_ref());
    let mask_count = segmentations.clone().count();
    let box_polygon_count = segmentations.filter(|segmentation| segmentation.is_box()).count();
    let has_head = architecture.mask_config.instance_masks;
    if overrides.contains_key("instance_masks") {
        let finding = Finding::error(
            Code::InstanceMasks,
            "`instance_masks` is true, and no training object has a polygon or a mask",
        );
        return if has_head && mask_count == 0 {
            Err(finding.hint("give labels with outlines, or --set instance_masks=false"))
        } else {
            Ok(None)
        };
    }
    let force_hint = "--set instance_masks=true trains masks regardless";
    let (trains_masks, reason, hint) = if mask_count == 0 {
        (false, "no training object has a polygon or a mask", "")
    } else if !architecture.family.supports_instance_masks() {
        (false, "this model has no mask head", "auto, lite, DETR, RF-DETR and the FPN models have one")
    } else if box_polygon_count as f64 > MAX_BOX_POLYGON_FRACTION * mask_count as f64 {
        (false, "the polygons only repeat the corners of their boxes", force_hint)
    } else if 2 * mask_count <= objects.count() {
        (false, "most training objects have no polygon or mask", force_hint)
    } else {
        (true, "most training objects have a polygon or a mask", "--set instance_masks=false trains boxes alone")
    };
    architecture.mask_config.instance_masks = trains_masks;
    let outputs = if trains_masks { "boxes and instance masks" } else { "boxes alone" };
    Ok((has_head || mask_count > 0)
        .then(|| Finding::note(Code::InstanceMasks, format!("this run trains {outputs}, since {reason}")).hint(hint)))
}
