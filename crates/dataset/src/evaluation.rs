//! Which samples `eval` scores.

use checkrail_findings::{Code, Finding, Result, format_count};

use crate::leakage::TrainingSet;
use crate::{SplitRecord, SplitSample, Splits};

fn parse_split_argument(name: &str) -> Splits {
    match Splits::from_name(name) {
        Splits::TRAINVAL => Splits::TRAIN | Splits::VAL,
        split => split,
    }
}

fn report_unknown_split(name: &str, declared: Splits) -> Finding {
    let names: Vec<&str> = declared.iter().map(|(_, name)| name).chain(["all"]).collect();
    Finding::error(Code::NoSuchSplit, format!("this data has no split `{name}`"))
        .hint(format!("--split can be {}", names.join(", ")))
}

/// Returns which of the `declared` splits to load: the `requested` one, else `val`, else `test`, else `None` for every
/// sample. If `record` has held-out samples, `train` and `val` can be requested of data that declares none.
pub fn choose_scored_splits(
    declared: Splits,
    requested: Option<&str>,
    record: Option<&SplitRecord>,
) -> Result<Option<Splits>> {
    let is_held_out = record.is_some_and(|record| record.is_held_out) && declared.count() < 2;
    match requested.map(|name| (name, parse_split_argument(name))) {
        None => Ok([Splits::VAL, Splits::TEST].into_iter().find(|&split| declared.intersects(split))),
        Some(("all", _)) => Ok(None),
        Some((_, splits)) if declared.intersects(splits) => Ok(Some(splits)),
        Some((_, splits)) if is_held_out && splits.intersects(Splits::TRAIN | Splits::VAL) => Ok(None),
        Some((name, _)) => Err(report_unknown_split(name, declared)),
    }
}

/// Returns the samples to score, out of the `samples` of the `loaded` splits. By default and for `val`, these are the
/// samples that the model was not trained on. Whenever training samples are scored, a finding says so.
pub fn select_scored_samples<S: SplitSample>(
    mut samples: Vec<S>,
    loaded: Option<Splits>,
    requested: Option<&str>,
    record: Option<&SplitRecord>,
    findings: &mut Vec<Finding>,
) -> Result<Vec<S>> {
    let noun = S::MEDIA.noun;
    let mut selection = loaded.map_or(format!("every {noun}"), |splits| format!("the split {}", splits.join_names()));
    if let Some(record) = record {
        let requested_splits = requested.map_or(Splits::VAL, parse_split_argument);
        let training_set = TrainingSet::new(&[], record.trained.as_slice());
        let validated = record.validated.to_content_set();
        let is_held_out = |sample: &S| record.is_held_out && validated.contains(&sample.get_id().content);
        let has_held_out = samples.iter().any(is_held_out);
        let has_trained = samples.iter().any(|sample| training_set.contains(sample));
        let sample_count = samples.len();
        match (requested_splits, requested) {
            (Splits::VAL, _) if has_held_out && has_trained => {
                samples.retain(is_held_out);
                selection =
                    format!("the {} of {sample_count} that the run held out", format_count(samples.len(), noun));
            }
            (Splits::TRAIN, _) if has_held_out => {
                samples.retain(|sample| !is_held_out(sample));
                selection = format!("the {} that the run did not hold out", format_count(samples.len(), noun));
            }
            (Splits::VAL | Splits::TRAIN, Some(name)) if loaded.is_none() && !has_held_out => {
                return Err(report_unknown_split(name, samples.iter().map(S::get_splits).collect()));
            }
            (Splits::VAL, _) if samples.iter().any(|sample| sample.is_scorable() && !training_set.contains(sample)) => {
                let copy_count = training_set.remove_copies(&mut samples, findings).len();
                if copy_count > 0 {
                    selection += &format!(", except {} that the model was trained on", format_count(copy_count, noun));
                }
            }
            _ => {}
        }
        let trained_count = samples.iter().filter(|sample| training_set.contains(sample)).count();
        if trained_count > 0 {
            let message =
                format!("the model was trained on {trained_count} of the {} scored", format_count(samples.len(), noun));
            let hint =
                format!("these scores do not predict the results on new {noun}s; score {noun}s that it has not seen");
            findings.push(Finding::note(Code::TrainingSamples, message).hint(hint));
        }
        findings.extend(training_set.report_near_duplicates(&samples, "scored"));
    }
    findings.push(Finding::note(Code::Splits, format!("scores are for {selection}")));
    Ok(samples)
}
