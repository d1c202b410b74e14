//! The value types that data loading, models and evaluation share.

mod annotation;
mod contour;
mod instance_mask;
mod instances;
mod mask;
mod mask_logits;
mod pixel_range;
pub(crate) mod polygon;
mod rect_index;
pub(crate) mod rle;
mod segmentation;

pub use annotation::{Annotation, ImageLabels};
use contour::join_contours;
pub use instance_mask::{InstanceMask, PixelRun};
pub use instances::{Instance, Instances, Targets};
pub use mask::Mask;
pub use mask_logits::MaskLogits;
pub use pixel_range::PixelRange;
pub use polygon::Polygon;
pub(crate) use rect_index::RectIndex;
pub use rle::CocoRle;
pub use segmentation::Segmentation;
pub(crate) use segmentation::rasterize_polygons;
