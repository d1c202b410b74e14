//! A COCO label file for each split, in the layout that CVAT and Datumaro import.

use checkrail_detect::structures::{Annotation, CocoRle, Segmentation};
use serde::Serialize;
use serde_json::json;

use super::dataset::{LabelFiles, LabeledImage, Subsets};

#[derive(Serialize)]
#[serde(untagged)]
enum CocoSegmentation<'a> {
    Polygons(Vec<&'a [f32]>),
    Rle(CocoRle),
}

#[derive(Serialize)]
struct CocoAnnotation<'a> {
    id: usize,
    image_id: usize,
    category_id: usize,
    bbox: [f32; 4],
    area: f32,
    iscrowd: u8,
    segmentation: CocoSegmentation<'a>,
}

fn create_annotation<'a>(
    object: &'a Annotation,
    image: &LabeledImage,
    [id, image_id]: [usize; 2],
) -> CocoAnnotation<'a> {
    let Annotation { rect, class, is_ignored, segmentation } = object;
    CocoAnnotation {
        id,
        image_id,
        category_id: class + 1,
        bbox: [rect.x1, rect.y1, rect.width(), rect.height()],
        area: segmentation
            .as_ref()
            .map_or(rect.area(), |segmentation| segmentation.to_mask(image.size).count_pixels() as f32),
        iscrowd: u8::from(*is_ignored),
        segmentation: match segmentation {
            Some(Segmentation::Mask(mask)) => CocoSegmentation::Rle(mask.to_coco_rle(image.size)),
            Some(Segmentation::Polygons(polygons)) => {
                CocoSegmentation::Polygons(polygons.iter().map(|polygon| polygon.as_flattened()).collect())
            }
            None => CocoSegmentation::Polygons(Vec::new()),
        },
    }
}

/// Ids count from 1, and continue across the splits.
pub(super) fn format_dataset(subsets: &Subsets, classes: &[String]) -> LabelFiles {
    let categories =
        classes.iter().zip(1..).map(|(name, id): (_, usize)| json!({"id": id, "name": name, "supercategory": ""}));
    let categories = json!(Vec::from_iter(categories));
    let mut image_id = 0;
    let mut annotation_ids = 1..;
    let mut files = LabelFiles::new();
    for (subset, images) in subsets {
        let mut entries = Vec::new();
        let mut annotations = Vec::new();
        for image in images {
            image_id += 1;
            entries.push(json!({"id": image_id, "file_name": image.get_file_name(), "width": image.size.width, "height": image.size.height}));
            annotations.extend(
                image
                    .objects
                    .iter()
                    .zip(&mut annotation_ids)
                    .map(|(object, id)| create_annotation(object, image, [id, image_id])),
            );
        }
        let entries = json!(entries);
        let annotations = serde_json::to_string(&annotations).unwrap_or_default();
        let content = format!(
            r#"{{"info":{{}},"licenses":[],"categories":{categories},"images":{entries},"annotations":{annotations}}}"#
        );
        files.push((format!("annotations/instances_{subset}.json"), content));
    }
    files
}
