//! Strided copies, and selection by index.

use checkrail_engine::*;

use crate::support::*;

const SMALL_SHAPES: [Shape; 5] = [[0, 3, 2, 4], [2, 3, 2, 0], [1, 1, 1, 1], [3, 5, 7, 37], [2, 8, 16, 24]];

fn list_inputs() -> impl Iterator<Item = Tensor> {
    SMALL_SHAPES.into_iter().flat_map(|shape| DTYPES.map(|dtype| to_dtype(&random_tensor(shape, 1), dtype)))
}

#[test]
fn every_permutation() {
    let orders = (0..256).map(|digits| [0, 2, 4, 6].map(|shift| digits >> shift & 3));
    let orders: Vec<[usize; 4]> = orders.filter(|order| (0..4).all(|axis| order.contains(&axis))).collect();
    for input in list_inputs() {
        assert_matches_reference_in_dtype(&format!("permute {input:?}"), |backend| {
            orders.iter().map(|&order| backend.copy(StridedCopy::permute(&input, order)?)).collect::<Result<Vec<_>>>()
        });
    }
}

#[test]
fn slices_and_their_zero_padding() {
    for input in list_inputs() {
        assert_matches_reference_in_dtype(&format!("slice {input:?}"), |backend| {
            let mut outputs = Vec::new();
            for (axis, length) in input.shape().into_iter().enumerate() {
                for range in [0..0, length / 3..length, length / 5..length / 5 + length / 3] {
                    let copy = StridedCopy::slice(&input, axis, range)?;
                    let slice = backend.copy(copy)?;
                    let padding = StridedCopy::to_view(&slice, copy.source_view);
                    outputs.extend([backend.copy_strided(input.shape(), input.dtype(), &[padding])?, slice]);
                }
            }
            Ok(outputs)
        });
    }
}

#[test]
fn expansion_concatenation_and_casts() {
    for input in list_inputs() {
        let shape @ [batch_size, height, width, channels] = input.shape();
        let [column, row] = [[batch_size, 1, width, 1], [1, height, 1, channels]].map(|shape| random_tensor(shape, 2));
        for dtype in DTYPES {
            assert_matches_reference_in_dtype(&format!("{input:?} to {dtype}"), |backend| {
                let doubled_shape = [batch_size, height, width, 2 * channels];
                let view = StridedView::contiguous(doubled_shape);
                let halves = [
                    StridedCopy::to_view(&input, view),
                    StridedCopy { target_view: view.skip(3, channels), ..StridedCopy::expand(&column, shape)? },
                ];
                let transposed_shape = [batch_size, height, channels, width];
                let [outer, inner, channel_stride, _] = StridedView::contiguous(transposed_shape).strides;
                let transposing_view = StridedView { offset: 0, strides: [outer, inner, 1, channel_stride] };
                Ok([
                    backend.cast(&input, dtype)?,
                    backend.copy_strided(shape, dtype, &[StridedCopy::expand(&row, shape)?])?,
                    backend.copy_strided(doubled_shape, dtype, &halves)?,
                    backend.copy_strided(transposed_shape, dtype, &[StridedCopy::to_view(&input, transposing_view)])?,
                ])
            });
        }
    }
}

#[test]
fn index_select_and_index_add() {
    for input in list_inputs() {
        for (axis, length) in input.shape().into_iter().enumerate() {
            for index_count in [0, 11 * length.min(1)] {
                // Some indices repeat, and some positions are never selected.
                let indices: Vec<usize> = (0..index_count).map(|position| (position * position + 2) % length).collect();
                assert_matches_reference_in_dtype(&format!("{indices:?} on axis {axis} of {input:?}"), |backend| {
                    let selected = backend.index_select(&input, axis, &indices)?;
                    let grad = to_dtype(&random_tensor(selected.shape(), 2), input.dtype());
                    Ok([selected, backend.index_add(&grad, axis, &indices, input.shape())?])
                });
            }
        }
    }
}
