//! Multi-tensor operations on parameters.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn optimizer_steps() {
    for kind in [
        OptimizerKind::RmsProp { momentum: 0.9, decay: 0.9, epsilon: 1.0 },
        OptimizerKind::Sgd { momentum: 0.9 },
        OptimizerKind::AdamW { betas: [0.9, 0.999], epsilon: 1e-8 },
    ] {
        for shape in SHAPES {
            assert_matches_reference(&format!("{kind:?} {shape:?}"), |backend, _| {
                let mut weight = random_tensor(shape, 1);
                let mut state =
                    kind.initial_state().iter().map(|&value| Tensor::full(shape, value)).collect::<Result<Vec<_>>>()?;
                for step in 1..4 {
                    let hyperparams =
                        StepHyperparams { kind, learning_rate: 0.1, weight_decay: 0.05, gradient_scale: 0.5, step };
                    let grad = &random_tensor(shape, 1 + step);
                    let update = ParamUpdate { weight: &mut weight, grad, state: &mut state, hyperparams };
                    backend.optimizer_step(&mut [update])?;
                }
                Ok(weight)
            });
        }
    }
}

#[test]
fn squared_norms() {
    for shape @ [batch_size, height, width, channels] in SHAPES {
        let tensors =
            [random_tensor(shape, 1), random_vector(channels, 3), random_tensor([batch_size, height, width, 19], 4)];
        assert_matches_reference(&format!("squared_norms {shape:?}"), |backend, _| {
            to_f32_tensor(&backend.squared_norms(&tensors.each_ref())?)
        });
    }
}

#[test]
fn lerp() {
    for shape in SHAPES {
        // The targets share their storage with these, which must stay unchanged for the next back end.
        let initial_targets = [random_vector(shape[3], 3), random_tensor(shape, 1)];
        let sources = [random_vector(shape[3], 5), random_tensor(shape, 2)];
        assert_matches_reference(&format!("lerp {shape:?}"), |backend, _| {
            let mut targets = initial_targets.clone();
            backend.lerp(&mut targets.iter_mut().zip(&sources).collect::<Vec<_>>(), 0.3)?;
            Ok(targets)
        });
    }
}
