//! Resolving the DATA argument to the files to read.

use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, PathNormalizer};
use checkrail_findings::{DirectoryScan, Finding, Result, lowercase_extension, parent_directory};

use super::DatasetOptions;
use super::class_lists::{has_class_list_name, read_class_list};
use super::data_yaml::{DataYaml, find_definitions};
use super::image_files::IMAGES;
use super::yaml_images::{DeclaredImages, collect_images, find_base_directory};

pub struct DatasetScan {
    pub root: PathBuf,
    /// Everything under `root`, or else only the label file that DATA names.
    pub files: Vec<PathBuf>,
    pub is_recursive: bool,
    /// The `data.yaml` files that name the images.
    pub definitions: Vec<DataYaml>,
    /// Present if there are `definitions`.
    pub declared_images: Option<DeclaredImages>,
    pub inventory: Inventory,
}

impl DatasetScan {
    /// If `path` is a description file, such as a class list, its directory is scanned.
    pub fn new(path: &Path, options: &DatasetOptions) -> Result<Self> {
        let is_directory = path.metadata().map_err(|cause| Finding::cannot_read(path, cause))?.is_dir();
        let is_yaml = !is_directory && matches!(&*lowercase_extension(path), "yaml" | "yml");
        let yaml = is_yaml.then(|| DataYaml::read(path, options.encoding)).flatten().transpose()?;
        let is_description = lowercase_extension(path) == "data"
            || (has_class_list_name(path) && read_class_list(path, options.encoding).is_some());
        let is_recursive = is_directory || is_description;
        // The setting `images` invalidates the paths in a YAML file.
        let yaml = yaml.filter(|yaml| yaml.defines_data() && options.images.is_none());
        let directory = if is_directory { path } else { parent_directory(path) };
        let root = match &yaml {
            Some(yaml) => PathNormalizer::new(directory).normalize_path(&find_base_directory(yaml)?),
            None => directory.into(),
        };
        let scan = if is_recursive {
            DirectoryScan::recursive(&root)
        } else {
            DirectoryScan { files: vec![path.into()], ..DirectoryScan::default() }
        };
        let mut inventory = Inventory::new(IMAGES, &root);
        inventory.add_scan(&scan);
        let definitions = match yaml {
            Some(yaml) => vec![yaml],
            None if is_recursive && options.images.is_none() => find_definitions(&scan.files, options.encoding)?,
            None => Vec::new(),
        };
        let mut declared = DeclaredImages::default();
        let path_normalizer = PathNormalizer::new(&root);
        for yaml in &definitions {
            collect_images(yaml, &path_normalizer, options.encoding, &mut inventory, &mut declared)?;
        }
        let declared = (!definitions.is_empty()).then_some(declared);
        Ok(Self { root, files: scan.files, is_recursive, definitions, declared_images: declared, inventory })
    }
}
