//! The CPU back end: threaded, vectorized, and compiled for each instruction set, of which one is selected at run time.
//!
//! Each layer imports only those listed before it.
//!
//! | Module | Contents |
//! |---|---|
//! | [`runtime`] | The allocator, parallel loops and software prefetching |
//! | [`operands`] | The memory layouts of GEMM operands |
//! | [`isa`] | The vector operations of each instruction set |
//! | [`gemm`] | Packing, and the f32, bf16 and int16 GEMM |
//! | [`fusion`] | Prologues and epilogues, which fuse casts, bias, residual, ReLU and batch norm into kernels |
//! | [`kernels`] | One file or directory for each operation |
//! | this file | The [`Device`], [`Kernels`] and [`Backend`] implementations, which dispatch to the kernels |
#![allow(rustdoc::private_intra_doc_links)]

mod fusion;
mod gemm;
mod isa;
mod kernels;
mod operands;
// Only the int16 GEMM uses some of it.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports))]
mod runtime;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use isa::{F32Isa, Isa};
use kernels::{
    attention, axpby, binary, concat, conv, copy, deformable_attention, depthwise_conv, gated_layer_norm, index,
    layer_norm, layer_scale, matmul, max_pool, mlp, nms, optimizer, preprocess, reduce, resize, roi, softmax, unary,
};
use rayon::prelude::*;
pub(crate) use runtime::Allocation;
use runtime::parallel_map;

use crate::tensor::Element;
use crate::{
    AttentionArgs, AttentionInputs, AttentionOutput, Backend, BinaryOp, ComputeType, ConvGeometry, ConvWeights, DType,
    DeformableAttentionArgs, DeformableAttentionGrads, Device, Epilogue, FusedMlp, GatedLayerNormArgs,
    GatedLayerNormGrads, ImageInput, Kernels, LayerNormGrads, LayerNormParams, MatmulArgs, Normalization, ParamUpdate,
    Rect, ReduceOp, Result, RoiBatch, ScaledOperand, Shape, Size, StridedCopy, Tensor, UnaryOp, ops,
};

/// The CPU back end for one instruction set and compute type.
#[derive(Clone)]
pub struct Variant {
    /// `avx512`, `avx2`, `neon` or `scalar`.
    pub instructions: &'static str,
    pub backend: Arc<dyn Backend>,
}

/// Lists every variant that this CPU supports, fastest first. The last is scalar f32, which is always available.
pub fn variants() -> Vec<Variant> {
    fn create_variant<I: Isa>(instruction_set: &'static str, isa: I) -> Variant {
        let mlp_kernels = mlp::MlpKernels(F32Isa { simd: isa.simd(), quantizer: isa.quantized_gemm() });
        Variant { instructions: instruction_set, backend: Arc::new(Cpu { isa, instruction_set, mlp_kernels }) }
    }
    let mut variants = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use gemm::int16;
        variants.extend(isa::Avx512Bf16::detect().map(|isa| create_variant("avx512", isa)));
        if let Some(simd) = pulp::x86::V4::try_new() {
            let quantizer = int16::detect::<int16::Vnni>();
            variants.extend(quantizer.map(|_| create_variant("avx512", F32Isa { simd, quantizer })));
            variants.push(create_variant("avx512", F32Isa::new(simd)));
        }
        if let Some(simd) = pulp::x86::V3::try_new() {
            let quantizer = int16::detect::<int16::Avx2>();
            variants.extend(quantizer.map(|_| create_variant("avx2", F32Isa { simd, quantizer })));
            variants.push(create_variant("avx2", F32Isa::new(simd)));
        }
    }
    #[cfg(target_arch = "aarch64")]
    variants.extend(pulp::aarch64::Neon::try_new().map(|simd| create_variant("neon", F32Isa::new(simd))));
    variants.push(create_variant("scalar", F32Isa::new(pulp::Scalar)));
    variants
}

struct Cpu<I: Isa> {
    isa: I,
    instruction_set: &'static str,
    mlp_kernels: mlp::MlpKernels<F32Isa<I::Simd>>,
}

impl<I: Isa> Cpu<I> {
    /// The same instruction set for f32 tensors. Kernels that take it are not compiled again for bf16.
    fn f32_isa(&self) -> F32Isa<I::Simd> {
        F32Isa { simd: self.isa.simd(), quantizer: self.isa.quantized_gemm() }
    }
}

impl<I: Isa> Device for Cpu<I> {
    fn name(&self) -> String {
        format!("cpu ({}, {})", self.instruction_set, self.compute_type())
    }

    fn dtype(&self) -> DType {
        I::Elem::DTYPE
    }

    fn compute_type(&self) -> ComputeType {
        self.isa.quantized_gemm().map_or(self.dtype().into(), |_| ComputeType::Int16)
    }

    fn measure_peak_flops(&self, duration: Duration) -> Result<Option<f64>> {
        gemm::measure_peak_flops(self.isa, duration).map(Some)
    }
}

