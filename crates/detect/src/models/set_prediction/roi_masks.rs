//! Instance masks for a model whose only feature map is too coarse for them. The mask head reads that map, which
//! separates the objects, plus two convolutions of the image, which locate their edges. So it needs nothing from the
//! backbone, and trains on cached encodings too.

use checkrail_engine::{Conv2d, ConvGeometry, Params, Result, Tape, Var};

use crate::models::Architecture;
use crate::models::backbone::create_kaiming_fan_in_init;
use crate::models::mask_head::{MASK_HEAD_PREFIX, MaskHead, Pyramid};

const STEM_CHANNELS: usize = 16;

pub struct RoiMaskBranch {
    pub head: MaskHead,
    /// Each layer has stride 2.
    stem: [Conv2d; 2],
    projection: Conv2d,
    /// The level of the encoder's output.
    memory_level: usize,
}

impl RoiMaskBranch {
    /// Returns `None` for a model without instance masks.
    pub fn new(
        params: &mut Params,
        architecture: &Architecture,
        memory_channels: usize,
        output_labels: &[String],
    ) -> Result<Option<Self>> {
        let channels = architecture.mask_config.mask_channels;
        let Some(head) = MaskHead::new(params, architecture, channels, output_labels)? else { return Ok(None) };
        let mut build_conv = |name: &str, channels: [usize; 2], geometry: ConvGeometry| {
            Conv2d::with_bias(
                params,
                &format!("{MASK_HEAD_PREFIX}{name}"),
                channels,
                geometry,
                create_kaiming_fan_in_init(geometry, channels[0]),
            )
        };
        let backbone_config = &architecture.backbone_config;
        Ok(Some(Self {
            head,
            stem: [
                build_conv("stem.0", [3, STEM_CHANNELS], ConvGeometry::square(3, 2))?.with_relu(),
                build_conv("stem.1", [STEM_CHANNELS, channels], ConvGeometry::square(3, 2))?,
            ],
            projection: build_conv("projection", [memory_channels, channels], ConvGeometry::square(1, 1))?,
            memory_level: backbone_config.last_stage - usize::from(backbone_config.dilate_stage4),
        }))
    }

    /// `images` is the network's input, and `memory` `[N, H, W, C]` is its encoding.
    pub fn compute_pyramids(&self, tape: &mut Tape, images: &Var, memory: &Var) -> Result<[Pyramid; 2]> {
        let edges = self.stem.iter().try_fold(images.clone(), |input, conv| tape.conv(conv, &input))?;
        Ok([
            Pyramid { levels: vec![edges], min_level: self.stem.len() },
            Pyramid { levels: vec![tape.conv(&self.projection, memory)?], min_level: self.memory_level },
        ])
    }
}
