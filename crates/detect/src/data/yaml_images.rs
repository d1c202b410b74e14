//! The images that a `data.yaml` declares, found as Ultralytics finds them.
//!
//! If a path does not exist because the data has moved, its suffixes are tried relative to the file, with a finding.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use checkrail_dataset::{Inventory, PathNormalizer};
use checkrail_findings::{Code, DirectoryScan, Encoding, Finding, Result, parent_directory};

use super::data_yaml::DataYaml;
use super::{Splits, is_image};

const VALIDATION_NAMES: [&str; 3] = ["val", "valid", "validation"];

#[derive(Default)]
pub struct DeclaredImages {
    pub splits_by_image: HashMap<PathBuf, Splits>,
    /// The directories that entries name as a whole.
    pub directories: Vec<(PathBuf, Splits)>,
}

fn path_exists(path: &Path) -> bool {
    Path::new(".").join(path).exists()
}

/// Returns the one of `paths` that exists. If they are different files, which is meant is ambiguous.
fn choose_existing(yaml: &DataYaml, field: &str, paths: [PathBuf; 2]) -> Result<Option<PathBuf>> {
    match paths.clone().map(|path| Path::new(".").join(path).canonicalize().ok()) {
        [Some(first), Some(second)] if first != second => {
            let message = format!("`{field}` could mean {} or {}", first.display(), second.display());
            Err(Finding::error(Code::UnreadableSplit, message).file(&yaml.path).hint("write an absolute path there"))
        }
        _ => Ok(paths.into_iter().find(|path| path_exists(path))),
    }
}

/// Returns the directory that the entries of `yaml` are relative to.
pub fn find_base_directory(yaml: &DataYaml) -> Result<PathBuf> {
    let directory = parent_directory(&yaml.path);
    let (Some(base), Some((_, entry))) = (&yaml.base, yaml.entries.first()) else { return Ok(directory.into()) };
    let contains_entry =
        |base: &PathBuf| [entry, entry.trim_start_matches("../")].iter().any(|entry| path_exists(&base.join(entry)));
    // Ultralytics resolves `path` from the working directory, and else from its `datasets` directory.
    let bases = [base.into(), directory.join(base)];
    if bases.iter().all(contains_entry) && Path::new(entry).is_relative() {
        choose_existing(yaml, &format!("path: {base}"), bases.clone())?;
    }
    let fallbacks = ["datasets", "..", "../datasets"].map(|parent| directory.join(parent).join(base));
    Ok(bases.into_iter().rev().chain(fallbacks).find(contains_entry).unwrap_or(directory.into()))
}

/// Returns the longest suffix of `path` that exists under `base`. A bare `images` or file name could be any split's.
fn find_by_suffix(base: &Path, path: &Path) -> Option<PathBuf> {
    let names: Vec<_> = path.components().filter(|component| matches!(component, Component::Normal(_))).collect();
    let is_distinctive = !Splits::from_path(path.file_name()?.as_ref()).is_empty() && !is_image(path);
    let lengths = (if is_distinctive { 1 } else { 2 }..=names.len().min(8)).rev();
    lengths.map(|length| base.join(PathBuf::from_iter(&names[names.len() - length..]))).find(|path| path_exists(path))
}

/// Returns the path that `entry` means, with a finding if that is not the path as written.
fn resolve_entry(yaml: &DataYaml, base: &Path, entry: &str, inventory: &mut Inventory) -> Result<Option<PathBuf>> {
    // Roboflow writes `../train/images` for a directory beside the file.
    let paths = [entry, entry.strip_prefix("../").unwrap_or(entry)].map(|entry| base.join(entry));
    if let Some(path) = choose_existing(yaml, entry, paths)? {
        return Ok(Some(path));
    }
    let rename = |name: &str| {
        let parts = entry.split('/').map(|part| if VALIDATION_NAMES.contains(&part) { name } else { part });
        Vec::from_iter(parts).join("/")
    };
    let mut variants = [entry.into()].into_iter().chain(VALIDATION_NAMES.map(rename));
    let existing_path = variants.find_map(|variant: String| find_by_suffix(base, variant.as_ref()));
    let existing_path = existing_path.or_else(|| path_exists(entry.as_ref()).then(|| entry.into()));
    if let Some(path) = &existing_path {
        let finding =
            Finding::repaired(Code::Splits, format!("`{entry}` does not exist, so {} is used", path.display()));
        inventory.add_finding(finding.file(&yaml.path).hint("correct the path"));
    }
    Ok(existing_path)
}

