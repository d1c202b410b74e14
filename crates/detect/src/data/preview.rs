//! Drawing the parsed labels on their images, for `check --draw`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use checkrail_engine::Rect;
use checkrail_findings::{Code, Finding, OutputWriter, Result, parent_directory};

use super::{Dataset, DatasetOptions, Sample, Summary};
use crate::visualize::{BoxOverlay, draw_boxes, encode_image};

const MAX_PREVIEW_COUNT: usize = 48;

/// One image to write.
struct Preview<'a> {
    sample: &'a Sample,
    /// One for each of the sample's objects.
    rects: Vec<Rect>,
    path: PathBuf,
}

/// Returns one preview of `sample`, or two if the coordinate frame of its boxes is ambiguous.
fn list_previews<'a>(sample: &'a Sample, number: usize, output_directory: &Path) -> Vec<Preview<'a>> {
    let stem = sample.source.path.file_stem().unwrap_or_default().to_string_lossy();
    let create_preview = |rects: Vec<Rect>, suffix: &str| Preview {
        sample,
        rects,
        path: output_directory.join(format!("labels-{number:02}-{stem}{suffix}.jpg")),
    };
    let rects = sample.objects.iter().map(|object| object.rect).collect();
    match &sample.alternate_exif_boxes {
        None => vec![create_preview(rects, "")],
        Some(stored_rects) => vec![create_preview(rects, "-upright"), create_preview(stored_rects.clone(), "-stored")],
    }
}

/// Fails if a later run could take the drawings in `output_directory` for images of `samples`, which are under `root`.
fn check_output_directory(output_directory: &Path, root: &Path, samples: &[Sample]) -> Result<()> {
    let resolve = |directory: &Path| Path::new(".").join(directory).canonicalize().ok();
    let files = samples.iter().filter(|sample| sample.source.record.is_none());
    let directories: HashSet<&Path> = files.map(|sample| parent_directory(&sample.source.path)).collect();
    let mut directories: HashSet<PathBuf> = directories.into_iter().filter_map(resolve).collect();
    let is_image_directory = resolve(output_directory).is_some_and(|directory| directories.contains(&directory));
    resolve(root).inspect(|root| _ = directories.remove(root));
    let closest = output_directory.ancestors().find_map(resolve).unwrap_or_default();
    if is_image_directory || closest.ancestors().any(|ancestor| directories.contains(ancestor)) {
        let message = "the drawings would be among the data's images, and a later run could train on them";
        return Err(Finding::error(Code::CannotWrite, message).file(output_directory).hint("give another directory"));
    }
    Ok(())
}

/// Draws the images that have findings, and then the first others, into `output_directory`. Returns their number.
pub fn write_previews(
    path: &Path,
    options: &DatasetOptions,
    output_directory: &Path,
    writer: &mut OutputWriter,
) -> Result<usize> {
    let mut summary = Summary::default();
    let data = Dataset::load_ignoring_errors(path, options, &mut summary)?;
    check_output_directory(output_directory, path, &data.samples)?;
    let reported_files = summary
        .findings
        .iter()
        .flat_map(|finding| finding.occurrences.iter().map(|occurrence| &occurrence.file).chain([&finding.file]));
    let reported_stems: HashSet<_> = reported_files.filter_map(|file| Path::new(file).file_stem()).collect();
    let mut samples: Vec<&Sample> = data.samples.iter().collect();
    samples.sort_by_key(|sample| {
        let is_reported = sample.source.path.file_stem().is_some_and(|stem| reported_stems.contains(stem));
        (sample.alternate_exif_boxes.is_none(), !is_reported)
    });
    samples.truncate(MAX_PREVIEW_COUNT);
    let previews: Vec<Preview> =
        samples.iter().zip(1..).flat_map(|(sample, number)| list_previews(sample, number, output_directory)).collect();
    writer.add_inputs(data.samples.iter().map(|sample| &sample.source.path));
    writer.create_directory(output_directory)?;
    previews.iter().try_for_each(|preview| writer.check_target(&preview.path))?;
    for Preview { sample, rects, path } in previews {
        let mut image = sample.decode(data.pixel_range)?;
        if sample.objects.iter().map(|object| &object.rect).eq(&rects) {
            sample.overlay_instance_masks(&mut image);
        }
        let overlays = sample.objects.iter().zip(rects).map(|(object, rect)| BoxOverlay {
            rect,
            class: object.class,
            text: data.classes[object.class].clone(),
        });
        draw_boxes(&mut image, &overlays.collect::<Vec<_>>(), &data.classes);
        writer.write_file(&path, &encode_image(&image, &path)?)?;
    }
    Ok(samples.len())
}
