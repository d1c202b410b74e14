//! The location of an image's bytes: a file, or a record of a TFRecord file.

use std::fmt;
use std::io::Cursor;
use std::path::PathBuf;

use checkrail_engine::RgbImage;
use checkrail_findings::{Finding, RecordLocation, Result};
use image::{ImageDecoder, ImageReader};

use super::image_io::{decode_image, read_image_file, report_unreadable_image};
use super::tf_example::read_embedded_bytes;
use crate::structures::PixelRange;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ImageSource {
    pub path: PathBuf,
    /// Set for an image inside a TFRecord file.
    pub(crate) record: Option<RecordLocation>,
}

impl ImageSource {
    pub fn read_image_bytes(&self) -> Result<Vec<u8>> {
        self.read_bytes("image/encoded")
    }

    pub fn decode(&self, range: impl Into<PixelRange>) -> Result<RgbImage> {
        decode_image(&self.read_image_bytes()?, range.into()).map_err(|finding| self.attach_location(finding))
    }

    /// Returns the number of channels that the file stores, which [`decode`](Self::decode) converts to 3.
    pub fn count_channels(&self) -> Option<usize> {
        let reader = ImageReader::new(Cursor::new(self.read_image_bytes().ok()?)).with_guessed_format().ok()?;
        Some(reader.into_decoder().ok()?.original_color_type().channel_count().into())
    }

    /// Empty for a record that has no mask.
    pub(super) fn read_mask_bytes(&self) -> Result<Vec<u8>> {
        self.read_bytes("image/segmentation/encoded")
    }

    /// Returns the whole file, or the feature `key` of a record.
    fn read_bytes(&self, key: &str) -> Result<Vec<u8>> {
        let bytes = match &self.record {
            Some(record) => read_embedded_bytes(&self.path, record.byte_range.clone(), key),
            None => read_image_file(&self.path),
        };
        bytes.map_err(|cause| self.attach_location(report_unreadable_image(cause)))
    }

    /// Returns the name of the image's file. One in a TFRecord file has that file's stem and its number, and no extension.
    pub fn get_file_name(&self) -> PathBuf {
        match &self.record {
            Some(record) => {
                format!("{}-{}", self.path.file_prefix().unwrap_or_default().display(), record.number).into()
            }
            None => self.path.file_name().unwrap_or_default().into(),
        }
    }

    /// Returns `finding` with the file and record number of this image.
    pub fn attach_location(&self, finding: Finding) -> Finding {
        let location = self.record.as_ref().map(|record| format!("record {}", record.number));
        finding.file(&self.path).place(location.unwrap_or_default())
    }
}

impl From<PathBuf> for ImageSource {
    fn from(path: PathBuf) -> Self {
        Self { path, record: None }
    }
}

impl fmt::Display for ImageSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.path.display())?;
        self.record.iter().try_for_each(|record| write!(formatter, " (record {})", record.number))
    }
}
