//! Resolving the paths in a config, which has usually been written on another machine.

use std::path::{Path, PathBuf};

use checkrail_config::Overrides;
use checkrail_dataset::Splits;
use checkrail_findings::{Code, Finding, Level};
use checkrail_weights::find_tensorflow_index;
use wildmatch::WildMatch;

use super::node::{ConfigNode, INSTANCE_MASKS_REASON, NO_BOX_LIMIT_REASON};

const INPUT_READERS: [(&str, Splits); 2] = [("train_input_reader", Splits::TRAIN), ("eval_input_reader", Splits::VAL)];
const INPUT_PATH_FIELD: &str = "tf_record_input_reader.input_path";

#[derive(Default)]
pub struct InputFiles {
    /// Each TFRecord file, with its split.
    pub records: Vec<(PathBuf, Splits)>,
    pub label_map: Option<PathBuf>,
    /// One error for each record path that matches no file.
    pub errors: Vec<(Splits, Finding)>,
    /// The config's `num_classes`.
    pub class_count: usize,
}

/// Returns the files that match `path`, whose last component may contain `*` and `?`, or end in `@` and a shard count.
fn expand_glob(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let sharded = name
        .rsplit_once('@')
        .and_then(|(stem, count)| Some(format!("{stem}-?????-of-{:05}", count.parse::<u32>().ok()?)));
    let pattern = WildMatch::new(sharded.as_deref().unwrap_or(&name));
    let directory = path.parent().unwrap_or(Path::new(""));
    let names =
        Path::new(".").join(directory).read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut files: Vec<PathBuf> =
        names.filter(|name| pattern.matches(&name.to_string_lossy())).map(|name| directory.join(name)).collect();
    files.sort();
    files
}

/// Returns what `find_files` gives for the path in `field`, or else for the longest suffix of that path in or near the
/// config's directory. A suffix has at least `min_component_count` components.
fn resolve_path_field(
    field: ConfigNode,
    min_component_count: usize,
    find_files: impl Fn(&Path) -> Vec<PathBuf>,
) -> Vec<PathBuf> {
    let declared_path = field.as_text().unwrap_or_default().replace('\\', "/");
    let directory = field.file.parent().unwrap_or(Path::new(""));
    let files = [directory.join(&declared_path), declared_path.clone().into()]
        .iter()
        .map(|path| find_files(path))
        .find(|files| !files.is_empty());
    if declared_path.is_empty() || files.is_some() {
        return files.filter(|_| !declared_path.is_empty()).unwrap_or_default();
    }
    let components: Vec<&str> = declared_path.split('/').filter(|component| !component.is_empty()).collect();
    let suffixes = (min_component_count..=components.len().min(4))
        .rev()
        .map(|count| components[components.len() - count..].join("/"));
    let bases = ["", "data", "annotations", "..", "../data", "../annotations"];
    let candidates = suffixes.flat_map(|suffix| bases.map(|base| directory.join(base).join(&suffix)));
    let files = candidates.map(|candidate| find_files(&candidate)).find(|files| !files.is_empty()).unwrap_or_default();
    if let Some(first) = files.first() {
        let finding = field.create_finding(
            Level::Repaired,
            Code::BadConfig,
            format!("{declared_path} does not exist, so {} is used", first.display()),
        );
        field.state.borrow_mut().findings.push(finding.hint("correct the path"));
    }
    files
}

pub fn resolve_input_files(config: ConfigNode) -> InputFiles {
    let class_counts =
        ["faster_rcnn", "ssd"].map(|model| config.get("model").get(model).get_number("num_classes", 0.0) as usize);
    let mut inputs = InputFiles { class_count: class_counts[0].max(class_counts[1]), ..InputFiles::default() };
    for (name, split) in INPUT_READERS {
        let reader = config.get(name);
        let describe_missing = |field: ConfigNode| {
            format!("there is no {}, and nothing of that name beside the config", field.as_text().unwrap_or_default())
        };
        for field in reader.get_all(INPUT_PATH_FIELD) {
            let files = resolve_path_field(field, 1, expand_glob);
            if files.is_empty() {
                let hint = match split {
                    Splits::TRAIN => {
                        "correct the path, or train on other data: checkrail train DATA --config THIS_FILE"
                    }
                    _ => "correct the path, give --val, or remove the reader to hold validation images out",
                };
                inputs.errors.push((
                    split,
                    field.create_finding(Level::Error, Code::BadConfig, describe_missing(field)).hint(hint),
                ));
            }
            inputs.records.extend(files.into_iter().map(|path| (path, split)));
        }
        let field = reader.get("label_map_path");
        if field.exists() && inputs.label_map.is_none() && !inputs.records.is_empty() {
            inputs.label_map = resolve_path_field(field, 1, expand_glob).into_iter().next();
            if inputs.label_map.is_none() {
                field.report(
                    Level::Note,
                    describe_missing(field),
                    "correct the path; until then, the records' own class names are used",
                );
            }
        }
    }
    if config.get("train_input_reader").get_all(INPUT_PATH_FIELD).is_empty() {
        let finding = config.create_finding(Level::Error, Code::BadConfig, "this config names no training records");
        inputs.errors.push((Splits::TRAIN, finding.hint("give the data: checkrail train DATA --config THIS_FILE")));
    }
    inputs
}

