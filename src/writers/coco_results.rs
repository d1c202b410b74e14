//! COCO's results format, as pycocotools reads it.

use std::collections::HashMap;
use std::path::Path;

use checkrail_detect::Instance;
use checkrail_engine::Size;
use checkrail_findings::{ClassIndex, Code, Finding, Result};
use serde_json::{Value, json};

use crate::coco_ids::{CocoIds, report_shared_id};

/// Collects the detections of many images into one list of COCO results.
pub struct CocoResults {
    ids: CocoIds,
    /// By the model's class index.
    category_ids: Vec<Value>,
    results: Vec<Value>,
}

impl CocoResults {
    /// Images and the model's `classes` take their ids from the COCO label file at `labels_path`. Without one, an
    /// image's id is its file stem, and category ids count from 1.
    pub fn new(classes: &[String], labels_path: Option<&Path>) -> Result<Self> {
        let ids = CocoIds::new(classes, labels_path)?;
        let category_index =
            ClassIndex::new(&Vec::from_iter(ids.categories.iter().map(|category| category.name.clone())));
        let find_category_id = |class: &String| match category_index.find(class) {
            Some(index) => Ok(ids.categories[index].id.clone()),
            None => Err(Finding::error(Code::UnknownClass, format!("there is no category `{class}`"))
                .file(labels_path.unwrap_or(Path::new("")))
                .hint("give --ids the COCO labels of these images")),
        };
        let category_ids = classes.iter().map(find_category_id).collect::<Result<_>>()?;
        Ok(Self { ids, category_ids, results: Vec::new() })
    }

    /// Returns the id of each of `image_paths`. Fails if two would have the same id.
    pub fn resolve_image_ids<'a>(&self, image_paths: impl Iterator<Item = &'a Path>) -> Result<Vec<Value>> {
        let mut path_by_id = HashMap::new();
        let resolve_unique_id = |image_path: &'a Path| {
            let id = self.ids.resolve_image_id(image_path)?;
            match path_by_id.insert(id.to_string(), image_path) {
                Some(earlier_path) => Err(report_shared_id(&id, [earlier_path, image_path])),
                None => Ok(id),
            }
        };
        image_paths.map(resolve_unique_id).collect()
    }

    /// Adds the `detections` of one image of `image_size`. `image_id` comes from [`Self::resolve_image_ids`].
    pub fn add_detections(&mut self, image_id: &Value, detections: &[Instance], image_size: Size) {
        self.results.extend(detections.iter().map(|Instance { rect, class, score, mask }| {
            let bbox = [rect.x1, rect.y1, rect.width(), rect.height()];
            let mut result = json!({"image_id": image_id, "category_id": self.category_ids.get(*class), "bbox": bbox, "score": score});
            if let Some(mask) = mask {
                result["segmentation"] = json!(mask.to_coco_rle(image_size));
            }
            result
        }));
    }

    pub fn into_json(self) -> String {
        Value::from(self.results).to_string()
    }
}
