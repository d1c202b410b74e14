//! Recognizing image files by name, and the dataset rules for images.

use std::path::Path;

use checkrail_dataset::{Media, get_file_key};
use checkrail_findings::Code;

/// It includes formats that cannot be decoded, so that their files are reported as unreadable and not as missing.
const IMAGE_EXTENSIONS: [&str; 22] = [
    "jpg", "jpeg", "png", "jpe", "jfif", "mpo", "bmp", "tif", "tiff", "webp", "gif", "pgm", "ppm", "pbm", "pnm",
    "heic", "heif", "avif", "dng", "jp2", "jxl", "pfm",
];

pub const IMAGES: Media = Media {
    noun: "image",
    is_media: is_image,
    preferred_extensions: &[],
    unlabeled_code: Code::UnlabelledImage,
    duplicate_code: Code::DuplicateImage,
    holdout_fraction: 0.15,
    max_holdout_count: 500,
    min_count_for_holdout: 10,
    near_duplicate_distance: 6,
};

pub fn is_image(path: &Path) -> bool {
    path.extension().is_some_and(|extension| IMAGE_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Returns the lookup key of an image, which ignores its directory, case, Unicode form and extension.
pub fn get_image_key(name: &Path) -> String {
    get_file_key(name, is_image)
}

/// Returns the index of the path in `candidates` that is closest to `file` in the directory tree.
pub fn find_closest<'a>(file: &Path, candidates: impl Iterator<Item = &'a Path>) -> Option<usize> {
    let closest = candidates.enumerate().min_by_key(|(_, path)| {
        let shared = path.components().zip(file.components()).take_while(|(first, second)| first == second).count();
        (std::cmp::Reverse(shared), path.components().count())
    });
    closest.map(|(index, _)| index)
}