impl<I: Isa> Kernels for Cpu<I> {
    fn unary(&self, op: UnaryOp, input: &Tensor) -> Result<Tensor> {
        unary::apply(self.f32_isa(), op, input, None)
    }

    fn unary_backward(&self, op: UnaryOp, grad: &Tensor, input: &Tensor) -> Result<Tensor> {
        unary::apply(self.f32_isa(), op, input, Some(grad))
    }

    fn binary(&self, op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType) -> Result<Tensor> {
        binary::apply(self.f32_isa(), op, lhs, rhs, output_dtype)
    }

    fn reduce(&self, op: ReduceOp, input: &Tensor, axes: &[usize]) -> Result<Tensor> {
        reduce::reduce(self.f32_isa(), op, input, axes)
    }

    fn copy_strided(&self, shape: Shape, dtype: DType, copies: &[StridedCopy]) -> Result<Tensor> {
        copy::copy_strided(shape, dtype, copies)
    }

    fn index_select(&self, input: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor> {
        index::index_select(input, axis, indices)
    }

    fn index_add(&self, source: &Tensor, axis: usize, indices: &[usize], shape: Shape) -> Result<Tensor> {
        index::index_add(source, axis, indices, shape)
    }

    fn matmul(&self, args: MatmulArgs) -> Result<Tensor> {
        match [args.lhs, args.rhs].map(|operand| operand.tensor.dtype()) {
            [DType::F32, DType::F32] => matmul::matmul(self.f32_isa(), args),
            _ => matmul::matmul(self.isa, args),
        }
    }

    fn conv(&self, input: &Tensor, weights: ConvWeights, epilogue: Epilogue) -> Result<Tensor> {
        let kernel = if weights.depthwise { depthwise_conv::forward } else { conv::forward };
        kernel(self.isa, input, weights, epilogue)
    }

    fn conv_backward_data(
        &self,
        grad: &Tensor,
        weights: ConvWeights,
        input_shape: Shape,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let kernel = if weights.depthwise { depthwise_conv::backward_data } else { conv::backward_data };
        kernel(self.isa, grad, weights, input_shape, epilogue)
    }

    fn conv_backward_weight(&self, grad: &Tensor, weights: ConvWeights, input: &Tensor) -> Result<Tensor> {
        let kernel = if weights.depthwise { depthwise_conv::backward_weight } else { conv::backward_weight };
        kernel(self.isa, grad, weights, input)
    }
}

impl<I: Isa> Backend for Cpu<I> {
    fn compact(&self, input: &Tensor) -> Result<Option<Tensor>> {
        self.isa.quantized_gemm().map_or(Ok(None), |_| fusion::compact(input))
    }

    fn preprocess_images(&self, images: &[ImageInput], size: Size, normalization: &Normalization) -> Result<Tensor> {
        let rendered =
            parallel_map(images.len(), |index| images[index].render()).into_iter().collect::<Result<Vec<_>>>()?;
        preprocess::normalize_images::<I::Elem>(&rendered, size, normalization)
    }

    fn conv_backward(
        &self,
        grad: &Tensor,
        weights: ConvWeights,
        input: &Tensor,
        epilogue: Epilogue,
    ) -> Result<[Tensor; 2]> {
        let kernel = if weights.depthwise { depthwise_conv::backward } else { conv::backward };
        kernel(self.isa, grad, weights, input, epilogue)
    }

    /// Batch-norm fusion starts here: a batch norm or its input gradient is deferred to the kernel that reads it. See
    /// [`fusion`].
    fn axpby(&self, first: ScaledOperand, second: Option<ScaledOperand>, epilogue: Epilogue) -> Result<Tensor> {
        if let Some(lazy) = fusion::try_defer_batch_norm(self.isa, first, second, epilogue)? {
            return Ok(lazy);
        }
        let output = axpby::axpby(self.isa, first, second, epilogue)?;
        fusion::record_batch_norm_input(&output, first, second, epilogue);
        Ok(output)
    }

    fn fused_mlp(&self) -> Option<&dyn FusedMlp> {
        self.isa.quantized_gemm().and(Some(&self.mlp_kernels))
    }

    fn layer_scale_backward(&self, grad: Tensor, param: &Tensor, scale: &Tensor) -> Result<[Tensor; 2]> {
        layer_scale::backward(self.f32_isa(), grad, param, scale)
    }

    fn concat_channels(&self, parts: &[&Tensor]) -> Result<Tensor> {
        concat::concat_channels::<I::Elem>(parts)
    }

    fn slice_channels(&self, input: &Tensor, channels: Range<usize>, epilogue: Epilogue) -> Result<Tensor> {
        axpby::slice_channels(self.isa, input, channels, epilogue)
    }

    fn channel_sums(&self, first: &Tensor, second: &Tensor) -> Result<[Vec<f64>; 2]> {
        fusion::get_or_compute_channel_sums(self.isa, first, second)
    }

