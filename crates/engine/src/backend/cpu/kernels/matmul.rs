//! Batched matrix multiplication: `[.., M, K] @ [.., K, N]`. Each matrix of the right operand is packed once.

use std::ops::Range;

use super::copy::{cast_to, copy_strided};
use crate::backend::cpu::fusion::OutputValues;
use crate::backend::cpu::gemm::{
    MatrixView, accumulator_length, accumulator_stride, gemm_view, gemv, pack_view, row_granularity,
};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::runtime::{Partition, parallel_for, parallel_map, with_scratch};
use crate::tensor::Element;
use crate::{MatmulArgs, MatmulOperand, Result, Shape, Tensor};

// A job's accumulators stay in L2 while the packed right operand is streamed.
const JOB_ROWS: usize = 96;
/// A multiple of every panel width.
const JOB_COLUMNS: usize = 384;

/// Multiplies in `isa`'s compute type, to which it converts the operands.
pub fn matmul<I: Isa>(isa: I, args: MatmulArgs) -> Result<Tensor> {
    let shape @ [outer, inner, m, n] = args.output_shape()?;
    if shape.contains(&0) || args.lhs.shape()[3] == 0 {
        return copy_strided(shape, args.output_dtype, &[]);
    }
    let lhs_tensor = cast_to(args.lhs.tensor, I::Elem::DTYPE)?;
    let rhs_tensor = cast_to(args.rhs.tensor, I::Elem::DTYPE)?;
    let lhs = MatrixBatch::<I::Elem>::new(MatmulOperand { tensor: &lhs_tensor, ..args.lhs })?;
    let rhs = MatrixBatch::<I::Elem>::new(MatmulOperand { tensor: &rhs_tensor, ..args.rhs })?;
    let mut output = Tensor::empty(shape, args.output_dtype)?;
    let output_values = OutputValues::new(&mut output)?;

    let store_row = |matrix: usize, row: usize, columns: &Range<usize>, values: &mut [f32]| {
        let values = &mut values[..columns.len()];
        if args.alpha != 1.0 {
            values.iter_mut().for_each(|value| *value *= args.alpha);
        }
        // SAFETY: each job writes a distinct block of one matrix.
        unsafe { output_values.scatter((matrix * m + row) * n + columns.start, 1, values) };
    };
    let column_parts = Partition::new(n, JOB_COLUMNS);
    if m == 1 {
        parallel_for(outer * inner * column_parts.count(), |job| {
            let matrix = job / column_parts.count();
            let columns = column_parts.get(job % column_parts.count());
            let vector = lhs.get_values(lhs.broadcast_index(matrix / inner, matrix % inner));
            let rhs = rhs.get_matrix(rhs.broadcast_index(matrix / inner, matrix % inner));
            let products = &mut [0.0; JOB_COLUMNS];
            gemv(isa, vector, rhs.slice_columns(columns.clone()), products);
            store_row(matrix, 0, &columns, products);
        });
        return Ok(output);
    }

    // The output matrices that read each matrix of `rhs`.
    let mut users = vec![Vec::new(); rhs.shape[0] * rhs.shape[1]];
    for matrix in 0..outer * inner {
        users[rhs.broadcast_index(matrix / inner, matrix % inner)].push(matrix);
    }
    let row_parts = Partition::balanced(m, JOB_ROWS, row_granularity(isa), outer * inner * column_parts.count());
    let jobs_per_matrix = row_parts.count() * column_parts.count();
    let results = parallel_map(users.len(), |rhs_index| {
        let panels = pack_view(isa, rhs.get_matrix(rhs_index))?;
        parallel_for(users[rhs_index].len() * jobs_per_matrix, |job| {
            let matrix = users[rhs_index][job / jobs_per_matrix];
            let rows = row_parts.get(job % jobs_per_matrix / column_parts.count());
            let columns = column_parts.get(job % column_parts.count());
            let lhs = lhs.get_matrix(lhs.broadcast_index(matrix / inner, matrix % inner)).slice_rows(rows.clone());
            with_scratch([accumulator_length::<I>(rows.len(), columns.len()), 0], |accumulators, _| {
                gemm_view(isa, lhs, &panels, columns.clone(), accumulators, false);
                for (row, values) in rows.zip(accumulators.chunks_exact_mut(accumulator_stride::<I>(columns.len()))) {
                    store_row(matrix, row, &columns, values);
                }
            });
        });
        Ok(())
    });
    results.into_iter().collect::<Result<()>>()?;
    Ok(output)
}

struct MatrixBatch<'a, T> {
    values: &'a [T],
    /// As stored, before the transposition.
    shape: Shape,
    transpose: bool,
}

impl<'a, T: Element> MatrixBatch<'a, T> {
    fn new(MatmulOperand { tensor, transpose }: MatmulOperand<'a>) -> Result<Self> {
        Ok(Self { values: tensor.as_slice()?, shape: tensor.shape(), transpose })
    }

    /// The index of the matrix that the output's batch position `(outer, inner)` reads.
    fn broadcast_index(&self, outer: usize, inner: usize) -> usize {
        outer % self.shape[0] * self.shape[1] + inner % self.shape[1]
    }

    fn get_values(&self, index: usize) -> &'a [T] {
        let length = self.shape[2] * self.shape[3];
        &self.values[index * length..][..length]
    }

    fn get_matrix(&self, index: usize) -> MatrixView<'a, T> {
        let [_, _, rows, columns] = self.shape;
        let view = MatrixView::row_major(self.get_values(index), rows, columns, columns);
        if self.transpose { view.transpose() } else { view }
    }
}
