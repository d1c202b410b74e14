//! Scoring the COCO results of another tool.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use checkrail_config::{Overrides, SettingGroup, bad_setting};
use checkrail_detect::data::{Dataset, Sample, parse_coco_segmentation};
use checkrail_detect::report::ScoredImages;
use checkrail_detect::{DEFAULT_SCORE_THRESHOLD, Instance, Instances, Scores, evaluate_detections};
use checkrail_engine::Rect;
use checkrail_findings::{ClassIndex, Code, Finding, Result, Summary, format_count, read_text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::coco_ids::{CocoIds, report_shared_id};
use crate::evaluation::{ReportTarget, resolve_dataset_options};

#[derive(Deserialize)]
struct CocoResult {
    image_id: Value,
    category_id: Value,
    bbox: Option<[f32; 4]>,
    #[serde(default)]
    segmentation: Value,
    score: f32,
}

checkrail_config::settings! {
    /// The settings that apply to finished results.
    #[derive(Serialize, Deserialize)]
    struct ResultSettings {
        /// The threshold for precision, recall and F1.
        #[setting(range = 0.0..=1.0)]
        conf: f32 = DEFAULT_SCORE_THRESHOLD,
        /// The number of detections that count for each image and class.
        #[setting(range = 1.., nullable)]
        max_det: Option<usize> = None,
        /// The COCO label file whose ids the results have.
        ids: Option<String> = None,
    }
}

/// Tools write an id as a number or as a string.
fn get_id_key(id: &Value) -> String {
    let text = id.as_str().map_or_else(|| id.to_string(), String::from);
    text.trim_end_matches(".0").parse::<u64>().map_or(text, |number| number.to_string())
}

/// The sample and the classes that the ids of results refer to.
#[derive(Default)]
struct IdIndex {
    /// By image id: the index of the sample, and that of its label file in `classes`.
    samples: HashMap<String, [usize; 2]>,
    /// For each label file, by category id. `None` for a category that is not among the data's classes.
    classes: Vec<HashMap<String, Option<usize>>>,
}

impl IdIndex {
    fn new(samples: &[Sample], classes: &[String], ids_path: Option<&Path>) -> Result<Self> {
        let class_index = ClassIndex::new(classes);
        let mut index = Self::default();
        let mut files = HashMap::new();
        for (sample_index, sample) in samples.iter().enumerate() {
            let labels_path = ids_path.or(sample.coco_file.as_deref());
            let (file_index, ids) = match files.entry(labels_path) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let ids = CocoIds::new(classes, labels_path)?;
                    let categories = ids
                        .categories
                        .iter()
                        .map(|category| (get_id_key(&category.id), class_index.find(&category.name)));
                    index.classes.push(categories.collect());
                    entry.insert((index.classes.len() - 1, ids))
                }
            };
            let id = ids.resolve_image_id(&sample.source.path.with_file_name(sample.source.get_file_name()))?;
            if let Some([earlier_index, _]) = index.samples.insert(get_id_key(&id), [sample_index, *file_index]) {
                return Err(report_shared_id(&id, [&samples[earlier_index].source.path, &sample.source.path]));
            }
        }
        Ok(index)
    }
}

