//! Tensors, automatic differentiation, layers and optimizers, on the CPU and on CUDA.
//!
//! Every tensor has four axes, `[N, H, W, C]`, and any may have length zero. `R` feature vectors are `[R, 1, 1, C]`, and
//! sequences of `T` tokens are `[N, 1, T, C]`.
//!
//! ```
//! use checkrail_engine::*;
//!
//! let mut params = Params::default();
//! let linear = Conv2d::linear(&mut params, "fc", [3, 2], 1)?;
//! params.initialize(0)?;
//! let mut optimizer = Optimizer::new(&params, OptimizerKind::Sgd { momentum: 0.9 }, 0.0, 0.1)?;
//! let backend = &*cpu::variants()[0].backend;
//!
//! let mut tape = Tape::training(backend, &params);
//! let input = tape.constant(&Tensor::full([4, 1, 1, 3], 1.0)?)?;
//! let hidden = tape.conv(&linear, &input)?;
//! let output = tape.gelu(&hidden)?;
//! let loss = tape.square(&output)?;
//! tape.add_scalar_loss(LossReduction { name: "mse", weight: 1.0, normalizer: 8 }, &loss)?;
//! let gradients = tape.backward()?;
//! optimizer.step(backend, &mut params, gradients, 0.01, 1.0)?;
//! # Ok::<(), Error>(())
//! ```

mod autograd;
mod backend;
mod distributed;
mod error;
mod geometry;
mod image;
mod math;
mod nn;
mod ops;
mod optim;
mod random;
mod tensor;

pub use autograd::backward::{BackwardContext, Gradients, LossTerm};
pub use autograd::tape::{CostStats, LossReduction, Tape};
use autograd::trace::TracedValue;
pub use autograd::trace::{TraceExporter, get_export_backend};
pub use autograd::var::{GradEdge, Var};
pub use backend::device::{ComputeType, Device, DeviceMemoryInfo};
pub use backend::epilogue::{Epilogue, ScaledOperand};
pub use backend::fused::Backend;
pub use backend::kernels::Kernels;
pub use backend::reference::Reference;
pub use backend::{cpu, cuda};
pub use distributed::{DeviceCommunicator, HostCommunicator, ProcessGroup};
pub use error::{Error, Result};
pub use geometry::conv::ConvGeometry;
pub use geometry::rect::Rect;
pub use geometry::size::Size;
pub use image::{ColorTransform, ImageInput, Normalization, Orientation, ResizeCrop, RgbImage};
pub use math::{sigmoid, softplus, sum_pairs};
pub use nn::conv::{Conv2d, ConvTranspose2d, Relu};
pub use nn::embedding::Embedding;
pub use nn::norm::{BatchNorm2d, GatedLayerNorm, LayerNorm};
pub use nn::params::{Init, OutputLabels, Param, ParamId, ParamKind, Params, WeightLayout};
pub use ops::attention::{AttentionArgs, AttentionInputs, AttentionOutput};
pub use ops::batch_norm::{BatchNormGradCoefficients, BatchNormParams, BatchStats};
pub use ops::binary::BinaryOp;
pub use ops::conv::ConvWeights;
pub use ops::deformable_attention::{DeformableAttentionArgs, DeformableAttentionGrads};
pub use ops::gated_layer_norm::{GatedLayerNormArgs, GatedLayerNormGrads, SequenceInfo};
pub use ops::layer_norm::{LayerNormGrads, LayerNormParams};
pub use ops::loss::{ClassificationLoss, Loss, SparseTarget};
pub use ops::matmul::{MatmulArgs, MatmulOperand, MatmulOptions};
pub use ops::mlp::{FusedMlp, Mlp, MlpGrads, MlpOutput, MlpWeights};
pub use ops::patch_grid::compute_bicubic_weights;
pub use ops::reduce::ReduceOp;
pub use ops::roi::{Roi, RoiBatch, RoiMethod};
pub use ops::shape::{StridedCopy, StridedView};
pub use ops::token_selection::TokenSelection;
pub use ops::top_k::{ScoredAnchor, retain_top_k};
pub use ops::unary::UnaryOp;
pub use optim::{Optimizer, OptimizerKind, ParamGroup, ParamUpdate, StepHyperparams};
pub use random::{Rng, derive_rng};
pub use tensor::{DType, Shape, Tensor};
