//! Anchors, in pixels of the network's input. As in torchvision, the *cell anchors* of a feature map are those of
//! location (0, 0), and every other location has a shifted copy. Anchors that cross the image boundary are kept, so
//! that an image of any shape has some.

use checkrail_engine::{Rect, Size};

/// The anchors of one feature map.
#[derive(Clone)]
pub struct AnchorGrid {
    /// The index of this grid's first anchor. Anchors are ordered by level, row, column, then cell anchor.
    first_index: usize,
    /// The size of the feature map.
    pub size: Size,
    /// The distance between locations in input pixels, as `[x, y]`.
    stride: [f32; 2],
    /// The anchors of location (0, 0).
    cell_anchors: Vec<Rect>,
}

/// The anchors of all levels.
#[derive(Clone, Default)]
pub struct Anchors {
    grids: Vec<AnchorGrid>,
    pub count: usize,
}

/// An anchor, and its indices in the outputs of a dense head.
pub struct AnchorLocation {
    pub rect: Rect,
    pub level: usize,
    pub row: usize,
    pub column: usize,
    pub cell_anchor_index: usize,
}

/// `scale` is the square root of the anchor's area, and `aspect_ratio` is its height over its width.
pub fn compute_anchor_size(scale: f32, aspect_ratio: f32) -> Size<f32> {
    Size::new(scale * aspect_ratio.sqrt().recip(), scale * aspect_ratio.sqrt())
}

/// Returns the IoU that `anchor` would have with `gt_box` if they had the same center.
pub fn compute_centered_iou(anchor: &Rect, gt_box: &Rect) -> f32 {
    Rect::from_center_size(gt_box.center(), anchor.size()).iou(gt_box)
}

impl AnchorGrid {
    fn translate_to(&self, cell_anchor: &Rect, row: usize, column: usize) -> Rect {
        cell_anchor.translate([column as f32 * self.stride[0], row as f32 * self.stride[1]])
    }

    /// Returns the `[x, y]` offset, in whole strides, that brings `cell_anchor` nearest to the center of `gt_box`.
    fn find_nearest_location(&self, cell_anchor: &Rect, gt_box: &Rect) -> [f32; 2] {
        [0, 1].map(|axis| ((gt_box.center()[axis] - cell_anchor.center()[axis]) / self.stride[axis]).round())
    }

    /// `index` counts from the first anchor of this grid.
    pub fn get_anchor(&self, index: usize) -> Rect {
        let location = index / self.cell_anchors.len();
        let cell_anchor = &self.cell_anchors[index % self.cell_anchors.len()];
        self.translate_to(cell_anchor, location / self.size.width, location % self.size.width)
    }

    pub fn count_anchors(&self) -> usize {
        self.size.area() * self.cell_anchors.len()
    }
}

impl Anchors {
    /// Adds a level whose feature map has `size`. Location (0, 0) has one anchor for each of `anchor_sizes`, centered
    /// at `first_center`. `stride` and `first_center` are `[x, y]` in input pixels.
    pub(super) fn add_level(
        &mut self,
        size: Size,
        stride: [f32; 2],
        first_center: [f32; 2],
        anchor_sizes: &[Size<f32>],
    ) {
        let cell_anchors =
            anchor_sizes.iter().map(|&anchor_size| Rect::from_center_size(first_center, anchor_size)).collect();
        let grid = AnchorGrid { first_index: self.count, size, stride, cell_anchors };
        self.count += grid.count_anchors();
        self.grids.push(grid);
    }

    pub fn grids(&self) -> &[AnchorGrid] {
        &self.grids
    }

    pub fn list_anchors(&self) -> impl Iterator<Item = Rect> {
        self.grids.iter().flat_map(|grid| (0..grid.count_anchors()).map(|index| grid.get_anchor(index)))
    }

    /// Lists the index of the first anchor of each location whose center is inside `rect`, or within one stride of the
    /// center of `rect` on an axis where it is narrower than that.
    pub fn list_locations_near(&self, rect: Rect) -> impl Iterator<Item = usize> {
        self.grids.iter().flat_map(move |grid| {
            let [columns, rows] = [0, 1].map(|axis| {
                let center = (rect.center()[axis] - grid.cell_anchors[0].center()[axis]) / grid.stride[axis];
                let radius = (0.5 * [rect.width(), rect.height()][axis] / grid.stride[axis]).max(1.0);
                let length = [grid.size.width, grid.size.height][axis];
                (center - radius).ceil() as usize..((center + radius).ceil() as usize).min(length)
            });
            let locations = rows.flat_map(move |row| columns.clone().map(move |column| row * grid.size.width + column));
            locations.map(|location| grid.first_index + location * grid.cell_anchors.len())
        })
    }

