//! Labels and predictions in the formats of other tools.

mod coco;
mod coco_results;
mod csv;
mod cvat;
mod dataset;
mod label_studio;
mod voc;
mod xml;
mod yolo;

pub use coco_results::CocoResults;
pub use dataset::LabelFormat;
pub(crate) use dataset::{DatasetWriter, LabeledImage};
pub(crate) use yolo::check_yolo_class_list;
pub use yolo::{format_yolo_class_list, format_yolo_labels};
