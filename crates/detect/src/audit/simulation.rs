//! Examples of each kind of label error, made by corrupting copies of the labels.

use checkrail_engine::{Rect, Rng, Size};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::IssueKind;
use crate::structures::{Instance, RectIndex};

/// The fraction of the labels that gets each kind of error. A score is a probability under this rate.
const ERROR_RATE: f64 = 0.05;
/// The number of random boxes that are tried for one error.
const MAX_ATTEMPT_COUNT: usize = 20;

pub(super) struct CorruptedLabels {
    pub labels: Vec<Instance>,
    /// The error of each label.
    pub errors: Vec<Option<IssueKind>>,
    pub removed_rects: Vec<Rect>,
}

/// `classes` are those that a label may be changed to.
pub(super) fn corrupt_labels(
    labels: &[Instance],
    image_size: Size<f32>,
    classes: &[usize],
    rng: &mut Rng,
) -> CorruptedLabels {
    let label_index = RectIndex::new(labels.iter().map(|label| label.rect));
    let mut corrupted = CorruptedLabels { labels: Vec::new(), errors: Vec::new(), removed_rects: Vec::new() };
    let mut add_label = |rect: Rect, class: usize, error: Option<IssueKind>| {
        corrupted.labels.push(Instance::from_ground_truth(rect, class));
        corrupted.errors.push(error);
    };
    for &Instance { rect, class, .. } in labels {
        let kind = IssueKind::ALL.get((rng.random::<f64>() / ERROR_RATE) as usize).copied();
        let [width, height] = rect.size().into();
        let mut attempts = 0..MAX_ATTEMPT_COUNT;
        let replacement = match kind {
            None => None,
            Some(IssueKind::MissingLabel) => {
                corrupted.removed_rects.push(rect);
                continue;
            }
            Some(IssueKind::WrongClass) => {
                attempts.find_map(|_| classes.choose(rng).filter(|&&other| other != class)).map(|&other| (rect, other))
            }
            Some(IssueKind::BadBox) => attempts.find_map(|_| {
                let [left, top, right, bottom] =
                    [width, height, width, height].map(|side| side * rng.random_range(-0.45..0.45));
                let moved = Rect::new(rect.x1 + left, rect.y1 + top, rect.x2 + right, rect.y2 + bottom)
                    .clip_to_image(image_size);
                (0.25..0.6).contains(&moved.iou(&rect)).then_some((moved, class))
            }),
            Some(IssueKind::SpuriousLabel) => {
                let is_clear = |placed: &Rect| {
                    label_index.find_intersecting(placed).all(|index| labels[index].rect.iou(placed) < 0.3)
                };
                let place_box = |_| {
                    let origin =
                        [image_size.width - width, image_size.height - height].map(|range| range * rng.random::<f32>());
                    Rect::new(0.0, 0.0, width, height).translate(origin)
                };
                attempts.map(place_box).find(is_clear).inspect(|&placed| add_label(placed, class, kind));
                None
            }
        };
        match replacement {
            Some((rect, class)) => add_label(rect, class, kind),
            None => add_label(rect, class, None),
        }
    }
    corrupted
}
