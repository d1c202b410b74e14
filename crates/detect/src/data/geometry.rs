//! An annotation's box and outline as a label file contains them, before validation.

use checkrail_engine::{Rect, Size};

use super::{BoxFormat, BoxUnits};
use crate::structures::polygon::compute_vertex_bounds;
use crate::structures::rle::MAX_MASK_SIDE;
use crate::structures::{InstanceMask, Polygon, rasterize_polygons};

/// A polygon with this many vertices has 99.7% of its ellipse's area.
const ELLIPSE_VERTEX_COUNT: u8 = 48;

/// How a box's four coordinates are interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BoxEncoding {
    pub format: BoxFormat,
    pub units: BoxUnits,
}

impl BoxEncoding {
    pub const XYXY_PIXELS: Self = Self::in_pixels(BoxFormat::Xyxy);

    pub const fn in_pixels(format: BoxFormat) -> Self {
        Self { format, units: BoxUnits::Pixels }
    }

    pub const fn normalized(format: BoxFormat) -> Self {
        Self { format, units: BoxUnits::Normalized }
    }

    /// Returns the box in pixels of an image of `size`. Its corners may be in any order.
    pub fn to_rect(self, coordinates @ [x, y, width, height]: [f32; 4], size: Size<f32>) -> Rect {
        let rect = match self.format {
            BoxFormat::Xyxy => Rect::from(coordinates),
            BoxFormat::Xywh => Rect::new(x, y, x + width, y + height),
            BoxFormat::Cxcywh => Rect::from_center_size([x, y], Size::new(width, height)),
        };
        if self.units == BoxUnits::Normalized { rect.scale(size.into()) } else { rect }
    }
}

/// What an annotation has that a box and a mask cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Shape {
    #[strum(serialize = "a rotation angle")]
    Rotated,
    #[strum(serialize = "keypoints")]
    Keypoints,
}

/// An object's outline, as the file contains it.
#[derive(Clone, Debug)]
pub enum RawSegmentation {
    /// In the units of the object's box.
    Polygons(Vec<Polygon>),
    Mask {
        mask: InstanceMask,
        /// The size of the image that the mask refers to, if the mask records it.
        image_size: Option<Size>,
    },
    /// The reason why it cannot be read.
    Unreadable(String),
}

impl RawSegmentation {
    pub fn from_decoded_mask(mask: Result<InstanceMask, String>, image_size: Option<Size>) -> Self {
        mask.map_or_else(Self::Unreadable, |mask| Self::Mask { mask, image_size })
    }

    /// Returns the union of two parts of an object, which are in pixels.
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Polygons(first), Self::Polygons(second)) => Self::Polygons([first, second].concat()),
            (unreadable @ Self::Unreadable(_), _) | (_, unreadable @ Self::Unreadable(_)) => unreadable,
            (Self::Mask { mask, .. }, Self::Mask { mask: other, .. }) => {
                Self::Mask { mask: mask.union(&other), image_size: None }
            }
            (Self::Mask { mask, .. }, Self::Polygons(polygons))
            | (Self::Polygons(polygons), Self::Mask { mask, .. }) => {
                let clamp = |vertex: [f32; 2]| vertex.map(|coordinate| coordinate.clamp(0.0, MAX_MASK_SIDE as f32));
                Self::Mask {
                    mask: mask.union(&rasterize_polygons(&polygons, Size::square(MAX_MASK_SIDE), clamp)),
                    image_size: None,
                }
            }
        }
    }
}

/// An annotation's box and outline, as the file contains them.
#[derive(Clone, Debug)]
pub struct Geometry {
    pub coordinates: [f32; 4],
    pub encoding: BoxEncoding,
    pub shape: Option<Shape>,
    pub segmentation: Option<RawSegmentation>,
}

/// The error is the reason why the geometry cannot be read.
pub type ParsedGeometry = Result<Geometry, String>;

impl Geometry {
    fn new(coordinates: [f32; 4], encoding: BoxEncoding) -> Self {
        Self { coordinates, encoding, shape: None, segmentation: None }
    }

    pub fn from_coordinates(coordinates: [Result<f32, String>; 4], encoding: BoxEncoding) -> ParsedGeometry {
        let [first, second, third, fourth] = coordinates;
        Ok(Self::new([first?, second?, third?, fourth?], encoding))
    }