struct ImageCollector<'a> {
    path_normalizer: &'a PathNormalizer,
    encoding: Encoding,
    inventory: &'a mut Inventory,
    declared: &'a mut DeclaredImages,
}

impl ImageCollector<'_> {
    fn add_image(&mut self, path: PathBuf, splits: Splits) {
        *self.declared.splits_by_image.entry(path).or_default() |= splits;
    }

    /// Returns the number of lines that name an image, whether or not it exists.
    fn add_list(&mut self, list: &Path, base: &Path, splits: Splits) -> Result<usize> {
        let text = self.encoding.read_file(list)?;
        self.inventory.use_file(list);
        let lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let mut line_count = 0;
        for (line, number) in lines {
            let name = PathBuf::from(line.trim_matches('"').replace('\\', "/"));
            let existing_path = [parent_directory(list), base, Path::new("")]
                .iter()
                .map(|directory| directory.join(&name))
                .find(|path| path.is_file());
            match existing_path.or_else(|| find_by_suffix(base, &name)).filter(|path| is_image(path)) {
                Some(path) => self.add_image(self.path_normalizer.normalize_path(&path), splits),
                None => {
                    let finding = Finding::skipped(Code::MissingImage, format!("cannot find the image `{line}`"));
                    let finding = finding.file(list).place(format!("line {number}")).hint("correct or remove the line");
                    self.inventory.skip_samples(1, splits, [], finding);
                }
            }
            line_count += 1;
        }
        Ok(line_count)
    }

    /// Adds the images of `path`, which is an image, a list file or a directory, and returns their number.
    fn add_entry(&mut self, path: &Path, base: &Path, splits: Splits) -> Result<usize> {
        let path = self.path_normalizer.normalize_path(path);
        if is_image(&path) && path.is_file() {
            self.add_image(path, splits);
            return Ok(1);
        } else if path.is_file() {
            return self.add_list(&path, base, splits);
        }
        let scan = DirectoryScan::recursive(&path);
        for finding in scan.errors {
            // An unreadable directory hides an unknown number of images.
            match is_image(finding.file.as_ref()) {
                true => self.inventory.skip_samples(1, splits, [], finding),
                false if Path::new(&finding.file).is_dir() => return Err(finding),
                false => {}
            }
        }
        let images: Vec<PathBuf> = scan.files.into_iter().filter(|file| is_image(file)).collect();
        let image_count = images.len();
        images.into_iter().for_each(|image| self.add_image(image, splits));
        self.declared.directories.push((path, splits));
        Ok(image_count)
    }
}

/// Adds the images of `yaml` to `declared`. A train or val entry without images fails its split; Ultralytics does not
/// need a test split to exist, and Roboflow names one that often does not.
pub fn collect_images(
    yaml: &DataYaml,
    path_normalizer: &PathNormalizer,
    encoding: Encoding,
    inventory: &mut Inventory,
    declared: &mut DeclaredImages,
) -> Result<()> {
    let base = find_base_directory(yaml)?;
    inventory.use_file(&yaml.path);
    let mut collector = ImageCollector { path_normalizer, encoding, inventory, declared };
    for (splits, entry) in &yaml.entries {
        let report = |problem: &str| {
            let message = format!("the {} split is `{entry}`, which {problem}", splits.join_names());
            Finding::error(Code::UnreadableSplit, message)
                .file(&yaml.path)
                .hint("correct that path, or the field `path`")
        };
        let added = resolve_entry(yaml, &base, entry, collector.inventory)?
            .map(|path| collector.add_entry(&path, &base, *splits));
        let finding = match added {
            Some(Ok(1..)) => continue,
            Some(Ok(0)) => report("holds no images"),
            Some(Err(finding)) => finding,
            None => {
                report(&format!("is not in {}", Path::new(".").join(&base).components().collect::<PathBuf>().display()))
            }
        };
        match *splits {
            Splits::TEST => collector.inventory.add_finding(finding.with_level(checkrail_findings::Level::Note)),
            _ => collector.inventory.fail_split(*splits, finding),
        }
    }
    Ok(())
}

/// Returns the directory where Ultralytics looks for the labels of the images in `directory`: its last `images` becomes
/// `labels`.
pub fn get_label_directory(directory: &Path) -> PathBuf {
    match directory.ancestors().find(|ancestor| ancestor.file_name().is_some_and(|name| name == "images")) {
        Some(images) => {
            let below = directory.strip_prefix(images).unwrap_or(Path::new(""));
            images.with_file_name("labels").join(below).components().as_path().into()
        }
        None => directory.into(),
    }
}
