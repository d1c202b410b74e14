//! Work that is fused into kernels: a *prologue* as they read an operand, and an *epilogue* as they write the output.
//!
//! # Batch-norm fusion
//!
//! A batch norm in training mode makes no pass over memory of its own. The tape issues it as separate calls, and these
//! pass their results through the tensors:
//!
//! | Call | What the CPU does |
//! |---|---|
//! | `conv` with `collect_batch_stats` | The epilogue sums the output by channel, and caches the sums on it. |
//! | `channel_sums` | [`get_or_compute_channel_sums`] returns the cached sums. |
//! | `axpby` with a scale and a bias | [`try_defer_batch_norm`] returns a lazy tensor, and runs no kernel. |
//! | the next `conv` | Its [`OperandReader`] applies the scale, the bias and the ReLU in registers. |
//! | its backward pass | The epilogue recomputes the ReLU mask, and sums the gradient against the norm's input. |
//! | `channel_sums`, `axpby` of two operands | The sums are cached again, and the norm's input gradient is lazy too. |
//!
//! Every step has a fallback with the same meaning. Only 1x1, Winograd and depthwise convolutions read lazy tensors; any other
//! reader materializes them. A batch norm with a residual is computed at once. Winograd and kn2row convolutions cache
//! no sums, so `channel_sums` computes them.

mod channel_sums;
mod compact;
mod convert;
mod epilogue;
mod epilogue_store;
mod prologue;

pub use channel_sums::{PartialChannelSums, get_or_compute_channel_sums};
pub use compact::{compact, get_compact_values, read_compact_rows};
pub use convert::{CHUNK_ELEMENTS, InputValues, OutputValues};
pub use epilogue::{EpilogueWriter, run_with_epilogue, run_with_epilogue_and_stats};
pub use prologue::{OperandReader, is_lazy_affine, record_batch_norm_input, try_defer_batch_norm};
