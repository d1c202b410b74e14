//! The ids by which COCO results refer to images and classes.

use std::collections::HashMap;
use std::path::{self, Path, PathBuf};

use checkrail_findings::{Code, Finding, Result, lowercase_file_name, read_text};
use serde::Deserialize;
use serde_json::Value;

const LABELS_HINT: &str = "give --ids the COCO labels of these images";

/// An image or a category of a COCO label file.
#[derive(Deserialize)]
pub struct NamedEntry {
    pub id: Value,
    #[serde(alias = "file_name")]
    pub name: String,
}

#[derive(Deserialize)]
struct CocoLabels {
    images: Vec<NamedEntry>,
    categories: Vec<NamedEntry>,
}

/// The image ids of a COCO label file.
#[derive(Default)]
struct ImageIds {
    /// By the file name in lower case.
    by_name: HashMap<String, Vec<Value>>,
    by_path: HashMap<PathBuf, Vec<Value>>,
}

impl ImageIds {
    fn new(images: Vec<NamedEntry>) -> Self {
        let mut ids = Self::default();
        for NamedEntry { id, name } in images {
            let path = PathBuf::from(name.replace('\\', "/"));
            ids.by_name.entry(lowercase_file_name(&path)).or_default().push(id.clone());
            ids.by_path.entry(path).or_default().push(id);
        }
        ids
    }

    /// Returns the id of the only entry with the file name of `image_path`, or else of the only one whose path is a
    /// suffix of it.
    fn find_id(&self, image_path: &Path) -> Option<&Value> {
        if let [id] = &self.by_name.get(&lowercase_file_name(image_path))?[..] {
            return Some(id);
        }
        let absolute_path = path::absolute(image_path).ok()?;
        let components: Vec<_> = absolute_path.components().collect();
        let suffixes = (0..components.len()).map(|start| PathBuf::from_iter(&components[start..]));
        let mut ids = suffixes.filter_map(|suffix| self.by_path.get(&suffix)).flatten();
        ids.next().filter(|_| ids.next().is_none())
    }
}

pub struct CocoIds {
    /// `None` without a label file.
    image_ids: Option<ImageIds>,
    pub categories: Vec<NamedEntry>,
}

impl CocoIds {
    /// Reads the COCO label file at `labels_path`. Without one, an image's id is its file stem, and the ids of `classes`
    /// count from 1.
    pub fn new(classes: &[String], labels_path: Option<&Path>) -> Result<Self> {
        let Some(path) = labels_path else {
            let categories =
                classes.iter().zip(1..).map(|(name, id): (_, usize)| NamedEntry { id: id.into(), name: name.clone() });
            return Ok(Self { image_ids: None, categories: categories.collect() });
        };
        let CocoLabels { images, categories } = serde_json::from_str(&read_text(path)?).map_err(|cause| {
            Finding::error(Code::BadLabelFile, format!("cannot read this as COCO labels: {cause}"))
                .file(path)
                .hint(LABELS_HINT)
        })?;
        Ok(Self { image_ids: Some(ImageIds::new(images)), categories })
    }

    pub fn resolve_image_id(&self, image_path: &Path) -> Result<Value> {
        let stem = image_path.file_stem().unwrap_or_default().to_string_lossy();
        let Some(ids) = &self.image_ids else { return Ok(stem.parse::<u64>().map_or(stem.into(), Value::from)) };
        ids.find_id(image_path).cloned().ok_or_else(|| {
            Finding::error(Code::MissingImage, "the labels of --ids have no single entry for this image")
                .file(image_path)
                .hint("give only the images that they list")
        })
    }
}

/// Returns the error for two images with one `id`.
pub fn report_shared_id(id: &Value, [earlier_path, image_path]: [&Path; 2]) -> Finding {
    Finding::error(Code::AmbiguousImage, format!("{} would have the same id, {id}", earlier_path.display()))
        .file(image_path)
        .hint("give --ids labels that distinguish them, or handle them separately")
}
