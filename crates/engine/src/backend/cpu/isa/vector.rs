//! The vector operations that kernels use, and loops over the vectors of a row.

use half::bf16;
use pulp::Simd;

use super::bf16::widen;
use crate::backend::cpu::operands::QuantizedGemm;
use crate::tensor::Element;

/// The lanes of the widest vector.
const MAX_LANES: usize = 16;

pub type Vector<I> = <<I as Isa>::Simd as Simd>::f32s;

/// Vector operations of one instruction set and activation dtype. Loads read up to one vector from the front of a slice
/// and pad with zeros; stores write as many lanes as fit. Methods are fast only when inlined into
/// [`vectorize`](Isa::vectorize).
pub trait Isa: Copy + Send + Sync + 'static {
    type Simd: Simd;
    /// The storage type of activations.
    type Elem: Element + Into<f32>;
    const LANES: usize = Self::Simd::F32_LANES;
    const ELEMENTS_PER_WORD: usize = 4 / size_of::<Self::Elem>();
    /// The width of the GEMM register tile, in vectors: its six rows of accumulators must leave registers for the
    /// operands.
    const TILE_VECTORS: usize = if Self::Simd::REGISTER_COUNT >= 32 { 4 } else { 2 };

    fn simd(self) -> Self::Simd;

    /// Runs `kernel`, an `#[inline(always)]` closure, compiled for this instruction set.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Returns `accumulators + lhs * rhs`, word by word.
    fn dot_accumulate(self, accumulators: Vector<Self>, lhs: Vector<Self>, rhs: Vector<Self>) -> Vector<Self>;

    /// The int16 GEMM that replaces `dot_accumulate` for large operands, if this variant has one.
    fn quantized_gemm(self) -> Option<QuantizedGemm> {
        None
    }

    fn load(self, source: &[Self::Elem]) -> Vector<Self>;

    fn store(self, destination: &mut [Self::Elem], values: Vector<Self>);

    /// Loads words whose first element comes from `first` and whose second element, for bf16, comes from `second`.
    fn load_interleaved(self, first: &[Self::Elem], second: &[Self::Elem]) -> Vector<Self>;

    #[inline(always)]
    fn load_f32(self, source: &[f32]) -> Vector<Self> {
        // `get` is avoided because its `Option` can leave a null check in an inner loop.
        match source.len() >= Self::LANES {
            true => bytemuck::pod_read_unaligned(bytemuck::cast_slice(&source[..Self::LANES])),
            false => self.simd().partial_load_f32s(source),
        }
    }

    #[inline(always)]
    fn store_f32(self, destination: &mut [f32], values: Vector<Self>) {
        match destination.len() >= Self::LANES {
            true => destination[..Self::LANES].copy_from_slice(bytemuck::cast_slice(&[values])),
            false => self.simd().partial_store_f32s(destination, values),
        }
    }

    /// Loads the first `width` values of `source` into `N` vectors.
    #[inline(always)]
    fn load_group<const N: usize>(self, source: &[Self::Elem], width: usize) -> [Vector<Self>; N] {
        let source = &source[..width];
        let mut group = [self.splat(0.0); N];
        for (index, values) in group.iter_mut().enumerate() {
            *values = self.load(&source[index * Self::LANES..]);
        }
        group
    }

    #[inline(always)]
    fn load_group_f32<const N: usize>(self, source: &[f32], width: usize) -> [Vector<Self>; N] {
        let source = &source[..width];
        let mut group = [self.splat(0.0); N];
        for (index, values) in group.iter_mut().enumerate() {
            *values = self.load_f32(&source[index * Self::LANES..]);
        }
        group
    }

    /// [`load_group`](Self::load_group) from bf16, whatever the activation dtype.
    #[inline(always)]
    fn load_group_bf16<const N: usize>(self, source: &[bf16], width: usize) -> [Vector<Self>; N] {
        let source = &source[..width];
        let mut group = [self.splat(0.0); N];
        for (index, values) in group.iter_mut().enumerate() {
            let source = &source[index * Self::LANES..];
            let mut lanes = [0.0; MAX_LANES];
            // The constant length of the first case lets the compiler convert a whole vector.
            match source.len() >= Self::LANES {
                true => (0..Self::LANES).for_each(|lane| lanes[lane] = widen(source[lane])),
                false => lanes.iter_mut().zip(source).for_each(|(lane, &value)| *lane = widen(value)),
            }
            *values = self.load_f32(&lanes);
        }
        group
    }

    /// Rounds `values` to the nearest bf16, with ties away from zero. `destination` must hold a whole vector.
    #[inline(always)]
    fn store_bf16(self, destination: &mut [bf16], values: Vector<Self>) {
        let simd = self.simd();
        let bits = [simd.add_u32s(simd.transmute_u32s_f32s(values), simd.splat_u32s(1 << 15))];
        let bits: &[u32] = bytemuck::cast_slice(&bits);
        let mut rounded = [bf16::ZERO; MAX_LANES];
        (0..Self::LANES).for_each(|lane| rounded[lane] = bf16::from_bits((bits[lane] >> 16) as u16));
        destination[..Self::LANES].copy_from_slice(&rounded[..Self::LANES]);
    }

    #[inline(always)]
    fn store_group<const N: usize>(self, destination: &mut [Self::Elem], group: [Vector<Self>; N]) {
        for (index, values) in group.into_iter().enumerate() {
            self.store(&mut destination[index * Self::LANES..], values);
        }
    }

    #[inline(always)]
    fn store_group_f32<const N: usize>(self, destination: &mut [f32], group: [Vector<Self>; N]) {
        for (index, values) in group.into_iter().enumerate() {
            self.store_f32(&mut destination[index * Self::LANES..], values);
        }
    }

    /// Returns `accumulators + lhs * rhs`, vector by vector.
    #[inline(always)]
    fn mul_add_group<const N: usize>(
        self,
        lhs: [Vector<Self>; N],
        rhs: [Vector<Self>; N],
        mut accumulators: [Vector<Self>; N],
    ) -> [Vector<Self>; N] {
        for index in 0..N {
            accumulators[index] = self.mul_add(lhs[index], rhs[index], accumulators[index]);
        }
        accumulators
    }

    #[inline(always)]
    fn add_group<const N: usize>(self, mut lhs: [Vector<Self>; N], rhs: [Vector<Self>; N]) -> [Vector<Self>; N] {
        for index in 0..N {
            lhs[index] = self.add(lhs[index], rhs[index]);
        }
        lhs
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        self.simd().splat_f32s(value)
    }

    #[inline(always)]
    fn add(self, lhs: Vector<Self>, rhs: Vector<Self>) -> Vector<Self> {
        self.simd().add_f32s(lhs, rhs)
    }

    #[inline(always)]
    fn sub(self, lhs: Vector<Self>, rhs: Vector<Self>) -> Vector<Self> {
        self.simd().sub_f32s(lhs, rhs)
    }

    #[inline(always)]
    fn mul(self, lhs: Vector<Self>, rhs: Vector<Self>) -> Vector<Self> {
        self.simd().mul_f32s(lhs, rhs)
    }

    #[inline(always)]
    fn mul_add(self, lhs: Vector<Self>, rhs: Vector<Self>, accumulators: Vector<Self>) -> Vector<Self> {
        self.simd().mul_add_e_f32s(lhs, rhs, accumulators)
    }

    /// Returns `values * factors[offset..]`, or `values` if `factors` is `None`.
    #[inline(always)]
    fn apply_scale(self, values: Vector<Self>, factors: Option<&[f32]>, offset: usize) -> Vector<Self> {
        match factors {
            Some(factors) => self.mul(values, self.load_f32(&factors[offset..])),
            None => values,
        }
    }

    /// [`apply_scale`](Self::apply_scale) for a group that holds `width` values.
    #[inline(always)]
    fn apply_scale_group<const N: usize>(
        self,
        mut group: [Vector<Self>; N],
        factors: Option<&[f32]>,
        offset: usize,
        width: usize,
    ) -> [Vector<Self>; N] {
        if let Some(factors) = factors {
            for (values, factors) in group.iter_mut().zip(self.load_group_f32::<N>(&factors[offset..], width)) {
                *values = self.mul(*values, factors);
            }
        }
        group
    }

    /// Returns zero where `mask <= 0`, and `values` elsewhere. A NaN in `mask` keeps the value, so divergence stays
    /// visible.
    #[inline(always)]
    fn mask_nonpositive(self, values: Vector<Self>, mask: Vector<Self>) -> Vector<Self> {
        let simd = self.simd();
        let zero = self.splat(0.0);
        simd.select_f32s(simd.less_than_or_equal_f32s(mask, zero), zero, values)
    }
}

