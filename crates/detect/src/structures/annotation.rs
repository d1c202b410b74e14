//! The validated labels of a source image, before any transform.

use checkrail_engine::{Rect, Size};

use super::{Instance, Mask, Segmentation};

/// One labeled object.
#[derive(Clone, Debug, PartialEq)]
pub struct Annotation {
    /// In pixels of the EXIF-oriented image. It is inside the image and has a positive area.
    pub rect: Rect,
    pub class: usize,
    /// A difficult object or a crowd, which is neither foreground nor background.
    pub is_ignored: bool,
    /// Without it, the object trains only its box.
    pub segmentation: Option<Segmentation>,
}

impl Annotation {
    pub fn new(rect: Rect, class: usize) -> Self {
        Self { rect, class, is_ignored: false, segmentation: None }
    }
}

impl From<&Instance> for Annotation {
    fn from(instance: &Instance) -> Self {
        let mask = instance.mask.clone().filter(|mask| !mask.is_empty());
        Self { segmentation: mask.map(Segmentation::Mask), ..Self::new(instance.rect, instance.class) }
    }
}

/// A borrowed view of all labels of one image, in its pixels.
#[derive(Clone, Copy, Default)]
pub struct ImageLabels<'a> {
    pub image_size: Size,
    pub objects: &'a [Annotation],
    pub ignored_regions: &'a [Rect],
    pub hard_negative_boxes: &'a [Rect],
    pub semantic_mask: Option<&'a Mask>,
}
