//! The 2-D sine position embeddings of a feature map's tokens, and the attention mask of its padding.
//!
//! Shapes: `N` images, `H x W` locations of the feature map, `T = H * W` tokens, `C` channels.

use checkrail_engine::{Result, Size, Tape, Tensor, Var};
use checkrail_onnx::ElementType;

use crate::models::export::ExportContext;
use crate::models::transformer::embed_coordinates;

/// Added to the attention score of a padding token, whose weight then underflows to 0.
const PADDING_SCORE: f32 = -1e4;

pub(super) struct TokenPositions {
    /// `[N, 1, T, C]`, or `[1, 1, T, C]` if no image is padded. The first `C / 2` channels embed the row.
    pub embeddings: Var,
    /// `[N, 1, 1, T]`, or `None` if no image is padded.
    pub mask: Option<Var>,
}

/// Returns the number of columns and rows of a feature map of `map_size` that cover an image of `image_size`, which is
/// padded to `input_size`. This is PyTorch's nearest-neighbor resize of the pixel mask, with its f32 scale.
pub(super) fn compute_valid_size(image_size: Size, input_size: Size, map_size: Size) -> Size {
    let count_valid = |image_side: usize, input_side: usize, map_side: usize| {
        let scale = input_side as f32 / map_side as f32;
        (0..map_side).take_while(|&index| ((index as f32 * scale) as usize) < image_side).count()
    };
    Size::new(
        count_valid(image_size.width, input_size.width, map_size.width),
        count_valid(image_size.height, input_size.height, map_size.height),
    )
}

/// Returns `side` coordinates for each of `valid_sides`. They run from `1 / valid_side` to 1, and stay 1 in the padding.
fn list_coordinates(side: usize, valid_sides: impl Iterator<Item = usize>) -> Vec<f32> {
    let list_for_image = |valid_side: usize| (1..=side).map(move |number| (number as f32 / valid_side as f32).min(1.0));
    valid_sides.flat_map(list_for_image).collect()
}

/// Maps the coordinates `rows` `[N, H, 1, 1]` and `columns` `[N, 1, W, 1]` to `[N, 1, T, channels]` in the activation
/// dtype. Each row and column is embedded once, and a broadcast sum combines them at any `H` and `W`.
fn embed_grid(tape: &mut Tape, rows: &Var, columns: &Var, channels: usize) -> Result<Var> {
    let mut embed_into_half = |coordinates: &Var, half_index: usize| {
        let embeddings = embed_coordinates(tape, coordinates, channels / 2)?;
        let mut halves = [tape.mul_scalar(&embeddings, 0.0)?, embeddings];
        halves.swap(1, half_index);
        tape.cat(&halves, 3)
    };
    let row_embeddings = embed_into_half(rows, 0)?;
    let column_embeddings = embed_into_half(columns, 1)?;
    let grid = tape.add(&row_embeddings, &column_embeddings)?;
    let tokens = tape.flatten_tokens(&grid)?;
    tape.cast(&tokens, tape.backend.dtype())
}

fn create_padding_mask(map_size: Size, valid_sizes: &[Size]) -> Result<Var> {
    let scores = valid_sizes.iter().flat_map(|valid_size| {
        (0..map_size.area()).map(move |token| {
            let is_valid = token % map_size.width < valid_size.width && token / map_size.width < valid_size.height;
            if is_valid { 0.0 } else { PADDING_SCORE }
        })
    });
    Tensor::new([valid_sizes.len(), 1, 1, map_size.area()], &scores.collect::<Vec<_>>()).map(Var::constant)
}

impl TokenPositions {
    /// `valid_sizes` gives each image's columns and rows, out of `map_size`, that are not padding.
    pub fn new(tape: &mut Tape, map_size: Size, valid_sizes: &[Size], channels: usize) -> Result<Self> {
        let is_padded = valid_sizes.iter().any(|&size| size != map_size);
        let sizes = if is_padded { valid_sizes } else { &[map_size] };
        let Size { width, height } = map_size;
        let rows = list_coordinates(height, sizes.iter().map(|size| size.height));
        let columns = list_coordinates(width, sizes.iter().map(|size| size.width));
        let rows = Var::constant(Tensor::new([sizes.len(), height, 1, 1], &rows)?);
        let columns = Var::constant(Tensor::new([sizes.len(), 1, width, 1], &columns)?);
        Ok(Self {
            embeddings: embed_grid(tape, &rows, &columns, channels)?,
            mask: is_padded.then(|| create_padding_mask(map_size, valid_sizes)).transpose()?,
        })
    }

    /// Returns the positions for the traced `features` `[1, H, W, C]`, with `H` and `W` read in the ONNX graph.
    pub fn trace(context: &mut ExportContext, features: &Var) -> Result<Self> {
        let [_, height, width, channels] = features.shape();
        if context.exporter.is_static {
            let size = Size::new(width, height);
            return Self::new(&mut context.tape, size, &[size], channels);
        }
        let feature_map = context.exporter.export(features)?;
        let compute_coordinates = |axis: i64| {
            let side = feature_map.dims(axis);
            (side.range() + 1_i64).cast(ElementType::F32) / side.cast(ElementType::F32)
        };
        let rows = compute_coordinates(2).unsqueeze([0, 1, 3]);
        let columns = compute_coordinates(3).unsqueeze([0, 1, 2]);
        let rows = context.exporter.create_placeholder(rows, [1, height, 1, 1])?;
        let columns = context.exporter.create_placeholder(columns, [1, 1, width, 1])?;
        Ok(Self { embeddings: embed_grid(&mut context.tape, &rows, &columns, channels)?, mask: None })
    }
}