    fn softmax(&self, input: &Tensor) -> Result<Tensor> {
        softmax::forward(self.f32_isa(), input)
    }

    fn softmax_backward(&self, grad: &Tensor, output: &Tensor) -> Result<Tensor> {
        softmax::backward(self.f32_isa(), grad, output)
    }

    fn layer_norm(&self, input: &Tensor, params: LayerNormParams) -> Result<Tensor> {
        layer_norm::forward(self.f32_isa(), input, params)
    }

    fn layer_norm_backward(
        &self,
        grad: &Tensor,
        input: &Tensor,
        params: LayerNormParams,
        residual: Option<&Tensor>,
    ) -> Result<LayerNormGrads> {
        layer_norm::backward(self.f32_isa(), grad, input, params, residual)
    }

    fn gated_layer_norm(&self, input: &Tensor, args: GatedLayerNormArgs) -> Result<Tensor> {
        gated_layer_norm::forward(self.isa, input, args)
    }

    fn gated_layer_norm_backward(
        &self,
        grad: &Tensor,
        input: &Tensor,
        args: GatedLayerNormArgs,
    ) -> Result<GatedLayerNormGrads> {
        gated_layer_norm::backward(self.isa, grad, input, args)
    }

    fn attention(&self, args: AttentionArgs) -> Result<AttentionOutput> {
        match args.operands()[0].0.dtype() {
            DType::F32 => attention::forward(self.f32_isa(), args),
            dtype if dtype == I::Elem::DTYPE => attention::forward(self.isa, args),
            _ => ops::composed_attention::compose_forward(self, args),
        }
    }

    fn attention_backward(
        &self,
        grad: &Tensor,
        args: AttentionArgs,
        forward: &AttentionOutput,
    ) -> Result<AttentionInputs<Tensor>> {
        match forward.output.dtype() {
            DType::F32 => attention::backward(self.f32_isa(), grad, args, forward),
            dtype if dtype == I::Elem::DTYPE => attention::backward(self.isa, grad, args, forward),
            _ => ops::composed_attention::compose_backward(self, grad, args),
        }
    }

    fn deformable_attention(&self, args: DeformableAttentionArgs) -> Result<Tensor> {
        deformable_attention::forward(self.isa, args)
    }

    fn deformable_attention_backward(
        &self,
        grad: &Tensor,
        args: DeformableAttentionArgs,
    ) -> Result<DeformableAttentionGrads> {
        deformable_attention::backward(self.isa, grad, args)
    }

    fn max_pool(&self, input: &Tensor, geometry: ConvGeometry) -> Result<Tensor> {
        max_pool::forward(self.isa, input, geometry)
    }

    fn max_pool_backward(
        &self,
        grad: &Tensor,
        geometry: ConvGeometry,
        input: &Tensor,
        output: &Tensor,
    ) -> Result<Tensor> {
        max_pool::backward(self.isa, grad, geometry, input, output)
    }

    fn resize_nearest(&self, input: &Tensor, size: Size) -> Result<Tensor> {
        resize::resize_nearest::<I::Elem>(input, size)
    }

    fn resize_nearest_backward(&self, grad: &Tensor, input_shape: Shape, epilogue: Epilogue) -> Result<Tensor> {
        resize::resize_nearest_backward(self.isa, grad, input_shape, epilogue)
    }

    fn roi_extract(&self, feature_maps: &[&Tensor], rois: &RoiBatch) -> Result<Tensor> {
        roi::roi_extract(self.isa, feature_maps, rois)
    }

    fn roi_extract_backward(
        &self,
        grad: &Tensor,
        rois: &RoiBatch,
        map_shapes: &[Shape],
        level: usize,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        roi::roi_extract_backward(self.isa, grad, rois, map_shapes, level, epilogue)
    }

    fn batched_nms(&self, box_lists: &[Vec<Rect>], iou_threshold: f32, max_count: usize) -> Result<Vec<Vec<usize>>> {
        let isa = self.f32_isa();
        Ok(parallel_map(box_lists.len(), |index| nms::nms(isa, &box_lists[index], iou_threshold, max_count)))
    }

    fn squared_norms(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        parallel_map(tensors.len(), |index| optimizer::squared_norm(self.f32_isa(), tensors[index]))
            .into_iter()
            .collect()
    }

    fn optimizer_step(&self, updates: &mut [ParamUpdate]) -> Result<()> {
        updates.par_iter_mut().try_for_each(|param| {
            optimizer::optimizer_step(self.f32_isa(), param.weight, param.grad, param.state, param.hyperparams)
        })
    }

    fn lerp(&self, pairs: &mut [(&mut Tensor, &Tensor)], weight: f32) -> Result<()> {
        pairs.par_iter_mut().try_for_each(|(average, latest)| optimizer::lerp(average, latest, weight))
    }
}
