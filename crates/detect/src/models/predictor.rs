//! The output layers of a detection head.

use std::cell::LazyCell;

use checkrail_engine::{Conv2d, Result, Tape, Tensor, Var};
use rayon::prelude::*;

use super::box_config::MIN_DETECTION_SIDE;
use super::{Anchors, BoxConfig, PredictOptions};
use crate::structures::{Instance, Instances};

const MIN_ANCHORS_PER_JOB: usize = 128;

/// A class layer and a box regression layer.
pub struct BoxPredictor {
    pub logits: Conv2d,
    pub deltas: Conv2d,
}

/// The outputs of a [`BoxPredictor`], in f32.
pub struct PredictorOutput {
    pub logits: Var,
    pub deltas: Var,
}

impl BoxPredictor {
    pub fn forward(&self, tape: &mut Tape, features: &Var) -> Result<PredictorOutput> {
        Ok(PredictorOutput { logits: tape.conv(&self.logits, features)?, deltas: tape.conv(&self.deltas, features)? })
    }
}

/// Returns a candidate for each of one image's `anchors` and each class that scores high enough. `outputs` has
/// one entry for each level.
pub fn decode_dense_detections(
    outputs: &[PredictorOutput],
    anchors: &Anchors,
    config: &BoxConfig,
    has_background_class: bool,
    options: &PredictOptions,
) -> Result<Instances> {
    let min_score = config.compute_candidate_threshold(options.score_threshold);
    let coder = config.get_box_coder();
    let classification_loss = config.get_classification_loss();
    Tensor::copy_to_host(&Vec::from_iter(
        outputs.iter().flat_map(|output| [output.logits.tensor(), output.deltas.tensor()]),
    ))?;
    let mut detections = Instances::default();
    for (output, grid) in outputs.iter().zip(anchors.grids()) {
        let delta_rows = output.deltas.tensor().as_f32_slice()?.as_chunks().0;
        let logits = output.logits.tensor().as_f32_slice()?;
        let logit_rows = logits.par_chunks_exact((logits.len() / delta_rows.len().max(1)).max(1));
        let anchor_rows = logit_rows.zip(delta_rows).enumerate().with_min_len(MIN_ANCHORS_PER_JOB);
        detections.par_extend(anchor_rows.flat_map_iter(|(index, (logits, &deltas))| {
            let decoded_box = LazyCell::new(move || {
                coder.decode(&grid.get_anchor(index), deltas, options.image_size, MIN_DETECTION_SIDE)
            });
            classification_loss.select_probabilities(logits, min_score).filter_map(move |(output_index, score)| {
                let class = output_index.checked_sub(has_background_class.into())?;
                Some(Instance::new((*decoded_box)?, class, score))
            })
        }));
    }
    Ok(detections)
}
