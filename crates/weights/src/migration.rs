//! Upgrading the metadata of older checkpoints to the current format.

use serde_json::{Map, Value, json};

use crate::metadata::{FORMAT, Metadata};

/// The step at index `n` upgrades format `n + 1` to format `n + 2`.
const STEPS: [fn(&mut Map<String, Value>); FORMAT as usize - 1] =
    [migrate_format_1, migrate_format_2, migrate_format_3, migrate_format_4];

/// Adds the settings of format 2, with the values that reproduce format 1's behavior.
fn migrate_format_1(metadata: &mut Map<String, Value>) {
    // The data passed the skip limit of format 1, which did not apply to each split.
    let added = match metadata.get("task").and_then(Value::as_str) {
        Some("voice") => json!({"encoding": "utf-8", "max_skipped": 1.0}),
        _ => json!({"encoding": "utf-8", "max_skipped": 1.0, "float_range": [0.0, 1.0], "imgsz_floor": false}),
    };
    add_settings(metadata, added);
}

/// Adds the settings of format 3 to a detector, turned off.
fn migrate_format_2(metadata: &mut Map<String, Value>) {
    if metadata.get("task").and_then(Value::as_str) == Some("voice") {
        return;
    }
    add_settings(metadata, json!({"rotate": 0.0, "mosaic": 0.0, "mixup": 0.0, "close_mosaic_step": null}));
    add_settings(metadata, json!({"window": null, "class_balance": 0.0}));
    add_settings(metadata, json!({"teacher": null, "unlabeled": null, "box_voting": null}));
    if metadata.get("settings").is_some_and(|settings| settings["family"] == "faster-rcnn") {
        add_settings(metadata, json!({"refine_proposals": false}));
    }
}

/// Adds the settings of format 4 to a detector, which has no mask head.
fn migrate_format_3(metadata: &mut Map<String, Value>) {
    if metadata.get("task").and_then(Value::as_str) == Some("voice") {
        return;
    }
    add_settings(
        metadata,
        json!({"instance_masks": false, "mask_channels": 256, "mask_convs": 4, "mask_roi_size": 14}),
    );
    add_settings(metadata, json!({"mask_level4_size": 224.0, "mask_rois": null, "mask_per_class": true}));
    add_settings(metadata, json!({"mask_aligned": false, "mask_loss_weight": 1.0}));
}

/// Adds the setting of format 5 to a voice, whose symbols are characters.
fn migrate_format_4(metadata: &mut Map<String, Value>) {
    if metadata.get("task").and_then(Value::as_str) == Some("voice") {
        add_settings(metadata, json!({"phonemes": false}));
    }
}

fn add_settings(metadata: &mut Map<String, Value>, added: Value) {
    if let (Some(Value::Object(settings)), Value::Object(added)) = (metadata.get_mut("settings"), added) {
        settings.extend(added);
    }
}

/// Parses the JSON of a checkpoint's metadata, of any format up to [`FORMAT`].
pub(crate) fn parse_metadata(text: &str) -> Result<Metadata, MetadataError> {
    let mut fields: Map<String, Value> = serde_json::from_str(text).map_err(MetadataError::Invalid)?;
    let format = fields.get("format").and_then(Value::as_u64).unwrap_or(FORMAT);
    if format > FORMAT {
        return Err(MetadataError::NewerFormat(format));
    }
    STEPS.iter().skip(format.saturating_sub(1) as usize).for_each(|step| step(&mut fields));
    serde_json::from_value(fields.into()).map_err(MetadataError::Invalid)
}

pub(crate) enum MetadataError {
    NewerFormat(u64),
    Invalid(serde_json::Error),
}
