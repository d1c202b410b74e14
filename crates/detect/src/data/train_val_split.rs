//! Loading the images that a run trains and validates on, and those that `eval` scores.

use std::path::Path;

use checkrail_dataset::{
    Partition, SplitRecord, SplitRule, ValidationSource, choose_scored_splits, partition_samples, select_scored_samples,
};
use checkrail_findings::{ClassIndex, Code, Counts, Finding, Result, closest_match, format_count};

use super::fingerprint::compute_fingerprint;
use super::format_1::partition_by_shuffle;
use super::{Dataset, DatasetOptions, Sample, Summary};

/// A class with fewer training objects than this is unlikely to be learned.
const MIN_OBJECT_COUNT: usize = 5;

/// The data of a run, as its settings name it.
#[derive(Clone, Copy)]
pub struct DataSource<'a> {
    pub path: &'a Path,
    /// The path of a separate validation dataset, or `none`.
    pub val: Option<&'a str>,
    /// The settings for reading the labels.
    pub options: &'a DatasetOptions,
    pub seed: u64,
}

impl Dataset {
    pub fn load_for_training(source: DataSource, summary: &mut Summary) -> Result<Self> {
        match source.val {
            None => Self::load(source.path, source.options, summary),
            Some(_) => Self::load_without_validation(source.path, source.options, summary),
        }
    }

    /// Loads the images of `path` to evaluate on: those of `split`, or else those that `record` does not list as
    /// trained on.
    pub fn load_for_scoring(
        path: &Path,
        split: Option<&str>,
        record: Option<&SplitRecord>,
        options: &DatasetOptions,
        summary: &mut Summary,
    ) -> Result<Self> {
        let (data, loaded) =
            Self::load_splits(path, options, summary, |declared| choose_scored_splits(declared, split, record))?;
        let samples = select_scored_samples(data.samples, loaded, split, record, &mut summary.findings);
        Ok(Self { samples: samples.map_err(|finding| finding.file(path))?, ..data })
    }

    /// Renumbers the classes: `leading` come first and in their order, and then the others that have objects.
    pub fn reorder_classes(&mut self, leading: Vec<String>, summary: &mut Summary) {
        let index = ClassIndex::new(&leading);
        let mut has_objects = vec![false; self.classes.len()];
        self.samples.iter().flat_map(|sample| &sample.objects).for_each(|object| has_objects[object.class] = true);
        let mut classes = leading;
        let renumber = |(name, has_objects): (&String, bool)| {
            index.find(name).unwrap_or_else(|| {
                classes.extend(has_objects.then(|| name.clone()));
                classes.len().saturating_sub(1)
            })
        };
        let new_indices: Vec<usize> = self.classes.iter().zip(has_objects).map(renumber).collect();
        self.samples
            .iter_mut()
            .flat_map(|sample| &mut sample.objects)
            .for_each(|object| object.class = new_indices[object.class]);
        if let Counts::Images { classes: reported, .. } = &mut summary.counts {
            reported.clone_from(&classes);
        }
        self.classes = classes;
    }

    /// Splits the samples by `rule`. `history` is the split record of the initial weights, or of the resumed run.
    pub fn partition(
        &mut self,
        source: DataSource,
        rule: SplitRule,
        history: Option<&SplitRecord>,
        summary: &mut Summary,
    ) -> Result<Partition<Sample>> {
        let validation = match source.val {
            None => ValidationSource::Data,
            Some("none") => ValidationSource::Disabled,
            Some(path) => {
                ValidationSource::External(load_validation_data(path.as_ref(), &self.classes, source.options, summary)?)
            }
        };
        let samples = std::mem::take(&mut self.samples);
        let partition = match rule {
            SplitRule::Hash => partition_samples(samples, validation, history, source.seed, &mut summary.findings)?,
            SplitRule::Shuffle => partition_by_shuffle(samples, validation, source.seed),
        };
        if !partition.train.iter().any(Sample::has_objects) {
            let finding = Finding::error(Code::NoBoxes, "the training images contain no usable box");
            return Err(finding.hint("check the splits; difficult and crowd boxes are ignored in training"));
        }
        partition.summarize(summary);
        summary.findings.extend(report_rare_classes(&self.classes, &partition.train));
        Ok(partition)
    }
}

/// Returns the validation images of another dataset, with their classes joined to `classes` by name.
fn load_validation_data(
    path: &Path,
    classes: &[String],
    options: &DatasetOptions,
    summary: &mut Summary,
) -> Result<Vec<Sample>> {
    let mut val_summary = Summary::default();
    let loaded = Dataset::load_for_scoring(path, None, None, options, &mut val_summary);
    summary.findings.append(&mut val_summary.findings);
    summary.files.merge(val_summary.files);
    let Dataset { classes: names, mut samples, .. } = loaded?;
    let index = ClassIndex::new(classes);
    let indices: Vec<Option<usize>> = names.iter().map(|name| index.find(name)).collect();
    let mut unknown = std::collections::BTreeSet::new();
    for sample in &mut samples {
        unknown.extend(sample.objects.iter().map(|object| object.class).filter(|&class| indices[class].is_none()));
        sample.objects.retain_mut(|object| indices[object.class].map(|class| object.class = class).is_some());
    }
    summary.findings.extend(unknown.into_iter().enumerate().map(|(number, class)| {
        let name = &names[class];
        let finding = Finding::skipped(
            Code::UnknownClass,
            format!("the training data has no class `{name}`, so it is not scored"),
        );
        // The search is limited, since its cost is quadratic in the number of classes.
        let nearest_name = (number < 10).then(|| closest_match(name, classes.iter().map(String::as_str))).flatten();
        finding.file(path).hint(nearest_name.map_or(String::new(), |name| format!("the nearest name is `{name}`")))
    }));
    Ok(samples)
}

fn report_rare_classes(classes: &[String], train: &[Sample]) -> Vec<Finding> {
    let mut counts = vec![0; classes.len()];
    let objects = train.iter().flat_map(|sample| &sample.objects).filter(|object| !object.is_ignored);
    objects.for_each(|object| counts[object.class] += 1);
    let report = |(class, count): (&String, usize)| match count {
        0 => Finding::note(Code::RareClass, format!("the class `{class}` has no training objects; it keeps its index"))
            .hint("the model will not detect it; label some to change that"),
        _ => Finding::note(
            Code::RareClass,
            format!("the class `{class}` has {} in the training split", format_count(count, "object")),
        )
        .hint("label more of them; a class needs at least a few dozen"),
    };
    classes.iter().zip(counts).filter(|&(_, count)| count < MIN_OBJECT_COUNT).map(report).collect()
}

/// Returns the split record that a format 1 checkpoint lacks, if the data at `source.path` or at one of `paths` has its
/// `fingerprint`.
pub fn recover_split_record(
    source: DataSource,
    paths: &[&Path],
    classes: &[String],
    fingerprint: &str,
) -> Option<SplitRecord> {
    let recover = |path: &Path| {
        let source = DataSource { path, ..source };
        let summary = &mut Summary::default();
        let mut data = Dataset::load_ignoring_errors(path, source.options, summary).ok()?;
        data.reorder_classes(classes.into(), summary);
        let partition = data.partition(source, SplitRule::Shuffle, None, summary).ok()?;
        (compute_fingerprint(&partition.train, &partition.val, SplitRule::Shuffle) == fingerprint)
            .then_some(partition.record)
    };
    [source.path].iter().chain(paths).find_map(|path| recover(path))
}
