//! The operations of a vision transformer that depend on its grid of patches. They take the grid's size from another
//! feature map, `like`, so that an ONNX graph accepts any input size.
//!
//! Shapes: `N` images, `H x W` patches, `C` channels, `G x G` learned positions.

use checkrail_onnx::Attribute::{Float, Int, Text};

use crate::{Error, ParamId, Result, Size, Tape, Tensor, TracedValue, Var};

/// The parameter `a` of the cubic convolution kernel (Keys 1981), as in Pillow and in PyTorch with `antialias=True`.
const CUBIC_COEFFICIENT: f64 = -0.5;
const CACHE_KEY: &str = "resized position embedding";

fn evaluate_cubic_kernel(distance: f64) -> f64 {
    let a = CUBIC_COEFFICIENT;
    match distance.abs() {
        x if x < 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
        _ => 0.0,
    }
}

/// Returns the row-major matrix `[output_length, input_length]` of antialiased bicubic resampling along one axis.
pub fn compute_bicubic_weights(input_length: usize, output_length: usize) -> Vec<f32> {
    let scale = input_length as f64 / output_length as f64;
    let rows = (0..output_length).flat_map(|output_index| {
        let center = (output_index as f64 + 0.5) * scale;
        let weights =
            (0..input_length).map(move |index| evaluate_cubic_kernel((index as f64 + 0.5 - center) / scale.max(1.0)));
        let weight_sum: f64 = weights.clone().sum();
        weights.map(move |weight| (weight / weight_sum) as f32)
    });
    rows.collect()
}

fn create_bicubic_matrix(input_length: usize, output_length: usize) -> Result<Var> {
    let weights = compute_bicubic_weights(input_length, output_length);
    Tensor::new([1, 1, output_length, input_length], &weights).map(Var::constant)
}

impl Tape<'_> {
    /// Resizes the last `grid_side * grid_side` rows of the parameter `table` `[1, 1, rows, C]` to the height and width
    /// of `like`, and returns f32 `[1, H, W, C]`. The method is PyTorch's `interpolate` with `mode="bicubic"` and
    /// `antialias=True`. Where `table` needs no gradient, the latest result is cached.
    pub fn resize_position_embedding(&mut self, table: ParamId, grid_side: usize, like: &Var) -> Result<Var> {
        let size = like.tensor().spatial_size();
        let rows = self.param(table);
        let grid = self.reshape_last_tokens(&rows, Size::square(grid_side))?;
        let cached = rows.tensor().get_cached::<Tensor>(CACHE_KEY, &[]).filter(|cached| cached.spatial_size() == size);
        let output = match cached {
            _ if size == Size::square(grid_side) => grid.clone(),
            _ if grid.requires_grad() => self.resize_bicubic(&grid, size)?,
            Some(cached) => Var::constant(Tensor::clone(&cached)),
            None => {
                let resized = self.resize_bicubic(&grid, size)?;
                rows.tensor().insert_cached(CACHE_KEY, &[], resized.tensor().clone());
                resized
            }
        };
        Ok(output.clone().with_trace_inputs(&[&grid, like, &output]).with_onnx(|exporter, inputs| {
            if exporter.is_static {
                return Ok(inputs[2]);
            }
            let grid = inputs[0].to_nchw();
            let sizes = exporter.graph.concat([grid.dims([0_i64, 1]), inputs[1].to_nchw().dims([2_i64, 3])], 0);
            let attributes = vec![
                ("mode", Text("cubic")),
                ("antialias", Int(1)),
                ("cubic_coeff_a", Float(CUBIC_COEFFICIENT as f32)),
                ("exclude_outside", Int(1)),
            ];
            Ok(TracedValue::nchw(grid.apply_with_attributes("Resize", &[&(), &(), &sizes], attributes)))
        }))
    }

    /// Arranges the last `H * W` of `tokens` `[N, 1, T, C]` as `[N, H, W, C]`, with the height and width of `like`.
    /// Earlier tokens, such as a class token, are dropped.
    pub fn unflatten_tokens(&mut self, tokens: &Var, like: &Var) -> Result<Var> {
        let size = like.tensor().spatial_size();
        let output = self.reshape_last_tokens(tokens, size)?;
        let first_token = (tokens.shape()[2] - size.area()) as i64;
        Ok(output.with_trace_inputs(&[tokens, like]).with_onnx(move |exporter, inputs| {
            let patches = inputs[0].to_nhwc().apply("Slice", &[&[first_token], &[i64::MAX], &[2_i64]]);
            let lengths = [patches.dims([0_i64]), inputs[1].to_nchw().dims([2_i64, 3]), patches.dims([3_i64])];
            Ok(TracedValue::nhwc(patches.reshape(exporter.graph.concat(lengths, 0))))
        }))
    }

    fn reshape_last_tokens(&mut self, tokens: &Var, size: Size) -> Result<Var> {
        let [batch_size, _, token_count, channels] = tokens.shape();
        let first_token = token_count.checked_sub(size.area()).ok_or_else(|| {
            Error::Argument(format!("a grid of {size} needs at least {} tokens, got {token_count}", size.area()))
        })?;
        let patches = self.slice(tokens, 2, first_token..token_count)?;
        self.reshape(&patches, [batch_size, size.height, size.width, channels])
    }

    /// Maps `grid` `[1, G, G, C]` to `[1, H, W, C]`. The resampling is separable, so it is two matrix products.
    fn resize_bicubic(&mut self, grid: &Var, size: Size) -> Result<Var> {
        let [_, height, width, channels] = grid.shape();
        let rows = self.reshape(grid, [1, 1, height, width * channels])?;
        let resized_rows = self.matmul(&create_bicubic_matrix(height, size.height)?, &rows)?;
        let columns = self.reshape(&resized_rows, [1, size.height, width, channels])?;
        self.matmul(&create_bicubic_matrix(width, size.width)?, &columns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Init, Params, Reference, WeightLayout};

    fn resize_table(mut tape: Tape, table: ParamId, height: usize, width: usize) -> Vec<f32> {
        let like = Var::constant(Tensor::full([1, height, width, 1], 0.0).unwrap());
        let output = tape.resize_position_embedding(table, 5, &like).unwrap();
        assert_eq!(output.shape(), [1, height, width, 3]);
        output.tensor().to_vec().unwrap()
    }

    #[test]
    fn cached_positions_follow_the_size_and_the_parameter() {
        let mut params = Params::default();
        let init = Init::Normal { std: 1.0 };
        let table = params.register_param("table".into(), [1, 1, 26, 3], WeightLayout::Embedding, init).unwrap();
        for seed in 0..2 {
            params.initialize(seed).unwrap();
            for (height, width) in [(7, 2), (7, 2), (2, 7), (1, 1), (7, 2)] {
                let expected = resize_table(Tape::training(&Reference, &params), table, height, width);
                assert_eq!(resize_table(Tape::inference(&Reference, &params), table, height, width), expected);
            }
            let unresized = resize_table(Tape::inference(&Reference, &params), table, 5, 5);
            assert_eq!(unresized, params[table].value.to_vec().unwrap()[3..]);
        }
    }
}
