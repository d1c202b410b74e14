//! Layer norm fused with a highway gate or a ReLU, dropout and a padding mask.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn gated_layer_norm_and_its_gradients() {
    for [batch_size, length, channels] in [[0, 3, 4], [2, 0, 4], [1, 1, 5], [3, 13, 37], [5, 41, 64]] {
        for (group_count, relu, dropout) in [(1, false, 0.0), (1, true, 0.3), (2, false, 0.3)] {
            let output_shape = [batch_size, 1, length, channels];
            let vectors = [[2, 3], [4, 5]].map(|seeds| seeds.map(|seed| random_vector(channels, seed)));
            let affine_params: &Vec<_> = &vectors[..group_count].iter().map(<[_; 2]>::each_ref).collect();
            let sequences: &Vec<_> = &(0..batch_size)
                .map(|index| SequenceInfo { length: length.saturating_sub(7 * index), dropout_seed: index as u32 })
                .collect();
            let case = format!("gated_layer_norm {output_shape:?}, {group_count} groups, relu {relu}");
            assert_matches_reference(&case, |backend, cast| {
                let input = cast(&random_tensor([batch_size, 1, length, group_count * channels], 1));
                let carry = (group_count == 2).then(|| cast(&random_tensor(output_shape, 6)));
                let carry = carry.as_ref();
                let args = GatedLayerNormArgs {
                    affine_params,
                    carry,
                    epsilon: 1e-6,
                    relu,
                    dropout,
                    sequences,
                    output_f32: false,
                };
                let grads = backend.gated_layer_norm_backward(&cast(&random_tensor(output_shape, 7)), &input, args)?;
                let mut outputs = vec![backend.gated_layer_norm(&input, args)?, grads.input];
                outputs.extend(grads.carry.into_iter().chain(grads.affine_params));
                Ok(outputs)
            });
        }
    }
}
