//! Writing a data set in another format.

use std::path::Path;

use checkrail_config::Overrides;
use checkrail_dataset::{SplitRule, Splits};
use checkrail_detect::data::{DataSource, Dataset, Sample, encode_upright};
use checkrail_findings::{Code, Finding, OutputWriter, Result, Summary, format_count};
use rayon::prelude::*;

use crate::evaluation::resolve_dataset_options;
use crate::writers::{DatasetWriter, LabelFormat, LabeledImage};

/// Returns the one split that `sample` is written to. An image that is trained on cannot be validated on.
fn choose_split(sample: &Sample) -> Option<&'static str> {
    let is_test_only = !sample.splits.intersects(Splits::TRAIN) && sample.splits.intersects(Splits::TEST);
    sample.splits.iter().map(|(_, name)| name).find(|&name| !is_test_only || name == "test")
}

/// Gives `dataset` the train and val splits that a run with the default seed would use.
fn hold_out_samples(dataset: &mut Dataset, source: DataSource, findings: &mut Vec<Finding>) -> Result<()> {
    let partition = dataset.partition(source, SplitRule::Hash, None, &mut Summary::default())?;
    findings.extend((!partition.val.is_empty()).then(|| {
        let count = format_count(partition.val.len(), "image");
        Finding::note(
            Code::Conversion,
            format!("Ultralytics needs a val split, so it is the {count} that a run would hold out"),
        )
    }));
    for (samples, splits) in [(partition.train, Splits::TRAIN), (partition.val, Splits::VAL)] {
        dataset.samples.extend(samples.into_iter().map(|sample| Sample { splits, ..sample }));
    }
    Ok(())
}

/// Reports the labels of `samples` that `format` cannot hold.
fn report_losses(samples: &[Sample], format: LabelFormat) -> Vec<Finding> {
    let objects = samples.iter().flat_map(|sample| &sample.objects);
    let ignored_count = objects.clone().filter(|object| object.is_ignored && !format.has_ignored_flag()).count();
    let outline_count = objects.filter(|object| object.segmentation.is_some() && !format.has_outlines()).count();
    let region_count =
        samples.iter().map(|sample| sample.ignored_regions.len() + sample.hard_negative_boxes.len()).sum();
    let shared_count = samples.iter().filter(|sample| sample.splits.iter().count() > 1).count();
    [
        (
            ignored_count,
            "difficult or crowd objects, which become ordinary ones",
            "coco, voc, cvat and csv keep the flag",
        ),
        (outline_count, "outlines, of which only the boxes are written", "coco, yolo, cvat and label-studio keep them"),
        (
            region_count,
            "ignored regions and background boxes, which are not written",
            "train on the original to use them",
        ),
        (
            shared_count,
            "images in several splits, which are written only to train, or else to test",
            "list each image once",
        ),
    ]
    .into_iter()
    .filter(|&(count, ..)| count > 0)
    .map(|(count, loss, hint)| Finding::repaired(Code::Conversion, format!("{loss}: {count}")).hint(hint))
    .collect()
}

/// Writes the data at `data_path` into `output_directory` in `format`: its usable images, their repaired labels, its
/// splits and its class order. `overrides` holds settings for reading labels. `summary` gets the counts and findings.
pub fn convert(
    data_path: &Path,
    format: LabelFormat,
    output_directory: &Path,
    overrides: &Overrides,
    mut writer: OutputWriter,
    summary: &mut Summary,
) -> Result<()> {
    let options = &resolve_dataset_options(None, data_path, overrides)?;
    let existing_ancestor = output_directory.ancestors().find_map(|path| Path::new(".").join(path).canonicalize().ok());
    if existing_ancestor
        .zip(data_path.canonicalize().ok())
        .is_some_and(|(ancestor, data_path)| ancestor.starts_with(data_path))
    {
        let finding = Finding::error(
            Code::CannotWrite,
            "the output would be inside DATA, which would then hold every image twice",
        );
        return Err(finding.file(output_directory).hint("give --out a directory outside it"));
    }
    let mut dataset = Dataset::load(data_path, options, summary)?;
    summary.findings.extend(report_losses(&dataset.samples, format));
    if format == LabelFormat::Yolo && Splits::from_iter(dataset.samples.iter().map(|sample| sample.splits)).count() < 2
    {
        hold_out_samples(
            &mut dataset,
            DataSource { path: data_path, val: None, options, seed: 0 },
            &mut summary.findings,
        )?;
    }
    writer.add_inputs(dataset.samples.iter().map(|sample| &*sample.source.path).chain([data_path]));
    let mut dataset_writer = DatasetWriter::new(output_directory, format, &dataset.classes);
    let create_image = |sample: &Sample| LabeledImage {
        size: sample.size,
        objects: sample.objects.clone(),
        ..dataset_writer.name_image(&sample.source.get_file_name(), choose_split(sample))
    };
    let mut images = Vec::from_iter(dataset.samples.iter().map(create_image));
    dataset_writer.check_directory(&images, &writer)?;
    images.par_iter_mut().zip(&dataset.samples).try_for_each(|(image, Sample { source, .. })| {
        let encoded = encode_upright(source.read_image_bytes()?).map_err(|finding| source.attach_location(finding))?;
        dataset_writer.write_image(image, encoded, &writer)
    })?;
    dataset_writer.write_labels(&images, &writer, &mut summary.findings)
}
