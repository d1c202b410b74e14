//! Exports a detector as a plain ONNX graph: a batch of images of one size in, and the candidates before NMS out.

use checkrail_config::{bad_setting, to_json_map};
use checkrail_engine::Size;
use checkrail_findings::{Code, Finding, Result};
use checkrail_onnx::ElementType::F32;
use checkrail_onnx::Graph;
use serde_json::json;

use super::Detector;
use super::settings::MAX_UNTILED_SIDE;
use crate::models::export::ExportContext;
use crate::models::static_export::StaticOutputs;
use crate::transforms::preprocess::{NormalizationConfig, Resize};

#[derive(Clone, Copy, Debug, Default)]
pub struct StaticExportOptions {
    /// A side, or a width and a height. The default is the model's tile, or else its own size.
    pub input_size: Option<Resize>,
    /// Whether the layers store and compute in f16. The inputs and outputs remain f32.
    pub is_half: bool,
}

impl Detector {
    fn choose_static_size(&self, requested: Option<Resize>) -> Result<Size> {
        let input = &self.settings.input;
        let size = match requested.or(input.tile.map(Resize::Exact)).unwrap_or(input.imgsz) {
            Resize::Percent(_) => None,
            resize => Some(resize.apply(Size::square(1))),
        };
        size.filter(|size| size.longer_side() <= MAX_UNTILED_SIDE).ok_or_else(|| {
            let message = format!(
                "must be a side, or a width and a height, of at most {MAX_UNTILED_SIDE}, got {}",
                requested.unwrap_or(input.imgsz)
            );
            bad_setting("imgsz", message).hint("give the size of the graph's input, such as --imgsz 640x480")
        })
    }

    /// Returns the metadata that tells a caller how to prepare an image for an input of `size`, and select detections.
    fn describe_static_graph(&self, size: Size) -> Vec<(&'static str, String)> {
        let input = &self.settings.input;
        let architecture = &self.settings.architecture;
        let resize_rule = match (input.tile, input.imgsz) {
            (Some(_), _) => "tile",
            (None, Resize::Exact(_)) => "stretch",
            (None, _) => "fit",
        };
        let needs_nms = architecture.family.count_queries().is_none();
        let mut metadata = vec![
            ("names", json!(self.classes).to_string()),
            ("input_size", json!([size.width, size.height]).to_string()),
            ("resize", resize_rule.into()),
            ("pad_color", to_json_map(&input.normalization)["mean"].to_string()),
            ("conf", self.score_threshold.to_string()),
            ("iou", if needs_nms { architecture.box_config.box_nms_threshold.to_string() } else { "null".into() }),
            ("max_det", architecture.box_config.max_detections.to_string()),
        ];
        if input.tile.is_some() {
            metadata.extend([("imgsz", input.imgsz.to_string()), ("tile_overlap", input.tile_overlap.to_string())]);
        }
        metadata
    }

    /// Returns the content of an ONNX file from `images` `[batch, 3, height, width]`, RGB from 0 to 1, to `boxes`
    /// `[batch, count, 4]` and `scores` `[batch, count, classes]`.
    pub fn to_static_onnx(&self, options: StaticExportOptions) -> Result<Vec<u8>> {
        let architecture = &self.settings.architecture;
        if !architecture.predicts_boxes() {
            let finding =
                Finding::error(Code::CannotExport, "a static graph returns boxes, and this model only segments");
            return Err(finding.hint("export it without --static"));
        }
        let size = self.choose_static_size(options.input_size)?;
        let padded_size = architecture.pad_size(size);
        let graph = &Graph::default();
        let images = graph.input("images", F32, &["batch", "3", &size.height.to_string(), &size.width.to_string()]);
        let NormalizationConfig { mean, std } = self.settings.input.normalization;
        let [mean, std] = [mean, std].map(|values| graph.constant(F32, &[1, 3, 1, 1], &values));
        let mut images = (images - mean) / std;
        if padded_size != size {
            let padding = padded_size.zip_with(size, |padded, side| (padded - side) as i64);
            images = images.apply("Pad", &[&[0, 0, 0, 0, 0, 0, padding.height, padding.width]]);
        }
        let mut context = ExportContext::new_static(
            &self.params,
            images,
            [size, padded_size],
            architecture.box_config.max_detections,
        );
        let StaticOutputs { boxes, scores, row_count } = self.model.export_static(&mut context)?;
        let count = row_count.to_string();
        graph.output("boxes", F32, &["batch", &count, "4"], boxes);
        graph.output("scores", F32, &["batch", &count, &self.classes.len().to_string()], scores);
        if options.is_half {
            graph.convert_layers_to_f16();
        }
        Ok(graph.encode(&self.describe_static_graph(size)))
    }
}
