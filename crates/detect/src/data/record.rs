//! Labels as a file contains them, before validation. Every reader returns these types.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use checkrail_engine::{Rect, Size};
use checkrail_findings::{Code, Finding, normalize_name};

use super::format::Format;
use super::geometry::{Geometry, ParsedGeometry};
use super::{ImageSource, LabelFrame, Splits, is_image};

/// The location of an annotation in its file. Numbers count from 1, except an annotation id.
#[derive(Clone, Copy, Debug)]
pub enum Location {
    Object(usize),
    Line(usize),
    Annotation(i64),
    /// A record or entry, and an object in it.
    Record(usize, usize),
}

impl Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object(number) => write!(formatter, "object {number}"),
            Self::Line(number) => write!(formatter, "line {number}"),
            Self::Annotation(id) => write!(formatter, "annotation {id}"),
            Self::Record(record, object) => write!(formatter, "record {record}, object {object}"),
        }
    }
}

/// Parses a coordinate with a decimal point or comma.
pub fn parse_number(text: &str) -> Result<f32, String> {
    let text = text.trim();
    if let Some((integer_part, rest)) = text.split_once(',')
        && rest.len() == 3
        && integer_part
            .trim_start_matches('-')
            .parse::<u16>()
            .is_ok_and(|integer_part| (1..1000).contains(&integer_part))
    {
        return Err(format!("`{text}` could be {integer_part}.{rest} or {integer_part}{rest}"));
    }
    let value = text.parse().or_else(|_| text.replace(',', ".").parse()).ok().filter(|value: &f32| value.is_finite());
    value.ok_or_else(|| {
        if text.is_empty() { "a coordinate is missing".into() } else { format!("`{text}` is not a number") }
    })
}

pub fn is_true(text: &str) -> bool {
    matches!(&*text.trim().to_lowercase(), "1" | "1.0" | "true" | "yes")
}

/// Returns a class name in NFC and on one line.
pub fn clean_class_name(name: &str) -> String {
    normalize_name(&name.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// An annotation's class: a name, an id that a class list or label map resolves, or both.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClassRef {
    pub name: String,
    pub id: Option<i64>,
}

impl From<&str> for ClassRef {
    fn from(name: &str) -> Self {
        Self { name: clean_class_name(name), id: None }
    }
}

impl From<i64> for ClassRef {
    fn from(id: i64) -> Self {
        Self { name: String::new(), id: Some(id) }
    }
}

/// How training and evaluation treat an annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Object,
    /// A difficult object or a crowd: neither foreground nor background for its class.
    Ignored,
    /// Neither foreground nor background for any class.
    IgnoredRegion,
}

impl Role {
    pub fn ignored_if(is_ignored: bool) -> Self {
        if is_ignored { Self::Ignored } else { Self::Object }
    }
}

#[derive(Clone, Debug)]
pub struct RawAnnotation {
    pub class: ClassRef,
    pub geometry: Geometry,
    pub role: Role,
    pub location: Location,
}

#[derive(Clone, Copy, Debug)]
pub struct VideoFrame {
    /// Counted from 0.
    pub index: u64,
    /// The number of frames in the video, if the file declares it.
    pub frame_count: Option<u64>,
}

/// One image's labels in one file.
#[derive(Clone, Debug)]
pub struct ImageRecord {
    pub file: Arc<Path>,
    pub format: Format,
    /// The candidate names of its image, in order of priority.
    pub names: Vec<PathBuf>,
    /// The reader sets it for an image that is embedded in the label file.
    pub source: Option<ImageSource>,
    pub video_frame: Option<VideoFrame>,
    /// The image size in pixels, in formats that have a field for it. A missing value is 0.
    pub declared_size: Option<Size<f32>>,
    /// Set if the tool that wrote the file is known to apply, or to ignore, the EXIF orientation.
    pub label_frame: Option<LabelFrame>,
    pub splits: Splits,
    pub annotations: Vec<RawAnnotation>,
    /// Boxes that are labeled as background, in pixels.
    pub hard_negative_boxes: Vec<Rect>,
    /// One for each object that could not be read.
    pub object_errors: Vec<Finding>,
    /// An error that makes all of its annotations unreadable.
    pub error: Option<Box<Finding>>,
    /// The file may not be a label file. It counts as one only if an image has its name.
    pub is_tentative: bool,
}

