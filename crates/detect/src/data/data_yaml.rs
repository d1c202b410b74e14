//! Ultralytics' `data.yaml`: its fields, and which such file defines a directory's data.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use checkrail_findings::{Code, Encoding, Finding, Result, lowercase_extension, parent_directory};
use serde_json::Value;

use super::Splits;
use super::class_list::ClassList;
use super::classes::MAX_CLASS_COUNT;
use super::record::clean_class_name;

const MAX_BYTES: u64 = 16 << 20;
const SPLIT_KEYS: [&str; 5] = ["train", "val", "valid", "validation", "test"];

#[derive(Clone, Debug)]
pub struct DataYaml {
    pub path: PathBuf,
    pub classes: ClassList,
    /// The field `path`, to which the entries are relative.
    pub base: Option<String>,
    /// Each is a directory of images, an image, or a file that lists images.
    pub entries: Vec<(Splits, String)>,
}

fn to_name(value: &Value) -> String {
    match value {
        Value::String(name) => clean_class_name(name),
        // The parser takes `007` for a float, and Ultralytics' for the integer 7.
        _ => value.to_string().trim_end_matches(".0").into(),
    }
}

fn parse_names(fields: &Value) -> std::result::Result<Vec<String>, String> {
    let class_count = match &fields["nc"] {
        Value::Null => None,
        count => Some(to_name(count).parse::<usize>().map_err(|_| format!("`nc` is {count}, not a whole number"))?),
    };
    let names: Vec<String> = match &fields["names"] {
        Value::Array(names) => names.iter().map(to_name).collect(),
        Value::Object(names) => {
            let indexed = names.iter().map(|(index, name)| Some((index.trim().parse().ok()?, to_name(name))));
            let indexed: BTreeMap<usize, String> = indexed.collect::<Option<_>>().unwrap_or_default();
            if !indexed.keys().copied().eq(0..names.len()) {
                return Err(format!(
                    "the keys of `names` must be the class indices 0 to {}",
                    names.len().saturating_sub(1)
                ));
            }
            indexed.into_values().collect()
        }
        Value::Null => match class_count {
            Some(count @ ..=MAX_CLASS_COUNT) => (0..count).map(|index| index.to_string()).collect(),
            _ => return Err(format!("it needs `names`, or an `nc` of at most {MAX_CLASS_COUNT}")),
        },
        other => return Err(format!("`names` is {other}, not a list such as [cat, dog]")),
    };
    match class_count {
        Some(count) if count != names.len() => Err(format!("`nc` is {count}, and `names` has {}", names.len())),
        _ => Ok(names),
    }
}

impl DataYaml {
    /// Returns `None` for a YAML file of another kind.
    pub fn read(path: &Path, encoding: Encoding) -> Option<Result<Self>> {
        let decoded = encoding.decode_file(path, MAX_BYTES).ok()?;
        let has_key = |key: &str| {
            let lines = decoded.text.lines().map(|line| line.trim_start_matches(['{', ' ', '"', '\'']));
            lines
                .filter_map(|line| line.strip_prefix(key))
                .any(|rest| rest.trim_start_matches(['"', '\'', ' ']).starts_with(':'))
        };
        // A model's YAML has `nc` too, and no splits.
        if !(has_key("names") || (has_key("nc") && has_key("train"))) {
            return None;
        } else if let Some(error) = decoded.error {
            return Some(Err(error));
        }
        let report = |message: String| Finding::error(Code::BadLabelFile, message).file(path).hint("correct it");
        // Classes may be called `no`, `on` or `y`.
        let parsed = serde_saphyr::from_str_with_options::<Value>(
            &decoded.text,
            serde_saphyr::options! { strict_booleans: true },
        );
        let fields = match parsed {
            Ok(fields) if fields.get("names").or(fields.get("nc")).is_none() => return None,
            Ok(fields) => fields,
            Err(cause) => return Some(Err(report(format!("this is not valid YAML: {}", cause.without_snippet())))),
        };
        Some(parse_names(&fields).map_err(report).map(|names| Self::from_fields(path, &fields, names)))
    }

    fn from_fields(path: &Path, fields: &Value, names: Vec<String>) -> Self {
        let to_path = |value: &Value| match value {
            Value::String(text) if !text.trim().is_empty() => Some(text.trim().replace('\\', "/")),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        };
        let entries = SPLIT_KEYS.into_iter().flat_map(|key| {
            let values = fields[key].as_array().map_or(std::slice::from_ref(&fields[key]), Vec::as_slice);
            values.iter().filter_map(to_path).map(move |entry| (Splits::from_name(key), entry))
        });
        let [point_count, dimension_count] = [0, 1].map(|axis| fields["kpt_shape"][axis].as_u64());
        let keypoint_value_count = point_count
            .zip(dimension_count)
            .and_then(|(points, dimensions)| u32::try_from(points.checked_mul(dimensions)?).ok());
        let classes = ClassList {
            path: path.into(),
            names,
            is_fallback: fields["names"].is_null(),
            keypoint_value_count: keypoint_value_count.map(|count| count as usize),
        };
        Self { path: path.into(), classes, base: to_path(&fields["path"]), entries: entries.collect() }
    }

    /// Whether it names images, and not only classes.
    pub fn defines_data(&self) -> bool {
        !self.entries.is_empty()
    }
}

/// Returns the YAML files among `files` that define the data: the top one, or one for each of several datasets that are
/// side by side. Different definitions in one directory are an error, unless one has a conventional name.
pub fn find_definitions(files: &[PathBuf], encoding: Encoding) -> Result<Vec<DataYaml>> {
    let mut by_directory: BTreeMap<&Path, Vec<Result<DataYaml>>> = BTreeMap::new();
    for path in files.iter().filter(|path| matches!(&*lowercase_extension(path), "yaml" | "yml")) {
        let yaml = DataYaml::read(path, encoding).filter(|yaml| yaml.as_ref().map_or(true, DataYaml::defines_data));
        by_directory.entry(parent_directory(path)).or_default().extend(yaml);
    }
    let mut definitions: Vec<DataYaml> = Vec::new();
    for (directory, candidates) in by_directory.into_iter().filter(|(_, candidates)| !candidates.is_empty()) {
        if definitions.last().is_some_and(|outer| directory.starts_with(parent_directory(&outer.path))) {
            continue;
        }
        let mut candidates: Vec<DataYaml> = candidates.into_iter().collect::<Result<_>>()?;
        let is_conventional = |yaml: &DataYaml| {
            yaml.path
                .file_stem()
                .is_some_and(|stem| stem == "data" || stem == "dataset" || Some(stem) == directory.file_name())
        };
        if candidates.iter().any(is_conventional) {
            candidates.retain(is_conventional);
        }
        candidates.dedup_by(|second, first| {
            (&first.entries, &first.base, &first.classes.names)
                == (&second.entries, &second.base, &second.classes.names)
        });
        if let [first, second, ..] = &candidates[..] {
            let message = format!("{} and {} define different datasets", first.path.display(), second.path.display());
            return Err(Finding::error(Code::AmbiguousFormat, message)
                .file(directory)
                .hint("give one of them as DATA"));
        }
        definitions.append(&mut candidates);
    }
    Ok(definitions)
}
