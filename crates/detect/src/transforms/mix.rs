//! The augmentations that combine several images: mosaic (Bochkovskiy et al. 2020) and mixup (Zhang et al. 2018).

use checkrail_engine::{ImageInput, RgbImage, Rng, Size};
use checkrail_findings::Result;
use rand::RngExt;

use crate::structures::{Mask, Targets};

/// Each cell of a mosaic spans at least this fraction of its width and of its height.
const MIN_CELL_FRACTION: f32 = 0.25;
/// Both images of a mixup stay clearly visible, since the objects of both are full targets.
const MIXUP_WEIGHT_RANGE: std::ops::Range<u16> = 104..153;
const MIXUP_WEIGHT_SUM: u16 = 256;

/// The pixels of a training input, and its targets.
pub struct RenderedSample {
    pub image: RgbImage,
    pub targets: Targets,
}

impl RenderedSample {
    pub fn render((input, targets): (ImageInput, Targets)) -> Result<Self> {
        Ok(Self { image: input.render()?, targets })
    }

    /// Adds the instances and the regions of `other`.
    fn append_objects(&mut self, other: Targets) {
        self.targets.instances.extend(other.instances);
        self.targets.ignored_regions.extend(other.ignored_regions);
        self.targets.hard_negative_boxes.extend(other.hard_negative_boxes);
    }

    /// Copies `cell` to `origin` = `[x, y]`, where it must fit.
    fn paste(&mut self, mut cell: Self, origin: [usize; 2]) {
        let size = self.image.size();
        let source_pixels = cell.image.rgb.as_chunks::<3>().0;
        copy_rows(source_pixels, cell.image.width, self.image.rgb.as_chunks_mut().0, size.width, origin);
        if let Some(cell_mask) = &cell.targets.semantic_mask {
            let create_void_mask = || Mask { width: size.width, labels: vec![Mask::VOID; size.area()] };
            let mask = self.targets.semantic_mask.get_or_insert_with(create_void_mask);
            copy_rows(&cell_mask.labels, cell_mask.width, &mut mask.labels, size.width, origin);
        }
        cell.targets.rects_mut().for_each(|rect| *rect = rect.translate(origin.map(|offset| offset as f32)));
        cell.targets.instances.map_masks(|mask| mask.translate(origin.map(|offset| offset as u32)));
        self.append_objects(cell.targets);
    }

    /// Returns a 2x2 mosaic of `size`, whose cells meet at a random point. `render_cell` returns a sample of the given
    /// size for a cell index. Objects keep their scale. A side of 1 pixel has one cell.
    pub fn build_mosaic(
        size: Size,
        rng: &mut Rng,
        render_cell: impl Fn(usize, Size, &mut Rng) -> Result<Self>,
    ) -> Result<Self> {
        let [columns, rows] = [size.width, size.height].map(|side| {
            let split = (side as f32 * rng.random_range(MIN_CELL_FRACTION..1.0 - MIN_CELL_FRACTION)).ceil() as usize;
            [0..split, split..side]
        });
        let image = RgbImage { width: size.width, height: size.height, rgb: vec![0; 3 * size.area()] };
        let mut mosaic = Self { image, targets: Targets::default() };
        let cells = rows.iter().flat_map(|row| columns.iter().map(move |column| (column, row)));
        for (index, (column, row)) in cells.filter(|(column, row)| !column.is_empty() && !row.is_empty()).enumerate() {
            mosaic.paste(render_cell(index, Size::new(column.len(), row.len()), rng)?, [column.start, row.start]);
        }
        Ok(mosaic)
    }

    /// Blends in `other`, which has the same size. Mask pixels on which the two disagree become void.
    pub fn mix_up(&mut self, other: Self, rng: &mut Rng) {
        let weight = rng.random_range(MIXUP_WEIGHT_RANGE);
        for (value, &other_value) in self.image.rgb.iter_mut().zip(&other.image.rgb) {
            let sum = weight * u16::from(*value) + (MIXUP_WEIGHT_SUM - weight) * u16::from(other_value);
            *value = ((sum + MIXUP_WEIGHT_SUM / 2) / MIXUP_WEIGHT_SUM) as u8;
        }
        if let Some(mask) = &mut self.targets.semantic_mask {
            let other_labels = other.targets.semantic_mask.as_ref().map_or(&[][..], |mask| &mask.labels);
            for (index, label) in mask.labels.iter_mut().enumerate() {
                *label = if other_labels.get(index) == Some(label) { *label } else { Mask::VOID };
            }
        }
        self.append_objects(other.targets);
    }
}

fn copy_rows<T: Copy>(source: &[T], source_width: usize, target: &mut [T], target_width: usize, [x, y]: [usize; 2]) {
    for (target_row, row) in target.chunks_mut(target_width).skip(y).zip(source.chunks(source_width)) {
        target_row[x..][..row.len()].copy_from_slice(row);
    }
}