    /// Lists the anchors of location (0, 0) of every level.
    pub fn list_cell_anchors(&self) -> impl Iterator<Item = &Rect> {
        self.grids.iter().flat_map(|grid| &grid.cell_anchors)
    }

    fn list_cell_anchors_with_grid(&self) -> impl Iterator<Item = (&AnchorGrid, &Rect)> {
        self.grids.iter().flat_map(|grid| grid.cell_anchors.iter().map(move |cell_anchor| (grid, cell_anchor)))
    }

    pub fn locate_anchor(&self, index: usize) -> AnchorLocation {
        let level = self.grids.partition_point(|grid| grid.first_index <= index) - 1;
        let grid = &self.grids[level];
        let index_in_grid = index - grid.first_index;
        let location = index_in_grid / grid.cell_anchors.len();
        AnchorLocation {
            rect: grid.get_anchor(index_in_grid),
            level,
            row: location / grid.size.width,
            column: location % grid.size.width,
            cell_anchor_index: index_in_grid % grid.cell_anchors.len(),
        }
    }

    /// Returns the highest IoU of `gt_box` with any anchor, as if the grids were unbounded.
    pub fn compute_best_possible_iou(&self, gt_box: &Rect) -> f32 {
        let ious = self.list_cell_anchors_with_grid().map(|(grid, cell_anchor)| {
            let [column, row] = grid.find_nearest_location(cell_anchor, gt_box);
            cell_anchor.translate([column * grid.stride[0], row * grid.stride[1]]).iou(gt_box)
        });
        ious.fold(0.0, f32::max)
    }

    /// Returns the IoU of `gt_box` with an existing anchor, which is a tight lower bound on its highest IoU.
    pub fn compute_best_iou_lower_bound(&self, gt_box: &Rect) -> f32 {
        let cell_anchors = self.list_cell_anchors_with_grid().filter(|(grid, _)| grid.count_anchors() > 0);
        let ious = cell_anchors.map(|(grid, cell_anchor)| {
            let [column, row] = grid.find_nearest_location(cell_anchor, gt_box).map(|index| index as usize);
            grid.translate_to(cell_anchor, row.min(grid.size.height - 1), column.min(grid.size.width - 1)).iou(gt_box)
        });
        ious.fold(0.0, f32::max)
    }

    /// Counts the anchors that are entirely inside an image of `image_size`.
    pub fn count_inside(&self, image_size: Size<f32>) -> usize {
        let count_along_axis = |location_count: usize, stride: f32, start: f32, end: f32, image_side: f32| {
            let shifts = (0..location_count).map(|location| location as f32 * stride);
            shifts.filter(|shift| start + shift >= 0.0 && end + shift <= image_side).count()
        };
        let counts = self.list_cell_anchors_with_grid().map(|(grid, anchor)| {
            count_along_axis(grid.size.width, grid.stride[0], anchor.x1, anchor.x2, image_size.width)
                * count_along_axis(grid.size.height, grid.stride[1], anchor.y1, anchor.y2, image_size.height)
        });
        counts.sum()
    }

    /// Calls `visit(index, anchor)` for every anchor that overlaps `rect` and whose cell anchor passes `should_visit`.
    /// The time does not depend on the number of other anchors.
    pub fn visit_overlapping(
        &self,
        rect: &Rect,
        should_visit: impl Fn(&Rect) -> bool,
        mut visit: impl FnMut(usize, Rect),
    ) {
        let get_location_range = |min_shift: f32, max_shift: f32, stride: f32, location_count: usize| {
            (min_shift / stride).ceil() as usize..location_count.min((max_shift / stride).ceil() as usize)
        };
        for grid in &self.grids {
            let cell_anchors = grid.cell_anchors.iter().enumerate();
            for (cell_anchor_index, anchor) in cell_anchors.filter(|(_, anchor)| should_visit(anchor)) {
                let rows =
                    get_location_range(rect.y1 - anchor.y2, rect.y2 - anchor.y1, grid.stride[1], grid.size.height);
                let columns =
                    get_location_range(rect.x1 - anchor.x2, rect.x2 - anchor.x1, grid.stride[0], grid.size.width);
                for row in rows {
                    for column in columns.clone() {
                        let location = row * grid.size.width + column;
                        let index = grid.first_index + location * grid.cell_anchors.len() + cell_anchor_index;
                        visit(index, grid.translate_to(anchor, row, column));
                    }
                }
            }
        }
    }
}
