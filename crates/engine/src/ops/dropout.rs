//! Dropout (Srivastava et al. 2014).

use rand::RngExt;

use crate::error::check_index;
use crate::{Backend, Epilogue, Error, Result, Rng, ScaledOperand, Tape, Tensor, Var};

impl Tape<'_> {
    /// In training mode, zeroes each element with `probability` and scales the rest by `1 / (1 - probability)`.
    ///
    /// `samples` has each sample's length along axis 0 and its generator, so a mask does not depend on the batch.
    pub fn dropout(&mut self, input: Var, probability: f32, samples: &mut [(usize, Rng)]) -> Result<Var> {
        if !self.is_training() || probability <= 0.0 {
            return Ok(input);
        }
        if probability >= 1.0 {
            return Err(Error::Argument(format!("dropout: `probability` must be below 1, got {probability}")));
        }
        check_index(
            "dropout rows",
            input.shape()[0],
            samples.iter().map(|(row_count, _)| row_count).sum::<usize>() + 1,
        )?;
        let input = self.cast_to_activation_dtype(&input)?;
        let row_length: usize = input.shape()[1..].iter().product();
        let mut mask = Tensor::full(input.shape(), 0.0)?;
        let mut mask_values = mask.as_f32_slice_mut()?.iter_mut();
        for (row_count, rng) in samples {
            for value in mask_values.by_ref().take(*row_count * row_length) {
                *value = f32::from(rng.random::<f32>() >= probability);
            }
        }
        let mask = self.backend.cast_to_activation_dtype(&mask)?;
        let scale = Tensor::full([1, 1, 1, input.tensor().channels()], 1.0 / (1.0 - probability))?;
        let apply_mask = move |backend: &dyn Backend, tensor: &Tensor| {
            let epilogue = Epilogue { relu_mask: Some(&mask), ..Epilogue::default() };
            backend.axpby(ScaledOperand::with_scale(tensor, &scale), None, epilogue)
        };
        let edge = input.grad_edge();
        Ok(self.record(&[&input], apply_mask(self.backend, input.tensor())?, move |context, grad| {
            context.accumulate_grad(&edge, apply_mask(context.backend, &grad)?)
        }))
    }
}
