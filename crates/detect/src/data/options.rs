//! The settings that control how labels are read.

use checkrail_config::{SettingGroup, settings};
use checkrail_dataset::DEFAULT_MAX_SKIPPED;
use checkrail_findings::{Encoding, Result};
use serde::{Deserialize, Serialize};

/// The meaning of a box's four coordinates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum BoxFormat {
    /// Two corners.
    Xyxy,
    /// The top left corner and the size.
    Xywh,
    /// The center and the size.
    Cxcywh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum BoxUnits {
    Pixels,
    /// Divided by the image's width and height.
    #[serde(rename = "shares")]
    #[strum(serialize = "shares")]
    Normalized,
}

/// The action for a label file that declares another size than its image has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SizeMismatch {
    Rescale,
    Ignore,
}

/// The coordinate frame of the boxes in an image with an EXIF orientation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LabelFrame {
    /// They were drawn after the orientation was applied.
    #[serde(rename = "upright")]
    Oriented,
    /// They were drawn on the pixels as the file stores them.
    Stored,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "give the path of a class list, or a list of names such as [\"cat\", \"dog\"]")]
pub enum ClassNames {
    File(String),
    List(Vec<String>),
}

settings! {
    /// How to read labels. A `None` is inferred from the format and the data.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct DatasetOptions {
        /// A directory of images, for labels that do not say where theirs are.
        #[setting(mutable_on_resume, path)]
        pub images: Option<String> = None,
        /// A directory of segmentation masks, if they are not in `SegmentationClass`.
        #[setting(mutable_on_resume, path)]
        pub masks: Option<String> = None,
        /// The meaning of a box's four coordinates: `xyxy`, `xywh` or `cxcywh`.
        pub box_format: Option<BoxFormat> = None,
        /// `pixels`, or `shares` for coordinates that are normalized by the image size.
        pub box_units: Option<BoxUnits> = None,
        /// Whether corners are the first and last pixel inside the box, counted from 1, as in the Pascal VOC challenge.
        pub one_based: bool = false,
        /// Whether to `rescale` the boxes or `ignore` the declared size, if that is not the size of the image.
        pub size_mismatch: Option<SizeMismatch> = None,
        /// Whether boxes were drawn after the EXIF orientation was applied (`upright`) or before (`stored`).
        #[setting(term = "label_orientation")]
        pub label_frame: Option<LabelFrame> = None,
        /// The text encoding of label files that have no byte order mark.
        #[setting(mutable_on_resume)]
        pub encoding: Encoding = Encoding::default(),
        /// The class names in index order, or a file that lists them. It overrides every class list in the data.
        #[setting(mutable_on_resume, path)]
        pub class_names: Option<ClassNames> = None,
        /// The index by which labels refer to the first class of the list.
        #[setting(one_of = [0, 1])]
        pub first_class_index: Option<u8> = None,
        /// The CSV column or VIA attribute that holds the class.
        pub class_field: Option<String> = None,
        /// The number in the file name of a video's first frame.
        pub first_frame_number: Option<u32> = None,
        /// The fraction of a split's images or boxes that may be skipped.
        #[setting(range = 0.0..=1.0, mutable_on_resume)]
        pub max_skipped: f64 = DEFAULT_MAX_SKIPPED,
    }
}

impl DatasetOptions {
    pub fn check(&self) -> Result<()> {
        self.check_ranges()
    }
}
