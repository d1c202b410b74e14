//! Selection of each image's highest-scoring tokens. The indices depend on the data, also in an ONNX graph.
//!
//! `N` images have `T` tokens of `C` channels, of which `K` are selected.

use checkrail_onnx::Attribute::Int;
use checkrail_onnx::ElementType;

use crate::error::check_shape;
use crate::{Error, Result, Tape, Tensor, TracedValue, Var, retain_top_k};

/// The result of [`Tape::top_k_tokens`].
#[derive(Clone, Debug)]
pub struct TokenSelection {
    indices: Vec<usize>,
    token_count: usize,
    /// `indices` as f32 `[N, 1, K, 1]`, which carries the trace. If it has none, the graph stores it as a constant.
    index_var: Var,
}

impl TokenSelection {
    /// `[N, K]` in row-major order. Each index is below `T`.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// `K`
    pub fn count_per_image(&self) -> usize {
        self.index_var.shape()[2]
    }
}

impl Tape<'_> {
    /// Selects the `k` highest of each image's `scores` `[N, 1, T, 1]`, in descending order. Ties go to the lower
    /// index. If `k` exceeds `T`, the indices repeat cyclically. The scores get no gradient.
    pub fn top_k_tokens(&mut self, scores: &Var, k: usize) -> Result<TokenSelection> {
        let [batch_size, _, token_count, _] = scores.shape();
        check_shape("top-k token scores", [batch_size, 1, token_count, 1], scores.shape())?;
        if token_count == 0 && batch_size > 0 && k > 0 {
            return Err(Error::Argument(format!("top_k_tokens: `k` must be 0 if there are no tokens, got {k}")));
        }
        let mut indices = Vec::new();
        for image_scores in scores.tensor().to_vec()?.chunks(token_count.max(1)) {
            // Adding zero converts -0 to 0, so that the two tie.
            let mut scored = image_scores.iter().map(|score| score + 0.0).zip(0..).collect();
            retain_top_k(&mut scored, k);
            indices.extend(scored.iter().map(|&(_, index)| index).cycle().take(k));
        }
        let index_tensor =
            Tensor::new([batch_size, 1, k, 1], &Vec::from_iter(indices.iter().map(|&index| index as f32)))?;
        let index_var = Var::constant(index_tensor).with_trace_inputs(&[scores]).with_onnx(move |exporter, inputs| {
            let scores = inputs[0].to_nhwc();
            if exporter.is_static {
                let distinct_count = k.min(token_count) as i64;
                let [_, indices] =
                    exporter.graph.add_node("TopK", &[&scores, &[distinct_count]], vec![("axis", Int(2))]);
                return Ok(TracedValue::nhwc(indices.gather(2, Vec::from_iter((0..distinct_count).cycle().take(k)))));
            }
            let distinct_count = scores.dims([2_i64]).min(k as i64);
            let [_, indices] = exporter.graph.add_node("TopK", &[&scores, &distinct_count], vec![("axis", Int(2))]);
            let [ranks] = exporter.graph.add_node("Mod", &[&Vec::from_iter(0..k as i64), &distinct_count], Vec::new());
            Ok(TracedValue::nhwc(indices.gather(2, ranks)))
        });
        Ok(TokenSelection { indices, token_count, index_var })
    }

    /// The selected tokens of `input`, as `[N, 1, K, C]` in its dtype. `input` is `[N, 1, T, C]`, or `[1, 1, T, C]` for
    /// all images.
    pub fn gather_tokens(&mut self, input: &Var, selection: &TokenSelection) -> Result<Var> {
        let [batch_size, _, count_per_image, _] = selection.index_var.shape();
        let token_count = selection.token_count;
        let channels = input.shape()[3];
        let is_broadcast = input.shape()[0] == 1 && batch_size != 1;
        let input_batch_size = if is_broadcast { 1 } else { batch_size };
        check_shape("gather_tokens", [input_batch_size, 1, token_count, channels], input.shape())?;
        let image_stride = if is_broadcast { 0 } else { token_count };
        let indices = selection.indices.iter().enumerate();
        let rows = indices.map(|(position, index)| position / count_per_image * image_stride + index);
        let tokens = self.reshape(input, [1, 1, input.tensor().row_count(), channels])?;
        let selected = self.index_select(&tokens, 2, &rows.collect::<Vec<_>>())?;
        let output = self.reshape(&selected, [batch_size, 1, count_per_image, channels])?;
        Ok(output.with_trace_inputs(&[input, &selection.index_var]).with_onnx(move |_, inputs| {
            let tokens = inputs[0].to_nhwc().expand_batch(inputs[1].value);
            let indices = inputs[1].value.cast(ElementType::I64).apply("Expand", &[&[channels as i64]]);
            Ok(TracedValue::nhwc(tokens.apply_with_attributes("GatherElements", &[&indices], vec![("axis", Int(2))])))
        }))
    }
}