    pub fn from_slice(coordinates: &[f32], encoding: BoxEncoding) -> ParsedGeometry {
        let coordinates =
            coordinates.try_into().map_err(|_| format!("its box has {} numbers, not 4", coordinates.len()))?;
        Ok(Self::new(coordinates, encoding))
    }

    /// Returns the box around points given as `x, y, x, y, ...` in pixels, without an outline.
    pub fn from_points(coordinates: &[f32]) -> ParsedGeometry {
        let (points @ [_, _, ..], []) = coordinates.as_chunks::<2>() else {
            return Err("its outline is not a list of two or more points".into());
        };
        Ok(Self::new(compute_vertex_bounds(points).unwrap_or_default().into(), BoxEncoding::XYXY_PIXELS))
    }

    /// [`from_points`](Self::from_points) with the points as the outline. Two points are the corners of a box.
    pub fn from_polygon(coordinates: &[f32]) -> ParsedGeometry {
        let vertices = coordinates.as_chunks().0;
        let segmentation = (vertices.len() > 2).then(|| RawSegmentation::Polygons(vec![vertices.into()]));
        Ok(Self { segmentation, ..Self::from_points(coordinates)? })
    }

    /// Returns the box around `mask`, in pixels. `image_size` is as in [`RawSegmentation::Mask`].
    pub fn from_mask(mask: InstanceMask, image_size: Option<Size>) -> ParsedGeometry {
        let bounds = mask.compute_bounds().ok_or("its mask is empty")?;
        Ok(Self::new(bounds.into(), BoxEncoding::XYXY_PIXELS)
            .with_segmentation(RawSegmentation::Mask { mask, image_size }))
    }

    /// Returns an ellipse that is rotated clockwise by `degrees`. Lengths are in pixels.
    pub fn from_ellipse(center: [f32; 2], [radius_x, radius_y]: [f32; 2], degrees: f32) -> Self {
        let (sine, cosine) = degrees.to_radians().sin_cos();
        let compute_vertex = |index: u8| {
            let (y, x) = (std::f32::consts::TAU * f32::from(index) / f32::from(ELLIPSE_VERTEX_COUNT)).sin_cos();
            let [x, y] = [radius_x * x, radius_y * y];
            [center[0] + cosine * x - sine * y, center[1] + sine * x + cosine * y]
        };
        let bounds = Rect::from_rotated_ellipse(center, Size::new(2.0 * radius_x, 2.0 * radius_y), sine, cosine);
        let polygon = (0..ELLIPSE_VERTEX_COUNT).map(compute_vertex).collect();
        Self::new(bounds.into(), BoxEncoding::XYXY_PIXELS).with_segmentation(RawSegmentation::Polygons(vec![polygon]))
    }

    /// Returns the box around this one, which is in pixels, after a rotation by `degrees` about its center.
    pub fn rotate(self, degrees: f32) -> Self {
        if degrees % 360.0 == 0.0 {
            return self;
        }
        let rect = self.encoding.to_rect(self.coordinates, Size::square(1.0));
        let [sine, cosine] = <[f32; 2]>::from(degrees.to_radians().sin_cos()).map(f32::abs);
        let width = rect.width() * cosine + rect.height() * sine;
        let height = rect.width() * sine + rect.height() * cosine;
        let bounds = Rect::from_center_size(rect.center(), Size::new(width, height));
        Self::new(bounds.into(), BoxEncoding::XYXY_PIXELS).with_shape(Shape::Rotated)
    }

    /// Scales a box that is encoded as `xyxy`, and its polygons, by `factors` = `[x, y]`.
    pub fn scale(mut self, factors: [f32; 2]) -> Self {
        if let Some(RawSegmentation::Polygons(polygons)) = &mut self.segmentation {
            polygons.iter_mut().flatten().for_each(|vertex| *vertex = [0, 1].map(|axis| vertex[axis] * factors[axis]));
        }
        Self { coordinates: Rect::from(self.coordinates).scale(factors).into(), ..self }
    }

    pub fn with_segmentation(self, segmentation: RawSegmentation) -> Self {
        Self { segmentation: Some(segmentation), ..self }
    }

    pub fn with_shape(self, shape: Shape) -> Self {
        Self { shape: Some(shape), ..self }
    }

    pub fn with_units(self, units: BoxUnits) -> Self {
        Self { encoding: BoxEncoding { units, ..self.encoding }, ..self }
    }
}