/// Iterates over the offset of each vector in a row of `length` values.
#[inline(always)]
pub fn vector_offsets<I: Isa>(length: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(I::LANES)).map(|index| index * I::LANES)
}

/// Runs `$body` over a row of `$length` values in groups of `$count` vectors, which hold the `$width` values from
/// `$offset`. A group amortizes the branches and bounds checks, which would otherwise cost more than the arithmetic. A
/// body that needs many registers passes 2 as `$max_vectors`.
macro_rules! for_each_vector_group {
    ($isa:ty, $length:expr, |$offset:ident, $width:ident, $count:ident| $body:block) => {
        $crate::backend::cpu::isa::for_each_vector_group!($isa, 4, $length, |$offset, $width, $count| $body)
    };
    ($isa:ty, $max_vectors:expr, $length:expr, |$offset:ident, $width:ident, $count:ident| $body:block) => {{
        let length = $length;
        let mut $offset = 0;
        if $max_vectors >= 4 {
            $crate::backend::cpu::isa::for_each_vector_group!(@whole 4, $isa, length, $offset, $width, $count, $body);
        }
        $crate::backend::cpu::isa::for_each_vector_group!(@whole 2, $isa, length, $offset, $width, $count, $body);
        while $offset < length {
            const $count: usize = 1;
            let $width = <$isa>::LANES.min(length - $offset);
            $body
            $offset += $width;
        }
    }};
    (@whole $vectors:literal, $isa:ty, $length:ident, $offset:ident, $width:ident, $count:ident, $body:block) => {
        while $offset + $vectors * <$isa>::LANES <= $length {
            const $count: usize = $vectors;
            let $width = $vectors * <$isa>::LANES;
            $body
            $offset += $width;
        }
    };
}
pub(crate) use for_each_vector_group;