/// Marks the input readers' fields as visited or ignored. `is_config_data` means that the run trains on the records
/// that [`resolve_input_files`] returns.
pub fn read_input_options(config: ConfigNode, is_config_data: bool) {
    for (name, _) in INPUT_READERS {
        if !is_config_data {
            config.ignore_fields(&[name], "other data is given");
        }
        for reader in config.get_all(name).into_iter().filter(|_| is_config_data) {
            reader.get_all(INPUT_PATH_FIELD);
            reader.get_all("label_map_path");
            let performance_fields = [
                "shuffle",
                "num_readers",
                "num_epochs",
                "queue_capacity",
                "min_after_dequeue",
                "shuffle_buffer_size",
                "sample_1_of_n_examples",
            ];
            reader.ignore_fields(&performance_fields, "records are shuffled for each epoch and read on all cores");
            reader.ignore_fields(&["max_number_of_boxes"], NO_BOX_LIMIT_REASON);
            reader.ignore_fields(&["load_instance_masks", "mask_type"], INSTANCE_MASKS_REASON);
        }
    }
}

/// Returns whether a missing `path` is a sample config's placeholder, or names a model of the API's model zoo.
fn is_model_zoo_path(path: &str) -> bool {
    ["*PATH_TO_BE_CONFIGURED*", "*_20??_??_??*", "*_coco*"].iter().any(|pattern| WildMatch::new(pattern).matches(path))
}

/// Sets `weights` from `fine_tune_checkpoint`.
pub fn read_fine_tune_checkpoint(config: ConfigNode, overrides: &Overrides) {
    let train = config.get("train_config");
    let field = train.get("fine_tune_checkpoint");
    let kind_fields = ["from_detection_checkpoint", "fine_tune_checkpoint_type"];
    // The checkpoint's kind is detected from its tensor names.
    kind_fields.iter().for_each(|kind| drop(train.get_all(kind)));
    let load_heads = train.get_bool("load_all_detection_checkpoint_vars", false);
    let declared_path = field.as_text().unwrap_or_default();
    if declared_path.is_empty() {
        return;
    } else if overrides.contains_key("weights") || overrides.contains_key("backbone") {
        return train.ignore_fields(&["fine_tune_checkpoint"], "--weights or --backbone selects the initial weights");
    }
    let directory = config.file.parent().unwrap_or(Path::new(""));
    let find_files =
        |path: &Path| find_tensorflow_index(path).or(path.is_file().then(|| path.into())).into_iter().collect();
    // Every checkpoint is called model.ckpt, so the bare name is tried only for a config from the model zoo.
    let checkpoint = resolve_path_field(field, 2, find_files)
        .pop()
        .or_else(|| find_tensorflow_index(&directory.join("model.ckpt")).filter(|_| is_model_zoo_path(declared_path)));
    match checkpoint {
        Some(path) => {
            config.set("weights", path.to_string_lossy());
            config.set("load_predictors", load_heads);
        }
        None if is_model_zoo_path(declared_path) => {
            let message = format!(
                "there is no checkpoint {declared_path}, so the run starts from the backbone's ImageNet weights"
            );
            field.report(
                Level::Repaired,
                message,
                "a detector's checkpoint converges sooner: correct the path, or give --weights",
            );
        }
        None => field.report(
            Level::Error,
            format!("there is no checkpoint {declared_path}"),
            "correct the path, give --weights, or remove the line to start from ImageNet weights",
        ),
    }
}
