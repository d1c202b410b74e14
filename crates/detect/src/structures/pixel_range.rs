//! The value range of high-bit-depth images.

use checkrail_config::settings;
use serde::{Deserialize, Serialize};

settings! {
    /// The values that map to black and white in images of more than 8 bits.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct PixelRange {
        /// The value of white in a 16-bit image.
        #[setting(greater_than = 0)]
        pub white_level: u16,
        /// `[black, white]` in a floating-point image. Without it, each image is scaled by its own minimum and maximum.
        pub float_range: Option<[f32; 2]>,
    }
}

impl From<u16> for PixelRange {
    fn from(white_level: u16) -> Self {
        Self { white_level, float_range: None }
    }
}
