//! The CUDA back end. NVIDIA's libraries are loaded when a GPU is opened, so building it needs no CUDA toolkit.

mod compatibility;
mod compile;
mod cublas;
mod cudnn;
mod device;
mod ffi;
mod launch;
mod libraries;
mod library_op;
mod memory_pool;
mod nccl;
mod nvrtc;
mod open;
mod ops;
mod queue;
mod self_test;

use std::ops::Range;
use std::time::Duration;

pub use compile::KernelBuild;
pub use launch::Cuda;
pub use open::{compile_kernels, device_count, open};

use crate::*;

/// Implements each trait method by calling the function of the same name in a module of [`ops`].
macro_rules! delegate {
    ($(fn $module:ident::$name:ident($($parameter:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($parameter: $kind),*) -> Result<$output> {
            self::ops::$module::$name(self, $($parameter),*)
        }
    )*};
}

impl Device for Cuda {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn measure_peak_flops(&self, duration: Duration) -> Result<Option<f64>> {
        self_test::measure_peak_flops(self, duration).map(Some)
    }

    fn get_memory_info(&self) -> Result<Option<DeviceMemoryInfo>> {
        self.device.get_memory_info().map(Some)
    }

    fn create_communicator(&self, host: &dyn HostCommunicator) -> Result<Option<Box<dyn DeviceCommunicator + '_>>> {
        Ok(Some(Box::new(nccl::Nccl::new(self, host)?)))
    }

    fn flush_queue(&self) -> Result<()> {
        self.device.stream_state()?.queue.flush()
    }

    fn prefetch_image(&self, image: &ImageInput) -> Result<()> {
        ops::preprocess::prefetch_image(self, image).map(drop)
    }
}

impl Kernels for Cuda {
    delegate! {
        fn elementwise::unary(op: UnaryOp, input: &Tensor) -> Tensor;
        fn elementwise::unary_backward(op: UnaryOp, grad: &Tensor, input: &Tensor) -> Tensor;
        fn elementwise::binary(op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType) -> Tensor;
        fn reduce::reduce(op: ReduceOp, input: &Tensor, axes: &[usize]) -> Tensor;
        fn shape::copy_strided(shape: Shape, dtype: DType, copies: &[StridedCopy]) -> Tensor;
        fn index::index_select(input: &Tensor, axis: usize, indices: &[usize]) -> Tensor;
        fn index::index_add(source: &Tensor, axis: usize, indices: &[usize], shape: Shape) -> Tensor;
        fn matmul::matmul(args: MatmulArgs) -> Tensor;
        fn conv::conv(input: &Tensor, weights: ConvWeights, epilogue: Epilogue) -> Tensor;
        fn conv::conv_backward_data(grad: &Tensor, weights: ConvWeights, shape: Shape, epilogue: Epilogue) -> Tensor;
        fn conv::conv_backward_weight(grad: &Tensor, weights: ConvWeights, input: &Tensor) -> Tensor;
    }
}

impl Backend for Cuda {
    delegate! {
        fn preprocess::preprocess_images(images: &[ImageInput], size: Size, normalization: &Normalization) -> Tensor;
        fn axpby::axpby(x: ScaledOperand, y: Option<ScaledOperand>, epilogue: Epilogue) -> Tensor;
        fn axpby::slice_channels(input: &Tensor, channels: Range<usize>, epilogue: Epilogue) -> Tensor;
        fn channel_sums::channel_sums(x: &Tensor, y: &Tensor) -> [Vec<f64>; 2];
        fn channel_sums::bias_backward(grad: &Tensor) -> Tensor;
        fn batch_norm::batch_norm_stats(input: &Tensor, params: BatchNormParams) -> BatchStats;
        fn batch_norm::batch_norm_backward_coefficients(
            grad: &Tensor, input: &Tensor, params: BatchNormParams, stats: &BatchStats
        ) -> BatchNormGradCoefficients;
        fn softmax::softmax(input: &Tensor) -> Tensor;
        fn softmax::softmax_backward(grad: &Tensor, output: &Tensor) -> Tensor;
        fn layer_norm::layer_norm(input: &Tensor, params: LayerNormParams) -> Tensor;
        fn layer_norm::layer_norm_backward(
            grad: &Tensor, input: &Tensor, params: LayerNormParams, residual: Option<&Tensor>
        ) -> LayerNormGrads;
        fn gated_layer_norm::gated_layer_norm(input: &Tensor, args: GatedLayerNormArgs) -> Tensor;
        fn gated_layer_norm::gated_layer_norm_backward(
            grad: &Tensor, input: &Tensor, args: GatedLayerNormArgs
        ) -> GatedLayerNormGrads;
        fn attention::attention(args: AttentionArgs) -> AttentionOutput;
        fn attention::attention_backward(
            grad: &Tensor, args: AttentionArgs, forward: &AttentionOutput
        ) -> AttentionInputs<Tensor>;
        fn deformable_attention::deformable_attention(args: DeformableAttentionArgs) -> Tensor;
        fn deformable_attention::deformable_attention_backward(
            grad: &Tensor, args: DeformableAttentionArgs
        ) -> DeformableAttentionGrads;
        fn pool::max_pool(input: &Tensor, geometry: ConvGeometry) -> Tensor;
        fn pool::max_pool_backward(grad: &Tensor, geometry: ConvGeometry, input: &Tensor, output: &Tensor) -> Tensor;
        fn resize::resize_nearest(input: &Tensor, size: Size) -> Tensor;
        fn resize::resize_nearest_backward(grad: &Tensor, input_shape: Shape, epilogue: Epilogue) -> Tensor;
        fn roi::roi_extract(feature_maps: &[&Tensor], batch: &RoiBatch) -> Tensor;
        fn roi::roi_extract_backward(
            grad: &Tensor, batch: &RoiBatch, map_shapes: &[Shape], level: usize, epilogue: Epilogue
        ) -> Tensor;
        fn top_k::top_k_anchors(maps: &[[&Tensor; 2]], k: usize) -> Vec<Vec<ScoredAnchor>>;
        fn nms::batched_nms(lists: &[Vec<Rect>], iou_threshold: f32, max_count: usize) -> Vec<Vec<usize>>;
        fn loss::compute_loss(loss: &Loss, predictions: &Tensor, weight: f32) -> [Tensor; 2];
        fn optimizer::squared_norms(tensors: &[&Tensor]) -> Vec<f64>;
        fn optimizer::optimizer_step(updates: &mut [ParamUpdate]) -> ();
        fn optimizer::lerp(pairs: &mut [(&mut Tensor, &Tensor)], weight: f32) -> ();
    }
}
