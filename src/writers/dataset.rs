//! A directory with images and their labels, which `convert` and `predict --labels` write.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use checkrail_detect::data::is_image;
use checkrail_detect::structures::Annotation;
use checkrail_engine::Size;
use checkrail_findings::{Code, DirectoryScan, Finding, OutputWriter, Result, normalize_name, parent_directory};
use rayon::prelude::*;

use super::{coco, csv, cvat, label_studio, voc, yolo};

/// The name that CVAT and Datumaro give to the images without a split.
pub(super) const DEFAULT_SUBSET: &str = "default";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum LabelFormat {
    Coco,
    Yolo,
    Voc,
    Cvat,
    LabelStudio,
    Csv,
}

impl std::str::FromStr for LabelFormat {
    type Err = Finding;

    fn from_str(name: &str) -> Result<Self> {
        clap::ValueEnum::from_str(name, true).map_err(|_| {
            checkrail_config::bad_setting(
                "format",
                format!("must be coco, yolo, voc, cvat, label-studio or csv, got `{name}`"),
            )
        })
    }
}

impl LabelFormat {
    pub(crate) fn has_ignored_flag(self) -> bool {
        !matches!(self, Self::Yolo | Self::LabelStudio)
    }

    pub(crate) fn has_outlines(self) -> bool {
        !matches!(self, Self::Voc | Self::Csv)
    }
}

#[derive(Clone, Default)]
pub(crate) struct LabeledImage {
    pub stem: String,
    /// It is empty until the image is written, if its source has none.
    pub extension: String,
    pub split: Option<&'static str>,
    pub size: Size,
    pub objects: Vec<Annotation>,
    /// The score of each object, if they are predictions.
    pub scores: Option<Vec<f32>>,
}

impl LabeledImage {
    pub(super) fn get_file_name(&self) -> String {
        format!("{}.{}", self.stem, self.extension)
    }

    pub(super) fn get_subset(&self) -> &'static str {
        self.split.unwrap_or(DEFAULT_SUBSET)
    }

    /// Returns its path in the output directory, in every format but Pascal VOC.
    pub(super) fn get_relative_path(&self) -> String {
        format!("images/{}/{}", self.get_subset(), self.get_file_name())
    }
}

/// The images by the name of their split.
pub(super) type Subsets<'a> = BTreeMap<&'static str, Vec<&'a LabeledImage>>;
/// Each file's path in the output directory, and its content.
pub(super) type LabelFiles = Vec<(String, String)>;

/// Returns the key `names` of a YAML file. A JSON string is a YAML string too.
pub(super) fn format_class_yaml(classes: &[String]) -> String {
    let entries = classes.iter().enumerate().map(|(index, name)| format!("  {index}: {}\n", serde_json::json!(name)));
    format!("names:\n{}", String::from_iter(entries))
}

/// Returns the file that keeps the class order for a format that does not store it.
pub(super) fn create_class_file(classes: &[String]) -> (String, String) {
    ("classes.yaml".into(), format_class_yaml(classes))
}

pub(crate) struct DatasetWriter<'a> {
    directory: &'a Path,
    format: LabelFormat,
    classes: &'a [String],
    /// By subset and stem in lower case: the last numeric suffix that the stem has had.
    used_stems: HashMap<(Option<&'static str>, String), usize>,
    renamed_files: Vec<(PathBuf, String)>,
}

impl<'a> DatasetWriter<'a> {
    pub fn new(directory: &'a Path, format: LabelFormat, classes: &'a [String]) -> Self {
        Self { directory, format, classes, used_stems: HashMap::new(), renamed_files: Vec::new() }
    }

