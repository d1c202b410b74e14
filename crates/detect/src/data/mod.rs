//! From a user's files to samples whose boxes and classes are valid.
//!
//! | Stage | Modules |
//! |---|---|
//! | List the files, and follow a `data.yaml` | `scan`, `data_yaml`, `yaml_images` |
//! | Read records, and select a format | `formats`, `instance_pngs`, `selection`, `yaml_labels`, `label_files` |
//! | Name and order the classes | `class_lists`, `class_order`, `classes` |
//! | Find each record's image and split | `index`, `named_splits`, `split_lists`, `video_frames`, `unlabeled` |
//! | Validate the labels against each image | `load`, `validate`, `image_io`, `label_frame`, `boxes`, `segmentations`, `masks` |
//! | Split into training and validation samples | `train_val_split`, `format_1`, `fingerprint` |
//!
//! Every stage records the status of each file in one [`Inventory`](checkrail_dataset::Inventory).

mod boxes;
mod class_list;
mod class_lists;
mod class_order;
mod classes;
mod data_yaml;
mod fingerprint;
mod format;
mod format_1;
mod formats;
mod geometry;
mod image_directory;
mod image_files;
mod image_io;
mod index;
mod instance_pngs;
mod label_files;
mod label_frame;
mod load;
mod mask_file;
mod mask_search;
mod masks;
mod named_splits;
mod options;
mod preview;
mod record;
mod sample;
mod scan;
mod segmentations;
mod selection;
mod source;
mod split_lists;
mod tf_example;
mod thumbnail;
mod train_val_split;
mod unlabeled;
mod validate;
mod video_frames;
mod yaml_images;
mod yaml_labels;

pub use checkrail_dataset::Splits;
pub use checkrail_findings::Summary;
pub use fingerprint::compute_fingerprint;
pub use formats::parse_coco_segmentation;
pub(crate) use formats::read_label_map_names;
pub use image_directory::{list_media_files, load_unlabeled_images};
pub use image_files::is_image;
pub use image_io::{encode_upright, read_picture};
pub use load::Dataset;
pub use mask_file::MaskFile;
pub use masks::attach_masks;
pub use options::{BoxFormat, BoxUnits, ClassNames, DatasetOptions, LabelFrame, SizeMismatch};
pub use preview::write_previews;
pub use sample::{Sample, select_evenly_with_objects};
pub use source::ImageSource;
pub use train_val_split::{DataSource, recover_split_record};
