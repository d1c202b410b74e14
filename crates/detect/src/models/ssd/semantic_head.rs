//! BlitzNet's semantic segmentation head. It projects every level to a few channels, upsamples them to the finest
//! level, and classifies their concatenation.
//!
//! Shapes: `N` images, `H x W` locations of the finest level, `K` classes including the background at index 0.

use checkrail_engine::{
    ClassificationLoss, Conv2d, ConvGeometry, Init, Loss, LossReduction, Params, Result, Size, SparseTarget, Tape, Var,
};

use crate::models::backbone::create_kaiming_fan_in_init;
use crate::models::interface::CHANNEL_DIM;
use crate::structures::{Mask, Targets};

const CHANNELS_PER_LEVEL: usize = 64;

pub struct SemanticSegHead {
    /// A 1x1 convolution for each level.
    projections: Vec<Conv2d>,
    classifier: Conv2d,
}

impl SemanticSegHead {
    /// `level_channels` has the channels of each level, finest first.
    pub fn new(params: &mut Params, level_channels: &[usize], output_labels: &[String]) -> Result<Self> {
        let pointwise = ConvGeometry::square(1, 1);
        let projections = level_channels.iter().enumerate().map(|(level, &in_channels)| {
            let init = create_kaiming_fan_in_init(pointwise, in_channels);
            Conv2d::with_bias(params, &format!("segment.{level}"), [in_channels, CHANNELS_PER_LEVEL], pointwise, init)
                .map(Conv2d::with_relu)
        });
        let projections = projections.collect::<Result<_>>()?;
        let classifier = Conv2d::with_bias(
            params,
            &format!("segment.{}", level_channels.len()),
            [CHANNELS_PER_LEVEL * level_channels.len(), output_labels.len()],
            ConvGeometry::square(3, 1),
            Init::Normal { std: 0.003 },
        )?;
        Ok(Self { projections, classifier: classifier.output_f32().with_output_labels(params, output_labels, 1) })
    }

    /// Returns logits `[N, H, W, K]`.
    pub fn forward(&self, tape: &mut Tape, levels: &[Var]) -> Result<Var> {
        let upsampled = self.projections.iter().zip(levels).map(|(projection, features)| {
            let projected = tape.conv(projection, features)?;
            tape.resize_nearest(&projected, &levels[0])
        });
        let upsampled = upsampled.collect::<Result<Vec<_>>>()?;
        let concatenated = tape.cat(&upsampled, CHANNEL_DIM)?;
        tape.conv(&self.classifier, &concatenated)
    }

    /// Adds the cross-entropy loss to `tape`. The target of a location is the label of its top left pixel in the padded
    /// input of `input_size`. Void pixels and images without a mask are ignored.
    pub fn compute_loss(&self, tape: &mut Tape, levels: &[Var], input_size: Size, targets: &[Targets]) -> Result<()> {
        let logits = self.forward(tape, levels)?;
        let [_, height, width, class_count] = logits.shape();
        let mut class_targets = Vec::new();
        for (image_index, image_targets) in targets.iter().enumerate() {
            let Some(mask) = &image_targets.semantic_mask else { continue };
            for location in 0..height * width {
                let x = location % width * input_size.width / width;
                let y = location / width * input_size.height / height;
                let label = mask.get_label(x, y);
                if label != Mask::VOID {
                    let row = image_index * height * width + location;
                    class_targets.push(SparseTarget { row, column: 0, target: label.into() });
                }
            }
        }
        tape.add_loss(
            LossReduction { name: "segment", weight: 1.0, normalizer: class_targets.len() },
            &logits,
            &Loss::CrossEntropy { targets: class_targets, class_count, kind: ClassificationLoss::Softmax },
        )
    }
}
