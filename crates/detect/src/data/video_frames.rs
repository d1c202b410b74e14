//! Matching the frames of CVAT's tracks with image files, by the numbers in their names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use checkrail_findings::{Code, DirectoryScan, Finding, Result, parent_directory};

use super::formats::LabelFile;
use super::{DatasetOptions, is_image};

fn parse_frame_number(path: &Path) -> Option<u64> {
    let stem = path.file_stem()?.to_str()?;
    stem[stem.trim_end_matches(|character: char| character.is_ascii_digit()).len()..].parse().ok()
}

/// Sets the image of each video frame in `file`, if the nearby images have unique numbers. CVAT counts frames from 0
/// and ffmpeg from 1, so images that seem to start at 1 are an error unless `first_frame_number` is set.
pub fn name_video_frames(file: &mut LabelFile, options: &DatasetOptions) -> Result<()> {
    let frames = || file.records.iter().filter_map(|record| record.video_frame);
    let Some(first) = frames().next() else { return Ok(()) };
    let directory = options.images.as_deref().map_or(parent_directory(&file.path), Path::new);
    let mut images: HashMap<u64, PathBuf> = HashMap::new();
    let mut is_unique = true;
    for image in DirectoryScan::recursive(directory).files.into_iter().filter(|path| is_image(path)) {
        let number = parse_frame_number(&image);
        is_unique &= number.is_none_or(|number| images.insert(number, image).is_none());
    }
    let is_past_end = first.frame_count.map_or(first.index == 0, |count| images.contains_key(&count));
    if options.first_frame_number.is_none() && !images.contains_key(&0) && images.contains_key(&1) && is_past_end {
        let message = format!(
            "its frames are numbered from 0, and the images from 1 ({}), an offset of one frame",
            images[&1].display()
        );
        let hint = "if that image is the video's first frame, add --set first_frame_number=1; if frame 0 is missing, add --set first_frame_number=0";
        return Err(Finding::error(Code::MissingImage, message).file(&file.path).hint(hint));
    }
    for record in &mut file.records {
        let Some(frame) = record.video_frame else { continue };
        let number = frame.index.saturating_add(options.first_frame_number.unwrap_or(0).into());
        record.names = vec![format!("frame_{number:06}").into()];
        record.source = images.get(&number).filter(|_| is_unique).map(|image| image.clone().into());
    }
    Ok(())
}
