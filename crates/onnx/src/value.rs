//! Operators as methods of a graph's values.

use crate::{Attribute, ElementType, Operand, Value};

impl Value<'_> {
    /// Adds a node of `operator`, whose inputs are this value and then `others`.
    pub fn apply_with_attributes(
        self,
        operator: &str,
        others: &[&dyn Operand],
        attributes: Vec<(&str, Attribute)>,
    ) -> Self {
        let [output] = self.graph.add_node(operator, &[&[&self as &dyn Operand], others].concat(), attributes);
        output
    }

    pub fn apply(self, operator: &str, others: &[&dyn Operand]) -> Self {
        self.apply_with_attributes(operator, others, Vec::new())
    }

    pub fn cast(self, element_type: ElementType) -> Self {
        self.apply_with_attributes("Cast", &[], vec![("to", Attribute::Int(element_type as i64))])
    }

    pub fn max(self, other: impl Operand) -> Self {
        self.apply("Max", &[&other])
    }

    pub fn min(self, other: impl Operand) -> Self {
        self.apply("Min", &[&other])
    }

    pub fn reshape(self, shape: impl Operand) -> Self {
        self.apply_with_attributes("Reshape", &[&shape], vec![("allowzero", Attribute::Int(1))])
    }

    /// Keeps axis 0, and reshapes the others to `lengths`, which must not be 0. One may be -1, and is then inferred.
    pub fn reshape_keeping_batch(self, lengths: &[i64]) -> Self {
        self.apply("Reshape", &[&[&[0], lengths].concat()])
    }

    pub fn unsqueeze<const N: usize>(self, axes: [i64; N]) -> Self {
        self.apply("Unsqueeze", &[&axes])
    }

    pub fn transpose<const N: usize>(self, order: [i64; N]) -> Self {
        self.apply_with_attributes("Transpose", &[], vec![("perm", Attribute::Ints(order.into()))])
    }

    pub fn gather(self, axis: i64, indices: impl Operand) -> Self {
        self.apply_with_attributes("Gather", &[&indices], vec![("axis", Attribute::Int(axis))])
    }

    pub fn slice(self, axis: i64, range: std::ops::Range<usize>) -> Self {
        self.apply("Slice", &[&[range.start as i64], &[range.end as i64], &[axis]])
    }

    /// Broadcasts this 4-D value to the length that `like` has on axis 0.
    pub fn expand_batch(self, like: Self) -> Self {
        let ones = self.graph.constant(ElementType::I64, &[3], &[1_i64; 3]);
        self.apply("Expand", &[&self.graph.concat([like.dims([0_i64]), ones], 0)])
    }

    /// 1 where this value exceeds `other`, and otherwise 0, in f32.
    pub fn indicate_greater(self, other: impl Operand) -> Self {
        self.apply("Greater", &[&other]).cast(ElementType::F32)
    }

    /// The lengths of `axes`: a scalar for one axis, or a vector for a list.
    pub fn dims(self, axes: impl Operand) -> Self {
        self.apply("Shape", &[]).gather(0, axes)
    }

    /// The integers `0..self`.
    pub fn range(self) -> Self {
        let [range] = self.graph.add_node("Range", &[&0_i64, &self, &1_i64], Vec::new());
        range
    }

    /// The indices of the non-zero elements, as one vector for each axis.
    pub fn non_zero<const N: usize>(self) -> [Self; N] {
        let indices = self.apply("NonZero", &[]);
        std::array::from_fn(|axis| indices.gather(0, axis as i64))
    }

    /// The indices of the `k` highest elements of a vector, or of all if it is shorter, in descending order.
    pub fn top_k_indices(self, k: usize) -> Self {
        let k = self.dims([0_i64]).min(i64::try_from(k).unwrap_or(i64::MAX));
        let [_, indices] = self.graph.add_node("TopK", &[&self, &k], Vec::new());
        indices
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Operand> std::ops::$operator<T> for Value<'_> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.apply(stringify!($operator), &[&other])
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
