//! The two ways in which a set-prediction model predicts instance masks.

use checkrail_engine::{Rect, Result, Tape, Var};
use checkrail_onnx::{ElementType, Value};

use super::{QueryMaskHead, RoiMaskBranch};
use crate::models::ForwardCost;
use crate::models::export::{ExportContext, OnnxDetections, OnnxMaskLogits};
use crate::structures::{Instance, MaskLogits};

pub enum MaskBranch {
    /// DETR's, which works from boxes.
    Roi(RoiMaskBranch),
    /// RF-DETR's, which works from the queries' features.
    Query(QueryMaskHead),
}

pub struct MaskInputs {
    /// The padded input `[1, height, width, 3]`.
    pub images: Var,
    /// `[1, H, W, C]`
    pub memory: Var,
    /// The last decoder layer's output, `[1, 1, Q, C]`.
    pub queries: Var,
}

impl MaskInputs {
    fn get_input_rect(&self) -> Rect {
        let size = self.images.tensor().spatial_size().to_f32();
        Rect::new(0.0, 0.0, size.width, size.height)
    }
}

impl MaskBranch {
    /// Returns the logits of each of `detections`, which come from the queries `query_indices`.
    pub(super) fn predict(
        &self,
        tape: &mut Tape,
        inputs: &MaskInputs,
        detections: &[Instance],
        query_indices: &[usize],
    ) -> Result<Vec<MaskLogits>> {
        match self {
            Self::Roi(branch) => {
                let pyramids = branch.compute_pyramids(tape, &inputs.images, &inputs.memory)?;
                branch.head.predict(tape, &pyramids, detections)
            }
            Self::Query(head) => {
                let (logits, size) =
                    head.predict(tape, &inputs.queries, &inputs.memory, inputs.images.tensor().spatial_size())?;
                let rows = Vec::from_iter(logits.tensor().as_f32_slice()?.chunks(size.area()));
                let rect = inputs.get_input_rect();
                Ok(query_indices.iter().map(|&index| MaskLogits { rect, size, values: rows[index].into() }).collect())
            }
        }
    }

    /// The ONNX form of [`predict`](Self::predict).
    pub(super) fn export<'a>(
        &self,
        context: &mut ExportContext<'a>,
        inputs: &MaskInputs,
        detections: &OnnxDetections<'a>,
        query_indices: Value<'a>,
    ) -> Result<OnnxMaskLogits<'a>> {
        let tape = &mut context.tape;
        match self {
            Self::Roi(branch) => {
                let pyramids = branch.compute_pyramids(tape, &inputs.images, &inputs.memory)?;
                branch.head.export(context, &pyramids, detections)
            }
            Self::Query(head) => {
                let (logits, size) =
                    head.predict(tape, &inputs.queries, &inputs.memory, inputs.images.tensor().spatial_size())?;
                let values =
                    context.exporter.export_nhwc(&logits)?.reshape([-1, size.height as i64, size.width as i64]);
                let rects =
                    values.graph.constant(ElementType::F32, &[1, 4], &<[f32; 4]>::from(inputs.get_input_rect()));
                Ok(OnnxMaskLogits { rects, values: values.gather(0, query_indices) })
            }
        }
    }

    /// Sets the mask branch's parts of `cost`.
    pub(super) fn profile(&self, tape: &mut Tape, inputs: &MaskInputs, cost: &mut ForwardCost) -> Result<()> {
        match self {
            Self::Roi(branch) => {
                let pyramids = branch.compute_pyramids(tape, &inputs.images, &inputs.memory)?;
                cost.mask_features = tape.take_cost_stats();
                cost.per_mask = branch.head.profile_roi(tape, &pyramids)?;
            }
            Self::Query(head) => {
                head.predict(tape, &inputs.queries, &inputs.memory, inputs.images.tensor().spatial_size())?;
                cost.mask_features = tape.take_cost_stats();
            }
        }
        Ok(())
    }
}
