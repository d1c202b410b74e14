//! The objects in one image, as ground truth or as predictions.

use std::ops::{Deref, DerefMut};

use checkrail_engine::Rect;

use super::{InstanceMask, Mask};

/// One object.
#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub rect: Rect,
    /// An index into the class names, which do not include the background.
    pub class: usize,
    /// The confidence of a prediction, from 0 to 1. Ground truth has 1.
    pub score: f32,
    /// `None` for a model without a mask head, or for an object that is labeled only with a box.
    pub mask: Option<InstanceMask>,
}

impl Instance {
    pub fn new(rect: Rect, class: usize, score: f32) -> Self {
        Self { rect, class, score, mask: None }
    }

    pub fn from_ground_truth(rect: Rect, class: usize) -> Self {
        Self::new(rect, class, 1.0)
    }
}

/// The instances of one image. It dereferences to a `Vec<Instance>`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instances(Vec<Instance>);

impl Instances {
    pub fn rects(&self) -> impl Iterator<Item = Rect> + Clone {
        self.iter().map(|instance| instance.rect)
    }

    pub fn rects_mut(&mut self) -> impl Iterator<Item = &mut Rect> {
        self.iter_mut().map(|instance| &mut instance.rect)
    }

    /// Replaces each mask by the result of `transform`.
    pub(crate) fn map_masks(&mut self, transform: impl Fn(&InstanceMask) -> InstanceMask) {
        self.iter_mut().filter_map(|instance| instance.mask.as_mut()).for_each(|mask| *mask = transform(mask));
    }

    /// The sort is stable.
    pub fn sort_by_descending_score(&mut self) {
        self.sort_by(|first, second| second.score.total_cmp(&first.score));
    }
}

impl Deref for Instances {
    type Target = Vec<Instance>;

    fn deref(&self) -> &Vec<Instance> {
        &self.0
    }
}

impl DerefMut for Instances {
    fn deref_mut(&mut self) -> &mut Vec<Instance> {
        &mut self.0
    }
}

impl From<Vec<Instance>> for Instances {
    fn from(instances: Vec<Instance>) -> Self {
        Self(instances)
    }
}

impl FromIterator<Instance> for Instances {
    fn from_iter<I: IntoIterator<Item = Instance>>(instances: I) -> Self {
        Self(instances.into_iter().collect())
    }
}

impl IntoIterator for Instances {
    type Item = Instance;
    type IntoIter = std::vec::IntoIter<Instance>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Instances {
    type Item = &'a Instance;
    type IntoIter = std::slice::Iter<'a, Instance>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

/// The ground truth of one network input, in its pixels.
#[derive(Clone, Debug, Default)]
pub struct Targets {
    /// Each box has a positive area.
    pub instances: Instances,
    /// Regions that are neither foreground nor background.
    pub ignored_regions: Vec<Rect>,
    /// Boxes that are annotated as background because they resemble objects.
    pub hard_negative_boxes: Vec<Rect>,
    /// It has the size of the input. Without it, every pixel is void.
    pub semantic_mask: Option<Mask>,
}

impl Targets {
    /// Iterates over the boxes of the instances, the ignored regions and the hard negatives.
    pub fn rects_mut(&mut self) -> impl Iterator<Item = &mut Rect> {
        self.instances.rects_mut().chain(&mut self.ignored_regions).chain(&mut self.hard_negative_boxes)
    }

    /// Returns targets with one instance of class 0 for each of `rects`.
    #[cfg(test)]
    pub fn from_rects(rects: &[Rect]) -> Self {
        Self { instances: rects.iter().map(|&rect| Instance::from_ground_truth(rect, 0)).collect(), ..Self::default() }
    }
}
