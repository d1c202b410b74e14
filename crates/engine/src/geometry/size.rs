//! A width and a height.

/// The extent of an image, a feature map or a box. As an array, and so in files, it is `[width, height]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(from = "[T; 2]", into = "[T; 2]", bound(serialize = "T: Clone + serde::Serialize"))]
pub struct Size<T = usize> {
    pub width: T,
    pub height: T,
}

impl<T: Copy> Size<T> {
    pub const fn new(width: T, height: T) -> Self {
        Self { width, height }
    }

    pub const fn square(side: T) -> Self {
        Self::new(side, side)
    }

    /// Swaps the width and the height.
    pub const fn transpose(self) -> Self {
        Self::new(self.height, self.width)
    }

    /// Applies `function` to the width, and then to the height.
    pub fn map<U>(self, mut function: impl FnMut(T) -> U) -> Size<U> {
        Size { width: function(self.width), height: function(self.height) }
    }

    /// Applies `function` to the two widths, and then to the two heights.
    pub fn zip_with<U, V>(self, other: Size<U>, mut function: impl FnMut(T, U) -> V) -> Size<V> {
        Size { width: function(self.width, other.width), height: function(self.height, other.height) }
    }

    pub fn area(self) -> T
    where
        T: std::ops::Mul<Output = T>,
    {
        self.width * self.height
    }
}

impl Size {
    pub fn to_f32(self) -> Size<f32> {
        self.map(|side| side as f32)
    }

    pub fn shorter_side(self) -> usize {
        self.width.min(self.height)
    }

    pub fn longer_side(self) -> usize {
        self.width.max(self.height)
    }
}

impl<T> From<[T; 2]> for Size<T> {
    fn from([width, height]: [T; 2]) -> Self {
        Self { width, height }
    }
}

impl<T> From<Size<T>> for [T; 2] {
    fn from(size: Size<T>) -> Self {
        [size.width, size.height]
    }
}

/// As in `640x480`.
impl<T: std::fmt::Display> std::fmt::Display for Size<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}x{}", self.width, self.height)
    }
}