    /// Returns an image without labels, whose name is `file_name` unless that is taken or cannot be listed in a file.
    pub fn name_image(&mut self, file_name: &Path, split: Option<&'static str>) -> LabeledImage {
        let extension = file_name.extension().filter(|_| is_image(file_name));
        let source_stem = extension.and(file_name.file_stem()).unwrap_or(file_name.as_os_str()).to_string_lossy();
        let is_voc = self.format == LabelFormat::Voc;
        // A space ends the name in Pascal VOC's lists.
        let is_reserved = |character: char| {
            character.is_control() || "\\\"?#%\u{fffd}".contains(character) || (is_voc && character.is_whitespace())
        };
        let base_stem = source_stem.trim().trim_start_matches('.').replace(is_reserved, "_");
        let get_key = |stem: &str| (split.filter(|_| !is_voc), normalize_name(stem).to_lowercase());
        let mut stem = base_stem.clone();
        while stem.is_empty() || self.used_stems.contains_key(&get_key(&stem)) {
            let suffix = self.used_stems.entry(get_key(&base_stem)).or_insert(1);
            *suffix += 1;
            stem = format!("{base_stem}-{suffix}");
        }
        self.used_stems.insert(get_key(&stem), 1);
        self.renamed_files.extend((stem != source_stem).then(|| (file_name.into(), stem.clone())));
        LabeledImage {
            stem,
            extension: extension.unwrap_or_default().to_string_lossy().into(),
            split,
            ..LabeledImage::default()
        }
    }

    fn get_image_path(&self, image: &LabeledImage) -> PathBuf {
        self.directory.join(if self.format == LabelFormat::Voc {
            voc::get_image_path(image)
        } else {
            image.get_relative_path()
        })
    }

    fn format_labels(&self, images: &[LabeledImage]) -> LabelFiles {
        let mut subsets = Subsets::new();
        images.iter().for_each(|image| subsets.entry(image.get_subset()).or_default().push(image));
        let format_dataset = match self.format {
            LabelFormat::Coco => coco::format_dataset,
            LabelFormat::Yolo => yolo::format_dataset,
            LabelFormat::Voc => voc::format_dataset,
            LabelFormat::Cvat => cvat::format_dataset,
            LabelFormat::LabelStudio => label_studio::format_dataset,
            LabelFormat::Csv => csv::format_dataset,
        };
        format_dataset(&subsets, self.classes)
    }

    /// Fails if the directory holds a file that `writer` may not replace, or one that would mix with `images`.
    pub fn check_directory(&self, images: &[LabeledImage], writer: &OutputWriter) -> Result<()> {
        let existing_files =
            if self.directory.exists() { DirectoryScan::recursive(self.directory).files } else { Vec::new() };
        if existing_files.is_empty() {
            return Ok(());
        }
        let label_paths = self.format_labels(images).into_iter().map(|(path, _)| self.directory.join(path));
        let image_paths = images.iter().map(|image| self.get_image_path(image));
        let planned_stems: HashSet<PathBuf> =
            label_paths.chain(image_paths).map(|path| path.with_extension("")).collect();
        existing_files.iter().try_for_each(|path| match planned_stems.contains(&path.with_extension("")) {
            true => writer.check_target(path),
            false if writer.may_overwrite() => Ok(()),
            false => Err(Finding::error(
                Code::CannotWrite,
                "this file is in the output directory, and would mix with the new data set",
            )
            .file(path)
            .hint("give an empty directory, or --overwrite to write beside it")),
        })
    }

    fn write_file(&self, path: &Path, bytes: &[u8], writer: &OutputWriter) -> Result<()> {
        writer.create_directory(parent_directory(path))?;
        writer.write_file(path, bytes)
    }

    /// Writes the file of `image`, which is `bytes` in the format that `extension` names.
    pub fn write_image(
        &self,
        image: &mut LabeledImage,
        (bytes, extension): (Vec<u8>, &str),
        writer: &OutputWriter,
    ) -> Result<()> {
        if image.extension.is_empty() {
            image.extension = extension.into();
        }
        self.write_file(&self.get_image_path(image), &bytes, writer)
    }

    pub fn write_labels(
        &self,
        images: &[LabeledImage],
        writer: &OutputWriter,
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        findings.extend(self.renamed_files.iter().map(|(file_name, stem)| {
            Finding::note(
                Code::Conversion,
                format!("this name is taken or has a reserved character, so the image is written as `{stem}`"),
            )
            .file(file_name)
        }));
        let files = self.format_labels(images);
        files
            .par_iter()
            .try_for_each(|(path, content)| self.write_file(&self.directory.join(path), content.as_bytes(), writer))
    }
}