/// Returns the detections of each of `samples` in the results file at `path`.
fn read_detections(
    path: &Path,
    samples: &[Sample],
    index: &IdIndex,
    findings: &mut Vec<Finding>,
) -> Result<Vec<Instances>> {
    let results: Vec<CocoResult> = serde_json::from_str(&read_text(path)?).map_err(|cause| {
        Finding::error(Code::BadLabelFile, format!("cannot read this as COCO results: {cause}"))
            .file(path)
            .hint("give a JSON list of objects with image_id, category_id, bbox and score")
    })?;
    let result_count = results.len();
    let mut detections = vec![Instances::default(); samples.len()];
    let mut unknown_ids = Vec::new();
    for (CocoResult { image_id, category_id, bbox, segmentation, score }, number) in results.into_iter().zip(1..) {
        let create_error =
            |code, message: String| Finding::error(code, message).file(path).place(format!("result {number}"));
        let Some(&[sample_index, file_index]) = index.samples.get(&get_id_key(&image_id)) else {
            unknown_ids.push(image_id);
            continue;
        };
        let class = index.classes[file_index].get(&get_id_key(&category_id)).ok_or_else(|| {
            create_error(Code::UnknownClass, format!("the labels have no category with the id {category_id}")).hint(
                "give --ids the COCO labels whose ids the results have; without COCO labels, classes count from 1",
            )
        })?;
        let create_object_error = |cause| create_error(Code::BadObject, cause).hint("correct or remove it");
        let mask = parse_coco_segmentation(segmentation, samples[sample_index].size).map_err(create_object_error)?;
        let rect = bbox.map(|[x, y, width, height]| Rect::new(x, y, x + width, y + height));
        let rect = rect.or_else(|| Some(mask.as_ref()?.compute_bounds().unwrap_or_default()));
        let rect = rect.filter(|rect| rect.is_finite() && rect.width().min(rect.height()) >= 0.0 && score.is_finite());
        let rect = rect.ok_or_else(|| {
            create_object_error("it needs a finite score, and a bbox [x, y, width, height] or a mask".into())
        })?;
        detections[sample_index].extend(class.map(|class| Instance { rect, class, score, mask }));
    }
    if let Some(example) = unknown_ids.first() {
        let message = format!(
            "{} of the {} are for images that are not scored, such as the id {example}",
            unknown_ids.len(),
            format_count(result_count, "result")
        );
        let hint = "choose their --split, or give --ids the COCO labels whose ids they have; without COCO labels, an image's id is its file stem";
        let finding = Finding::error(Code::MissingImage, message).file(path).hint(hint);
        if unknown_ids.len() == result_count {
            return Err(finding);
        }
        findings.push(finding.with_level(checkrail_findings::Level::Skipped));
    }
    Ok(detections)
}

/// Scores the COCO results at `results_path` on `split` of the data at `data_path`, and writes the page `report`.
///
/// `overrides` holds settings for reading labels. `result_overrides` may hold `conf`, `max_det`, and `ids`, the COCO label
/// file whose ids the results have. By default those are the data's own, or else file stems and classes from 1.
pub fn evaluate_results_file(
    [results_path, data_path]: [&Path; 2],
    split: Option<&str>,
    [overrides, result_overrides]: [&Overrides; 2],
    report: Option<ReportTarget>,
    summary: &mut Summary,
) -> Result<Scores> {
    let declarations = ResultSettings::declarations();
    if let Some(key) = result_overrides.keys().find(|key| declarations.iter().all(|setting| setting.key != *key)) {
        return Err(bad_setting(key, "does not apply to a file of results").hint("remove it"));
    }
    let settings = result_overrides.resolve(ResultSettings::default())?;
    settings.check_ranges()?;
    let options = resolve_dataset_options(None, data_path, overrides)?;
    let Dataset { classes, samples, pixel_range, .. } =
        Dataset::load_for_scoring(data_path, split, None, &options, summary)?;
    let writer = report.map(|report| report.create_writer(results_path, &samples)).transpose()?;
    let index = IdIndex::new(&samples, &classes, settings.ids.as_deref().map(Path::new))?;
    let detections = read_detections(results_path, &samples, &index, &mut summary.findings)?;
    let evaluation = evaluate_detections(&samples, detections, &classes, settings.conf, settings.max_det)?;
    if let Some((report, writer)) = report.zip(writer) {
        let images = ScoredImages {
            samples: &samples,
            classes: &classes,
            pixel_range,
            predicts_boxes: true,
            evaluation: &evaluation,
        };
        report.write_page(&writer, [results_path, data_path], &images.build_sections(), summary)?;
    }
    Ok(evaluation.scores)
}