impl ImageRecord {
    pub fn new(file: &Arc<Path>, format: Format, image_name: &str) -> Self {
        let mut record = Self {
            file: file.clone(),
            format,
            names: Vec::new(),
            source: None,
            video_frame: None,
            declared_size: None,
            label_frame: None,
            splits: Splits::NONE,
            annotations: Vec::new(),
            hard_negative_boxes: Vec::new(),
            object_errors: Vec::new(),
            error: None,
            is_tentative: false,
        };
        record.add_name(image_name);
        record
    }

    /// Returns the record of a file that labels one image. The file's stem takes priority over `declared_name`, which
    /// is stale after both files are renamed.
    pub fn for_sidecar_file(file: &Arc<Path>, format: Format, declared_name: &str) -> Self {
        let declared_path = Path::new(declared_name.trim());
        let mut sidecar_name = PathBuf::from(file.file_stem().unwrap_or_default());
        if let Some(extension) =
            declared_path.extension().filter(|_| is_image(declared_path) && !is_image(&sidecar_name))
        {
            sidecar_name.add_extension(extension);
        }
        let mut record = Self { names: vec![sidecar_name], ..Self::new(file, format, "") };
        record.add_name(declared_name);
        record
    }

    fn add_name(&mut self, name: &str) {
        let name = PathBuf::from(name.trim().replace('\\', "/"));
        if !name.as_os_str().is_empty() && !self.names.contains(&name) {
            self.names.push(name);
        }
    }

    pub fn set_declared_size(&mut self, size: Size<Option<f32>>) {
        self.declared_size = Some(size.map(|side| side.unwrap_or(0.0)));
    }

    /// Adds an object, or the reason why it cannot be read.
    pub fn add_annotation(
        &mut self,
        location: Location,
        class: impl Into<ClassRef>,
        geometry: ParsedGeometry,
        role: Role,
    ) {
        let class = class.into();
        let geometry = match &class {
            ClassRef { name, id: None } if name.is_empty() => geometry.and(Err("it has no class name".into())),
            ClassRef { name, .. } if name.contains(char::REPLACEMENT_CHARACTER) => {
                Err("its class name has U+FFFD, which indicates text that was decoded with the wrong encoding".into())
            }
            _ => geometry,
        };
        match geometry {
            Ok(geometry) => self.annotations.push(RawAnnotation { class, geometry, role, location }),
            Err(cause) => self.add_unreadable_object(location, cause),
        }
    }

    pub fn add_unreadable_object(&mut self, location: Location, cause: impl Display) {
        let finding = Finding::skipped(Code::BadObject, format!("cannot read this object: {cause}"));
        self.add_object_error(location, finding.hint("correct or remove it"));
    }

    pub fn add_object_error(&mut self, location: Location, finding: Finding) {
        self.object_errors.push(finding.file(&self.file).place(location));
    }

    /// Merges annotations that are parts of one object. `group_ids` has an entry for each annotation, all of which must
    /// be encoded as `xyxy` in pixels.
    pub fn merge_groups(&mut self, group_ids: Vec<Option<String>>) {
        let mut first_indices = HashMap::new();
        for (annotation, group_id) in std::mem::take(&mut self.annotations).into_iter().zip(group_ids) {
            let next_index = self.annotations.len();
            let index = group_id
                .map_or(next_index, |id| *first_indices.entry((annotation.class.clone(), id)).or_insert(next_index));
            let Some(first) = self.annotations.get_mut(index) else {
                self.annotations.push(annotation);
                continue;
            };
            let corners = [first.geometry.coordinates, annotation.geometry.coordinates];
            // A part that is only a box leaves the object's outline unknown.
            let parts = first.geometry.segmentation.take().zip(annotation.geometry.segmentation);
            if let Ok(union) = Geometry::from_points(corners.as_flattened()) {
                first.geometry = Geometry { segmentation: parts.map(|(first, second)| first.merge(second)), ..union };
            }
        }
    }
}

/// An image, with its labels from each file that has some.
pub struct IndexEntry {
    pub source: ImageSource,
    pub records: Vec<ImageRecord>,
    pub splits: Splits,
}

impl IndexEntry {
    pub fn list_files(&self) -> impl Iterator<Item = &Path> {
        self.records.iter().map(|record| &*record.file).chain([&*self.source.path])
    }
}
