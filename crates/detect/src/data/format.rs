//! The supported label formats.

/// If a directory has the same labels in two formats, the earlier variant is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub enum Format {
    #[strum(serialize = "Pascal VOC")]
    Voc,
    #[strum(serialize = "COCO")]
    Coco,
    #[strum(serialize = "CVAT")]
    Cvat,
    #[strum(serialize = "YOLO")]
    Yolo,
    #[strum(serialize = "CSV or keras-frcnn list")]
    Table,
    #[strum(serialize = "TFRecord")]
    TfRecord,
    LabelMe,
    #[strum(serialize = "Create ML")]
    CreateMl,
    #[strum(serialize = "Label Studio")]
    LabelStudio,
    #[strum(serialize = "VIA")]
    Via,
    #[strum(serialize = "KITTI")]
    Kitti,
    VisDrone,
    #[strum(serialize = "Open Images")]
    OpenImages,
    #[strum(serialize = "keras-yolo3 list")]
    KerasYolo,
    #[strum(serialize = "SKU-110K")]
    Sku110k,
    #[strum(serialize = "Hugging Face metadata")]
    HuggingFace,
    #[strum(serialize = "PNG instance masks")]
    InstancePng,
}

impl Format {
    pub fn has_file_per_image(self) -> bool {
        self.has_text_rows() || matches!(self, Self::Voc | Self::LabelMe | Self::InstancePng)
    }

    /// Whether its files are plain text with a row for each object, so that an empty one means a background image.
    pub fn has_text_rows(self) -> bool {
        matches!(self, Self::Yolo | Self::Kitti | Self::VisDrone)
    }
}
