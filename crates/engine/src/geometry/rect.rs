//! Axis-aligned rectangles.

use super::size::Size;

/// A rectangle in continuous pixels: the origin is the top left corner of the top left pixel.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable, serde::Serialize, serde::Deserialize,
)]
#[repr(C)]
#[serde(from = "[f32; 4]", into = "[f32; 4]")]
pub struct Rect {
    pub x1: f32,
    pub y1: f32,
    pub x2: f32,
    pub y2: f32,
}

/// The lower limit of an area that divides, in [`Rect::generalized_iou`].
pub(crate) const MIN_DIVISOR_AREA: f32 = 1e-7;

impl Rect {
    pub const fn new(x1: f32, y1: f32, x2: f32, y2: f32) -> Self {
        Self { x1, y1, x2, y2 }
    }

    pub fn from_center_size([x, y]: [f32; 2], Size { width, height }: Size<f32>) -> Self {
        Self::new(x - 0.5 * width, y - 0.5 * height, x + 0.5 * width, y + 0.5 * height)
    }

    /// The bounds of an ellipse with the diameters `size`, rotated by the angle of `sine` and `cosine`.
    pub fn from_rotated_ellipse(center: [f32; 2], Size { width, height }: Size<f32>, sine: f32, cosine: f32) -> Self {
        Self::from_center_size(
            center,
            Size::new((width * cosine).hypot(height * sine), (width * sine).hypot(height * cosine)),
        )
    }

    /// From `[center x, center y, width, height]`. A negative side becomes zero.
    #[inline]
    pub fn from_cxcywh([x, y, width, height]: [f32; 4]) -> Self {
        Self::from_center_size([x, y], [width, height].map(|side| side.clamp(0.0, f32::INFINITY)).into())
    }

    #[inline]
    pub fn width(&self) -> f32 {
        self.x2 - self.x1
    }

    #[inline]
    pub fn height(&self) -> f32 {
        self.y2 - self.y1
    }

    #[inline]
    pub fn area(&self) -> f32 {
        self.width() * self.height()
    }

    pub fn size(&self) -> Size<f32> {
        Size::new(self.width(), self.height())
    }

    /// Returns `[x, y]`.
    pub fn center(&self) -> [f32; 2] {
        [self.x1 + 0.5 * self.width(), self.y1 + 0.5 * self.height()]
    }

    #[inline]
    pub fn intersection_area(&self, other: &Self) -> f32 {
        let width = self.x2.min(other.x2) - self.x1.max(other.x1);
        let height = self.y2.min(other.y2) - self.y1.max(other.y1);
        width.max(0.0) * height.max(0.0)
    }

    /// Intersection over union; zero where the two do not intersect.
    #[inline]
    pub fn iou(&self, other: &Self) -> f32 {
        let intersection = self.intersection_area(other);
        if intersection > 0.0 { intersection / (self.area() + other.area() - intersection) } else { 0.0 }
    }

    /// The common part. Its width or height is negative if there is none.
    pub fn intersect(&self, other: &Self) -> Self {
        Self::new(self.x1.max(other.x1), self.y1.max(other.y1), self.x2.min(other.x2), self.y2.min(other.y2))
    }

    /// The smallest rectangle that contains both.
    #[inline]
    pub fn enclosing_rect(&self, other: &Self) -> Self {
        Self::new(self.x1.min(other.x1), self.y1.min(other.y1), self.x2.max(other.x2), self.y2.max(other.y2))
    }

    /// Generalized IoU (Rezatofighi et al. 2019), in -1..=1: the IoU, minus the fraction of the enclosing rectangle
    /// that neither covers. It is finite for rectangles without area too.
    #[inline]
    pub fn generalized_iou(&self, other: &Self) -> f32 {
        let intersection = self.intersection_area(other);
        let union = self.area() + other.area() - intersection;
        let enclosing_area = self.enclosing_rect(other).area();
        intersection / union.max(MIN_DIVISOR_AREA) - (enclosing_area - union) / enclosing_area.max(MIN_DIVISOR_AREA)
    }

    /// The intersection with an image of the given size.
    pub fn clip_to_image(&self, Size { width, height }: Size<f32>) -> Self {
        let [x1, x2] = [self.x1, self.x2].map(|x| x.max(0.0).min(width));
        let [y1, y2] = [self.y1, self.y2].map(|y| y.max(0.0).min(height));
        Self { x1, y1, x2, y2 }
    }

    pub fn scale(&self, [x, y]: [f32; 2]) -> Self {
        Self::new(self.x1 * x, self.y1 * y, self.x2 * x, self.y2 * y)
    }

    pub fn translate(&self, [x, y]: [f32; 2]) -> Self {
        Self::new(self.x1 + x, self.y1 + y, self.x2 + x, self.y2 + y)
    }

    pub fn is_finite(&self) -> bool {
        <[f32; 4]>::from(*self).iter().all(|edge| edge.is_finite())
    }
}

impl From<[f32; 4]> for Rect {
    fn from([x1, y1, x2, y2]: [f32; 4]) -> Self {
        Self { x1, y1, x2, y2 }
    }
}

impl From<Rect> for [f32; 4] {
    fn from(rect: Rect) -> Self {
        [rect.x1, rect.y1, rect.x2, rect.y2]
    }
}
